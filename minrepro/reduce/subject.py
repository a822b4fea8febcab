"""The interface of whatever is being reduced."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from minrepro.model.failure import Failure
from minrepro.model.guess import Guess
from minrepro.model.report import Size
from minrepro.model.script import Script
from minrepro.trials.outcome import Isolation, Outcome

T = TypeVar("T")


class Subject(abc.ABC, Generic[T]):
    """Says how to order, shrink and run cases of type T. Only the first three members have no default."""

    passes: Sequence[Callable[[Any], None]]  # each takes a Problem of this subject
    has_slow_trials = False  # then the next candidates are started without waiting for the first
    most_repeated_guesses = 3  # of those that have passed, in case the failure is flaky
    speeds_up = False  # a smaller case runs in less time, so its time limit can be lowered

    @abc.abstractmethod
    def size(self, case: T) -> tuple[int, ...]:
        """Return the key by which one case is smaller than another."""

    @abc.abstractmethod
    def render(self, case: T) -> Script:
        """Return what a trial of the case runs."""

    def screening(self, case: T) -> Script:
        """Return a script that fails if the case does, but may end early where it does not."""
        return self.render(case)

    def awaited(self, case: T) -> Script:
        """Return a script that ends only once its device has, so that a pass of it means something."""
        return self.render(case)

    def present(self, case: T) -> Script:
        """Return what the user receives."""
        return self.render(case)

    def measure(self, case: T) -> Size:
        """Return the size that the user is told."""
        return Size()

    def fingerprint(self, case: T) -> Hashable:
        """Return a key that is equal for cases which are the same trial."""
        return self.render(case).digest

    def starting_from(self, guess: Guess[T], isolation: Isolation) -> Subject[T]:
        """Return the subject whose cases keep what matters of the first failing one. Its trials run in `isolation`."""
        return self

    def for_rehearsal(self) -> Subject[T] | None:
        """Return a copy on which passes can be run to no effect, or None if they do more than ask about candidates."""
        return None

    def admits(self, case: T) -> bool:
        """Say whether the case could be the same bug, at far less than the cost of its trial."""
        return True

    def is_valid(self, case: T) -> bool:
        """Say whether a failing case is fit to be accepted. This may run a cheap trial of its own."""
        return True

    def twins(self, case: T) -> Mapping[str, Callable[[T], T]]:
        """Return the changes that may make the case pass, by their names, the most telling first."""
        return {}

    def omissions(self, original: T, case: T) -> Iterator[Callable[[T], T]]:
        """Yield changes that leave arguments out, if the case lacks one of the original's that may have mattered."""
        yield from ()

    def isolation(self, case: T, least: Isolation) -> Isolation:
        """Return the cheapest isolation that this case can have, and that is at least as sound as `least`."""
        return least

    def judged(self, case: T, outcome: Outcome) -> Outcome | None:
        """Return the outcome for the symptom to judge, or None if the case failed in the wrong place."""
        return outcome

    def placed(self, case: T, failure: Failure) -> Failure:
        """Return the failure with the op, phase and line that this case pins it to."""
        return failure

    def is_stale(self, case: T) -> bool:
        """Say whether a case must be observed before it is measured."""
        return False

    def observed(self, case: T) -> T:
        """Return the same case with what it remembers of its last run brought up to date."""
        return case

    def is_large(self, case: T) -> bool:
        """Say whether the case takes so much memory that no other guess should run beside it."""
        return False

    def repaired(self, case: T, outcome: Outcome) -> T | None:
        """Return a guess without the part that kept it from reaching the failure, if there is such a part."""
        return None

    def shortcuts(self, guess: Guess[T]) -> Iterator[T]:
        """Yield much smaller cases that one run of a failing guess points to."""
        yield from ()
