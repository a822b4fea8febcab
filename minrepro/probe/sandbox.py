"""Confines a process that is about to run a changed copy of the user's script."""

from __future__ import annotations

import os
import runpy
import sys
from typing import Sequence

from . import sandbox_audit, sandbox_landlock
from .layout import SCRIPT_NAME
from .lifetime import die_with

BUBBLEWRAP, LANDLOCK, AUDIT = "bubblewrap", "landlock", "audit"


def confine(kind: str, writable: Sequence[str]) -> None:
    """Enter the sandbox or raise, so that no script runs unconfined. Bubblewrap acts from outside, before we start."""
    if kind == LANDLOCK:
        sandbox_landlock.confine(writable)
    elif kind == AUDIT:
        sandbox_audit.confine(writable)
    elif kind != BUBBLEWRAP:
        raise ValueError(f"no such sandbox: {kind}")


def run_script() -> None:
    sys.argv = [SCRIPT_NAME]
    sys.path.insert(0, os.getcwd())
    runpy.run_path(os.path.abspath(SCRIPT_NAME), run_name="__main__")


def main(arguments: list[str]) -> None:
    """Run the script of the working folder in a fresh interpreter.

    The arguments are a sandbox and its writable folders.
    """
    kind = arguments[0]
    die_with(os.getppid())
    confine(kind, arguments[1:])
    if kind != AUDIT:
        os.execv(sys.executable, [sys.executable, SCRIPT_NAME])
    run_script()  # an audit hook does not survive exec
