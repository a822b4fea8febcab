"""Changes that are known to steer a call away from a faulty kernel."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from minrepro.model.literals import Value
from minrepro.model.program import Program
from minrepro.model.twin import Twin
from minrepro.reduce.program.tensors import retyped


@dataclass(frozen=True)
class Workaround(Twin[Program]):
    """A twin that the user could adopt."""

    text: str  # what the user would write


def setting(where: str, text: str, **settings: Value) -> Workaround:
    named = {name.replace("__", "."): value for name, value in settings.items()}
    return Workaround(where, lambda program: replace(program, settings={**program.settings, **named}), text)


def variable(name: str, value: str) -> Workaround:
    text = f"{name}={value}"
    return Workaround(f"with {text}", lambda program: replace(program, env={**program.env, name: value}), text)


def without_regions(where: str, text: str, *kinds: str) -> Workaround:
    return Workaround(where, lambda p: p.without_regions(*(r for r in p.regions if r.kind in kinds)), text)


def in_float32(program: Program) -> Iterator[Workaround]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in program.inputs.values()):
        if dtype in ("float16", "bfloat16", "float64", "int8"):
            apply = functools.partial(retyped, old=dtype, new="float32")
            yield Workaround("in float32", apply, f"float32 in place of {dtype}", is_same_call=False)
