"""Reduces with the cheapest isolation that turns out to be sound.

Verdicts from workers are provisional. Each reduction ends with cold runs. If those disagree, the history of accepted
Programs is searched for the last one that holds, and the reduction goes on from there under stricter rules.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from minrepro.frameworks.base import Attempt
from minrepro.model.budget import Budget
from minrepro.model.program import Program
from minrepro.model.report import Verified
from minrepro.reduce import reduce
from minrepro.reduce.order import count_elements
from minrepro.reduce.problem import Problem
from minrepro.reduce.verdicts import Policy
from minrepro.trials.outcome import Isolation
from minrepro.workflow.oracle import Lab, TrialOracle
from minrepro.workflow.overrun import OverrunOracle, as_overrun, grown, sizes_in, steadiest

COLD_RUNS = 3
_RELIABILITY_BATCHES = (2, 2, 2, 4)
_CRASH_FORKS = 2
_RATE_RUNS = 16
_SAMPLED_PROGRAMS = 8
_MISS_CHANCE = 0.03  # of passing over a candidate that is as flaky as the original


@dataclass(frozen=True)
class Settled:
    program: Program
    verified: Verified
    oracle: TrialOracle


def _cheapest_isolation(lab: Lab, attempt: Attempt) -> Isolation:
    program = attempt.program
    if lab.failure.kind == "match" or program.free_bytes is not None:  # a log line may be printed only once
        return Isolation.FORK
    if not attempt.stateful and lab.failure.kind != "mismatch":  # a cached plan may hide a wrong value
        return Isolation.WARM
    # A fork pays for a new context on the GPU, and the driver makes those one at a time.
    may_do = lab.framework.caches_plans_per_thread and program.on_gpu
    does = may_do and lab.shows(program, lab.try_program(program, Isolation.THREAD))
    return Isolation.THREAD if does else Isolation.FORK


def _first_oracle(lab: Lab, attempt: Attempt) -> TrialOracle:
    program, kind, isolation = attempt.program, lab.failure.kind, _cheapest_isolation(lab, attempt)
    # A crash on the CPU may come from a heap that an earlier trial spoilt.
    fork_runs = _CRASH_FORKS * (kind == "signal" and not program.on_gpu and isolation is Isolation.WARM)
    return TrialOracle(
        lab,
        isolation,
        attempt.op,
        lab.start_validating(program),
        fork_runs,
        must_be_well_formed=lab.framework.is_well_formed(program),
        is_exclusive=program.free_bytes is not None,
    )


def _last_that_holds(history: list[Program], holds: Callable[[Program], bool]) -> Program:
    good, bad = 0, len(history) - 1
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(history[middle]) else (good, middle)
    return history[good]


class Settler:
    def __init__(
        self,
        lab: Lab,
        budget: Budget,
        on_improve: Callable[[Program], None],
        on_reduced: Callable[[Program, TrialOracle], object],
    ) -> None:
        self._on_reduced = on_reduced
        self._lab = lab
        self._budget = budget
        self._on_improve = on_improve

    def _reduce(self, program: Program, oracle: TrialOracle, policy: Policy) -> list[Program]:
        self._lab.progress.phase("reducing")
        self._on_improve(program)
        with Problem(program, oracle, self._lab.framework, self._budget, policy, self._on_improve) as problem:
            reduce(problem)
            if any(tensor.like for tensor in problem.best.inputs.values()):
                problem.refresh()
            return problem.history

    def _verify(self, program: Program, runs: int = COLD_RUNS) -> Verified:
        self._lab.progress.phase("verifying")
        return self._lab.count_failures(program, Isolation.COLD, runs)

    def _last_reliable(self, history: list[Program]) -> tuple[Program, Verified] | None:
        """A reliable script is worth more than a smaller one. Reliability is not monotonic, so this samples."""
        step = len(history) // _SAMPLED_PROGRAMS + 1
        for program in (*history[:0:-step], *history[:1]):
            # In growing batches, since most of those that are unreliable show it at once.
            batches = (self._verify(program, runs) for runs in _RELIABILITY_BATCHES)
            clean = list(itertools.takewhile(lambda verified: verified.rate == 1, batches))
            if len(clean) == len(_RELIABILITY_BATCHES):
                return program, replace(clean[0], runs=sum(_RELIABILITY_BATCHES), failed=sum(_RELIABILITY_BATCHES))
        return None

    def settle(self, attempt: Attempt, is_flaky: bool) -> Settled:
        if start := as_overrun(self._lab, attempt.program):
            return self._settle_overrun(start, attempt.op)
        oracle, history = _first_oracle(self._lab, attempt), [attempt.program]
        if not is_flaky:
            history = self._reduce(attempt.program, oracle, Policy())
            self._on_reduced(history[-1], oracle)
            verified = self._verify(history[-1])
            if verified.rate == 1:
                return Settled(history[-1], verified, oracle)
        strict = replace(oracle, isolation=Isolation.FORK)
        reliable = None if is_flaky else self._last_reliable(history[:-1])
        if reliable is None:
            rate = self._lab.count_failures(attempt.program, Isolation.FORK, _RATE_RUNS).rate
            return self._settle_flaky(history, replace(strict, fork_runs=0), min(max(rate, 1 / _RATE_RUNS), 0.9))
        # If forks have agreed already, asking them alone again would give the same answers.
        for cold_runs in (4,) if oracle.fork_runs or oracle.isolation is Isolation.FORK else (0, 4):
            best = self._reduce(reliable[0], replace(strict, cold_runs=cold_runs), Policy())[-1]
            if (verified := self._verify(best)).rate == 1:
                return Settled(best, verified, strict)
        return Settled(*reliable, strict)

    def _settle_overrun(self, program: Program, op: str | None) -> Settled:
        """The reduced Program always crashes. It is then grown until it also keeps to one signal."""
        lab = self._lab
        oracle = OverrunOracle(lab, Isolation.FORK, op, lab.start_validating(program), original_sizes=sizes_in(program))
        best = self._reduce(program, oracle, Policy())[-1]
        lab.progress.phase("verifying")
        larger = grown(best, lab.framework, count_elements(program, lab.framework))
        return Settled(*steadiest(lab, larger, _RELIABILITY_BATCHES), oracle)

    def _settle_flaky(self, history: list[Program], oracle: TrialOracle, rate: float) -> Settled:
        def holds(program: Program) -> bool:
            """A lucky accept may have traded most of the failure rate for size."""
            return self._lab.count_failures(program, Isolation.FORK, math.ceil(8 / rate)).rate >= rate / 3

        runs = min(math.ceil(math.log(_MISS_CHANCE) / math.log(1 - rate)), 40)
        start = history[-1] if len(history) == 1 or holds(history[-1]) else _last_that_holds(history, holds)
        history = self._reduce(start, oracle, Policy(runs))
        program = history[-1] if holds(history[-1]) else _last_that_holds(history, holds)
        verified = self._verify(program, max(runs, 10))
        if not verified.failed:
            more = self._verify(program, max(runs, 10))
            verified = replace(more, runs=verified.runs + more.runs)
        return Settled(program, verified, oracle)
