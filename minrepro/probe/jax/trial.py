"""What a worker needs to run JAX scripts one after another."""

from __future__ import annotations

from typing import Any

import jax
from jax._src import xla_bridge

from ..protocol import TensorDescription
from . import settings
from .graphs import describe_array


def open_device() -> None:
    jax.numpy.zeros(1).block_until_ready()


def wait(value: Any = None) -> None:
    for leaf in jax.tree_util.tree_leaves(value):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
            leaf.block_until_ready()


def describe(value: Any) -> TensorDescription | None:
    array = describe_array(value)
    return array and {**array, "device": "cpu" if jax.default_backend() == "cpu" else "cuda"}


def reset() -> None:
    """Restore the settings, or raise if the device is no longer usable."""
    settings.restore()
    if xla_bridge.backends_are_initialized():
        jax.device_get(jax.device_put(0))
