"""Records the autograd functions of installed libraries as single calls.

Their kernels (C++ extensions, Triton) pass through neither mode, so `Function.apply` is all there is to see. The
user's own functions are left alone: a script cannot import them, and their ops are recorded one by one.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

import torch

from ..locations import installed_package
from .recorder import Callee

_is_compiling = torch.compiler.is_compiling


@functools.lru_cache(maxsize=1024)
def _callee(function_class: Any) -> Callee | None:
    module, name = sys.modules.get(function_class.__module__), function_class.__name__
    package = installed_package(getattr(module, "__file__", None) or "")
    if package in (None, "torch") or getattr(module, name, None) is not function_class:
        return None
    return Callee(f"{function_class.__module__}.{name}.apply", False, True, False)


def record_library_functions(thread: Any, run: Callable[..., Any], hide: Callable[[Any], None]) -> None:
    original = torch.autograd.Function.apply.__func__

    @functools.wraps(original)
    def apply(function_class: Any, *args: Any, **kwargs: Any) -> Any:
        callee = None if _is_compiling() or thread.busy else _callee(function_class)
        if callee is None:
            return original(function_class, *args, **kwargs)
        return run(original.__get__(function_class), callee, args, kwargs, False)

    hide(apply)
    torch.autograd.Function.apply = classmethod(apply)
