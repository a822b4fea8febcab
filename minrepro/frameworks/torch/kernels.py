"""A launch of the user's own Triton kernel. Its source is the one argument of a Program that is code."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.writer import Writer
from minrepro.model.literals import leaves
from minrepro.model.program import Call, Program
from minrepro.model.size_parameters import SizeParameters
from minrepro.probe.layout import KERNEL_LAUNCH
from minrepro.reduce.program.slots import GROUPINGS, slot_parameters
from minrepro.reduce.source.snippets import smaller_versions

_ACCESS = re.compile(r"[\w.]+\.(load|store|atomic_\w+)")
_MOST_ACCESSES = 16


def is_launch(call: Call) -> bool:
    return call.target == KERNEL_LAUNCH


def _functions(tree: ast.Module) -> list[ast.FunctionDef]:
    return [node for node in tree.body if isinstance(node, ast.FunctionDef)]


def _kernel(source: str) -> ast.FunctionDef | None:
    """The kernel comes after all that it uses."""
    return next(reversed(_functions(ast.parse(source))), None)


def launch_text(writer: Writer, call: Call) -> str:
    source = str(call.get("source"))
    kernel = _kernel(source)
    if source not in writer.sources:
        writer.sources.append(source)
    # The probe put an underscore after each name, since a kernel may have a parameter `grid` of its own.
    args = [replace(arg, name=(arg.name or "_")[:-1]) for arg in call.args if arg.name not in ("source", "grid")]
    for position, parameter in enumerate(kernel.args.args[: len(args)] if kernel else ()):
        if args[position].name != parameter.arg:
            break
        args[position] = replace(args[position], keyword=False)
    return f"{kernel.name if kernel else 'kernel'}[{writer.literal(call.get('grid'))}]({writer.arguments(args)})"


def as_recorded(call: Call) -> Call:
    """Only the compiler's options, such as `num_warps`, can be left out."""
    kernel = _kernel(str(call.get("source")))
    required = {"source", "grid", *(f"{parameter.arg}_" for parameter in (kernel.args.args if kernel else ()))}
    return replace(call, args=tuple(replace(arg, optional=arg.name not in required) for arg in call.args))


def size_parameters(program: Program, call: Call) -> SizeParameters:
    """Nothing checks a kernel's accesses, so a tensor that shrank alone would make a new bug with the same error.

    Equal numbers move only together, and none moves unless the grid is made of the tensors' sizes.
    """
    sizes = {size for name in call.operands for size in program.tensors[name].shape}
    parameters = slot_parameters(program, GROUPINGS[0])
    return parameters if set(leaves(call.get("grid"))) <= {1, *sizes} else replace(parameters, sizes={})


def _without_unused_parameters(call: Call, source: str) -> Call:
    tree = ast.parse(source)
    kernel = _functions(tree)[-1]
    used = {node.id for statement in kernel.body for node in ast.walk(statement) if isinstance(node, ast.Name)}
    pairs = zip(kernel.args.args, [None] * (len(kernel.args.args) - len(kernel.args.defaults)) + kernel.args.defaults)
    kept = [(parameter, default) for parameter, default in pairs if parameter.arg in used]
    unused = [f"{parameter.arg}_" for parameter in kernel.args.args if parameter.arg not in used]
    kernel.args.args, kernel.args.defaults = [p for p, _ in kept], [d for _, d in kept if d is not None]
    return call.without(*unused).with_values(source=ast.unparse(tree))


def _names(node: ast.AST, kind: type[ast.expr_context]) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, kind)}


def _leading_to(access: ast.Call, body: list[ast.stmt], needed: set[str]) -> list[ast.stmt]:
    """Return the statements that compute an access's operands, and then the access. `needed` gains what they read."""
    end = next(index for index, statement in enumerate(body) if access in ast.walk(statement))
    holder = body[end]
    if isinstance(holder, ast.For | ast.If) and any(access in ast.walk(statement) for statement in holder.body):
        holder.body, holder.orelse = _leading_to(access, holder.body, needed), []
    elif not isinstance(holder, ast.For | ast.If | ast.While):
        holder = ast.Expr(access)
    kept: list[ast.stmt] = [holder]
    needed |= _names(holder, ast.Load)
    for statement in reversed(body[:end]):
        if _names(statement, ast.Store) & needed:
            needed |= _names(statement, ast.Load)
            kept.insert(0, statement)
    return kept


def _single_accesses(source: str) -> Iterator[str]:
    """Yield the kernel cut down to one of its loads or stores. An unused load stays only if it is volatile."""
    for number in range(_MOST_ACCESSES):
        tree = ast.parse(source)
        kernel = _functions(tree)[-1]
        calls = (node for node in ast.walk(kernel) if isinstance(node, ast.Call))
        accesses = sorted(
            (call for call in calls if _ACCESS.fullmatch(ast.unparse(call.func))), key=lambda call: call.lineno
        )
        if number >= len(accesses):
            return
        access = accesses[number]
        if ast.unparse(access.func).endswith("load"):
            access.keywords = [
                *(k for k in access.keywords if k.arg != "volatile"),
                ast.keyword("volatile", ast.Constant(True)),
            ]
        elif len(access.args) > 1:
            access.args[1] = ast.Constant(0)
        kernel.body = _leading_to(access, kernel.body, set())
        yield ast.unparse(ast.fix_missing_locations(tree))


def _undefined(source: str) -> set[str]:
    """Return the names that are read and never set. A kernel that has gained one would not compile."""
    tree = ast.parse(source)
    parameters = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    return _names(tree, ast.Load) - _names(tree, ast.Store) - parameters - {each.name for each in _functions(tree)}


def smaller_kernels(program: Program, index: int) -> Iterator[Program]:
    call = program.calls[index]
    whole = str(call.get("source"))
    for source in itertools.chain(_single_accesses(whole), smaller_versions(whole)):
        if re.search(r"^@triton\.jit\ndef ", source, re.MULTILINE) and _undefined(source) <= _undefined(whole):
            yield program.with_call(index, _without_unused_parameters(call, source))
