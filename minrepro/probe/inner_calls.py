"""Spells the calls that a library's layer was making when it failed, in terms of the framework alone."""

from __future__ import annotations

import ast
import contextlib
import inspect
import sys
import textwrap
from types import FrameType, ModuleType
from typing import Any, Iterator, Mapping

from .layout import FRAMEWORKS, OBSERVED_VALUE
from .locations import frames_of, installed_package
from .scene import is_a
from .stand_ins import Speller

_PUBLIC = ("torch.nn.functional", "torch", "jax.numpy", "jax.lax", "jax.nn", "jax", "tensorflow.nn", "tensorflow")
_USUAL_NAMES = {"jax.numpy": "jnp", "tensorflow": "tf", "tensorflow.nn": "tf.nn"}
_MOST_CALLS = 4


def _framework_name(value: Any) -> str | None:
    """Return the public name of one of the framework's own modules, functions, classes or plain layers."""
    if isinstance(value, ModuleType):
        is_frameworks = value.__name__.partition(".")[0] in FRAMEWORKS
        return _USUAL_NAMES.get(value.__name__, value.__name__) if is_frameworks else None
    if is_a(value, "torch.nn", "Module"):
        weight = next(value.parameters(), None)
        moved = "" if weight is None else f".to({weight.device.type!r}, {weight.dtype})"
        is_plain = type(value).__module__.startswith("torch.nn.") and not list(value.children())
        return f"torch.nn.{value!r}{moved}" if is_plain else None
    name = getattr(value, "__name__", "")
    holders = (module for module in _PUBLIC if getattr(sys.modules.get(module), name, None) is value)
    return next((f"{_USUAL_NAMES.get(module, module)}.{name}" for module in holders), None)


class _Respeller(ast.NodeTransformer):
    """Replaces each name of a library's frame by the script's own expression, the framework's name or a stand-in."""

    def __init__(self, frame: FrameType, observed: Mapping[int, Any]) -> None:
        self._frame = frame
        self._numbers = {id(value): number for number, value in observed.items() if hasattr(type(value), "shape")}

    def _spelt(self, node: ast.expr) -> ast.expr | None:
        try:
            code = compile(ast.Expression(node), "<inner call>", "eval")
            value = eval(code, self._frame.f_globals, self._frame.f_locals)
        except Exception:
            return None
        if id(value) in self._numbers:
            return ast.Name(OBSERVED_VALUE.format(self._numbers[id(value)]), ast.Load())
        text = Speller().text(value) or _framework_name(value)
        return None if text is None else ast.parse(text, mode="eval").body

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._spelt(node) or node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        has_call = any(isinstance(part, ast.Call) for part in ast.walk(node))
        return (None if has_call else self._spelt(node)) or self.generic_visit(node)


def _expression_at(frame: FrameType, line: int) -> ast.expr | None:
    """Return what the innermost simple statement on this line computes."""
    lines, first = inspect.getsourcelines(frame.f_code)
    function = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)
    simple = (node for node in ast.walk(function) if isinstance(node, (ast.Assign, ast.Return, ast.Expr)))
    return next((node.value for node in simple if node.lineno <= line <= (node.end_lineno or 0)), None)


def inner_calls(error: BaseException | None, observed: Mapping[int, Any]) -> Iterator[str]:
    """Yield an expression for each of the innermost frames of a library. `observed` holds the script's own values."""
    frames = frames_of(error.__traceback__) if error else []
    packages = [installed_package(frame.f_code.co_filename) for frame, _ in frames]
    of_libraries = [each for each, package in zip(frames, packages) if package not in (None, "jaxlib", *FRAMEWORKS)]
    for frame, line in of_libraries[: -_MOST_CALLS - 1 : -1]:
        with contextlib.suppress(Exception):
            expression = _expression_at(frame, line)
            if expression is not None:
                yield sys.modules["ast"].unparse(_Respeller(frame, observed).visit(expression))  # from Python 3.9 on
