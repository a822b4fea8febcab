"""Describing operands: first as a cheap hashable key, and only for a new key as JSON."""

from __future__ import annotations

import math
from typing import Any, Hashable, NamedTuple

import numpy as np
import tensorflow as tf

from ..protocol import TensorDescription

MAX_VALUE_BYTES = 256 << 20
MAX_LITERAL_ELEMENTS = 32
_UNKNOWN_SIZE = 2  # stands for a size that a graph leaves open; 1 would broadcast
_PYTHON_DTYPES = {"float64": "float32", "int64": "int32"}


class TensorKey(NamedTuple):
    """All that tells one operand from another in a template."""

    shape: tuple[int, ...]
    dtype: str


class Literal(NamedTuple):
    """An operand that a script spells as a number or a list."""

    text: str  # tells 1 from 1.0 and True
    value: Any

    def __hash__(self) -> int:
        return hash(self.text)


def is_eager(value: Any) -> bool:
    return isinstance(value, tf.__internal__.EagerTensor)


def constant_of(tensor: Any) -> Any:
    """Return the value of a small numeric constant, or None.

    `tf.get_static_value` would make a v1 tensor unfeedable.
    """
    count = tensor.shape.num_elements()
    dtype = tensor.dtype
    if count is None or count > MAX_LITERAL_ELEMENTS or not (dtype.is_integer or dtype.is_floating or dtype.is_bool):
        return None
    if is_eager(tensor):
        array = np.asarray(tensor.numpy())
    elif tensor.op.type == "Const":
        array = tf.make_ndarray(tensor.op.get_attr("value"))
    else:
        return None
    return (array.astype(float) if dtype.is_floating else array).tolist()


def tensor_key(tensor: Any) -> TensorKey:
    if is_eager(tensor):
        return TensorKey(tensor._shape_tuple(), tensor.dtype.name)
    sizes = () if tensor.shape.rank is None else tensor.shape.as_list()
    return TensorKey(tuple(_UNKNOWN_SIZE if size is None else size for size in sizes), tensor.dtype.base_dtype.name)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, (tf.Tensor, tf.Variable))


def _array_key(array: Any, from_python: bool) -> TensorKey:
    dtype = "string" if array.dtype.kind in "OSU" else array.dtype.name
    return TensorKey(array.shape, _PYTHON_DTYPES.get(dtype, dtype) if from_python else dtype)


def key_of(value: Any, is_structural: bool, operands: list[Any]) -> Hashable:
    """Return a key for `value`, and add it to `operands` unless a literal can stand for it."""
    if isinstance(getattr(value, "__dict__", {}).get("_value"), tf.Variable):  # Keras wraps its variables
        value = value._value
    if isinstance(value, tf.Tensor) and is_structural and value.dtype.is_integer:
        constant = constant_of(value)
        if constant is not None:
            return Literal(repr(constant), constant)
    if _is_tensor(value):
        operands.append(value)
        return tensor_key(value)
    if isinstance(value, (list, tuple)) and any(map(_is_tensor, value[:MAX_LITERAL_ELEMENTS])):
        return tuple([key_of(item, is_structural, operands) for item in value])
    if not isinstance(value, (int, float, list, tuple, np.ndarray, np.generic, tf.TensorShape)):
        operands.append(None)  # converting an unknown object could run the user's code
        return TensorKey((), "unknown")
    try:
        array = np.asarray(list(value) if isinstance(value, tf.TensorShape) else value)
    except (TypeError, ValueError, NotImplementedError):  # ragged, or holds symbolic tensors
        array = np.asarray(None)
    from_python = not isinstance(value, (np.ndarray, np.generic))
    is_short = array.size <= MAX_LITERAL_ELEMENTS and array.dtype.kind in "biuf"
    if is_short and (is_structural or (from_python and array.ndim == 0)):
        return Literal(repr(array.tolist()), array.tolist())
    operands.append(array)
    return _array_key(array, from_python)


def storage_of(operand: Any) -> int:
    """Tensors never change, so the number that TensorFlow gives each one identifies its values."""
    return operand._id + 1 if is_eager(operand) else 0


def describe_tensor(key: TensorKey, device: str) -> TensorDescription:
    return {"shape": list(key.shape), "dtype": key.dtype, "device": device}


def decode(key: Any, device: str, operands: list[TensorDescription]) -> Any:
    """Return the JSON of a key. Tensors are numbered in the order in which `key_of` met them."""
    if isinstance(key, Literal):
        return key.value
    if isinstance(key, TensorKey):
        operands.append(describe_tensor(key, device))
        return {"ref": str(len(operands) - 1)}
    return [decode(item, device, operands) for item in key]


def values_of(operand: Any) -> Any:
    """Return an array of a dtype that plain numpy knows, or None."""
    if _is_tensor(operand):
        dtype = operand.dtype
        is_numeric = dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool
        has_values = is_eager(operand) or (isinstance(operand, tf.Variable) and tf.executing_eagerly())
        if not is_numeric or not has_values:
            constant = constant_of(operand) if isinstance(operand, tf.Tensor) else None
            return None if constant is None else np.asarray(constant)
        if math.prod(operand.shape) * dtype.size > MAX_VALUE_BYTES:
            return None
        array = np.asarray(operand.numpy())
        return array.astype(np.float32) if dtype.is_floating and dtype.size < 4 else array
    is_plain = isinstance(operand, np.ndarray) and operand.dtype.kind in "biufc"
    return operand if is_plain and operand.nbytes <= MAX_VALUE_BYTES else None
