"""Takes the user's data out of a recording that is to be sent.

The probe records no tensor values unless it is asked to. But a script may spell data out in the arguments of its
calls: as scalars, or as the positions of a loop such as `one_hot[row, token] = 1`. The error may quote it too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace

import msgspec

from minrepro.frameworks import framework_named
from minrepro.frameworks.base import MOST_CONSTANTS_OF_A_LINE
from minrepro.frameworks.vetting import harmless_variables
from minrepro.model.coarsening import Coarsening
from minrepro.model.literals import Value
from minrepro.model.recording import Event, Operand, Recording
from minrepro.probe.layout import KERNEL_LAUNCH
from minrepro.symptoms import symptom_of


def _masked(value: Value) -> Value:
    is_number = isinstance(value, int | float | complex) and not isinstance(value, bool)
    return 0 if is_number else value


def _apart_from_numbers(event: Event) -> Hashable:
    """Return a key that is equal for calls that differ only in their numbers and in the offsets of their tensors."""
    tensors = [replace(operand.tensor, offset=0) for operand in (*event.operands, *event.outputs)]
    return event.call.target, event.call.location, event.call.map_leaves(_masked).args, *tensors


def _series(events: Iterable[Event]) -> list[list[Event]]:
    """Return the calls, by their line, that differ in nothing but their numbers and have many different ones."""
    groups = defaultdict(list)
    for event in sorted(events, key=lambda event: event.serial):
        groups[_apart_from_numbers(event)].append(event)
    return [group for group in groups.values() if _has_many_numbers(group)]


def _has_many_numbers(group: Iterable[Event]) -> bool:
    different = {event.call.args for event in group}
    return len(different) > MOST_CONSTANTS_OF_A_LINE


def _without_series(recording: Recording) -> Recording:
    """Give each call of a series the numbers of the last. Where its result lay in memory would tell them too."""
    last_of: dict[int, Event] = {}
    moved: dict[tuple[object, ...], Operand] = {}
    for series in _series((*recording.earlier, *recording.events)):
        for event in series:
            last_of[event.serial] = series[-1]
            for output, last in zip(event.outputs, series[-1].outputs):
                moved[output.place] = replace(last, storage=output.storage)

    def placed(operand: Operand) -> Operand:
        to = moved.get(operand.place, operand)
        return replace(to, tensor=replace(operand.tensor, offset=to.tensor.offset))

    def levelled(event: Event) -> Event:
        if event.serial == recording.culprit:
            return event
        operands = tuple(map(placed, event.operands))
        outputs = tuple(map(placed, event.outputs))
        results = tuple(replace(result, tensor=output.tensor) for result, output in zip(event.call.results, outputs))
        last = last_of.get(event.serial, event)
        call = replace(event.call, args=last.call.args, results=results)
        # How often a call had been made tells which numbers repeat.
        is_touched = event.serial in last_of or any(operand.place in moved for operand in event.operands)
        successes = 0 if is_touched else event.successes
        return replace(event, call=call, operands=operands, outputs=outputs, successes=successes)

    earlier = (event for event in recording.earlier if event.serial not in last_of)
    return replace(recording, events=tuple(map(levelled, recording.events)), earlier=tuple(map(levelled, earlier)))


def _coarsened(recording: Recording) -> Recording:
    """Return the recording with only the safe part of each literal, in its calls and in its graphs."""
    coarsening = Coarsening(recording.mask, recording.failure.message)

    def changed(event: Event) -> Event:
        reach = max((operand.tensor.elements for operand in (*event.operands, *event.outputs)), default=0)
        has_failed = event.serial == recording.culprit
        return replace(event, call=coarsening.call(event.call, reach, has_failed=has_failed))

    return replace(
        recording,
        events=tuple(map(changed, recording.events)),
        earlier=tuple(map(changed, recording.earlier)),
        graphs=framework_named(recording.framework).graphs_without_data(recording.graphs, coarsening),
    )


def _without_kernels(event: Event) -> Event:
    if event.call.target != KERNEL_LAUNCH:
        return event
    return replace(event, call=event.call.without("source"), replayable=False)


def shareable(recording: Recording, with_values: bool, with_kernels: bool) -> Recording:
    """Return the recording without what belongs to this machine and, unless they are asked for, without values."""
    if not with_kernels:
        events = tuple(map(_without_kernels, recording.events))
        earlier = tuple(map(_without_kernels, recording.earlier))
        recording = replace(recording, events=events, earlier=earlier)
    if not with_values:
        recording = replace(_coarsened(_without_series(recording)), values={})
    env = harmless_variables(recording.env)
    if recording.error_details.device_error is not None:
        recording = replace(recording, details=msgspec.structs.replace(recording.error_details, device_error=None))
    mask = recording.mask.with_names(env.values())
    failure = symptom_of(recording.failure).masked(mask)
    return replace(recording, failure=failure, libraries=(), device_env={}, gpu_uuid=None, env=env)
