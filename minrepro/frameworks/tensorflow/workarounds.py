"""Changes that are known to steer a TensorFlow call away from a faulty kernel."""

from __future__ import annotations

from collections.abc import Iterator

from minrepro.frameworks.base import is_heavy
from minrepro.frameworks.workarounds import Workaround, variable, without_regions
from minrepro.model.program import Program


def workarounds(program: Program, phase: str | None) -> Iterator[Workaround]:
    if phase != "trace":
        yield without_regions("outside tf.function", "run this part eagerly, outside tf.function", "function")
    if program.on_gpu:
        yield from (variable("TF_CUDNN_USE_AUTOTUNE", "0"), variable("NVIDIA_TF32_OVERRIDE", "0"))
    elif phase != "trace" and any(map(is_heavy, program.calls)):
        # Both, since the default depends on the processor. One that changes nothing is not tried.
        yield from (variable("TF_ENABLE_ONEDNN_OPTS", value) for value in "10")
