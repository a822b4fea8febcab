"""Reads from a stack which turn the user's training loop is in. Its own counter says so, and costs nothing to keep."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import traceback
from types import FrameType
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from . import layout
from .locations import format_line, installed_package, is_own
from .protocol import TurnDescription

Stack = Sequence["tuple[FrameType, int]"]  # from the outermost frame in, each with its line
_COUNTS_STEPS = re.compile(r"step|iter|batch|^it$")
_GIVES_BATCHES = re.compile(r"loader|batch|data|(^|_)(ds|dl)$", re.IGNORECASE)
_PASS_ITEMS_ON = ("tqdm", "track", "iter", "list")


class _Loop(NamedTuple):
    location: str
    turn: int | None  # counted from 1; None without a counter
    is_over_steps: bool  # as far as its names tell
    is_over_epochs: bool


@functools.lru_cache(maxsize=64)
def _parsed(filename: str) -> ast.AST | None:
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return None


@functools.lru_cache(maxsize=256)
def _loops_around(filename: str, line: int) -> list[ast.For | ast.While]:
    """Return the loops of the innermost function that hold the line in their body, the outermost first."""
    loops: list[ast.For | ast.While] = []
    tree = _parsed(filename)
    for node in ast.walk(tree) if tree else ():
        is_around = hasattr(node, "end_lineno") and node.lineno <= line <= node.end_lineno  # type: ignore[attr-defined]
        if is_around and isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            loops = []
        elif is_around and isinstance(node, (ast.For, ast.While)) and node.body[0].lineno <= line:
            loops.append(node)
    return loops


def _value(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    """Return the value of a literal, a variable or a plain attribute, and run none of the user's code for it."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return scope.get(node.id)
    if isinstance(node, ast.Attribute):
        try:
            return object.__getattribute__(_value(node.value, scope), "__dict__").get(node.attr)
        except AttributeError:
            return None
    return None


def _counter(target: ast.expr, items: ast.expr) -> tuple[ast.expr, list[ast.expr]] | None:
    """Return the variable that counts a loop's turns, with its start and its stride where those are given."""
    if not isinstance(items, ast.Call):
        return None
    name = getattr(items.func, "id", None) or getattr(items.func, "attr", None)
    args = [*items.args, *(keyword.value for keyword in items.keywords if keyword.arg in ("start", "step"))]
    first = target.elts[0] if isinstance(target, ast.Tuple) and target.elts else None
    if name in ("range", "trange"):
        return target, args[::2] if len(args) > 1 else []
    if name == "count":
        return target, args
    if name == "enumerate" and first:
        return first, args[1:]
    if name == "zip" and first and args:
        return _counter(first, args[0])
    return _counter(target, args[0]) if name in _PASS_ITEMS_ON and args else None


@functools.lru_cache(maxsize=256)
def _names_set_in(loop: ast.For) -> set[str]:
    nodes = (node for statement in loop.body for node in ast.walk(statement))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


@functools.lru_cache(maxsize=256)
def _is_over_steps(loop: ast.For | ast.While) -> bool:
    head = loop.target if isinstance(loop, ast.For) else loop.test
    items = ast.walk(loop.iter) if isinstance(loop, ast.For) else ()
    counters = (getattr(node, "id", "") for node in ast.walk(head))
    sources = (getattr(node, "id", None) or getattr(node, "attr", "") for node in items)
    return any(map(_COUNTS_STEPS.search, counters)) or any(map(_GIVES_BATCHES.search, sources))


def _turn(loop: ast.For | ast.While, scope: Mapping[str, Any]) -> int | None:
    counter = _counter(loop.target, loop.iter) if isinstance(loop, ast.For) else None
    if counter is None or not isinstance(loop, ast.For):
        return None
    variable, given = counter
    if not isinstance(variable, ast.Name) or variable.id in _names_set_in(loop):
        return None
    numbers: list[Any] = [_value(node, scope) for node in given]
    start, stride = [*numbers, *(0, 1)[len(numbers) :]][:2]
    now: Any = scope.get(variable.id)
    if not all(type(number) is int for number in (start, stride, now)) or not stride:
        return None
    return int((now - start) // stride + 1)


def _is_under_a_framework(frame: FrameType) -> bool:
    """Return whether a framework has called this frame, as it does a layer or a function that it traces."""
    callers = (caller for caller, _ in traceback.walk_stack(frame))
    return any(installed_package(caller.f_code.co_filename) in (*layout.FRAMEWORKS, "keras") for caller in callers)


def _loops_of(stack: Stack) -> Iterator[_Loop]:
    for frame, line in stack:
        filename = frame.f_code.co_filename
        loops = _loops_around(filename, line) if is_own(filename) else []
        if loops and _is_under_a_framework(frame):
            return
        for loop in loops:
            scope = {**frame.f_globals, **frame.f_locals}
            is_over_epochs = "epoch" in getattr(getattr(loop, "target", None), "id", "")
            location = str(format_line((filename, loop.lineno)))
            yield _Loop(location, _turn(loop, scope), _is_over_steps(loop), is_over_epochs)


def _of_keras(stack: Stack) -> list[TurnDescription]:
    """Return the epoch and the batch of `fit`, which is then the user's loop."""
    for frame, _ in stack:
        if frame.f_code.co_name == "fit" and installed_package(frame.f_code.co_filename) in ("keras", "tf_keras"):
            scope = frame.f_locals
            counts = {"epoch": scope.get("epoch"), "batch": scope.get("begin_step", scope.get("step"))}
            return [TurnDescription(loop=name, turn=count + 1) for name, count in counts.items() if type(count) is int]
    return []


def turns(stack: Stack) -> list[TurnDescription]:
    """Return the training loop, last, and the loops around it.

    That is the innermost loop whose names speak of steps or batches, or else the outermost that is not over epochs.
    """
    loops = list(_loops_of(stack))
    outermost = next((index for index, loop in enumerate(loops) if not loop.is_over_epochs), len(loops))
    depth = max((index for index, loop in enumerate(loops) if loop.is_over_steps), default=outermost)
    return _of_keras(stack) or [TurnDescription(loop=loop.location, turn=loop.turn) for loop in loops[: depth + 1]]


def turns_here(frame: FrameType) -> list[TurnDescription]:
    return turns(list(traceback.walk_stack(frame))[::-1])
