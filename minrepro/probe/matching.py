"""--match: stops the run at the first call after which the pattern stands on standard error.

In this mode the controller makes standard error a file. Native code and Python both write to it at once, so looking
at its size after each call names the call that printed the line.
"""

from __future__ import annotations

import os
import re

from . import layout
from .journal import Journal

_MAX_LINE = 1 << 16


class LineWatcher:
    """Reads what has been added to standard error since the last call."""

    def __init__(self, journal: Journal, pattern: str) -> None:
        self._journal = journal
        self._pattern = pattern
        self._file = os.open(os.path.join(journal.root, layout.STDERR), os.O_RDONLY)
        self._position = os.fstat(self._file).st_size
        self._unfinished = b""

    def after_call(self, serial: int) -> None:
        size = os.fstat(self._file).st_size
        if size < self._position:  # the controller has emptied it
            self._position = 0
        if size == self._position:
            return
        chunk = os.pread(self._file, size - self._position, self._position)
        self._position += len(chunk)
        text = self._unfinished + chunk
        self._unfinished = text.rpartition(b"\n")[2][-_MAX_LINE:]
        for line in text.decode(errors="replace").splitlines():
            if re.search(self._pattern, line):
                self._journal.stop_run("match", serial, line[:_MAX_LINE], pattern=self._pattern)
