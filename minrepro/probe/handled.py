"""Tells an error that the script has dealt with from one that was still on its way out when another was raised."""

from __future__ import annotations

import ast
import linecache

from .locations import frames_of, is_users

_ENDINGS = ("exit", "_exit", "quit", "abort", "fail")


def _gives_up(handler: ast.ExceptHandler) -> bool:
    for node in ast.walk(handler):
        function = node.func if isinstance(node, ast.Call) else None
        if isinstance(node, ast.Raise) or getattr(function, "attr", getattr(function, "id", None)) in _ENDINGS:
            return True
    return False


def was_handled(context: BaseException, error: BaseException) -> bool:
    """Return whether `error` arose in a handler of the user's that would have gone on after `context`."""
    catchers = frames_of(context.__traceback__)[:1]
    lines = [(frame, line) for frame, line in frames_of(error.__traceback__) if catchers and frame is catchers[0][0]]
    if not lines or not is_users(lines[0][0].f_code.co_filename):
        return False
    frame, line = lines[0]
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:  # a notebook's cell, or a file that has been edited since
        return False
    handlers = [node for node in ast.walk(tree) if isinstance(node, ast.ExceptHandler)]
    around = [handler for handler in handlers if handler.lineno <= line <= (handler.end_lineno or 0)]
    return bool(around) and not any(map(_gives_up, around))
