"""The `ConvolutionParams` dump that PyTorch adds to a cuDNN error, and the code snippet above it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.building import Direction
from minrepro.logs.convolution import ConvolutionFacts
from minrepro.logs.descriptors import Descriptor, dtype_named, with_descriptors
from minrepro.logs.limits import integers
from minrepro.logs.operation import Operation
from minrepro.model.literals import Value
from minrepro.model.strides import Shape, channels_last_order, dense_strides
from minrepro.ops.windows import paired

_START = re.compile(r"ConvolutionParams(?=memory_format=|data_type=)")
_DESCRIPTOR = re.compile(
    r"(input|output|weight):(?:Tensor|Filter)Descriptor[0-9a-fA-Fx]{0,20}type=(\w{1,40}?)"
    r"(?:tensor_format=(\w{1,40}?))?nbDims=([0-9])dimA=((?:[0-9]{1,40},){0,9})(?:strideA=((?:[0-9]{1,40},){0,9}))?"
)
_PASSES: dict[Direction, str] = {
    "weight_grad": "Backwardfilteralgorithm|grad_weight:",
    "input_grad": "Backwarddataalgorithm|grad_input:",
    "forward": "Forwardalgorithm",
}
_LIST = r"\[([0-9,]{1,200})\]"
_SNIPPET = re.compile(
    rf"data=torch\.randn\({_LIST},dtype=(?:torch\.)?(\w{{1,20}}),device=.cuda.,requires_grad=True\)"
    r"(\.to\(memory_format=torch\.channels_last(?:_3d)?\))?net=torch\.nn\.Conv[123]d\([0-9]{1,40},([0-9]{1,40}),"
    rf"(?:kernel_size={_LIST},)?(?:padding={_LIST},)?(?:stride={_LIST},)?(?:dilation={_LIST},)?"
    r"(?:groups=([0-9]{1,40})\))?"
)
_DUMP_REACH = 2000
_FLAGS_REACH = 200


def _settings(text: str, is_benchmarked: bool) -> dict[str, Value]:
    settings: dict[str, Value] = {"cudnn.benchmark": True} if is_benchmarked else {}
    settings |= {"cudnn.deterministic": True} if re.search("deterministic=[tT]rue", text) else {}
    return settings | ({"cudnn.allow_tf32": False} if re.search(r"(?<!matmul\.)allow_tf32=[fF]alse", text) else {})


def _operation(dump: str, is_benchmarked: bool) -> ConvolutionFacts:
    tensors: dict[str, Descriptor] = {}
    for role, dtype, form, rank, sizes, strides in _DESCRIPTOR.findall(dump):
        shape = integers(sizes) if sizes.count(",") == int(rank) else None
        tensors.setdefault(role, Descriptor(dtype_named(dtype), shape, integers(strides), "NHWC" in form))
    spatial = next((len(tensor.shape) - 2 for tensor in tensors.values() if tensor.shape), None)

    def numbers(name: str) -> Shape | None:
        found = re.search(rf"{name}=\[([0-9,]*)\]", dump)
        return integers(found[1]) if found else None

    # The lists always have three items. An axis that is not there has a stride of 0.
    spatial = spatial or sum(step > 0 for step in numbers("stride") or ())
    padding, stride, dilation = ((numbers(name) or ())[:spatial] or None for name in ("padding", "stride", "dilation"))
    groups, dtype_found = re.search(r"groups=([0-9]+)[a-z]", dump), re.search(r"data_type=(\w{1,40})", dump)
    operation = ConvolutionFacts(
        "torch",
        next((direction for direction, pattern in _PASSES.items() if re.search(pattern, dump)), None),
        dtype_named(dtype_found[1] if dtype_found else None),
        stride=stride,
        padding=paired(padding, padding),
        dilation=dilation,
        groups=integers(groups[1])[0] if groups else None,
        settings=_settings(dump.partition("input:")[0], is_benchmarked),
    )
    return with_descriptors(operation, *(tensors.get(role, Descriptor()) for role in ("input", "weight", "output")))


def _from_snippet(found: re.Match[str], settings: dict[str, Value]) -> ConvolutionFacts:
    """It runs all three passes, and so does not tell which one failed."""
    sizes, dtype, channels_last, filters, *window = found.groups()
    x = integers(sizes)
    kernel, padding, stride, dilation, groups = (integers(text) if text else None for text in window)
    operation = ConvolutionFacts(
        "torch",
        dtype=dtype_named(dtype.upper()),
        kernel=kernel,
        stride=stride,
        padding=paired(padding, padding),
        dilation=dilation,
        groups=groups[0] if groups else None,
        input_strides=dense_strides(x, channels_last_order(len(x))) if channels_last and len(x) > 2 else None,
        settings=settings,
    )
    return replace(operation.with_shapes(x, None, None), out_channels=integers(filters)[0])


def _facts(packed: str) -> Iterator[ConvolutionFacts]:
    is_benchmarked = "cudnn.benchmark=True" in packed
    starts = [found.end() for found in _START.finditer(packed)]
    # A paste may begin in the middle of a dump.
    if (first := packed.find("input:TensorDescriptor")) >= 0 and first < min(starts, default=len(packed)):
        starts.insert(0, max(first - 200, 0))
    for start, end in zip(starts, [*starts[1:], len(packed)]):
        yield _operation(packed[start : min(end, start + _DUMP_REACH)], is_benchmarked)
    for found in _SNIPPET.finditer(packed):
        flags = packed[max(found.start() - _FLAGS_REACH, 0) : found.start()]
        yield _from_snippet(found, _settings(flags, is_benchmarked))


def read(packed: str) -> Iterator[Operation]:
    return (facts.operation() for facts in dict.fromkeys(_facts(packed)))
