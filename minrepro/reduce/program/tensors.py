"""Passes that make input tensors plainer, without changing their size."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from minrepro.model.literals import Ref, Symbol, Value
from minrepro.model.program import Program
from minrepro.model.size_parameters import SizeParameters, Sizes
from minrepro.model.strides import restrided
from minrepro.model.tensor import Tensor
from minrepro.reduce.program.rules import ProgramProblem
from minrepro.reduce.program.search import Search


def change_inputs(problem: ProgramProblem, change: Callable[[Tensor], Tensor]) -> None:
    """Change the inputs all at once, then one at a time."""

    def proposals(program: Program) -> Iterator[Program]:
        yield program.map_inputs(change)
        for name, tensor in program.inputs.items():
            yield program.with_inputs({name: change(tensor)})

    problem.each(proposals)


def _without_gaps(tensor: Tensor) -> Tensor:
    return replace(tensor, strides=tensor.strides and restrided(tensor.shape, tensor.strides, tensor.shape, False))


def _on_one_rank(tensor: Tensor) -> Tensor:
    return replace(tensor, placements=tuple(placement._replace(ranks=1) for placement in tensor.placements))


def reset_layouts(problem: ProgramProblem) -> None:
    change_inputs(problem, lambda tensor: replace(tensor, strides=None, offset=0, leaf=True, form="dense"))
    change_inputs(problem, lambda tensor: replace(tensor, dynamic=()))
    change_inputs(problem, lambda tensor: replace(tensor, placements=()))
    change_inputs(problem, _on_one_rank)
    change_inputs(problem, lambda tensor: replace(tensor, leaf=True))
    change_inputs(problem, lambda tensor: replace(tensor, offset=0))
    change_inputs(problem, lambda tensor: replace(tensor, strides=None))
    change_inputs(problem, _without_gaps)
    program = problem.best

    def with_offsets(offsets: Sizes) -> Program:
        return program.with_inputs({name: replace(program.inputs[name], offset=n) for name, n in offsets.items()})

    Search(
        problem, SizeParameters({name: t.offset for name, t in program.inputs.items() if t.offset}, with_offsets)
    ).run()


def drop_gradients(problem: ProgramProblem) -> None:
    change_inputs(problem, lambda tensor: replace(tensor, requires_grad=False, leaf=True))


def _shared(program: Program) -> Iterator[Program]:
    """Share all inputs that are alike at once, then pair by pair. One that needs a gradient stays."""
    alike: dict[object, list[str]] = {}
    for name, tensor in sorted(program.inputs.items(), key=lambda item: not item[1].requires_grad):
        alike.setdefault((tensor.shape, tensor.dtype, tensor.device, tensor.like), []).append(name)
    yield program.substituted({drop: Ref(keep) for keep, *others in alike.values() for drop in others})
    for names in alike.values():
        yield from (program.substituted({drop: Ref(keep)}) for keep, drop in itertools.combinations(names, 2))


def share_inputs(problem: ProgramProblem) -> None:
    """One tensor serves for two of the same shape."""
    problem.each(_shared)


def retyped(program: Program, old: str, new: str) -> Program:
    """Return every tensor of one dtype, and every argument that names it, in another."""

    def rename(leaf: Value) -> Value:
        module, _, dtype = leaf.name.rpartition(".") if isinstance(leaf, Symbol) else ("", "", "")
        is_accumulator = (old, dtype) == ("int8", "int32")
        return Symbol(f"{module}.{new}") if dtype == old or is_accumulator else leaf

    changed = program.map_inputs(lambda tensor: replace(tensor, dtype=new) if tensor.dtype == old else tensor)
    return changed.with_calls(call.map_leaves(rename) for call in program.calls)


def reset_dtypes(problem: ProgramProblem) -> None:
    def proposals(program: Program) -> Iterator[Program]:
        # Integers stay: where one integer type has no kernel, a float may have none for another reason.
        for dtype in dict.fromkeys(t.dtype for t in program.inputs.values() if t.is_float):
            yield retyped(program, dtype, "float32")

    problem.each(proposals)


def on_cpu(program: Program) -> Program:
    devices = {tensor.device for tensor in program.tensors.values()}
    moved = program.map_inputs(lambda tensor: replace(tensor, device="cpu"))
    calls = (
        replace(
            call.map_leaves(lambda leaf: "cpu" if leaf in devices else leaf),
            results=tuple(replace(r, tensor=replace(r.tensor, device="cpu")) for r in call.results),
        )
        for call in program.calls
    )
    return replace(moved, calls=tuple(calls), free_bytes=None)


def move_to_cpu(problem: ProgramProblem) -> None:
    """Move small tensors to the CPU, which is slow on large ones. A script that needs no GPU can be run by anyone."""
    program = problem.best
    # A compiler has another back end for each device, and takes long to start one.
    is_movable = problem.subject.rules.places_tensors and program.check is None and not problem.subject.has_slow_trials
    if is_movable and sum(tensor.elements for tensor in program.inputs.values()) < 1 << 16:
        problem.consider(on_cpu(program))
