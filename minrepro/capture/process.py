"""The files that the probe wrote for one process."""

from __future__ import annotations

import json
import mmap
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from minrepro.capture.events import Records, read_records
from minrepro.model.tensor import Data
from minrepro.probe import layout, ring

_SIGNAL_NAMES = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}


class Process:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @staticmethod
    def all_in(journal: Path) -> list[Process]:
        return [Process(path.parent) for path in sorted(journal.glob(f"process-*/{layout.PROCESS}"))]

    def _text(self, name: str) -> str:
        try:
            return (self.folder / name).read_text(errors="replace")
        except FileNotFoundError:
            return ""

    @cached_property
    def description(self) -> dict[str, Any]:
        return dict(json.loads(self._text(layout.PROCESS)))

    @cached_property
    def ending(self) -> dict[str, Any]:
        return dict(json.loads(self._text(layout.ENDING) or "{}"))

    @cached_property
    def records(self) -> Records:
        path = self.folder / layout.RING
        return read_records(ring.read_lines(str(path)) if path.exists() else [])

    def distinct(self) -> Records:
        return read_records(self._text(layout.DISTINCT).encode().splitlines(), recent_only=False)

    @property
    def tracer_log(self) -> str:
        return self._text(layout.TRACER_LOG)

    @cached_property
    def fatal_signal(self) -> tuple[str, float] | None:
        """The signal's name and time. A launcher hides the exit status, but the fault handler saw it."""
        heading = re.match(r"Fatal Python error: (.*)", self._text(layout.FAULT))
        name = heading and next((name for text, name in _SIGNAL_NAMES.items() if text in heading.group(1)), None)
        return (name, (self.folder / layout.FAULT).stat().st_mtime) if name else None

    def graph(self, key: str) -> Any:
        try:
            return json.loads(self._text(f"graph-{key}"))
        except ValueError:
            return None

    def values(self) -> dict[str, Data]:
        found = {}
        for path in self.folder.glob("values-*"):
            try:
                with path.open("rb") as file:  # mapped, since most reductions never look at the values
                    header, content = file.readline(), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                form = json.loads(header)
                array = np.frombuffer(content, form["dtype"], offset=len(header)).reshape(form["shape"])
            except (ValueError, TypeError):
                continue
            found[path.name.removeprefix("values-")] = Data(array)
        return found
