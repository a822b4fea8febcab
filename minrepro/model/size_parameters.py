"""A Program's sizes as numbers that can be changed one at a time.

Raw axes are coupled: a convolution's channels must divide by its groups, and its kernel must fit its input. An op
rule restates them as independent parameters, so that the reducer can bisect each without knowing the op.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from minrepro.model.program import Program

Sizes = Mapping[str, int]


class Cost(NamedTuple):
    """About what a call takes."""

    elements: int
    operations: int


@dataclass(frozen=True)
class SizeParameters:
    """Named sizes, and the way to build the Program anew from other values of them."""

    sizes: Sizes
    build: Callable[[Sizes], Program | None]  # None where the sizes make no sense
    floors: Sizes = field(default_factory=dict)  # 1 unless given
    # What a condition may speak of, where that is more than the sizes. None for a call that is not valid.
    quantities: Callable[[Sizes], dict[str, int] | None] | None = None
    cost: Callable[[Sizes], Cost] | None = None
    is_complete: bool = True  # every axis of the call's operands can be changed through them

    def floor(self, name: str) -> int:
        return min(self.floors.get(name, 1), self.sizes[name])
