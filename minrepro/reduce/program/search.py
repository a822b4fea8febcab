"""Lowers a set of SizeParameters as far as the failure allows.

Failure is often monotonic in a size, but not always: kernels are chosen by alignment, and tiny cases take other
paths. So the search tries the floor, then powers of two and their neighbours, and only then bisects, in steps that keep
an alignment if single steps do not work.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator

from minrepro.model.size_parameters import SizeParameters, Sizes
from minrepro.reduce.program.order import count_elements
from minrepro.reduce.program.rules import ProgramProblem

_CAPS = (0, 2, 3, 4, 8, 16, 64)
_HALVED_CAPS = (64, 256, sys.maxsize)
_STEPS = (1, 2, 4, 8, 16, 64)
_MAX_PAIRED = 5
_MAX_FACTORED = 24
_LEAST_TRADED = 256  # below this a trade saves too little for its trials
_TRADES_TRIED = 3
_ALWAYS_SEARCHED = 16
_SCANNED = 16  # up to here each round size is tried, since small cases take paths of their own
_COARSE = 4096  # from here, a step that is finer than the coarsest saves under 2%
_LEAST_LEAPED = 256
_EVEN_ODDS = 0.5  # that the middle of a range fails
_LEAST_SAVED_ONE_IN = 20  # a trade must save this part of the elements to be worth a new search


class Search:
    """Holds the sizes that have been accepted so far, and proposes lower ones."""

    def __init__(self, problem: ProgramProblem, parameters: SizeParameters) -> None:
        self._problem = problem
        self._parameters = parameters
        self.sizes = dict(parameters.sizes)

    def _loose(self) -> list[str]:
        """Return the parameters that are above their floor, largest first."""
        return sorted(
            (n for n, size in self.sizes.items() if size > self._parameters.floor(n)), key=lambda n: -self.sizes[n]
        )

    def _first(self, changes: Iterable[Sizes], odds: float | None = None) -> bool:
        options = [{**self.sizes, **change} for change in changes]
        options = [sizes for sizes in options if all(size >= self._parameters.floor(n) for n, size in sizes.items())]
        found = self._problem.first(map(self._parameters.build, options), odds)
        if found is not None:
            self.sizes = options[found]
        return found is not None

    def _once(self, stage: str, attempt: Callable[[], bool]) -> bool:
        """A stage that has found nothing is not repeated for these sizes after a change of values or flags alone."""
        program, subject = self._problem.best, self._problem.subject
        calls = tuple((call.target, len(call.regions)) for call in program.calls)
        key = (stage, calls, frozenset(t.dtype for t in program.inputs.values()), frozenset(self.sizes.items()))
        found = key not in subject.searched and attempt()
        if not found:
            subject.searched |= {key}
        return found

    def _is_at_boundary(self, name: str) -> bool:
        return self.sizes[name] > _ALWAYS_SEARCHED and (name, self.sizes[name]) in self._problem.subject.boundaries

    def cap(self) -> None:
        """Lower all parameters at once: most failures do not depend on size at all."""
        floor, free = self._parameters.floor, [name for name in self.sizes if not self._is_at_boundary(name)]
        caps = ({name: max(min(self.sizes[name], cap), floor(name)) for name in free} for cap in _CAPS)
        self._once("cap", lambda: self._first(caps))

    def _next_to_halve(self) -> str | None:
        """Return the largest size that has not resisted halving. With less work around it, it would again."""
        boundaries = self._problem.subject.boundaries
        return next((name for name in self._loose() if (name, self.sizes[name]) not in boundaries), None)

    def halve(self) -> None:
        floor = self._parameters.floor
        self._first([{name: floor(name) for name in self.sizes if name.startswith("batch")}])
        powers = {name: _power_below(self.sizes[name] + 1) for name in self._loose()}
        # A trial at the full size may take long, and one at a small size costs little even where it passes.
        self._first({name: max(min(size, cap), floor(name)) for name, size in powers.items()} for cap in _HALVED_CAPS)
        fell_short: set[str] = set()  # sizes for which a leap went too far
        while name := self._next_to_halve():
            half = max(_power_below(self.sizes[name]), floor(name))
            # A success costs several runs, so a large size first takes three steps at once.
            may_leap = half >= _LEAST_LEAPED and name not in fell_short
            if may_leap and self._first([{name: max(half // 4, floor(name))}]):
                continue
            fell_short.add(name)
            if not self._first([{name: half}]):
                self._problem.subject.boundaries |= {(name, self.sizes[name])}
        # For the same work, equal sizes need the fewest elements.
        while (names := self._loose()) and self.sizes[names[0]] >= 4 * self.sizes[names[-1]]:
            if not self._first([{names[0]: self.sizes[names[0]] // 2, names[-1]: 2 * self.sizes[names[-1]]}]):
                break

    def to_floors(self) -> None:
        """Lower all but the smallest at once, or all but the largest. Else try each, then all those that could go."""
        names, floor = self._loose(), self._parameters.floor
        if len(names) > 2:
            all_but_one = ({name: floor(name) for name in others} for others in (names[:-1], names[1:]))
            self._first(all_but_one)
            names = self._loose()
        failing = self._problem.survey(self._parameters.build({**self.sizes, name: floor(name)}) for name in names)
        self._merge({names[position]: floor(names[position]) for position in failing})

    def _merge(self, changes: Sizes) -> None:
        """Accept as many of the changes as go together, the earliest first."""
        names = list(changes)
        while names:
            self._first({name: changes[name] for name in names[:count]} for count in _merged_counts(len(names)))
            names = [name for name in names[1:] if self.sizes[name] != changes[name]]

    def lower(self, name: str) -> None:
        floor, size = self._parameters.floor(name), self.sizes[name]
        # A boundary seldom moves when something else has changed, and two trials show whether it did.
        if not self._is_at_boundary(name) or self._first({name: value} for value in (size // 2, size - 1)):
            self._search(name, floor, self.sizes[name])
            self._problem.subject.boundaries |= {(name, self.sizes[name])}

    def _search(self, name: str, floor: int, size: int) -> None:
        round_sizes = sorted(
            {floor, *(value for value in (3, *(1 << n for n in range(size.bit_length()))) if value > floor)}
        )
        small = [value for value in round_sizes if value < size and value <= max(_SCANNED, floor)]
        large = [value for value in round_sizes[len(small) :] if value < size]
        if not self._first({name: value} for value in small):
            self._lowest_of(name, large)
        size = self.sizes[name]
        passing = max((value for value in round_sizes if value < size), default=size)
        steps = [step for step in _STEPS if size % step == 0 and size - step > passing]
        if size >= _COARSE:
            steps = steps[:1] + steps[1:][-1:]
        # A limit of 2^n is first passed by 2^n + 1.
        above = [{name: passing + 1}] if _SCANNED < passing < size - 2 else []
        lower = [{name: size - step} for step in steps]
        if self._first(above):
            self._keep_misaligned(name)
        elif self._first(lower):
            self._bisect(name, passing, size - self.sizes[name])

    def _keep_misaligned(self, name: str) -> None:
        """2^n + 1 may fail because it is odd, and not because it is large. Then so does each smaller such size."""
        while self.sizes[name] > _ALWAYS_SEARCHED + 1 and self._first([{name: self.sizes[name] // 2 + 1}]):
            pass

    def _lowest_of(self, name: str, sizes: list[int]) -> None:
        """The two largest come first: a size that matters is seldom far above its threshold."""
        asked = 0
        while sizes:
            middle = len(sizes) - 1 if asked < 2 else len(sizes) // 2
            fails = self._first([{name: sizes[middle]}], _EVEN_ODDS)
            sizes, asked = sizes[:middle] if fails else sizes[middle + 1 :], asked + 1

    def _bisect(self, name: str, passing: int, step: int) -> None:
        low = passing // step
        while (high := self.sizes[name] // step) - low > 1:
            if not self._first([{name: (low + high) // 2 * step}], _EVEN_ODDS):
                low = (low + high) // 2

    def _pair_moves(self, a: str, b: str) -> Iterator[Sizes]:
        (x, y), floor = (self.sizes[a], self.sizes[b]), self._parameters.floor
        common = min(x - floor(a), y - floor(b))
        yield {a: floor(a), b: floor(b)}
        yield {a: x - common, b: y - common}
        yield {a: x // 2, b: y // 2}
        yield from ({a: x - i, b: y - j} for i, j in ((1, 1), (2, 1), (1, 2)))
        yield from self._factored(a, b)
        if floor(a) == floor(b) == 1:  # a threshold on the product is reached most exactly on one axis
            yield {a: x * y, b: 1}
            if not self._problem.subject.has_slow_trials:  # the smaller may be a count that a compiler unrolls
                yield {a: 1, b: x * y}

    def _elements_saved(self, move: Sizes) -> int:
        """Return how many elements fewer the program has after a move. One that cannot be built saves none."""
        rules = self._problem.subject.rules
        moved = self._parameters.build({**self.sizes, **move})
        return 0 if moved is None else count_elements(self._problem.best, rules) - count_elements(moved, rules)

    def _saves_much(self, move: Sizes) -> bool:
        elements = count_elements(self._problem.best, self._problem.subject.rules)
        return self._elements_saved(move) * _LEAST_SAVED_ONE_IN >= max(elements, 1)

    def _factored(self, larger: str, smaller: str) -> Iterator[Sizes]:
        """A reshape makes one size a factor of another."""
        if self.sizes[larger] % self.sizes[smaller] == 0:
            yield {larger: self.sizes[larger] // self.sizes[smaller], smaller: 1}

    def pairs(self) -> bool:
        names = self._loose()
        pairs = itertools.combinations(names, 2)
        if len(names) > _MAX_PAIRED:  # too many pairs: only gather the others on the largest, and take out factors
            gathered = ({names[0]: self.sizes[names[0]] * self.sizes[name], name: 1} for name in names[1:])
            factored = (move for a, b in pairs for move in self._factored(a, b))
            return self._first(itertools.chain(gathered, itertools.islice(factored, _MAX_FACTORED)))
        return self._first(move for a, b in pairs for move in self._pair_moves(a, b))

    def _traded(self, lowered: str, raised: str) -> list[Sizes]:
        """Return the moves that keep the product of two sizes, from the one that saves most to the mildest."""
        x, y = self.sizes[lowered], self.sizes[raised]
        moves = [{lowered: -(-x >> shift), raised: y << shift} for shift in range(1, x.bit_length())]
        built = ((move, self._parameters.build({**self.sizes, **move})) for move in moves)
        sized = [(self._problem.subject.size(program), move) for move, program in built if program is not None]
        return [move for _, move in sorted(sized, key=lambda pair: pair[0])]

    def trade(self) -> bool:
        """Where a product has a threshold, two sizes near its root need far fewer elements than one that is all of it.

        A size is raised only if that costs elements. A stride or a padding would stand in for a large input.
        """
        for lowered in (name for name in self._loose() if self.sizes[name] >= _LEAST_TRADED):
            for raised in (name for name in self.sizes if name != lowered and self._costs_elements(name)):
                mildest = {lowered: -(-self.sizes[lowered] // 2), raised: 2 * self.sizes[raised]}
                if self._saves_much(mildest) and self._first([mildest]):
                    self._first(self._traded(lowered, raised)[:_TRADES_TRIED])
                    return True
        return False

    def _costs_elements(self, name: str) -> bool:
        return self._elements_saved({name: 2 * self.sizes[name]}) < 0

    def run(self) -> None:
        self.cap()
        while True:
            self.to_floors()
            for name in self._loose():
                before = self.sizes[name]
                self.lower(name)
                peers = [other for other in self._loose() if self.sizes[other] == before > self.sizes[name]]
                self._first(dict.fromkeys(peers[:count], self.sizes[name]) for count in _merged_counts(len(peers)))
            if not self._once("pairs", lambda: self.pairs() or self.trade()):
                return


def _power_below(size: int) -> int:
    return (1 << (size - 1).bit_length()) // 2


def _merged_counts(count: int) -> list[int]:
    return [n for n in dict.fromkeys((count, count - 1, count // 2, 1)) if n > 0]
