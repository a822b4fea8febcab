"""What the trials of one runner may take of their GPU. `machine/neighbours.py` works that out."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from minrepro.model.script import Script

MIB_PER_WORKER = 1024  # a context with cuDNN and cuBLAS in it, and a few small tensors


@dataclass(frozen=True)
class Room:
    """The limits. By default there are none."""

    workers: int = sys.maxsize  # processes with the device open, idle ones included
    tensor_bytes: int = sys.maxsize  # for all running trials together
    is_shared: bool = False  # only if not may a single trial take more than that
    fraction: float | None = None  # of the card, to which each worker holds its framework's allocator
    may_fill: Callable[[], bool] = lambda: True  # asked when no process of ours has the device open

    def refuses(self, script: Script) -> bool:
        return self.is_shared and (script.fills_gpu or script.device_bytes > self.tensor_bytes)


class TensorMemory:
    """Lets trials wait until their tensors fit beside those of the others. They go in the order of asking."""

    def __init__(self, total: int) -> None:
        self._total = self._free = total
        self._changed = threading.Condition()
        self._queue: list[object] = []

    @contextlib.contextmanager
    def taken(self, wanted: int, before_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
        share, ticket = min(wanted, self._total), object()
        with self._changed:
            if share and (self._queue or self._free < share):
                before_waiting()
            self._queue.append(ticket)
            self._changed.wait_for(lambda: self._free >= share and (not share or self._queue[0] is ticket))
            self._queue.remove(ticket)
            self._free -= share
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._free += share
                self._changed.notify_all()
