"""Answers the reducer's question, "does this still fail the same way?": render, run, match and remember."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from minrepro.engine.evidence import Evidence
from minrepro.engine.trials import Trials
from minrepro.model.budget import Budget
from minrepro.model.failure import Failure
from minrepro.model.guess import Guess
from minrepro.model.masking import Mask
from minrepro.model.messages import is_out_of_memory
from minrepro.reduce.subject import Subject
from minrepro.symptoms.base import Symptom
from minrepro.trials.outcome import Isolation, Outcome

T = TypeVar("T")
_CHEAP_TRIAL_S = 0.1  # below this on average, a second worker costs more to start than it saves
_FEWEST_TIMED = 8  # so that one trial which loads a library does not decide
_PATIENCE_S = 0.6
_MAX_COLD_CONFIRMATIONS = 10  # each takes seconds, and a reliable script is at hand by then
_TIMEOUT_FACTOR = 5
_GPU_SLACK_S = 20.0  # a smaller program is seldom slower, but may wait for a busy device


@dataclass(frozen=True)
class Observation:
    """How a variant of the reduced case ended, for the explanation."""

    same: bool
    passed: bool
    summary: str
    is_known: bool = True  # False for a trial that was cut off, or ran out of memory

    @classmethod
    def of(cls, outcome: Outcome, same: bool = False) -> Observation:
        is_known = not outcome.cut_off and (same or not is_out_of_memory(outcome.summary))
        return cls(same, outcome.passed and not same, outcome.summary, is_known)

    @property
    def fails_differently(self) -> bool:
        return self.is_known and not self.same and not self.passed

    @property
    def words(self) -> str:
        return "passes" if self.passed else "fails differently"


class Oracle(Generic[T]):
    """Judges the cases of one subject for one symptom, on a given standard of evidence."""

    def __init__(self, trials: Trials, subject: Subject[T], symptom: Symptom) -> None:
        self.trials = trials
        self.subject = subject
        self.symptom = symptom
        self.evidence = Evidence()
        self.runs_alone = False  # its cases take the whole device, so none is tried beside another
        self.original: T | None = None  # the first failing case, whose twins every later one must keep
        self._shown: dict[Hashable, tuple[Failure, float | None]] = {}  # its wording, and its seconds if it ended
        self._rejection_seconds: list[float] = []
        self._cold_confirmations = 0

    def requiring(self, evidence: Evidence) -> Oracle[T]:
        """Return a copy that judges on other evidence. It shares what has been seen to fail."""
        other = copy.copy(self)
        other.evidence = evidence
        other._rejection_seconds = []
        other._cold_confirmations = 0
        return other

    def starting_from(self, guess: Guess[T], isolation: Isolation) -> Oracle[T]:
        """Return the oracle that accepts only the same bug as this guess."""
        other = copy.copy(self)
        other.subject = self.subject.starting_from(guess, isolation)
        script = self.subject.render(guess.program)
        other.runs_alone = script.exclusive or script.runs_alone
        return other

    @property
    def trial_count(self) -> int:
        return self.trials.count

    @property
    def width(self) -> int:
        """How many candidates may be tried at once."""
        jobs = self.trials.runner.ready
        if self.runs_alone:
            return 1
        return jobs - 1 if jobs > 2 else jobs  # one place stays free for the trial that matters next

    @property
    def patience(self) -> float:
        """The seconds to wait for a trial before others are started beside it. Only a rejection makes those useful."""
        usual = sum(self._rejection_seconds) / max(len(self._rejection_seconds), _FEWEST_TIMED)
        is_slow = self.evidence.isolation is not Isolation.WARM or self.subject.has_slow_trials
        return 0 if is_slow or usual > _CHEAP_TRIAL_S else _PATIENCE_S

    def shown(self, case: T, outcome: Outcome) -> Failure | None:
        """Return the failure as this outcome shows it, if it does, and remember that for the case."""
        judged = self.subject.judged(case, outcome)
        if judged is None:
            return None
        failure = self.symptom.shown_by(judged)
        if failure is not None:
            seconds = None if outcome.cut_off else outcome.seconds
            self._shown[self.subject.fingerprint(case)] = (failure, seconds)
        return failure

    def title(self, case: T) -> str:
        """Return the first line for the case's script, worded as its last failing trial was."""
        failure, _ = self._shown.get(self.subject.fingerprint(case), (None, None))
        if failure is None:
            failure = self.symptom.masked(Mask())
        placed = self.subject.placed(case, self.symptom.failure)
        return self.symptom.title(Failure(failure.kind, failure.type, failure.message, placed.op, placed.phase))

    def calibrate(self, case: T) -> float | None:
        """Set the time limit from a trial of this case that showed the failure, and return that trial's seconds."""
        _, seconds = self._shown.get(self.subject.fingerprint(case), (None, None))
        if seconds is not None:
            slack = _GPU_SLACK_S if self.subject.render(case).on_gpu else self.symptom.slack_seconds
            self.trials.timeout = _TIMEOUT_FACTOR * seconds + slack
        return seconds

    def run(self, case: T, isolation: Isolation) -> Outcome:
        return self.trials.run(self.subject.render(case), isolation)

    def shows(self, case: T, isolation: Isolation) -> bool:
        return self.shown(case, self.run(case, isolation)) is not None

    def failure_rate(self, case: T, isolation: Isolation, runs: int) -> float:
        outcomes = self.trials.repeat(self.subject.render(case), isolation, runs)
        return sum(self.shown(case, outcome) is not None for outcome in outcomes) / runs

    def fails(self, case: T, budget: Budget | None = None) -> bool:
        """Screen a candidate: return whether any of the evidence's runs shows the failure."""
        if not self.subject.admits(case):
            return False
        script = self.subject.screening(case)
        run = functools.partial(self.trials.run, script, self.evidence.isolation, budget=budget)
        for _ in range(self.evidence.runs):
            outcome = run()
            if self.shown(case, outcome) and self.symptom.is_clear_in(outcome, script, run):
                return True
            self._rejection_seconds.append(outcome.seconds)
        return False

    def confirms(self, case: T) -> bool:
        """Return whether a candidate that `fails` also meets the costlier parts of the evidence."""
        evidence = self.evidence
        if not self.subject.is_valid(case):
            return False
        if evidence.checks_twin and not self.keeps_twin(case):
            return False
        if not all(self.shows(case, Isolation.FORK) for _ in range(evidence.fork_runs)):
            return False
        if not evidence.cold_runs:
            return True
        self._cold_confirmations += 1
        is_affordable = self._cold_confirmations <= _MAX_COLD_CONFIRMATIONS
        return is_affordable and self.failure_rate(case, Isolation.COLD, evidence.cold_runs) == 1

    def keeps_twin(self, case: T) -> bool:
        """Say whether what makes the original pass makes this case pass too.

        The case is tried first, since it is small. The original runs only if there is a doubt.
        """
        if self.original is None or case is self.original:
            return True
        if self._has_lost_its_trigger(self.original, case):
            return False
        twins = self.subject.twins(self.original)
        for twin in twins.values():
            seen = self.observation(twin(case))
            if seen.passed:
                return True
            if seen.is_known and self.observation(twin(self.original)).passed:
                return self._passes_as_a_small_case(case, twins.keys())
        return True

    def _has_lost_its_trigger(self, original: T, case: T) -> bool:
        """Return whether the original passes without some arguments, and the case fails without them all the same."""
        omissions = self.subject.omissions(original, case)
        return any(self.observation(omit(case)).same and self.observation(omit(original)).passed for omit in omissions)

    def _passes_as_a_small_case(self, case: T, known: Collection[str]) -> bool:
        """Ask the twins that come before all the `known` ones. The original was too large for those, as for the CPU."""
        twins = self.subject.twins(case)
        better = itertools.takewhile(lambda name: name not in known, twins)
        return any(self.observation(twins[name](case)).passed for name in better)

    def observation(self, case: T) -> Observation:
        outcome = self.trials.remembered(self.subject.render(case))
        if outcome is None or outcome.passed:
            outcome = self.trials.recall(self.subject.awaited(case), self.evidence.isolation)
        return self.judge(case, outcome)

    def judge(self, case: T, outcome: Outcome) -> Observation:
        return Observation.of(outcome, same=self.shown(case, outcome) is not None)
