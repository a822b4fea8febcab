"""Passes that remove calls and regions."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from minrepro.model.literals import Ref, Symbol, leaves
from minrepro.model.program import Call, Program, Region
from minrepro.reduce.program.rules import ProgramProblem
from minrepro.reduce.program.tensors import retyped

_MAX_ISOLATED = 12  # in a longer program, chunks get there in fewer trials


def _descendants(program: Program, names: Iterable[str]) -> set[str]:
    found = set(names)
    for call in program.calls:
        if found.intersection(call.operands):
            found.update(result.name for result in call.results)
    return found


def _moved_source(program: Program, index: int, dropped: Collection[int]) -> Call | None:
    """A sink whose source goes takes the last surviving result that led to it, and no gradient of the old shape."""
    sink = program.calls[index]
    makers = {result.name: i for i, call in enumerate(program.calls) for result in call.results}
    maker = makers.get(sink.operands[0]) if sink.operands else None
    if maker is None or maker not in dropped:
        return sink
    feeding = (program.calls[i] for i in reversed(program.ancestors(maker)) if i not in dropped)
    results = [result for call in feeding for result in call.results if result.tensor.is_float]
    source = next((result for result in results if result.tensor.requires_grad), results[0] if results else None)
    options = (a for a in sink.args[1:] if a.name == "inputs" or not any(isinstance(v, Ref) for v in leaves(a.value)))
    return replace(sink, args=(replace(sink.args[0], value=Ref(source.name)), *options)) if source else None


def _with_inputs(sink: Call, before: Program, kept: Program, choice: int) -> Call | None:
    """A gradient that was taken for a tensor which has been cut off is taken where its path now begins."""
    wanted = [leaf.name for leaf in leaves(sink.get("inputs")) if isinstance(leaf, Ref)]
    maker = next((i for i, call in enumerate(kept.calls) for r in call.results if r.name == sink.operands[0]), None)
    if not wanted or maker is None:
        return sink
    reached = dict.fromkeys(name for index in kept.ancestors(maker) for name in kept.calls[index].operands)
    if all(name in reached for name in wanted):
        return sink
    on_path = _descendants(before, wanted)
    starts = [name for name in reached if name in on_path and name in kept.inputs and kept.inputs[name].is_float]
    if choice >= len(starts):
        return None
    # Whichever of its gradients a later call used, it now gets this one.
    results = tuple(replace(result, tensor=kept.inputs[starts[choice]], path=(0,)) for result in sink.results)
    return replace(sink.with_values(inputs=(Ref(starts[choice]),)), results=results)


def without_calls(program: Program, dropped: Collection[int], choice: int = 0) -> Program | None:
    """What the dropped calls produced becomes an input. `choice` picks among the inputs that a gradient may be for."""
    calls: list[Call] = []
    for index, call in enumerate(program.calls):
        if index in dropped:
            continue
        if not call.sink:
            calls.append(call)
        elif (sink := _moved_source(program, index, dropped)) is not None:
            calls += filter(None, [_with_inputs(sink, program, program.with_calls(calls), choice)])
    return program.with_calls(calls) if calls else None


def sinks_over(program: Program, index: int) -> set[int]:
    """Return the indices of the sinks that differentiate call `index`."""
    made = _descendants(program, (result.name for result in program.calls[index].results))
    return {i for i, call in enumerate(program.calls) if call.sink and made.intersection(call.operands[:1])}


def alone_in_context(program: Program, index: int) -> Iterator[Program]:
    """Yield call `index` on fresh inputs, inside its regions and under the sinks that differentiate it."""
    sinks = sinks_over(program, index)
    dropped = set(range(len(program.calls))) - sinks - {index}
    takes_inputs = any(program.calls[i].get("inputs") for i in sinks)
    for choice in range(len(program.calls[index].operands) if takes_inputs else 1):
        if (alone := without_calls(program, dropped, choice)) and len(alone.calls) == len(sinks) + 1:
            yield alone


def _bypassed(program: Program, index: int) -> Iterator[Program]:
    """The call's users take one of its operands instead, which keeps the data flow through it."""
    call = program.calls[index]
    used = {name for later in program.calls[index + 1 :] for name in later.operands}
    results = [result.name for result in call.results if result.name in used]
    if len(results) == 1:
        for operand in list(dict.fromkeys(call.operands))[:3]:
            others = (other for position, other in enumerate(program.calls) if position != index)
            yield program.with_calls(other.substituted({results[0]: Ref(operand)}) for other in others)


def _chunks(program: Program, size: int) -> Iterator[Program | None]:
    for end in range(len(program.calls), 0, -size):
        yield without_calls(program, range(max(end - size, 0), end))


def _singles(program: Program) -> Iterator[Program | None]:
    for index in reversed(range(len(program.calls))):
        yield without_calls(program, [index])
        yield from _bypassed(program, index)


def _isolated(program: Program) -> Iterator[Program]:
    """Two calls may each be needed only to make the other's shapes fit."""
    forward = [index for index, call in enumerate(program.calls) if not call.sink]
    if 2 < len(program.calls) <= _MAX_ISOLATED and len(forward) > 1:
        for index in forward:
            yield from alone_in_context(program, index)


def drop_calls(problem: ProgramProblem) -> None:
    """Drop calls in halving chunks, then singly, and then all but one."""
    if len(problem.best.calls) < 2:
        return
    if sum(not call.sink for call in problem.best.calls) > 1:
        problem.refresh()
    size = len(problem.best.calls) // 2
    while size > 1:
        problem.each(lambda program, size=size: _chunks(program, size))  # type: ignore[misc]
        size = min(size, len(problem.best.calls)) // 2
    problem.each(_singles)
    problem.first(_isolated(problem.best))


def drop_ranks(problem: ProgramProblem) -> None:
    problem.each(problem.subject.rules.fewer_ranks)


def _plainer_regions(region: Region) -> Iterator[Region]:
    """Yield the region without one of its options, or with a smaller count or a shorter list in it."""
    for option in region.options:
        others = tuple(other for other in region.options if other != option)
        if option.optional:
            yield replace(region, options=others)
        if option.optional and isinstance(items := option.value, tuple):
            shorter = (items[:index] + items[index + 1 :] for index in range(len(items)))
            yield from (replace(region, options=(*others, replace(option, value=each))) for each in shorter)
        if type(option.value) is int and option.value > 2:
            counts = (2, option.value // 2)
            yield from (replace(region, options=(*others, replace(option, value=count))) for count in counts)


def _unwrapped(program: Program) -> Iterator[Program]:
    regions = program.regions
    yield program.without_regions(*regions)
    for region in regions:
        yield program.without_regions(region)
        if isinstance(dtype := region.get("dtype"), Symbol):  # the region casts, so inputs of that dtype may do
            yield retyped(program.without_regions(region), "float32", dtype.name.rpartition(".")[2])
    for region in regions:
        for plainer in _plainer_regions(region):
            yield program.with_calls(
                replace(call, regions=tuple(plainer if r == region else r for r in call.regions))
                for call in program.calls
            )


def unwrap_regions(problem: ProgramProblem) -> None:
    problem.each(_unwrapped)
