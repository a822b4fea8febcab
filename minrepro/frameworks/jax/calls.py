"""Which calls a script may make, and which it spells as operators."""

from __future__ import annotations

from minrepro.frameworks.vetting import is_listed
from minrepro.model.program import Call

OPERATORS = {"add": "+", "sub": "-", "mul": "*"}
_NAMESPACES = r"jax\.(lax|lax\.linalg|numpy|numpy\.linalg|numpy\.fft|nn|image|experimental\.rnn)"


def is_operation(call: Call) -> bool:
    return is_listed(call, "jax", _NAMESPACES)
