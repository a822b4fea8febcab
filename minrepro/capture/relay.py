"""Passes the command's standard error on to ours, and remembers its end."""

from __future__ import annotations

import contextlib
import os
import select
import threading
from concurrent.futures import Future, wait
from pathlib import Path

from minrepro.model.threads import Threads

TAIL_BYTES = 1 << 20
_FILE_LIMIT_BYTES = 64 << 20
_LAST_OUTPUT_S = 2.0  # a process that the command left behind may never stop writing


def _open_channel() -> tuple[int, int]:
    """Return a terminal where the user has one, so that progress bars and colours behave as they always do."""
    if not os.isatty(2):
        return os.pipe()
    import fcntl
    import termios
    import tty

    reader, writer = os.openpty()
    tty.setraw(writer)
    fcntl.ioctl(writer, termios.TIOCSWINSZ, fcntl.ioctl(2, termios.TIOCGWINSZ, bytes(8)))
    return reader, writer


class Relay:
    """With `file`, the text passes through that file, where the probe can read it too."""

    def __init__(self, file: Path | None = None) -> None:
        self._file = file
        if file is None:
            self._reader, self.writer = _open_channel()
        else:
            self.writer = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            self._reader = os.open(file, os.O_RDWR)
        self._tail = bytearray()
        self._ending = threading.Event()
        self._is_abandoned = False
        self._pumping: list[Future[None]] = []

    def start(self, threads: Threads) -> None:
        """Call once the command holds `writer`."""
        os.close(self.writer)
        self._pumping.append(threads.start(self._pump))

    def _pump(self) -> None:
        # A process that the command left behind may hold the channel open, so the end of file cannot be awaited.
        while not self._is_abandoned:
            if not select.select([self._reader], [], [], 0.02)[0]:
                if self._ending.is_set():
                    return
                continue
            try:
                chunk = os.read(self._reader, 1 << 16)
            except OSError:  # how a terminal says that its other side has closed
                return
            if chunk:
                self._pass_on(chunk)
            elif self._file is None or self._ending.is_set():
                return
            else:
                self._rest()

    def _rest(self) -> None:
        """Wait at the end of the file. It is emptied now and then, so that a long run does not fill the disk."""
        self._ending.wait(0.02)
        if _FILE_LIMIT_BYTES < os.lseek(self._reader, 0, os.SEEK_CUR) == os.fstat(self._reader).st_size:
            os.ftruncate(self._reader, os.lseek(self._reader, 0, os.SEEK_SET))

    def _pass_on(self, chunk: bytes) -> None:
        self._tail += chunk
        if len(self._tail) > 2 * TAIL_BYTES:
            del self._tail[:-TAIL_BYTES]
        with contextlib.suppress(OSError):
            while chunk:
                chunk = chunk[os.write(2, chunk) :]

    def finish(self) -> str:
        self._ending.set()
        if wait(self._pumping, timeout=_LAST_OUTPUT_S).done:
            os.close(self._reader)
        self._is_abandoned = True
        return self._tail.decode(errors="replace")
