"""Rules on how a framework may be used, which a whole script can break although each of its calls is well-formed."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from minrepro.model.literals import Lambda
from minrepro.model.program import Program
from minrepro.model.tensor import Tensor


@dataclass(frozen=True)
class UsageRule:
    """It counts as the cause only if the reduced script breaks it and the error speaks of its subject."""

    breach: str  # completes "The script ..."
    subject: str  # a pattern
    is_broken_by: Callable[[Program], bool]


def first_breach(rules: Iterable[UsageRule], program: Program, message: str) -> str | None:
    relevant = (rule for rule in rules if re.search(rule.subject, message, re.IGNORECASE))
    return next((rule.breach for rule in relevant if rule.is_broken_by(program)), None)


def _operands_differ(program: Program, describe: Callable[[Tensor], str | None]) -> bool:
    """Return whether the operands of one call differ in a property. One for which that is None has no say."""
    for call in program.calls:
        is_cast = any(region.kind == "autocast" for region in call.regions)
        described = {describe(program.tensors[name]) for name in call.operands} - {None}
        is_an_op = not call.sink and not any(isinstance(arg.value, Lambda) for arg in call.args)
        if len(described) > 1 and is_an_op and not is_cast:
            return True
    return False


def _mixes_floats(program: Program) -> bool:
    """The floats of one byte always come with scales of another type."""
    has_scales = any(tensor.is_float and tensor.item_bytes == 1 for tensor in program.inputs.values())
    return not has_scales and _operands_differ(program, lambda tensor: tensor.dtype if tensor.is_float else None)


OF_ALL_FRAMEWORKS = (
    UsageRule(
        "gives one call tensors on two devices", r"device|cpu|cuda", lambda p: _operands_differ(p, lambda t: t.device)
    ),
    UsageRule("gives one call floats of two dtypes", r"type", _mixes_floats),
)
