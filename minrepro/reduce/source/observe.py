"""Learns from one run of a script which statements ran, where it failed, and what each expression was worth."""

from __future__ import annotations

import ast
import contextlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from minrepro.probe import layout
from minrepro.reduce.source.text import is_import, with_preamble
from minrepro.reduce.source.tree import Tree, code, expression, statements

_COMPUTED = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.BinOp, ast.UnaryOp, ast.IfExp, ast.Compare)
_COLLECTED = (ast.ListComp, ast.DictComp)
_MARK = re.compile(r"\s*__observe__\.value\((\d+), None\)$")


class Value(NamedTuple):
    """The last value of an expression."""

    kind: str  # equal for two arrays of one shape and dtype, and for two objects of one type
    stand_in: str  # empty if it has none

    @property
    def is_array(self) -> bool:
        return self.kind.startswith("array")

    @property
    def is_scalar(self) -> bool:
        return self.is_array and self.kind.endswith(("()", "([])"))


@dataclass
class Seen:
    """What a run has shown of the nodes of one Tree. With no arguments, nothing is known."""

    values: dict[ast.AST, Value] = field(default_factory=dict)
    ran: set[ast.AST] = field(default_factory=set)
    failing: set[ast.AST] = field(default_factory=set)  # the statements of the traceback, and those around them
    traceback: list[ast.AST] = field(default_factory=list)  # its statements alone, the innermost last
    layer_inputs: dict[ast.AST, str] = field(default_factory=dict)  # a stand-in, by the call that makes the layer
    inner_calls: list[str] = field(default_factory=list)  # what a library was calling, in the framework's own terms

    def never_ran(self, statement: ast.AST) -> bool:
        return bool(self.ran) and statement not in self.ran


def _is_observed(tree: Tree, node: ast.AST) -> bool:
    """A function's name and an imported name have no value worth standing in for."""
    if not isinstance(node, (*_COMPUTED, *_COLLECTED)) or not tree.is_value(node) or tree.is_imported(node):
        return False
    parent = tree.parents[node]
    is_callee = isinstance(parent, ast.Call) and parent.func is node
    return not is_callee or isinstance(node, ast.Call)


def _is_marked(tree: Tree, node: ast.AST) -> bool:
    is_declaration = isinstance(node, ast.Global | ast.Nonlocal) or is_import(node)
    return isinstance(node, ast.stmt) and not is_declaration


class _Instrumenter(ast.NodeTransformer):
    """Changes a tree in place, so that it reports each statement before it runs and each value after."""

    def __init__(self, tree: Tree) -> None:
        chosen = (_is_observed(tree, node) or _is_marked(tree, node) for node in tree.nodes)
        self._numbers = {node: number for number, (node, is_chosen) in enumerate(zip(tree.nodes, chosen)) if is_chosen}

    def visit(self, node: ast.AST) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        if node not in self._numbers:
            return node
        if isinstance(node, ast.stmt):
            return [*statements(f"__observe__.value({self._numbers[node]}, None)"), node]
        assert isinstance(node, ast.expr)
        method = "result" if isinstance(node, ast.Call) else "value"
        return ast.Call(expression(f"__observe__.{method}"), [ast.Constant(self._numbers[node]), node], [])


def instrumented(source: str, report: Path) -> str:
    """Return a copy of the script that writes what it sees to the file `report`."""
    tree = Tree(source)
    _Instrumenter(tree).visit(tree.module)
    body = tree.module.body
    [guarded] = statements("try: pass\nexcept BaseException:\n __observe__.failed()\n raise")
    assert isinstance(guarded, ast.Try)
    if body and not is_import(body[-1]):
        guarded.body, body[-1] = [body[-1]], guarded
    runs_eagerly = bool({"torch", "compile"} <= {*tree.read_counts, *tree.imported.values()})
    preamble = [
        f"__import__('sys').path.append({layout.BOOT_FOLDER!r})",
        "__observe__ = __import__('_minrepro_probe.source_observer', fromlist=['_'])"
        f".Observer({str(report)!r}, {runs_eagerly})",
    ]
    return with_preamble(code(tree.module), preamble)


def _statements_at(tree: Tree, ran_text: str, line_numbers: Iterable[int]) -> list[ast.AST]:
    """Return the statements at some lines of the instrumented script. Each follows the line that marks it."""
    lines = ran_text.splitlines()
    found = []
    for number in line_numbers:
        marks = (_MARK.match(line) for line in reversed(lines[:number]))
        if mark := next(filter(None, marks), None):
            found.append(tree.nodes[int(mark[1])])
    return found


def _in_own_terms(tree: Tree, call: str) -> str:
    return re.sub(layout.OBSERVED_VALUE.format(r"(\d+)"), lambda found: f"({code(tree.nodes[int(found[1])])})", call)


def read_report(tree: Tree, report: Path, ran_text: str, failing_lines: Iterable[int]) -> Seen:
    """Read what the instrumented copy of this tree has written. `failing_lines` are those of its traceback."""
    seen = Seen()
    with contextlib.suppress(OSError, ValueError), report.open() as file:  # a signal may cut the last line
        for line in file:
            number, kind, stand_in = json.loads(line)
            if number < 0:
                seen.inner_calls.append(_in_own_terms(tree, stand_in))
            elif kind == layout.LAYER_INPUT:
                seen.layer_inputs[tree.nodes[number]] = stand_in
            elif isinstance(tree.nodes[number], ast.stmt):
                seen.ran.add(tree.nodes[number])
            else:
                seen.values[tree.nodes[number]] = Value(kind, stand_in)
    seen.traceback = _statements_at(tree, ran_text, failing_lines)
    for statement in seen.traceback:
        seen.failing.update([statement, *tree.ancestors(statement)])
    return seen
