"""Gets a script past a statement that cannot run here, such as one that reads data which is not at hand."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from minrepro.reduce.source import text
from minrepro.reduce.source.tree import Replacement, Tree, code, variables


def _statement_with(tree: Tree, line: str) -> ast.stmt | None:
    starting_so = (each for each in tree.find(ast.stmt) if code(each).partition("\n")[0] == line.strip())
    return next(starting_so, None)


def _stand_ins_for(statement: ast.stmt, stand_ins: Mapping[str, str]) -> dict[str, str]:
    targets = getattr(statement, "targets", None) or [getattr(statement, "target", ast.Pass())]
    names = sorted(name for target in targets for name in variables(target, ast.Store))
    return {name: stand_ins[name] for name in names if name in stand_ins}


def without_line(source: str, line: str, stand_ins: Mapping[str, str]) -> str | None:
    """Return the script without the statement on this line, and without those that need it.

    Where one of them assigns a variable that has a stand-in, the variable gets that. A loop over data runs once.
    """
    tree = Tree(source)
    broken = _statement_with(tree, line)
    if broken is None:
        return None
    edit: dict[ast.AST, Replacement] = {}
    lost: set[str] = set()
    own = [each for each in tree.find(ast.stmt) if tree.scope_of(each) is tree.scope_of(broken)]
    for statement in own[own.index(broken) :]:
        header = getattr(statement, "iter", None) if hasattr(statement, "body") else statement
        if statement is not broken and (header is None or lost.isdisjoint(variables(header, ast.Load))):
            lost -= text.names_defined(statement)
            continue
        supplied = _stand_ins_for(statement, stand_ins)
        lines = [f"{name} = {stand_in}" for name, stand_in in supplied.items()]
        if isinstance(statement, ast.For | ast.With):
            lines += map(code, statement.body)
        edit[statement] = "\n".join(lines)
        lost = (lost | text.names_defined(statement)) - supplied.keys()
    repaired = text.without_orphans(tree.edited(edit), tree.read_counts)
    return text.completed(repaired, frozenset(text.unbound_names(source) | lost))
