"""Takes data out of recorded jaxprs. Arrays have no values there, but a series of scalars or of indices may."""

from __future__ import annotations

import copy
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from minrepro.frameworks.base import MOST_CONSTANTS_OF_A_LINE
from minrepro.model.coarsening import Coarsening

_INDICES = ("start_indices", "limit_indices")


def _objects(data: Any) -> Iterator[dict[str, Any]]:
    if isinstance(data, dict):
        yield data
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _objects(item)


def _slots(equation: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Return the places where an equation holds a number of the script's."""
    literals = [(atom, "literal") for atom in equation["in"] if "literal" in atom]
    return [*literals, *((equation["params"], name) for name in _INDICES if name in equation["params"])]


def graphs_without_data(graphs: dict[str, Any], coarsening: Coarsening) -> dict[str, Any]:
    """Coarsen the scalars. Equations that differ only in many different numbers get those of the last."""
    graphs = copy.deepcopy(graphs)
    groups = defaultdict(list)
    for equation in (each for each in _objects(graphs) if "primitive" in each):
        forms = [(atom["array"], "literal" in atom) for atom in (*equation["in"], *equation["out"])]
        groups[json.dumps([equation["primitive"], equation.get("location"), forms])].append(_slots(equation))
    for group in groups.values():
        for same_place in zip(*group):
            values = [holder[key] for holder, key in same_place]
            if len(set(map(repr, values))) > MOST_CONSTANTS_OF_A_LINE:
                for holder, key in same_place:
                    holder[key] = values[-1]
        for slots in group:
            _level_list(slots)
    for holder in _objects(graphs):
        if "literal" in holder:
            holder["literal"] = coarsening.element(holder["literal"])
        if "call" in holder and "args" in holder:
            holder["args"] = coarsening.described_call({"target": holder["call"], "args": holder["args"]})["args"]
        if "primitive" in holder:
            holder["params"] = _without_text(holder["params"])
    return graphs


def _without_text(params: dict[str, Any]) -> dict[str, Any]:
    """Keep the names of modes, axes and functions. Any other string is someone's text, such as a format to print."""
    return {
        name: "" if isinstance(value, str) and (name == "fmt" or not value.isidentifier()) else value
        for name, value in params.items()
    }


def _level_list(slots: list[tuple[dict[str, Any], str]]) -> None:
    """One equation may take a whole list of scalars, as `stack` does."""
    if len(slots) > MOST_CONSTANTS_OF_A_LINE:
        for holder, key in slots:
            holder[key] = type(holder[key])(0) if key == "literal" else holder[key]
