"""A reduction as its passes see it."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from minrepro.reduce.subject import Subject

T = TypeVar("T")
S = TypeVar("S", bound=Subject[Any])


@dataclass(frozen=True)
class Question(Generic[T]):
    """Candidates of which a pass wants to know whether they fail."""

    candidates: Iterable[T | None]
    is_survey: bool = False  # then all are tried, and none is accepted
    odds: float | None = None  # that a candidate fails, where the pass knows them


@dataclass(frozen=True)
class Reply(Generic[T]):
    """The positions of a question's candidates that failed, and the best case after it."""

    positions: tuple[int, ...]
    best: T


class Problem(abc.ABC, Generic[T, S]):
    """Holds the best case, and accepts a candidate only if it is smaller and still fails.

    Passes are written as if trials ran one by one. `Reduction` runs those trials, and `foresight` only pretends to.
    """

    subject: S

    @property
    @abc.abstractmethod
    def best(self) -> T:
        """Return the smallest case that is known to fail."""

    @abc.abstractmethod
    def refresh(self) -> None:
        """Bring the best case up to date with a run of it, such as the shapes of a Program's results."""

    @abc.abstractmethod
    def _ask(self, question: Question[T]) -> Reply[T]: ...

    def first(self, candidates: Iterable[T | None], odds: float | None = None) -> int | None:
        """Accept the first candidate that is smaller and fails, and return its position."""
        positions = self._ask(Question(candidates, odds=odds)).positions
        return positions[0] if positions else None

    def consider(self, candidate: T | None) -> bool:
        return self.first([candidate]) is not None

    def survey(self, candidates: Iterable[T | None]) -> list[int]:
        """Return the positions of those that are smaller and fail. None is accepted, so all can run at once."""
        return list(self._ask(Question(candidates, is_survey=True)).positions)

    def each(self, propose: Callable[[T], Iterable[T | None]]) -> None:
        """Walk through the proposals for the best case. After a success, go on from the same position."""
        position = 0
        while (found := self.first(itertools.islice(propose(self.best), position, None))) is not None:
            position += found
