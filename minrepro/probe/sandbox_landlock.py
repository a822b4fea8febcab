"""Landlock against writes, and a seccomp filter against the network. Both last through fork and exec."""

from __future__ import annotations

import ctypes
import errno
import glob
import os
import socket
import struct
from typing import Any, Sequence

SHARED_MEMORY = "/dev/shm"
TRUNCATE_VERSION = 3
_ACCELERATORS = ("nvidia*", "dri", "kfd", "dxg", "accel*", "vfio", "infiniband")
_PLAIN_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/ptmx")

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_QUERY_VERSION = _RULE_PATH_BENEATH = 1
_WRITE_FILE, _REMOVE_FILE, _MAKE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 5, 1 << 8, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = 0x1FF0
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_FILTER = 22, 38, 2
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _DENY = 0x7FFF0000, 0x00050000 | errno.EACCES
# Machine -> its audit architecture and its number for socket(2).
_MACHINES = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}


def accelerator_nodes() -> list[str]:
    return [path for pattern in _ACCELERATORS for path in sorted(glob.glob(f"/dev/{pattern}"))]


def _call(function: str, *arguments: Any) -> int:
    widened = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*widened)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result


def version() -> int:
    """Return the version of the kernel's Landlock interface, or 0 where it cannot be used."""
    try:
        return _call("syscall", _CREATE_RULESET, None, 0, _QUERY_VERSION) if os.uname().machine in _MACHINES else 0
    except OSError:
        return 0


def _allow(ruleset: int, path: str, access: int) -> None:
    if os.path.exists(path):
        descriptor = os.open(path, os.O_PATH)
        _call("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", access, descriptor), 0)
        os.close(descriptor)


def _block_writes(writable: Sequence[str]) -> None:
    interface = version()
    handled = _WRITE_FILE | _REMOVE_AND_MAKE | _REFER * (interface >= 2) | _TRUNCATE * (interface >= TRUNCATE_VERSION)
    ruleset = _call("syscall", _CREATE_RULESET, struct.pack("=Q", handled), 8, 0)
    for path in writable:
        _allow(ruleset, path, handled)
    # CUDA names its threads through /proc, and does not start if it cannot.
    for path in (*_PLAIN_DEVICES, *accelerator_nodes(), "/proc"):
        _allow(ruleset, path, handled & (_WRITE_FILE | _TRUNCATE))
    # Loader workers keep their locks and batches there.
    _allow(ruleset, SHARED_MEMORY, handled & (_WRITE_FILE | _TRUNCATE | _MAKE_FILE | _REMOVE_FILE))
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _block_network() -> None:
    """Landlock's own network rules need Linux 6.7, and miss UDP."""
    architecture, socket_call = _MACHINES[os.uname().machine]
    steps = (  # operation, steps skipped if true, if false, operand
        (_LOAD, 0, 0, 4),
        (_JUMP_IF_EQUAL, 0, 5, architecture),
        (_LOAD, 0, 0, 0),
        (_JUMP_IF_EQUAL, 0, 4, socket_call),
        (_LOAD, 0, 0, 16),
        (_JUMP_IF_EQUAL, 2, 0, socket.AF_UNIX),
        (_JUMP_IF_EQUAL, 1, 0, socket.AF_NETLINK),
        (_RETURN, 0, 0, _DENY),
        (_RETURN, 0, 0, _ALLOW),
    )
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in steps))
    _call("prctl", _PR_SET_SECCOMP, _SECCOMP_FILTER, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0)


def confine(writable: Sequence[str]) -> None:
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _block_writes(writable)
    _block_network()
