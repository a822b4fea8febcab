"""Changes that are known to steer a PyTorch call away from a faulty kernel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.base import family_of, is_heavy
from minrepro.frameworks.workarounds import Workaround, setting
from minrepro.model.program import Program
from minrepro.model.strides import channels_last_order, dense_strides
from minrepro.model.tensor import Tensor


def _channels_last(tensor: Tensor) -> Tensor:
    order = channels_last_order(tensor.rank)
    return replace(tensor, strides=dense_strides(tensor.shape, order), offset=0) if tensor.rank in (4, 5) else tensor


def workarounds(program: Program) -> Iterator[Workaround]:
    families = {family_of(call) for call in program.calls}
    yield Workaround(
        "make the inputs contiguous: x.clone(memory_format=torch.contiguous_format)",
        lambda p: p.map_inputs(lambda tensor: replace(tensor, strides=None, offset=0)),
    )
    if not any(map(is_heavy, program.calls)):
        return
    if not program.on_gpu:
        yield setting("torch.backends.mkldnn.enabled = False", mkldnn__enabled=False)
    elif "attention" in families:
        yield setting("torch.backends.cuda.enable_cudnn_sdp(False)", sdp__cudnn=False)
        only_math = {"sdp__cudnn": False, "sdp__flash": False, "sdp__mem_efficient": False}
        yield setting("with torch.nn.attention.sdpa_kernel(SDPBackend.MATH)", **only_math)
    else:
        yield setting("torch.backends.cudnn.enabled = False", cudnn__enabled=False)
    if program.on_gpu and "conv" in families:
        for flag, usual in (("benchmark", False), ("deterministic", False), ("allow_tf32", True)):
            other = not program.settings.get(f"cudnn.{flag}", usual)
            yield setting(f"torch.backends.cudnn.{flag} = {other}", **{f"cudnn__{flag}": other})
    if families & {"conv", "batch_norm"} and all(tensor.strides is None for tensor in program.inputs.values()):
        yield Workaround("x.to(memory_format=torch.channels_last)", lambda p: p.map_inputs(_channels_last))
