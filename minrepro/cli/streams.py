"""Standard output and error that cannot end a command: its result is on disk, whatever becomes of the printout."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import sys
from typing import Any


class _Forgiving(io.FileIO):
    """Says once that it cannot be written, and drops all that follows."""

    _has_failed = False

    def write(self, data: Any, /) -> int:
        if not self._has_failed:
            try:
                return super().write(data)
            except OSError as error:
                self._has_failed = True
                if error.errno != errno.EPIPE:  # a reader that has seen enough is no fault
                    with contextlib.suppress(OSError):
                        os.write(2, f"minrepro: cannot print: {error.strerror}. Files are written as usual.\n".encode())
        return len(data)


def _forgiving(stream: io.TextIOWrapper) -> io.TextIOWrapper:
    raw = io.BufferedWriter(_Forgiving(stream.fileno(), "w", closefd=False))
    # A C locale cannot print every character.
    return io.TextIOWrapper(raw, stream.encoding, errors="backslashreplace", line_buffering=True)


def guard_streams() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__"):
            setattr(sys, name, _forgiving(stream))
