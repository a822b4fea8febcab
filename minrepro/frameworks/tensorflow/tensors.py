"""The expression that makes a TensorFlow tensor of given values."""

from __future__ import annotations

from minrepro.frameworks.writer import number_text
from minrepro.model.tensor import Tensor

_RANDOM_DTYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64")


def _dtype(tensor: Tensor) -> str:
    """The floats of one byte have no constant in `tf`."""
    return f'"{tensor.dtype}"' if tensor.dtype.startswith("float8") else f"tf.{tensor.dtype}"


def _random(tensor: Tensor) -> str:
    shape, values = list(tensor.shape), tensor.values
    dtype = tensor.dtype if tensor.dtype in _RANDOM_DTYPES else "float32" if tensor.is_float else "int32"
    options = "" if dtype == "float32" else f", dtype=tf.{dtype}"
    if not tensor.is_float:
        text = f"tf.random.uniform({shape}, maxval={max(int(values.number), 2)}{options})"
    else:
        scale = f", {'stddev' if values.kind == 'normal' else 'maxval'}={number_text(values.number)}"
        text = f"tf.random.{values.kind}({shape}{scale if values.number != 1 else ''}{options})"
    return text if dtype == tensor.dtype else f"tf.cast({text}, {_dtype(tensor)})"


def standalone(tensor: Tensor, data: str | None) -> str:
    shape, values = list(tensor.shape), tensor.values
    dtype = "" if tensor.dtype == "float32" else f", {_dtype(tensor)}"
    if data is not None:
        return f"tf.constant({data}, {_dtype(tensor)})"
    if values.is_random:
        return _random(tensor)
    if values.kind != "constant":
        return f"tf.{'ones' if values.kind == 'ones' else 'zeros'}({shape}{dtype})"
    number = bool(values.number) if tensor.dtype == "bool" else tensor.constant
    dtype = "" if tensor.dtype == "int32" else dtype
    return f"tf.constant({number_text(number)}{dtype}{f', shape={shape}' if shape else ''})"
