"""Which recent calls to suspect of an error that the device reported late. The call that reported it is innocent."""

from __future__ import annotations

from collections.abc import Sequence

from minrepro.frameworks.families import is_heavy
from minrepro.frameworks.torch import kernels
from minrepro.frameworks.torch.calls import writes_in_place
from minrepro.frameworks.torch.lift import public
from minrepro.model.recording import Event

TAILS = (48, 600)  # how many of the last calls are replayed together
_LARGEST = 6  # calls that are tried alone for their size
_LATEST = 3  # and for being recent
_LOOKUPS = 8
_INT32_RANGE = 1 << 31  # a kernel's offsets overflow here, which is the commonest cause of a wild access


def _is_view(event: Event) -> bool:
    storages = {operand.storage for operand in event.operands}
    return not writes_in_place(event.call) and all(output.storage in storages for output in event.outputs)


def _most_elements(event: Event) -> int:
    return max((operand.tensor.elements for operand in (*event.operands, *event.outputs)), default=0)


def may_overflow(event: Event) -> bool:
    return _most_elements(event) >= _INT32_RANGE


def own_kernels(events: Sequence[Event]) -> list[Event]:
    """Return the last launches of the user's kernels, the latest first. Nothing checks their accesses."""
    launches = (event for event in events[-TAILS[0] :] if kernels.is_launch(event.call) and event.replayable)
    distinct = {event.call.get("source"): event for event in launches}
    return list(distinct.values())[::-1][:_LATEST]


def largest_calls(outermost: Sequence[Event]) -> list[Event]:
    """Return the recent calls with the largest tensors, each line once. Of two as large, the later comes first."""
    forward = (event for event in outermost[-TAILS[-1] :] if event.finished and event.phase != "backward")
    by_size = sorted((event for event in forward if not _is_view(event)), key=_most_elements)
    distinct = {(event.call.target, event.call.location): event for event in by_size}
    ranked = sorted(distinct.values(), key=lambda event: (_most_elements(event), event.serial), reverse=True)
    return ranked[:_LARGEST]


def overflowing_gradients(events: Sequence[Event]) -> list[Event]:
    """Return the huge gradient ops that have a public call of their own, the latest first.

    Inside the user's larger call, a wild write often lands in a neighbouring tensor, and then raises nothing.
    """
    nodes = (event for event in events[-TAILS[-1] :] if event.node >= 0 and may_overflow(event))
    distinct = {event.call.target: event for event in nodes if public(event) is not event}
    return list(distinct.values())[::-1][:_LARGEST]


def library_calls(events: Sequence[Event]) -> list[Event]:
    """Return the last calls into a library of kernels, the latest first."""
    heavy = [event for event in events if is_heavy(event.call) and event.finished]
    return [event for event in heavy if event.node >= 0 or not event.parent][::-1][:_LATEST]


def lookups(outermost: Sequence[Event]) -> list[Event]:
    """Return the recent calls on a device that take both integers and floats, each line once, the latest first."""

    def is_lookup(event: Event) -> bool:
        tensors = [operand.tensor for operand in event.operands]
        takes_both = any("int" in tensor.dtype for tensor in tensors) and any(tensor.is_float for tensor in tensors)
        return takes_both and any(tensor.device != "cpu" for tensor in tensors)

    latest_first = filter(is_lookup, reversed(outermost[-TAILS[-1] :]))
    distinct = {(event.call.target, event.call.location): event for event in latest_first}
    return list(distinct.values())[:_LOOKUPS]
