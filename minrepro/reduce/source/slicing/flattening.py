"""Lays the way to the failing statement out as one straight script.

The functions that only drive the job, such as `main` and `train_epoch`, give way to their bodies. One that a framework
or a transform has called stays as it is, since that context may be what fails.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass

from minrepro.probe.layout import FRAMEWORKS
from minrepro.probe.protocol import TrailFrame
from minrepro.reduce.source.rules.inlining import bindings
from minrepro.reduce.source.slicing.marking import MODULE, mark, mark_in
from minrepro.reduce.source.text import package_of
from minrepro.reduce.source.tree import (
    Replacement,
    Tree,
    code,
    expression,
    last_name,
    parameters,
    rewritten,
    statements,
)

UNKNOWN = "__unknown__"  # the value of a parameter that a launcher has supplied
_TRANSFORMING = (*FRAMEWORKS, "keras", "flax", "equinox", "haiku", "optax")
_LAUNCHERS = ("torch.multiprocessing", "torch.distributed.elastic", "tensorflow.python.platform")
_CONTEXT_DECORATORS = ("torch.utils._contextlib", "torch.amp.autocast_mode", "contextlib")
_EXITS = ("exit", "quit", "_exit")


@dataclass(frozen=True)
class Driver:
    """A frame that can give way to its statements."""

    frame: TrailFrame
    running: ast.stmt
    function: ast.FunctionDef | None  # None for the top level of the script
    call: ast.Call | None = None  # of that function, unless a launcher has made it


def _marked_statement(tree: Tree, number: int) -> ast.stmt | None:
    found = next((node for node in tree.find(ast.stmt) if mark_in(node) == mark(number)), None)
    before = tree.block_of(found)[: tree.block_of(found).index(found)] if found else []
    return next((statement for statement in reversed(before) if not mark_in(statement)), None)


def _is_launched(frame: TrailFrame) -> bool:
    def transforms(module: str) -> bool:
        return package_of(module) in _TRANSFORMING and not module.startswith(_LAUNCHERS)

    return bool(frame["via"]) and not any(map(transforms, frame["via"]))


def _direct_call(tree: Tree, caller: Driver, function: ast.FunctionDef, frame: TrailFrame) -> ast.Call | None:
    """Return the caller's own call of the function. JAX leaves its frames out of a traceback, so the source decides."""
    is_plain = not function.decorator_list and not frame["via"]
    is_in_context = bool(frame["via"]) and set(frame["via"]) <= set(_CONTEXT_DECORATORS)
    is_rebound = any(name.id == function.name and isinstance(name.ctx, ast.Store) for name in tree.find(ast.Name))
    if is_rebound or not (is_plain or is_in_context):
        return None
    return next((call for call in tree.find(ast.Call, caller.running) if last_name(call.func) == function.name), None)


def drivers_of(tree: Tree, frames: Sequence[TrailFrame]) -> list[Driver]:
    """Return the outermost frames, as far as they only drive the job."""
    first = max((number for number, frame in enumerate(frames) if frame["function"] == MODULE), default=0)
    drivers: list[Driver] = []
    for number, frame in enumerate(frames[first:], first):
        running = _marked_statement(tree, number)
        if running is None:
            break
        function = tree.enclosing(running, ast.FunctionDef)
        if function is not None and any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(function)):
            break
        call = _direct_call(tree, drivers[-1], function, frame) if drivers and function else None
        if drivers and call is None and not _is_launched(frame):
            break
        drivers.append(Driver(frame, running, function, call))
    return drivers


def has_loop(tree: Tree, driver: Driver) -> bool:
    """Return whether the driver's running statement is in a loop."""
    return any(isinstance(above, ast.For | ast.While) for above in _path(tree, driver))


def _path(tree: Tree, driver: Driver) -> list[ast.AST]:
    """Return the compound statements around the running one, within its own frame."""
    around = list(tree.ancestors(driver.running))
    return around[: around.index(driver.function or tree.module)]


class Flattener:
    """Makes the straight script. Each loop on the way gets `turns` turns, or stays as written if that is None."""

    def __init__(self, tree: Tree, turns: int | None) -> None:
        self._tree = tree
        self._turns = turns
        self._path: list[ast.AST] = []

    def flattened(self, drivers: Sequence[Driver], failing: list[ast.stmt]) -> list[ast.stmt]:
        """Return the statements of the drivers, with `failing` in place of the innermost running statement."""
        self._path = [above for driver in drivers for above in _path(self._tree, driver)]
        inner = failing
        for driver in reversed(drivers):
            owner = driver.function or self._tree.module
            inner = self._entered(driver, self._cut(owner.body, driver.running, inner, is_repeated=False))
        if drivers[0].function is None:
            return inner
        definitions = [each for each in self._tree.module.body if not _is_main_block(each)]
        return [*self._plain(definitions), *inner]

    def _entered(self, driver: Driver, body: list[ast.stmt]) -> list[ast.stmt]:
        """Put before a function's body the assignments of its parameters, and around it its decorators' contexts."""
        function, call = driver.function, driver.call
        if function is None:
            return body
        owner = self._tree.parents[function]
        names = [parameter.arg for parameter in (*parameters(function), *function.args.kwonlyargs)]
        is_method = isinstance(owner, ast.ClassDef) and bool(names)
        if call is None:
            values = dict.fromkeys(names, UNKNOWN)
            if isinstance(owner, ast.ClassDef) and is_method:
                values[names[0]] = f"{owner.name}()"
            return [*statements("\n".join(f"{name} = {value}" for name, value in values.items())), *body]
        given = bindings(function, call, skipped=is_method)
        if is_method and isinstance(call.func, ast.Attribute) and code(call.func.value) != names[0]:
            given += statements(f"{names[0]} = {code(call.func.value)}")
        contexts = [each if isinstance(each, ast.Call) else ast.Call(each, [], []) for each in function.decorator_list]
        return [*given, *([ast.With([ast.withitem(each) for each in contexts], body)] if contexts else body)]

    def _leaves_the_way(self, node: ast.AST) -> bool:
        """Return whether this statement would leave the way to the failure. In the real run, it did not."""
        if isinstance(node, ast.Break | ast.Continue):
            loop = next(above for above in self._tree.ancestors(node) if isinstance(above, ast.For | ast.While))
            return loop in self._path and self._turns is not None
        is_exit = isinstance(node, ast.Expr) and last_name(node.value) in _EXITS
        return is_exit or isinstance(node, ast.Return | ast.Raise | ast.Assert | ast.Global | ast.Nonlocal)

    def _plain(self, block: Sequence[ast.stmt]) -> list[ast.stmt]:
        """Return statements off the way, without marks and without what would leave the way."""
        edit: dict[ast.AST, Replacement] = {}
        for statement in block:
            scope = self._tree.scope_of(statement)
            for node in self._tree.find(ast.stmt, statement):
                is_own = self._tree.scope_of(node) is scope
                if mark_in(node) or (is_own and self._leaves_the_way(node)):
                    edit[node] = None
                elif isinstance(node, ast.Nonlocal) and self._tree.scope_of(self._tree.scope_of(node)) is scope:
                    edit[node] = ast.Global(node.names)
        return rewritten(ast.Module(list(block), []), edit).body

    def _cut(
        self, block: list[ast.stmt], running: ast.stmt, inner: list[ast.stmt], is_repeated: bool
    ) -> list[ast.stmt]:
        """Return a block up to the running statement. In a loop that is repeated, what follows it stays too."""
        holders = (running, *self._tree.ancestors(running))
        position, holder = next((index, each) for index, each in enumerate(block) if each in holders)
        middle = inner if holder is running else self._opened(holder, running, inner, is_repeated)
        rest = block[position + 1 :] if is_repeated else []
        return [*self._plain(block[:position]), *middle, *self._plain(rest)]

    def _opened(self, holder: ast.stmt, running: ast.stmt, inner: list[ast.stmt], is_repeated: bool) -> list[ast.stmt]:
        """Return what takes the place of a compound statement on the way."""
        tree = self._tree
        inside = [running, *tree.ancestors(running)]
        block = tree.block_of(
            next(each for each in reversed(inside[: inside.index(holder)]) if isinstance(each, ast.stmt))
        )
        is_loop = isinstance(holder, ast.For | ast.While) and block is holder.body
        body = self._cut(block, running, inner, is_repeated or (is_loop and self._turns != 1))
        if isinstance(holder, ast.With):
            return [ast.With(holder.items, body)]
        if isinstance(holder, ast.If) and is_repeated and self._turns is None:
            branches = (body, self._plain(holder.orelse)) if block is holder.body else (self._plain(holder.body), body)
            return [ast.If(holder.test, branches[0] or [ast.Pass()], branches[1])]
        if not is_loop:
            return body
        if self._turns is None:
            loop = rewritten(holder, {})
            loop.body, loop.orelse = body, []  # type: ignore[attr-defined]
            return [loop]
        if isinstance(holder, ast.For):
            body = [*statements(f"{code(holder.target)} = next(iter({code(holder.iter)}))"), *body]
        if self._turns == 1:
            return body
        return [ast.For(ast.Name("_", ast.Store()), expression(f"range({self._turns})"), body, [])]


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and code(statement.test) == "__name__ == '__main__'"


def failing_statement(tree: Tree, running: ast.stmt) -> ast.stmt:
    """Return the running statement as one that can stand at the top level."""
    if isinstance(running, ast.Return) and running.value is not None:
        return ast.Expr(running.value)
    if isinstance(running, ast.If | ast.While):
        return ast.Expr(ast.Call(ast.Name("bool", ast.Load()), [running.test], []))
    if isinstance(running, ast.For):
        return ast.For(running.target, running.iter, [ast.Pass()], [])
    return rewritten(running, dict.fromkeys(filter(mark_in, tree.find(ast.stmt, running))))
