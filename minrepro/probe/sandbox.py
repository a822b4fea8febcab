"""Confines a process that is about to run a changed copy of the user's script."""

from __future__ import annotations

import json
import os
import runpy
import socket
import sys

from . import sandbox_audit, sandbox_guard, sandbox_landlock, seccomp
from .layout import SCRIPT_NAME
from .lifetime import die_with
from .protocol import Confinement

BUBBLEWRAP, LANDLOCK, AUDIT = "bubblewrap", "landlock", "audit"


def _block_network() -> None:
    """Refuse every socket that could leave the machine. Landlock's own rules for that need Linux 6.7, and miss UDP."""
    local = [seccomp.Rule("socket", seccomp.ALLOW, 0, equals=family) for family in (socket.AF_UNIX, socket.AF_NETLINK)]
    seccomp.install([*local, seccomp.Rule("socket", seccomp.DENY)])


def confine(confinement: Confinement) -> None:
    """Enter the sandbox or raise, so that no script runs unconfined. Bubblewrap acts from outside, before we start."""
    kind, writable = confinement["kind"], confinement["writable"]
    if kind not in (BUBBLEWRAP, LANDLOCK, AUDIT):
        raise ValueError(f"no such sandbox: {kind}")
    if confinement["is_sealed"]:
        sandbox_guard.enter(writable, shares_machine=kind != BUBBLEWRAP)
    elif kind == LANDLOCK:
        _block_network()
    if kind == LANDLOCK:
        sandbox_landlock.block_writes(writable)
    elif kind == AUDIT:
        sandbox_audit.confine(writable)


def run_script() -> None:
    sys.argv = [SCRIPT_NAME]
    sys.path.insert(0, os.getcwd())
    runpy.run_path(os.path.abspath(SCRIPT_NAME), run_name="__main__")


def main(arguments: list[str]) -> None:
    """Run the script of the working folder in a fresh interpreter. The one argument is a Confinement, as JSON."""
    confinement: Confinement = json.loads(arguments[0])
    die_with(os.getppid())
    confine(confinement)
    if confinement["kind"] != AUDIT:
        os.execv(sys.executable, [sys.executable, SCRIPT_NAME])
    run_script()  # an audit hook does not survive exec
