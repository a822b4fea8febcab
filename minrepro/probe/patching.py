"""Puts a function of the probe's in the place of another, so that a script can still pickle it."""

from __future__ import annotations

from types import ModuleType
from typing import Any


def patch(owner: Any, name: str, replacement: Any) -> None:
    """Set an attribute of a module or class to a function, a `classmethod` or a `staticmethod`.

    The function is named after that place. A pickler then stores the name, and not the probe's code and state, and a
    process without the probe finds the original there.
    """
    function = getattr(replacement, "__func__", replacement)
    if isinstance(owner, ModuleType):
        function.__module__, function.__qualname__ = owner.__name__, name
    else:
        function.__module__, function.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
    if isinstance(replacement, classmethod):  # the attribute is a bound method, and the function is inside it
        function.__qualname__ += ".__func__"
    setattr(owner, name, replacement)
