"""Chooses the calls to run: first around the one that failed, then where rival formulas differ, and then at random."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from minrepro.explain.condition.formula import Evidence, Formula, Quantities, Term

Point = tuple[tuple[str, int | str | bool], ...]  # a value for each of the things that can be changed freely
Outcomes = dict[Point, bool | None]
Run = Callable[[Sequence[Point]], list[bool | None]]
_REACH = 3  # a size is tried up to this many times the user's
_EXPLORING_ROUNDS, _BATCH = 12, 16
_FORETOLD, _FEWEST_FORETOLD = 48, 8
_FORETOLD_PER_TERM = 4  # a long formula can fit a few calls by chance
_IMAGINED_STEPS = 1200
_MOST_ROUNDS = 14
_STRESSES = 12


class Space(Protocol):
    """The calls that are like the one which failed."""

    start: Point
    floors: dict[str, int]  # of each size
    choices: dict[str, Sequence[str | bool]]  # for all else
    derived: list[str]

    def quantities(self, point: Point) -> Quantities | None:
        """Return what a formula may speak of, or None for a call that is not valid or is too large."""


@dataclass(frozen=True)
class Finding:
    """A formula, and how it fared on calls that had no part in making it."""

    formula: Formula
    tested: int
    agreed: int
    held: Quantities  # what was the same in all of them
    varied: Sequence[str]


def changed(point: Point, **values: int | str | bool) -> Point:
    return tuple((name, values.get(name, value)) for name, value in point)


class Experiments:
    """`run` says of each point whether it fails the same way, or None if it does neither that nor pass.

    Only the names in `free` are changed, and the rest stay as in the user's call. `share_left` goes from 1 to 0 as
    the time for this is used up.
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
        self._random = random.Random(0)
        self.outcomes = {point: fails for point, fails in known.items() if point == changed(point, **self._held)}

    def _try(self, points: Iterable[Point]) -> None:
        new = [p for p in dict.fromkeys(points) if p not in self.outcomes and self._space.quantities(p) is not None]
        self.outcomes.update(zip(new, self._run(new)))

    def _failing(self) -> list[Point]:
        return [point for point, fails in self.outcomes.items() if fails]

    def _size(self, name: str, now: int) -> int:
        floor, usual = self._floors[name], max(int(self._start[name]), now // 2)
        size = int(math.exp(self._random.uniform(0, math.log(_REACH * usual + 3)))) - (floor == 0)
        return max(size, floor)

    def _neighbour(self, point: Point) -> Point:
        values, chance, sizes = dict(point), self._random, list(self._floors)
        name = chance.choice([*sizes, *self._choices])
        if name in self._choices:
            return changed(point, **{name: chance.choice(self._choices[name])})
        other, size, move = chance.choice(sizes), int(values[name]), chance.random()
        if move < 0.15:  # another size may do the same harm, or only their product may count
            moved = {name: int(values[other]), other: size}
        elif move < 0.25:
            moved = {name: size // 2, other: 2 * int(values[other])}
        elif move < 0.33:
            moved = {name: 1, other: max(size, 1) * int(values[other])}
        elif move < 0.45:
            moved = {name: size + chance.choice((-1, 1, 1, 2, -2, 4, -4, 8, -8))}
        else:
            moved = {name: self._size(name, size)}
        return changed(point, **{key: max(value, self._floors[key]) for key, value in moved.items()})

    def _bisect(self, pairs: Sequence[tuple[Point, str, int]]) -> None:
        """Narrow each (failing point, size, passing value) to two values that are next to each other."""
        while pairs and self._share_left() > 0.3:
            middles = [(point, name, far, _between(int(dict(point)[name]), far)) for point, name, far in pairs]
            middles = [each for each in middles if each[3] is not None]
            self._try(changed(point, **{name: middle or 0}) for point, name, _, middle in middles)
            narrowed = []
            for point, name, far, middle in middles:
                fails = self.outcomes.get(near := changed(point, **{name: middle or 0}))
                if fails is not None:
                    narrowed.append((near, name, far) if fails else (point, name, middle or 0))
            pairs = narrowed

    def _lower(self, point: Point) -> Point:
        """Try each size at its floor, find the boundaries, and return a small point that fails."""
        floors = {name: floor for name, floor in self._floors.items() if dict(point)[name] != floor}
        others = [changed(point, **{name: word}) for name, words in self._choices.items() for word in words]
        self._try([*(changed(point, **{name: floor}) for name, floor in floors.items()), *others])
        ends = {name: self.outcomes.get(changed(point, **{name: floor})) for name, floor in floors.items()}
        for name in (name for name, fails in ends.items() if fails and self._share_left() > 0.6):
            self._try([lower := changed(point, **{name: floors[name]})])
            point = lower if self.outcomes.get(lower) else point
        self._try(changed(point, **{name: floor}) for name, floor in floors.items())
        passing = [
            name for name, floor in floors.items() if self.outcomes.get(changed(point, **{name: floor})) is False
        ]
        self._bisect([(point, name, floors[name]) for name in passing])
        return point

    def _swap(self, point: Point) -> None:
        """Try the largest size in the place of each other one, and shared with it: only their product may count."""
        sizes = {name: int(value) for name, value in point if name in self._floors}
        largest = max(sizes, key=lambda name: sizes[name])
        others = [name for name in sizes if name != largest]
        moved = {name: changed(point, **{largest: self._floors[largest], name: sizes[largest]}) for name in others}
        shared = (changed(point, **{largest: -(-sizes[largest] // 2), name: 2 * sizes[name]}) for name in others)
        gathered = (
            changed(point, **{name: few, largest: -(-sizes[largest] * sizes[name] // few)})
            for name in others
            for few in (1, 2)
            if sizes[name] > few
        )
        self._try([*moved.values(), *(each for each in shared if dict(each)[largest]), *gathered])
        self._bisect([(each, name, sizes[name]) for name, each in moved.items() if self.outcomes.get(each)][:3])

    def begin(self, reduced: Point) -> Point | None:
        """Return a small point that fails, with its boundaries found. `reduced` is where the reduction ended."""
        near = changed(reduced, **self._held)
        self._try([self._space.start, near])
        first = next((point for point in (near, self._space.start) if self.outcomes.get(point)), None)
        return first and self._lower(first)

    def _explore(self, small: Point) -> None:
        self._swap(small)
        for _ in range(_EXPLORING_ROUNDS):
            if self._share_left() < 0.65:
                return
            recent = [*self._failing()[-_BATCH:], *[self._space.start] * 4]
            self._try(self._neighbour(self._random.choice(recent)) for _ in range(_BATCH))

    def _imagined(self, formula: Formula) -> Iterator[tuple[Point, Quantities]]:
        """Walk among the calls that the formula says will fail, and yield those and their neighbours. None is run."""
        failing = self._failing()
        for step in range(_IMAGINED_STEPS):
            if step % 40 == 0:
                point = self._random.choice(failing) if step % 120 else self._space.start
            near = self._neighbour(point)
            if (call := self._space.quantities(near)) is not None:
                point = near if formula.holds(call) else point
                if near not in self.outcomes:
                    yield near, call

    def _evidence(self) -> Evidence:
        known = {point: fails for point, fails in self.outcomes.items() if fails is not None}
        calls = [self._space.quantities(point) or {} for point in known]
        return Evidence(calls, list(known.values()), self._space.derived)

    def _telling(self, formulas: Sequence[Formula], unrefuted: Sequence[Term]) -> list[Point]:
        """Return calls on which the best formula differs from a rival, or that lie in the gap of one of its bounds."""
        best, failing = formulas[0], {}
        doubts: dict[tuple[int, bool], Point] = {}
        for point, call in self._imagined(best):
            if fails := best.holds(call):
                failing[point] = call
            for number, rival in enumerate(formulas[1:]):
                if rival.holds(call) != fails:
                    doubts.setdefault((number, fails), point)
            for group in best.groups:
                false = [term for term in group if not term.holds(call)]
                if len(false) == 1 and not fails and false[0].is_undecided(call):
                    doubts.setdefault((-1 - self._random.randrange(6), False), point)
        return list(dict.fromkeys([*doubts.values(), *_stresses(failing, unrefuted)]))

    def _foretell(self, formula: Formula, count: int) -> tuple[int, int]:
        sides: dict[bool, list[Point]] = {True: [], False: []}
        for point, call in dict(self._imagined(formula)).items():
            sides[formula.holds(call)].append(point)
        share = count // max(sum(map(bool, sides.values())), 1)
        said = {p: side for side, points in sides.items() for p in self._random.sample(points, min(share, len(points)))}
        self._try(said)
        known = [self.outcomes[point] == side for point, side in said.items() if self.outcomes.get(point) is not None]
        return len(known), sum(known)

    def _held_and_varied(self) -> tuple[Quantities, list[str]]:
        first, *calls = (self._space.quantities(point) or {} for point in self.outcomes)
        names = [name for name in first if name not in self._space.derived and self._held]
        varied = [name for name in names if any(call[name] != first[name] for call in calls)]
        return {name: first[name] for name in names if name not in varied}, varied

    def find(self, small: Point) -> Finding | None:
        """Return the first formula that foretells a whole batch of new calls."""
        self._explore(small)
        for _ in range(_MOST_ROUNDS):
            evidence = self._evidence()
            if self._share_left() <= 0 or not (formulas := evidence.formulas()):
                return None
            if self._share_left() > 0.3:
                telling = self._telling(formulas, evidence.unrefuted())
                self._try(telling)
                calls = ((self._space.quantities(point) or {}, self.outcomes.get(point)) for point in telling)
                if any(fails is not None and formulas[0].holds(call) != fails for call, fails in calls):
                    continue
            fewest = max(_FEWEST_FORETOLD, _FORETOLD_PER_TERM * len(formulas[0].terms))
            count = max(2 * fewest, _FORETOLD if self._share_left() > 0.5 else 0)
            tested, agreed = self._foretell(formulas[0], count)
            if tested == agreed >= fewest:
                return Finding(formulas[0], tested, agreed, *self._held_and_varied())
        return None


def _stresses(failing: Mapping[Point, Quantities], unrefuted: Sequence[Term]) -> Iterator[Point]:
    """Yield calls that should fail, and differ from all that did: a term that is seldom false is easily missed."""
    breaks = {point: {i for i, term in enumerate(unrefuted) if not term.holds(call)} for point, call in failing.items()}
    left = set(range(len(unrefuted)))
    weights = [10 if term.relation == ">=" else 1 for term in unrefuted]  # lower bounds are the commonest
    for _ in range(_STRESSES):
        point = max(breaks, key=lambda each: sum(weights[i] for i in breaks[each] & left), default=None)
        if point is None or not breaks[point] & left:
            return
        left -= breaks[point]
        yield point


def _between(failing: int, passing: int) -> int | None:
    """Return the next value to try between two. Limits tend to be at a power of two, so those come first."""
    low, high = sorted((failing, passing))
    if high - low < 2:
        return None
    powers = [1 << n for n in range(6, high.bit_length()) if low < 1 << n < high]
    if powers:
        return powers[-1] if high - powers[-1] < powers[-1] and len(powers) > 3 else powers[len(powers) // 2]
    if high > 64 and high & (high - 1) == 0:
        return high - 1
    return low + 1 if low > 64 and low & (low - 1) == 0 else (low + high) // 2
