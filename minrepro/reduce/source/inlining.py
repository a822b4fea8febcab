"""Passes that flatten: blocks, loops, functions, classes and variables give way to what they hold.

These edits need not keep the script's meaning. A trial says whether they kept the failure.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from minrepro.reduce.source.tree import Edit, Replacement, Tree, body_of, simple, statements

_MAX_LINE = 100
_CALL_METHODS = ("forward", "__call__", "call")


def hoist_blocks(tree: Tree, node: cst.CSTNode) -> Iterator[Edit]:
    """A loop becomes one turn of it."""
    if not isinstance(node, cst.If | cst.With | cst.Try | cst.For | cst.While):
        return
    lines = tree.find(cst.SimpleStatementLine, node)
    jumps: Edit = {line: None for line in lines if _jumps_from(tree, line) is node}
    body = body_of(tree.rewritten(node, jumps))
    if isinstance(outer := tree.parents[node], cst.If):  # an `elif`
        yield {outer: body}
        return
    yield {node: body}
    if isinstance(node, cst.For):
        target, source = tree.code(node.target), tree.code(node.iter)
        first = "0" if source.startswith("range(") else f"next(iter({source}))"
        yield {node: [*statements(f"{target} = {first}"), *body]}
    if isinstance(otherwise := getattr(node, "orelse", None), cst.Else | cst.If):
        yield {node: body_of(otherwise) if isinstance(otherwise, cst.Else) else [otherwise]}


def _jumps_from(tree: Tree, line: cst.CSTNode) -> cst.CSTNode | None:
    if not simple(line, cst.Break) and not simple(line, cst.Continue):
        return None
    return next((above for above in tree.ancestors(line) if isinstance(above, cst.For | cst.While)), None)


def _bindings(tree: Tree, function: cst.FunctionDef, call: cst.Call, skipped: int = 0) -> list[cst.BaseStatement]:
    """Return assignments that give the parameters their values."""
    positional = [*function.params.posonly_params, *function.params.params][skipped:]
    values = {p.name.value: p.default for p in (*positional, *function.params.kwonly_params) if p.default}
    values.update(zip((p.name.value for p in positional), (arg.value for arg in call.args if not arg.keyword)))
    values.update({arg.keyword.value: arg.value for arg in call.args if arg.keyword})
    texts = {name: tree.code(value) for name, value in values.items()}
    return statements("\n".join(f"{name} = {text}" for name, text in texts.items() if name != text))


def _calls(tree: Tree, name: str) -> list[tuple[cst.Call, cst.BaseStatement]]:
    calls = (call for call in tree.find(cst.Call) if isinstance(call.func, cst.Name) and call.func.value == name)
    return [(call, statement) for call in calls if (statement := tree.statement_of(call))]


def inline_functions(tree: Tree, node: cst.CSTNode) -> Iterator[Edit]:
    if not isinstance(node, cst.FunctionDef):
        return
    body, result = body_of(node), "None"
    if returned := simple(body[-1], cst.Return):
        body, result = body[:-1], tree.code(returned.value) if returned.value else "None"
    edit: dict[cst.CSTNode, Replacement] = {node: None}
    for call, statement in _calls(tree, node.name.value):
        is_dropped = result == "None" and isinstance(tree.parents[call], cst.Expr)
        rest = [] if is_dropped else [tree.rewritten(statement, {call: result})]
        edit[statement] = [*_bindings(tree, node, call), *body, *rest]
    if len(edit) > 1:
        yield edit
    elif isinstance(tree.parents[node], cst.Module) and not node.params.params:
        yield {node: [*body, *statements(result)]}


def _member_names(tree: Tree, node: cst.ClassDef, members: Sequence[str]) -> dict[str, str]:
    """Return a top-level name for each member. The method that a call of the object runs is named after the class."""
    names = tree.find(cst.Name)
    taken = {name.value for name in names if tree.is_value(name) or isinstance(tree.parents[name], cst.AssignTarget)}
    unique = {}
    for member in members:
        name = node.name.value.lower() if member in _CALL_METHODS else member
        while name in taken:
            name += "_"
        taken.add(name)
        unique[member] = name
    return unique


def flatten_classes(tree: Tree, node: cst.CSTNode) -> Iterator[Edit]:
    """Flatten a class with one instance: its attributes become variables, and its methods functions."""
    if not isinstance(node, cst.ClassDef) or len(calls := _calls(tree, node.name.value)) != 1:
        return
    call, statement = calls[0]
    methods = {item.name.value: item for item in body_of(node) if isinstance(item, cst.FunctionDef)}
    constructor = methods.pop("__init__", None)
    own = [item for item in tree.find(cst.Attribute, node) if tree.code(item.value) == "self"]
    names = _member_names(tree, node, list(dict.fromkeys([*methods, *(item.attr.value for item in own)])))
    assignment = tree.parents[call]
    holders = {tree.code(call), tree.code(assignment.targets[0].target) if isinstance(assignment, cst.Assign) else ""}
    outside = [
        item for item in tree.find(cst.Attribute) if item.attr.value in names and tree.code(item.value) in holders
    ]
    edit: dict[cst.CSTNode, Replacement] = {item: names[item.attr.value] for item in (*own, *outside)}
    edit[call] = next((names[method] for method in _CALL_METHODS if method in methods), "None")
    for line in tree.find(cst.SimpleStatementLine, node):
        if tree.code(line).lstrip().startswith("super("):
            edit[line] = None
    for name, method in methods.items():
        edit[method.name] = names[name]
        edit.update(dict.fromkeys(method.params.params[:1]))
    setup = [*_bindings(tree, constructor, call, 1), *body_of(tree.rewritten(constructor, edit))] if constructor else []
    functions = [tree.rewritten(method, edit) for method in methods.values()]
    yield {**edit, node: functions, statement: [*setup, tree.rewritten(statement, edit)]}


def inline_variables(tree: Tree, node: cst.CSTNode) -> Iterator[Edit]:
    assignment = simple(node, cst.Assign)
    if not assignment or not isinstance(target := assignment.targets[0].target, cst.Name):
        return
    siblings: list[cst.CSTNode] = list(body_of(tree.parents[node]))
    reads: list[cst.Name] = []
    for later in siblings[siblings.index(node) + 1 :]:
        reads += tree.reads(target.value, later)
        if (again := simple(later, cst.Assign)) and tree.code(again.targets[0].target) == target.value:
            break
    reads, text = reads or tree.reads(target.value), tree.code(assignment.value)
    lines = (tree.enclosing(read, cst.SimpleStatementLine) for read in reads)
    is_short = len(text) <= len(target.value) + 4
    if reads and (is_short or all(len(tree.code(line)) + len(text) <= _MAX_LINE for line in lines if line)):
        yield {**dict.fromkeys(reads, text), node: None}
