"""Reduces with the cheapest evidence that turns out to be sound.

Answers from workers are provisional. Each reduction ends at a checkpoint, where the result's twin must pass, and at
the gate. If either disagrees, the history of accepted cases is searched for the last one that holds, and the reduction
goes on from there on stricter evidence.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from minrepro.engine import overrun
from minrepro.engine.deliver import RELIABLE, STEADY, Claim, Delivered, Wrapping, deliver, with_claim_that_fits
from minrepro.engine.evidence import Evidence
from minrepro.engine.find import Found
from minrepro.engine.oracle import Oracle
from minrepro.engine.trials import COULD_NOT
from minrepro.model.budget import StopReason
from minrepro.model.errors import Stopped, UsageError
from minrepro.model.report import PassCount
from minrepro.reduce.reduction import Reduction
from minrepro.trials.outcome import Isolation

T = TypeVar("T")
_CONFIRMING_COLD_RUNS = 4
_RATE_RUNS = 16
_HIGHEST_FLAKY_RATE = 0.9  # a case that has just passed a run is not certain to fail, whatever the sample says
_EXPECTED_FAILURES = 8  # a flaky case is run often enough to fail about this many times
_TOLERATED_RATE_DROP = 3  # a smaller case may fail this many times less often
_SAMPLED_CASES = 8
# Verifying the first case costs as much as many a whole reduction, so it waits until the budget is in some danger.
_EARLY_SHARE = 0.25
_EARLY_AFTER_S = 60.0
_USUAL_START_S = 5.0  # of a fresh process
_RESERVED_RUNS = 2  # time for this many fresh processes in a row is kept back for the gate
_MAX_RESERVED_SHARE = 1 / 3


@dataclass(frozen=True)
class Minimized(Generic[T]):
    """The case to ship. `delivered` is None if it never reached the gate."""

    case: T
    delivered: Delivered | None
    oracle: Oracle[T]  # with the evidence that proved sound
    passes: tuple[PassCount, ...] = ()
    stopped: StopReason | None = None


def _cheapest_isolation(found: Found[T], oracle: Oracle[T]) -> Isolation:
    if found.is_flaky:
        return Isolation.FORK
    least = Isolation.THREAD if found.guess.stateful else Isolation.WARM
    return oracle.subject.isolation(found.guess.program, max(least, oracle.symptom.isolation))


def _cheapest_evidence(case: T, isolation: Isolation, oracle: Oracle[T]) -> Evidence:
    if isolation is Isolation.THREAD and not oracle.shows(case, isolation):
        return Evidence(Isolation.FORK)
    if isolation is not Isolation.WARM:
        return Evidence(isolation)
    on_gpu = oracle.subject.render(case).on_gpu
    return Evidence(isolation, fork_runs=oracle.symptom.confirming_forks(on_gpu))


def _last_that_holds(history: list[T], holds: Callable[[T], bool]) -> T:
    """Return the last case of the history that holds, by bisection. The first is known to."""
    good = 0
    bad = len(history) - 1
    if good == bad or holds(history[bad]):
        return history[bad]
    while bad - good > 1:
        middle = (good + bad) // 2
        if holds(history[middle]):
            good = middle
        else:
            bad = middle
    return history[good]


class _Minimizer(Generic[T]):
    def __init__(self, found: Found[T], oracle: Oracle[T], wrapping: Wrapping, save: Callable[[T], None]) -> None:
        self._found = found
        self._oracle = oracle
        self._wrapping = wrapping
        self._save = save
        self._trials = oracle.trials
        self._best = found.guess.program
        self._counts: dict[str, PassCount] = {}
        # A fresh process that has started is bound by its own time limit, so the budget never cuts one short.
        self._gate_budget = self._trials.budget.untimed()
        self._deliveries: dict[Hashable, Future[Delivered]] = {}
        self._lock = threading.Lock()

    def _delivery(self, case: T, oracle: Oracle[T], claim: Claim) -> Delivered:
        """Send a case through the gate and wait for it. Callers that ask for the same runs share them."""
        script = oracle.subject.present(case)
        shown_by = functools.partial(oracle.shown, case)
        key = (script.digest, claim, oracle.symptom)
        with self._lock:
            if key not in self._deliveries:
                title = oracle.title(case)
                self._deliveries[key] = self._trials.threads.start(
                    deliver, script, title, claim, shown_by, self._wrapping, self._trials, self._gate_budget
                )
        return self._deliveries[key].result()

    def _verify(self, case: T, oracle: Oracle[T], claim: Claim) -> Minimized[T]:
        self._trials.progress.phase("verifying")
        self._trials.wind_down()
        return Minimized(case, self._delivery(case, oracle, claim), oracle)

    def _verify_first_case_early(self) -> None:
        share = _EARLY_SHARE * self._trials.budget.remaining
        has_few_jobs = self._trials.runner.jobs <= RELIABLE.batches[0]
        holds_up_trials = has_few_jobs or self._oracle.subject.render(self._best).runs_alone
        self._gate_budget.sleep(share if holds_up_trials else min(share, _EARLY_AFTER_S))
        self._delivery(self._found.guess.program, self._oracle, RELIABLE)

    def _reduce(self, case: T, oracle: Oracle[T]) -> list[T]:
        """Reduce a case, and return the history of accepted cases. The best is the last."""

        def improved(better: T) -> None:
            self._best = better
            self._save(better)
            if oracle.subject.speeds_up:
                oracle.calibrate(better)

        self._trials.progress.phase("reducing")
        improved(case)
        problem = Reduction(case, oracle.subject, oracle, self._trials.threads, self._trials.budget, improved)
        try:
            problem.reduce(self._counts)
        except (Stopped, UsageError, OSError):
            raise
        except Exception as error:  # what has been reached is still worth its verification
            self._trials.progress.notice(f"{COULD_NOT} reduce any further: {type(error).__name__}: {error}")
        if oracle.subject.is_stale(problem.best):
            problem.refresh()
        return problem.history

    def _reduce_on_same_bug(self, case: T, oracle: Oracle[T]) -> tuple[list[T], Oracle[T]]:
        """Reduce a case so that its twin still passes. Return the history, and the oracle that this took.

        Twins are costly and seldom object, so they are asked at the end, and at each step only once one has.
        """
        history = self._reduce(case, oracle)
        self._trials.wind_down()
        self._trials.threads.start(self._delivery, history[-1], oracle, RELIABLE)  # beside the twin
        if oracle.evidence.checks_twin or oracle.keeps_twin(history[-1]):
            return history, oracle
        oracle = oracle.requiring(replace(oracle.evidence, checks_twin=True))
        last_good = history.index(_last_that_holds(history, oracle.keeps_twin))
        return [*history[:last_good], *self._reduce(history[last_good], oracle)], oracle

    def _last_reliable(self, history: list[T], oracle: Oracle[T]) -> Minimized[T] | None:
        """Return the latest of a few cases of the history that fails in every fresh process.

        A reliable script is worth more than a smaller one. Reliability is not monotonic, so this samples.
        """
        step = len(history) // _SAMPLED_CASES + 1
        latest_first = history[:0:-step]
        for case in (*latest_first, *history[:1]):
            self._trials.budget.check()
            result = self._verify(case, oracle, STEADY)
            if _holds(result):
                return result
        return None

    def _go_back(self, history: list[T], oracle: Oracle[T]) -> Minimized[T] | None:
        """Reduce again from the last case that fresh processes bear out, if there is one."""
        in_forks = replace(oracle.evidence, isolation=Isolation.FORK)
        reliable = self._last_reliable(history[:-1], oracle.requiring(in_forks))
        if reliable is None:
            return None
        stricter = replace(in_forks, cold_runs=_CONFIRMING_COLD_RUNS)
        new_history, _ = self._reduce_on_same_bug(reliable.case, oracle.requiring(stricter))
        result = self._verify(new_history[-1], reliable.oracle, RELIABLE)
        return result if _holds(result) else reliable

    def _again_in_forks(self, history: list[T], oracle: Oracle[T]) -> tuple[list[T], Oracle[T]]:
        """Reduce again, in forks, from the last case that fails in one. Return the whole history and that oracle."""
        oracle = oracle.requiring(replace(oracle.evidence, isolation=Isolation.FORK))
        start = _last_that_holds(history, lambda case: oracle.shows(case, Isolation.FORK))
        later, oracle = self._reduce_on_same_bug(start, oracle)
        return [*history[: history.index(start)], *later], oracle

    def _as_flaky(self, history: list[T], oracle: Oracle[T], rate: float) -> Minimized[T]:
        """Reduce with many runs of each candidate, and deliver the result as flaky."""
        rate = min(max(rate, 1 / _RATE_RUNS), _HIGHEST_FLAKY_RATE)
        runs = math.ceil(_EXPECTED_FAILURES / rate)

        def keeps_rate(case: T) -> bool:
            """Return whether the case fails often enough. A lucky accept may have traded most of the rate for size."""
            return oracle.failure_rate(case, Isolation.FORK, runs) >= rate / _TOLERATED_RATE_DROP

        oracle = oracle.requiring(Evidence.for_flaky(rate))
        start = _last_that_holds(history, keeps_rate)
        best = _last_that_holds(self._reduce(start, oracle), keeps_rate)
        return self._verify(best, oracle, Claim.flaky(oracle.evidence.runs))

    def _until_verified(self) -> Minimized[T]:
        """Reduce and deliver the first case as what it is: an overrun, a flaky failure or a reliable one."""
        first = self._found.guess.program
        isolation = _cheapest_isolation(self._found, self._oracle)
        self._oracle = self._oracle.starting_from(self._found.guess, isolation)
        oracle = self._oracle
        crashing = overrun.minimized(oracle, first, self._reduce, self._delivery)
        if crashing:
            return Minimized(*crashing)
        if self._found.is_flaky:
            rate = oracle.failure_rate(first, Isolation.FORK, _RATE_RUNS)
            return self._as_flaky([first], oracle, rate)
        oracle.original = first  # one pass of a flaky script's twin would prove nothing
        evidence = _cheapest_evidence(first, isolation, oracle)
        return self._as_reliable(first, oracle.requiring(evidence))

    def _as_reliable(self, first: T, oracle: Oracle[T]) -> Minimized[T]:
        """Reduce and deliver. If the gate disagrees, try stricter evidence, and then treat the failure as flaky."""
        history, oracle = self._reduce_on_same_bug(first, oracle)
        result = self._verify(history[-1], oracle, RELIABLE)
        had_forks = oracle.evidence.fork_runs or oracle.evidence.isolation is Isolation.FORK
        if not _holds(result) and not had_forks:  # a used worker has misled, and forks cost less than fresh processes
            history, oracle = self._again_in_forks(history, oracle)
            result = self._verify(history[-1], oracle, RELIABLE)
        if _holds(result):
            return result
        reliable = self._go_back(history, oracle)
        if reliable:
            return reliable
        rate = oracle.failure_rate(first, Isolation.FORK, _RATE_RUNS)
        deliveries = list(self._deliveries.values())
        has_failed_fresh = any(delivery.result().verified.failed for delivery in deliveries)
        if rate == 1 and not has_failed_fresh:  # no chance is at work: forks have something that recipients lack
            return result
        return self._as_flaky(history, oracle, rate)

    def _after_the_budget(self) -> Minimized[T]:
        """Ship the best case if its twin and fresh processes bear it out, or else the first."""
        self._trials.progress.phase("verifying")
        self._trials.wind_down()
        first = self._found.guess.program
        with self._trials.on(self._gate_budget):
            best = self._best if self._oracle.keeps_twin(self._best) else first
        results = []
        for case in (best, first):
            deliver_with = functools.partial(self._delivery, case, self._oracle)
            delivered = deliver_with(Claim.flaky()) if self._found.is_flaky else with_claim_that_fits(deliver_with)
            results.append(Minimized(case, delivered, self._oracle, stopped="budget"))
            if delivered.holds:
                return results[-1]
        return results[0]

    def _result(self) -> Minimized[T]:
        try:
            return self._until_verified()
        except Stopped:
            if self._trials.budget.is_interrupted:
                raise
        return self._after_the_budget()

    def run(self) -> Minimized[T]:
        budget = self._trials.budget
        self._save(self._best)
        gate_seconds = _RESERVED_RUNS * (self._found.seconds + _USUAL_START_S)
        budget.reserve = min(gate_seconds, _MAX_RESERVED_SHARE * budget.remaining)
        try:
            self._trials.threads.start(self._verify_first_case_early)
            result = self._result()
        except Stopped:
            result = Minimized(self._best, None, self._oracle, stopped="interrupted")
        finally:
            self._gate_budget.interrupt()
            budget.reserve = 0
        return replace(result, passes=tuple(self._counts.values()))


def _holds(result: Minimized[T]) -> bool:
    return result.delivered is not None and result.delivered.holds


def minimize(found: Found[T], oracle: Oracle[T], wrapping: Wrapping, save: Callable[[T], None]) -> Minimized[T]:
    """Reduce a failing case and deliver it. `save` is given each better case, and a stop returns what there is."""
    return _Minimizer(found, oracle, wrapping, save).run()
