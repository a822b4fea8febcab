"""The text that a trial runs and that the user receives."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from minrepro.model.tensor import Data
from minrepro.probe.layout import SCRIPT_NAME

OBSERVE = "__observe__"  # a function that workers provide to scripts rendered for observation
NO_KERNELS = "__no_kernels__"  # another, after which a script ends where its compiler would build the kernels
SHUFFLE_HEAP = "__shuffle_heap__"  # another, which leaves the heap in a random state
_START_OF_PATH = re.compile(r"""["'](~(?=[/"'])|/(?!(?:dev|proc|sys)/)[\w.-]+)""")


@dataclass(frozen=True)
class Script:
    """A source text, and what a runner must know to run it."""

    framework: str
    source: str
    env: dict[str, str] = field(default_factory=dict)  # what `source` sets before its imports
    files: dict[str, Data] = field(default_factory=dict)  # .npy files that it reads
    exclusive: bool = False  # no other trial may hold device memory while it runs
    runs_alone: bool = False  # no other trial may run at all
    fills_gpu: bool = False  # it may take all the memory that is free, so no one else may be using the card
    device_bytes: int = 0  # about what its tensors take
    on_gpu: bool = False
    preallocates: bool = False  # in a fresh process it takes most of the device's memory, so those run in turns
    preload: tuple[str, ...] | None = ()  # modules for its fork parent to import; None if no fork may run it
    suits_spare_worker: bool = True  # it may run in a fork that has opened the device beforehand
    reads_working_folder: bool = False
    hangs_after: float | None = None  # it starts ranks, and has hung once all have been at rest for these seconds
    writes: tuple[str, ...] = ()  # text files that a cold run brings back from its folder

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr((self.source, self.files, self.reads_working_folder)).encode()).hexdigest()

    @property
    def may_read_own_files(self) -> bool:
        """Whether it can reach the user's data: through their working folder, or by a path that it spells out."""
        starts = _START_OF_PATH.findall(self.source)
        return self.reads_working_folder or any(os.path.exists(os.path.expanduser(start)) for start in starts)

    def write_files(self, folder: Path) -> None:
        for name, data in self.files.items():
            with (folder / f".{name}.tmp").open("wb") as draft:
                np.save(draft, data.array, allow_pickle=False)
            Path(draft.name).replace(folder / name)

    def write(self, folder: Path) -> None:
        self.write_files(folder)
        (folder / SCRIPT_NAME).write_bytes(self.source.encode())
