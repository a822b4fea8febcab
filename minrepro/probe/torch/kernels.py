"""Records the launches of the user's own Triton kernels, which pass through no mode, with their source."""

from __future__ import annotations

import functools
import inspect
import sys
import textwrap
from types import ModuleType
from typing import Any, Iterator

import torch

from ..frames import hide_probe
from ..layout import KERNEL_LAUNCH
from ..locations import is_users
from ..patching import patch
from .calls import CallTracer
from .hiding import never_compile
from .recorder import Callee

_LAUNCH = Callee(KERNEL_LAUNCH)
_COMPILER_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


def launch(source: str, grid: Any, **arguments: Any) -> None:
    """Lends its parameters' names to the record."""


def _is_users(kernel: Any) -> bool:
    """Inductor's own kernels stand in files too, outside any package."""
    function = kernel.fn
    return is_users(function.__code__.co_filename) and not str(function.__module__).startswith("torch.")


def _definitions(kernel: Any, seen: set[str]) -> Iterator[str]:
    """Yield what the kernel's names mean, and then the kernel."""
    function = kernel.fn
    annotated = [
        word for text in map(str, function.__annotations__.values()) for word in ("tl",) if "constexpr" in text
    ]
    for name in (*annotated, *function.__code__.co_names):
        value = function.__globals__.get(name)
        if name in seen or name not in function.__globals__:
            continue
        seen.add(name)
        if isinstance(value, ModuleType):
            yield f"import {value.__name__}" + (f" as {name}" if name != value.__name__ else "")
        elif isinstance(value, type(kernel)) and _is_users(value):
            yield from _definitions(value, seen)
        elif type(value).__name__ == "constexpr":
            yield f"{name} = triton.language.constexpr({value.value!r})"
        elif hasattr(value, "__module__") and hasattr(value, "__name__"):
            yield f"from {value.__module__} import {value.__name__} as {name}"
    source = textwrap.dedent(inspect.getsource(function))
    yield "@triton.jit\n" + source[source.index(f"def {function.__name__}") :]


@functools.lru_cache(maxsize=1024)
def _source(kernel: Any) -> str:
    return "\n".join(["import triton", *_definitions(kernel, {"triton"})])


def _described(kernel: Any, args: Any, grid: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    given = {**dict(zip(kernel.arg_names, args)), **kwargs}
    defaults = {name: p.default for name, p in inspect.signature(kernel.fn).parameters.items() if name not in given}
    grid = grid({**defaults, **given}) if callable(grid) else grid
    kept = {name: value for name, value in given.items() if name in (*kernel.arg_names, *_COMPILER_OPTIONS)}
    return {"source": _source(kernel), "grid": tuple(grid), **{f"{name}_": value for name, value in kept.items()}}


def record_kernel_launches(tracer: CallTracer) -> None:
    owner = sys.modules["triton.runtime.jit"].JITFunction
    original = owner.run

    @functools.wraps(original)
    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        work, arguments = functools.partial(original, kernel, *args, **kwargs), None
        with tracer.journal.guarded():
            is_launch = not (kwargs.get("warmup") or tracer.thread.busy or torch.compiler.is_compiling())
            if is_launch and _is_users(kernel):
                arguments = _described(kernel, args, kwargs["grid"], kwargs)
        try:
            return work() if arguments is None else tracer.run(work, launch, _LAUNCH, (), arguments)
        except BaseException as error:
            hide_probe(error)
            raise

    never_compile(run)
    patch(owner, "run", run)
