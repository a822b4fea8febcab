"""The interface of a family of ops."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from minrepro.model.size_parameters import Sizes
from minrepro.model.strides import Shape

O = TypeVar("O", bound="Op")  # noqa: E741
OUTPUT = "output"  # the role of an op's result, and of the gradient that a backward call is given for it


class Axis(NamedTuple):
    """One axis of an operand. Axes of one name must agree."""

    name: str  # completes "They disagree about ..."
    size: int
    may_broadcast: bool = False


@dataclass(frozen=True)
class Dials(Generic[O]):
    """An op's sizes as numbers that can be changed one at a time, and the op that other values of them give."""

    sizes: dict[str, int]
    turned: Callable[[Sizes], O]
    floors: dict[str, int] = field(default_factory=dict)  # 1 unless given


@dataclass(frozen=True, kw_only=True)
class Op(abc.ABC):
    """One call, in terms that all frameworks share. A field's default is what is assumed where a log has none.

    The fields are public names: conditions and `operations` in report.json use them.
    """

    family: ClassVar[str]
    noun: ClassVar[str]
    error_words: ClassVar[str]  # a pattern for the words by which an error names such an op
    suspicion: ClassVar[int]  # of the ops of a failing step, those with the highest are tried first
    reported: ClassVar[tuple[str, ...]]  # the fields of its item in `operations`
    reported_if_set: ClassVar[tuple[str, ...]] = ()

    dtype: str = "float32"

    @abc.abstractmethod
    def axes(self) -> dict[str, tuple[Axis, ...]]:
        """Return the axes of each operand and of the `OUTPUT`, by role."""

    @abc.abstractmethod
    def dials(self: O) -> Iterator[Dials[O]]:
        """Yield the ways to make the op simpler, size by size. A valid op stays valid when one dial is turned."""

    @abc.abstractmethod
    def quantities(self) -> dict[str, int]:
        """Return what a condition may speak of. A name that ends in `_elements` is a product of others."""

    @property
    def work(self) -> int:
        """About how many arithmetic operations a call takes."""
        return self.elements

    @property
    def elements(self) -> int:
        """Of the operands and the result together."""
        return sum(math.prod(self.shape(role)) for role in self.axes())

    def shape(self, role: str) -> Shape:
        return tuple(max(axis.size, 0) for axis in self.axes()[role])

    def broken_rules(self) -> Iterator[str]:
        """Yield the rules that the fields break among themselves."""
        yield from ()

    def violations(self, given: Mapping[str, Shape] | None = None) -> Iterator[str]:
        """Yield why no kernel should accept this call, as clauses that are the same at every size.

        `given` holds the shapes that the operands really have, by role. Under `OUTPUT` it holds that of the gradient.
        """
        broken = list(self.broken_rules())
        yield from broken
        if broken:  # then the shapes that the fields call for mean nothing
            return
        for role, shape in (given or {}).items():
            if misfit := self._misfit(role, shape):
                yield misfit

    def _misfit(self, role: str, shape: Shape) -> str | None:
        wanted = self.axes()[role]
        if len(shape) != len(wanted):
            return f"its {role} has the wrong number of axes"
        wrong = [
            axis for axis, size in zip(wanted, shape) if size != axis.size and not (axis.may_broadcast and size == 1)
        ]
        if not wrong:
            return None
        if role == OUTPUT:  # a gradient, or the input of a transposed op
            return f"its arguments disagree about {wrong[0].name}"
        for other, axes in self.axes().items():
            if other not in (role, OUTPUT) and any(axis.name == wrong[0].name for axis in axes):
                return f"its {other} and its {role} disagree about {wrong[0].name}"
        return f"its {role} does not have the shape that its sizes call for"


def field_dials(op: O, *names: str) -> Dials[O]:
    """Return dials for fields that are independent already."""

    def turned(sizes: Sizes) -> O:
        changes: dict[str, Any] = dict(sizes)
        return replace(op, **changes)

    return Dials({name: getattr(op, name) for name in names}, turned)


def spatial_names(count: int) -> tuple[str, ...]:
    known = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}
    return known.get(count) or tuple(f"axis {index}" for index in range(count))
