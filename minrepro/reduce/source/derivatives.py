"""Keeps a hand-written derivative linear in its tangents. One that is not may fail in the same words, as nonsense."""

from __future__ import annotations

import ast

from minrepro.reduce.source.tree import Edit, Tree, code, expression, last_name, parameters, variables

_REGISTERS = ("defjvp", "defvjp", "def_jvp", "def_bwd")


def _is_derivative(tree: Tree, function: ast.FunctionDef) -> bool:
    if any(last_name(each) in _REGISTERS for each in function.decorator_list):
        return True
    calls = (call for call in tree.find(ast.Call) if last_name(call) in _REGISTERS and call.args)
    if any(code(call.args[-1]) == function.name for call in calls):
        return True
    decorators = getattr(tree.parents[function], "decorator_list", ())
    is_method = isinstance(tree.parents[function], ast.ClassDef) and function.name in ("backward", "jvp")
    return is_method or any(last_name(each) == "custom_gradient" for each in decorators)


def _tangents(tree: Tree, function: ast.FunctionDef) -> set[str]:
    """Return the last parameter, and the variables that are made from it."""
    names = {parameter.arg for parameter in parameters(function)[-1:]}
    for assignment in tree.find(ast.Assign, function):
        target, value = assignment.targets[0], assignment.value
        is_pairwise = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
        for left, right in zip(target.elts, value.elts) if is_pairwise else [(target, value)]:  # type: ignore[attr-defined]
            if names & variables(right, ast.Load):
                names |= variables(left, ast.Store)
    return names


class Linearity:
    """Knows which expressions of one tree carry a tangent."""

    def __init__(self, tree: Tree) -> None:
        self._carried: dict[ast.AST, set[str]] = {}
        for function in tree.find(ast.FunctionDef):
            names = _tangents(tree, function) if _is_derivative(tree, function) else set()
            for node in tree.find(ast.expr, function) if names else ():
                if names & variables(node, ast.Load):
                    self._carried[node] = names

    def is_kept_by(self, edit: Edit) -> bool:
        """Return whether each expression that carried a tangent is replaced by one that does."""
        for node, new in edit.items():
            if node in self._carried and isinstance(new, str | ast.AST):
                read = variables(expression(new) if isinstance(new, str) else new, ast.Load)
                if self._carried[node].isdisjoint(read):
                    return False
        return True
