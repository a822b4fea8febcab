"""The global switches that choose TensorFlow's kernels and graph rewrites."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.framework import config

# Present in the options whether or not the user has set them.
_USUAL_OPTIONS = {"disable_model_pruning": False, "disable_meta_optimizer": False}


def kernel_flags() -> tuple[bool, bool]:
    """Return whether determinism and TF32 are on, which is cheap enough to read for every op."""
    return config.is_op_determinism_enabled(), config.tensor_float_32_execution_enabled()


def set_kernel_flags(flags: tuple[bool, bool]) -> None:
    config.enable_op_determinism() if flags[0] else config.disable_op_determinism()
    config.enable_tensor_float_32_execution(flags[1])


def graph_options() -> dict[str, Any]:
    options = tf.config.optimizer.get_experimental_options().items()
    changed = {f"optimizer.{name}": value for name, value in options if value != _USUAL_OPTIONS.get(name)}
    return {**changed, "autoclustering": True} if tf.config.optimizer.get_jit() else changed


def changed(on_gpu: bool, in_graph: bool) -> dict[str, Any]:
    deterministic, tf32 = kernel_flags()
    gpus = tf.config.get_visible_devices("GPU") if on_gpu else []
    switches = {
        "deterministic": deterministic,
        "no_tf32": not tf32,
        "memory_growth": any(tf.config.experimental.get_memory_growth(gpu) for gpu in gpus),
    }
    return {**{name: True for name, is_on in switches.items() if is_on}, **(graph_options() if in_graph else {})}
