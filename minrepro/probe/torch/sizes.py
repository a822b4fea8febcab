"""Parts a call into its form and its sizes, and puts other sizes into the description of a call of that form."""

from __future__ import annotations

import json
from typing import Any, Iterator, List, Sequence

import torch

from ..protocol import TensorDescription
from .lists import Listed

_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter
_AS_THEY_ARE = {bool, str, type(None), torch.dtype, torch.device, torch.memory_format}
_SEQUENCES = (tuple, list, torch.Size)
_MAX_LISTED = 16

# In the order of the arguments: each integer, and for each tensor its shape, strides, start and misalignment in
# elements. A tensor whose sizes belong to the form has None.
Sizes = List[Any]


def _place(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), (tensor.data_ptr() & 15) // tensor.itemsize


def glance(values: Any, form: list[Any], sizes: Sizes) -> None:
    """Add what chooses a kernel to the form and the sizes. Floats change from step to step, and do not choose one."""
    for value in values:
        kind = type(value)
        if kind is _Tensor:
            form += (value.ndim, value.dtype, value.is_cpu, value.requires_grad)
            sizes.append(_place(value))
        elif kind is int:
            form.append(kind)
            sizes.append(value)
        elif kind in _AS_THEY_ARE:
            form.append(value)
        elif kind is _Parameter:
            form += (value.shape, value.requires_grad)
            sizes.append(None)
        elif kind in _SEQUENCES:
            form.append(len(value))
            glance(value[:_MAX_LISTED], form, sizes)
        elif kind is slice:
            form.append(kind)
            glance((value.start, value.stop, value.step), form, sizes)
        elif kind is Listed:
            form += (kind, len(value.shape), value.dtype)
            sizes.append((value.shape, None, 0, 0))
        elif isinstance(value, _Tensor):
            form += (kind, value.shape, value.dtype)
            sizes.append(None)
        else:
            form.append(kind)


def sizes_of_result(result: Any) -> Sizes:
    """Return the sizes of one tensor or of a list of them, and none for any other result."""
    try:
        if type(result) is _Tensor:
            return [_place(result)]
        if isinstance(result, (tuple, list)) and result and isinstance(result[0], _Tensor):
            return [_place(each) if type(each) is _Tensor else None for each in result if isinstance(each, _Tensor)]
    except RuntimeError:  # sparse or nested
        pass
    return []


def count_elements(sizes: Sizes) -> int:
    return sum([size[0].numel() for size in sizes if type(size) is tuple])


class _Mismatch(Exception):
    """The description has other integers or tensors than the glance has seen."""


def _resize_tensor(tensor: TensorDescription, size: Any) -> None:
    if type(size) is tuple:
        shape, strides, tensor["start"], tensor["offset"] = size
        tensor["shape"], tensor["strides"] = list(shape), None if strides is None else list(strides)
    elif size is not None:
        raise _Mismatch


def _resized_value(value: Any, operands: Sequence[TensorDescription], sizes: Iterator[Any]) -> Any:
    if type(value) is int:
        size = next(sizes, None)
        if type(size) is not int:
            raise _Mismatch
        return size
    if isinstance(value, list):
        return [_resized_value(item, operands, sizes) for item in value]
    if isinstance(value, dict) and "ref" in value:
        _resize_tensor(operands[int(value["ref"])], next(sizes, _Mismatch))
    elif isinstance(value, dict) and ("list" in value or "slice" in value):
        return {kind: _resized_value(items, operands, sizes) for kind, items in value.items()}
    return value


def resized_call(text: bytes, sizes: Sizes) -> Any:
    """Return the description of a call with these sizes in it, or None if they do not match its arguments."""
    call, left = json.loads(text), iter(sizes)
    try:
        for argument in call["args"]:
            argument["value"] = _resized_value(argument["value"], call["operands"], left)
    except _Mismatch:
        return None
    return None if list(left) else call


def resized_results(text: bytes, sizes: Sizes) -> Any:
    """Return the description of a call's results with these sizes in it, or None if they are not as many."""
    results = json.loads(text)
    if len(results) != len(sizes):
        return None
    for result, size in zip(results, sizes):
        _resize_tensor(result, size)
    return results
