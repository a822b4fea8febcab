"""The expression that makes a JAX array of given values."""

from __future__ import annotations

from minrepro.frameworks.spelling import number_text, tuple_text
from minrepro.model.tensor import Tensor


def standalone(tensor: Tensor, data: str | None, seed: int) -> str:
    values, shape = tensor.values, str(tensor.shape[0]) if tensor.rank == 1 else tuple_text(tensor.shape)
    dtype = "" if tensor.dtype == "float32" else f", jnp.{'bool_' if tensor.dtype == 'bool' else tensor.dtype}"
    if data is not None:
        return f"jnp.array({data}{dtype})"
    if values.kind == "constant":
        return f"jnp.full({shape}, {number_text(tensor.constant)}{dtype})"
    if not values.is_random:
        return f"jnp.{values.kind}({shape}{dtype})"
    key = f"jax.random.key({seed}), {tuple_text(tensor.shape)}"
    if tensor.dtype == "bool":
        return f"jax.random.bernoulli(jax.random.key({seed}), shape={tuple_text(tensor.shape)})"
    if not tensor.is_float:
        return f"jax.random.randint({key}, 0, {max(int(values.number), 2)}{dtype})"
    kind = "normal" if "complex" in tensor.dtype else values.kind  # there is no uniform complex number
    return f"jax.random.{kind}({key}{dtype})" + (f" * {values.number}" if values.number != 1 else "")
