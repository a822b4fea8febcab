"""Reads the `torch.func` transforms that a call runs under, from the stack of interpreters that torch keeps."""

from __future__ import annotations

from typing import Any

import torch

from .contexts import Context

_functorch = torch._C._functorch


def _context(interpreter: Any) -> Context:
    kind = interpreter.key().name.lower()
    if kind != "vmap":
        return kind, interpreter.level(), ()
    vmap = _functorch.CVmapInterpreterPtr(interpreter)
    randomness, size = vmap.randomness().name.lower(), vmap.batchSize()
    options: list[tuple[str, Any]] = [("batch_size", size)] if type(size) is int else []
    if randomness != "error":
        options.append(("randomness", randomness))
    return kind, interpreter.level(), tuple(options)


def active() -> tuple[Context, ...]:
    """Return the transforms, outermost first. The number of each is its level."""
    if _functorch.peek_interpreter_stack() is None:
        return ()
    return tuple(map(_context, _functorch.get_interpreter_stack()))


def levels_of(tensor: Any) -> tuple[int, ...]:
    """Return the levels of the transforms that follow a tensor. Each has put a wrapper around it."""
    levels = []
    while _functorch.is_functorch_wrapped_tensor(tensor):
        levels.append(_functorch.maybe_get_level(tensor))
        tensor = _functorch.get_unwrapped(tensor)
    return tuple(levels)
