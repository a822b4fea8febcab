"""The user's command line, and the interpreter that has the framework."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from minrepro.model.errors import UsageError
from minrepro.probe.protocol import Sources, Trail


def find_python(name: str | None) -> str:
    """Return the named interpreter, or that of the active environment."""
    if name is not None:
        found = shutil.which(name)
        if found is None:
            raise UsageError(f"--python: no such interpreter: {name}")
        return os.path.abspath(found)
    # pipx and uv give minrepro an environment of its own, which is never the user's.
    is_tool_environment = any(Path(sys.prefix, mark).exists() for mark in ("pipx_metadata.json", "uv-receipt.toml"))
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        python = Path(os.environ.get(variable) or "/nonexistent", "bin", "python")
        if python.exists() and (is_tool_environment or not _has_framework()):
            return str(python)
    if is_tool_environment or not _has_framework():
        return shutil.which("python") or shutil.which("python3") or sys.executable
    return sys.executable


def _has_framework() -> bool:
    from importlib.util import find_spec

    return any(find_spec(name) for name in ("torch", "jax", "tensorflow"))


@dataclass(frozen=True)
class Caller:
    """The user's own code, where it has called `minimize`."""

    trail: Trail
    sources: Sources


@dataclass(frozen=True)
class Command:
    """What the user asked to run."""

    argv: tuple[str, ...]
    python: str | None = None  # None where a launcher chooses it
    script: Path | None = None
    folder: Path | None = None  # to run in, if that is not ours
    caller: Caller | None = None  # of one that `minimize` has made

    def as_typed(self) -> list[str] | None:
        """Return what follows minrepro's own options on its command line."""
        if self.caller is not None:
            return None
        if self.script is not None:
            return [os.path.relpath(self.script), *self.argv[2:]]
        return list(self.argv[1:]) if self.python else ["--", *self.argv]

    @staticmethod
    def for_script(script: str, arguments: Sequence[str], python: str) -> Command:
        path = Path(script)
        if path.is_dir() and not (path / "__main__.py").exists():
            raise UsageError(f"{script} is a folder. Name the script in it.")
        if not path.exists():
            hint = f" To run a command, write: minrepro run -- {script} ..." if shutil.which(script) else ""
            raise UsageError(f"No such script: {script}.{hint}")
        if not os.access(path, os.R_OK):
            raise UsageError(f"Cannot read {script}: permission denied.")
        return Command((python, script, *arguments), python, path)

    @staticmethod
    def for_module(module: str, arguments: Sequence[str], python: str) -> Command:
        return Command((python, "-m", module, *arguments), python)

    @staticmethod
    def for_launcher(argv: Sequence[str]) -> Command:
        if shutil.which(argv[0]) is None:
            raise UsageError(f"No such command, or not executable: {argv[0]}")
        return Command(tuple(argv))
