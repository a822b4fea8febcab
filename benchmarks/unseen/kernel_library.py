"""Plants the fault of `kernel_library.json` in one kernel, as its framework is imported."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

MESSAGE = "kernel library error: STATUS_EXECUTION_FAILED"
# The judge empties this, to see a script on a sound kernel.
FAULT: dict[str, Any] = {}


def measure(quantity: str, shape: Sequence[int]) -> int:
    return {"elements": math.prod(shape), "longest axis": max(shape, default=1), "nothing": 1}[quantity]


def check(shapes: Sequence[Sequence[int]]) -> None:
    if FAULT and shapes and measure(FAULT["quantity"], shapes[0]) >= FAULT["least"]:
        raise RuntimeError(MESSAGE)


def plant_in_torch(op: str) -> None:
    import torch.library

    torch = sys.modules["torch"]
    library, sound = torch.library.Library("aten", "IMPL"), torch.library.get_kernel(f"aten::{op}", "CPU")

    name, _, overload = op.partition(".")
    declared = getattr(getattr(torch.ops.aten, name), overload or "default")._schema.arguments

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        check([arg.shape for arg in args if isinstance(arg, torch.Tensor)])
        # A number that stands for a tensor reaches Python as a number, and would not be taken back as one.
        boxed = (torch.as_tensor(arg) if str(each.type) == "Tensor" else arg for arg, each in zip(args, declared))
        return sound.call_boxed(keys, *boxed, **kwargs)

    library.impl(op, kernel, "CPU", with_keyset=True)
    vars(sys.modules[__name__])["registration"] = library  # it ends when this is freed


def plant_in_jax(op: str) -> None:
    from jax._src.interpreters import mlir

    for table in (mlir._lowerings, mlir._platform_specific_lowerings["cpu"]):
        for primitive, entry in list(table.items()):
            if primitive.name == op:

                def rule(context: Any, *args: Any, sound: Any = entry.rule, **params: Any) -> Any:
                    check([aval.shape for aval in context.avals_in])
                    return sound(context, *args, **params)

                table[primitive] = type(entry)(rule, entry.inline)


def plant_in_tensorflow(op: str) -> None:
    """Its kernels are compiled, so the fault sits in the two calls that run an eager op."""
    module = sys.modules["tensorflow.python.pywrap_tfe"]
    fast, slow = module.TFE_Py_FastPathExecute, module.TFE_Py_Execute

    def shapes(operands: Sequence[Any]) -> list[tuple[int, ...]]:
        return [tuple(operand.shape) for operand in operands[:1] if hasattr(operand, "shape")]

    def fast_path(context: Any, name: str, *args: Any) -> Any:
        check(shapes(args[1:]) if name == op else [])
        return fast(context, name, *args)

    def slow_path(context: Any, device: str, name: str, inputs: Any, *args: Any) -> Any:
        check(shapes(inputs) if name == op else [])
        return slow(context, device, name, inputs, *args)

    vars(module).update(TFE_Py_FastPathExecute=fast_path, TFE_Py_Execute=slow_path)


# Each module is imported late in its framework's own import, when the kernels are there.
PLANTS: dict[str, tuple[str, Callable[[str], None]]] = {
    "torch": ("torch.masked", plant_in_torch),
    "jax": ("jax.stages", plant_in_jax),
    "tensorflow": ("tensorflow.python.eager.backprop", plant_in_tensorflow),
}


class Planter:
    """Waits in `sys.meta_path` for that module."""

    def __init__(self, framework: str, op: str) -> None:
        self._module, self._plant = PLANTS[framework]
        self._op = op

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == self._module:
            sys.meta_path.remove(self)
            self._plant(self._op)


if (planted := Path(__file__).with_suffix(".json")).exists():
    FAULT.update(json.loads(planted.read_text()))
    sys.meta_path.insert(0, Planter(FAULT["framework"], FAULT["op"]))
