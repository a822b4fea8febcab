"""The expression that makes a TensorFlow tensor of given values."""

from __future__ import annotations

from dataclasses import replace

from minrepro.frameworks.spelling import number_text
from minrepro.model.tensor import Tensor

_RANDOM_DTYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64")


def _random(tensor: Tensor) -> str:
    shape, values = list(tensor.shape), tensor.values
    dtype = tensor.dtype if tensor.dtype in _RANDOM_DTYPES else "float32" if tensor.is_float else "int32"
    options = "" if dtype == "float32" else f", dtype=tf.{dtype}"
    if not tensor.is_float:
        text = f"tf.random.uniform({shape}, maxval={max(int(values.number), 2)}{options})"
    else:
        scale = f", {'stddev' if values.kind == 'normal' else 'maxval'}={number_text(values.number)}"
        text = f"tf.random.{values.kind}({shape}{scale if values.number != 1 else ''}{options})"
    return text if dtype == tensor.dtype else f"tf.cast({text}, tf.{tensor.dtype})"


def standalone(tensor: Tensor, data: str | None) -> str:
    if tensor.dtype.startswith("float8"):  # only a cast makes these, and `tf` has no constant for them
        return f'tf.cast({standalone(replace(tensor, dtype="float32"), data)}, "{tensor.dtype}")'
    shape, values = list(tensor.shape), tensor.values
    dtype = "" if tensor.dtype == "float32" else f", tf.{tensor.dtype}"
    if data is not None:
        return f"tf.constant({data}, tf.{tensor.dtype})"
    if values.is_random:
        return _random(tensor)
    if values.kind != "constant":
        return f"tf.{'ones' if values.kind == 'ones' else 'zeros'}({shape}{dtype})"
    number = bool(values.number) if tensor.dtype == "bool" else tensor.constant
    dtype = "" if tensor.dtype == "int32" else dtype
    return f"tf.constant({number_text(number)}{dtype}{f', shape={shape}' if shape else ''})"
