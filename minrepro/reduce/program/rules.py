"""What the passes over a Program need to know about its framework."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator

from minrepro.model.program import Call, Program
from minrepro.model.size_parameters import SizeParameters
from minrepro.reduce.problem import Problem
from minrepro.reduce.subject import Subject


class Rules:
    """What a framework knows about its ops. Any op reduces without a rule; rules only make the result smaller."""

    places_tensors = True  # whether a script says on which device each tensor is

    def size_parameters(self, program: Program, index: int) -> Iterator[SizeParameters]:
        """Yield ways to restate the sizes of call `index` as independent numbers."""
        yield from ()

    def rewrites(self, program: Program, index: int) -> Iterator[Program | None]:
        """Yield simpler programs that only a rule for call `index` could find, such as a convolution of lower rank."""
        yield from ()

    def smaller_code(self, program: Program, index: int) -> Iterator[Program]:
        """Yield the program with less source in call `index`, if that holds any."""
        yield from ()

    def fewer_ranks(self, program: Program) -> Iterator[Program | None]:
        """Yield the program without each of its ranks."""
        yield from ()

    def hidden_elements(self, call: Call) -> int:
        """Count the weights that a call makes for itself."""
        return 0

    def takes_scalars(self, call: Call) -> bool:
        return False


class ProgramSubject(Subject[Program]):
    """A Program as its passes see it. The engine adds how to run one."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.boundaries: frozenset[tuple[str, int]] = frozenset()  # parameters, at sizes below which nothing failed
        self.searched: frozenset[Hashable] = frozenset()  # stages of a search that found nothing, with where they began

    def for_rehearsal(self) -> ProgramSubject:
        return copy.copy(self)


ProgramProblem = Problem[Program, ProgramSubject]
