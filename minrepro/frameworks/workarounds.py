"""Changes that are known to steer a call away from a faulty kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from minrepro.model.literals import Value
from minrepro.model.program import Program
from minrepro.reduce.program.tensors import retyped


@dataclass(frozen=True)
class Workaround:
    """A change that the user could make, and the same change to a Program."""

    text: str  # what the user would write
    apply: Callable[[Program], Program]


def setting(text: str, **settings: Value) -> Workaround:
    named = {name.replace("__", "."): value for name, value in settings.items()}
    return Workaround(text, lambda program: replace(program, settings={**program.settings, **named}))


def variable(name: str, value: str) -> Workaround:
    return Workaround(f"{name}={value}", lambda program: replace(program, env={**program.env, name: value}))


def in_float32(program: Program) -> Iterator[Workaround]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in program.inputs.values()):
        if dtype in ("float16", "bfloat16", "int8"):
            yield Workaround(f"float32 in place of {dtype}", functools.partial(retyped, old=dtype, new="float32"))
