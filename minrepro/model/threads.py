"""The one owner of threads. A command makes one `Threads`, and all that runs beside something else starts here."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from minrepro.model.errors import Stopped

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

# Tasks wait for other tasks, so the pool must never be full. A thread is made only when none is idle.
_MAX_THREADS = 1024


class Threads:
    """A pool whose threads last until it is closed. That matters: a trial process dies with the thread that made it."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_MAX_THREADS, "minrepro")
        self._lock = threading.Lock()
        self._is_closed = False

    def start(self, work: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        with self._lock:
            if self._is_closed:
                raise Stopped("closed")
            return self._pool.submit(work, *args, **kwargs)

    def map(self, work: Callable[[T], R], items: Iterable[T], at_once: int = _MAX_THREADS) -> list[R]:
        """Run `work` on the items side by side, and return the results in order."""
        turns = threading.Semaphore(at_once)

        def in_turn(item: T) -> R:
            with turns:
                return work(item)

        return [future.result() for future in [self.start(in_turn, item) for item in items]]

    def close(self) -> None:
        """Start nothing more. What still runs ends when its budget is interrupted."""
        with self._lock:
            self._is_closed = True
        self._pool.shutdown(wait=False)
