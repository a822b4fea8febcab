"""Chooses the calls to run: first around the one that failed, then where rival formulas differ, and then at random."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from minrepro.explain.condition.corners import corners
from minrepro.explain.condition.formula import SMALL_SIZE, Evidence, Formula, Quantities, Term
from minrepro.explain.condition.pairs import Pairs
from minrepro.explain.condition.points import Outcomes, Point, Space, changed

Run = Callable[[Sequence[Point]], list[bool | None]]
_REACH = 3  # a size is tried up to this many times the user's
_EXTRA_REACH = 3  # and this much further, so that a size of 0 or 1 can grow
_EXPLORING_ROUNDS = 12
_ROUNDS_WITHOUT_SIZES = 2  # are enough, if no size has made a difference by then
_BATCH = 16
_WEIGHT_OF_START = 4  # in exploring, the user's call counts as this many failing calls
_BISECTED_SWAPS = 3
_FORETOLD = 48
_FEWEST_FORETOLD = 8
_FORETOLD_PER_TERM = 4  # a long formula can fit a few calls by chance
_IMAGINED_STEPS = 1200
_STEPS_IN_A_WALK = 40
_STEPS_BETWEEN_STARTS = 3 * _STEPS_IN_A_WALK  # every third walk begins at the user's call
_MOST_ROUNDS = 14
_CALLS_IN_GAPS = 6
_STRESSES = 12
_LOWER_BOUND_WEIGHT = 10  # lower bounds are the commonest terms
_FEW_POWERS = 3

# A random number below one of these picks that move of a size. Above them all, the size is drawn anew.
_SWAP_BELOW = 0.15
_HALVE_BELOW = 0.25
_MERGE_BELOW = 0.33
_NUDGE_BELOW = 0.45
_ALIGNMENTS = (16, 64)
_NUDGES = (-1, 1, 1, 2, -2, 4, -4, 8, -8)

# The share of the time that must be left for each kind of experiment.
_SHARE_TO_EXPLORE = 0.65
_SHARE_TO_LOWER = 0.6
_SHARE_FOR_FULL_TEST = 0.5
_SHARE_TO_REFINE = 0.3


@dataclass(frozen=True)
class Finding:
    """A formula, and how it fared on calls that had no part in making it."""

    formula: Formula
    tested: int
    agreed: int
    held: Quantities  # what was the same in all of them
    varied: Sequence[str]


@dataclass(frozen=True)
class _Gap:
    """A failing point, and a value of one of its sizes on the far side of a boundary."""

    failing: Point
    name: str
    far: int

    def middle(self) -> int | None:
        return _between(int(dict(self.failing)[self.name]), self.far)

    def at(self, size: int) -> Point:
        return changed(self.failing, **{self.name: size})


class Experiments:
    """Runs calls of a space until a formula foretells how new ones end.

    `run` says of each point whether it fails the same way, or None if it does neither that nor pass. Only the names in
    `free` are changed, and the rest stay as in the user's call. `share_left` goes from 1 to 0 as the time for this is
    used up.
    """

    def __init__(
        self, space: Space, free: Collection[str], known: Outcomes, run: Run, share_left: Callable[[], float]
    ) -> None:
        self._space = space
        self._run = run
        self._share_left = share_left
        self._start = dict(space.start)
        self._floors = {name: floor for name, floor in space.floors.items() if name in free}
        self._choices = {name: words for name, words in space.choices.items() if name in free}
        self._held = {name: value for name, value in space.start if name not in free}
        self._closed_in: set[Term] = set()
        self._random = random.Random(0)
        self.outcomes = {point: fails for point, fails in known.items() if point == changed(point, **self._held)}

    def _try(self, points: Iterable[Point]) -> None:
        """Run those of the points that are new and valid, and keep how they ended."""
        new = [point for point in dict.fromkeys(points) if point not in self.outcomes]
        valid = [point for point in new if self._space.quantities(point) is not None]
        self.outcomes.update(zip(valid, self._run(valid)))

    def _failing(self) -> list[Point]:
        return [point for point, fails in self.outcomes.items() if fails]

    def _size(self, name: str, now: int) -> int:
        """Draw a size, with each order of magnitude as likely as any other."""
        floor = self._floors[name]
        usual = max(int(self._start[name]), now // 2, 0)  # a padding may be negative
        exponent = self._random.uniform(0, math.log(_REACH * usual + _EXTRA_REACH))
        size = int(math.exp(exponent))
        if floor == 0:
            size -= 1
        return max(size, floor)

    def _neighbour(self, point: Point) -> Point:
        """Return the point after one random move: another choice, or a change to one size or two."""
        chance = self._random
        sizes = list(self._floors)
        name = chance.choice([*sizes, *self._choices])
        if name in self._choices:
            return changed(point, **{name: chance.choice(self._choices[name])})
        values = dict(point)
        size = int(values[name])
        other = chance.choice(sizes)
        move = chance.random()
        if move < _SWAP_BELOW:  # another size may do the same harm, or only their product may count
            moved = {name: int(values[other]), other: size}
        elif move < _HALVE_BELOW:
            moved = {name: size // 2, other: 2 * int(values[other])}
        elif move < _MERGE_BELOW:
            moved = {name: 1, other: max(size, 1) * int(values[other])}
        elif move < _NUDGE_BELOW:
            moved = {name: size + chance.choice(_NUDGES)}
        else:
            moved = {name: self._size(name, size)}
        return changed(point, **{key: max(value, self._floors[key]) for key, value in moved.items()})

    def _bisect(self, gaps: Sequence[_Gap], share: float = _SHARE_TO_REFINE) -> None:
        """Narrow each gap to two values that are next to each other, while that share of the time is left."""
        while gaps and self._share_left() > share:
            middles = [(gap, gap.middle()) for gap in gaps]
            still_open = [(gap, middle) for gap, middle in middles if middle is not None]
            self._try(gap.at(middle) for gap, middle in still_open)
            narrowed = []
            for gap, middle in still_open:
                point = gap.at(middle)
                fails = self.outcomes.get(point)
                if fails:
                    narrowed.append(_Gap(point, gap.name, gap.far))
                elif fails is not None:
                    narrowed.append(_Gap(gap.failing, gap.name, middle))
            gaps = narrowed

    def _with_each_floor(self, point: Point, names: Iterable[str]) -> dict[str, Point]:
        """Return, for each of these sizes, the point with that one alone at its floor."""
        return {name: changed(point, **{name: self._floors[name]}) for name in names}

    def _with_each_choice(self, point: Point) -> Iterator[Point]:
        for name, words in self._choices.items():
            for word in words:
                yield changed(point, **{name: word})

    def _lower(self, point: Point) -> Point:
        """Try each size at its floor, find the boundaries, and return a small point that fails."""
        values = dict(point)
        names = [name for name, floor in self._floors.items() if values[name] != floor]
        lowered = self._with_each_floor(point, names)
        self._try([*lowered.values(), *self._with_each_choice(point)])
        needless = [name for name in names if self.outcomes.get(lowered[name])]
        for name in needless:
            if self._share_left() > _SHARE_TO_LOWER:
                lower = changed(point, **{name: self._floors[name]})
                self._try([lower])
                if self.outcomes.get(lower):
                    point = lower
        lowered = self._with_each_floor(point, names)
        self._try(lowered.values())
        needed = [name for name in names if self.outcomes.get(lowered[name]) is False]
        self._bisect([_Gap(point, name, self._floors[name]) for name in needed])
        return point

    def _swap(self, point: Point) -> None:
        """Try the largest size in the place of each other one, and shared with it: only their product may count."""
        sizes = {name: int(value) for name, value in point if name in self._floors}
        largest = max(sizes, key=lambda name: sizes[name])
        most = sizes.pop(largest)
        half = _divided_up(most, 2)
        moved = {}
        shared = []
        gathered = []
        for name, size in sizes.items():
            moved[name] = changed(point, **{largest: self._floors[largest], name: most})
            if half:
                shared.append(changed(point, **{largest: half, name: 2 * size}))
            for few in (1, 2):
                if size > few:
                    gathered.append(changed(point, **{name: few, largest: _divided_up(most * size, few)}))
        self._try([*moved.values(), *shared, *gathered])
        gaps = [_Gap(each, name, sizes[name]) for name, each in moved.items() if self.outcomes.get(each)]
        self._bisect(gaps[:_BISECTED_SWAPS])

    def begin(self, reduced: Point) -> Point | None:
        """Return a small point that fails, with its boundaries found. `reduced` is where the reduction ended."""
        near = changed(reduced, **self._held)
        self._try([self._space.start, near])
        for point in (near, self._space.start):
            if self.outcomes.get(point):
                return point and self._lower(point)
        return None

    def _have_sizes_mattered(self) -> bool:
        """Return whether two calls with the same choices have ended differently."""
        ends = {
            (tuple(value for name, value in point if name in self._choices), fails)
            for point, fails in self.outcomes.items()
            if fails is not None
        }
        return len(ends) > len({words for words, _ in ends})

    def _aligned(self, point: Point, step: int) -> Point:
        """Return the point with each size rounded up to a multiple of `step`."""
        sizes = {name: int(size) for name, size in point if name in self._floors}
        return changed(point, **{name: _divided_up(size, step) * step for name, size in sizes.items()})

    def _explore(self, small: Point) -> None:
        """Run random neighbours of the calls that failed last, and of the user's."""
        self._swap(small)
        if not self._have_sizes_mattered():  # a kernel may take aligned sizes only, which chance seldom draws
            self._try(self._aligned(point, step) for point in (small, self._space.start) for step in _ALIGNMENTS)
        for done in range(_EXPLORING_ROUNDS):
            if self._share_left() < _SHARE_TO_EXPLORE or (
                done >= _ROUNDS_WITHOUT_SIZES and not self._have_sizes_mattered()
            ):
                return
            recent = self._failing()[-_BATCH:] + [self._space.start] * _WEIGHT_OF_START
            self._try(self._neighbour(self._random.choice(recent)) for _ in range(_BATCH))

    def _imagined(self, formula: Formula) -> Iterator[tuple[Point, Quantities]]:
        """Walk among the calls that the formula says will fail, and yield those and their neighbours. None is run."""
        failing = self._failing()
        for step in range(_IMAGINED_STEPS):
            if step % _STEPS_BETWEEN_STARTS == 0:
                point = self._space.start
            elif step % _STEPS_IN_A_WALK == 0:
                point = self._random.choice(failing)
            near = self._neighbour(point)
            call = self._space.quantities(near)
            if call is None:
                continue
            if formula.holds(call):
                point = near
            if near not in self.outcomes:
                yield near, call

    def _evidence(self) -> Evidence:
        known = {point: fails for point, fails in self.outcomes.items() if fails is not None}
        calls = [self._space.quantities(point) or {} for point in known]
        return Evidence(calls, list(known.values()), self._space.derived)

    def _telling(self, formulas: Sequence[Formula], unrefuted: Sequence[Term]) -> list[Point]:
        """Return calls on which the best formula differs from a rival, or that lie in the gap of one of its bounds."""
        best, *rivals = formulas
        failing = {}
        # One call for each rival and each way to differ from it. Negative numbers are places for calls in gaps.
        doubts: dict[tuple[int, bool], Point] = {}
        for point, call in self._imagined(best):
            fails = best.holds(call)
            if fails:
                failing[point] = call
            for number, rival in enumerate(rivals):
                if rival.holds(call) != fails:
                    doubts.setdefault((number, fails), point)
            for group in best.groups:
                if not fails and _hangs_on_a_gap(group, call):
                    place = -1 - self._random.randrange(_CALLS_IN_GAPS)
                    doubts.setdefault((place, False), point)
        return list(dict.fromkeys([*doubts.values(), *_stresses(failing, unrefuted)]))

    def _pairs_for(self, formula: Formula) -> Iterator[Point]:
        """Yield, for each term that is not shown yet, a neighbour of a failing call that breaks only that term."""
        pairs = Pairs(formula, self._space, self.outcomes)
        for term, group in list(pairs.unshown()):
            failing = pairs.failing_by(group)
            near = (self._neighbour(self._random.choice(failing)) for _ in range(_IMAGINED_STEPS) if failing)
            new = (point for point in near if point not in self.outcomes)
            yield from itertools.islice((point for point in new if pairs.is_counterpart(point, term, group)), 1)

    def _gap_across(self, bound: Term, group: Sequence[Term], pairs: Pairs) -> _Gap | None:
        """Return the failing call nearest to a bound, with the size that takes it as far as the nearest that passed."""
        calls = {point: self._space.quantities(point) or {} for point in pairs.failing_only_by(group)}
        for point in sorted(calls, key=lambda point: bound.distance(calls[point])):
            sizes = {name: int(size) for name, size in point if name in self._floors}
            for name in sorted(sizes, key=lambda name: -sizes[name]):
                far = max(bound.scaled_to_slack(sizes[name], calls[point]), self._floors[name])
                gap = _Gap(point, name, far)
                call = self._space.quantities(gap.at(far))
                if call is not None and not bound.holds(call) and gap.middle() is not None:
                    return gap
        return None

    def _gaps_of(self, formula: Formula) -> list[_Gap]:
        """Return a gap for each bound that no two calls have closed in on."""
        pairs = Pairs(formula, self._space, self.outcomes)
        gaps = []
        for group in formula.groups:
            for term in (term for term in group if term.has_gap and term not in self._closed_in):
                self._closed_in.add(term)
                gaps.append(self._gap_across(term, group, pairs))
        return [gap for gap in gaps if gap is not None]

    def _foretell(self, formula: Formula, count: int) -> tuple[int, int]:
        """Run about `count` new calls, from both sides of the formula. Return how many told, and how many agreed."""
        sides: dict[bool, list[Point]] = {True: [], False: []}
        for point, call in dict(self._imagined(formula)).items():
            sides[formula.holds(call)].append(point)
        share = count // 2 if all(sides.values()) else count
        foretold: dict[Point, bool] = {}
        for fails, points in sides.items():
            sample = self._random.sample(points, min(share, len(points)))
            foretold.update(dict.fromkeys(sample, fails))
        self._try(foretold)
        known = [point for point in foretold if self.outcomes.get(point) is not None]
        agreed = sum(self.outcomes[point] == foretold[point] for point in known)
        return len(known), agreed

    def _held_and_varied(self) -> tuple[Quantities, list[str]]:
        """Return the quantities that were the same in all calls, and the names of the rest.

        Both are empty if everything was free to change.
        """
        first, *calls = (self._space.quantities(point) or {} for point in self.outcomes)
        if not self._held:
            return {}, []
        names = [name for name in first if name not in self._space.derived]
        varied = [name for name in names if any(call[name] != first[name] for call in calls)]
        held = {name: first[name] for name in names if name not in varied and self._space.can_vary(name)}
        return held, varied

    def _is_refuted(self, formula: Formula, points: Iterable[Point]) -> bool:
        """Return whether one of these points has ended otherwise than the formula says."""
        for point in points:
            call = self._space.quantities(point) or {}
            fails = self.outcomes.get(point)
            if fails is not None and formula.holds(call) != fails:
                return True
        return False

    def _is_refuted_in_a_corner(self, formula: Formula) -> bool:
        """Run the largest calls that should pass. Where one fails, close in on the limit that the formula lacks."""
        ceilings = {name: _REACH * int(self._start[name]) + _EXTRA_REACH for name in self._floors}
        points = list(corners(formula, self._space, self.outcomes, self._floors, ceilings))
        self._try(points)
        failing = [point for point in points if self.outcomes.get(point)]
        if failing:
            self._lower(failing[0])
        return bool(failing)

    def find(self, small: Point) -> Finding | None:
        """Return the first formula that foretells a whole batch of new calls."""
        self._explore(small)
        for _ in range(_MOST_ROUNDS):
            evidence = self._evidence()
            if self._share_left() <= 0:
                return None
            formulas = evidence.formulas()
            if not formulas:
                return None
            best = formulas[0]
            telling = [*self._telling(formulas, evidence.unrefuted()), *self._pairs_for(best)]
            self._try(telling)
            known = len(self.outcomes)
            self._bisect(self._gaps_of(best), share=-math.inf)  # a bound that was only guessed must not be stated
            is_refuted = self._is_refuted(best, [*telling, *list(self.outcomes)[known:]])
            pairs = Pairs(best, self._space, self.outcomes)
            if is_refuted or any(pairs.unshown()) or pairs.has_guessed_bound():
                continue
            if self._is_refuted_in_a_corner(best):
                continue
            fewest = max(_FEWEST_FORETOLD, _FORETOLD_PER_TERM * len(best.terms))
            count = 2 * fewest
            if self._share_left() > _SHARE_FOR_FULL_TEST:
                count = max(count, _FORETOLD)
            tested, agreed = self._foretell(best, count)
            if agreed == tested and tested >= fewest:
                held, varied = self._held_and_varied()
                return Finding(best, tested, agreed, held, varied)
        return None


def _hangs_on_a_gap(group: Sequence[Term], call: Quantities) -> bool:
    """Return whether one term alone is false of the call, and that term's bound may truly lie beyond it."""
    false = [term for term in group if not term.holds(call)]
    return len(false) == 1 and false[0].is_undecided(call)


def _stresses(failing: Mapping[Point, Quantities], unrefuted: Sequence[Term]) -> Iterator[Point]:
    """Yield calls that should fail, and differ from all that did: a term that is seldom false is easily missed."""
    breaks = {}
    for point, call in failing.items():
        breaks[point] = {index for index, term in enumerate(unrefuted) if not term.holds(call)}
    unbroken = set(range(len(unrefuted)))
    weights = [_LOWER_BOUND_WEIGHT if term.relation == ">=" else 1 for term in unrefuted]

    def worth(point: Point) -> int:
        return sum(weights[index] for index in breaks[point] & unbroken)

    for _ in range(_STRESSES):
        best = max(breaks, key=worth, default=None)
        if best is None or not breaks[best] & unbroken:
            return
        unbroken -= breaks[best]
        yield best


def _divided_up(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _is_large_power_of_two(size: int) -> bool:
    return size > SMALL_SIZE and size.bit_count() == 1


def _between(failing: int, passing: int) -> int | None:
    """Return the next value to try between two. Limits tend to be at a power of two, so those come first."""
    low, high = sorted((failing, passing))
    if high - low < 2:
        return None
    all_powers = (1 << exponent for exponent in range(high.bit_length()))
    powers = [power for power in all_powers if power >= SMALL_SIZE and low < power < high]
    if len(powers) > _FEW_POWERS and high < 2 * powers[-1]:
        return powers[-1]
    if powers:
        return powers[len(powers) // 2]
    if _is_large_power_of_two(high):
        return high - 1
    if _is_large_power_of_two(low):
        return low + 1
    return (low + high) // 2
