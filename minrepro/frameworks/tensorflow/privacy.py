"""Takes data out of recorded TensorFlow graphs, whose small constants are recorded with their values."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

from minrepro.frameworks.base import MOST_CONSTANTS_OF_A_LINE
from minrepro.model.coarsening import Coarsening
from minrepro.model.literals import Ref, from_json, leaves

Node = dict[str, Any]
_SHAPE_ARITHMETIC = re.compile(r".*\.(Pack|ConcatV2|Cast|Add|AddV2|Sub|Mul|FloorDiv|FloorMod|Maximum|Minimum)")


def _sources(arg: dict[str, Any]) -> list[int]:
    return [int(leaf.name.partition(":")[0]) for leaf in leaves(from_json(arg["value"])) if isinstance(leaf, Ref)]


def _uses(nodes: list[Node]) -> tuple[set[int], list[list[int]]]:
    """Return the nodes that configure an op, as its shape or axis. And those that stand in one role of equal ops."""
    structural: set[int] = set()
    roles: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for number, node in reversed(list(enumerate(nodes))):
        computes_structure = number in structural and _SHAPE_ARITHMETIC.fullmatch(node.get("target", ""))
        for arg in node.get("args", ()):
            if computes_structure or arg.get("structural"):
                structural.update(_sources(arg))
            # TensorFlow numbers the names of the ops that one line makes again and again.
            role = (re.sub(r"_\d+(?=/|$)", "", node["name"]), arg["name"], repr(node["outputs"]))
            roles[role] += [source for source in _sources(arg) if nodes[source].get("constant") is not None]
    return structural, list(roles.values())


def _without_data(nodes: list[Node], coarsening: Coarsening) -> list[Node]:
    structural, roles = _uses(nodes)
    constants = {
        number: node["constant"]
        for number, node in enumerate(nodes)
        if "constant" in node and (number in structural or not isinstance(node["constant"], list))
    }
    for series in roles:
        series = sorted((number for number in series if number in constants), reverse=True)
        if len({repr(constants[number]) for number in series}) > MOST_CONSTANTS_OF_A_LINE:
            alike = (number for number in series if nodes[number]["outputs"] == nodes[series[0]]["outputs"])
            constants.update(dict.fromkeys(alike, constants[series[0]]))

    def changed(number: int, node: Node) -> Node:
        if "constant" not in node:
            return coarsening.described_call(node) if "target" in node else node
        constant = constants.get(number)
        return {**node, "constant": constant if number in structural else coarsening.element(constant)}

    return [changed(number, node) for number, node in enumerate(nodes)]


def graphs_without_data(graphs: dict[str, Any], coarsening: Coarsening) -> dict[str, Any]:
    """Keep the constants that are shapes, axes and the like, and the order of magnitude of scalars."""
    return {key: {"nodes": _without_data(graph["nodes"], coarsening)} for key, graph in graphs.items()}
