"""--match: searches the command's standard error, and tells its probes what has been found.

Two streams with one target share one channel, so that they keep their order. The probe then lists the matching lines
that it has seen go to standard output, and those do not count.
"""

from __future__ import annotations

import codecs
import contextlib
import socket
from pathlib import Path

from minrepro.probe import layout
from minrepro.probe.matching import LineSearch, socket_address


class StderrSearch:
    """Holds the first matching line. A probe asks for it by connecting to `listener`."""

    def __init__(self, pattern: str, journal: Path) -> None:
        self.found: str | None = None
        self._lines = LineSearch(pattern)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stdout_lines = (journal / layout.STDOUT_MATCHES).open("w+", encoding="utf-8", errors="replace")
        self._excused: list[str] = []
        self.listener = socket.socket(socket.AF_UNIX)
        with socket_address(str(journal)) as address:
            self.listener.bind(address)
        self.listener.listen()

    def feed(self, chunk: bytes) -> None:
        if self.found is None:
            matches = self._lines.feed(self._decoder.decode(chunk))
            self.found = next((line for line in matches if not self._is_from_stdout(line)), None)

    def _is_from_stdout(self, line: str) -> bool:
        """Either side may have seen the line before its end was written."""
        self._excused += self._stdout_lines.read().splitlines()
        excuse = next((known for known in self._excused if known in line or line in known), None)
        if excuse is not None:
            self._excused.remove(excuse)
        return excuse is not None

    def answer(self, probe: socket.socket) -> None:
        with probe, contextlib.suppress(OSError):
            probe.sendall((self.found or "").encode())

    def close(self) -> None:
        self.listener.close()
        self._stdout_lines.close()
