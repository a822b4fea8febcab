"""From a recorded graph to a Program. `probe/tensorflow/graphs.py` describes the form."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minrepro.frameworks.tensorflow.calls import COMPILED, FUNCTION, may_replay
from minrepro.model import literals
from minrepro.model.errors import UsageError
from minrepro.model.literals import Ref, Value, leaves
from minrepro.model.program import Arg, Call, CallResult, Program
from minrepro.model.recording import Event, Recording
from minrepro.model.strides import Shape
from minrepro.model.tensor import Tensor, Values

_USUAL_BATCH = 32
_USUAL_SIZE = 32
_ARITHMETIC = {"AddV2": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Maximum": max}


@dataclass(frozen=True)
class Graph:
    """A lifted graph, whose calls can still be found by the names that errors give them."""

    program: Program
    names: tuple[str, ...]  # of the node behind each call
    loops: tuple[int | None, ...]  # the number of the loop that each call stands in

    @property
    def loop_bodies(self) -> list[list[int]]:
        numbers = dict.fromkeys(number for number in self.loops if number is not None)
        return [[index for index, each in enumerate(self.loops) if each == number] for number in numbers]

    def named(self, mentions: Sequence[str]) -> list[int]:
        """Return the calls that an error means. Inlining and rewriting put prefixes before a node's own name."""
        for mention in mentions:
            found = [
                i for i, name in enumerate(self.names) if mention == name or mention.endswith(("/" + name, "_" + name))
            ]
            longest = max((len(self.names[index]) for index in found), default=0)
            if found:
                return [index for index in found if len(self.names[index]) == longest]
        return []


def _values(constant: Any) -> Values:
    array = np.asarray(constant)
    if array.dtype.kind not in "biuf":
        raise ValueError("a constant is not a number")
    return Values.of(array.flat[0].item()) if len(np.unique(array)) == 1 else Values.recorded(array)


def _dataset_batch(recording: Recording) -> int:
    """A graph that reads from an iterator never shows its batch size, but the op that made the dataset does."""
    sizes = (event.call.get("batch_size") for event in (*recording.earlier, *recording.events))
    return next((size for size in sizes if type(size) is int and size > 0), _USUAL_BATCH)


def _sliced(call: Call) -> Value:
    masks = {arg.name for arg in call.args if arg.optional}
    match call.get("input"), call.get("begin"), call.get("end"), call.get("strides"):
        case tuple(items), (int(begin),), (int(end),), (1,) if not masks & {"ellipsis_mask", "new_axis_mask"}:
            if "shrink_axis_mask" in masks:
                return items[begin] if -len(items) <= begin < len(items) else None
            return items[None if "begin_mask" in masks else begin : None if "end_mask" in masks else end]
    return None


def _computed(call: Call) -> Value:
    values, x, y = call.get("values"), call.get("x"), call.get("y")
    if call.name == "StridedSlice":
        return _sliced(call)
    if call.name == "Pack" and not call.get("axis"):
        return values
    if call.name == "ConcatV2" and isinstance(values, tuple) and call.results[0].tensor.rank == 1:
        return tuple(leaves(values))
    if call.name in _ARITHMETIC and type(x) is int and type(y) is int:
        return int(_ARITHMETIC[call.name](x, y))  # type: ignore[operator]
    return None


def _folded(call: Call, constants: dict[str, Value], shape_of: Callable[[str], Shape | None]) -> list[Value]:
    """Work out shape arithmetic, so that the op it feeds can stand alone. A result that is not known is None."""
    if call.name in ("Shape", "ShapeN"):
        return [shape_of(name) for name in call.operands]
    call = call.substituted(constants)
    is_integer = len(call.results) == 1 and call.results[0].tensor.dtype in ("int32", "int64")
    is_known = not any(isinstance(leaf, Ref) for arg in call.args for leaf in leaves(arg.value))
    return [_computed(call)] if is_integer and is_known else []


class _Lifter:
    def __init__(self, recording: Recording, event: Event, fold: bool) -> None:
        self._recording, self._event, self._fold = recording, event, fold
        self._device = "cuda" if event.call.get("device") == "cuda" else "cpu"
        self._open_sizes: dict[int, int] = {}  # axis -> the size that a fed tensor had where the graph left it open
        self._batch = _dataset_batch(recording)
        self._tensors: dict[str, Tensor] = {}
        self._guessed: set[str] = set()  # tensors with an open size other than the batch
        self._constants: dict[str, Value] = {}
        self._fed: dict[str, Value] = {}
        self._calls: list[Call] = []
        self._names: list[str] = []
        self._loops: list[int | None] = []

    def _feed(self, number: int, declared: list[int | None] | None) -> None:
        """Add a fed tensor, named as the recorded values of the event's operands are."""
        tensor, name = self._event.operands[number].tensor, f"{self._event.serial}.{number}"
        self._tensors[name], self._fed[f"{number}:0"] = tensor, Ref(name)
        for axis, (size, actual) in enumerate(zip(declared or (), tensor.shape)):
            if size is None:
                self._open_sizes.setdefault(axis, actual)

    def _result(self, name: str, output: dict[str, Any], device: str) -> CallResult:
        sizes = output["shape"]
        if sizes is None or None in sizes[1:]:
            self._guessed.add(name)
        shape = tuple(
            self._open_sizes.get(axis, _USUAL_SIZE if axis else self._batch) if size is None else int(size)
            for axis, size in enumerate(sizes or ())
        )
        self._tensors[name] = Tensor(shape, output["dtype"], device)
        return CallResult(name, self._tensors[name], tuple(map(int, output["path"])))

    def _know(self, name: str, constant: Any) -> None:
        tensor = self._tensors[name] = replace(self._tensors[name], values=_values(constant))
        if "int" in tensor.dtype:
            self._constants[name] = literals.from_json(np.asarray(constant).tolist())

    def _shape_of(self, name: str) -> Shape | None:
        return None if name in self._guessed else self._tensors[name].shape

    def _arg(self, data: dict[str, Any]) -> Arg:
        known = {**self._fed, **self._constants} if data.get("structural") else self._fed
        value = literals.map_leaves(
            literals.from_json(data["value"]),
            lambda leaf: known.get(leaf.name, leaf) if isinstance(leaf, Ref) else leaf,
        )
        return Arg(data["name"], value, keyword=True, optional="default" in data)

    def add(self, number: int, node: dict[str, Any]) -> None:
        if node.get("fed"):
            self._feed(number, node["outputs"][0]["shape"])
            return
        device = "cpu" if node["on_cpu"] else self._device
        results = tuple(self._result(f"{number}:{i}", output, device) for i, output in enumerate(node["outputs"]))
        if node.get("constant") is not None:
            self._know(results[0].name, node["constant"])
        if not node.get("replayable") or not results:
            return
        call = Call(node["target"], tuple(map(self._arg, node["args"])), results)
        if not may_replay(call, [self._tensors[name] for name in call.operands]):
            return
        values = _folded(call, self._constants, self._shape_of) if self._fold else []
        if len(values) == len(results) and None not in values:
            for result, value in zip(results, values):
                self._know(result.name, value)
            return
        self._calls.append(replace(call, regions=(COMPILED if node["compiled"] else FUNCTION,)))
        self._names.append(str(node["name"]))
        self._loops.append(node.get("loop"))

    def graph(self) -> Graph:
        everything = Program(self._tensors, (), self._event.settings, self._recording.env)
        return Graph(everything.with_calls(self._calls), tuple(self._names), tuple(self._loops))


def lift_graph(recording: Recording, event: Event, fold: bool = True) -> Graph:
    """Without `fold`, shapes are computed at run time, which is right even where an open size was guessed wrongly."""
    lifter = _Lifter(recording, event, fold)
    try:
        for number, node in enumerate(recording.graphs.get(event.graph or "", {"nodes": ()})["nodes"]):
            lifter.add(number, node)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"The recording holds a damaged TensorFlow graph: {error!r}") from error
    return lifter.graph()
