"""Runs the passes of one reduction, and the trials that they ask for."""

from __future__ import annotations

import copy
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from minrepro.model.budget import Budget
from minrepro.model.report import PassCount
from minrepro.model.threads import Threads
from minrepro.reduce.answers import Answers, Judge
from minrepro.reduce.foresight import Asking, Foresight, PassStart, smaller
from minrepro.reduce.problem import Problem, Question, Reply
from minrepro.reduce.subject import Subject

T = TypeVar("T")
S = TypeVar("S", bound=Subject[Any])
_FEWEST_JOBS_TO_REHEARSE = 3  # with two, a trial that turns out needless has slowed the one that mattered


class Reduction(Problem[T, S]):
    """A Problem whose questions are answered by a judge.

    Candidates that are likely to be asked about next are started early, but answers are used in the order of asking,
    so the result does not depend on the number of jobs.
    """

    def __init__(
        self,
        case: T,
        subject: S,
        judge: Judge[T],
        threads: Threads,
        budget: Budget,
        on_improve: Callable[[T], None] = lambda _: None,
    ) -> None:
        self.subject = subject
        self.history = [case]  # every case that was accepted, to go back to
        self._judge = judge
        self._budget = budget
        self._answers = Answers(judge, subject.fingerprint, threads, budget)
        self._on_improve = on_improve
        self._observed_at = 1  # the length of the history when the best case was last observed
        self._pass_start: PassStart[T] = PassStart(0, case, None)
        self._replies: list[Reply[T]] = []  # since then
        self._passed_in_a_row = 0

    @property
    def best(self) -> T:
        return self.history[-1]

    def _in_time(self, candidates: Iterable[T | None]) -> Iterator[T | None]:
        for candidate in candidates:
            self._budget.check()
            yield candidate

    def _likely_next(self, asking: Asking[T]) -> Iterator[T]:
        start = self._pass_start
        if self._judge.width < _FEWEST_JOBS_TO_REHEARSE:
            start = replace(start, subject=None)
        yield from Foresight(start, self._answers.known).likely_candidates(asking, self._passed_in_a_row)

    def _accept(self, candidate: T) -> None:
        self._answers.revoke_running()
        self.history.append(candidate)
        self._passed_in_a_row = 0
        self._on_improve(candidate)

    def _failing_positions(self, question: Question[T]) -> tuple[int, ...]:
        remaining = itertools.tee(smaller(self._in_time(question.candidates), self.best, self.subject), 1)[0]
        replies = tuple(self._replies)
        failing: tuple[int, ...] = ()
        for position, candidate in remaining:
            from_here = itertools.chain([(position, candidate)], copy.copy(remaining))
            asking = Asking(question, from_here, replies, self.best, failing)
            if not self._answers.fails(candidate, self._likely_next(asking)):
                self._passed_in_a_row += 1
            elif question.is_survey:
                failing += (position,)
            elif self._answers.confirms(candidate):
                self._accept(candidate)
                return (position,)
        return failing

    def _ask(self, question: Question[T]) -> Reply[T]:
        positions = self._failing_positions(question)
        self._replies.append(Reply(positions, self.best))
        return self._replies[-1]

    def refresh(self) -> None:
        if self._observed_at != len(self.history):
            self.history[-1] = self.subject.observed(self.best)
            self._observed_at = len(self.history)
        self._replies.append(Reply((), self.best))

    def reduce(self, counts: dict[str, PassCount]) -> None:
        """Run the subject's passes in turn until none finds anything, and add what each cost to `counts`."""
        idle = 0
        for number, run_pass in itertools.cycle(enumerate(self.subject.passes)):
            if idle == len(self.subject.passes):
                self._answers.revoke_running()
                return
            self._pass_start = PassStart(number, self.best, self.subject.for_rehearsal())
            self._replies = []
            accepted, trials, started = len(self.history), self._judge.trial_count, time.monotonic()
            try:
                run_pass(self)
            finally:
                before = counts.get(run_pass.__name__, PassCount(run_pass.__name__))
                counts[before.name] = PassCount(
                    before.name,
                    before.trials + self._judge.trial_count - trials,
                    before.successes + len(self.history) - accepted,
                    round(before.seconds + time.monotonic() - started, 3),
                )
            idle = 0 if len(self.history) > accepted else idle + 1
