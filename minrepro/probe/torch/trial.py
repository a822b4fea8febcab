"""What a worker needs to run PyTorch scripts one after another."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any
from unittest import mock

import torch

from ..lifetime import EndedEarly
from ..protocol import TensorDescription
from . import compiler_settings, settings
from .tensors import TensorKey, describe_tensor, tensor_key

torch.set_warn_always(True)
# Or each fork imports these again, for `backward(gradient)` and for a shape-only run.
importlib.import_module("torch.fx.experimental.symbolic_shapes")
importlib.import_module("torch._dynamo")
_COMPILER_SETTINGS = compiler_settings.changed()


_orders_before: list[list[int]] = []  # of the attention back ends, before a script set its own
_set_order = getattr(torch._C, "_set_sdp_priority_order", None)


def _set_order_for_one_trial(order: list[int]) -> None:
    _orders_before.append(torch._C._get_sdp_priority_order())
    if _set_order is not None:
        _set_order(order)


torch._C._set_sdp_priority_order = _set_order_for_one_trial


_undo = contextlib.ExitStack()


def no_kernels() -> None:
    """Inductor builds its kernels as it loads the module that it has written."""
    cache = importlib.import_module("torch._inductor.codecache").PyCodeCache
    _undo.enter_context(mock.patch.object(cache, "load_by_key_path", side_effect=EndedEarly))


def load_compiler(for_gpu: bool) -> None:
    """Do in the parent what each worker would spend seconds on at its first compilation."""
    importlib.import_module("torch._inductor.codecache").torch_key()
    if for_gpu:  # no more than Inductor does before its own forks, since none could use a device that is open
        importlib.import_module("torch._inductor.runtime.triton_compat").triton_key()
    else:
        importlib.import_module("torch._inductor.compile_fx")
        importlib.import_module("torch._inductor.cpu_vec_isa").valid_vec_isa_list()


def limit_memory(fraction: float) -> None:
    with contextlib.suppress(RuntimeError):  # the script itself will say that the device does not open
        torch.cuda.set_per_process_memory_fraction(fraction)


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
    _undo.close()
    settings.restore()
    if torch._dynamo.convert_frame.FRAME_COUNTER:  # something was compiled, and the next script has the same lines
        torch._dynamo.reset()
    compiler_settings.reset(_COMPILER_SETTINGS)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    if _orders_before and _set_order is not None:
        _set_order(_orders_before[0])
        _orders_before.clear()
    if torch.cuda.is_initialized():
        limit_memory(1.0)
        if torch.cuda.memory_reserved() > 1 << 28:
            torch.cuda.empty_cache()
        # A launch that a library got wrong is reported by the next one, once. That must not be the next trial's.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device="cuda")
        torch.ones(1, device="cuda").item()
