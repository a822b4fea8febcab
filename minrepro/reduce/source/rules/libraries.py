"""Rules that leave the script with fewer imports, and with none but the framework where that can be."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from minrepro.reduce.source.observe import Seen
from minrepro.reduce.source.rules.proposal import EVEN, SURE, UNLIKELY, Proposal
from minrepro.reduce.source.text import PLAIN_PACKAGES, origins, package_of
from minrepro.reduce.source.tree import Tree, code

# Libraries that wrap the transforms and functions of JAX under the same names.
_OVER_JAX = ("flax", "equinox", "haiku", "optax", "chex")
_JAX_HOMES = {
    "jax": {"jit", "grad", "value_and_grad", "vmap", "pmap", "jvp", "vjp", "checkpoint", "remat", "shard_map"},
    "jax.lax": {"scan", "cond", "switch", "while_loop", "fori_loop"},
    "jax.nn": {"relu", "gelu", "silu", "swish", "sigmoid", "softmax", "log_softmax", "softplus", "one_hot", "tanh"},
}
_FEW_USES = 3
# Importing its package is enough to reach each of these. A trial cannot tell, since its fork parent has imported more.
_LOADED_WITH_PACKAGE = re.compile(
    r"\w+|torch\.(nn(\.functional|\.parallel|\.utils)?|optim|func|export|distributed|autograd|utils\.data)"
    r"|jax\.(numpy|lax|nn|random|sharding|tree|tree_util)|(tensorflow\.)?keras(\.\w+)?"
)


def use_framework_names(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Call JAX's own function in place of a library's wrapper of it."""
    if not isinstance(node, ast.Attribute) or not tree.is_imported(node):
        return
    if package_of(tree.imported[package_of(code(node))]) in _OVER_JAX:
        name = node.attr.removeprefix("filter_")
        for home, names in _JAX_HOMES.items():
            if name in names:
                yield Proposal({node: f"{home}.{name}"}, EVEN)


def use_inner_calls(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Put the call that a library was making in the place of the script's call of that library."""
    if not isinstance(node, ast.Call) or node in seen.values or tree.statement_of(node) not in seen.failing:
        return
    has_all_arguments = all(each in seen.values for each in node.args if isinstance(each, ast.Call))
    for depth, inner in enumerate(seen.inner_calls if has_all_arguments else ()):
        yield Proposal({node: inner}, UNLIKELY if depth else EVEN, f"{depth}")


def merge_imports(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Spell a name that is seldom used in full, so that its import can go."""
    for name, path in origins(node).items():
        package = package_of(path)
        reads = tree.reads(name, [tree.module])
        known_as = next((other for other, its in tree.imported.items() if its == package), None)
        is_member = isinstance(node, ast.ImportFrom) and _LOADED_WITH_PACKAGE.fullmatch(node.module or "")
        is_reachable = package in PLAIN_PACKAGES and (is_member or _LOADED_WITH_PACKAGE.fullmatch(path))
        if known_as and name != known_as and is_reachable and 0 < len(reads) <= _FEW_USES:
            assert isinstance(node, ast.Import | ast.ImportFrom)
            alias = next(each for each in node.names if name in (each.asname, each.name))
            spelt = dict.fromkeys(reads, known_as + path.removeprefix(package))
            yield Proposal({**spelt, alias if len(node.names) > 1 else node: None}, SURE, name)
