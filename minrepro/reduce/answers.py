"""Trials in flight, and what the finished ones said.

The reducer waits for one answer at a time. While it waits, idle jobs try the candidates that it is likely to ask
about next. That changes only how soon an answer is known, never which answers are used. Once a candidate is accepted,
those trials are revoked, so that they do not hold up the next ones.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, wait
from typing import Generic, Protocol, TypeVar

from minrepro.model.budget import Budget, Revocable
from minrepro.model.errors import Stopped
from minrepro.model.threads import Threads

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)

# Trials that began together end together. The pauses between looks for an idle job grow, so that few trials start
# just before an accepted candidate makes them useless. With two jobs such a trial slows the one that matters.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _LONGEST_WIDE_PAUSE_S = 0.02, 1.0, 0.1


class Judge(Protocol[T_contra]):
    """Answers the reducer's questions. `engine.oracle.Oracle` does so by running the case."""

    @property
    def width(self) -> int:
        """Say how many candidates are worth trying at once."""

    @property
    def patience(self) -> float:
        """Say seconds to wait for one trial before others are started beside it."""

    @property
    def trial_count(self) -> int:
        """Say how many trials have been started so far."""

    def fails(self, case: T_contra, budget: Budget) -> bool:
        """Say whether the case shows the failure. This is called from several threads."""

    def confirms(self, case: T_contra) -> bool:
        """Apply the costlier tests that a failing case must pass too, such as being a valid call."""


class Answers(Generic[T]):
    """Asks the judge about each distinct case once."""

    def __init__(self, judge: Judge[T], fingerprint: Callable[[T], Hashable], threads: Threads, budget: Budget) -> None:
        self._judge = judge
        self._fingerprint = fingerprint
        self._threads = threads
        self._budget = budget
        self._fails: dict[Hashable, Future[bool]] = {}
        self._confirmed: dict[Hashable, bool] = {}
        self._running: dict[Future[bool], Revocable] = {}

    def _start(self, case: T, fingerprint: Hashable, is_awaited: bool = False) -> Future[bool]:
        if fingerprint not in self._fails:
            budget = Revocable(self._budget)
            budget.is_awaited = is_awaited
            self._fails[fingerprint] = self._threads.start(self._judge.fails, case, budget)
            self._running[self._fails[fingerprint]] = budget
        elif is_awaited and self._fails[fingerprint] in self._running:
            self._running[self._fails[fingerprint]].is_awaited = True
        return self._fails[fingerprint]

    def _has_room(self) -> bool:
        self._running = {answer: budget for answer, budget in self._running.items() if not answer.done()}
        return len(self._running) < self._judge.width

    def known(self, case: T) -> bool | None:
        """Return whether a case fails and has not been turned down since, or None if no trial has told yet."""
        fingerprint = self._fingerprint(case)
        answer = self._fails.get(fingerprint)
        if answer is None or not answer.done() or answer.exception() is not None:
            return None
        return answer.result() and self._confirmed.get(fingerprint, True)

    def revoke_running(self) -> None:
        for budget in self._running.values():
            budget.revoke()

    def fails(self, case: T, likely_next: Iterable[T]) -> bool:
        self._budget.check()
        fingerprint, upcoming = self._fingerprint(case), iter(likely_next)
        was_started = fingerprint in self._fails
        pause = max(self._judge.patience, _FIRST_PAUSE_S if was_started else 0)
        answer = self._start(case, fingerprint, is_awaited=True)
        while not wait([answer], pause).done:
            self._budget.check()
            while not answer.done() and self._has_room() and (candidate := next(upcoming, None)) is not None:
                self._start(candidate, self._fingerprint(candidate))
            longest = _LONGEST_WIDE_PAUSE_S if self._judge.width > 2 else _LONGEST_PAUSE_S
            pause = min(max(2 * pause, _FIRST_PAUSE_S), longest)
        if isinstance(answer.exception(), Stopped):
            self._budget.check()
            if was_started:  # and has been revoked since, or has given way
                del self._fails[fingerprint]
                return self.fails(case, upcoming)
        return answer.result()

    def confirms(self, case: T) -> bool:
        fingerprint = self._fingerprint(case)
        if fingerprint not in self._confirmed:
            self._confirmed[fingerprint] = self._judge.confirms(case)
        return self._confirmed[fingerprint]
