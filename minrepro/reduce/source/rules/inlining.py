"""Rules that flatten: blocks, loops, functions and variables give way to what they hold."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from minrepro.reduce.source.observe import Seen
from minrepro.reduce.source.rules.proposal import EVEN, LIKELY, SURE, UNLIKELY, Proposal
from minrepro.reduce.source.tree import Replacement, Tree, code, last_name, parameters, rewritten, statements, variables

MAX_LINE = 110
_SHORT = 12  # characters of a value that may be repeated


def _without_jumps(tree: Tree, loop: ast.For | ast.While) -> list[ast.stmt]:
    jumps = [*tree.find(ast.Break, loop), *tree.find(ast.Continue, loop)]

    def leaves_this_loop(jump: ast.AST) -> bool:
        return next(above for above in tree.ancestors(jump) if isinstance(above, ast.For | ast.While)) is loop

    return rewritten(loop, dict.fromkeys(filter(leaves_this_loop, jumps))).body


def _last_turn(tree: Tree, loop: ast.For, seen: Seen) -> list[str] | None:
    """Return assignments that give the loop's variables their last values, if each that is read has a stand-in."""
    lines = []
    for name in sorted(variables(loop.target, ast.Store)):
        reads = tree.reads(name, loop.body)
        stand_ins = [seen.values[read].stand_in for read in reads if read in seen.values]
        if stand_ins and not stand_ins[0]:
            return None
        if reads:
            lines.append(f"{name} = {stand_ins[0] if stand_ins else 0}")
    return lines


def hoist_blocks(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Replace a compound statement by one of its blocks. A loop becomes one turn of it."""
    if isinstance(node, ast.If):
        for label, block in (("then", node.body), ("else", node.orelse)):
            if block:
                yield Proposal({node: block}, UNLIKELY if seen.never_ran(block[0]) else LIKELY, label)
    elif isinstance(node, ast.With | ast.Try):
        yield Proposal({node: node.body}, EVEN if isinstance(node, ast.With) else LIKELY)
    elif isinstance(node, ast.While):
        yield Proposal({node: _without_jumps(tree, node)}, EVEN)
    elif isinstance(node, ast.For):
        body = _without_jumps(tree, node)
        if (last := _last_turn(tree, node, seen)) is not None:
            yield Proposal({node: [*statements("\n".join(last)), *body]}, EVEN, "last turn")
        if last_name(node.iter) != "range":
            is_listed = isinstance(node.iter, ast.Tuple | ast.List)
            items = map(code, getattr(node.iter, "elts", ())) if is_listed else [f"next(iter({code(node.iter)}))"]
            for item in items:
                yield Proposal({node: [*statements(f"{code(node.target)} = {item}"), *body]}, UNLIKELY, item)


def bindings(function: ast.FunctionDef, call: ast.Call, skipped: int = 0) -> list[ast.stmt]:
    """Return assignments that give the parameters, less the `skipped` first ones, the values of this call."""
    names = [parameter.arg for parameter in parameters(function)]
    values = dict(zip(reversed(names), reversed(function.args.defaults)))
    keyword_defaults = zip(function.args.kwonlyargs, function.args.kw_defaults)
    values.update({parameter.arg: default for parameter, default in keyword_defaults if default})
    values.update(zip(names[skipped:], (each for each in call.args if not isinstance(each, ast.Starred))))
    values.update({keyword.arg: keyword.value for keyword in call.keywords if keyword.arg})
    texts = {name: code(value) for name, value in values.items()}
    return statements("\n".join(f"{name} = {text}" for name, text in texts.items() if name != text))


def calls_of(tree: Tree, name: str) -> list[ast.Call]:
    return [call for call in tree.find(ast.Call) if isinstance(call.func, ast.Name) and call.func.id == name]


def inline_functions(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Put a function's body in the place of each call of it."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Lambda):
        given = zip(parameters(node.func), node.args)
        reads = {read: value for parameter, value in given for read in tree.reads(parameter.arg, [node.func.body])}
        holder = rewritten(node.func, reads)
        yield Proposal({node: holder.body}, SURE)
    if not isinstance(node, ast.FunctionDef) or not (calls := calls_of(tree, node.name)):
        return
    body, result = node.body, "None"
    if isinstance(last := body[-1], ast.Return):
        body = body[:-1]
        result = code(last.value) if last.value else "None"
    edit: dict[ast.AST, Replacement] = {node: None}
    for call in calls:
        statement = tree.statement_of(call)
        assert statement is not None
        has_no_result = result == "None" and isinstance(tree.parents[call], ast.Expr)
        rest = [] if has_no_result else [rewritten(statement, {call: result})]
        edit[statement] = [*bindings(node, call), *body, *rest]
    yield Proposal(edit, UNLIKELY if node.decorator_list else LIKELY)


def spread_arguments(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Write `f(a, b)` for `f(*(a, b))`, so that each argument can go with its parameter."""
    if isinstance(node, ast.Starred) and isinstance(node.value, ast.Tuple | ast.List):
        yield Proposal({node: node.value.elts}, SURE)


def _fits(tree: Tree, read: ast.AST, text: str) -> bool:
    statement = tree.statement_of(read)
    lines = code(statement).splitlines() if statement else []
    return max(map(len, lines), default=0) + len(text) - len(code(read)) <= MAX_LINE


def as_lambda(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Put a function that only returns an expression in the one place where it is used."""
    if not isinstance(node, ast.FunctionDef) or isinstance(tree.parents[node], ast.ClassDef) or node.decorator_list:
        return
    reads = tree.reads(node.name, [tree.module])
    if len(node.body) == 1 and len(reads) == 1 and isinstance(node.body[0], ast.Return) and node.body[0].value:
        function = ast.Lambda(node.args, node.body[0].value)
        if _fits(tree, reads[0], code(function)):
            yield Proposal({node: None, reads[0]: function}, SURE)


def inline_variables(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Put a variable's value in the places where it is read."""
    if not isinstance(node, ast.Assign) or not isinstance(target := node.targets[0], ast.Name):
        return
    block = tree.block_of(node)
    reads: list[ast.Name] = []
    for later in block[block.index(node) + 1 :]:
        reads += tree.reads(target.id, [later])
        if isinstance(later, ast.Assign) and target.id in variables(later, ast.Store):
            break
    is_assigned_once = sum(name.id == target.id and type(name.ctx) is ast.Store for name in tree.find(ast.Name)) == 1
    if is_assigned_once:
        reads = tree.reads(target.id, [tree.module])
    text = code(node.value)
    if not reads or not (len(text) <= _SHORT or all(_fits(tree, read, text) for read in reads)):
        return
    is_plain = isinstance(node.value, ast.Constant | ast.Name)
    stays_in_place = all(tree.scope_of(read) is tree.scope_of(node) for read in reads)
    chance = UNLIKELY
    if is_plain or len(reads) == 1:
        chance = SURE if is_plain or stays_in_place else EVEN
    yield Proposal({**dict.fromkeys(reads, text), node: None}, chance)
