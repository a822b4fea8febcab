"""Makes one file of a script, the local modules that it imports, its arguments and its environment.

A module's statements go where it is first imported. All modules then share one namespace, so a top-level name that
already means something else gets a prefix.
"""

from __future__ import annotations

import builtins
import os
import re
import tokenize
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import libcst as cst
from libcst.helpers import get_full_name_for_node
from libcst.metadata import Assignment, MetadataWrapper, ScopeProvider

from minrepro.reduce.source.concrete import ConcreteTree, Replacement, statements
from minrepro.reduce.source.text import canonical, with_preamble

_LARGEST_PROJECT = 400_000  # characters. More, outside the script's folder, is a library that is being worked on.


@dataclass
class _Module:
    name: str
    path: Path  # a folder, for a package with no __init__.py
    names: dict[str, str] = field(default_factory=dict)  # its own name for something -> the name in the one file
    modules: dict[str, _Module] = field(default_factory=dict)  # its names for local modules

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent


def _dotted(node: cst.CSTNode | None) -> str:
    return (get_full_name_for_node(node) or "") if node else ""


def _bound_name(alias: cst.ImportAlias) -> str:
    return alias.evaluated_alias or alias.evaluated_name.partition(".")[0]


class _Inliner:
    def __init__(self, roots: Sequence[Path], texts: Mapping[Path, str]) -> None:
        self._roots = roots
        self._texts = texts
        self._loaded: dict[Path, _Module] = {}
        self._meanings: dict[str, str] = dict.fromkeys(dir(builtins), "builtin")

    def _text_of(self, path: Path) -> str:
        if path.resolve() in self._texts:
            return self._texts[path.resolve()]
        with tokenize.open(path) as file:
            return file.read()

    def _claim(self, module: _Module, name: str, meaning: str) -> str:
        unique = name
        while self._meanings.setdefault(unique, meaning) != meaning:
            unique = f"{module.name.rpartition('.')[2].strip('_')}_{unique}"
        return module.names.setdefault(name, unique)

    def _load(self, folder: Path, name: str, out: list[cst.BaseStatement], *, bare: bool = True) -> _Module | None:
        """Return the module `name` in `folder`. Its statements are added to `out` if this is its first import."""
        stem = folder / name.rpartition(".")[2]
        files = [path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()]
        path = next(iter(files), stem if bare and any(stem.glob("**/*.py")) else None)
        if path is not None and path not in self._loaded:
            self._loaded[path] = _Module(name, path)
            out += self.inline(self._loaded[path]) if files else []
        return self._loaded[path] if path else None

    def _submodule(self, package: _Module, name: str, out: list[cst.BaseStatement]) -> _Module | None:
        is_package = package.path.is_dir() or package.path.name == "__init__.py"
        found = self._load(package.folder, f"{package.name}.{name}", out) if is_package else None
        if found:
            package.modules[name] = found
        return found

    def _import(self, dotted: str, roots: Sequence[Path], out: list[cst.BaseStatement]) -> list[_Module]:
        """Return each package on the way to a local module, or nothing for an installed one."""
        first, *rest = dotted.split(".")
        for root in roots:
            # A plain folder yields to an installed package of its name, unless it has the very module.
            inner = root.joinpath(first, *rest)
            bare = inner.with_suffix(".py").is_file() or any(inner.glob("*.py"))
            chain = [self._load(root, first, out, bare=bare)]
            for name in rest:
                chain.append(self._submodule(chain[-1], name, out) if chain[-1] else None)
            if chain[-1]:
                return [module for module in chain if module]
        return []

    def _plain_import(self, module: _Module, node: cst.Import, out: list[cst.BaseStatement]) -> list[str]:
        lines = []
        for alias in node.names:
            name, dotted = _bound_name(alias), alias.evaluated_name
            if chain := self._import(dotted, self._roots, out):
                module.modules[name] = chain[-1 if alias.asname else 0]
                continue
            unique = self._claim(module, name, dotted if alias.asname else name)
            lines.append(f"import {dotted}" + (f" as {unique}" if unique != name or bool(alias.asname) else ""))
        return lines

    def _from_import(self, module: _Module, node: cst.ImportFrom, out: list[cst.BaseStatement]) -> list[str]:
        dotted, level = _dotted(node.module), len(node.relative)
        if level:
            base = module.folder.joinpath(*[".."] * (level - 1)).resolve()
            chain = self._import(".".join(filter(None, (base.name, dotted))), [base.parent], out)
        else:
            chain = self._import(dotted, self._roots, out)
        origin = "." * level + dotted
        if not isinstance(node.names, cst.ImportStar):
            pairs = [(alias.evaluated_name, _bound_name(alias)) for alias in node.names]
        elif chain:
            pairs = [(name, name) for name in (*chain[-1].names, *chain[-1].modules) if name[0] != "_"]
        else:
            return [f"from {origin} import *"]
        lines = []
        for theirs, ours in pairs:
            if not chain:
                unique = self._claim(module, ours, f"{origin}.{theirs}")
                lines.append(f"from {origin} import {theirs}" + (f" as {unique}" if unique != theirs else ""))
            elif theirs in chain[-1].names:
                if module.names.setdefault(ours, chain[-1].names[theirs]) != chain[-1].names[theirs]:
                    lines.append(f"{module.names[ours]} = {chain[-1].names[theirs]}")
            elif found := chain[-1].modules.get(theirs) or self._submodule(chain[-1], theirs, out):
                module.modules[ours] = found
        return lines

    def _through_module(self, tree: ConcreteTree, node: cst.CSTNode, module: _Module) -> dict[cst.CSTNode, Replacement]:
        """`package.module.name` becomes the name. A module that is used as a value becomes a namespace."""
        while isinstance(parent := tree.parents[node], cst.Attribute):
            if parent.attr.value in module.names:
                return {parent: module.names[parent.attr.value]}
            if parent.attr.value not in module.modules:
                break
            node, module = parent, module.modules[parent.attr.value]
        members = ", ".join(f"{name}={unique}" for name, unique in module.names.items())
        return {node: f"__import__('types').SimpleNamespace({members})"}

    def inline(self, module: _Module) -> list[cst.BaseStatement]:
        tree = ConcreteTree(canonical(self._text_of(module.path)))
        scopes = MetadataWrapper(tree.module, unsafe_skip_copy=True).resolve(ScopeProvider)
        top = scopes[tree.module]
        for assignment in sorted(top.assignments if top else (), key=lambda item: item.name):
            if isinstance(assignment, Assignment) and not isinstance(assignment.node, cst.Import | cst.ImportFrom):
                self._claim(module, assignment.name, f"{module.path}:{assignment.name}")
        edit: dict[cst.CSTNode, Replacement] = {}
        before: dict[cst.CSTNode, list[cst.BaseStatement]] = {statement: [] for statement in tree.module.body}
        for statement, out in before.items():
            for line in tree.find(cst.SimpleStatementLine, statement):
                if isinstance(node := line.body[0], cst.Import):
                    edit[line] = statements("\n".join(self._plain_import(module, node, out)))
                elif isinstance(node, cst.ImportFrom):
                    edit[line] = statements("\n".join(self._from_import(module, node, out)))
        for name in tree.find(cst.Name):
            parent, scope = tree.parents[name], scopes.get(name)
            if name in (getattr(parent, "attr", None), getattr(parent, "keyword", None)):
                continue
            bindings = [item for item in (scope[name.value] if scope else ()) if isinstance(item, Assignment)]
            if all(item.scope is top or isinstance(item.node, cst.Import | cst.ImportFrom) for item in bindings):
                line_above = tree.enclosing(name, cst.SimpleStatementLine)
                edit.update({} if line_above in edit else self._renamed(tree, name, module))
        inlined = []
        for statement, out in before.items():
            own = edit[statement] if statement in edit else [tree.rewritten(statement, edit)]
            inlined += [*out, *own]  # type: ignore[misc]
        return inlined

    def _renamed(self, tree: ConcreteTree, name: cst.Name, module: _Module) -> dict[cst.CSTNode, Replacement]:
        if name.value == "__name__" and module.name != "__main__":
            return {name: repr(module.name)}
        if name.value == "__file__" and module.folder != Path.cwd():
            return {name: f"__import__('os').path.abspath({os.path.relpath(module.path)!r})"}
        if name.value in module.modules and name.value not in module.names:
            return self._through_module(tree, name, module.modules[name.value])
        return {name: module.names[name.value]} if module.names.get(name.value, name.value) != name.value else {}


def _without_repeated_imports(source: str) -> str:
    seen: set[str] = set()
    lines = []
    for line in source.splitlines():
        if line not in seen:
            lines.append(line)
            seen |= {line} if re.match(r"(from \S+ )?import ", line) else set()
    return "\n".join(lines)


def import_root(path: Path) -> Path:
    """Return the folder that must be on the path for this file to be imported."""
    return next(folder for folder in path.parents if not (folder / "__init__.py").exists())


def _roots(script: Path, texts: Mapping[Path, str]) -> list[Path]:
    """Return the folders whose modules are the project's. Any other module counts as installed."""
    listed = (Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry)
    roots = [script.parent, *(root for root in listed if root.is_relative_to(Path.cwd()))]
    if (script.parent / "__init__.py").exists() or script.name == "__main__.py":  # as `-m` runs it
        roots.append(Path.cwd())
    sizes: Counter[Path] = Counter()
    for path, text in texts.items():
        sizes[import_root(path)] += len(text)
    return [*roots, *(root for root, size in sizes.items() if size <= _LARGEST_PROJECT)]


def standalone(script: Path, arguments: Sequence[str], env: Mapping[str, str], texts: Mapping[Path, str]) -> str:
    """Return the one file. `texts` are the modules as the run had loaded them, by their real paths."""
    path = (script / "__main__.py" if script.is_dir() else script).resolve()
    inliner = _Inliner(_roots(path, texts), texts)
    source = cst.Module(inliner.inline(_Module("__main__", path))).code  # type: ignore[arg-type]
    preamble = []
    if env:
        preamble += ["import os", *(f"os.environ[{name!r}] = {value!r}" for name, value in env.items())]
    if arguments:
        preamble += ["import sys", f"sys.argv[1:] = {list(arguments)!r}"]
    return canonical(_without_repeated_imports(with_preamble(canonical(source), preamble)))
