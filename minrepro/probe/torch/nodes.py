"""Finds where a backward pass stopped, when its ops were not watched.

Autograd runs nodes from the newest to the oldest, and frees the saved tensors of each that has run.
"""

from __future__ import annotations

import re
from typing import Any, Iterator

import torch


def _graph(root: Any) -> list[Any]:
    found, waiting = {root: None}, [root]
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in found:
                found[node] = None
                waiting.append(node)
    return list(found)


def _saved(node: Any) -> Iterator[Any]:
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            try:
                saved = getattr(node, name)
            except RuntimeError:  # a list that was freed
                continue
            yield from saved if isinstance(saved, tuple) else (saved,)


def failed_node(loss: Any) -> tuple[str, int] | None:
    """Return the failed node's op and sequence number.

    It is None for a custom function, or if torch hides saved tensors.
    """
    for node in sorted(_graph(loss.grad_fn) if loss.grad_fn else (), key=lambda node: -node._sequence_nr()):
        if any(getattr(saved, "data", None) is not None for saved in _saved(node)):
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                return None
            name = re.sub(r"Backward\d*$", "", type(node).__name__)
            return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\dD)(?=[A-Z])", "_", name).lower(), node._sequence_nr()
    return None
