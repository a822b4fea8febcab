"""The global flags that choose PyTorch's kernels."""

from __future__ import annotations

from typing import Any, Callable

import torch

_C = torch._C
# Setting -> the stem of its getter and setter in torch._C. These are far cheaper than the torch.backends properties.
_FLAGS = {
    "cudnn.enabled": "cudnn_enabled",
    "cudnn.benchmark": "cudnn_benchmark",
    "cudnn.deterministic": "cudnn_deterministic",
    "cudnn.allow_tf32": "cudnn_allow_tf32",
    "mkldnn.enabled": "mkldnn_enabled",
    "matmul.precision": "float32_matmul_precision",
    "matmul.fp16_reduction": "cublas_allow_fp16_reduced_precision_reduction",
    "matmul.bf16_reduction": "cublas_allow_bf16_reduced_precision_reduction",
}
_ACCESSORS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    **{name: (getattr(_C, "_get_" + stem), getattr(_C, "_set_" + stem)) for name, stem in _FLAGS.items()},
    **{
        f"sdp.{kind}": (getattr(_C, f"_get_{kind}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{kind}"))
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
    "deterministic": (
        lambda: _C._get_deterministic_algorithms() and not _C._get_deterministic_algorithms_warn_only(),
        _C._set_deterministic_algorithms,
    ),
    "anomaly": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "threads": (torch.get_num_threads, torch.set_num_threads),
}


def _read(getter: Callable[[], Any]) -> Any:
    try:
        return getter()
    except RuntimeError:  # the older TF32 flags refuse to answer once the newer ones were used
        return None


def snapshot() -> tuple[Any, ...]:
    return tuple([_read(getter) for getter, _ in _ACCESSORS.values()])


DEFAULTS = snapshot()


def changed(flags: tuple[Any, ...]) -> dict[str, Any]:
    pairs = zip(_ACCESSORS, flags, DEFAULTS)
    return {name: now[0] if isinstance(now, tuple) else now for name, now, usual in pairs if now not in (usual, None)}


def restore() -> None:
    for (_, setter), now, usual in zip(_ACCESSORS.values(), snapshot(), DEFAULTS):
        if now != usual:
            setter(*usual) if isinstance(usual, tuple) else setter(usual)
