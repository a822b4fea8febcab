"""PyTorch's binding of each family of ops, one to a file."""

from __future__ import annotations

from dataclasses import replace

from minrepro.frameworks.binding import Slot
from minrepro.frameworks.building import Builder, Usage
from minrepro.frameworks.torch.lift import backward_call
from minrepro.model.literals import Value
from minrepro.model.program import Program
from minrepro.ops.base import OUTPUT

FUNCTIONAL = "torch.nn.functional."
IMAGE = ("input", "self")  # the first operand, as a public call and an aten op name it
GRADIENT_SLOTS = dict.fromkeys(("grad_output", "grad_out"), Slot(OUTPUT))


def finished(build: Builder, usage: Usage, settings: dict[str, Value] | None = None) -> Program:
    """Return the calls, their backward pass if the usage has one, and a wait for the device."""
    program = build.program()
    if usage.is_backward:
        program = replace(program, calls=(*program.calls, backward_call(program.calls[-1].results[0])))
    return replace(program, settings={**usage.settings, **(settings or {}), "synchronize": True})
