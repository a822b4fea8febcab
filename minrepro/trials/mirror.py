"""A stand-in for the user's working folder, in which relative paths still lead to their data.

Folders are real, so a script can add files to them. Files are links, which the sandbox lets it read but not write.
Those that the user's run wrote are copies, since the script will write them again.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from minrepro.probe.layout import SCRIPT_NAME

_LEVELS_UP = 2
_MAX_ENTRIES = 500  # the mirror is built for each trial; further folders are links
_MAX_TOP_ENTRIES = 20_000
_MAX_COPIED_BYTES = 1 << 30


def _entries(folder: Path, limit: int) -> list[Path]:
    try:
        with os.scandir(folder) as listing:
            return sorted(Path(entry.path) for entry in itertools.islice(listing, limit))
    except OSError:
        return []


@dataclass
class Mirror:
    """Lists what to make, link and copy. With no arguments it is an empty folder."""

    top: Path = Path("/")
    working: Path = Path("/")
    folders: list[Path] = field(default_factory=list)
    links: list[Path] = field(default_factory=list)
    copies: list[Path] = field(default_factory=list)

    @staticmethod
    def of(working: Path, written_since: float, ignored: Collection[Path]) -> Mirror:
        above = list(working.parents)[:_LEVELS_UP]
        mirror = Mirror(above[-1] if above else working, working)
        room, spare_bytes = _MAX_ENTRIES, _MAX_COPIED_BYTES
        waiting = deque(path for path in _entries(working, _MAX_TOP_ENTRIES) if path.name != SCRIPT_NAME)
        while waiting:
            path = waiting.popleft()
            with contextlib.suppress(OSError):
                status = path.stat()
                is_new = status.st_mtime >= written_since
                if path in ignored:
                    continue
                if path.is_dir() and path.name[0] not in "._" and len(inside := _entries(path, room + 1)) <= room:
                    mirror.folders.append(path)
                    waiting.extend(inside)
                    room -= len(inside)
                elif path.is_file() and is_new and status.st_size <= spare_bytes:
                    mirror.copies.append(path)
                    spare_bytes -= status.st_size
                else:
                    mirror.links.append(path)
        for folder in above:
            mirror.links += [path for path in _entries(folder, _MAX_ENTRIES // 4) if not working.is_relative_to(path)]
        return mirror

    def build(self, root: Path) -> Path:
        """Make the mirror under `root`, and return its working folder."""
        working = root / self.working.relative_to(self.top)
        working.mkdir(parents=True)
        for path in self.folders:
            (root / path.relative_to(self.top)).mkdir()
        for path in self.links:
            (root / path.relative_to(self.top)).symlink_to(path)
        for path in self.copies:
            with contextlib.suppress(OSError):
                shutil.copyfile(path, root / path.relative_to(self.top))
        return working
