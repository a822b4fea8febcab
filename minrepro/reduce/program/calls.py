"""Passes that remove calls and regions."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from minrepro.model.literals import Ref
from minrepro.model.program import Call, Program
from minrepro.reduce.program.rules import ProgramProblem


def _moved_sink(program: Program, index: int, dropped: Collection[int]) -> Call | None:
    """A sink whose source goes takes the last surviving result that led to it."""
    sink = program.calls[index]
    *feeding, _ = program.ancestors(index)
    if not feeding or feeding[-1] not in dropped:
        return sink
    results = (r for i in reversed(feeding) if i not in dropped for r in program.calls[i].results if r.tensor.is_float)
    source = next(results, None)
    return replace(sink, args=(replace(sink.args[0], value=Ref(source.name)),)) if source else None


def without_calls(program: Program, dropped: Collection[int]) -> Program | None:
    """What the dropped calls produced becomes an input."""
    kept = (
        _moved_sink(program, index, dropped) if call.sink else call
        for index, call in enumerate(program.calls)
        if index not in dropped
    )
    calls = [call for call in kept if call is not None]
    return program.with_calls(calls) if calls else None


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


def drop_calls(problem: ProgramProblem) -> None:
    """Drop calls in halving chunks, then singly."""
    if len(problem.best.calls) < 2:
        return
    if sum(not call.sink for call in problem.best.calls) > 1:
        problem.refresh()
    size = len(problem.best.calls) // 2
    while size > 1:
        problem.each(lambda program, size=size: _chunks(program, size))  # type: ignore[misc]
        size = min(size, len(problem.best.calls)) // 2
    problem.each(_singles)


def _unwrapped(program: Program) -> Iterator[Program]:
    regions = program.regions
    yield program.without_regions(*regions)
    for region in regions:
        yield program.without_regions(region)
    for region in regions:
        for option in region.options:
            if option.optional:
                plainer = replace(region, options=tuple(other for other in region.options if other != option))
                yield program.with_calls(
                    replace(call, regions=tuple(plainer if r == region else r for r in call.regions))
                    for call in program.calls
                )


def unwrap_regions(problem: ProgramProblem) -> None:
    problem.each(_unwrapped)
