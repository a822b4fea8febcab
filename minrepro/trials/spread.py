"""Spreads trials over several runners, such as one for each GPU."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Mapping, Sequence

from minrepro.model.budget import Budget
from minrepro.model.errors import UsageError
from minrepro.model.script import Script
from minrepro.trials.limits import POLL_S
from minrepro.trials.outcome import Isolation, Outcome, Runner

_REST_S = 20.0
_PATIENCE_S = 300.0


class RunnerLost(Exception):
    """The machine went away, which says nothing about the trial."""


class SpreadRunner:
    def __init__(self, runners: Sequence[Runner], budget: Budget) -> None:
        self._budget = budget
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

    def prepare(self, framework: str, env: Mapping[str, str], stock: int = 0) -> None:
        for runner in self._runners:
            runner.prepare(framework, env, stock)

    def run(self, script: Script, isolation: Isolation, timeout: float) -> Outcome:
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            runner = self._take()
            try:
                outcome = runner.run(script, isolation, timeout)
            except RunnerLost as error:
                self._rest(runner)
                if time.monotonic() > deadline + timeout:
                    raise UsageError(f"No node can run the trials: {error}") from error
            except BaseException:
                self._free.put(runner)
                raise
            else:
                self._free.put(runner)
                return outcome

    def _take(self) -> Runner:
        while True:
            self._budget.check()
            with contextlib.suppress(queue.Empty):
                return self._free.get(timeout=POLL_S)

    def _rest(self, runner: Runner) -> None:
        """It may come back on another node."""
        timer = threading.Timer(_REST_S, self._free.put, [runner])
        timer.daemon = True
        timer.start()

    def close(self) -> None:
        for runner in self._runners:
            runner.close()
