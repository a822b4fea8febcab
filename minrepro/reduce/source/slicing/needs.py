"""Keeps of a straight script what its failing statement needs, with stand-ins in the place of data.

It goes by names, from the last statement back. Python lets any call change any object, so this is a guess, and a trial
decides. A statement that is kept in vain costs only time.
"""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from minrepro.probe.layout import FRAMEWORKS
from minrepro.reduce.source import text
from minrepro.reduce.source.tree import Function, code, expression, first_name, last_name, statements, variables

_LONGEST_STAND_IN = 400  # characters. The code that makes a model's weights is shorter than a list of them.
_SETS_UP = (*FRAMEWORKS, "keras", "numpy", "random")
_MAKES_ARRAYS = (*FRAMEWORKS, "numpy", "math")
_READS_FILES = re.compile(r"load|read|open|file|memmap|dataset|download", re.IGNORECASE)
_WRITES_OUT = re.compile(
    r"(^|[._])(p?print|log|logg(er|ing)|save|write|writer|dump|plt|plot|show|wandb|mlflow|tqdm|pbar|sleep|summary"
    r"|makedirs|mkdir|minrepro|destroy)([._(]|$)"
)
_LOGARITHM = re.compile(r"log_(?=\w*\.)")  # in the name of an object, as in `log_prob.backward()`
_WORKS = re.compile(r"backward|step|grad|update|train|fit|eval|valid|apply|minimize|loss")
_EARLIER_TURNS = 2


def _free_names(node: ast.AST) -> set[str]:
    """Return the variables that a node reads from outside itself."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    read: set[str] = set().union(*map(_free_names, ast.iter_child_nodes(node)))
    if isinstance(node, ast.AugAssign):
        return read | variables(node.target, ast.Store)
    if isinstance(node, Function):
        declared = {name for each in ast.walk(node) if isinstance(each, ast.Global) for name in each.names}
        own = variables(node, ast.Store) | {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        outside = [*getattr(node, "decorator_list", ()), *node.args.defaults]
        return (read - own).union(declared, *map(_free_names, outside))
    generators = getattr(node, "generators", ())
    bound: set[str] = set().union(*(variables(each.target, ast.Store) for each in generators))
    return (read - bound).union(*(_free_names(each.iter) for each in generators[:1]))


def _assigned(statement: ast.AST) -> set[str]:
    """Return the variables that a statement binds in its own scope."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Name):
        return {statement.id} if isinstance(statement.ctx, ast.Store) else set()
    if isinstance(statement, ast.Lambda) or hasattr(statement, "generators"):
        return set()
    return set(text.origins(statement)).union(*map(_assigned, ast.iter_child_nodes(statement)))


def _simple_statements(block: Iterable[ast.AST]) -> Iterable[ast.stmt]:
    """Yield the statements of a block and of the blocks in it, but not those of functions and classes."""
    for node in block:
        is_compound = hasattr(node, "body") and not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.expr)
        if is_compound:
            yield from _simple_statements(ast.iter_child_nodes(node))
        elif isinstance(node, ast.stmt):
            yield node


class _Folder(ast.NodeTransformer):
    """Puts stand-ins in the place of settings such as `args.width` and `len(vocabulary)`."""

    def __init__(self, stand_ins: Mapping[str, str]) -> None:
        self._stand_ins = stand_ins

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.ClassDef | Function):
            return node
        is_read = isinstance(node, ast.Call) or (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load))
        if is_read and (stand_in := self._stand_ins.get(code(node))):
            return expression(stand_in)
        return self.generic_visit(node)


class Needs:
    """Slices one script. With `is_wide`, earlier work stays too, since it may have left something behind."""

    def __init__(
        self, body: Sequence[ast.stmt], roots: Collection[ast.stmt], stand_ins: Mapping[str, str], is_wide: bool
    ) -> None:
        self._stand_ins = {name: each for name, each in stand_ins.items() if len(each) <= _LONGEST_STAND_IN}
        folder = _Folder(self._stand_ins)
        self._body = list(body)
        for statement in self._body:
            folder.visit(statement)
        self._roots = roots
        self._is_wide = is_wide
        simple = list(_simple_statements(body))
        self._imported = {name: path for each in simple for name, path in text.origins(each).items()}
        self._code = {each.name for each in simple if isinstance(each, ast.FunctionDef | ast.ClassDef)}
        self._made_from: dict[str, set[str]] = {}
        for statement in (each for each in simple if isinstance(each, ast.Assign | ast.AnnAssign | ast.AugAssign)):
            for name in _assigned(statement):
                self._made_from.setdefault(name, set()).update(_free_names(statement))
        self._read_late: set[str] = set()  # by functions, at a time that is not known

    def sliced(self) -> list[ast.stmt]:
        while True:
            known = set(self._read_late)
            kept = self._block(self._body, set(known))
            if self._read_late == known:
                return kept

    def _package_of(self, name: str) -> str:
        return text.package_of(self._imported.get(name, ""))

    def _objects_behind(self, names: Iterable[str]) -> set[str]:
        """Return the variables among these that hold objects, and those from which they were made."""
        found: set[str] = set()
        waiting = list(names)
        for name in waiting:
            if name in self._made_from and name not in self._stand_ins and name not in found:
                found.add(name)
                waiting += self._made_from[name]
        return found

    def _may_matter(self, statement: ast.stmt, subject: ast.expr, live: set[str]) -> bool:
        """Return whether a call, or an assignment to a part of something, may change what the failure depends on."""
        name = first_name(subject)
        outline = re.sub(r"\(.*\)", "()", code(subject))
        if isinstance(subject, ast.Call) and _WRITES_OUT.search(_LOGARITHM.sub("", outline)):
            return False
        if self._package_of(name) in _SETS_UP or name in self._code or outline.startswith("os.environ"):
            return True
        if outline.startswith("sys."):  # its arguments and its path
            return any(each not in self._stand_ins for each in live & self._made_from.keys())
        return not self._objects_behind(_free_names(statement)).isdisjoint(self._objects_behind(live))

    def _keep(self, statement: ast.AST, live: set[str]) -> None:
        live |= _free_names(statement)
        for node in ast.walk(statement):
            if isinstance(node, Function):
                self._read_late |= _free_names(node)

    def _is_self_contained(self, statement: ast.stmt) -> bool:
        """Return whether a statement makes its value from nothing, as `torch.arange(4)` does."""
        packages = set(map(self._package_of, _free_names(statement)))
        return (
            isinstance(statement, ast.Assign)
            and packages <= {*_MAKES_ARRAYS}
            and not _READS_FILES.search(code(statement))
        )

    def _with_stand_ins(self, statement: ast.stmt, live: set[str]) -> list[ast.stmt] | None:
        """Return assignments of stand-ins that do all that this statement is needed for, if there are such."""
        wanted = _assigned(statement) & live
        if not wanted or not wanted <= self._stand_ins.keys() or self._is_self_contained(statement):
            return None
        live -= wanted
        made = statements("\n".join(f"{name} = {self._stand_ins[name]}" for name in sorted(wanted)))
        made = [each for each in made if _free_names(each) != _assigned(each)]
        for each in made:
            self._keep(each, live)
        return made

    def _block(self, block: Sequence[ast.stmt], live: set[str]) -> list[ast.stmt]:
        """Return what is needed of a block. `live` holds the names that are read after it, and then those before it."""
        kept: list[ast.stmt] = []
        for statement in reversed(block):
            kept[:0] = self._statement(statement, live)
        return kept

    def _holds_root(self, statement: ast.stmt) -> bool:
        return any(node in self._roots for node in ast.walk(statement))

    def _statement(self, statement: ast.stmt, live: set[str]) -> list[ast.stmt]:
        if statement in self._roots:
            self._keep(statement, live)
            return [statement]
        if isinstance(statement, ast.If | ast.For | ast.While | ast.With | ast.Try):
            return self._compound(statement, live)
        if text.is_import(statement):
            return self._import(statement, live)
        if (made := self._with_stand_ins(statement, live)) is not None:
            return made
        if not self._is_needed(statement, live):
            return []
        live -= _assigned(statement) - self._read_late
        self._keep(statement, live)
        return [statement]

    def _is_needed(self, statement: ast.stmt, live: set[str]) -> bool:
        if _assigned(statement) & live or isinstance(statement, ast.Break | ast.Continue):
            return True
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):  # a decorator may register it, as `f.defjvp` does
            registers = (each for each in statement.decorator_list if not self._package_of(first_name(each)))
            is_registered = any("register" in code(each) for each in statement.decorator_list)
            return is_registered or any(first_name(each) in live for each in registers)
        value = getattr(statement, "value", None)
        for target in getattr(statement, "targets", None) or [getattr(statement, "target", None)]:
            if isinstance(target, ast.Attribute | ast.Subscript):
                return value is not None and self._may_matter(statement, target, live)
        if not isinstance(value, ast.Call):
            return False
        if isinstance(statement, ast.Expr):
            return self._may_matter(statement, value, live)
        is_work = first_name(value) in live or (self._is_wide and bool(_WORKS.search(last_name(value))))
        return self._is_wide and is_work and not self._package_of(first_name(value))

    @staticmethod
    def _import(statement: ast.stmt, live: set[str]) -> list[ast.stmt]:
        assert isinstance(statement, ast.Import | ast.ImportFrom)
        if getattr(statement, "module", None) == "__future__" or statement.names[0].name == "*":
            return [statement]
        kept = copy.copy(statement)
        kept.names = [each for each in statement.names if (each.asname or text.package_of(each.name)) in live]
        return [kept] if kept.names else []

    def _compound(self, statement: ast.If | ast.For | ast.While | ast.With | ast.Try, live: set[str]) -> list[ast.stmt]:
        is_on_the_way = self._holds_root(statement)
        is_loop = isinstance(statement, ast.For | ast.While)
        calls = " ".join(last_name(node) for node in ast.walk(statement) if isinstance(node, ast.Call))
        is_earlier_work = is_loop and not is_on_the_way and bool(_WORKS.search(calls))
        if not is_on_the_way and not (self._is_wide and is_earlier_work):
            if (made := self._with_stand_ins(statement, live)) is not None:
                return made
            if is_earlier_work:
                return []
        kept = copy.copy(statement)
        after = set(live)
        if is_loop:  # what one turn reads, the turn before may have made
            self._block(statement.body, live)
            live |= after
        for field in ("finalbody", "orelse", "body"):
            if hasattr(statement, field):
                inside = set(live) if is_loop or isinstance(statement, ast.Try) else set(after)
                setattr(kept, field, self._block(getattr(statement, field), inside))
                if isinstance(statement, ast.With):
                    live.clear()
                live |= inside
        if not self._does_anything(kept, live):
            live.intersection_update(after)
            live |= after
            return []
        return self._with_header(kept, live, is_earlier_work)

    @staticmethod
    def _does_anything(kept: ast.stmt, live: set[str]) -> bool:
        inside = [each for field in ("body", "orelse", "finalbody") for each in getattr(kept, field, ())]
        has_work = any(not isinstance(each, ast.Break | ast.Continue) for each in _simple_statements(inside))
        is_jump = isinstance(kept, ast.If) and bool(inside)
        return has_work or is_jump or any(_assigned(item) & live for item in getattr(kept, "items", ()))

    def _with_header(
        self, kept: ast.If | ast.For | ast.While | ast.With | ast.Try, live: set[str], is_cut: bool
    ) -> list[ast.stmt]:
        kept.body = kept.body or [ast.Pass()]
        if isinstance(kept, ast.Try) and not kept.handlers and not kept.finalbody:
            return kept.body
        if is_cut and isinstance(kept, ast.For):
            kept.target = ast.Tuple([ast.Name("_", ast.Store()), kept.target], ast.Store())
            kept.iter = expression(f"zip(range({_EARLIER_TURNS}), {code(kept.iter)})")
        for field in ("target", "items"):
            parts = getattr(kept, field, [])
            live -= set().union(*map(_assigned, parts if isinstance(parts, list) else [parts])) - self._read_late
        for part in (*getattr(kept, "items", ()), *getattr(kept, "handlers", ())):
            self._keep(part, live)
        for field in ("test", "iter"):
            if hasattr(kept, field):
                self._keep(getattr(kept, field), live)
        return [kept]
