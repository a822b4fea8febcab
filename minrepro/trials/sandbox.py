"""Chooses the strongest sandbox that works here, and says what it does not stop."""

from __future__ import annotations

import itertools
import os
import shutil
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

from minrepro.model.errors import UsageError
from minrepro.probe import sandbox_landlock
from minrepro.probe.sandbox import AUDIT, BUBBLEWRAP, LANDLOCK

CHOICE_VARIABLE = "MINREPRO_SANDBOX"
KINDS = (BUBBLEWRAP, LANDLOCK, AUDIT)
_MAX_SHARED_ENTRIES = 200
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


@dataclass(frozen=True)
class Sandbox:
    """One way of confining a changed copy of the user's script."""

    kind: str

    def works(self, scratch: Path) -> bool:
        if self.kind == BUBBLEWRAP:  # containers often have it, but forbid its namespaces
            argv = [*_bubblewrap(scratch), "true"]
            return shutil.which("bwrap") is not None and subprocess.run(argv, capture_output=True).returncode == 0
        return self.kind == AUDIT or sandbox_landlock.version() > 0

    def launcher(self, writable: Path) -> list[str]:
        """Return what stands before the interpreter. The other sandboxes are entered from inside it."""
        return _bubblewrap(writable) if self.kind == BUBBLEWRAP else []

    def script_status(self, status: int) -> int:
        """Bubblewrap reports a signal as a shell does."""
        return 128 - status if self.kind == BUBBLEWRAP and 128 < status <= 128 + signal.SIGSYS else status

    @property
    def description(self) -> str:
        if self.kind == BUBBLEWRAP:
            return f"bubblewrap {_BLOCKS}. It does not stop signals, or requests to local services on Unix sockets."
        if self.kind == LANDLOCK:
            truncation = " truncate()," if sandbox_landlock.version() < sandbox_landlock.TRUNCATE_VERSION else ""
            return (
                f"Landlock {_BLOCKS}. It does not stop changes to file modes and times,{truncation} writes to files in "
                "/dev/shm, signals, or requests to local services on Unix sockets."
            )
        return (
            f"a Python audit hook {_BLOCKS}, and refuses to start programs. It does not see native code (torch.save, "
            "HDF5, tf.io) or spawned multiprocessing workers, which can still overwrite or delete your files. "
            "For a full sandbox, interrupt now and install bubblewrap."
        )


def choose_sandbox(scratch: Path) -> Sandbox:
    wanted = os.environ.get(CHOICE_VARIABLE)
    if wanted and wanted not in KINDS:
        raise UsageError(f"{CHOICE_VARIABLE} must be one of {', '.join(KINDS)}.")
    for kind in [wanted] if wanted else KINDS:
        if Sandbox(kind).works(scratch):
            return Sandbox(kind)
    raise UsageError(f"{CHOICE_VARIABLE}: {wanted} does not work on this machine.")
