"""A folder for results that outlasts what the user's job does to it."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from minrepro.model.errors import UsageError

T = TypeVar("T")
_NEEDED_BYTES = 1 << 18


def check_writable(folder: Path) -> None:
    """Raise OSError if the folder could not take a small result. That is better known before a long run."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(_NEEDED_BYTES))
        file.flush()


class Destination:
    """A folder that is made again if it has gone. If it cannot be written, a temporary one takes its place."""

    def __init__(self, path: Path, notify: Callable[[str], None]) -> None:
        self.path = path  # as it is shown to the user
        self._absolute = path.absolute()  # the job may remove our working folder too
        self._notify = notify
        self._written: set[str] = set()
        self._lock = threading.Lock()

    def write(self, write_into: Callable[[Path], T], name: str | None = None) -> T:
        """Call `write_into` with the folder. The file or folder `name` is taken along if the folder moves later."""
        with self._lock:
            try:
                self._absolute.mkdir(parents=True, exist_ok=True)
                result = write_into(self._absolute)
            except OSError as error:
                result = self._write_elsewhere(write_into, f"Cannot write in {self.path}: {error.strerror}.")
            if name is not None:
                self._written.add(name)
            return result

    def _write_elsewhere(self, write_into: Callable[[Path], T], problem: str) -> T:
        try:
            spare = Path(tempfile.mkdtemp(prefix="minrepro-saved-"))
            result = write_into(spare)
        except OSError as error:
            raise UsageError(problem) from error
        for name in self._written:
            self._take_along(name, spare)
        self.path = self._absolute = spare
        self._notify(f"{problem} The result goes to {spare} instead. Copy it to a lasting place.")
        return result

    def _take_along(self, name: str, spare: Path) -> None:
        old, new = self._absolute / name, spare / name
        if not new.exists():
            with contextlib.suppress(OSError):
                new.parent.mkdir(exist_ok=True)
                shutil.copyfile(old, new)
