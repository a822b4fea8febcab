"""The pass that removes axes of size 1."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from minrepro.model.literals import Value
from minrepro.model.program import Arg, Program
from minrepro.reduce.program.rules import ProgramProblem
from minrepro.reduce.program.slots import names_axes


def _renumbered(value: Value, axis: int, rank: int) -> Value:
    if isinstance(value, tuple):
        kept = (item for item in value if not (type(item) is int and item % rank == axis))
        return tuple(_renumbered(item, axis, rank) for item in kept)
    if type(value) is not int:
        return value
    if value < 0:
        return min(value + (value + rank <= axis), -1)
    return max(value - (value > axis or value == rank - 1), 0)


def _adjusted(arg: Arg, axis: int, rank: int, shorten: bool) -> Arg:
    value = arg.value
    is_per_axis = isinstance(value, tuple) and len(value) == rank and not _is_permutation(value)
    if shorten and is_per_axis and isinstance(value, tuple):
        return replace(arg, value=value[:axis] + value[axis + 1 :])
    return replace(arg, value=_renumbered(value, axis, rank)) if names_axes(arg) else arg


def _is_permutation(value: tuple[Value, ...]) -> bool:
    return len(value) > 1 and set(value) == set(range(len(value)))


def _without(program: Program, axes: Mapping[str, int]) -> Iterator[Program]:
    """Remove the axes: once with the arguments that list a value for each axis shortened, and once with them left
    alone.
    """
    if not axes or any(program.inputs[name].shape[axis] != 1 for name, axis in axes.items()):
        return
    widest = max(axes, key=lambda name: program.inputs[name].rank)
    rank, axis = program.inputs[widest].rank, axes[widest]
    thinner = program.with_inputs({name: program.inputs[name].without_axis(at) for name, at in axes.items()})
    for shorten in (True, False):
        calls = (replace(c, args=tuple(_adjusted(a, axis, rank, shorten) for a in c.args)) for c in program.calls)
        yield replace(thinner, calls=tuple(calls))


def _thinner(program: Program) -> Iterator[Program]:
    ranks = {name: tensor.rank for name, tensor in program.inputs.items() if tensor.like is None}
    highest = max(ranks.values(), default=0)
    if highest <= 1:  # a vector of one element reads better than a scalar, and takes the usual path
        return
    for depth in range(1, highest + 1):
        yield from _without(program, {name: rank - depth for name, rank in ranks.items() if rank >= depth})
        yield from _without(program, {name: highest - depth for name, rank in ranks.items() if rank == highest})
    for axis in range(highest):
        yield from _without(program, {name: axis for name, rank in ranks.items() if rank > axis})
    for name, rank in ranks.items():
        if rank > 1 and program.inputs[name].shape[0] == 1:
            yield program.with_inputs({name: program.inputs[name].without_axis(0)})


def lower_rank(problem: ProgramProblem) -> None:
    while problem.first(_thinner(problem.best)) is not None:
        pass
