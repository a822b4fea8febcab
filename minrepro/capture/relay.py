"""Passes the command's standard error on to ours, and remembers its end."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import subprocess
import sys
import termios
import threading
import tty
from concurrent.futures import Future, wait

from minrepro.capture.matching import StderrSearch
from minrepro.model.threads import Threads

TAIL_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 16
_CHUNKS_IN_CHANNEL = 32  # at most: a terminal hands its text over in small pieces
_LAST_OUTPUT_S = 2.0  # a process that the command left behind may never stop writing
_COPY = "import os\nwhile chunk := os.read(0, 4096): os.write(1, chunk)"


def _copy_window_size(channel: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.ioctl(channel, termios.TIOCSWINSZ, fcntl.ioctl(2, termios.TIOCGWINSZ, bytes(8)))


def _open_channel() -> tuple[int, int]:
    """Return a terminal where the user has one, so that progress bars and colours behave as they always do."""
    if not os.isatty(2):
        return os.pipe()
    reader, writer = os.openpty()
    tty.setraw(writer)
    _copy_window_size(writer)
    return reader, writer


def _is_our_stderr(descriptor: int) -> bool:
    try:
        return os.path.sameopenfile(descriptor, 2)
    except OSError:  # one of them is closed
        return False


class Relay:
    """Owns the channel that the command writes to. All that passes through is shown to `search`, if there is one."""

    def __init__(self, search: StderrSearch | None = None) -> None:
        self._search = search
        self._reader, self.writer = _open_channel()
        self._tail = bytearray()
        self._ending = threading.Event()
        self._is_abandoned = False
        self._has_lost_reader = False
        self._pumping: list[Future[None]] = []

    def stdout_for(self, descriptor: int) -> int | None:
        """Return the command's standard output. Two streams with one target keep their order only in one channel."""
        if _is_our_stderr(descriptor):
            return self.writer
        return None if descriptor == 1 else descriptor

    def start(self, threads: Threads) -> None:
        """Call once the command holds `writer`."""
        os.close(self.writer)
        self._pumping.append(threads.start(self._pump))

    def _pump(self) -> None:
        try:
            if not self._copy_until_closed():
                self._hand_over()
        finally:
            os.close(self._reader)
            if self._search is not None:
                self._search.close()

    def _copy_until_closed(self) -> bool:
        """Return False if the command has ended, but a process that it left behind may still write."""
        is_terminal = os.isatty(self._reader)
        questions = [self._search.listener.fileno()] if self._search else []
        while not self._is_abandoned:
            if is_terminal:
                _copy_window_size(self._reader)
            is_last_look = self._ending.is_set()
            ready = select.select([self._reader, *questions], [], [], 0.02)[0]
            if not ready and is_last_look:
                return False
            if self._reader in ready and not self._copy_chunk():
                return True
            if self._search is not None and questions[0] in ready:
                self._answer_probe(self._search)
        return False

    def _copy_chunk(self) -> bool:
        """Return False if the channel is to be closed. That gives the command the broken pipe it would have had."""
        try:
            chunk = os.read(self._reader, _CHUNK_BYTES)
        except OSError:  # how a terminal says that its other side has closed
            return False
        self._pass_on(chunk)
        return bool(chunk) and not self._has_lost_reader

    def _answer_probe(self, search: StderrSearch) -> None:
        """Search all that was written before the question, and then answer it."""
        probe, _ = search.listener.accept()
        for _ in range(_CHUNKS_IN_CHANNEL):
            if not select.select([self._reader], [], [], 0)[0] or not self._copy_chunk():
                break
        search.answer(probe)

    def _hand_over(self) -> None:
        """Leave the channel to a process that outlives us, or what the command left running would die of a write."""
        copier = [sys.executable, "-I", "-S", "-c", _COPY]
        subprocess.Popen(copier, stdin=self._reader, stdout=2, stderr=subprocess.DEVNULL, start_new_session=True)

    def _pass_on(self, chunk: bytes) -> None:
        if self._search is not None:
            self._search.feed(chunk)
        self._tail += chunk
        if len(self._tail) > 2 * TAIL_BYTES:
            del self._tail[:-TAIL_BYTES]
        try:
            while chunk:
                select.select([], [2], [])  # another program may have made it non-blocking
                with contextlib.suppress(BlockingIOError):
                    chunk = chunk[os.write(2, chunk) :]
        except OSError as error:
            self._has_lost_reader |= isinstance(error, BrokenPipeError)

    @property
    def tail(self) -> str:
        return bytes(self._tail).decode(errors="replace")

    def finish(self) -> None:
        self._ending.set()
        wait(self._pumping, timeout=_LAST_OUTPUT_S)
        self._is_abandoned = True
        wait(self._pumping, timeout=_LAST_OUTPUT_S)
