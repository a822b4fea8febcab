"""A script as libcst parses it. Only `modules.py` uses this, for libcst's analysis of scopes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import libcst as cst

# What a node becomes: another node, an expression's source, several statements, or nothing.
Replacement = cst.CSTNode | str | Sequence[cst.CSTNode] | None
Edit = Mapping[cst.CSTNode, Replacement]
_Node = TypeVar("_Node", bound=cst.CSTNode)


class _Index(cst.CSTVisitor):
    def __init__(self) -> None:
        self.parents: dict[cst.CSTNode, cst.CSTNode] = {}
        self.children: dict[cst.CSTNode, list[cst.CSTNode]] = {}
        self._path: list[cst.CSTNode] = []

    def on_visit(self, node: cst.CSTNode) -> bool:
        is_spacing = isinstance(node, cst.BaseParenthesizableWhitespace | cst.TrailingWhitespace | cst.Comma)
        if self._path and not is_spacing:
            self.parents[node] = self._path[-1]
            self.children[self._path[-1]].append(node)
        self.children[node] = []
        self._path.append(node)
        return not is_spacing

    def on_leave(self, original_node: cst.CSTNode) -> None:
        self._path.pop()


class _Editor(cst.CSTTransformer):
    def __init__(self, edit: Edit, above: set[cst.CSTNode]) -> None:
        self._edit = edit
        self._above = above

    def on_visit(self, node: cst.CSTNode) -> bool:
        return node in self._above

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        new = self._edit.get(original_node, updated_node)
        if isinstance(new, str):
            return cst.parse_expression(new if new.isidentifier() else f"({new})")
        if isinstance(new, cst.CSTNode):
            return new
        return cst.FlattenSentinel(new) if new else cst.RemoveFromParent()


def statements(source: str) -> list[cst.BaseStatement]:
    return list(cst.parse_module(source + "\n").body)


class ConcreteTree:
    """A script with each node's parent."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.module = cst.parse_module(source)
        index = _Index()
        self.module.visit(index)
        self.parents, self._children = index.parents, index.children

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def enclosing(self, node: cst.CSTNode, kind: type[_Node]) -> _Node | None:
        return next((above for above in self.ancestors(node) if isinstance(above, kind)), None)

    def find(self, kind: type[_Node], within: cst.CSTNode | None = None) -> list[_Node]:
        """Return the nodes of a kind, in the order of the text."""
        found, waiting = [], [within or self.module]
        while waiting:
            node = waiting.pop()
            found += [node] if isinstance(node, kind) else []
            waiting += reversed(self._children[node])
        return found

    def rewritten(self, node: _Node, edit: Edit) -> _Node:
        """Return `node` with the edits that fall inside it."""
        above = {ancestor for changed in edit for ancestor in self.ancestors(changed)}
        result: Any = node.visit(_Editor(edit, above))
        return result  # type: ignore[no-any-return]
