"""Spreads trials over several runners, such as one for each GPU."""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Sequence
from dataclasses import replace

from minrepro.model.budget import Budget
from minrepro.model.errors import UsageError
from minrepro.model.script import Script
from minrepro.trials.limits import POLL_S
from minrepro.trials.outcome import Hint, Isolation, Outcome, Runner

_REST_S = 20.0
_PATIENCE_S = 300.0


class RunnerLost(Exception):
    """The machine went away, which says nothing about the trial."""


class SpreadRunner:
    """Gives each trial to a runner that is free, and to another if that one is lost."""

    def __init__(self, runners: Sequence[Runner]) -> None:
        self._resting: queue.PriorityQueue[tuple[float, int]] = queue.PriorityQueue()  # until when, and which
        self._runners = runners
        self.jobs = sum(runner.jobs for runner in runners)
        # Last in, first out: the runner that has just finished has a warm worker.
        self._free: queue.LifoQueue[Runner] = queue.LifoQueue()
        for turn in range(max(runner.jobs for runner in runners)):
            for runner in runners:
                if turn < runner.jobs:
                    self._free.put(runner)

    @property
    def ready(self) -> int:
        return sum(runner.ready for runner in self._runners)

    def expect(self, hint: Hint) -> None:
        for runner in self._runners:
            runner.expect(replace(hint, fresh_runs=()))  # there is no telling which runner will get those

    def run(self, script: Script, isolation: Isolation, timeout: float, budget: Budget) -> Outcome:
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            runner = self._take(budget)
            try:
                outcome = runner.run(script, isolation, timeout, budget)
            except RunnerLost as error:
                # It may come back on another node.
                self._resting.put((time.monotonic() + _REST_S, self._runners.index(runner)))
                if time.monotonic() > deadline + timeout:
                    raise UsageError(f"No node can run the trials: {error}") from error
            except BaseException:
                self._free.put(runner)
                raise
            else:
                self._free.put(runner)
                return outcome

    def _take(self, budget: Budget) -> Runner:
        while True:
            budget.check()
            with contextlib.suppress(queue.Empty):
                until, index = self._resting.get_nowait()
                if until <= time.monotonic():
                    return self._runners[index]
                self._resting.put((until, index))
            with contextlib.suppress(queue.Empty):
                return self._free.get(timeout=POLL_S)

    def close(self) -> None:
        for runner in self._runners:
            runner.close()
