"""Finds a first Program that shows the failure, by climbing the framework's ladder."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from minrepro.frameworks.base import Attempt
from minrepro.model.messages import is_sticky
from minrepro.model.program import Program
from minrepro.reduce.calls import without_calls
from minrepro.trials.outcome import Isolation, Outcome
from minrepro.workflow.oracle import Lab
from minrepro.workflow.overrun import crashes, may_be_overrun, on_other_heaps

_MAX_REPAIRS = 12
_LATE_ERROR_RUNGS = 3
_OTHER_HEAPS = 32
_FLAKY_RUNGS = 3
_FLAKY_RUNS = 10


@dataclass
class Climb:
    found: Attempt | None = None
    is_flaky: bool = False
    tried: dict[str, str] = field(default_factory=dict)  # description -> how it ended


def _distinct(lab: Lab, attempts: Iterable[Attempt]) -> Iterator[Attempt]:
    seen = set()
    for attempt in attempts:
        if attempt.program.calls and (digest := lab.framework.render(attempt.program).digest) not in seen:
            seen.add(digest)
            yield attempt


def _try(lab: Lab, attempt: Attempt, is_over: Callable[[], bool]) -> tuple[Attempt, Outcome]:
    """A long replay may trip over an op that needs real values. That op is left out, and the rest tried again."""
    program = attempt.program
    outcome = lab.try_program(program, Isolation.FORK)
    if may_be_overrun(lab, program) and crashes(outcome) and not lab.shows(program, outcome):
        outcome = next(
            (other for other in on_other_heaps(lab, program, _OTHER_HEAPS) if lab.shows(program, other)), outcome
        )
    for _ in range(_MAX_REPAIRS if len(program.calls) > 2 else 0):
        if is_over() or outcome.status != 1 or outcome.cut_off or lab.shows(program, outcome):
            break
        returned = lab.observe(program, Isolation.FORK)[1]
        repaired = without_calls(program, [returned]) if returned < len(program.calls) - 1 else None
        if repaired is None:
            break
        program, outcome = repaired, lab.try_program(repaired, Isolation.FORK)
    return replace(attempt, program=program), outcome


def _isolated(lab: Lab, attempt: Attempt) -> Attempt:
    """Replay with a wait after each call: the first that does not return is the cause, wherever it was reported."""
    if attempt.op is not None or len(attempt.program.calls) < 3:
        return attempt
    program, returned, _ = lab.observe(attempt.program, Isolation.FORK)
    for calls in (program.calls[returned : returned + 1], program.calls[: returned + 1]):
        shorter: Program = program.with_calls(calls)
        is_shorter = 0 < len(calls) < len(program.calls) and not calls[0].sink
        if is_shorter and lab.shows(shorter, lab.try_program(shorter, Isolation.FORK)):
            return replace(attempt, program=shorter)
    return attempt


def climb(lab: Lab, attempts: Iterable[Attempt], before_widening: Callable[[], None]) -> Climb:
    """`before_widening` is called after each batch of rungs that showed nothing. It may raise to end the climb."""
    result = Climb()
    first_rungs: list[tuple[Attempt, float]] = []
    remaining = _distinct(lab, attempts)
    pool, over = ThreadPoolExecutor(lab.runner.jobs), threading.Event()
    # The first rung holds most failures, so it runs alone. A late error names the wrong op, and is seldom there.
    first_width = min(lab.runner.jobs, _LATE_ERROR_RUNGS) if is_sticky(lab.failure.message) else 1
    with contextlib.ExitStack() as stack:
        stack.callback(pool.shutdown, wait=False)  # the wider guesses of a batch may take long
        stack.callback(over.set)
        for width in itertools.chain([first_width], itertools.repeat(lab.runner.jobs)):
            batch = list(itertools.islice(remaining, width))
            outcomes = pool.map(lambda attempt: _try(lab, attempt, over.is_set), batch)
            if not batch:
                break
            for attempt, outcome in outcomes:
                if lab.shows(attempt.program, outcome):
                    lab.calibrate(outcome.seconds, attempt.program.on_gpu)
                    result.found = _isolated(lab, attempt)
                    return result
                result.tried.setdefault(attempt.description, outcome.summary)
                if outcome.passed and len(first_rungs) < _FLAKY_RUNGS:
                    first_rungs.append((attempt, outcome.seconds))
            before_widening()
    for attempt, seconds in first_rungs:
        if lab.count_failures(attempt.program, Isolation.FORK, _FLAKY_RUNS).failed:
            lab.calibrate(seconds, attempt.program.on_gpu)
            result.found, result.is_flaky = attempt, True
            break
    return result
