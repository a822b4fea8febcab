"""Guesses at the failures of what stands around ops, which no op shows alone: autograd, checkpoints and DDP."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from minrepro.frameworks import replay
from minrepro.frameworks.base import ProgramGuess
from minrepro.frameworks.torch.calls import writes_in_place
from minrepro.frameworks.torch.lift import backward_call
from minrepro.frameworks.torch.regions import REPEAT, SAVES, WEIGHTS, with_options
from minrepro.model.guess import Guess
from minrepro.model.literals import Ref
from minrepro.model.program import Program, Region
from minrepro.model.recording import Event
from minrepro.model.tensor import Tensor

Link = Callable[[Sequence[Event]], Program]
_MAX_WRITES = 4
_MAX_DIFFERENCES = 4


def is_inside(event: Event, kind: str) -> bool:
    return any(region.kind == kind for region in event.call.regions)


def overwritten(forward: Event, events: Sequence[Event], link: Link) -> Iterator[ProgramGuess]:
    """Slice a step by aliasing: the call whose gradient failed, and what wrote afterwards to its memory."""
    storages = {operand.storage for operand in (*forward.operands, *forward.outputs) if operand.storage}

    def touches(event: Event) -> bool:
        written = event.operands[:1] if writes_in_place(event.call) else ()
        return any(operand.storage in storages for operand in (*event.outputs, *written))

    touching = list(filter(touches, events))
    writes = [event for event in touching if event.serial > forward.serial and writes_in_place(event.call)][
        :_MAX_WRITES
    ]
    if not writes or not forward.call.results:
        return
    kept = {forward.serial: forward}
    for event in (forward, *writes):  # with the views that they went through, and what made the memory
        kept.update((each.serial, each) for each in replay.feeding(touching, event, _MAX_WRITES))
    program = link([kept[serial] for serial in sorted(kept)])
    source = next((r for call in program.calls for r in call.results if r.name == forward.call.results[0].name), None)
    if source is not None:
        yield Guess(
            "the call and the writes to its tensors", program.with_calls((*program.calls, backward_call(source)))
        )


def _with_recomputation(first: Sequence[Event], again: Sequence[Event], link: Link) -> Program | None:
    """Return a checkpoint whose function makes the calls `first`, and the calls `again` when it recomputes."""
    program = link([*first, *again])
    calls = []
    for index, call in enumerate(program.calls):
        checkpoint = Region("checkpoint", body=int(index >= len(first)))
        casts = (region for region in call.regions if region.kind == "autocast")
        calls.append(replace(call, regions=(checkpoint, *casts)))
    results = (result for call in reversed(calls[: len(first)]) for result in call.results)
    source = next((result for result in results if result.tensor.requires_grad), None)
    return None if source is None else program.with_calls((*calls, backward_call(source)))


def _last_region(event: Event, kind: str) -> Region | None:
    return next((region for region in reversed(event.call.regions) if region.kind == kind), None)


def _runs(events: Sequence[Event], kind: str) -> list[list[Event]]:
    """Return the calls of each region of this kind."""
    groups = itertools.groupby(events, lambda event: _last_region(event, kind))
    return [list(group) for region, group in groups if region is not None]


def _form(event: Event) -> tuple[object, ...]:
    return (event.call.target, *((operand.tensor.shape, operand.tensor.dtype) for operand in event.operands))


def _storages(events: Sequence[Event]) -> set[int]:
    return {operand.storage for event in events for operand in event.operands if operand.storage}


def recomputed_differently(events: Sequence[Event], link: Link) -> Iterator[ProgramGuess]:
    """Yield the last checkpoint, if its recomputation has made other calls: first each call that differs, then all."""
    firsts = _runs([event for event in events if event.node < 0], "checkpoint")
    recomputations = _runs(events, "recomputation")
    if not firsts or not recomputations:
        return
    again = recomputations[-1]
    first = max(reversed(firsts), key=lambda run: len(_storages(run) & _storages(again)))  # its inputs and weights
    forms = set(map(_form, first))
    by_place = {(event.call.target, event.call.location): event for event in first}
    changed = [(by_place.get((e.call.target, e.call.location)), e) for e in again if _form(e) not in forms]
    pairs = [([earlier], [event]) for earlier, event in reversed(changed) if earlier is not None]
    candidates = (_with_recomputation(*pair, link) for pair in pairs)
    for program in itertools.islice(filter(None, candidates), _MAX_DIFFERENCES):
        yield Guess("a call that a checkpoint makes differently", program)
    if (changed or len(first) != len(again)) and (whole := _with_recomputation(first, again, link)):
        yield Guess("a checkpoint and its recomputation", whole)


def with_policies(program: Program, events: Sequence[Event]) -> Program:
    """Give the selective checkpoints the ops that they saved. Only a recomputation shows those."""
    recomputations = filter(None, (_last_region(event, "recomputation") for event in reversed(events)))
    saves = next((region.get(SAVES) for region in recomputations if region.get(SAVES)), None)
    is_selective = any(region.get(SAVES) is not None for region in program.regions)
    return with_options(program, "checkpoint", **{SAVES: saves}) if saves and is_selective else program


def data_parallel(top: Sequence[Event], link: Link) -> Iterator[ProgramGuess]:
    """DDP finds out in one step what the step before has left undone. So the last whole one is made twice."""
    ends = [index for index, event in enumerate(top) if event.phase == "backward"]
    step = top[ends[-2] + 1 if len(ends) > 1 else 0 : ends[-1] + 1] if ends else []
    start = next((index for index, event in enumerate(step) if is_inside(event, "ddp")), None)
    if start is not None:
        program = link(step[start:]).within(REPEAT)
        yield Guess("the last step twice, under DDP", program)
        # No call shows a weight that the step has left out.
        unused = Tensor((1,), device="cuda" if program.on_gpu else "cpu", requires_grad=True)
        program = with_options(program.with_inputs({"unused": unused}), "ddp", **{WEIGHTS: (Ref("unused"),)})
        yield Guess("the last step twice, under DDP", program)
