"""A graph that torch.compile took, as a Program inside a compile region."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from minrepro.model.program import Arg, CallResult, Program, Region
from minrepro.model.wire import read_call, read_tensor


def lift_graph(graph: dict[str, Any]) -> Program:
    tensors = {name: read_tensor(data) for name, data in graph["tensors"].items()}
    backend = str(graph["backend"])
    region = Region("compile", () if backend == "inductor" else (Arg.option("backend", backend),))
    calls = (
        replace(
            read_call(data),
            results=tuple(CallResult(r["name"], tensors[r["name"]], tuple(r["path"])) for r in data["results"]),
            regions=(region,),
        )
        for data in graph["calls"]
        if all(result["name"] in tensors for result in data["results"])
    )
    return Program(tensors, ()).with_calls(call for call in calls if set(call.operands) <= tensors.keys())
