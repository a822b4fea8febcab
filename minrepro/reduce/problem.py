"""The state of one reduction."""

from __future__ import annotations

import copy
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from minrepro.model.budget import Budget
from minrepro.model.report import PassCount
from minrepro.model.threads import Threads
from minrepro.reduce.answers import Answers, Judge
from minrepro.reduce.subject import Subject

T = TypeVar("T")
S = TypeVar("S", bound=Subject[Any])


class Problem(Generic[T, S]):
    """Holds the best case, and accepts a candidate only if it is smaller and still fails.

    Passes are written as if trials ran one by one. Candidates that are likely to be asked about next are started
    early, but answers are used in the order of asking, so the result does not depend on the number of jobs.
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
        self._size = subject.size(case)
        self._observed_at = 1  # the length of the history when the best case was last observed

    @property
    def best(self) -> T:
        return self.history[-1]

    def _smaller(self, candidates: Iterable[T | None]) -> Iterator[tuple[int, T]]:
        for position, candidate in enumerate(candidates):
            self._budget.check()
            if candidate is not None and self.subject.size(candidate) < self._size:
                yield position, candidate

    def _failing(self, candidates: Iterable[T | None], then: Iterable[T | None] = ()) -> Iterator[tuple[int, T]]:
        remaining = itertools.tee(self._smaller(candidates), 1)[0]
        hinted = itertools.tee(self._smaller(then), 1)[0]
        for position, candidate in remaining:
            ahead = (case for _, case in itertools.chain(copy.copy(remaining), copy.copy(hinted)))
            if self._answers.fails(candidate, ahead):
                yield position, candidate

    def consider(self, candidate: T | None) -> bool:
        return self.first([candidate]) is not None

    def first(self, candidates: Iterable[T | None], then: Iterable[T | None] = ()) -> int | None:
        """Accept the first candidate that is smaller and fails, and return its position. `then` may come next."""
        for position, candidate in self._failing(candidates, then):
            if self._answers.confirms(candidate):
                self._answers.revoke_running()
                self.history.append(candidate)
                self._size = self.subject.size(candidate)
                self._on_improve(candidate)
                return position
        return None

    def survey(self, candidates: Iterable[T | None]) -> list[int]:
        """Return the positions of those that are smaller and fail. None is accepted, so all can run at once."""
        return [position for position, _ in self._failing(candidates)]

    def each(self, propose: Callable[[T], Iterable[T | None]]) -> None:
        """Walk through the proposals for the best case. After a success, go on from the same position."""
        position = 0
        while (found := self.first(itertools.islice(propose(self.best), position, None))) is not None:
            position += found

    def refresh(self) -> None:
        """Bring the best case up to date with a run of it, such as the shapes of a Program's results."""
        if self._observed_at != len(self.history):
            self.history[-1] = self.subject.observed(self.best)
            self._observed_at = len(self.history)

    def reduce(self, counts: dict[str, PassCount]) -> None:
        """Run the subject's passes in turn until none finds anything, and add what each cost to `counts`."""
        idle = 0
        for run_pass in itertools.cycle(self.subject.passes):
            if idle == len(self.subject.passes):
                self._answers.revoke_running()
                return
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
