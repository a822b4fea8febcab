"""The calls that are like the user's: the same op at other sizes, or with another dtype, layout or setting."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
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

_SMALL_ELEMENTS, _LARGE_ELEMENTS = 1 << 18, 1 << 26
_SMALL_WORK, _LARGE_WORK = 1 << 25, 1 << 32


def _identifier(label: str) -> str:
    return re.sub(r"\W+", "_", label).strip("_")


def _channels_last(tensor: Tensor) -> Tensor:
    return replace(tensor, strides=dense_strides(tensor.shape, channels_last_order(tensor.rank)))


def _is_channels_last(tensor: Tensor) -> bool:
    """With one channel or one position, the two layouts are the same."""
    is_ambiguous = tensor.rank not in (4, 5) or 1 in (tensor.shape[1], math.prod(tensor.shape[2:]))
    return not is_ambiguous and tensor.is_channels_last


class CallSpace:
    """`program` holds one op and perhaps its backward pass. `reduced` gives the op's sizes in repro.py."""

    def __init__(self, program: Program, parameters: SizeParameters, reduced: Sizes, framework: Framework) -> None:
        self._parameters = parameters
        self._labels = {_identifier(label): label for label in parameters.sizes}
        self.floors = {name: parameters.floor(label) for name, label in self._labels.items()}
        self.fixed = [name for name, floor in self.floors.items() if floor > 1]  # such as the coordinates of a grid
        call = program.calls[0]
        self._first = call.operands[0]
        first = program.inputs[self._first]
        self._dtype = first.dtype
        self._settings = {_identifier(name): name for name in program.settings if name not in ("wait", "synchronize")}
        self._laid_out = [name for name, tensor in program.inputs.items() if _is_channels_last(tensor)] or [self._first]
        start: dict[str, int | str | bool] = {name: parameters.sizes[label] for name, label in self._labels.items()}
        self.choices: dict[str, Sequence[str | bool]] = {}
        if first.dtype in framework.float_dtypes and not any(region.kind == "autocast" for region in call.regions):
            start["dtype"], self.choices["dtype"] = first.dtype, framework.float_dtypes
            if len({tensor.dtype for tensor in program.inputs.values() if tensor.is_float}) > 1:
                self.fixed.append("dtype")  # to change one of several would change whether they agree
        is_image = is_heavy(call) and family_of(call) not in ("attention", "matmul") and first.rank in (4, 5)
        if framework.has_strides and is_image and (first.strides is None or _is_channels_last(first)):
            start["layout"] = "channels_last" if _is_channels_last(first) else "contiguous"
            self.choices["layout"] = ("contiguous", "channels_last")
        for name in (*self._settings, *(["misaligned"] if first.offset else [])):
            start[name], self.choices[name] = True, (True, False)
        self.start: Point = tuple(start.items())
        self.reduced: Point = tuple(
            (name, reduced.get(self._labels[name], self.floors[name]) if name in self.floors else value)
            for name, value in self.start
        )
        self._passes = 1 + program.ends_in_gradient
        elements, work = self._size(self.start)
        growth = 1.3 if elements > _LARGE_ELEMENTS else 4
        most_work = max(4 * self._size(self.reduced)[1], _LARGE_WORK >> 4) if work > _LARGE_WORK else 4 * work
        self._most = (max(growth * elements, _SMALL_ELEMENTS), max(most_work, _SMALL_WORK))
        self.quantities = functools.cache(self._quantities)
        self.derived = [name for name in self.quantities(self.start) or () if name.endswith("_elements")]

    def _sizes(self, point: Point) -> dict[str, int]:
        return {self._labels[name]: int(value) for name, value in point if name in self._labels}

    def _named(self, point: Point) -> dict[str, int] | None:
        sizes, describe = self._sizes(point), self._parameters.quantities
        if describe is not None:
            return describe(sizes)
        if (program := self._parameters.build(sizes)) is None:
            return None
        return {
            **{_identifier(label): size for label, size in sizes.items()},
            "input_elements": program.inputs[self._first].elements,
        }

    def _size(self, point: Point) -> tuple[int, int]:
        """Return about how many elements a call touches, and how many operations it takes."""
        sizes = self._sizes(point)
        if self._parameters.cost is not None:
            return self._parameters.cost(sizes)
        program = self._parameters.build(sizes)
        elements = sum(tensor.elements for tensor in program.inputs.values() if tensor.like is None) if program else 0
        return elements, elements

    def _quantities(self, point: Point) -> Quantities | None:
        named = self._named(point)
        moved = [(new, old) for (_, new), (_, old) in zip(point, self.start) if new != old]
        is_within_start = len(moved) < 2 and all(type(new) is not int or new < int(old) for new, old in moved)
        is_too_large = not is_within_start and any(size > most for size, most in zip(self._size(point), self._most))
        if named is None or is_too_large:
            return None
        words = {name: value for name, value in point if name in self.choices}
        if words.get("layout") == "channels_last":
            program = self.build(point)
            if program is None or not _is_channels_last(program.inputs[self._first]):
                return None
        return {**named, **words}

    def bytes_of(self, point: Point) -> int:
        return self._passes * self._size(point)[0] * Tensor((), str(dict(point).get("dtype", self._dtype))).item_bytes

    def build(self, point: Point) -> Program | None:
        values, program = dict(point), self._parameters.build(self._sizes(point))
        if program is None:
            return None
        if "layout" in values:
            is_last = values["layout"] == "channels_last"
            tensors = {name: program.inputs[name] for name in self._laid_out}
            program = program.with_inputs(
                {n: _channels_last(t) if is_last else replace(t, strides=None) for n, t in tensors.items()}
            )
        if values.get("misaligned") is False:
            program = program.with_inputs({self._first: replace(program.inputs[self._first], offset=0)})
        unset = {setting for name, setting in self._settings.items() if not values[name]}
        program = replace(program, settings={name: v for name, v in program.settings.items() if name not in unset})
        return retyped(program, self._dtype, str(values.get("dtype", self._dtype)))
