"""Reads the messages of `probe/protocol.py`, and the tensors and calls in them."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from minrepro.model import literals
from minrepro.model.errors import ProtocolError
from minrepro.model.literals import Value
from minrepro.model.program import Arg, Call, Region
from minrepro.model.tensor import Placement, Tensor
from minrepro.probe.protocol import CallDescription, TensorDescription

T = TypeVar("T")


def _lost_keys(sent: Any, read: Any) -> Iterator[str]:
    """msgspec drops the keys that a TypedDict does not have."""
    if isinstance(sent, dict) and sent is not read:
        for key, value in sent.items():
            yield from _lost_keys(value, read[key]) if key in read else [key]
    elif isinstance(sent, list) and isinstance(read, list) and sent is not read:
        for pair in zip(sent, read):
            yield from _lost_keys(*pair)


def bad_message(text: str | bytes, problem: object) -> ProtocolError:
    return ProtocolError(f"This is a bug in minrepro: its probe sent {text[:120]!r}, which is wrong: {problem}")


def received(kind: type[T], text: str | bytes) -> T:
    """Return one JSON message as `kind`. A key that is missing, unknown or of another type is a ProtocolError."""
    try:
        sent = json.loads(text)  # msgspec's own parser refuses the NaN and Infinity that arguments may hold
        read = msgspec.convert(sent, kind)
    except (ValueError, msgspec.ValidationError) as error:
        raise bad_message(text, error) from error
    if unknown := next(_lost_keys(sent, read), None):
        raise bad_message(text, f"unknown key {unknown!r}")
    return read


def read_tensor(data: TensorDescription) -> Tensor:
    strides = data.get("strides")
    return Tensor(
        tuple(data["shape"]),
        data["dtype"],
        data.get("device", "cpu"),
        tuple(strides) if strides else None,
        data.get("offset", 0),
        data.get("requires_grad", False),
        data.get("leaf", True),
        form=data.get("form", "dense"),
        dynamic=tuple(data.get("dynamic", ())),
        levels=tuple(data.get("levels", ())),
        placements=msgspec.convert(data.get("placements", ()), tuple[Placement, ...]),
    )


def _value(data: Any, floats: Sequence[float], is_index: bool = False) -> Value:
    match data:
        case {"float": int(index)}:
            return floats[index]
        case {"list": list(items)}:
            # As a whole index, a list and a tuple mean different things. Inside a tuple they do not.
            return (_value(items, floats),) if is_index else _value(items, floats)
        case {"slice": list(parts)}:
            return literals.Slice(tuple(_value(part, floats) for part in parts))
        case list():
            return tuple(_value(item, floats) for item in data)
    return literals.from_json(data)


def _is_default(value: Value, default: Value) -> bool:
    def spread(item: Value) -> set[Value]:
        return set(item) if isinstance(item, tuple) else {item}

    return value == default or (isinstance(default, int | tuple) and spread(value) == spread(default))


def read_call(template: CallDescription, floats: Sequence[float] = ()) -> Call:
    args = []
    is_indexing = template["target"].endswith("item__")
    for position, data in enumerate(template["args"]):
        value = _value(data["value"], floats, is_indexing and position == 1)
        if "default" not in data or not _is_default(value, literals.from_json(data["default"])):
            args.append(Arg(data["name"], value, data.get("keyword", False), "default" in data))
    regions = tuple(
        Region(
            region["kind"],
            tuple(Arg.option(name, literals.from_json(value)) for name, value in region["options"].items()),
            region.get("number", 0),
        )
        for region in template.get("regions", ())
    )
    return Call(template["target"], tuple(args), regions=regions, location=template.get("location"))
