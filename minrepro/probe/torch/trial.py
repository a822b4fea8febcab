"""What a worker needs to run PyTorch scripts one after another."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

import torch

from ..protocol import TensorDescription
from . import settings
from .tensors import TensorKey, describe_tensor, tensor_key

torch.set_warn_always(True)
# Or each fork imports these again, for `backward(gradient)` and for a shape-only run.
importlib.import_module("torch.fx.experimental.symbolic_shapes")
importlib.import_module("torch._dynamo")


def open_device() -> None:
    torch.zeros(1, device="cuda").item()


def enter_thread() -> None:
    """cuDNN plans are cached for each thread. Autograd's own threads last, so backward ops must stay on this one."""
    torch.autograd.set_multithreading_enabled(False)
    with contextlib.suppress(RuntimeError):
        wait()  # binds the device's context to this thread


def wait(value: Any = None) -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def describe(value: Any) -> TensorDescription | None:
    key = tensor_key(value, []) if isinstance(value, torch.Tensor) else None
    return describe_tensor(key) if isinstance(key, TensorKey) else None


def reset() -> None:
    """Restore the settings, or raise if the device is no longer usable."""
    settings.restore()
    if torch.cuda.is_initialized():
        if torch.cuda.memory_reserved() > 1 << 30:
            torch.cuda.empty_cache()
        # A launch that a library got wrong is reported by the next one, once. That must not be the next trial's.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device="cuda")
        torch.ones(1, device="cuda").item()
