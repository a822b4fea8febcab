"""Trials in flight, and what the finished ones said.

The reducer waits for one answer at a time. While it waits, idle jobs try the candidates that it is likely to ask
about next. That changes only how soon an answer is known, never which answers are used.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from minrepro.model.budget import Budget
from minrepro.model.program import Program
from minrepro.reduce.interfaces import Oracle

_MAX_THREADS = 64
_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _LONGEST_WIDE_PAUSE_S = 0.02, 1.0, 0.1


@dataclass(frozen=True)
class Policy:
    """A candidate fails if it does so `needed` times in at most `runs`."""

    runs: int = 1
    needed: int = 1


class Verdicts:
    def __init__(self, oracle: Oracle, policy: Policy, budget: Budget) -> None:
        self._oracle = oracle
        self._policy = policy
        self._budget = budget
        self._pool = ThreadPoolExecutor(_MAX_THREADS)
        self._fails: dict[Hashable, Future[bool]] = {}
        self._confirmed: dict[Hashable, bool] = {}
        self._running: list[Future[bool]] = []

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _judge(self, program: Program) -> bool:
        failed = 0
        for remaining in range(self._policy.runs - 1, -1, -1):
            failed += self._oracle.fails(program)
            if failed >= self._policy.needed or failed + remaining < self._policy.needed:
                break
        return failed >= self._policy.needed

    def _start(self, program: Program) -> Future[bool]:
        fingerprint = self._oracle.fingerprint(program)
        if fingerprint not in self._fails:
            self._fails[fingerprint] = self._pool.submit(self._judge, program)
            self._running.append(self._fails[fingerprint])
        return self._fails[fingerprint]

    def _has_room(self) -> bool:
        self._running = [verdict for verdict in self._running if not verdict.done()]
        return len(self._running) < self._oracle.width

    def is_started(self, program: Program) -> bool:
        return self._oracle.fingerprint(program) in self._fails

    def fails(self, program: Program, likely_next: Iterable[Program]) -> bool:
        self._budget.check()
        was_started, upcoming = self.is_started(program), iter(likely_next)
        verdict = self._start(program)
        # Trials that began together end together. The pauses grow, so that few new ones start just before an accept
        # makes them useless.
        pause = max(self._oracle.patience, _FIRST_PAUSE_S * was_started)
        while not wait([verdict], pause).done:
            self._budget.check()
            while not verdict.done() and self._has_room() and (candidate := next(upcoming, None)):
                self._start(candidate)
            longest = _LONGEST_WIDE_PAUSE_S if self._oracle.width > 2 else _LONGEST_PAUSE_S
            pause = min(max(2 * pause, _FIRST_PAUSE_S), longest)
        return verdict.result()

    def confirms(self, program: Program) -> bool:
        fingerprint = self._oracle.fingerprint(program)
        if fingerprint not in self._confirmed:
            self._confirmed[fingerprint] = self._oracle.confirms(program)
        return self._confirmed[fingerprint]
