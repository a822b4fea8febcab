"""A graph as one flat list of nodes, with the functions that it calls written out in place.

A tensor is named "node:output", by position in that list. The bodies of loops and branches appear once, fed with
what the loop or branch was given.
"""

from __future__ import annotations

import re
from typing import Any, Iterable, Sequence

from .signatures import signature_of
from .tensors import constant_of

_MUST_COMPILE = "_XlaMustCompile"
CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# Op -> the attributes that name its bodies, and how many of its inputs they do not receive.
_BODIES = {
    "While": (("body",), 0),
    "If": (("then_branch", "else_branch"), 1),
    "Case": (("branches",), 1),
}
_MAX_NODES = 200_000


def is_of_gradient(node_name: str) -> bool:
    return re.search(r"(^|/)(gradient_tape|gradients(_\d+)?)/", node_name) is not None


def is_compiled(function: Any) -> bool:
    attributes = function.cached_definition.attr
    return _MUST_COMPILE in attributes and bool(attributes[_MUST_COMPILE].b)


def function_named(graph: Any, name: str) -> Any:
    while graph is not None:
        function = graph._get_function(name)
        if function is not None:
            return function
        graph = getattr(graph, "outer_graph", None)
    return None


def _describe_output(tensor: Any, path: list[int]) -> dict[str, Any]:
    shape = tensor.shape
    return {
        "shape": None if shape.rank is None else shape.as_list(),
        "dtype": tensor.dtype.base_dtype.name,
        "path": path,
    }


class _Flattener:
    def __init__(self) -> None:
        self.nodes: list[dict[str, Any]] = []
        self._loops = 0
        self._loop: int | None = None  # the number of the outermost loop that is being written out

    def add_graph(self, ops: Iterable[Any], names: dict[str, str], compiled: bool) -> None:
        """`names` holds the tensors that are bound already, and gains the rest."""
        for op in ops:
            if len(self.nodes) >= _MAX_NODES or (op.outputs and all(out.name in names for out in op.outputs)):
                continue
            inputs = [names.get(tensor.name) for tensor in op.inputs]
            outputs = self._inlined(op, inputs, compiled) or self._add_node(op, inputs, compiled)
            for tensor, name in zip(op.outputs, outputs):
                if name is not None:
                    names.setdefault(tensor.name, name)

    def add_function(self, function: Any, inputs: Sequence[str | None], compiled: bool) -> list[str | None]:
        graph = function.graph
        names = {tensor.name: name for tensor, name in zip(graph.inputs, inputs) if name is not None}
        self.add_graph(graph.get_operations(), names, compiled or is_compiled(function))
        return [names.get(tensor.name) for tensor in graph.outputs if tensor is not None]

    def _inlined(self, op: Any, inputs: list[str | None], compiled: bool) -> list[str | None]:
        """Return the op's outputs, if it only passes on those of other nodes."""
        if op.type == "Identity":
            return inputs
        if op.type in CALLS:
            function = function_named(op.graph, op.get_attr("f").name)
            return self.add_function(function, inputs, compiled)[: len(op.outputs)] if function else []
        attributes, skipped = _BODIES.get(op.type.replace("Stateless", ""), ((), 0))
        outer = self._loop
        if op.type.endswith("While") and outer is None:
            self._loop = self._loops = self._loops + 1
        for attribute in attributes:
            value = op.get_attr(attribute)
            for body in value if isinstance(value, list) else [value]:
                function = function_named(op.graph, body.name)
                if function is not None:
                    self.add_function(function, inputs[skipped:], compiled)
        self._loop = outer
        return []

    def _add_node(self, op: Any, inputs: list[str | None], compiled: bool) -> list[str | None]:
        signature = signature_of(op.type)
        node: dict[str, Any] = {"name": op.name, "compiled": compiled, "on_cpu": "CPU" in op.device.upper()}
        node["outputs"] = [
            _describe_output(t, signature.path(i) if signature else []) for i, t in enumerate(op.outputs)
        ]
        if self._loop is not None:
            node["loop"] = self._loop
        if op.type == "Const":
            node["constant"] = constant_of(op.outputs[0])
        elif signature is not None and None not in inputs:
            grouped = signature.grouped([{"ref": name} for name in inputs], op.get_attr)
            node.update(signature.describe(grouped, op.get_attr))
        self.nodes.append(node)
        return [f"{len(self.nodes) - 1}:{index}" for index in range(len(op.outputs))]

    def add_feeds(self, tensors: Sequence[Any]) -> list[str]:
        """Add the fed tensors. This comes first, so that node `i` is operand `i` of the event that runs the graph."""
        for tensor in tensors:
            self.nodes.append({"name": tensor.op.name, "fed": True, "outputs": [_describe_output(tensor, [])]})
        return [f"{index}:0" for index in range(len(tensors))]


def describe_function(function: Any) -> dict[str, Any]:
    flattener = _Flattener()
    flattener.add_function(function, flattener.add_feeds(function.graph.inputs), False)
    # Under a tape, a copy of the function runs that also returns what its gradient needs.
    return {"nodes": flattener.nodes, "is_taped": function.name.startswith(b"__forward_")}


def describe_session_run(graph: Any, wanted: Sequence[Any], fed: Sequence[Any]) -> dict[str, Any]:
    """Describe only what the `wanted` ops depend on: a v1 graph also holds initialisers, savers and other models."""
    flattener = _Flattener()
    names = dict(zip((tensor.name for tensor in fed), flattener.add_feeds(fed)))
    needed, pending = set(), list(wanted)
    while pending:
        op = pending.pop()
        if op.name not in needed:
            needed.add(op.name)
            pending += [*(tensor.op for tensor in op.inputs if tensor.name not in names), *op.control_inputs]
    flattener.add_graph((op for op in graph.get_operations() if op.name in needed), names, False)
    return {"nodes": flattener.nodes}
