"""The workers of one interpreter and device: used ones that wait, spare ones, and the parents that fork both."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from minrepro.model.budget import Budget
from minrepro.model.errors import Stopped
from minrepro.trials.forks import ForkParent, ParentGone, Worker
from minrepro.trials.limits import IMPORT_TIMEOUT_S

_MAX_OPENING = 3  # the driver makes contexts in turns, so with more at once each would come late
_LOOK_S = 0.01


class ParentKey(NamedTuple):
    """What a fork parent has imported. Many variables are read once, at import, so they are part of that."""

    framework: str
    variables: tuple[tuple[str, str], ...]
    preload: tuple[str, ...] = ()
    may_keep_spares: bool = True


class WorkerPool:
    """Hands out the cheapest worker that a trial may have."""

    def __init__(self, start_parent: Callable[[ParentKey], ForkParent]) -> None:
        self._start_parent = start_parent
        self._lock = threading.Condition()
        self._parents: dict[ParentKey, ForkParent] = {}
        self._used: list[tuple[ParentKey, Worker]] = []
        self._busy: list[tuple[ParentKey, Worker]] = []
        self._spare_key: ParentKey | None = None
        self._wanted_open = 0
        self._opening: list[Worker] = []
        self._spares: list[Worker] = []  # open, and never used
        self._waiting = 0
        self._closed = False
        self._fresh = 0  # processes that run beside the workers
        self.most_open = sys.maxsize  # of all those together

    @property
    def count(self) -> int:
        return len(self._used) + len(self._busy) + len(self._spares) + len(self._opening) + self._fresh

    def _free_a_place(self) -> None:
        while self.count >= self.most_open and (self._used or self._spares or self._opening):
            worker = self._used.pop(0)[1] if self._used else (self._spares or self._opening).pop()
            worker.close(wait=True)

    @contextlib.contextmanager
    def making_room(self) -> Iterator[None]:
        """Count a fresh process while it runs. An idle worker gives way to it if need be."""
        with self._lock:
            self._free_a_place()
            self._fresh += 1
        try:
            yield
        finally:
            with self._lock:
                self._fresh -= 1

    def parent(self, key: ParentKey) -> ForkParent:
        """Return the parent at once. It imports in the background."""
        with self._lock:
            if self._closed:
                raise Stopped("closed")
            if key not in self._parents:
                self._parents[key] = self._start_parent(key)
            return self._parents[key]

    def keep_spare_workers(self, key: ParentKey, count: int) -> None:
        """From now on there are `count` such workers with an open device. Each one that dies is replaced."""
        with self._lock:
            if self._spare_key != key:
                self._drop_spares()
            self._spare_key, self._wanted_open = key, count
            self._replenish()

    def _drop_spares(self, wait: bool = False) -> None:
        spares, self._spares, self._opening, self._spare_key = [*self._spares, *self._opening], [], [], None
        for worker in spares:
            worker.close(wait)

    def _open(self) -> int:
        return len(self._spares) + sum(key == self._spare_key for key, _ in (*self._used, *self._busy))

    def _replenish(self, extra: int = 0) -> None:
        if self._spare_key is None:
            return
        try:
            for worker in [worker for worker in self._opening if worker.has_started()]:
                self._opening.remove(worker)
                self._spares.append(worker)
            wanted = max(self._wanted_open - self._open(), self._waiting - len(self._spares) + extra)
            while len(self._opening) < min(wanted, _MAX_OPENING) and self.count < self.most_open:
                self._opening.append(self.parent(self._spare_key).fork(opens_device=True))
        except ParentGone:  # the device does not open, which a plain fork will report
            self._drop_spares()

    def ready(self) -> int | None:
        """Return how many workers have their device open, or None if no spare ones are kept."""
        with self._lock:
            self._replenish()
            return None if self._spare_key is None else self._open()

    def _at_hand(self, key: ParentKey, may_be_used: bool) -> Worker | None:
        self._replenish()
        if used := [worker for other, worker in self._used if other == key and may_be_used]:
            # The one that has run most has loaded most kernels.
            worker = max(reversed(used), key=lambda worker: worker.trials)
            self._used.remove((key, worker))
            return worker
        if key == self._spare_key and self._spares:
            return self._spares.pop(0)
        if key == self._spare_key and (self._opening or self.count < self.most_open):
            return None
        self._free_a_place()
        return self.parent(key).fork()

    def take(self, key: ParentKey, may_be_used: bool, budget: Budget) -> Worker:
        """Return a worker. Where spare ones are kept, it is whichever is free first."""
        deadline = time.monotonic() + IMPORT_TIMEOUT_S
        with self._lock:
            if (worker := self._at_hand(key, may_be_used)) is None:
                self._waiting += 1
                try:
                    while (worker := self._at_hand(key, may_be_used)) is None:
                        budget.check()
                        if time.monotonic() > deadline:
                            self._drop_spares()
                        self._lock.wait(_LOOK_S)
                finally:
                    self._waiting -= 1
            self._busy.append((key, worker))
            self._replenish(extra=0 if may_be_used else _MAX_OPENING)
            return worker

    def give_back(self, key: ParentKey, worker: Worker, keep: int, must_go: bool) -> None:
        """At most `keep` used workers stay. One that is no longer usable is ended."""
        entry = (key, worker)
        if not worker.usable or must_go:
            worker.close(wait=must_go)
        with self._lock:
            self._busy.remove(entry)
            self._used += [entry] if worker.usable and not must_go else []
            while len(self._used) > keep:
                self._used.pop(0)[1].close()
            self._replenish()
            self._lock.notify_all()

    def empty(self) -> None:
        """End every waiting worker, and keep no spare ones. Their device memory is free when this returns."""
        with self._lock:
            self._drop_spares(wait=True)
            used, self._used = self._used, []
        for _, worker in used:
            worker.close(wait=True)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._drop_spares()
            for _, worker in self._used:
                worker.close()
            for parent in self._parents.values():
                parent.close()
