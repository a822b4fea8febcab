"""The calls of public functions, such as `jax.nn.log_softmax`, that a recorded computation was traced from."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from minrepro.frameworks.jax.graphs import Lifter
from minrepro.model.program import Call, Program

_KERNEL = "pallas_call"
_OF_A_FAMILY = re.compile(r"dot_general|conv_general_dilated")
_OF_CUDNN = re.compile(r"dot_product_attention_|rnn_")  # these are lifted to the public call as it is


def shows_less_than_its_primitive(target: str, primitives: list[str]) -> bool:
    """Return whether the call only spells a primitive, or a product whose family has names for its sizes."""
    is_product = target.rpartition(".")[0] == "jax.numpy" and any(map(_OF_A_FAMILY.match, primitives))
    return is_product or target.startswith("jax.lax.") or any(map(_OF_CUDNN.match, primitives))


@dataclass(frozen=True)
class PublicCall:
    """One call alone, and the primitives that it has made."""

    program: Program
    primitives: list[str]

    @property
    def runs_a_kernel(self) -> bool:
        """Whether it runs a Pallas kernel, for which no other call can stand."""
        return _KERNEL in self.primitives

    def has_made(self, call: Call) -> bool:
        is_same_line = call.location == self.program.calls[0].location
        return is_same_line and any(primitive.startswith(call.name) for primitive in self.primitives)


def _telling(graph: dict[str, Any]) -> list[dict[str, Any]]:
    calls = graph.get("calls", ())
    return [call for call in calls if not shows_less_than_its_primitive(call["call"], call["primitives"])]


def each_alone(graph: dict[str, Any]) -> list[PublicCall]:
    lifted = ((Lifter(graph).public(call), call["primitives"]) for call in _telling(graph))
    return [PublicCall(program, primitives) for program, primitives in lifted if program and program.inputs]


def side_by_side(graph: dict[str, Any]) -> Program | None:
    """Return all the calls, each on inputs of its own."""
    lifter = Lifter(graph)
    programs = [program for call in _telling(graph) if (program := lifter.public(call))]
    return programs[-1] if programs else None
