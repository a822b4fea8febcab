"""A graph that torch.compile or torch.export took, as a Program inside such a region."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from minrepro.frameworks import replay
from minrepro.frameworks.torch import export
from minrepro.frameworks.torch.calls import writes_in_place
from minrepro.frameworks.torch.lift import public_call
from minrepro.model import literals
from minrepro.model.expressions import inlined
from minrepro.model.literals import Apply, Lambda, Value
from minrepro.model.program import Arg, Call, CallResult, Program, Region
from minrepro.model.tensor import Tensor
from minrepro.model.wire import read_call, read_tensor

_BACKENDS = ("eager", "aot_eager", "cudagraphs")  # a script cannot name the user's own


def _nested(data: Any, tensors: dict[str, Tensor]) -> Value:
    """Return an argument that may be a function, or hold one."""
    if isinstance(data, dict) and "function" in data:
        body = inlined([_call(call, tensors) for call in data["calls"]], literals.from_json(data["returns"]), {})
        return None if body is None else Lambda(tuple(data["function"]), body)
    if isinstance(data, dict) and "apply" in data:
        return Apply(data["apply"], tuple(_nested(item, tensors) for item in data["args"]))
    return literals.from_json(data)


def _call(data: Any, tensors: dict[str, Tensor]) -> Call:
    holders = [a for a in data["args"] if isinstance(a["value"], dict) and {"function", "apply"} & a["value"].keys()]
    nested = {arg["name"]: _nested(arg["value"], tensors) for arg in holders}
    plain: Any = {**data, "args": [{**arg, "value": ""} if arg in holders else arg for arg in data["args"]]}
    call = read_call(plain)
    results = (
        CallResult(r["name"], tensors[r["name"]], tuple(r["path"])) for r in data["results"] if r["name"] in tensors
    )
    return replace(call.with_values(**nested), results=tuple(results))


def lift_graph(graph: dict[str, Any], around: tuple[Region, ...] = ()) -> Program:
    """`around` holds the regions in which the compiled function was called."""
    tensors = {name: read_tensor(data) for name, data in graph["tensors"].items()}
    options = dict(graph.get("options", {}))
    if options.get("backend") not in _BACKENDS:
        options.pop("backend", None)
    kind = export.KIND if graph.get("kind") == export.KIND else "compile"
    region = Region(kind, tuple(Arg.option(name, literals.from_json(value)) for name, value in options.items()))
    calls = [call for data in graph["calls"] if set((call := _call(data, tensors)).operands) <= tensors.keys()]
    if kind == export.KIND:  # its graph is of aten ops
        calls = [public_call(call, tensors) for call in calls]
    if graph.get("outputs"):  # some calls only served an op that has become a public call again
        calls = replay.alive(calls, graph["outputs"], has_effect=writes_in_place)
    return Program(tensors, ()).with_calls(replace(call, regions=(*around, region, *call.regions)) for call in calls)
