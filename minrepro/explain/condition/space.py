"""The calls that are like the user's: the same op with other sizes, dtype, layout, arguments or settings."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import replace

from minrepro.explain.condition.choices import Choice, Word, identifier, operands, with_operand
from minrepro.explain.condition.formula import Quantities, Term
from minrepro.explain.condition.points import Point, changed
from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.families import binding_of
from minrepro.model.program import Program
from minrepro.model.size_parameters import SizeParameters, Sizes
from minrepro.model.tensor import Tensor

# A call up to the small figures may always be tried. One beyond the large ones leaves little room to grow.
_SMALL_ELEMENTS = 1 << 18
_LARGE_ELEMENTS = 1 << 26
_SMALL_WORK = 1 << 25
_LARGE_WORK = 1 << 32
_MODERATE_WORK = 1 << 28
_GROWTH = 4
_GROWTH_IF_LARGE = 1.3
_OFFSET, _ELEMENTS = "_offset", "_elements"


def _numbers_of(program: Program) -> dict[str, int]:
    """Return the sizes of an op that has no family, by the names of the function's own parameters."""
    tensors = {name: tensor for name, (_, tensor) in operands(program).items()}
    numbers = {f"{name}_shape[{axis}]": size for name, t in tensors.items() for axis, size in enumerate(t.shape)}
    for arg in program.calls[0].args:
        items = enumerate(arg.value) if isinstance(arg.value, tuple) else [(None, arg.value)]
        for index, item in items:
            if arg.name and type(item) is int:
                numbers[arg.name if index is None else f"{arg.name}[{index}]"] = int(item)
    return {**numbers, **{name + _ELEMENTS: tensor.elements for name, tensor in tensors.items()}}


class CallSpace:
    """The calls that differ from one of the user's in sizes, in the offsets of operands, or in these choices.

    `program` holds one op and perhaps its backward pass. `reduced` gives the op's sizes in repro.py. Where the sizes
    `are_guessed` to be coupled, because they are equal, no claim is made for calls in which they differ.
    """

    def __init__(
        self,
        program: Program,
        parameters: SizeParameters,
        reduced: Sizes,
        choices: Sequence[Choice],
        are_guessed: bool = False,
    ) -> None:
        self.program = program
        self._parameters = parameters
        self._labels = {identifier(label): label for label in parameters.sizes}
        self._choices = choices
        self._dtype = program.inputs[program.calls[0].operands[0]].dtype
        self._passes = 2 if program.ends_in_gradient else 1
        offsets = {name + _OFFSET: tensor.offset for name, (_, tensor) in operands(program).items() if tensor.offset}
        self.offsets = list(offsets)

        self.floors = {name: parameters.floor(label) for name, label in self._labels.items()}
        self.fixed = [name for name, floor in self.floors.items() if floor > 1]  # such as the coordinates of a grid
        self.floors |= dict.fromkeys(offsets, 0)
        self.choices: dict[str, Sequence[Word]] = {choice.name: choice.values for choice in choices}
        sizes = {name: parameters.sizes[label] for name, label in self._labels.items()}
        start: dict[str, int | str | bool] = {**sizes, **offsets, **{choice.name: choice.own for choice in choices}}
        self.start: Point = tuple(start.items())
        self.reduced = changed(
            self.start, **{name: reduced.get(label, self.floors[name]) for name, label in self._labels.items()}
        )

        self._most_elements, self._most_work = self._limits()
        self._echoes, constants = self._echoes_and_constants()
        self._constants = set(constants)
        self.assumed = [] if "dtype" in self.choices else [Term(("dtype",), "==", self._dtype)]
        forms = {name: tensor.form for name, (_, tensor) in operands(program).items() if tensor.form != "dense"}
        self.assumed += [Term((f"{name}_form",), "==", form) for name, form in forms.items()]
        if are_guessed:
            self.assumed += [
                Term((first,), "==", (echo,)) for echo, first in self._echoes.items() if _ELEMENTS not in echo
            ]
            self.assumed += [Term((name,), "==", size) for name, size in constants.items() if _ELEMENTS not in name]
        self.quantities = functools.cache(self._quantities)
        self.derived = [name for name in self.quantities(self.start) or () if name.endswith(_ELEMENTS)]

    def _echoes_and_constants(self) -> tuple[dict[str, str], dict[str, int]]:
        """Return the numbers that always equal an earlier one, with that one, and those that never change."""
        if self._parameters.quantities is not None:  # a family knows its own echoes, and a step may leave its domain
            return {}, {}
        free = [(name, int(size)) for name, size in self.start if name in self._labels and name not in self.fixed]
        points = [self.start, *(changed(self.start, **{name: 2 * size + 1}) for name, size in free)]
        samples = [numbers for numbers in map(self._numbers, points) if numbers is not None]
        columns = {name: [sample.get(name) for sample in samples] for name in (samples[0] if samples else ())}
        constants = {name: samples[0][name] for name, column in columns.items() if len(set(column)) == 1}
        firsts: dict[tuple[int | None, ...], str] = {}
        named = {
            name: firsts.setdefault(tuple(column), name) for name, column in columns.items() if name not in constants
        }
        return {name: first for name, first in named.items() if name != first}, constants

    def can_vary(self, name: str) -> bool:
        """Return whether any call of the space has another value of a quantity than the user's."""
        own = (self.quantities(self.start) or {}).get(name)
        steps = (
            changed(self.start, **{key: int(size) + step})
            for key, size in self.start
            if key in self.floors
            for step in (1, -1)
            if int(size) + step >= self.floors[key]
        )
        return name in self.choices or any((self.quantities(point) or {}).get(name, own) != own for point in steps)

    @property
    def own_call(self) -> dict[str, object]:
        """The value of every name for the user's own call."""
        program, call = self.program, self.program.calls[0]
        named: dict[str, object] = {}
        for arg in call.args:
            items = arg.value if isinstance(arg.value, tuple) else (arg.value,)
            if arg.name and not binding_of(call) and all(isinstance(item, bool | int) for item in items):
                named[arg.name] = arg.value
        for name, (_, tensor) in operands(program).items():
            named |= {f"{name}_shape": tensor.shape, name + _ELEMENTS: tensor.elements, name + _OFFSET: tensor.offset}
            named |= {f"{name}_dtype": tensor.dtype, f"{name}_contiguous": tensor.strides is None}
            named |= {f"{name}_requires_grad": tensor.requires_grad, f"{name}_form": tensor.form}
        if binding := binding_of(call):
            with contextlib.suppress(NoRule):
                named |= dataclasses.asdict(binding.read(CallView(program, 0)))
        quantities = self.quantities(self.start) or {}
        for name, value in quantities.items():
            whole, bracket, _ = name.partition("[")
            if bracket and whole not in named:  # one number for each axis
                named[whole] = tuple(v for n, v in quantities.items() if n.startswith(f"{whole}["))
            elif not bracket:
                named[name] = value
        return {"dtype": self._dtype, **named}

    def _limits(self) -> tuple[float, int]:
        """Return the most elements and the most operations that a call may have."""
        elements, work = self.cost_of(self.start)
        growth = _GROWTH_IF_LARGE if elements > _LARGE_ELEMENTS else _GROWTH
        if work > _LARGE_WORK:
            _, reduced_work = self.cost_of(self.reduced)
            most_work = max(_GROWTH * reduced_work, _MODERATE_WORK)
        else:
            most_work = _GROWTH * work
        return max(growth * elements, _SMALL_ELEMENTS), max(most_work, _SMALL_WORK)

    def _sizes(self, point: Point) -> dict[str, int]:
        return {self._labels[name]: int(value) for name, value in point if name in self._labels}

    def _numbers(self, point: Point) -> dict[str, int] | None:
        """Return the sizes of a call by their public names, or None if they make no valid call."""
        sizes = self._sizes(point)
        if self._parameters.quantities is not None:
            return self._parameters.quantities(sizes)
        program = self._parameters.build(sizes)
        return None if program is None else _numbers_of(program)

    def cost_of(self, point: Point) -> tuple[int, int]:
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
        elements, work = self.cost_of(point)
        return elements > self._most_elements or work > self._most_work

    def _quantities(self, point: Point) -> Quantities | None:
        numbers = self._numbers(point)
        if numbers is None or self._is_too_large(point):
            return None
        named: dict[str, int | str | bool] = {
            name: size for name, size in numbers.items() if name not in self._echoes and name not in self._constants
        }
        named |= {name: value for name, value in point if name in self.choices}
        readers = {choice.name: choice.read for choice in self._choices if choice.read}
        if not readers and not self.offsets and named.get("layout") != "channels_last":
            return named  # to build the call would take most of the time
        program = self.build(point)
        if program is None:
            return None
        offsets = {name + _OFFSET: tensor.offset for name, (_, tensor) in operands(program).items()}
        named |= {name: offsets.get(name, 0) for name in self.offsets}
        return named | {name: read(program) for name, read in readers.items()}

    def bytes_of(self, point: Point) -> int:
        """Return about how much memory a call takes."""
        elements, _ = self.cost_of(point)
        dtype = str(dict(point).get("dtype", self._dtype))
        return self._passes * elements * Tensor((), dtype).item_bytes

    def build(self, point: Point) -> Program | None:
        """Return the program for a point, or None if it is no valid call."""
        program, values = self._parameters.build(self._sizes(point)), dict(point)
        for name in self.offsets if program else ():
            moved = functools.partial(replace, offset=int(values[name]))
            program = program and with_operand(program, name.removesuffix(_OFFSET), moved)
        for choice in self._choices:
            value = values[choice.name]
            assert isinstance(value, str | bool)
            program = program and choice.apply(program, value)
        return program
