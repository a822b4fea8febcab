"""The log of cuDNN's frontend library: descriptors as they are built, or from version 1 a graph in JSON."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from minrepro.logs.descriptors import Descriptor, dtype_named, with_descriptors
from minrepro.logs.limits import integers
from minrepro.logs.operation import Direction, Operation, paired
from minrepro.model.strides import Shape

_LIST = r"\[([-0-9,]{0,200})\]"
_ITEM = re.compile(
    r'CUDNN_BACKEND_(?:TENSOR_DESCRIPTOR:Datatype:[\["]{0,3}(?P<dtype>\w{1,40}?)["\]]{0,3}Id:(?P<id>[0-9]{1,20})'
    r"[^\[]{0,99}Dim\[(?P<shape>[0-9,]{0,200})\](?:Str\[(?P<strides>[0-9,]{0,200})\])?"
    r"|CONVOLUTION_DESCRIPTOR:Datatype:)"
)
_WINDOW = re.compile(rf"(PadLower|PadUpper|Dilation|Stride){_LIST}")
_TAG = re.compile(r"Tag:Conv(Fwd|BwdData|BwdFilter)|OPERATION_CONVOLUTION_(FORWARD|BACKWARD_DATA|BACKWARD_FILTER)")
_PASSES: dict[str, Direction] = {
    **dict.fromkeys(("Fwd", "FORWARD", "CONV_FPROP"), "forward"),
    **dict.fromkeys(("BwdData", "BACKWARD_DATA", "CONV_DGRAD"), "input_grad"),
    **dict.fromkeys(("BwdFilter", "BACKWARD_FILTER", "CONV_WGRAD"), "weight_grad"),
}
_ROLES = {str(ord(letter)): letter for letter in "xwyb"}  # PyTorch and XLA number a tensor by its letter
_GRAPH = re.compile(r'\{"context":\{')
_TAG_REACH = 3000
_GRAPH_REACH = 1 << 16


def _built(tensors: dict[str, Descriptor], text: str) -> Operation:
    window = {name: integers(numbers) for name, numbers in reversed(_WINDOW.findall(text[:400]))}
    tag = _TAG.search(text)
    operation = Operation(
        "torch",
        _PASSES[tag[1] or tag[2]] if tag else None,
        stride=window.get("Stride"),
        padding=paired(window.get("PadLower"), window.get("PadUpper")),
        dilation=window.get("Dilation"),
        bias="b" in tensors or None,
    )
    return with_descriptors(operation, *(tensors.get(role, Descriptor()) for role in "xwy"))


def _from_descriptors(packed: str) -> Iterator[Operation]:
    tensors: dict[str, Descriptor] = {}
    for item in _ITEM.finditer(packed):
        if item["id"] is None:
            text = packed[item.end() : item.end() + _TAG_REACH].partition("CONVOLUTION_DESCRIPTOR:Datatype:")[0]
            yield _built(tensors, text)
            tensors = {}
        elif role := _ROLES.get(item["id"]):
            strides = integers(item["strides"] or "")
            tensors[role] = Descriptor(dtype_named(item["dtype"]), integers(item["shape"]), strides)
    if "x" in tensors:
        yield _built(tensors, "")


def _numbers(value: object) -> Shape | None:
    return integers(str(value)) or None if isinstance(value, list) else None


def _from_node(graph: dict[str, Any], node: dict[str, Any]) -> Operation:
    def descriptor(role: str) -> Descriptor:
        ports = {**node["inputs"], **node["outputs"]}
        port = ports.get(role, ports.get(f"D{role}"))
        tensor = port if isinstance(port, dict) else graph.get("tensors", {}).get(str(port), {})
        dtype = dtype_named(str(tensor.get("data_type"))) or dtype_named(str(graph["context"].get("io_data_type")))
        return Descriptor(dtype, _numbers(tensor.get("dim")), _numbers(tensor.get("stride")))

    low, high = (_numbers(node.get(name, node.get("padding"))) for name in ("pre_padding", "post_padding"))
    stride, dilation = _numbers(node.get("stride")), _numbers(node.get("dilation"))
    operation = Operation("torch", _PASSES[node["tag"]], stride=stride, padding=paired(low, high), dilation=dilation)
    return with_descriptors(operation, *map(descriptor, "XWY"))


def _from_graphs(packed: str) -> Iterator[Operation]:
    starts = [found.start() for found in _GRAPH.finditer(packed)]
    for start, end in zip(starts, [*starts[1:], len(packed)]):
        # JSON that is cut off, or of another form, describes nothing.
        with contextlib.suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
            graph = json.JSONDecoder().raw_decode(packed[start : min(end, start + _GRAPH_REACH)])[0]
            yield from [_from_node(graph, node) for node in graph["nodes"] if node.get("tag") in _PASSES]


def read(packed: str) -> Iterator[Operation]:
    yield from _from_descriptors(packed)
    yield from _from_graphs(packed)
