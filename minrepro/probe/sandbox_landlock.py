"""Landlock, which stops writes outside some folders. It lasts through fork and exec."""

from __future__ import annotations

import glob
import os
import struct
from typing import Sequence

from .seccomp import call_libc, give_up_privileges, is_known_machine

SHARED_MEMORY = "/dev/shm"
_TRUNCATE_VERSION = 3
_ACCELERATORS = ("nvidia*", "dri", "kfd", "dxg", "accel*", "vfio", "infiniband")
_PLAIN_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/ptmx")

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_QUERY_VERSION = _RULE_PATH_BENEATH = 1
_WRITE_FILE, _REMOVE_FILE, _MAKE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 5, 1 << 8, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = 0x1FF0


def accelerator_nodes() -> list[str]:
    return [path for pattern in _ACCELERATORS for path in sorted(glob.glob(f"/dev/{pattern}"))]


def version() -> int:
    """Return the version of the kernel's Landlock interface, or 0 where it cannot be used."""
    try:
        return call_libc("syscall", _CREATE_RULESET, None, 0, _QUERY_VERSION) if is_known_machine() else 0
    except OSError:
        return 0


def _allow(ruleset: int, path: str, access: int) -> None:
    if os.path.exists(path):
        descriptor = os.open(path, os.O_PATH)
        call_libc("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", access, descriptor), 0)
        os.close(descriptor)


def block_writes(writable: Sequence[str]) -> None:
    give_up_privileges()
    interface = version()
    handled = _WRITE_FILE | _REMOVE_AND_MAKE | _REFER * (interface >= 2) | _TRUNCATE * (interface >= _TRUNCATE_VERSION)
    ruleset = call_libc("syscall", _CREATE_RULESET, struct.pack("=Q", handled), 8, 0)
    for path in writable:
        _allow(ruleset, path, handled)
    # CUDA names its threads through /proc, and does not start if it cannot.
    for path in (*_PLAIN_DEVICES, *accelerator_nodes(), "/proc"):
        _allow(ruleset, path, handled & (_WRITE_FILE | _TRUNCATE))
    # Loader workers keep their locks and batches there.
    _allow(ruleset, SHARED_MEMORY, handled & (_WRITE_FILE | _TRUNCATE | _MAKE_FILE | _REMOVE_FILE))
    call_libc("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
