"""Reports which lines of a script ran, and what its expressions were worth.

The script loads this file by its path. Each fact is written as it becomes known, since the run may end in a signal.
"""

from __future__ import annotations

import json
import math
import os
import sys
import threading
from typing import Any, Callable

_MAX_ITEMS = 6
_MAX_TEXT = 40


def _torch_tensor(value: Any) -> str:
    torch = sys.modules["torch"]
    arguments = [str(int(size)) for size in value.shape] or ["()"]
    arguments += [f"dtype={value.dtype}"] if value.dtype != torch.float32 else []
    arguments += [f"device={value.device.type!r}"] if value.device.type != "cpu" else []
    arguments += ["requires_grad=True"] if value.requires_grad else []
    text = f"torch.{'ones' if value.is_floating_point() else 'zeros'}({', '.join(arguments)})"
    for name in () if value.is_contiguous() else ("channels_last", "channels_last_3d"):
        if value.is_contiguous(memory_format=getattr(torch, name)):
            return f"{text}.to(memory_format=torch.{name})"
    return text


def _array(alias: str, value: Any) -> str:
    dtype = value.dtype.name
    is_default = dtype == ("float64" if alias == "np" else "float32")
    shape = tuple(int(size) for size in value.shape)
    return f"{alias}.{'ones' if 'float' in dtype else 'zeros'}({shape}{'' if is_default else f', {dtype!r}'})"


def _stand_in(value: Any, depth: int = 0) -> str:
    """Return source for an equal literal, or for a fresh tensor of the same shape, or raise where there is none."""
    kind = type(value)
    if value is None or kind in (bool, int) or (kind is float and math.isfinite(value)):
        return repr(value)
    if kind is str and len(value) <= _MAX_TEXT:
        return repr(value)
    if isinstance(value, (tuple, list)) and len(value) <= _MAX_ITEMS and depth < 2:
        items = "".join(f"{_stand_in(item, depth + 1)}, " for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if "torch" in packages and isinstance(value, sys.modules["torch"].Tensor):
        return _torch_tensor(value)
    if "torch" in packages and kind.__name__ in ("device", "dtype"):
        return repr(str(value)) if kind.__name__ == "device" else str(value)
    for package, alias in (("jax", "jnp"), ("jaxlib", "jnp"), ("tensorflow", "tf"), ("numpy", "np")):
        if package in packages:
            return _array(alias, value)
    raise TypeError(kind)


def _reporter(path: str) -> Callable[[int, str], None]:
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    latest: dict[int, str] = {}

    def report(key: int, text: str) -> None:
        if latest.get(key) != text:
            latest[key] = text
            os.write(descriptor, json.dumps([key, text]).encode() + b"\n")

    return report


def watch_values(path: str) -> Callable[[int, Any], Any]:
    report = _reporter(path)

    def observe(key: int, value: Any) -> Any:
        try:
            text = _stand_in(value)
        except Exception:
            text = ""
        report(key, text)
        return value

    return observe


def watch_lines(path: str) -> None:
    report = _reporter(path)
    script = sys._getframe(1)
    filename = script.f_code.co_filename

    def trace(frame: Any, event: str, _: Any) -> Any:
        if frame.f_code.co_filename != filename:
            return None
        if event == "line":
            report(frame.f_lineno, "")
        return trace

    script.f_trace = trace
    threading.settrace(trace)
    sys.settrace(trace)
