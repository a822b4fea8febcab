"""Takes data out of the graphs that torch.compile made. It unrolls loops, and with them a list that they go through."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import Any

from minrepro.frameworks.base import MOST_CONSTANTS_OF_A_LINE
from minrepro.model.coarsening import Coarsening


def _form(value: Any, tensors: dict[str, Any]) -> Any:
    """Return an argument with no number in it, and with each tensor's description in place of its name."""
    if isinstance(value, dict):
        return tensors.get(value["ref"]) if "ref" in value else {k: _form(v, tensors) for k, v in value.items()}
    if isinstance(value, list):
        return [_form(item, tensors) for item in value]
    return 0 if type(value) in (int, float) else value


def _with_numbers_of(model: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_numbers_of(model[key], item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_numbers_of, model, value))
    return model if type(value) in (int, float) else value


def _without_data(graph: dict[str, Any], coarsening: Coarsening) -> dict[str, Any]:
    tensors, calls, groups = graph["tensors"], list(graph["calls"]), defaultdict(list)
    for index, call in enumerate(calls):
        results = [tensors.get(result["name"]) for result in call["results"]]
        groups[json.dumps([call["target"], call["location"], _form(call["args"], tensors), results])].append(index)
    for series in groups.values():
        last = calls[series[-1]]["args"]
        if len({json.dumps(_with_numbers_of(calls[i]["args"], last)) for i in series}) > MOST_CONSTANTS_OF_A_LINE:
            for index in series:
                calls[index] = {**calls[index], "args": _with_numbers_of(last, calls[index]["args"])}
    return {**graph, "calls": [coarsening.described_call(call) for call in calls]}


def graphs_without_data(graphs: dict[str, Any], coarsening: Coarsening) -> dict[str, Any]:
    """Coarsen the literals. Calls of one line that differ only in many different numbers get those of the last."""
    return {key: _without_data(graph, coarsening) for key, graph in graphs.items()}
