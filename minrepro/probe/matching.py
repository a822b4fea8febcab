"""--match: stops the run at the first call after which the pattern stands on standard error.

The controller does the search, since standard error passes through it. After a call, a process that has written
anything asks whether there is a match. The answer comes once all that was written has been searched.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import socket
import sys
from typing import Any, Iterator

from . import layout
from .frames import unseen_in_tracebacks
from .journal import Journal

_MAX_LINE = 1 << 16
_ANSWER_TIMEOUT_S = 2.0


class LineSearch:
    """Finds the lines with a pattern in text that arrives in pieces. Each is found once, as soon as it matches."""

    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern)
        self._unfinished = ""
        self._has_found_unfinished = False

    def feed(self, text: str) -> list[str]:
        lines = re.split(r"[\r\n]", self._unfinished + text)
        self._unfinished = lines[-1][-_MAX_LINE:]
        new_lines = lines[1:] if self._has_found_unfinished else lines
        self._has_found_unfinished = self._pattern.search(self._unfinished) is not None
        return [line[:_MAX_LINE] for line in new_lines if self._pattern.search(line)]


@contextlib.contextmanager
def socket_address(journal_root: str) -> Iterator[str]:
    """Yield a name for the controller's socket. Its real path may be longer than an address can be."""
    folder = os.open(journal_root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{layout.MATCH_SOCKET}"
    finally:
        os.close(folder)


def _count_of_writes() -> bytes | None:
    """Return how many writes this process has made, or None where the kernel does not count them."""
    try:
        with open("/proc/self/io", "rb", buffering=0) as file:
            counters = dict(line.split(b": ") for line in file.read(4096).splitlines())
    except OSError:
        return None
    return counters[b"syscw"] if int(counters[b"rchar"]) else None


class LineWatcher:
    """Asks the controller for a match after each call that may have printed one."""

    def __init__(self, journal: Journal, pattern: str) -> None:
        self._journal = journal
        self._pattern = pattern
        self._writes_when_asked: bytes | None = None

    def _ask(self) -> str:
        with socket.socket(socket.AF_UNIX) as connection, socket_address(self._journal.root) as address:
            connection.settimeout(_ANSWER_TIMEOUT_S)
            connection.connect(address)
            return b"".join(iter(lambda: connection.recv(_MAX_LINE), b"")).decode(errors="replace")

    def after_call(self, serial: int) -> None:
        writes = _count_of_writes()
        if self._journal.has_stopped or (writes is not None and writes == self._writes_when_asked):
            return
        self._writes_when_asked = writes
        try:
            line = self._ask()
        except OSError:  # the controller has gone, or is held up by whoever reads its output
            return
        if line:
            self._journal.stop_run("match", serial, line, pattern=self._pattern)


def excuse_stdout(journal: Journal, pattern: str) -> None:
    """Tell the controller which matches are on standard output, where that shares a channel with standard error."""
    stream: Any = sys.stdout
    if stream is None or sys.stderr is None or not os.path.sameopenfile(1, 2):
        return
    write, search = stream.write, LineSearch(pattern)

    @functools.wraps(write)
    def searched_write(text: str) -> Any:
        with contextlib.suppress(TypeError, OSError):  # the real `write` words the error, if there is one
            for line in search.feed(text):
                with open(os.path.join(journal.root, layout.STDOUT_MATCHES), "ab") as file:
                    file.write(line.encode(errors="replace") + b"\n")
        return write(text)

    stream.write = unseen_in_tracebacks(searched_write)
