"""Other ways to run TensorFlow's calls, the most telling first. It chooses oneDNN and cuDNN at its import."""

from __future__ import annotations

from collections.abc import Callable

from minrepro.frameworks.families import is_heavy
from minrepro.frameworks.variants import batch_splits, in_float32, on_gpu, variable, without_region
from minrepro.model.program import Program
from minrepro.model.variant import Variant


def _may_use_onednn(program: Program) -> bool:
    return not program.on_gpu and any(map(is_heavy, program.calls))


_OF_KERNELS = [
    without_region("function", name="outside tf.function", advice="run this part eagerly, outside tf.function"),
    variable("TF_CUDNN_USE_AUTOTUNE", "0", on_gpu),
    variable("NVIDIA_TF32_OVERRIDE", "0", on_gpu),
    *(variable("TF_ENABLE_ONEDNN_OPTS", value, _may_use_onednn) for value in "10"),  # the processor sets the default
]


def variants(batched: Callable[[Program], list[str]], phase: str | None) -> list[Variant]:
    split = "[{tensor}[i : i + {size}] for i in range(0, {tensor}.shape[0], {size})]"
    splits = batch_splits(batched, split, joined="tf.concat({}, 0)")
    return [*(_OF_KERNELS if phase != "trace" else ()), *in_float32("tf.cast({}, tf.float32)"), *splits]
