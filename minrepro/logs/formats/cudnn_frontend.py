"""The log of cuDNN's frontend library: descriptors as they are built, or from version 1 a graph in JSON."""

from __future__ import annotations

import contextlib
import json
import re
import struct
from collections.abc import Iterator
from typing import Any

from minrepro.frameworks.building import Direction, Usage
from minrepro.logs.attention import LENGTH_FIRST, attention_sizes
from minrepro.logs.convolution import ConvolutionFacts
from minrepro.logs.descriptors import Descriptor, dtype_named, with_descriptors
from minrepro.logs.limits import integers
from minrepro.logs.operation import Operation, logged
from minrepro.model.strides import Shape
from minrepro.ops.attention import Attention
from minrepro.ops.windows import paired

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
_TAGS = re.compile(r"CONV_(FPROP|DGRAD|WGRAD)|SDPA\w*")
_GRAPH = re.compile(r'\{"context":\{')
_TAG_REACH = 3000
_GRAPH_REACH = 1 << 16


def _built(tensors: dict[str, Descriptor], text: str) -> ConvolutionFacts:
    window = {name: integers(numbers) for name, numbers in reversed(_WINDOW.findall(text[:400]))}
    tag = _TAG.search(text)
    operation = ConvolutionFacts(
        None,
        _PASSES[tag[1] or tag[2]] if tag else None,
        stride=window.get("Stride"),
        padding=paired(window.get("PadLower"), window.get("PadUpper")),
        dilation=window.get("Dilation"),
        bias="b" in tensors or None,
    )
    return with_descriptors(operation, *(tensors.get(role, Descriptor()) for role in "xwy"))


def _from_descriptors(packed: str) -> Iterator[ConvolutionFacts]:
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


def _descriptor(graph: dict[str, Any], node: dict[str, Any], role: str) -> Descriptor:
    """A port holds its tensor, or the name or the number of one."""
    ports, tensors = {**dict(node["inputs"]), **dict(node["outputs"])}, graph.get("tensors", {})
    port = ports.get(role, ports.get(f"D{role}"))
    if isinstance(tensors, list):
        tensors = {str(each.get(key)): each for each in tensors for key in ("name", "uid")}
    tensor = port if isinstance(port, dict) else {} if port is None else tensors.get(str(port), {})
    dtype = dtype_named(str(tensor.get("data_type"))) or dtype_named(str(graph["context"].get("io_data_type")))
    return Descriptor(dtype, _numbers(tensor.get("dim")), _numbers(tensor.get("stride")))


def _probability(value: object) -> float:
    """A float is written as the hexadecimal digits of its bits."""
    number = struct.unpack(">f", bytes.fromhex(value))[0] if isinstance(value, str) else value or 0
    return round(float(number), 6) if isinstance(number, int | float) and 0 <= number <= 1 else 0.0


def _attention(graph: dict[str, Any], node: dict[str, Any]) -> Operation:
    q, k, v, bias = (_descriptor(graph, node, role) for role in ("Q", "K", "V", "Bias"))
    inputs, window = dict(node["inputs"]), node.get("left_bound") or node.get("sliding_window_length")
    lost = {
        "the paged cache": "Page_table_K" in inputs,
        "the ALiBi mask": node.get("alibi_mask"),
        "the mask's alignment at the bottom right": node.get("causal_mask_bottom_right")
        or node.get("diagonal_alignment") == "BOTTOM_RIGHT",
    }
    is_length_first = len(strides := q.strides or ()) == 4 and strides[1] < strides[2]
    usage = Usage(
        "backward" if "BWD" in node["tag"] else "forward",
        orders=LENGTH_FIRST if is_length_first else {},
        shapes={"mask": bias.shape} if bias.shape and min(bias.shape) > 0 else {},
    )
    return logged(
        Attention,
        None,
        usage,
        knows_pass=True,
        dtype=q.dtype,
        bias=inputs.get("Bias") is not None,
        causal=bool(node.get("causal_mask") or node.get("causal_mask_bottom_right")) or node.get("right_bound") == 0,
        dropout=_probability(node.get("dropout_probability")),
        padded=bool(node.get("padding_mask")),
        window=window if type(window) is int else None,
        left_out=tuple(name for name, is_lost in lost.items() if is_lost),
        **attention_sizes(q.shape, k.shape, v.shape),
    )


def _from_node(graph: dict[str, Any], node: dict[str, Any]) -> Operation:
    if node["tag"].startswith("SDPA"):
        return _attention(graph, node)
    low, high = (_numbers(node.get(name, node.get("padding"))) for name in ("pre_padding", "post_padding"))
    stride, dilation = _numbers(node.get("stride")), _numbers(node.get("dilation"))
    others = ("the other ops of its graph",) if len(graph["nodes"]) > 1 else ()
    operation = ConvolutionFacts(
        None, _PASSES[node["tag"]], stride=stride, padding=paired(low, high), dilation=dilation, left_out=others
    )
    return with_descriptors(operation, *(_descriptor(graph, node, role) for role in "XWY")).operation()


def _from_graphs(packed: str) -> Iterator[Operation]:
    starts = [found.start() for found in _GRAPH.finditer(packed)]
    for start, end in zip(starts, [*starts[1:], len(packed)]):
        # JSON that is cut off, or of another form, describes nothing.
        with contextlib.suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError, struct.error):
            graph = json.JSONDecoder().raw_decode(packed[start : min(end, start + _GRAPH_REACH)])[0]
            yield from [_from_node(graph, node) for node in graph["nodes"] if _TAGS.fullmatch(node.get("tag", ""))]


def read(packed: str) -> Iterator[Operation]:
    yield from (facts.operation() for facts in dict.fromkeys(_from_descriptors(packed)))
    yield from _from_graphs(packed)
