"""Runs the experiments on the user's call, within a limit of time, and words what they have found.

Where no formula fits all calls, or trials are slow, fewer things are varied, and the claim is that much narrower.
"""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from minrepro.engine.oracle import Observation, Oracle
from minrepro.explain import earned
from minrepro.explain.condition.choices import Choice, main_choices, side_choices
from minrepro.explain.condition.documented import documented_values
from minrepro.explain.condition.experiments import Experiments, Finding
from minrepro.explain.condition.formula import Formula, Term
from minrepro.explain.condition.points import Outcomes, Point
from minrepro.explain.condition.space import CallSpace
from minrepro.explain.earned import Earned
from minrepro.explain.needs import region_words
from minrepro.frameworks.base import Framework
from minrepro.frameworks.families import binding_of
from minrepro.model.program import Program
from minrepro.model.report import Condition, Note
from minrepro.model.size_parameters import SizeParameters
from minrepro.reduce.program.slots import GROUPINGS, slot_parameters

SKIP_VARIABLE = "MINREPRO_NO_CONDITION"
_SECONDS = 30.0  # for each scope
_SECONDS_IF_COMPILED = 12.0
_LEAST_SECONDS = 1e-3
_OVERTIME = 0.3  # the share of them for which a last batch may run on
_FEWEST_CALLS_FOR_ALL = 120
_MOST_HELD_IN_WORDS = 4
_LARGEST_INCIDENTAL_SIZE = 16  # sizes that merely disagree with each other shrink to below this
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


def _without_empty_calls(formula: Formula, space: CallSpace) -> Formula:
    """Write `== 1` for a size that is at most 1. Empty calls were not run, and most ops treat them apart."""

    def exact(term: Term) -> Term:
        is_a_size = all(space.floors.get(name) == 1 or name in space.derived for name in term.left)
        is_at_most_one = (term.relation, term.right, term.modulus) == ("<=", 1, 0)
        return replace(term, relation="==") if is_a_size and is_at_most_one else term

    return Formula(tuple(tuple(map(exact, group)) for group in formula.groups))


def _what_fails(call: Program) -> str:
    """Return the start of the sentence. It names what stood around the op in every call, since the claim needs that."""
    subject = "it fails, with its backward pass," if call.calls[-1].sink else "it fails"
    around = dict.fromkeys(region_words(region.kind) for region in call.regions)
    return f"under {' and '.join(around)}, {subject}" if around else subject


def _condition(found: Finding, space: CallSpace, calls: int) -> Condition | None:
    """Write a finding as an expression and as a sentence. Both name what was held as in the user's call.

    There is none if it says only that the user's own call fails.
    """
    formula = _without_empty_calls(found.formula, space)
    if formula.is_always_true and found.held:
        return None
    held = [str(term) for term in (*space.assumed, *(Term((name,), "==", value) for name, value in found.held.items()))]
    scope = " and ".join(held) or "True"
    when = _when(formula)
    fails = _what_fails(space.program)
    expression, text = str(formula), f"{fails[0].upper()}{fails[1:]} {when}."
    if held:
        expression = scope if formula.is_always_true else f"({formula}) and {scope}"
        is_long = len(held) > _MOST_HELD_IN_WORDS and found.varied
        others = f"all but {', '.join(found.varied)}" if is_long else ", ".join(held)
        text = f"With {others} as in your call, {fails} {when}. No claim is made for other calls."
    return Condition(expression, text, found.tested, found.agreed, calls, scope, space.own_call)


def _scopes(space: CallSpace) -> Iterator[list[str]]:
    """Yield what to vary: all, then the size that the reduction left largest and those it found no use for, then it."""
    sizes = {name: int(size) for name, size in space.reduced if name in space.floors and name not in space.fixed}
    if sizes:
        largest = max(sizes, key=lambda name: (name not in space.offsets, sizes[name]))
        yield [*sizes, *space.choices]
        needless = [name for name, size in sizes.items() if size == space.floors[name]]
        yield [largest, *needless, *space.offsets, *(name for name in space.choices if name != "dtype")]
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
            return _condition(found, space, len(known)), len(known)
    return None, len(known)


def _named_sizes(program: Program, framework: Framework) -> SizeParameters | None:
    """Return the fullest set of named sizes that the program's first op has."""
    for index, call in enumerate(program.calls):
        if not call.sink:
            ways = framework.size_parameters(program, index)
            return max(ways, key=lambda parameters: len(parameters.sizes), default=None)
    return None


def space_around(
    call: Program, reduced: Program, framework: Framework, more: Sequence[Choice] = ()
) -> CallSpace | None:
    """Return the calls that are like `call`, or None if its sizes have no names and played no part."""
    choices = [*more, *main_choices(call, framework)]
    parameters, small = _named_sizes(call, framework), _named_sizes(reduced, framework)
    if parameters is not None and parameters.sizes:
        return CallSpace(call, parameters, small.sizes if small else parameters.sizes, choices)
    by_equal_size = GROUPINGS[0]
    if max(slot_parameters(reduced, by_equal_size).sizes.values(), default=0) <= _LARGEST_INCIDENTAL_SIZE:
        return None
    parameters = slot_parameters(call, by_equal_size)
    return CallSpace(call, parameters, parameters.sizes, choices, are_guessed=True)


def _verdict(seen: Observation | None) -> bool | None:
    return seen.same if seen is not None and (seen.same or seen.passed) else None


class _Runs:
    """Runs calls that are like the user's."""

    def __init__(self, call: Program, framework: Framework, oracle: Oracle[Program]) -> None:
        self._call = call
        self._framework = framework
        self._oracle = oracle
        self._departures = set(framework.departures(call))
        self.seen: list[Observation] = []
        self._too_costly: list[tuple[int, int]] = []  # the elements and work of calls that ran out of memory or time

    def fails(self, case: Program | None) -> bool | None:
        """Return whether a call fails the same way or passes, and None if it does neither."""
        return _verdict(self._observe(case))

    def fails_at(self, point: Point, space: CallSpace) -> bool | None:
        """Return the same for a point. It is not run if one that costs no more has run out of memory or time."""
        elements, work = space.cost_of(point)
        if any(elements >= too_many and work >= too_much for too_many, too_much in self._too_costly):
            return None
        seen = self._observe(space.build(point), space.bytes_of(point) if self._call.on_gpu else 0)
        if seen is not None and not seen.is_known:
            self._too_costly.append((elements, work))
        return _verdict(seen)

    def _observe(self, case: Program | None, device_bytes: int = 0) -> Observation | None:
        # Outside its domain, a call may fail with the same words for another reason.
        if case is None or not self._departures.issuperset(self._framework.departures(case)):
            return None
        oracle = self._oracle
        script = oracle.subject.awaited(case)
        outcome = oracle.trials.run(
            replace(script, device_bytes=max(device_bytes, script.device_bytes)), oracle.evidence.isolation
        )
        seen = oracle.judge(case, outcome)
        if seen.passed and not oracle.symptom.could_show(case):
            return None
        self.seen.append(seen)
        return seen

    def side_choices_that_matter(self) -> list[Choice]:
        """Return those of which another value makes the user's call pass, each without the values that it refuses."""
        call, trials = self._call, self._oracle.trials
        documented = {} if binding_of(call.calls[0]) else documented_values(call.calls[0], self._framework, trials)
        choices = side_choices(call, main_choices(call, self._framework), documented)
        changes = [(choice, value) for choice in choices for value in choice.values if value != choice.own]
        outcomes = trials.threads.map(
            lambda each: self.fails(each[0].apply(call, each[1])), changes, trials.runner.jobs
        )
        ended = {(choice.name, value): fails for (choice, value), fails in zip(changes, outcomes)}
        mattering = [each for each in choices if any(ended.get((each.name, value)) is False for value in each.values)]
        mattering += self._options_that_matter_together([each for each in choices if each not in mattering])
        return [
            replace(each, values=[value for value in each.values if ended.get((each.name, value), True) is not None])
            for each in mattering
        ]

    def _options_that_matter_together(self, choices: Sequence[Choice]) -> list[Choice]:
        """Return each two options without which the call passes, where either one is enough to make it fail."""

        def passes_without(pair: tuple[Choice, Choice]) -> bool:
            bare: Program | None = self._call
            for option in pair:
                bare = bare and option.apply(bare, option.values[-1])
            return self.fails(bare) is False

        trials = self._oracle.trials
        options = [choice for choice in choices if choice.is_an_option]
        pairs = list(itertools.combinations(options, 2))
        passing = list(itertools.compress(pairs, trials.threads.map(passes_without, pairs, trials.runner.jobs)))
        return [option for option in options if any(option in pair for pair in passing)]


def find_condition(
    call: Program, reduced: Program, framework: Framework, oracle: Oracle[Program]
) -> tuple[Earned[Condition] | None, list[Earned[Note]]]:
    """Return when the op fails, or a note that no simple rule was found. `call` is the user's op alone, at its size."""
    if os.environ.get(SKIP_VARIABLE) or space_around(call, reduced, framework) is None:
        return None, []
    trials, runs = oracle.trials, _Runs(call, framework, oracle)
    space = space_around(call, reduced, framework, runs.side_choices_that_matter())
    assert space is not None

    def run(points: Sequence[Point], is_late: Callable[[], bool]) -> list[bool | None]:
        def fails(point: Point) -> bool | None:
            return None if is_late() else runs.fails_at(point, space)

        return trials.threads.map(fails, points, trials.runner.jobs)

    seconds = _SECONDS_IF_COMPILED if oracle.subject.has_slow_trials and not call.on_gpu else _SECONDS
    seconds *= oracle.symptom.runs_per_trial
    condition, count = search(space, run, lambda: min(seconds, trials.budget.remaining / 2))
    if condition is not None:
        return earned.condition(condition, runs.seen), []
    text = f"No simple condition on the op's sizes, dtype and layout was borne out by {count} calls like yours."
    doubt = earned.remark(Note(text, "no-condition"), [run for run in runs.seen if run.is_known])
    return None, [doubt] if doubt and count > 1 else []
