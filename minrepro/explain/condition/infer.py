"""Runs the experiments on the user's call, within a limit of time, and words what they have found.

Where no formula fits all calls, or trials are slow, fewer things are varied, and the claim is that much narrower.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from minrepro.engine.oracle import Oracle
from minrepro.explain.condition.experiments import Experiments, Finding, Outcomes, Point
from minrepro.explain.condition.formula import Term
from minrepro.explain.condition.space import CallSpace
from minrepro.frameworks.base import Framework
from minrepro.model.program import Program
from minrepro.model.report import Condition, Note
from minrepro.model.size_parameters import SizeParameters

_SECONDS, _SECONDS_IF_COMPILED = 30.0, 12.0  # for each scope
_OVERTIME = 0.3  # the share of them for which a last batch may run on
_FEWEST_CALLS_FOR_ALL = 120
_MOST_HELD_IN_WORDS = 4
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


def _worded(expression: str) -> str:
    def number(found: re.Match[str]) -> str:
        value = int(found[0])
        is_power = value >= 1 << 20 and value & (value - 1) == 0
        return f"2{str(value.bit_length() - 1).translate(_SUPERSCRIPTS)}" if is_power else found[0]

    return re.sub(r"\b\d+\b", number, expression).replace(">=", "≥").replace("<=", "≤").replace(" * ", " × ")


def _condition(found: Finding, calls: int) -> Condition:
    formula = str(found.formula)
    when = "at every size that was tried" if formula == "True" else f"when {_worded(formula)}"
    for term in found.formula.terms:
        if (
            term.slack is not None
            and isinstance(term.right, int)
            and abs(term.slack - term.right) > 1 + term.right / 10
        ):
            when += f" (the nearest {_worded(' * '.join(term.left))} that was seen to pass is {term.slack})"
    held = [str(Term((name,), "==", value)) for name, value in found.held.items()]
    if not held:
        return Condition(formula, f"It fails {when}.", found.tested, found.agreed, calls)
    scope = ", ".join(held) if len(held) <= _MOST_HELD_IN_WORDS else f"all but {', '.join(found.varied)}"
    text = f"With {scope} as in your call, it fails {when}. No claim is made for other calls."
    return Condition(
        " and ".join([*held, *([f"({formula})"] if formula != "True" else [])]), text, found.tested, found.agreed, calls
    )


def _scopes(space: CallSpace) -> Iterator[list[str]]:
    """Yield what to vary: all, then the size that the reduction left largest and those it found no use for, then it."""
    sizes = {name: int(size) for name, size in space.reduced if name in space.floors and name not in space.fixed}
    if sizes:
        largest = max(sizes, key=lambda name: sizes[name])
        yield [*sizes, *(name for name in space.choices if name not in space.fixed)]
        yield [name for name, size in sizes.items() if name == largest or size == space.floors[name]]
        yield [largest]


def search(
    space: CallSpace,
    run: Callable[[Sequence[Point], Callable[[], bool]], list[bool | None]],
    allow: Callable[[], float],
) -> tuple[Condition | None, int]:
    """Return it with the number of calls. `run` is told when to give up, and `allow` gives a scope's seconds."""
    known: Outcomes = {}

    def within(free: list[str], is_widest: bool) -> Finding | None:
        started, seconds = time.monotonic(), max(allow(), 1e-3)

        def share_left() -> float:
            return 1 - (time.monotonic() - started) / seconds

        def run_in_time(points: Sequence[Point]) -> list[bool | None]:
            return run(points, lambda: share_left() < -_OVERTIME)

        experiments = Experiments(space, free, known, run_in_time, share_left)
        small = experiments.begin(space.reduced)
        is_too_slow = is_widest and len(experiments.outcomes) < _FEWEST_CALLS_FOR_ALL * (1 - share_left())
        found = experiments.find(small) if small and not is_too_slow else None
        known.update((point, fails) for point, fails in experiments.outcomes.items() if fails is not None)
        return found

    for number, free in enumerate(_scopes(space)):
        if found := within(free, is_widest=number == 0):
            return _condition(found, len(known)), len(known)
    return None, len(known)


def _named_sizes(program: Program, framework: Framework) -> SizeParameters | None:
    each = (framework.size_parameters(program, index) for index, call in enumerate(program.calls) if not call.sink)
    return max(next(each, ()), key=lambda parameters: len(parameters.sizes), default=None)


def space_around(call: Program, reduced: Program, framework: Framework) -> CallSpace | None:
    parameters, small = _named_sizes(call, framework), _named_sizes(reduced, framework)
    if parameters is None or not parameters.sizes:
        return None
    return CallSpace(call, parameters, small.sizes if small else parameters.sizes, framework)


def find_condition(
    call: Program, reduced: Program, framework: Framework, oracle: Oracle[Program]
) -> tuple[Condition | None, list[Note]]:
    """`call` is the user's op alone, at its own size. An op without named sizes gets no condition."""
    if (space := space_around(call, reduced, framework)) is None:
        return None, []
    trials, departures = oracle.trials, set(framework.departures(call))

    def run(points: Sequence[Point], is_late: Callable[[], bool]) -> list[bool | None]:
        def fails(point: Point) -> bool | None:
            case = space.build(point)
            # Outside its domain, a call may fail with the same words for another reason.
            if case is None or is_late() or not departures.issuperset(framework.departures(case)):
                return None
            script = replace(oracle.subject.render(case), device_bytes=space.bytes_of(point) if case.on_gpu else 0)
            outcome = trials.run(script, oracle.evidence.isolation)
            return True if oracle.shown(case, outcome) else False if outcome.passed else None

        return trials.threads.map(fails, points, trials.runner.jobs)

    seconds = _SECONDS_IF_COMPILED if oracle.subject.has_slow_trials and not call.on_gpu else _SECONDS
    condition, count = search(space, run, lambda: min(seconds, trials.budget.remaining / 2))
    text = f"No simple condition on the op's sizes, dtype and layout was borne out by {count} calls like yours."
    return condition, [Note(text, "no-condition")] if condition is None and count > 1 else []
