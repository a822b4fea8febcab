"""Makes torch behave as it does with no function mode on the stack.

Two parts of torch look for modes. Dynamo traces through each that it finds, which changes the graph. The Transformer
layers leave their fast path. Dynamo also compiles every frame that it meets after a graph break, ours included.
"""

from __future__ import annotations

import functools
import sys
from collections import deque
from types import FrameType, FunctionType, ModuleType
from typing import Any, Callable, Sequence

import torch

from ..frames import as_if_from
from ..patching import patch

_C = torch._C
_DETOUR = torch.overrides.handle_torch_function.__code__
_USUAL_STACKLEVEL = 3  # of torch.nn.functional's warnings that name the caller


def is_ours(mode: object) -> bool:
    return bool(getattr(mode, "is_minrepros", False))


def function_modes() -> list[Any]:
    return [_C._get_function_stack_at(index) for index in range(_C._len_torch_function_stack())]


def from_its_caller(frame: FrameType | None, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the call, to be made as if the mode had not stood between. `frame` is the one that entered the mode."""
    if frame is not None and frame.f_code is _DETOUR:
        frame = frame.f_back and frame.f_back.f_back
    if frame is None:
        return functools.partial(function, *args, **kwargs)
    call = as_if_from(frame, function, args, kwargs)
    for _ in range(kwargs.get("_stacklevel", 0) - _USUAL_STACKLEVEL if kwargs else 0):
        frame = frame.f_back or frame
        call = as_if_from(frame, call, (), {})
    return call


def without_its_own_dispatch(function: Any) -> Any:
    """Return a copy of a function of `torch.nn.functional` that does not hand itself to a mode. Its calls still go."""
    scope = {**function.__globals__, "has_torch_function": lambda _: False}
    return FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)


def _has_other_overrides(values: Any) -> bool:
    if not all(map(is_ours, function_modes())):
        return bool(_C._has_torch_function(values))
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    try:
        return bool(_C._has_torch_function(values))
    finally:
        for mode in modes:
            _C._push_on_torch_function_stack(mode)


class _Overrides(ModuleType):
    """`torch.overrides`, which keeps our mode from the layers that ask. The compilers must get the real function."""

    @property
    def has_torch_function(self) -> Any:
        is_layer = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.nn.modules.")
        return _has_other_overrides if is_layer else vars(self)["has_torch_function"]

    @has_torch_function.setter
    def has_torch_function(self, replacement: Any) -> None:
        vars(self)["has_torch_function"] = replacement


def hide_from_fast_paths() -> None:
    torch.overrides.__class__ = _Overrides
    never_compile(_has_other_overrides)
    never_compile(vars(_Overrides)["has_torch_function"].fget)


def hide_from_dynamos_trace() -> None:
    """Dynamo's guards still expect the mode, so it stays on the stack and sees what runs between and in the graphs."""
    state = getattr(sys.modules["torch._dynamo.variables.torch_function"], "SymbolicTorchFunctionState", None)
    if state is None:  # an older Dynamo, which ignores modes
        return
    original = state.__init__

    @functools.wraps(original)
    def __init__(self: Any, py_stack: Any, *args: Any, **kwargs: Any) -> None:
        modes = list(py_stack)
        original(self, modes, *args, **kwargs)
        self.mode_stack = deque(variable for variable, mode in zip(self.mode_stack, modes) if not is_ours(mode))

    patch(state, "__init__", __init__)


def never_compile(function: Callable[..., Any], with_callees: bool = True) -> None:
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if with_callees else action.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        frames.skip_code(function.__code__)
