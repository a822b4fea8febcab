"""Chooses the strongest sandbox that works here, and says what it does not stop."""

from __future__ import annotations

import itertools
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from minrepro.model.errors import UsageError
from minrepro.probe import layout, sandbox_landlock
from minrepro.probe.sandbox import AUDIT, BUBBLEWRAP, LANDLOCK

CHOICE_VARIABLE = "MINREPRO_SANDBOX"
KINDS = (BUBBLEWRAP, LANDLOCK, AUDIT)
_MAX_SHARED_ENTRIES = 200
_SELF_TEST_S = 30.0
_BLOCKS = "blocks the network and writes outside a scratch folder"


def _bubblewrap(writable: Path) -> list[str]:
    # Process ids stay shared, since trials are watched and ended by them.
    argv = ["bwrap", "--die-with-parent", "--unshare-net", "--unshare-ipc", "--cap-drop", "ALL"]
    argv += ["--ro-bind", "/", "/", "--bind", "/proc", "/proc", "--dev", "/dev"]
    for node in sandbox_landlock.accelerator_nodes():
        argv += ["--dev-bind", node, node]
    # Trials get a /dev/shm of their own, and a data set may be kept in the real one.
    for entry in itertools.islice(Path(sandbox_landlock.SHARED_MEMORY).glob("*"), _MAX_SHARED_ENTRIES):
        argv += ["--ro-bind-try", str(entry), str(entry)] if os.access(entry, os.R_OK) else []
    return [*argv, "--bind", str(writable), str(writable), "--"]


def _succeeds(argv: list[str]) -> bool:
    try:
        return subprocess.run(argv, capture_output=True, timeout=_SELF_TEST_S).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


@dataclass(frozen=True)
class Sandbox:
    """One way of confining a changed copy of the user's script."""

    kind: str
    is_sealed: bool = False  # a guard keeps sockets and signals inside too, so a script can have no effect outside

    @staticmethod
    def of_kind(kind: str, scratch: Path) -> Sandbox | None:
        """Return the sandbox of this kind, sealed if it can be, or None if it does not work on this machine."""
        sandbox = Sandbox(kind)
        if kind == AUDIT:
            return sandbox
        if kind == LANDLOCK and not sandbox_landlock.version():
            return None
        launcher = sandbox.launcher(scratch)
        if _succeeds([*launcher, sys.executable, "-S", "-E", layout.MAIN, "sandbox_guard"]):
            return Sandbox(kind, is_sealed=True)
        return sandbox if _succeeds([*launcher, "true"]) else None  # containers often forbid bubblewrap's namespaces

    def launcher(self, writable: Path) -> list[str]:
        """Return what stands before the interpreter. The other sandboxes are entered from inside it."""
        return _bubblewrap(writable) if self.kind == BUBBLEWRAP else []

    def script_status(self, status: int) -> int:
        """Bubblewrap reports a signal as a shell does."""
        return 128 - status if self.kind == BUBBLEWRAP and 128 < status <= 128 + signal.SIGSYS else status

    @property
    def description(self) -> str:
        if self.is_sealed:
            return f"{self.kind}, sealed: no write, socket or signal leaves it."
        if self.kind == BUBBLEWRAP:
            return f"bubblewrap {_BLOCKS}. It does not stop signals, or requests to local services on Unix sockets."
        if self.kind == LANDLOCK:
            return (
                f"Landlock {_BLOCKS}. It does not stop changes to file modes, times and lengths, writes to files in "
                "/dev/shm, signals, or requests to local services on Unix sockets."
            )
        return (
            f"a Python audit hook {_BLOCKS}, and refuses to start programs. It does not see native code (torch.save, "
            "HDF5, tf.io) or spawned multiprocessing workers, which can still overwrite or delete your files. "
            "For a full sandbox, install bubblewrap."
        )


def choose_sandbox(scratch: Path) -> Sandbox:
    wanted = os.environ.get(CHOICE_VARIABLE)
    if wanted and wanted not in KINDS:
        raise UsageError(f"{CHOICE_VARIABLE} must be one of {', '.join(KINDS)}.")
    for kind in [wanted] if wanted else KINDS:
        if sandbox := Sandbox.of_kind(kind, scratch):
            return sandbox
    raise UsageError(f"{CHOICE_VARIABLE}: {wanted} does not work on this machine.")
