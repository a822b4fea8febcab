"""Finds the index that a failing call was given and that lies outside its tensor."""

from __future__ import annotations

import re

from minrepro.model.literals import Ref
from minrepro.model.recording import Event, Recording

_INDEX = re.compile(r"index|indices|target")  # the parameters that choose among the first operand's items


def _limit(event: Event) -> tuple[int, int | None] | None:
    """Return how many items the call's indices choose among, and an index that it ignores."""
    call, shapes = event.call, [operand.tensor.shape for operand in event.operands]
    first, weight = shapes[0], call.get("weight")
    if call.name.startswith("embedding") and isinstance(weight, Ref) and (table := shapes[int(weight.name)]):
        return table[0], None
    if call.name in ("cross_entropy", "nll_loss") and first:
        ignored = call.get("ignore_index", -100)
        return first[min(1, len(first) - 1)], ignored if isinstance(ignored, int) else None
    if isinstance(classes := call.get("num_classes"), int):
        return classes, None
    axis = call.get("dim", 0 if call.name.endswith("etitem__") and isinstance(call.args[1].value, Ref) else None)
    return (first[axis], None) if isinstance(axis, int) and -len(first) <= axis < len(first) else None


def offending_index(event: Event, recording: Recording) -> tuple[int, int] | None:
    if not event.operands or (found := _limit(event)) is None:
        return None
    (limit, ignored), wraps = found, event.call.name.endswith("etitem__")
    roles = {arg.value.name: arg.name or "index" for arg in event.call.args if isinstance(arg.value, Ref)}
    integers = [i for i, operand in enumerate(event.operands) if operand.tensor.dtype in ("int32", "int64")]
    is_lookup = event.call.name.startswith("embedding") or event.call.name == "one_hot"
    indices = [
        i
        for i in integers
        if (roles.get(str(i)) != "offsets" if is_lookup else i > 0 and _INDEX.search(roles.get(str(i), "")))
    ]
    for index in indices[-1:]:
        if (data := recording.values.get(f"{event.serial}.{index}")) is not None:
            array = data.array
            outside = array[((array >= limit) | (array < (-limit if wraps else 0))) & (array != ignored)]
            return (int(outside[0]), limit) if outside.size else None
    return None
