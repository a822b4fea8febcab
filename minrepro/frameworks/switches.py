"""Changes that are known to steer a call away from a faulty kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from minrepro.frameworks.base import family_of, is_heavy
from minrepro.model.literals import Value
from minrepro.model.program import Program
from minrepro.model.strides import channels_last_order, dense_strides
from minrepro.model.tensor import Tensor
from minrepro.reduce.tensors import retyped


@dataclass(frozen=True)
class Switch:
    text: str  # what the user would write
    apply: Callable[[Program], Program]
    is_slow: bool = False  # at the original size, its trial may outlast the whole reduction


def _setting(text: str, **settings: Value) -> Switch:
    named = {name.replace("__", "."): value for name, value in settings.items()}
    return Switch(text, lambda program: replace(program, settings={**program.settings, **named}))


def _variable(name: str, value: str) -> Switch:
    return Switch(f"{name}={value}", lambda program: replace(program, env={**program.env, name: value}))


def _xla_flag(flag: str) -> Switch:
    def apply(program: Program) -> Program:
        return replace(program, env={**program.env, "XLA_FLAGS": f"{program.env.get('XLA_FLAGS', '')} {flag}".strip()})

    return Switch(f"XLA_FLAGS={flag}", apply)


def _channels_last(tensor: Tensor) -> Tensor:
    order = channels_last_order(tensor.rank)
    return replace(tensor, strides=dense_strides(tensor.shape, order), offset=0) if tensor.rank in (4, 5) else tensor


def _torch(program: Program, families: set[str]) -> Iterator[Switch]:
    yield Switch(
        "make the inputs contiguous: x.clone(memory_format=torch.contiguous_format)",
        lambda p: p.map_inputs(lambda tensor: replace(tensor, strides=None, offset=0)),
    )
    if not any(map(is_heavy, program.calls)):
        return
    if not program.on_gpu:
        yield _setting("torch.backends.mkldnn.enabled = False", mkldnn__enabled=False)
    elif "attention" in families:
        yield _setting("torch.backends.cuda.enable_cudnn_sdp(False)", sdp__cudnn=False)
        only_math = {"sdp__cudnn": False, "sdp__flash": False, "sdp__mem_efficient": False}
        yield _setting("with torch.nn.attention.sdpa_kernel(SDPBackend.MATH)", **only_math)
    else:
        without_cudnn = _setting("torch.backends.cudnn.enabled = False", cudnn__enabled=False)
        yield replace(without_cudnn, is_slow="rnn" in families)  # it then launches kernels for each time step
    if program.on_gpu and "conv" in families:
        for flag, usual in (("benchmark", False), ("deterministic", False), ("allow_tf32", True)):
            other = not program.settings.get(f"cudnn.{flag}", usual)
            yield _setting(f"torch.backends.cudnn.{flag} = {other}", **{f"cudnn__{flag}": other})
    if families & {"conv", "batch_norm"} and all(tensor.strides is None for tensor in program.inputs.values()):
        yield Switch("x.to(memory_format=torch.channels_last)", lambda p: p.map_inputs(_channels_last))


def switches(framework: str, program: Program, phase: str | None) -> Iterator[Switch]:
    families = {family_of(call) for call in program.calls}
    if framework == "torch":
        yield from _torch(program, families)
    elif framework == "tensorflow" and not program.on_gpu and phase != "trace" and any(map(is_heavy, program.calls)):
        # Both, since the default depends on the processor. One that changes nothing is not tried.
        yield from (_variable("TF_ENABLE_ONEDNN_OPTS", value) for value in "01")
    elif framework == "tensorflow" and program.on_gpu:
        yield from (_variable("TF_CUDNN_USE_AUTOTUNE", "0"), _variable("NVIDIA_TF32_OVERRIDE", "0"))
    elif framework == "jax" and program.on_gpu and phase in ("compile", "run"):
        yield _xla_flag("--xla_gpu_autotune_level=0")
        yield _setting(
            'jax.config.update("jax_default_matmul_precision", "highest")', jax_default_matmul_precision="highest"
        )
    for dtype in dict.fromkeys(tensor.dtype for tensor in program.inputs.values()):
        if dtype in ("float16", "bfloat16", "int8"):
            yield Switch(f"float32 in place of {dtype}", lambda p, old=dtype: retyped(p, old, "float32"))  # type: ignore[misc]
