"""Makes one text of the user's code, in which a mark follows each statement that was running at the failure."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence

from minrepro.probe.protocol import TrailFrame
from minrepro.reduce.source.tree import Replacement, Tree, last_name, statements

MODULE = "<module>"
_API_CALL = "minimize"


def mark(number: int) -> str:
    return f"__frame_{number}__"


def mark_in(statement: ast.AST) -> str | None:
    """Return the mark that this statement is, if it is one."""
    is_name = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Name)
    name = last_name(getattr(statement, "value", None))
    return name if is_name and name.startswith("__frame_") else None


def _running_statement(tree: Tree, frame: TrailFrame) -> ast.stmt | None:
    """Return the innermost statement of the frame's own function that holds its line."""

    def is_running(statement: ast.stmt) -> bool:
        first = min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
        scopes = (above for above in tree.ancestors(statement) if isinstance(above, ast.FunctionDef | ast.ClassDef))
        function = next((scope.name for scope in scopes), MODULE)
        return first <= frame["line"] <= (statement.end_lineno or 0) and function == frame["function"]

    return next(filter(is_running, reversed(tree.find(ast.stmt))), None)


def _without_api_calls(source: str) -> str:
    """Return the source with `f(x)` in the place of each `minimize(f, x, ...)`."""
    tree = Tree(source)
    edit: dict[ast.AST, Replacement] = {}
    for call in tree.find(ast.Call):
        is_ours = tree.is_imported(call.func) and tree.imported[ast.unparse(call.func).split(".")[0]].startswith(
            "minrepro"
        )
        if is_ours and last_name(call) == _API_CALL and call.args:
            edit[call] = ast.Call(call.args[0], call.args[1:], [])
    return tree.edited(edit)


def marked_texts(texts: Mapping[str, str], frames: Sequence[TrailFrame]) -> dict[str, str]:
    """Return the texts with a mark for each frame. One that does not parse is left out."""
    marked = {}
    for file, source in texts.items():
        numbers = [number for number, frame in enumerate(frames) if frame["file"] == file]
        if not numbers:
            marked[file] = source
            continue
        try:
            tree = Tree(source)
        except SyntaxError:
            continue
        running = [(_running_statement(tree, frames[number]), mark(number)) for number in numbers]
        for statement, name in running:
            if statement is not None:
                block = tree.block_of(statement)
                block.insert(block.index(statement) + 1, *statements(name))
        marked[file] = _without_api_calls(tree.edited({}))
    return marked


def without_marks(source: str) -> str:
    tree = Tree(source)
    return tree.edited(dict.fromkeys(filter(mark_in, tree.nodes)))
