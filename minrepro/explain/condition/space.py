"""The calls that are like the user's: the same op at other sizes, or with another dtype, layout or setting."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from minrepro.explain.condition.experiments import Point
from minrepro.explain.condition.formula import Quantities
from minrepro.frameworks.base import Framework
from minrepro.frameworks.families import family_of, is_heavy
from minrepro.model.program import Program
from minrepro.model.size_parameters import SizeParameters, Sizes
from minrepro.model.strides import channels_last_order, dense_strides
from minrepro.model.tensor import Tensor
from minrepro.reduce.program.tensors import retyped

# A call up to the small figures may always be tried. One beyond the large ones leaves little room to grow.
_SMALL_ELEMENTS = 1 << 18
_LARGE_ELEMENTS = 1 << 26
_SMALL_WORK = 1 << 25
_LARGE_WORK = 1 << 32
_MODERATE_WORK = 1 << 28
_GROWTH = 4
_GROWTH_IF_LARGE = 1.3
_IMAGE_RANKS = (4, 5)


def _identifier(label: str) -> str:
    return re.sub(r"\W+", "_", label).strip("_")


def _channels_last(tensor: Tensor) -> Tensor:
    return replace(tensor, strides=dense_strides(tensor.shape, channels_last_order(tensor.rank)))


def _is_channels_last(tensor: Tensor) -> bool:
    """Return whether a tensor is channels-last and not contiguous too, as it is with one channel or one position."""
    if tensor.rank not in _IMAGE_RANKS:
        return False
    channels = tensor.shape[1]
    positions = math.prod(tensor.shape[2:])
    return channels != 1 and positions != 1 and tensor.is_channels_last


class CallSpace:
    """The calls that differ from one of the user's in sizes, dtype, layout or settings.

    `program` holds one op and perhaps its backward pass. `reduced` gives the op's sizes in repro.py.
    """

    def __init__(self, program: Program, parameters: SizeParameters, reduced: Sizes, framework: Framework) -> None:
        self._parameters = parameters
        self._labels = {_identifier(label): label for label in parameters.sizes}
        self._first = program.calls[0].operands[0]
        self._dtype = program.inputs[self._first].dtype
        self._settings = {_identifier(name): name for name in program.settings if name not in ("wait", "synchronize")}
        channels_last = [name for name, tensor in program.inputs.items() if _is_channels_last(tensor)]
        self._laid_out = channels_last or [self._first]
        self._passes = 2 if program.ends_in_gradient else 1

        self.floors = {name: parameters.floor(label) for name, label in self._labels.items()}
        self.fixed = [name for name, floor in self.floors.items() if floor > 1]  # such as the coordinates of a grid
        self.choices: dict[str, Sequence[str | bool]] = {}
        start: dict[str, int | str | bool] = {name: parameters.sizes[label] for name, label in self._labels.items()}
        for name, own, words in self._choices_in(program, framework):
            start[name] = own
            self.choices[name] = words
        float_dtypes = {tensor.dtype for tensor in program.inputs.values() if tensor.is_float}
        if "dtype" in self.choices and len(float_dtypes) > 1:
            self.fixed.append("dtype")  # to change one of several would change whether they agree

        self.start: Point = tuple(start.items())
        reduced_sizes = {name: reduced.get(label, self.floors[name]) for name, label in self._labels.items()}
        self.reduced: Point = tuple({**start, **reduced_sizes}.items())
        self._most_elements, self._most_work = self._limits()
        self.quantities = functools.cache(self._quantities)
        self.derived = [name for name in self.quantities(self.start) or () if name.endswith("_elements")]

    def _choices_in(
        self, program: Program, framework: Framework
    ) -> Iterator[tuple[str, str | bool, Sequence[str | bool]]]:
        """Yield each thing beside the sizes that can be changed: its name, the user's value, and all its values."""
        call = program.calls[0]
        first = program.inputs[self._first]
        is_autocast = any(region.kind == "autocast" for region in call.regions)
        if first.dtype in framework.float_dtypes and not is_autocast:
            yield "dtype", first.dtype, framework.float_dtypes
        is_image = is_heavy(call) and family_of(call) not in ("attention", "matmul") and first.rank in _IMAGE_RANKS
        if framework.has_strides and is_image:
            layouts = ("contiguous", "channels_last")
            if _is_channels_last(first):
                yield "layout", "channels_last", layouts
            elif first.strides is None:
                yield "layout", "contiguous", layouts
        for name in self._settings:
            yield name, True, (True, False)
        if first.offset:
            yield "misaligned", True, (True, False)

    def _limits(self) -> tuple[float, int]:
        """Return the most elements and the most operations that a call may have."""
        elements, work = self._size(self.start)
        growth = _GROWTH_IF_LARGE if elements > _LARGE_ELEMENTS else _GROWTH
        if work > _LARGE_WORK:
            _, reduced_work = self._size(self.reduced)
            most_work = max(_GROWTH * reduced_work, _MODERATE_WORK)
        else:
            most_work = _GROWTH * work
        return max(growth * elements, _SMALL_ELEMENTS), max(most_work, _SMALL_WORK)

    def _sizes(self, point: Point) -> dict[str, int]:
        return {self._labels[name]: int(value) for name, value in point if name in self._labels}

    def _named(self, point: Point) -> dict[str, int] | None:
        """Return the numbers of a call that a formula may name, or None if the sizes make no valid call."""
        sizes = self._sizes(point)
        if self._parameters.quantities is not None:
            return self._parameters.quantities(sizes)
        program = self._parameters.build(sizes)
        if program is None:
            return None
        named = {_identifier(label): size for label, size in sizes.items()}
        named["input_elements"] = program.inputs[self._first].elements
        return named

    def _size(self, point: Point) -> tuple[int, int]:
        """Return about how many elements a call touches, and how many operations it takes."""
        sizes = self._sizes(point)
        if self._parameters.cost is not None:
            return self._parameters.cost(sizes)
        program = self._parameters.build(sizes)
        if not program:
            return 0, 0
        elements = sum(tensor.elements for tensor in program.inputs.values() if tensor.like is None)
        return elements, elements

    def _is_too_large(self, point: Point) -> bool:
        """Return whether a call is beyond the limits. The user's never is, nor with one choice or one smaller size."""
        moved = [(new, old) for (_, new), (_, old) in zip(point, self.start) if new != old]
        if len(moved) < 2 and all(type(new) is not int or new < int(old) for new, old in moved):
            return False
        elements, work = self._size(point)
        return elements > self._most_elements or work > self._most_work

    def _quantities(self, point: Point) -> Quantities | None:
        named = self._named(point)
        if named is None or self._is_too_large(point):
            return None
        words = {name: value for name, value in point if name in self.choices}
        if words.get("layout") == "channels_last":
            program = self.build(point)
            if program is None or not _is_channels_last(program.inputs[self._first]):
                return None
        return {**named, **words}

    def bytes_of(self, point: Point) -> int:
        """Return about how much memory a call takes."""
        elements, _ = self._size(point)
        dtype = str(dict(point).get("dtype", self._dtype))
        return self._passes * elements * Tensor((), dtype).item_bytes

    def _with_layout(self, program: Program, is_channels_last: bool) -> Program:
        inputs = {}
        for name in self._laid_out:
            tensor = program.inputs[name]
            inputs[name] = _channels_last(tensor) if is_channels_last else replace(tensor, strides=None)
        return program.with_inputs(inputs)

    def build(self, point: Point) -> Program | None:
        """Return the program for a point, or None if its sizes make no valid call."""
        program = self._parameters.build(self._sizes(point))
        if program is None:
            return None
        values = dict(point)
        if "layout" in values:
            program = self._with_layout(program, values["layout"] == "channels_last")
        if values.get("misaligned") is False:
            aligned = replace(program.inputs[self._first], offset=0)
            program = program.with_inputs({self._first: aligned})
        unset = {setting for name, setting in self._settings.items() if not values[name]}
        settings = {name: value for name, value in program.settings.items() if name not in unset}
        dtype = str(values.get("dtype", self._dtype))
        return retyped(replace(program, settings=settings), self._dtype, dtype)
