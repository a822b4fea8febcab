"""Passes that make values plainer: zeros, ones, a constant, seeded random, and only then the recorded data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from minrepro.model.program import Program
from minrepro.model.size_parameters import SizeParameters, Sizes
from minrepro.model.tensor import Tensor, Values
from minrepro.reduce.program.axes import all_size_parameters
from minrepro.reduce.program.rules import ProgramProblem
from minrepro.reduce.program.search import Search
from minrepro.reduce.program.tensors import change_inputs

_MAX_COMBINED = 4
_MAX_SPELLED_OUT = 16  # a few integers read better than a random generator


def _with_values(program: Program, values: dict[str, Values]) -> Program:
    return program.with_inputs({name: replace(program.inputs[name], values=v) for name, v in values.items()})


def _number(value: float, tensor: Tensor) -> float:
    return float(f"{value:.3g}") if tensor.is_float else int(value)


def _constants(tensor: Tensor) -> list[Values]:
    """Return the extremes of its data first, then the distinct values next to them."""
    data = tensor.values.data
    if data is None or data.array.size == 0 or np.iscomplexobj(data.array):
        return []
    array = data.array
    if not tensor.is_float:
        distinct = np.unique(array).tolist()
        numbers = [distinct[-1], distinct[0], *distinct[-2:-5:-1], *distinct[1:3]]
    elif (is_finite := np.isfinite(array)).any():
        numbers = [array.max(where=is_finite, initial=-np.inf), array.min(where=is_finite, initial=np.inf)]
        numbers += np.unique(array[~is_finite]).tolist()
    else:
        numbers = np.unique(array).tolist()
    return [Values.of(_number(value, tensor)) for value in dict.fromkeys(numbers)]


def _recipes(tensor: Tensor) -> Iterator[Values]:
    yield from (Values("zeros"), Values("ones"))
    yield from _constants(tensor)
    if tensor.values.data is not None and tensor.is_float and tensor.elements > 1:
        yield Values("normal")
        scale = float(np.abs(tensor.values.data.array.flat[:4096]).mean())
        if math.isfinite(scale):
            yield Values("normal", float(f"{scale:.1g}"))
    elif tensor.values.data is not None and "int" in tensor.dtype and tensor.elements > _MAX_SPELLED_OUT:
        yield Values("uniform", max(int(tensor.values.data.array.max()), 2))


def _without_data(program: Program) -> Iterator[Program]:
    holders = {name: tensor for name, tensor in program.inputs.items() if tensor.values.data is not None}
    for name, tensor in holders.items():
        yield from (_with_values(program, {name: values}) for values in _recipes(tensor))
    if 1 < len(holders) <= _MAX_COMBINED:
        # Some values only matter together, such as two factors of opposite sign.
        for combination in itertools.product(*(_constants(tensor)[:2] for tensor in holders.values())):
            yield _with_values(program, dict(zip(holders, combination)))


def replace_data(problem: ProgramProblem) -> None:
    while problem.first(_without_data(problem.best)) is not None:
        pass


def _halves(program: Program, parameters: SizeParameters) -> Iterator[Program | None]:
    for name, size in sorted(parameters.sizes.items(), key=lambda item: -item[1]):
        front = parameters.build({**parameters.sizes, name: (size + 1) // 2}) if size > parameters.floor(name) else None
        back = front and _with_values(
            front,
            {
                key: replace(tensor.values, data=tensor.values.data.fitted(front.inputs[key].shape, from_end=True))
                for key, tensor in program.inputs.items()
                if tensor.values.data is not None and key in front.inputs
            },
        )
        yield from (front, back)


def narrow_data(problem: ProgramProblem) -> None:
    """Keep the half of an axis that holds the values that matter. Shrinking alone only ever keeps the front."""

    def proposals(program: Program) -> Iterator[Program | None]:
        if any(tensor.values.data is not None for tensor in program.inputs.values()):
            for parameters in all_size_parameters(program, problem.subject.rules):
                yield from _halves(program, parameters)

    problem.each(proposals)


def _rounder(program: Program) -> Iterator[Program]:
    for name, tensor in program.inputs.items():
        values = tensor.values
        if values.kind in ("constant", "normal") and tensor.is_float and math.isfinite(values.number):
            for number in (1.0, float(f"{values.number:.1g}"), float(round(values.number))):
                yield _with_values(program, {name: replace(values, number=number)})


def simplify_values(problem: ProgramProblem) -> None:
    for kind in ("zeros", "ones"):
        change_inputs(problem, lambda tensor, kind=kind: replace(tensor, values=Values(kind)))  # type: ignore[misc]
    problem.each(_rounder)
    program = problem.best
    whole = {n: t for n, t in program.inputs.items() if t.values.kind == "constant" and t.values.number % 1 == 0}

    def build(sizes: Sizes) -> Program:
        numbers = {name: _number(math.copysign(n, whole[name].values.number), whole[name]) for name, n in sizes.items()}
        return _with_values(program, {name: Values.of(number) for name, number in numbers.items()})

    sizes = {name: abs(int(t.values.number)) for name, t in whole.items() if abs(t.values.number) < 1 << 40}
    Search(problem, SizeParameters(sizes, build)).run()
