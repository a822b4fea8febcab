"""Gets a script past a statement that cannot run here, such as one that reads data which is not at hand."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from minrepro.reduce.source import text
from minrepro.reduce.source.tree import Replacement, Tree, code, rewritten, statements, variables


def _statement_with(tree: Tree, line: str) -> ast.stmt | None:
    starting_so = (each for each in tree.find(ast.stmt) if code(each).partition("\n")[0] == line.strip())
    return next(starting_so, None)


def _bound_by(statement: ast.stmt) -> set[str]:
    """Return the variables that a statement binds itself, and not in a block inside it."""
    targets = [*getattr(statement, "targets", ()), getattr(statement, "target", None)]
    targets += [item.optional_vars for item in getattr(statement, "items", ())]
    return {name for target in targets if target is not None for name in variables(target, ast.Store)}


def _read_by(statement: ast.stmt) -> set[str]:
    """Return the variables that a statement reads itself, and not in a block inside it."""
    if not hasattr(statement, "body"):
        return variables(statement, ast.Load)
    header = [getattr(statement, "iter", None), getattr(statement, "test", None), *getattr(statement, "items", ())]
    return {name for part in header if part is not None for name in variables(part, ast.Load)}


def without_line(source: str, line: str, stand_ins: Mapping[str, str]) -> str | None:
    """Return the script without the statement on this line, and without those that need it.

    Where one of them assigns a variable that has a stand-in, the variable gets that. A loop over data runs once.
    """
    tree = Tree(source)
    broken = _statement_with(tree, line)
    if broken is None:
        return None
    supplies: dict[ast.stmt, list[ast.stmt]] = {}  # what takes the place of each statement that goes
    lost: set[str] = set()
    own = [each for each in tree.find(ast.stmt) if tree.scope_of(each) is tree.scope_of(broken)]
    for statement in own[own.index(broken) :]:
        if statement is not broken and lost.isdisjoint(_read_by(statement)):
            lost -= text.names_defined(statement)
            continue
        supplied = _bound_by(statement) & stand_ins.keys()
        supplies[statement] = statements("\n".join(f"{name} = {stand_ins[name]}" for name in sorted(supplied)))
        lost = (lost | text.names_defined(statement) | _bound_by(statement)) - supplied
    edit: dict[ast.AST, Replacement] = {}
    for statement, lines in reversed(supplies.items()):
        body = rewritten(statement, edit).body if isinstance(statement, ast.For | ast.With) else []
        edit[statement] = [*lines, *(each for each in body if not isinstance(each, ast.Pass))]
    repaired = text.without_orphans(tree.edited(edit), tree.read_counts)
    return text.completed(repaired, frozenset(text.unbound_names(source) | lost))
