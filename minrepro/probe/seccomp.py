"""Filters of system calls, and the kernel's channel on which another process decides about them."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import struct
from typing import Any, Iterable, NamedTuple

ASK = 0x7FC00000  # the call waits for the answer of whoever holds the listener
DENY = 0x00050000 | errno.EACCES
ABSENT = 0x00050000 | errno.ENOSYS  # callers fall back on an older call
ALLOW = 0x7FFF0000

_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_PR_SET_NO_NEW_PRIVS, _SET_FILTER, _NEW_LISTENER = 38, 1, 8
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_REQUEST, _RESPONSE = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# The number of each call on those two, or None where there is no such call.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "seccomp": (317, 277),
    "io_uring_setup": (425, 425),
    "socket": (41, 198),
    "connect": (42, 203),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "bind": (49, 200),
    "kill": (62, 129),
    "tkill": (200, 130),
    "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "pidfd_send_signal": (424, 424),
    "open": (2, None),
    "creat": (85, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "link": (86, None),
    "linkat": (265, 37),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "truncate": (76, 45),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
}


class Rule(NamedTuple):
    """What happens to one call. With `argument`, only if that is equal to `equals` or has any of `bits`."""

    call: str
    action: int
    argument: int | None = None
    equals: int | None = None
    bits: int = 0


class Request(NamedTuple):
    """A call that waits for an answer."""

    id: int
    thread: int
    call: str
    arguments: tuple[int, ...]


def is_known_machine() -> bool:
    return os.uname().machine in _ARCHITECTURES


def _numbers() -> dict[str, int]:
    column = list(_ARCHITECTURES).index(os.uname().machine)
    here = {name: numbers[column] for name, numbers in _NUMBERS.items()}
    return {name: number for name, number in here.items() if number is not None}


def call_libc(function: str, *arguments: Any) -> int:
    """Call a function of the C library, and raise OSError if it fails."""
    widened = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*widened)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"sandbox: {os.strerror(ctypes.get_errno())}")
    return result


def give_up_privileges() -> None:
    """Promise to gain none through a set-user-id program. The kernel asks for this before it confines a process."""
    call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def _steps(rule: Rule, number: int) -> list[tuple[int, int, int, int]]:
    """Return the instructions of a rule: each an operation, the steps skipped if true and if false, and an operand."""
    then = [(_RETURN, 0, 0, rule.action)]
    if rule.argument is not None:
        test = (_JUMP_IF_ANY_BIT, 0, 1, rule.bits) if rule.equals is None else (_JUMP_IF_EQUAL, 0, 1, rule.equals)
        then = [(_LOAD, 0, 0, _ARGUMENTS_AT + 8 * rule.argument), test, *then]
    return [(_LOAD, 0, 0, _NUMBER_AT), (_JUMP_IF_EQUAL, 0, len(then), number), *then]


def install(rules: Iterable[Rule], with_listener: bool = False) -> int:
    """Apply the first rule that fits to each call of this thread and of all that it starts. Return the listener."""
    numbers = _numbers()
    architecture = _ARCHITECTURES[os.uname().machine]
    steps = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_JUMP_IF_EQUAL, 1, 0, architecture), (_RETURN, 0, 0, DENY)]
    for rule in rules:
        if rule.call in numbers:
            steps += _steps(rule, numbers[rule.call])
    steps.append((_RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    give_up_privileges()
    return call_libc("syscall", numbers["seccomp"], _SET_FILTER, _NEW_LISTENER if with_listener else 0, program)


class Listener:
    """The deciding end of a filter. Both methods raise FileNotFoundError if the caller has been interrupted."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._names = {number: name for name, number in _numbers().items()}

    def receive(self) -> Request:
        buffer = bytearray(_REQUEST.size)
        fcntl.ioctl(self.descriptor, _RECEIVE, buffer)
        number, thread, _, call, _, _, *arguments = _REQUEST.unpack(buffer)
        return Request(number, thread, self._names[call], tuple(arguments))

    def answer(self, request: Request, error: int) -> None:
        """Let the call go on, or fail it with an error number."""
        fcntl.ioctl(self.descriptor, _SEND, _RESPONSE.pack(request.id, 0, -error, 0 if error else _CONTINUE))
