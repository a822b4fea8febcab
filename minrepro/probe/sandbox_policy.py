"""Which calls of a sandboxed script stay inside its sandbox.

Its processes may signal each other and talk to each other, as ranks, loader workers and compilers do. Nothing may reach
another process. This guards against accidents: a hostile thread could change an argument after it has been read.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import glob
import ipaddress
import os
import socket
import struct
from typing import Sequence

from .sandbox_landlock import SHARED_MEMORY
from .seccomp import ABSENT, ASK, Request, Rule

_CURRENT_FOLDER = -100
_LONGEST_PATH = 4096
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
_SIGNALS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
# For each file that a call changes, the positions of a descriptor and of a path from there. Either may be missing.
_Files = Sequence["tuple[int | None, int | None]"]
_PATH, _DESCRIPTOR, _PATH_AT = ((None, 0),), ((0, None),), ((0, 1),)
# Landlock has no say in these.
_CHANGES_OF_ATTRIBUTES: dict[str, _Files] = {
    **dict.fromkeys(("truncate", "chmod", "chown", "lchown", "utime", "utimes"), _PATH),
    **dict.fromkeys(("setxattr", "lsetxattr", "removexattr", "lremovexattr"), _PATH),
    **dict.fromkeys(("fchmod", "fchown", "fsetxattr", "fremovexattr"), _DESCRIPTOR),
    **dict.fromkeys(("fchmodat", "fchownat", "utimensat"), _PATH_AT),
}
# Landlock stops these everywhere but in shared memory, where it cannot tell a trial's locks from a user's data set.
_CHANGES_OF_CONTENT: dict[str, _Files] = {
    **dict.fromkeys(("open", "creat", "unlink"), _PATH),
    **dict.fromkeys(("openat", "unlinkat"), _PATH_AT),
    **dict.fromkeys(("link", "rename"), ((None, 0), (None, 1))),
    **dict.fromkeys(("linkat", "renameat", "renameat2"), ((0, 1), (2, 3))),
}
_FLAGS_AT = {"open": 1, "openat": 2}


def rules(shares_machine: bool) -> list[Rule]:
    """Return the calls that a Policy must see. With `shares_machine`, mounts and network are not the trial's own."""
    found = [Rule(call, ASK) for call in (*_SIGNALS, "connect", "sendmsg")]
    found.append(Rule("sendto", ASK, argument=5, bits=0xFFFFFFFF))  # it has an address
    found += [Rule(call, ABSENT) for call in ("sendmmsg", "pidfd_send_signal", "io_uring_setup")]
    if shares_machine:
        found += [Rule(call, ASK) for call in ("bind", *_CHANGES_OF_ATTRIBUTES)]
        found += [Rule(call, ASK, _FLAGS_AT.get(call), bits=_WRITE_FLAGS) for call in _CHANGES_OF_CONTENT]
        found += [Rule(call, ABSENT) for call in ("openat2", "fchmodat2")]
    return found


def _signed(argument: int) -> int:
    return ctypes.c_int(argument).value


def _memory(thread: int, address: int, length: int) -> bytes:
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as file:
        return os.pread(file.fileno(), length, address)


def _is_in(path: str, folders: Sequence[str]) -> bool:
    return any((path + "/").startswith(folder + "/") for folder in folders)


def _parent_of(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return 0


def is_descendant(pid: int) -> bool:
    """Return whether this process has started that one, or one of its ancestors."""
    while pid > 1:
        pid = _parent_of(pid)
        if pid == os.getpid():
            return True
    return False


def descendants() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and is_descendant(int(name))]


def _own_sockets(table: str, inode_column: int) -> list[list[str]]:
    """Return the rows of one of the kernel's tables of sockets, for those that a descendant holds."""
    held = set()
    for pid in descendants():
        for link in glob.glob(f"/proc/{pid}/fd/*"):
            with contextlib.suppress(OSError):
                held.add(os.readlink(link))
    with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}", errors="replace") as file:
        rows = [line.split() for line in file]
        return [row for row in rows[1:] if f"socket:[{row[inode_column]}]" in held]
    return []


def _listens_on(port: int) -> bool:
    rows = [*_own_sockets("tcp", 9), *_own_sockets("tcp6", 9)]
    return any(row[1].endswith(f":{port:04X}") for row in rows)


def _is_this_machine(family: int, address: bytes) -> bool:
    host = ipaddress.ip_address(address[4:8] if family == socket.AF_INET else address[8:24])
    host = getattr(host, "ipv4_mapped", None) or host
    return host.is_loopback or host.is_unspecified


class Policy:
    """Decides about the calls of the descendants of this process."""

    def __init__(self, writable: Sequence[str]) -> None:
        self._writable = [os.path.realpath(path) for path in writable]
        self.made_in_shared_memory: set[str] = set()

    def error_for(self, request: Request) -> int:
        """Return the error number with which the call must fail, or 0 if it may go on."""
        if request.call in _SIGNALS:
            return self._about_signal(request)
        if request.call in _CHANGES_OF_ATTRIBUTES or request.call in _CHANGES_OF_CONTENT:
            return self._about_files(request)
        return self._about_socket(request)

    @staticmethod
    def _about_signal(request: Request) -> int:
        target = _signed(request.arguments[0])
        only_asks_if_alive = request.call == "kill" and request.arguments[1] == 0
        if only_asks_if_alive or (target > 0 and not os.path.exists(f"/proc/{target}")):
            return 0
        leader = abs(target) or os.getpgid(request.thread)  # a group is the trial's own if its leader is
        return 0 if is_descendant(leader) else errno.EPERM

    @staticmethod
    def _path(request: Request, descriptor_at: int | None, path_at: int | None) -> str:
        descriptor = _CURRENT_FOLDER if descriptor_at is None else _signed(request.arguments[descriptor_at])
        start = "cwd" if descriptor == _CURRENT_FOLDER else f"fd/{descriptor}"
        address = 0 if path_at is None else request.arguments[path_at]
        name = _memory(request.thread, address, _LONGEST_PATH).partition(b"\0")[0] if address else b""
        return os.path.realpath(os.path.join(f"/proc/{request.thread}/{start}", os.fsdecode(name)))

    def _may_change(self, path: str, is_landlocked: bool) -> bool:
        if _is_in(path, self._writable):
            return True
        if not _is_in(path, [os.path.realpath(SHARED_MEMORY)]):
            return is_landlocked
        if not os.path.lexists(path):
            self.made_in_shared_memory.add(path)
        return path in self.made_in_shared_memory

    def _about_files(self, request: Request) -> int:
        is_landlocked = request.call in _CHANGES_OF_CONTENT
        files = (_CHANGES_OF_CONTENT if is_landlocked else _CHANGES_OF_ATTRIBUTES)[request.call]
        paths = [self._path(request, *positions) for positions in files]
        return 0 if all(self._may_change(path, is_landlocked) for path in paths) else errno.EACCES

    @staticmethod
    def _address(request: Request) -> bytes:
        arguments = request.arguments
        if request.call == "sendmsg":
            pointer, length = struct.unpack("=QI", _memory(request.thread, arguments[1], 12))
        else:
            pointer, length = arguments[4:6] if request.call == "sendto" else arguments[1:3]
        return _memory(request.thread, pointer, min(_signed(length), _LONGEST_PATH)) if pointer else b""

    def _is_own_unix_socket(self, thread: int, name: bytes) -> bool:
        if name.startswith(b"\0"):  # it has a name and no file
            shown = name.replace(b"\0", b"@").decode(errors="replace")
            return any(row[7:] == shown.split() for row in _own_sockets("unix", 6))
        path = os.path.join(f"/proc/{thread}/cwd", os.fsdecode(name.partition(b"\0")[0]))
        return _is_in(os.path.realpath(path), self._writable)

    def _about_socket(self, request: Request) -> int:
        address = self._address(request)
        family = struct.unpack_from("=H", address)[0] if address else socket.AF_UNSPEC
        if family in (socket.AF_UNSPEC, socket.AF_NETLINK):  # its peer has been checked, or is the kernel
            return 0
        if family == socket.AF_UNIX:
            is_allowed = request.call == "bind" or self._is_own_unix_socket(request.thread, address[2:])
            return 0 if is_allowed else errno.ECONNREFUSED
        if family not in (socket.AF_INET, socket.AF_INET6):
            return errno.EACCES
        [port] = struct.unpack_from("!H", address, 2)
        if request.call == "bind":  # a port with a known number may be one that the user's next job needs
            return errno.EACCES if port else 0
        if not _is_this_machine(family, address):
            return errno.ENETUNREACH
        return 0 if _listens_on(port) else errno.ECONNREFUSED
