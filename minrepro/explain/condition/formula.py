"""The simplest formula that agrees with a set of calls: terms joined by "and", and such groups joined by "or".

A term is kept with the set of the calls for which it is true, as the bits of one integer.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

Quantities = Mapping[str, int | str | bool]  # by their spelling in an expression, such as "kernel[1]"
Feature = tuple[str, ...]  # a product of quantities
_RELATIONS: dict[str, Callable[[object, object], bool]] = {
    ">=": operator.ge,  # type: ignore[dict-item]
    "<=": operator.le,  # type: ignore[dict-item]
    ">": operator.gt,  # type: ignore[dict-item]
    "==": operator.eq,
    "!=": operator.ne,
}
_MODULI = (2, 3, 4, 8, 16, 32, 64, 128)
_MODULI_WITH_EACH_REST = (3, 4, 8)  # for the others, only divisibility is a term
_COMMON_ONE_IN = 8  # a constant gets a term if more than one call in this many has it
_MOST_TERMS = 4
_MOST_GROUPS = 3
_SEARCH_STEPS = 4000
_BRANCHES = 30  # terms that the search tries in each place but the last
_RIVALS = 12
_BEAM = 6
_SPLITS = 3 * _BEAM
_LAST_GROUPS = 2  # ways to cover the failing calls that the other groups leave
_PASSING_WEIGHT = 4  # in a split, a passing call counts against it this many times
_PRODUCT_DISCOUNT = 0.2  # an exponent: a split on a product scores a little less
SMALL_SIZE = 64  # up to this, a power of two is no likelier a limit than any other number

# A cost says how far-fetched a term is. A lower bound on one size costs 1, and the cheapest formula wins.
_MODULUS_COST = 1.2
_SAME_SIZE_COST = 1.3
_SIMPLE_COST = 1.5  # a term below this counts as simple
_CONSTANT_COST = 1.6
_LARGER_SIZE_COST = 1.7
_GROUP_COST = 1.5
_EXTRA_FOR_NEGATION = 0.01
_EXTRA_FOR_UPPER_BOUND = 0.3
_EXTRA_FOR_FACTOR = 0.4
_EXTRA_FOR_REST = 1
_RIVAL_MARGIN = 0.5  # formulas that may cost this much more than the best are still looked for
_CHEAPEST_DISJUNCTION = 2 + _GROUP_COST


def _value(feature: Feature, call: Quantities) -> int:
    product = 1
    for name in feature:
        product *= int(call[name])
    return product


@dataclass(frozen=True)
class Term:
    """`left % modulus`, or `left` itself, in a relation to a constant or to another quantity."""

    left: Feature
    relation: str
    right: int | str | bool | Feature
    modulus: int = 0
    cost: float = 1.0
    slack: int | None = None  # for a threshold: the bound on the other side of the gap in which it may truly lie
    is_rounded: bool = False  # no call has failed at the bound itself

    def holds(self, call: Quantities) -> bool:
        if isinstance(self.right, str | bool):
            return _RELATIONS[self.relation](call[self.left[0]], self.right)
        left = _value(self.left, call)
        right = _value(self.right, call) if isinstance(self.right, tuple) else self.right
        return _RELATIONS[self.relation](left % self.modulus if self.modulus else left, right)

    @property
    def has_gap(self) -> bool:
        """Whether it is a bound with values between it and the nearest call that passed, or one that was rounded."""
        return (
            self.slack is not None
            and isinstance(self.right, int)
            and (abs(self.slack - self.right) > 1 or self.is_rounded)
        )

    def distance(self, call: Quantities) -> float:
        """Return how far a call is from this bound, as a share of the bound."""
        assert isinstance(self.right, int)
        return abs(_value(self.left, call) - self.right) / max(self.right, 1)

    def scaled_to_slack(self, factor: int, call: Quantities) -> int:
        """Return what a factor of the left side must be, for the call to lie at the far side of this bound's gap."""
        assert self.slack is not None
        exact = Fraction(factor * self.slack, max(_value(self.left, call), 1))
        return math.floor(exact) if self.relation == ">=" else math.ceil(exact)

    def is_undecided(self, call: Quantities) -> bool:
        """Return whether the call lies in the gap of this bound, where no call has been run."""
        if self.slack is None or not isinstance(self.right, int):
            return False
        low, high = sorted((self.slack, self.right))
        return low < _value(self.left, call) < high

    @property
    def selects_kernel(self) -> bool:
        """Whether it is of the kind by which a library chooses a kernel, and so seldom the trigger itself."""
        is_alignment = self.modulus > 0 and (self.relation, self.right) == ("==", 0)
        return is_alignment or self.left in (("dtype",), ("layout",))

    def __str__(self) -> str:
        left = " * ".join(self.left)
        if self.modulus:
            left += f" % {self.modulus}"
        if isinstance(self.right, bool):
            is_affirmed = self.right == (self.relation == "==")
            return left if is_affirmed else f"not {left}"
        if isinstance(self.right, tuple):
            return f"{left} {self.relation} {self.right[0]}"
        if self.relation == ">=" and self.right in (1, 2):
            return f"{left} > {int(self.right) - 1}"
        return f"{left} {self.relation} {self.right!r}"


@dataclass(frozen=True)
class Formula:
    """True if all the terms of one of its groups are."""

    groups: tuple[tuple[Term, ...], ...]

    def holds(self, call: Quantities) -> bool:
        return any(all(term.holds(call) for term in group) for group in self.groups)

    @property
    def terms(self) -> list[Term]:
        """The terms of all groups, with one for each spelling."""
        by_spelling = {str(term): term for term in itertools.chain.from_iterable(self.groups)}
        return list(by_spelling.values())

    @property
    def is_always_true(self) -> bool:
        """Whether it has a group without terms, which holds for every call."""
        return not all(self.groups)

    @property
    def cost(self) -> float:
        return sum(term.cost for term in self.terms) + _GROUP_COST * (len(self.groups) - 1)

    def __str__(self) -> str:
        """Spell it as a Python expression, with the trigger first and the terms that all groups share once."""
        if self.is_always_true:
            return "True"
        ordered = [sorted(group, key=lambda term: term.selects_kernel) for group in self.groups]
        groups = [list(map(str, group)) for group in ordered]
        shared = [term for term in groups[0] if all(term in group for group in groups)]
        alternatives = []
        for group in groups:
            rest = [term for term in group if term not in shared]
            if not rest:  # the shared terms are enough
                return " and ".join(shared)
            text = " and ".join(rest)
            alternatives.append(f"({text})" if len(rest) > 1 else text)
        either = " or ".join(alternatives)
        return " and ".join([f"({either})", *shared]) if shared else either


def _bits(flags: Iterator[bool] | Sequence[bool]) -> int:
    """Pack flags into an integer, with the first as its lowest bit."""
    digits = "".join("1" if flag else "0" for flag in flags)
    return int(digits[::-1] or "0", 2)


def _roundest(passing: int, failing: int) -> int:
    """Return the likeliest bound after `passing`, up to `failing`: limits tend to be powers of two, or next to one."""
    low, high = (passing + 1, failing) if passing < failing else (failing, passing - 1)
    for step in (0, 1, -1):
        for exponent in range(high.bit_length() + 1):
            bound = (1 << exponent) + step
            if low <= bound <= high and bound > SMALL_SIZE:
                return bound
    return failing


def _by_worth(item: tuple[Term, int]) -> tuple[float, float]:
    """Sort first the terms that rule out the most calls for their cost."""
    term, ruled_out = item
    return -ruled_out.bit_count() / term.cost, term.cost


def _next_terms(terms: Sequence[tuple[Term, int]], left: int, is_last: bool) -> list[tuple[Term, int]]:
    """Return the terms to try next against the passing calls that are `left`. The last must rule out all of them."""
    first_call = left & -left  # some term must rule out this one
    useful = [item for item in terms if item[1] & first_call]
    if is_last:
        return [item for item in useful if not left & ~item[1]]
    useful.sort(key=lambda item: -(item[1] & left).bit_count())
    return useful[:_BRANCHES]


def _are_in_ratio(a: str, b: str, calls: Sequence[Quantities]) -> bool:
    first = calls[0]
    return all(int(call[a]) * int(first[b]) == int(call[b]) * int(first[a]) for call in calls)


class Evidence:
    """Calls with their outcomes, and the terms that could be told about them. `derived` holds products of the rest."""

    def __init__(self, calls: Sequence[Quantities], fails: Sequence[bool], derived: Sequence[str] = ()) -> None:
        self._calls = calls
        self._failing = _bits(fails)
        self._passing = _bits([not fail for fail in fails])
        varied = [name for name in calls[0] if len({call[name] for call in calls}) > 1]
        self._words = [name for name in varied if isinstance(calls[0][name], str | bool)]
        numbers = [name for name in varied if name not in self._words]
        self._plain = [name for name in numbers if name not in derived]
        # A product that has only ever moved with one size tells no more than that size, and may mislead.
        echoes = {
            name for name in numbers if name in derived for size in self._plain if _are_in_ratio(name, size, calls)
        }
        features: list[Feature] = [(name,) for name in numbers if name not in echoes]
        features += itertools.combinations(self._plain, 2)
        self._columns = {feature: [_value(feature, call) for call in calls] for feature in features}
        self._fixed = list(self._terms_without_bound())

    def _terms_without_bound(self) -> Iterator[tuple[Term, int]]:
        """Yield the terms that have no threshold to fit, each with the calls for which it is true."""
        for name in self._words:
            for word in dict.fromkeys(call[name] for call in self._calls):
                term = Term((name,), "==", word)
                yield from self._with_negation(term, [call[name] == word for call in self._calls])
        for name in self._plain:
            yield from self._remainders(name)
            yield from self._common_constants(name)
        for a, b in itertools.combinations(self._plain, 2):
            yield from self._comparisons(a, b)

    def _with_negation(self, term: Term, truths: Sequence[bool]) -> Iterator[tuple[Term, int]]:
        bits = _bits(truths)
        yield term, bits
        negated = Term(term.left, "!=", term.right, term.modulus, term.cost + _EXTRA_FOR_NEGATION)
        yield negated, (self._failing | self._passing) & ~bits

    def _remainders(self, name: str) -> Iterator[tuple[Term, int]]:
        column = self._columns[name,]
        for modulus in _MODULI:
            rests = range(modulus) if modulus in _MODULI_WITH_EACH_REST else (0,)
            for rest in rests:
                cost = _MODULUS_COST + _EXTRA_FOR_REST if rest else _MODULUS_COST
                term = Term((name,), "==", rest, modulus, cost)
                yield from self._with_negation(term, [value % modulus == rest for value in column])

    def _common_constants(self, name: str) -> Iterator[tuple[Term, int]]:
        column = self._columns[name,]
        rare = len(column) // _COMMON_ONE_IN
        common = {value for value in column if column.count(value) > rare}
        for constant in common:
            term = Term((name,), "==", constant, cost=_CONSTANT_COST)
            both = list(self._with_negation(term, [value == constant for value in column]))
            yield from both if constant <= SMALL_SIZE else both[:1]  # no kernel fails at all large sizes but one

    def _comparisons(self, a: str, b: str) -> Iterator[tuple[Term, int]]:
        pairs = list(zip(self._columns[a,], self._columns[b,]))
        equal = Term((a,), "==", (b,), cost=_SAME_SIZE_COST)
        yield from self._with_negation(equal, [x == y for x, y in pairs])
        yield Term((a,), ">", (b,), cost=_LARGER_SIZE_COST), _bits([x > y for x, y in pairs])
        yield Term((b,), ">", (a,), cost=_LARGER_SIZE_COST), _bits([y > x for x, y in pairs])

    def unrefuted(self) -> list[Term]:
        """Return the simple terms that have been true of every call that failed."""
        simple = [(term, bits) for term, bits in self._fixed if term.cost < _SIMPLE_COST]
        terms = [term for term, bits in simple if not self._failing & ~bits]
        for name in self._plain:
            values = [value for row, value in enumerate(self._columns[name,]) if self._failing >> row & 1]
            terms += [Term((name,), ">=", min(values)), Term((name,), "<=", max(values))]
        return terms

    def _terms_for(self, wanted: int) -> list[tuple[Term, int]]:
        """Return the terms that are true of all these calls, each with the passing calls that it rules out."""
        found = [(term, self._passing & ~bits) for term, bits in self._fixed if not wanted & ~bits]
        rows = [row for row in range(len(self._calls)) if wanted >> row & 1]
        for feature, column in self._columns.items():
            values = [column[row] for row in rows]
            low, high = min(values), max(values)
            cost = 1 + _EXTRA_FOR_FACTOR * (len(feature) - 1)
            at_least = Term(feature, ">=", low, cost=cost)
            at_most = Term(feature, "<=", high, cost=cost + _EXTRA_FOR_UPPER_BOUND)
            found.append((at_least, self._passing & _bits([value < low for value in column])))
            found.append((at_most, self._passing & _bits([value > high for value in column])))
        return [(term, bits) for term, bits in found if bits]

    def _loosened(self, group: Sequence[Term]) -> tuple[Term, ...]:
        """Move each bound to the likeliest place between the nearest call that fails and the nearest that passes."""
        terms = list(group)
        passing = [call for row, call in enumerate(self._calls) if self._passing >> row & 1]
        for index, term in enumerate(terms):
            if term.relation in (">=", "<=") and isinstance(term.right, int):
                others = terms[:index] + terms[index + 1 :]
                values = [_value(term.left, call) for call in passing if all(other.holds(call) for other in others)]
                if values:
                    nearest = max(values) if term.relation == ">=" else min(values)
                    bound = _roundest(nearest, term.right)
                    terms[index] = Term(
                        term.left, term.relation, bound, cost=term.cost, slack=nearest, is_rounded=bound != term.right
                    )
        return tuple(terms)

    def _conjunctions(self, wanted: int) -> list[tuple[Term, ...]]:
        """Return the cheapest sets of terms that rule out every passing call, by a search with a bound."""
        terms = sorted(self._terms_for(wanted), key=_by_worth)
        found: dict[frozenset[Term], float] = {}
        steps = itertools.count()

        def extend(chosen: tuple[Term, ...], left: int, cost: float, depth: int) -> None:
            """Add up to `depth` terms to those chosen, to rule out the passing calls that are `left`."""
            if not left:
                found[frozenset(chosen)] = cost
                return
            if not depth or next(steps) > _SEARCH_STEPS:
                return
            if cost > min(found.values(), default=cost):
                return
            for term, bits in _next_terms(terms, left, is_last=depth == 1):
                extend((*chosen, term), left & ~bits, cost + term.cost, depth - 1)

        for depth in range(1, _MOST_TERMS + 1):
            if not found or depth <= min(found.values()) + _RIVAL_MARGIN:
                extend((), self._passing, 0, depth)
        ranked = sorted(found, key=lambda group: (found[group], sorted(map(str, group))))
        return [self._loosened(sorted(group, key=str)) for group in ranked[:_RIVALS]]

    def _splits(self) -> list[int]:
        """Return the failing calls that each of a few terms covers without much of what passes."""
        scored = [self._best_threshold(feature) for feature in self._columns]
        for term, bits in self._fixed:
            scored.append((self._score(bits) / term.cost, bits & self._failing))
        scored.sort(reverse=True)
        parts = [bits for _, bits in scored if bits not in (0, self._failing)]
        return list(dict.fromkeys(parts))[:_SPLITS]

    def _score(self, bits: int) -> float:
        """Rate a set of calls: higher for more that fail, and for fewer that pass."""
        good = (bits & self._failing).bit_count()
        bad = (bits & self._passing).bit_count()
        return good * good / (good + _PASSING_WEIGHT * bad + 1)

    def _best_threshold(self, feature: Feature) -> tuple[float, int]:
        """Return the score of the best lower bound on a feature, and the failing calls that it covers."""
        column = self._columns[feature]
        discount = len(feature) ** _PRODUCT_DISCOUNT
        bits = 0
        best = (0.0, 0)
        for row in sorted(range(len(column)), key=lambda row: -column[row]):
            bits |= 1 << row
            score = self._score(bits) / discount
            if score >= best[0]:  # the later of two equals covers no fewer calls
                best = (score, bits & self._failing)
        return best

    def _covered(self, group: Sequence[Term]) -> int:
        return _bits([all(term.holds(call) for term in group) for call in self._calls])

    def _disjunctions(self) -> Iterator[Formula]:
        """Yield formulas of several groups: some that each explain a split, and one for the failing calls left."""
        for_each_split = [self._conjunctions(part) for part in self._splits()]
        groups = [found[0] for found in for_each_split if found]
        covers = {group: self._covered(group) for group in groups[:_BEAM]}
        for count in range(1, _MOST_GROUPS):
            for chosen in itertools.islice(itertools.combinations(covers, count), _BEAM):
                left = self._failing
                for group in chosen:
                    left &= ~covers[group]
                if not left:
                    yield Formula(chosen)
                    continue
                for last in self._conjunctions(left)[:_LAST_GROUPS]:
                    yield Formula((*chosen, last) if last else chosen)

    def formulas(self) -> list[Formula]:
        """Return the formulas that agree with every call, the simplest first."""
        if not self._passing:
            return [Formula(((),))]
        found = [Formula((group,)) for group in self._conjunctions(self._failing)]
        if not found or found[0].cost > _CHEAPEST_DISJUNCTION + _RIVAL_MARGIN:
            found += self._disjunctions()
        return sorted(found, key=lambda formula: formula.cost)[:_RIVALS]
