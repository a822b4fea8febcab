"""Runs the scripts of one investigation: counts them, remembers how they ended, and learns how long they may take."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import replace

from minrepro.model.budget import Budget
from minrepro.model.messages import is_out_of_memory
from minrepro.model.progress import Progress
from minrepro.model.script import Script
from minrepro.model.threads import Threads
from minrepro.trials.outcome import Hint, Isolation, Outcome, Runner

OWN_FAULT = "A trial script was written wrongly, which is a bug in minrepro."
COULD_NOT = "By a fault of its own, minrepro could not"
FULL_RUN_S = 60.0  # an op that passes does all its work, where the one that failed may have done none
_FIRST_TRIAL_S = 120.0
_LONGEST_TRIAL_S = 5 * _FIRST_TRIAL_S
_IMPORT_S = 120.0
_LEAST_IMPORT_S = 20.0
_IMPORT_SLACK_S = 2
_SLOWDOWN = 3  # a run may take this many times as long as one that was timed
_FEWEST_REPEATS_AT_ONCE = 3
_MAX_REMEMBERED_OUTPUT = 20_000


class Trials:
    """Stands between the engine and a runner."""

    def __init__(
        self, runner: Runner, threads: Threads, budget: Budget, progress: Progress, timeout: float = _FIRST_TRIAL_S
    ) -> None:
        self.runner = runner
        self.threads = threads
        self.budget = budget
        self.progress = progress
        self.count = 0
        self.timeout = timeout
        self.import_seconds = _IMPORT_S  # the most that a fresh process may take before its script starts
        self._outcomes: dict[str, Outcome] = {}
        self._has_reported_fault = False
        self._hint: Hint | None = None
        self._lock = threading.Lock()

    def learn_from_script(self, seconds: float) -> None:
        """Set the time limits from how long the user's script took to import the framework and reach the failure."""
        allowed = _SLOWDOWN * seconds
        self.timeout = max(self.timeout, min(allowed, _LONGEST_TRIAL_S))
        self.import_seconds = min(max(allowed, _LEAST_IMPORT_S), _IMPORT_S)

    def expect(self, hint: Hint) -> None:
        self._hint = hint
        self.runner.expect(hint)

    def wind_down(self) -> None:
        """Open no more spare workers unless a trial waits for one: they would hold up the fresh processes."""
        if self._hint is not None and self._hint.spare_workers:
            self.runner.expect(Hint(self._hint.framework, self._hint.env, spare_workers=1))

    @contextlib.contextmanager
    def on(self, budget: Budget) -> Iterator[None]:
        """Charge trials to another budget for a while."""
        usual = self.budget
        self.budget = budget
        try:
            yield
        finally:
            self.budget = usual

    def run(
        self, script: Script, isolation: Isolation, least_seconds: float = 0, budget: Budget | None = None
    ) -> Outcome:
        """Run a script once. `least_seconds` raises the time limit for this trial alone."""
        budget = budget or self.budget
        budget.check()
        timeout = max(self.timeout, least_seconds)
        if isolation is Isolation.COLD:
            timeout += self.import_seconds
        outcome = self.runner.run(script, isolation, timeout, budget)
        if self.runner.jobs > 1 and not script.exclusive and is_out_of_memory(outcome.summary):
            # A trial beside it may have held the memory, so this was no verdict.
            budget.give_way()
            outcome = self.runner.run(replace(script, exclusive=True), isolation, timeout, budget)
        if isolation is Isolation.COLD:
            if not outcome.cut_off:  # a fresh process that hangs should not cost minutes
                self.import_seconds = min(self.import_seconds, _SLOWDOWN * outcome.seconds + _IMPORT_SLACK_S)
        elif len(outcome.output) < _MAX_REMEMBERED_OUTPUT:
            self._outcomes[script.digest] = outcome
        with self._lock:
            self.count += 1
        self.progress.trial(outcome.summary)
        return outcome

    def report_own_fault(self, outcome: Outcome) -> None:
        """Tell the user, once, of a script that minrepro has written wrongly."""
        if not self._has_reported_fault:
            self._has_reported_fault = True
            self.progress.notice(f"{OWN_FAULT} The search goes on without it. It ended with {outcome.summary}")

    def remembered(self, script: Script) -> Outcome | None:
        return self._outcomes.get(script.digest)

    def recall(self, script: Script, isolation: Isolation) -> Outcome:
        """Return how the script ended before, or run it. The explanation asks mostly about scripts that were tried."""
        return self.remembered(script) or self.run(script, isolation, FULL_RUN_S)

    def repeat(self, script: Script, isolation: Isolation, runs: int, budget: Budget | None = None) -> list[Outcome]:
        at_once = max(self.runner.jobs, _FEWEST_REPEATS_AT_ONCE)
        return self.threads.map(lambda _: self.run(script, isolation, budget=budget), range(runs), at_once)
