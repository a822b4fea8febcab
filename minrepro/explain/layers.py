"""Names the layer that made a call, also where it had long returned when the failure came."""

from __future__ import annotations

import itertools

from minrepro.explain.origins import lists_of
from minrepro.model.recording import Event, Recording


def _owner(event: Event, recording: Recording) -> str | None:
    """Return the layer that owns a weight of the call."""
    for operand in event.operands if len(lists_of(event)) < 2 else ():  # such lists hold the weights of many layers
        weight_name = recording.scene.weights.get(str(operand.storage))
        if weight_name:
            owner, _, _ = weight_name.rpartition(".")
            return owner or None
    return None


def _layer_around(event: Event, recording: Recording) -> str | None:
    """Return the innermost layer that owns the weights of both the last call before this one and the next."""
    same_pass = [other for other in recording.events if other.outputs and (other.node >= 0) == (event.node >= 0)]
    before = (_owner(other, recording) for other in reversed(same_pass) if other.serial < event.serial)
    after = (_owner(other, recording) for other in same_pass if other.serial > event.serial)
    first, second = (next(filter(None, owners), "").split(".") for owners in (before, after))
    if first == second or event not in same_pass:  # the call may lie between two uses of that layer
        return None
    shared = [name for name, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second))]
    if len(first) > len(shared) and first[len(shared)].isdigit():  # a list of layers makes no call of its own
        shared = shared[:-1]
    return ".".join(shared) or None


def layer_of(event: Event, recording: Recording) -> str | None:
    if event.serial == recording.culprit and recording.scene.module:
        return recording.scene.module
    return _owner(event, recording) or _layer_around(event, recording)
