"""Reads what `torch.export` had traced when it failed. The frames of the error still hold the graph."""

from __future__ import annotations

import inspect
import operator
import re
from typing import Any, Iterator, Sequence

import torch

from ..locations import frames_of
from ..protocol import TensorDescription
from .fx import Encoder, describe, example_of

_ENTRY = "torch/export/__init__.py"
_VIOLATED = re.compile(r"Constraints violated \((\w+)")
_CHECKS = ("_assert", "sym_constrain")  # calls that the tracing has added
_COMMUTING = (operator.add, operator.mul)


class _Unspellable(Exception):
    """A symbolic number that no expression of a script gives."""


def _symbols(size: Any) -> set[Any]:
    """Return the symbols that a size had when it was made. `expr` would have lost those that became constants."""
    return set(size.node._expr.free_symbols) if isinstance(size, torch.SymInt) else set()


def _tensors(nodes: Sequence[Any]) -> list[Any]:
    return [example_of(node) for node in nodes if isinstance(example_of(node), torch.Tensor)]


def _sizes(nodes: Sequence[Any]) -> list[Any]:
    return [size for tensor in _tensors(nodes) for size in tensor.shape]


def _applied(method: str, *args: Any) -> dict[str, Any]:
    return {"apply": f"torch.Tensor.{method}", "args": list(args), "keywords": []}


class _ExportEncoder(Encoder):
    """Encodes a graph of aten ops as public calls. Only the sizes that hold one of `open_symbols` count as open."""

    def __init__(self, open_symbols: set[Any]) -> None:
        super().__init__({})
        self._open_symbols = open_symbols

    def _describe(self, tensor: Any) -> TensorDescription:
        dynamic = [axis for axis, size in enumerate(tensor.shape) if _symbols(size) & self._open_symbols]
        return {**describe(tensor), "dynamic": dynamic, "requires_grad": False, "leaf": True}

    def _function(self, node: Any) -> Any:
        if getattr(node.target, "namespace", None) != "aten":
            return super()._function(node)
        name = node.target.overloadpacket.__name__
        if name.startswith(_CHECKS):
            return None
        # A function that is written in Python may have other parameters than the op.
        found = (getattr(owner, name, None) for owner in (torch.nn.functional, torch, torch.Tensor))
        return next((each for each in found if inspect.isroutine(each) and not inspect.isfunction(each)), node.target)

    def _value(self, value: Any) -> Any:
        """An open size is written as what computes it. As a number, it would itself make the size a constant."""
        example = example_of(value) if isinstance(value, torch.fx.Node) else None
        is_data = isinstance(example, torch.SymInt) and example.node.hint is None
        if not is_data and not _symbols(example) & self._open_symbols:
            return super()._value(value)
        name, args = value.target.__name__.partition(".")[0], list(map(self._value, value.args))
        if name in ("sym_size", "item"):
            return _applied(name.replace("sym_", ""), *args)
        if value.target in _COMMUTING and not isinstance(args[0], dict):
            args.reverse()
        if getattr(value.target, "__module__", None) != "_operator" or not isinstance(args[0], dict):
            raise _Unspellable
        return _applied(f"__{name}__", *args)

    def _invocation(self, node: Any) -> tuple[str, list[Any]] | None:
        try:
            return super()._invocation(node)
        except _Unspellable:
            return None


def _until_constant(nodes: list[Any], symbols: set[Any]) -> list[Any]:
    """Return the nodes up to the first that gives an open size as a number. Later ones were traced with that number."""
    for index, node in enumerate(nodes):
        given = {size.node.hint for size in _sizes(node.all_input_nodes) if _symbols(size) & symbols}
        items = [user for user in node.users if user.target is operator.getitem]
        made = _sizes([node, *items])
        if not any(_symbols(size) & symbols for size in made) and given & {s for s in made if type(s) is int}:
            return [*nodes[: index + 1], *items]
    return nodes


def _graphs(scopes: Sequence[dict[str, Any]]) -> Iterator[Any]:
    for scope in scopes:
        holders = (each for each in scope.values() if isinstance(each, (torch.fx.GraphModule, torch.fx.Tracer)))
        yield from (holder.graph for holder in holders if hasattr(holder, "graph"))


def _named_symbols(symbols: set[Any], shapes: Any, name: str) -> set[Any]:
    """Return the symbols that stand for the `Dim` of this name."""
    sources = {source for source, each in shapes.source_name_to_debug_name.items() if each == name}
    names = {symbol: [source.name for source in shapes.var_to_sources.get(symbol, ())] for symbol in symbols}
    return {symbol for symbol in symbols if any((n() if callable(n) else n) in sources for n in names[symbol])}


def _range_of(name: str, dynamic_shapes: Any) -> dict[str, int]:
    dims = torch.utils._pytree.tree_leaves(dynamic_shapes)
    dim = next((each for each in dims if getattr(each, "__name__", None) == name), None)
    ends = {end: getattr(dim, end, None) for end in ("min", "max")}
    return {end: value for end, value in ends.items() if type(value) is int and value > 0}


def read_export(error: BaseException) -> tuple[dict[str, Any], bool] | None:
    """Return the graph as JSON and whether it was traced to its end, or None if the error is not from an export."""
    frames = [frame for frame, _ in frames_of(error.__traceback__)]
    entry = next((i for i, frame in enumerate(frames) if frame.f_code.co_filename.endswith(_ENTRY)), None)
    scopes = (
        [] if entry is None else [frame.f_locals for frame in frames[entry:] if "/torch/" in frame.f_code.co_filename]
    )
    graph = next(_graphs(scopes[::-1]), None)
    # Which end of a range is broken depends on the very sizes, and the error has the same words for both.
    if graph is None or "in the specified range" in str(error):
        return None
    nodes = list(graph.nodes)
    is_finished = nodes[-1].op == "output"
    sizes = [size for size in _sizes([node for node in nodes if node.op == "placeholder"]) if _symbols(size)]
    symbols = set().union(*map(_symbols, sizes))
    options: dict[str, Any] = {"auto": True} if symbols else {}
    if sizes and (violated := _VIOLATED.match(str(error))):  # the other sizes need not be open
        symbols = _named_symbols(symbols, sizes[0].node.shape_env, violated[1])
        options = _range_of(violated[1], scopes[0].get("dynamic_shapes"))
        nodes = _until_constant(nodes, symbols)
    encoder = _ExportEncoder(symbols)
    return {**encoder.graph(nodes), "kind": "export", "options": options}, is_finished
