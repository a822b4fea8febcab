"""Some calls fail only because two of their operands share memory."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from minrepro.model.literals import Ref
from minrepro.model.program import Arg, Call, CallResult, Program
from minrepro.model.recording import Event, Operand
from minrepro.model.strides import dense_strides, span
from minrepro.model.tensor import Tensor


def _view(name: str, operand: Operand, buffer: str, origin: int) -> Call:
    tensor = operand.tensor
    layout = {"size": tensor.shape, "stride": tensor.strides or dense_strides(tensor.shape)}
    args = (Arg("input", Ref(buffer)), *(Arg(key, value) for key, value in layout.items()))
    offset = replace(Arg.option("storage_offset", operand.start - origin), keyword=False)
    return Call("torch.Tensor.as_strided", (*args, offset), (CallResult(name, tensor),))


def _end(operand: Operand) -> int:
    tensor = operand.tensor
    return operand.start + span(tensor.shape, tensor.strides or dense_strides(tensor.shape))


def with_shared_memory(alone: Program, event: Event) -> Program | None:
    """Return `alone`, the event's call on separate inputs, with those that had one storage as views of one buffer."""
    sharing: dict[tuple[int, str], dict[str, Operand]] = defaultdict(dict)
    for index, operand in enumerate(event.operands):
        if operand.storage and (name := f"{event.serial}.{index}") in alone.inputs:
            sharing[operand.storage, operand.tensor.dtype][name] = operand
    buffers, views = {}, []
    for group in (group for group in sharing.values() if len(group) > 1):
        name, first = next(iter(group.items()))
        origin, end = min(operand.start for operand in group.values()), max(map(_end, group.values()))
        buffers[f"{name}/buffer"] = Tensor((end - origin,), first.tensor.dtype, first.tensor.device)
        views += [_view(view, operand, f"{name}/buffer", origin) for view, operand in group.items()]
    return alone.with_inputs(buffers).with_calls((*views, *alone.calls)) if views else None
