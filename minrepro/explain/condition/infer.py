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
from minrepro.explain.condition.formula import Formula, Term
from minrepro.explain.condition.space import CallSpace
from minrepro.frameworks.base import Framework
from minrepro.model.program import Program
from minrepro.model.report import Condition, Note
from minrepro.model.size_parameters import SizeParameters

_SECONDS = 30.0  # for each scope
_SECONDS_IF_COMPILED = 12.0
_LEAST_SECONDS = 1e-3
_OVERTIME = 0.3  # the share of them for which a last batch may run on
_FEWEST_CALLS_FOR_ALL = 120
_MOST_HELD_IN_WORDS = 4
_LEAST_SHOWN_AS_POWER = 1 << 20
_WIDE_GAP_ONE_IN = 10  # a gap of more than this part of a bound is worth a mention
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


def _worded(expression: str) -> str:
    """Spell a Python expression for a sentence, with mathematical signs and large powers of two as such."""

    def number(found: re.Match[str]) -> str:
        value = int(found[0])
        if value < _LEAST_SHOWN_AS_POWER or value.bit_count() != 1:
            return found[0]
        exponent = value.bit_length() - 1
        return "2" + str(exponent).translate(_SUPERSCRIPTS)

    text = re.sub(r"\b\d+\b", number, expression)
    return text.replace(">=", "≥").replace("<=", "≤").replace(" * ", " × ")


def _has_wide_gap(term: Term) -> bool:
    """Return whether the nearest call that passed is far from this bound."""
    if term.slack is None or not isinstance(term.right, int):
        return False
    return abs(term.slack - term.right) > 1 + term.right / _WIDE_GAP_ONE_IN


def _when(formula: Formula) -> str:
    """Return the words that follow "It fails"."""
    when = "at every size that was tried" if formula.is_always_true else f"when {_worded(str(formula))}"
    for term in formula.terms:
        if _has_wide_gap(term):
            quantity = _worded(" * ".join(term.left))
            when += f" (the nearest {quantity} that was seen to pass is {term.slack})"
    return when


def _condition(found: Finding, calls: int) -> Condition:
    """Write a finding as an expression and as a sentence. Both name what was held as in the user's call."""
    formula = found.formula
    when = _when(formula)
    held = [str(Term((name,), "==", value)) for name, value in found.held.items()]
    if not held:
        return Condition(str(formula), f"It fails {when}.", found.tested, found.agreed, calls)
    scope = ", ".join(held) if len(held) <= _MOST_HELD_IN_WORDS else f"all but {', '.join(found.varied)}"
    text = f"With {scope} as in your call, it fails {when}. No claim is made for other calls."
    expression = " and ".join(held)
    if not formula.is_always_true:
        expression += f" and ({formula})"
    return Condition(expression, text, found.tested, found.agreed, calls)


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
    """Look for a condition in ever narrower scopes. Return it, if there is one, and the number of calls that told.

    `run` is told when to give up, and `allow` gives a scope's seconds.
    """
    known: Outcomes = {}

    def within(free: list[str], is_widest: bool) -> Finding | None:
        started = time.monotonic()
        seconds = max(allow(), _LEAST_SECONDS)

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
        found = within(free, is_widest=number == 0)
        if found:
            return _condition(found, len(known)), len(known)
    return None, len(known)


def _named_sizes(program: Program, framework: Framework) -> SizeParameters | None:
    """Return the fullest set of named sizes that the program's first op has."""
    for index, call in enumerate(program.calls):
        if not call.sink:
            ways = framework.size_parameters(program, index)
            return max(ways, key=lambda parameters: len(parameters.sizes), default=None)
    return None


def space_around(call: Program, reduced: Program, framework: Framework) -> CallSpace | None:
    """Return the calls that are like `call`, or None if its op has no named sizes."""
    parameters = _named_sizes(call, framework)
    small = _named_sizes(reduced, framework)
    if parameters is None or not parameters.sizes:
        return None
    return CallSpace(call, parameters, small.sizes if small else parameters.sizes, framework)


def find_condition(
    call: Program, reduced: Program, framework: Framework, oracle: Oracle[Program]
) -> tuple[Condition | None, list[Note]]:
    """Return when the op fails, or a note that no simple rule was found.

    `call` is the user's op alone, at its own size. An op without named sizes gets no condition.
    """
    space = space_around(call, reduced, framework)
    if space is None:
        return None, []
    trials = oracle.trials
    departures = set(framework.departures(call))

    def run(points: Sequence[Point], is_late: Callable[[], bool]) -> list[bool | None]:
        def fails(point: Point) -> bool | None:
            case = space.build(point)
            if case is None or is_late():
                return None
            # Outside its domain, a call may fail with the same words for another reason.
            if not departures.issuperset(framework.departures(case)):
                return None
            script = oracle.subject.render(case)
            device_bytes = space.bytes_of(point) if case.on_gpu else 0
            outcome = trials.run(replace(script, device_bytes=device_bytes), oracle.evidence.isolation)
            if oracle.shown(case, outcome):
                return True
            return False if outcome.passed else None

        return trials.threads.map(fails, points, trials.runner.jobs)

    seconds = _SECONDS_IF_COMPILED if oracle.subject.has_slow_trials and not call.on_gpu else _SECONDS
    condition, count = search(space, run, lambda: min(seconds, trials.budget.remaining / 2))
    if condition is not None or count <= 1:
        return condition, []
    text = f"No simple condition on the op's sizes, dtype and layout was borne out by {count} calls like yours."
    return None, [Note(text, "no-condition")]
