"""Records the step of an optimizer that has failed as one call, with its state. A healthy step costs nothing."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ..journal import message_of
from ..layout import OPTIMIZER_STATE, OPTIMIZERS, OUT_OF_MEMORY
from ..locations import frames_of, is_own, is_users
from .recorder import Callee, Recorder


def _form(tensor: Any) -> tuple[Any, ...]:
    strides = tensor.stride() if tensor.layout is torch.strided else None
    return (tensor.shape, strides, tensor.dtype, tensor.device)


def _tensor_lists(optimizer: Any, group: dict[str, Any]) -> dict[str, list[Any]]:
    """Return the weights, their gradients and each kind of state, side by side. Of weights alike, one stays."""
    rows: dict[Any, dict[str, Any]] = {}
    for weight in group["params"]:
        if weight.grad is not None:
            state = {k: v for k, v in optimizer.state.get(weight, {}).items() if isinstance(v, torch.Tensor)}
            row = {"params": weight, "grads": weight.grad, **{OPTIMIZER_STATE + k: v for k, v in state.items()}}
            rows.setdefault(tuple(map(_form, row.values())), row)
    names = [name for name in next(iter(rows.values()), ()) if all(name in row for row in rows.values())]
    return {name: [row[name] for row in rows.values()] for name in names}


def _options(kind: type, group: dict[str, Any]) -> dict[str, Any]:
    defaults = {name: parameter.default for name, parameter in inspect.signature(kind).parameters.items()}
    given = {name: value for name, value in group.items() if name in defaults and name != "params"}
    return {name: v for name, v in given.items() if isinstance(v, torch.Tensor) or v != defaults[name]}


def _failed_step(error: BaseException) -> tuple[type, dict[str, Any]] | None:
    """Return the class of torch's whose step has raised the error, and the call's arguments."""
    for frame, _ in reversed(frames_of(error.__traceback__)):
        if is_users(frame.f_code.co_filename):  # a closure or a hook
            return None
        if frame.f_code.co_name == "step" and frame.f_globals.get("__name__", "").startswith(OPTIMIZERS):
            optimizer, group = frame.f_locals["self"], frame.f_locals.get("group")
            kind = next(each for each in type(optimizer).__mro__ if each.__module__.startswith(OPTIMIZERS))
            lists = _tensor_lists(optimizer, group) if group else {}
            return (kind, {**lists, **_options(kind, group)}) if group and lists else None
    return None


def record_failed_step(recorder: Recorder, error: BaseException) -> None:
    """One that ran out of memory needs all its weights, and the op that asked for too much says more."""
    with torch._C.DisableTorchFunction():
        step = None if OUT_OF_MEMORY.search(message_of(error)) else _failed_step(error)
        if step is not None:
            kind, arguments = step
            lines = [(frame.f_code.co_filename, number) for frame, number in frames_of(error.__traceback__)]
            line = next((line for line in reversed(lines) if is_own(line[0])), None)
            record = recorder.begin(kind, Callee(OPTIMIZERS + kind.__name__), (), arguments, parent=0, line=line)
            recorder.journal.raised(record.serial, error)
