"""Learns from a run which lines ran and what each expression was worth, and proposes edits from that."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import libcst as cst

from minrepro.probe import layout
from minrepro.reduce.source.text import with_preamble
from minrepro.reduce.source.tree import Edit, Tree

_OBSERVER = str(Path(layout.__file__).with_name("source_observer.py"))
_COMPUTED = (cst.Name, cst.Attribute, cst.Call, cst.Subscript, cst.BinaryOperation, cst.IfExp, cst.Comparison)
_Key = tuple[str, ...]


class _Wrapper(cst.CSTTransformer):
    def __init__(self, numbers: dict[cst.CSTNode, int]) -> None:
        self._numbers = numbers

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if original_node not in self._numbers:
            return updated_node
        number = cst.Integer(str(self._numbers[original_node]))
        return cst.Call(cst.Name("__observe__"), [cst.Arg(number), cst.Arg(updated_node)])


def _is_replaceable(tree: Tree, node: cst.CSTNode) -> bool:
    """A function's name and a call whose result is dropped have no value worth standing in for."""
    if not isinstance(node, _COMPUTED) or not tree.is_value(node):
        return False
    parent = tree.parents[node]
    return not isinstance(parent, cst.Expr) and getattr(parent, "func", None) is not node


def _keys(tree: Tree, node: cst.CSTNode) -> tuple[_Key, _Key]:
    """Return names for an expression that outlast edits around it: with its statement, and without."""
    scopes = (above for above in tree.ancestors(node) if isinstance(above, cst.FunctionDef | cst.ClassDef))
    loose = (*(scope.name.value for scope in scopes), tree.code(node))
    statement = tree.enclosing(node, cst.SimpleStatementLine)
    return (*loose, tree.code(statement) if statement else ""), loose


def _is_tensor(stand_in: str) -> bool:
    return ".ones(" in stand_in or ".zeros(" in stand_in


class StandIns:
    """A stand-in for each expression: a literal, or a fresh tensor of the shape that it last had."""

    def __init__(self) -> None:
        self.last: dict[_Key, str] = {}
        self.varying: set[_Key] = set()

    def _stand_in(self, tree: Tree, node: cst.CSTNode) -> str:
        if not _is_replaceable(tree, node):
            return ""
        exact, loose = _keys(tree, node)
        return self.last.get(exact, self.last.get(loose, ""))

    def replace(self, tree: Tree, node: cst.CSTNode) -> Iterator[Edit]:
        if text := self._stand_in(tree, node):
            yield {node: text}

    def pin_batches(self, tree: Tree, node: cst.CSTNode) -> Iterator[Edit]:
        """An argument whose shape changes between steps keeps its last, so that a late failure comes at once."""
        is_argument = isinstance(node, cst.Name) and isinstance(tree.parents[node], cst.Arg)
        if is_argument and _is_tensor(self._stand_in(tree, node)) and _keys(tree, node)[0] in self.varying:
            yield from self.replace(tree, node)

    def fold_settings(self, tree: Tree, node: cst.CSTNode) -> Iterator[Edit]:
        """Replace all of `args.x` or `config.y` at once, which frees the parser that filled them."""
        if node is not tree.module:
            return
        groups: dict[str, dict[cst.CSTNode, str]] = {}
        for item in tree.find(cst.Attribute):
            text = self._stand_in(tree, item)
            if text and not _is_tensor(text) and _keys(tree, item)[1] not in self.varying:
                groups.setdefault(tree.code(item.value).rpartition(".")[2], {})[item] = text
        yield from groups.values()


class Observer:
    """Runs a copy of the script that reports to a file, and reads that file."""

    def __init__(self, run: Callable[[str], object], report: Path) -> None:
        self._run = run
        self._report = report

    def _facts(self, source: str, function: str) -> Iterator[tuple[int, str]]:
        self._report.write_text("")
        call = f"__import__('runpy').run_path({_OBSERVER!r})[{function!r}]({str(self._report)!r})"
        self._run(with_preamble(source, [f"__observe__ = {call}"]))
        with contextlib.suppress(OSError, ValueError), self._report.open() as file:  # a signal may cut the last line
            for line in file:
                number, text = json.loads(line)
                yield number, text

    def lines(self, tree: Tree) -> set[int]:
        return {line - 1 for line, _ in self._facts(tree.source, "watch_lines")}

    def values(self, tree: Tree) -> StandIns:
        nodes = [node for node in tree.sites if _is_replaceable(tree, node)]
        keys = [_keys(tree, node) for node in nodes]
        source = tree.module.visit(_Wrapper({node: number for number, node in enumerate(nodes)})).code
        values = StandIns()
        for number, text in self._facts(source, "watch_values"):
            for key in keys[number]:
                values.varying |= {key} if values.last.get(key, text) != text else set()
                values.last[key] = text
        return values
