"""Foretells which candidates a reduction will ask about, so that idle jobs can try them first.

Where a trial takes a second, the time of a reduction is its number of waits in a row. Passes depend on nothing but the
replies that they get. So they can be rehearsed: given the real replies so far and some assumed ones, they show what
they would ask next. Each assumed reply makes a path less likely, and the likeliest candidates are named first.
"""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from minrepro.reduce.problem import Problem, Question, Reply
from minrepro.reduce.subject import Subject

T = TypeVar("T")
_LEAST_CHANCE = 0.05  # a candidate that is less likely to be asked about is not worth a trial
_FIRST_ODDS_ONE_IN = 3  # that a candidate fails. Each one that has just passed adds one to this.


@dataclass(frozen=True)
class PassStart(Generic[T]):
    """All that a pass began with."""

    number: int  # in the subject's passes
    best: T
    subject: Subject[T] | None  # a copy, or None if its passes cannot be rehearsed


@dataclass(frozen=True)
class Asking(Generic[T]):
    """A question with the candidates that are left of it, and the replies that came before it in its pass."""

    question: Question[T]
    candidates: Iterable[tuple[int, T]]  # those that are smaller than the best, with their positions
    before: tuple[Reply[T], ...]
    best: T
    failing: tuple[int, ...] = ()  # the positions that a survey has found so far


def smaller(candidates: Iterable[T | None], best: T, subject: Subject[T]) -> Iterator[tuple[int, T]]:
    """Yield the candidates that are smaller than the best case, each with its position."""
    size = subject.size(best)
    for position, candidate in enumerate(candidates):
        if candidate is not None and subject.size(candidate) < size:
            yield position, candidate


class _Rehearsal(Problem[T, Any]):
    """Gives passes the replies that it was given, and after those replies that nothing fails."""

    def __init__(self, best: T, subject: Subject[T], replies: Sequence[Reply[T]]) -> None:
        self.subject = subject
        self.asked: deque[Asking[T]] = deque()  # after the given replies. No candidate is built until it is read.
        self._best = best
        self._to_give = deque(replies)
        self._given: list[Reply[T]] = []

    @property
    def best(self) -> T:
        return self._best

    @property
    def has_replies_left(self) -> bool:
        return bool(self._to_give)

    def _next_reply(self) -> Reply[T]:
        reply = self._to_give.popleft() if self._to_give else Reply((), self._best)
        self._given.append(reply)
        self._best = reply.best
        return reply

    def refresh(self) -> None:
        self._next_reply()

    def _ask(self, question: Question[T]) -> Reply[T]:
        if not self._to_give:
            candidates = smaller(question.candidates, self._best, self.subject)
            self.asked.append(Asking(question, candidates, tuple(self._given), self._best))
        return self._next_reply()


@dataclass(frozen=True)
class _Fork(Generic[T]):
    """A candidate whose answer is not known."""

    candidate: T
    odds: float
    if_it_fails: Iterator[_Fork[T]]


class Foresight(Generic[T]):
    """Looks ahead from within one pass. `known` says whether a case would be accepted, or None if that is open."""

    def __init__(self, start: PassStart[T], known: Callable[[T], bool | None]) -> None:
        self._start = start
        self._known = known

    def _questions_after(self, replies: Sequence[Reply[T]]) -> Iterator[Asking[T]]:
        """Yield what a whole round of the passes would ask after these replies, if nothing else failed."""
        subject = self._start.subject and self._start.subject.for_rehearsal()
        if subject is None:
            return
        rehearsal = _Rehearsal(self._start.best, subject, replies)
        passes = itertools.islice(itertools.cycle(subject.passes), self._start.number, None)
        while rehearsal.has_replies_left:
            next(passes)(rehearsal)
        for run_pass in itertools.islice(passes, len(subject.passes) + 1):
            while rehearsal.asked:
                yield rehearsal.asked.popleft()
            run_pass(rehearsal)

    def _after(self, asking: Asking[T], reply: Reply[T]) -> Iterator[_Fork[T]]:
        yield from self._path(self._questions_after((*asking.before, reply)), passed_in_a_row=0)

    def _path(self, questions: Iterable[Asking[T]], passed_in_a_row: int) -> Iterator[_Fork[T]]:
        """Yield the open candidates that are asked about as long as each of them passes."""
        for asking in questions:
            failing = list(asking.failing)
            for position, candidate in asking.candidates:
                fails = self._known(candidate)
                if asking.question.is_survey:
                    if fails is None:
                        yield _Fork(candidate, 0, iter(()))
                    elif fails:
                        failing.append(position)
                    continue
                if_it_fails = self._after(asking, Reply((position,), candidate))
                if fails:
                    yield from if_it_fails
                    return
                if fails is None:
                    odds = asking.question.odds or 1 / (_FIRST_ODDS_ONE_IN + passed_in_a_row)
                    yield _Fork(candidate, odds, if_it_fails)
                passed_in_a_row += 1
            if failing:
                yield from self._after(asking, Reply(tuple(failing), asking.best))
                return

    def likely_candidates(self, asking: Asking[T], passed_in_a_row: int) -> Iterator[T]:
        """Yield the open candidates of this question and of later ones, the likeliest to be asked about first."""
        later = self._questions_after((*asking.before, Reply((), asking.best)))
        order = itertools.count()
        paths = [(-1.0, next(order), self._path(itertools.chain([asking], later), passed_in_a_row))]
        while paths and (chance := -paths[0][0]) >= _LEAST_CHANCE:
            path = heapq.heappop(paths)[2]
            if fork := next(path, None):
                yield fork.candidate
                heapq.heappush(paths, (-chance * (1 - fork.odds), next(order), path))
                heapq.heappush(paths, (-chance * fork.odds, next(order), fork.if_it_fails))
