"""Reads the lines of a journal into Events. `probe/journal.py` writes them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from minrepro.model.program import Call, CallResult
from minrepro.model.recording import Event, Operand
from minrepro.model.tensor import Tensor
from minrepro.model.wire import read_call, read_tensor, received
from minrepro.probe.protocol import CallTemplate, RaisedRecord, TensorDescription

_KEPT_STEPS = 3
_UNSPELLABLE = Call("unknown")


class _CallHead(NamedTuple):
    kind: str
    serial: int
    successes: int
    parent: int
    sequence: int
    node: int
    storages: list[int]
    floats: list[float]


class _DoneHead(NamedTuple):
    kind: str
    serial: int
    storages: list[int]


class _NoteHead(NamedTuple):
    kind: Literal["e", "u", "m"]  # an error, a call that one passed through, or the free memory
    serial: int


@dataclass(frozen=True)
class RaisedError:
    """The error of the call `serial`."""

    serial: int
    type: str
    message: str
    time: float
    details: dict[str, Any]


@dataclass
class Records:
    """All that the lines of one journal say."""

    events: dict[int, Event] = field(default_factory=dict)
    frameworks: dict[int, str] = field(default_factory=dict)
    errors: list[RaisedError] = field(default_factory=list)
    left: set[int] = field(default_factory=set)  # calls that an error passed through
    free_bytes: list[int] = field(default_factory=list)


def _tensor(description: TensorDescription) -> Tensor:
    try:
        return read_tensor(description)
    except ValueError:  # well-formed, but nothing that a script could make
        return Tensor((), "unknown")


def _call(template: CallTemplate, floats: list[float]) -> Call:
    try:
        return read_call(template, floats)
    except ValueError:  # likewise: a function or an argument whose name is no Python name
        return _UNSPELLABLE


class _Reader:
    """Templates repeat at every step, so each is parsed once."""

    def __init__(self) -> None:
        self._templates: dict[bytes, tuple[CallTemplate, list[Tensor]]] = {}
        self._outputs: dict[bytes, tuple[list[TensorDescription], list[Tensor]]] = {}
        self._calls: dict[tuple[object, ...], Call] = {}
        self.records = Records()

    @staticmethod
    def _operands(
        described: list[TensorDescription], tensors: list[Tensor], storages: list[int]
    ) -> tuple[Operand, ...]:
        triples = zip(storages, described, tensors)
        return tuple(Operand(storage, data.get("start", 0), tensor) for storage, data, tensor in triples)

    def _begin(self, head: bytes, text: bytes) -> None:
        numbers = head.replace(b"nan", b"NaN").replace(b"inf", b"Infinity")
        _, serial, successes, parent, sequence, node, storages, floats = received(_CallHead, numbers)
        if text not in self._templates:
            template = received(CallTemplate, text)
            self._templates[text] = template, list(map(_tensor, template.get("operands", [])))
        template, tensors = self._templates[text]
        if (key := (text, *floats)) not in self._calls:
            self._calls[key] = _call(template, floats)
        self.records.frameworks[serial] = template["framework"]
        self.records.events[serial] = Event(
            serial,
            self._calls[key],
            self._operands(template.get("operands", []), tensors, storages),
            finished=False,
            replayable=template.get("replayable", True) and self._calls[key] is not _UNSPELLABLE,
            parent=parent,
            sequence=sequence,
            node=node,
            successes=successes,
            settings=template.get("settings", {}),
            graph=template.get("graph"),
            phase=template["phase"],
        )

    def _end(self, head: bytes, text: bytes) -> None:
        _, serial, storages = received(_DoneHead, head)
        if text not in self._outputs:
            described = received(list[TensorDescription], text)
            self._outputs[text] = described, list(map(_tensor, described))
        if event := self.records.events.get(serial):
            outputs = self._operands(*self._outputs[text], storages)
            paths = (tuple(data.get("path", ())) for data in self._outputs[text][0])
            results = (CallResult(f"{serial}:{i}", o.tensor, path) for i, (o, path) in enumerate(zip(outputs, paths)))
            call = replace(event.call, results=tuple(results))
            self.records.events[serial] = replace(event, call=call, outputs=outputs, finished=True)

    def _note(self, head: bytes, text: bytes) -> None:
        kind, serial = received(_NoteHead, head)
        if kind == "m":
            self.records.free_bytes.append(received(int, text))
            return
        if kind == "e":
            self.records.errors.append(RaisedError(serial, **received(RaisedRecord, text)))
        self.records.left.add(serial)

    def read(self, line: bytes) -> None:
        head, _, text = line.partition(b"\t")
        {b'["c"': self._begin, b'["d"': self._end}.get(head[:4], self._note)(head, text)


def recent(lines: list[bytes]) -> list[bytes]:
    """Return the last few training steps. Reading further back would only make a long run slower to reduce."""
    steps = 0
    for index in range(len(lines) - 1, -1, -1):
        steps += b'"target":"torch.Tensor.backward"' in lines[index]
        if steps > _KEPT_STEPS:
            return lines[index:]
    return lines


def whole_lines(content: bytes) -> list[bytes]:
    """Return the lines of a file, less one that the process died in. That is the only damage that is forgiven."""
    return content.split(b"\n")[:-1]


def read_records(lines: list[bytes]) -> Records:
    reader = _Reader()
    for line in lines:
        reader.read(line)
    return reader.records
