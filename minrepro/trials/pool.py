"""The workers of one interpreter and device: used ones that wait, spare ones, and the parents that fork both."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from minrepro.model.budget import Budget
from minrepro.model.errors import Stopped
from minrepro.model.script import Script
from minrepro.probe import layout
from minrepro.trials.forks import ForkParent, ParentGone, Worker
from minrepro.trials.limits import IMPORT_TIMEOUT_S

# Many variables are read once, at import, so each set of them has a parent of its own.
_Key = tuple[str, tuple[tuple[str, str], ...]]
_MAX_OPENING = 3  # the driver makes contexts in turns, so with more at once each would come late
_LOOK_S = 0.01


def _key(framework: str, env: Mapping[str, str]) -> _Key:
    return framework, tuple(sorted(env.items()))


class WorkerPool:
    def __init__(self, python: str, env: Mapping[str, str], scratch: Path) -> None:
        self._python = python
        self._env = env
        self._scratch = scratch
        self._lock = threading.Condition()
        # A fork parent dies with the thread that started it, so one lasting thread starts them all.
        self._starter = ThreadPoolExecutor(1)
        self._parents: dict[_Key, ForkParent] = {}
        self._used: list[tuple[_Key, Worker]] = []
        self._busy: list[tuple[_Key, Worker]] = []
        self._stocked: _Key | None = None
        self._stock = 0
        self._opening: list[Worker] = []
        self._spares: list[Worker] = []  # open, and never used
        self._waiting = 0
        self._closed = False

    def parent(self, framework: str, env: Mapping[str, str]) -> ForkParent:
        """Returns at once. The parent imports in the background."""
        key = _key(framework, env)
        with self._lock:
            if self._closed:
                raise Stopped("closed")
            if key not in self._parents:
                command = [self._python, layout.MAIN, "worker", framework]
                arguments = (command, [str(os.getpid())], {**self._env, **env}, self._scratch)
                self._parents[key] = self._starter.submit(ForkParent, *arguments).result()
            return self._parents[key]

    def keep_in_stock(self, framework: str, env: Mapping[str, str], count: int) -> None:
        """From now on there are `count` such workers with an open device. Each one that dies is replaced."""
        with self._lock:
            if self._stocked != (key := _key(framework, env)):
                self._drop_spares()
            self._stocked, self._stock = key, count
            self._restock()

    def _drop_spares(self, wait: bool = False) -> None:
        spares, self._spares, self._opening, self._stocked = [*self._spares, *self._opening], [], [], None
        for worker in spares:
            worker.close(wait)

    def _open(self) -> int:
        return len(self._spares) + sum(key == self._stocked for key, _ in (*self._used, *self._busy))

    def _restock(self, extra: int = 0) -> None:
        if self._stocked is None:
            return
        framework, env = self._stocked
        try:
            for worker in [worker for worker in self._opening if worker.has_started()]:
                self._opening.remove(worker)
                self._spares.append(worker)
            wanted = max(self._stock - self._open(), self._waiting - len(self._spares) + extra)
            while len(self._opening) < min(wanted, _MAX_OPENING):
                self._opening.append(self.parent(framework, dict(env)).fork(opens_device=True))
        except ParentGone:  # the device does not open, which a plain fork will report
            self._drop_spares()

    def ready(self) -> int | None:
        """How many workers of the stock have their device open. None if no stock is kept."""
        with self._lock:
            self._restock()
            return None if self._stocked is None else self._open()

    def _at_hand(self, key: _Key, may_be_used: bool) -> Worker | None:
        self._restock()
        if used := [worker for other, worker in self._used if other == key and may_be_used]:
            # The one that has run most has loaded most kernels.
            worker = max(reversed(used), key=lambda worker: worker.trials)
            self._used.remove((key, worker))
            return worker
        if key != self._stocked:
            return self.parent(key[0], dict(key[1])).fork()
        return self._spares.pop(0) if self._spares else None

    def take(self, script: Script, may_be_used: bool, budget: Budget) -> Worker:
        """From a stock, whichever worker is free first."""
        key, deadline = _key(script.framework, script.env), time.monotonic() + IMPORT_TIMEOUT_S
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
            self._restock(extra=0 if may_be_used else _MAX_OPENING)
            return worker

    def give_back(self, script: Script, worker: Worker, keep: int) -> None:
        """At most `keep` used workers stay. One that is no longer usable is ended."""
        entry = (_key(script.framework, script.env), worker)
        if not worker.usable or script.exclusive:
            worker.close(wait=script.exclusive)
        with self._lock:
            self._busy.remove(entry)
            self._used += [entry] if worker.usable and not script.exclusive else []
            while len(self._used) > keep:
                self._used.pop(0)[1].close()
            self._restock()
            self._lock.notify_all()

    def empty(self) -> None:
        """End every waiting worker, and keep no stock. Their device memory is free when this returns."""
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
        self._starter.shutdown()
