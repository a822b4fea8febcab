"""Changes that may take a failure away: the candidates for its control.

Equal error text does not make two scripts one bug, since nonsense often fails in the same words. So a smaller script
counts only if it passes under the very change that makes the user's code pass. A change is therefore described by
names, and can be made again to whatever is left of the script.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from minrepro.reduce.source.observe import Seen
from minrepro.reduce.source.text import after_imports, completed, is_import, unbound_names
from minrepro.reduce.source.tree import Edit, Replacement, Tree, code, first_name, last_name

_DIFFERENTIATES = re.compile(r"(filter_)?(value_and_)?grad(_and_value)?|jac(fwd|rev|obian)|hessian")
_MAPS = re.compile(r"(filter_)?[vp]map|vectorized_map")
_WRAPS = re.compile(
    r"(filter_)?(p?jit|checkpoint|remat|shard_map)|compile|script|function|fully_shard|checkpoint_wrapper|F?SDP|DDP"
    r"|\w*DataParallel|make_graphed_callables|recompute_grad|weight_norm|spectral_norm"
)
_CONSTRAINS = re.compile(r"with_sharding_constraint|device_put|reshard")
_MANAGES = re.compile(r"autocast|no_grad|inference_mode|sdpa_kernel|flags|graph|stream|device|\w*mesh|\w+_precision")
_SETS_UP = re.compile(r"update|use_\w+|set_(?!seed|random)\w+|enable_\w+|mark_\w+")
_ONLY_ON_GPU = ("torch.cuda.set_device", "torch.cuda.synchronize")
_CHECKS = ("check_vma", "check_rep")  # of shard_map, in newer and older releases
_LEAST_LIMIT = 16
_HALVES = ("float16", "bfloat16", "half")


@dataclass(frozen=True)
class Change:
    """One named change to a script."""

    name: str  # completes "It passes ..."
    edit: Callable[[Tree], Edit]  # empty where the script has nothing to change
    is_workaround: bool = True  # False where it leaves out work that the user wants done
    tests_failing_call: bool = True  # False where that call is not made at all
    code: str | None = None  # a line that makes the change, for the user to paste

    def applies_to(self, source: str) -> bool:
        return bool(self.edit(Tree(source)))

    def applied(self, source: str) -> str | None:
        tree = Tree(source)
        edit = self.edit(tree)
        try:
            return completed(tree.edited(edit), frozenset(unbound_names(source))) if edit else None
        except SyntaxError:  # the script spells something in a way that the change cannot take
            return None


def _calls(tree: Tree, name: str) -> list[ast.Call]:
    return [call for call in tree.find(ast.Call) if _callee(call) == name]


def _callee(call: ast.Call) -> str:
    """Return the name of the function that is called, and nothing for the call of what another call has returned."""
    return "" if isinstance(call.func, ast.Call) else last_name(call)


def _decorators(tree: Tree) -> list[ast.expr]:
    return [each for node in tree.nodes for each in getattr(node, "decorator_list", ())]


def _keywords(tree: Tree, callee: str, name: str) -> list[ast.keyword]:
    return [keyword for call in _calls(tree, callee) for keyword in call.keywords if keyword.arg == name]


def _without_keyword(tree: Tree, callee: str, name: str) -> Edit:
    return dict.fromkeys(_keywords(tree, callee, name))


def _with_keyword(tree: Tree, callee: str, name: str, value: str) -> Edit:
    return {keyword.value: value for keyword in _keywords(tree, callee, name)}


def _with_check_off(tree: Tree, name: str) -> Edit:
    calls = _calls(tree, "shard_map")
    off = ast.keyword(name, ast.Constant(False))
    unset = (call for call in calls if all(keyword.arg != name for keyword in call.keywords))
    return {call: ast.Call(call.func, call.args, [*call.keywords, off]) for call in unset}


def _of_keywords(call: ast.Call) -> Iterator[Change]:
    callee = _callee(call)
    for keyword in (each for each in call.keywords if each.arg):
        name, value = str(keyword.arg), keyword.value
        if isinstance(value, ast.Constant) and isinstance(value.value, bool):
            other = str(not value.value)
            flipped = functools.partial(_with_keyword, callee=callee, name=name, value=other)
            yield Change(f"with {name}={other} in {callee}", flipped)
        else:
            yield Change(f"without {name} in {callee}", functools.partial(_without_keyword, callee=callee, name=name))


def _unwrapped(tree: Tree, name: str) -> Edit:
    """Call the function itself, wherever a transform of this name is applied to it."""
    decorators = [each for each in _decorators(tree) if last_name(each) == name]
    edit: dict[ast.AST, Replacement] = dict.fromkeys(decorators)
    for call in (each for each in _calls(tree, name) if each not in decorators):
        parent = tree.parents[call]
        calls_at_once = name == "checkpoint" and len(call.args) > 1
        if isinstance(parent, ast.Expr) and not calls_at_once:  # it changes a model in place
            edit[parent] = None
        elif call.args:
            edit[call] = ast.Call(call.args[0], call.args[1:], []) if calls_at_once else call.args[0]
    return edit


def _first_example(tree: Tree, name: str) -> Edit:
    """Call the function on the first item of each mapped argument."""
    edit: dict[ast.AST, Replacement] = {}
    for call in (each for each in _calls(tree, name) if each.args):
        given = [*call.args[1:2], *(each.value for each in call.keywords if each.arg in ("in_axes", "in_dims"))]
        axes = [code(axis) for axis in getattr(given[0], "elts", ())] if given else []
        use = tree.parents[call]
        is_called_here = isinstance(use, ast.Call) and use.func is call
        if isinstance(use, ast.Call) and is_called_here and not any(isinstance(arg, ast.Starred) for arg in use.args):
            items = map(_first_item, map(code, use.args), axes or ["0"] * len(use.args))
            edit[use] = f"({code(call.args[0])})({', '.join(items)})"
        else:
            items = map(_first_item, (f"xs[{position}]" for position in range(len(axes))), axes)
            edit[call] = f"lambda *xs: ({code(call.args[0])})({', '.join(items) or '*[x[0] for x in xs]'})"
    return edit


def _first_item(argument: str, axis: str) -> str:
    return f"({argument})[{':, ' * int(axis)}0]" if axis.isdigit() else argument


def _outside(tree: Tree, name: str) -> Edit:
    edit: dict[ast.AST, Replacement] = {}
    for block in tree.find(ast.With):
        items = [item for item in block.items if last_name(item.context_expr) == name]
        if items:
            edit.update({block: block.body} if items == block.items else dict.fromkeys(items))
    return edit


def _setting(tree: Tree, statement: ast.stmt) -> str | None:
    """Return a name for a statement that changes how the framework works from there on."""
    if isinstance(statement, ast.Assign) and first_name(statement.targets[0]) in tree.imported:
        return code(statement.targets[0])
    call = statement.value if isinstance(statement, ast.Expr) else None
    if not isinstance(call, ast.Call) or not tree.is_imported(call.func) or not _SETS_UP.fullmatch(_callee(call)):
        return None
    option = [code(each) for each in call.args[:1] if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    return f"{_callee(call)}({', '.join([*option, '...'])})"


def _without_setting(tree: Tree, name: str) -> Edit:
    return dict.fromkeys(each for each in tree.find(ast.stmt) if _setting(tree, each) == name)


def _out_of_place(tree: Tree) -> Edit:
    edit: dict[ast.AST, Replacement] = {}
    for node in tree.find(ast.AugAssign):
        edit[node] = f"{code(node.target)} = {code(ast.BinOp(node.target, node.op, node.value))}"
    for call in tree.find(ast.Call):
        if isinstance(call.func, ast.Attribute) and re.fullmatch(r"(?!requires_grad)[a-z]\w*[a-z]_", call.func.attr):
            edit[call.func] = ast.Attribute(call.func.value, call.func.attr[:-1], ast.Load())
    return edit


def _in_float32(tree: Tree) -> Edit:
    edit: dict[ast.AST, Replacement] = {}
    for node in tree.nodes:
        if isinstance(node, ast.Attribute) and node.attr in _HALVES:
            is_method = getattr(tree.parents[node], "func", None) is node and not tree.is_imported(node)
            edit[node] = ast.Attribute(node.value, "float" if is_method else "float32", ast.Load())
        elif isinstance(node, ast.Constant) and str(node.value).removeprefix("mixed_") in _HALVES:
            edit[node] = "'float32'"
    return edit


def on_device(tree: Tree, device: str) -> Edit:
    """Put the expression device wherever a PyTorch script names the GPU."""
    named = (node for node in tree.find(ast.Constant) if re.fullmatch(r"cuda(:\d+)?", str(node.value)))
    edit: dict[ast.AST, Replacement] = dict.fromkeys(named, device)
    for call in _calls(tree, "cuda"):
        if isinstance(call.func, ast.Attribute):
            edit[call] = f"({code(call.func.value)}).to({device})"
    return edit


def on_cpu(tree: Tree) -> Edit:
    """Keep a PyTorch script off the GPU: its tensors, its process group and its choice of a device."""
    edit: dict[ast.AST, Replacement] = dict(on_device(tree, "'cpu'"))
    if edit:
        edit.update(dict.fromkeys((node for node in tree.find(ast.Constant) if node.value == "nccl"), "'gloo'"))
        edit.update(dict.fromkeys(line for line in tree.find(ast.Expr) if _callee_path(line) in _ONLY_ON_GPU))
    return edit


def _callee_path(line: ast.Expr) -> str:
    return code(line.value.func) if isinstance(line.value, ast.Call) else ""


def _without_jvp(tree: Tree) -> Edit:
    """Call the function on the primals, and give its result for the tangent too."""
    calls = (call for call in _calls(tree, "jvp") if len(call.args) > 1)
    return {call: f"(({code(call.args[0])})(*{code(call.args[1])}),) * 2" for call in calls}


def _without_linearize(tree: Tree) -> Edit:
    """Call the function on the primals, and give the function itself for its linear map."""
    calls = (call for call in _calls(tree, "linearize") if len(call.args) > 1)
    return {
        call: f"(({code(call.args[0])})({', '.join(map(code, call.args[1:]))}), {code(call.args[0])})" for call in calls
    }


def _one_turn(tree: Tree) -> Edit:
    loops = (loop for loop in tree.find(ast.For) if last_name(loop.iter) == "range" and code(loop.iter) != "range(1)")
    return {loop.iter: "range(1)" for loop in loops}


def _without_backward(tree: Tree) -> Edit:
    methods = (call for call in _calls(tree, "backward") if isinstance(call.func, ast.Attribute))
    return {call: getattr(call.func, "value", None) for call in methods}


def switched(name: str, line: str) -> Change:
    """Return the change that adds a line after the imports."""

    def edit(tree: Tree) -> Edit:
        head, _ = after_imports(tree.source)
        imports = [each for each in tree.module.body if is_import(each) and code(each) in head]
        return {imports[-1]: f"{code(imports[-1])}\n{line}"} if imports else {}

    return Change(name, edit, code=line)


def _bypassed(tree: Tree, name: str) -> Edit:
    return {call: call.args[0] for call in _calls(tree, name) if call.args}


def bypasses(tree: Tree, seen: Seen) -> list[Change]:
    """Return the changes that skip the failing call of a function. They pass only if all that is around it is sound."""
    calls = (call for statement in seen.traceback[-1:] for call in reversed(tree.find(ast.Call, statement)))
    failing = (call for call in calls if call not in seen.values and call.args)
    names = dict.fromkeys(_callee(call) for call in failing if tree.scope_of(call) is not tree.module)
    return [
        Change(f"without the call of {name}", functools.partial(_bypassed, name=name), False, tests_failing_call=False)
        for name in filter(None, names)
    ]


def one_less(source: str) -> list[Change]:
    """Return the change that lowers the largest number by one, if that is large enough to be a limit."""

    def constants(tree: Tree) -> list[tuple[int, ast.AST]]:
        return [(each.value, each) for each in tree.find(ast.Constant) if type(each.value) is int]

    def edit(tree: Tree) -> Edit:
        return {node: str(value - 1) for value, node in constants(tree) if value == largest}

    largest = max((value for value, _ in constants(Tree(source))), default=0)
    change = Change(f"with {largest - 1} in place of {largest}", edit, is_workaround=False)
    return [change] if largest >= _LEAST_LIMIT else []


def _of_transforms(names: Sequence[str], pattern: re.Pattern[str], is_workaround: bool = True) -> list[Change]:
    chosen = filter(pattern.fullmatch, names)
    return [Change(f"without {name}", functools.partial(_unwrapped, name=name), is_workaround) for name in chosen]


def changes_for(source: str, switches: Sequence[Change]) -> list[Change]:
    """Return the changes that apply to a script. The narrowest come first, since they leave the most of it tested."""
    tree = Tree(source)
    calls = [call for call in reversed(tree.find(ast.Call)) if _callee(call)]
    names = list(dict.fromkeys([*map(_callee, calls), *map(last_name, _decorators(tree))]))
    contexts = {last_name(item.context_expr): None for item in tree.find(ast.withitem)}
    settings = dict.fromkeys(filter(None, (_setting(tree, each) for each in tree.find(ast.stmt))))

    def is_transform(call: ast.Call) -> bool:
        name = _callee(call)
        return bool(_WRAPS.fullmatch(name) or name == "export" or call in _decorators(tree))

    def of_contexts(is_known: bool) -> list[Change]:
        chosen = (name for name in contexts if bool(_MANAGES.fullmatch(name)) == is_known)
        return [Change(f"outside {name}", functools.partial(_outside, name=name), is_known) for name in chosen]

    changes = [
        *(change for call in filter(is_transform, calls) for change in _of_keywords(call)),
        *(Change(f"with {name}=False in shard_map", functools.partial(_with_check_off, name=name)) for name in _CHECKS),
        *of_contexts(is_known=True),
        Change("with no operation in place", _out_of_place),
        *(
            Change(f"on one example, without {name}", functools.partial(_first_example, name=name), False)
            for name in filter(_MAPS.fullmatch, names)
        ),
        *_of_transforms(names, _WRAPS),
        *_of_transforms(names, _CONSTRAINS),
        *switches,
        Change("in float32", _in_float32),
        Change("on the CPU", on_cpu),
        *(Change(f"without {name}", functools.partial(_without_setting, name=name)) for name in settings),
        Change("with one turn of each loop", _one_turn, is_workaround=False),
        *(change for call in calls if not is_transform(call) for change in _of_keywords(call)),
        *of_contexts(is_known=False),
        *_of_transforms([last_name(each) for each in _decorators(tree)], re.compile(r"\w+"), is_workaround=False),
        *_of_transforms(names, _DIFFERENTIATES, is_workaround=False),
        Change("without jvp", _without_jvp, is_workaround=False),
        Change("without linearize", _without_linearize, is_workaround=False),
        Change("without the backward pass", _without_backward, is_workaround=False),
    ]
    by_name = {change.name: change for change in reversed(changes)}
    return [change for change in changes if by_name[change.name] is change and change.applied(source)]
