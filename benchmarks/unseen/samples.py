"""Draws samples: `samples.py FAMILY SEED...` writes SEED/train.py and SEED/sample.json into the working folder."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import random
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import kernel_library
import models

Shapes = dict[str, list[tuple[int, ...]]]  # of the first operand, at each call of a kernel
# A fault in these would stop a script from making its inputs, or from starting a backward pass.
_TORCH_PLUMBING = re.compile(r"_$|_\.|like|^new_|copy|clone|empty|zero|fill|scalar|view|^sum$|lift|detach|foreach")
# `add_any` is autodiff's name for the kernel of `add`, so no real fault is in it alone.
_JAX_PLUMBING = re.compile(r"add_any|broadcast_in_dim|convert_element|jit|custom_|scan|remat|call|stop_gradient")
_TENSORFLOW_PLUMBING = re.compile(r"Var|Shape|Fill|Identity|Const|Random|Cast|Like|Pack|Range|Size|Rank|Args|Stitch")
_MODELS_TRIED = 12
_CALL = """import torch

first, args, kwargs = torch.load("arguments.pt", weights_only=False)
{target}(first, *args, **kwargs)
"""


@contextlib.contextmanager
def torch_kernels(seen: Shapes) -> Iterator[None]:
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name, shapes = op.name().removeprefix("aten::"), [a.shape for a in args if isinstance(a, torch.Tensor)]
            if shapes and not op.is_view and not _TORCH_PLUMBING.search(name):
                seen[name].append(tuple(shapes[0]))
            return op(*args, **kwargs or {})

    with Watch():
        yield


@contextlib.contextmanager
def jax_kernels(seen: Shapes) -> Iterator[None]:
    import jax
    from jax._src import core
    from jax._src.interpreters import pxla

    def walk(jaxpr: Any) -> None:
        for equation in jaxpr.eqns:
            if equation.invars and not _JAX_PLUMBING.search(equation.primitive.name):
                seen[equation.primitive.name].append(equation.invars[0].aval.shape)
        for inner in core.subjaxprs(jaxpr):
            walk(inner)

    def watched(closed: Any, *args: Any, **kwargs: Any) -> Any:
        walk(closed.jaxpr)
        return lower(closed, *args, **kwargs)

    lower = pxla.lower_sharding_computation
    jax.clear_caches()
    with mock.patch.object(pxla, "lower_sharding_computation", watched):
        yield


@contextlib.contextmanager
def tensorflow_kernels(seen: Shapes) -> Iterator[None]:
    from tensorflow.python.framework import op_callbacks

    def watch(name: str | bytes, inputs: Any, *_: Any, **__: Any) -> None:
        op, first = os.fsdecode(name), inputs[0] if inputs else None
        if hasattr(first, "numpy") and first.dtype.is_floating and not _TENSORFLOW_PLUMBING.search(op):
            seen[op].append(tuple(first.shape))

    op_callbacks.add_op_callback(watch)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(watch)


_WATCHES = {
    "transformers": ("torch", torch_kernels),
    "flax": ("jax", jax_kernels),
    "keras": ("tensorflow", tensorflow_kernels),
}


def planted(family: str, rng: random.Random, folder: Path) -> dict[str, Any]:
    """Run a model on sound kernels, and choose one of those that it used."""
    framework, watch = _WATCHES[family]
    for tries_left in reversed(range(_MODELS_TRIED)):
        name, script = models.script(family, rng)
        seen: Shapes = defaultdict(list)
        try:
            with watch(seen):
                exec(script, {"__name__": "__main__"})
            break
        except Exception:  # some layers have no second derivative
            if not tries_left:
                raise
    op, quantity = rng.choice(sorted(seen)), rng.choice(["elements", "longest axis", "nothing"])
    largest = max(kernel_library.measure(quantity, shape) for shape in seen[op])
    least = rng.randint(max(largest // 8, 1), max(largest, 1))
    (folder / "train.py").write_text(script)
    return {
        "about": f"{name}; {op}" + (f" with {quantity} >= {least}" if least > 1 else ""),
        "framework": framework,
        "error": kernel_library.MESSAGE,
        "reaches_op": True,
        "fault": {"framework": framework, "op": op, "quantity": quantity, "least": least},
    }


def _target(name: str) -> tuple[str, Callable[..., Any]] | None:
    import torch

    for prefix, root in (("torch", torch), ("torch.Tensor", torch.Tensor)):
        with contextlib.suppress(AttributeError):
            return f"{prefix}.{name}", functools.reduce(getattr, name.split("."), root)
    return None


def _error_in_op(function: Callable[..., Any], arguments: Any) -> tuple[str, bool]:
    """Return the error of a call, and whether the call got past the parsing of its arguments."""
    from torch.overrides import TorchFunctionMode

    class Watch(TorchFunctionMode):
        is_reached = False

        def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            try:
                return op(*args, **kwargs or {})
            except Exception:
                self.is_reached = True
                raise

    try:
        with (watch := Watch()):
            function(arguments[0], *arguments[1], **arguments[2])
    except Exception as error:
        return f"{type(error).__name__}: {error}", watch.is_reached
    return "", False


def error_input(rng: random.Random, folder: Path) -> dict[str, Any]:
    """Take a call that PyTorch's tests expect to fail, and save its arguments for a script to load."""
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    while True:
        info = rng.choice([info for info in op_db if info.error_inputs_func])
        torch.manual_seed(rng.randrange(1 << 30))
        with contextlib.suppress(Exception):  # a few cannot be made on the CPU, or cannot be saved
            target, function = _target(info.name) or ("", print)
            sample = rng.choice(list(info.error_inputs("cpu"))).sample_input
            torch.save((sample.input, sample.args, sample.kwargs), folder / "arguments.pt")
            error, reaches_op = _error_in_op(function, torch.load(folder / "arguments.pt", weights_only=False))
            if target and error:
                (folder / "train.py").write_text(_CALL.format(target=target))
                about = f"{target}: {error.splitlines()[0][:90]}"
                return {"about": about, "framework": "torch", "error": error, "reaches_op": reaches_op}


def main(family: str, *seeds: str) -> None:
    for seed in seeds:
        (folder := Path(seed)).mkdir()
        rng = random.Random(f"sample {seed}")
        sample = error_input(rng, folder) if family == "error_inputs" else planted(family, rng, folder)
        (folder / "sample.json").write_text(json.dumps(sample))


if __name__ == "__main__":
    main(*sys.argv[1:])
