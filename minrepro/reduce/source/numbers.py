"""Passes that lower whole numbers: sizes, counts and steps."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from minrepro.reduce.source.tree import Edit, Tree

_SMALL = 8


def _lower(value: int) -> list[str]:
    steps = (1, 2, value // 2, value - value // 4, value - 1 if value <= _SMALL else value - value // 16)
    return [str(step) for step in dict.fromkeys(steps) if 0 < step < value]


def lower_equal_numbers(tree: Tree, node: cst.CSTNode) -> Iterator[Edit]:
    """Equal numbers are often one size, written in each layer that shares it."""
    if isinstance(node, cst.Integer) and node.evaluated_value > 1:
        equal = [other for other in tree.find(cst.Integer) if other.value == node.value]
        if node is equal[-1]:
            for value in _lower(node.evaluated_value):
                yield dict.fromkeys(equal, value)


def lower_numbers(tree: Tree, node: cst.CSTNode) -> Iterator[Edit]:
    if isinstance(node, cst.Integer):
        for value in _lower(node.evaluated_value):
            yield {node: value}
