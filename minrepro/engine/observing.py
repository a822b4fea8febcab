"""Reads what a script that was rendered for observation has printed about the results of its calls."""

from __future__ import annotations

from dataclasses import replace

from minrepro.model.program import CallResult, Program
from minrepro.model.tensor import Tensor, Values
from minrepro.model.wire import read_tensor, received
from minrepro.probe.layout import OBSERVED_PREFIX
from minrepro.probe.protocol import Observed


def _as_seen(result: CallResult, seen: Tensor | None) -> CallResult:
    """Return a result with what was seen of it. It keeps the recipe that it will have as an input."""
    if seen is None:
        return result
    recipe = Values() if result.tensor.values.data else result.tensor.values
    return replace(result, tensor=replace(seen, values=recipe))


def _observations(output: str) -> dict[int, Observed]:
    """Return the first observation of each call, by its index. A comparison runs each call again, on the CPU."""
    found: dict[int, Observed] = {}
    for line in output.split("\n")[:-1]:
        is_whole = line.endswith("]}")  # a long output has lost its middle
        if line.startswith(OBSERVED_PREFIX) and is_whole:
            observation = received(Observed, line.removeprefix(OBSERVED_PREFIX))
            found.setdefault(observation["call"], observation)
    return found


def observed(program: Program, output: str) -> tuple[Program, int]:
    """Return the program with its results as the output describes them, and how many of its calls returned."""
    calls = list(program.calls)
    observations = _observations(output)
    for index, observation in observations.items():
        seen = {tuple(each.get("path", ())): read_tensor(each) for each in observation["results"]}
        results = tuple(_as_seen(result, seen.get(result.path)) for result in calls[index].results)
        calls[index] = replace(calls[index], results=results)
    program = replace(program, calls=tuple(calls))

    def following(tensor: Tensor) -> Tensor:
        return tensor.resized(program.tensors[tensor.like].shape) if tensor.like else tensor

    return program.map_inputs(following), max(observations, default=-1) + 1
