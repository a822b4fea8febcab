"""JAX's binding of each family of ops, one to a file. XLA does not use cuDNN's batch norm, so that has none."""

from __future__ import annotations

from dataclasses import replace

from minrepro.frameworks.building import Builder, Usage
from minrepro.frameworks.call_view import CallView
from minrepro.model.literals import Symbol
from minrepro.model.program import Program

ADDERS = frozenset(("add",))
_WIDE_DTYPES = ("float64", "int64", "uint64", "complex128")


def finished(build: Builder, usage: Usage) -> Program:
    """Return the calls compiled, and differentiated if the usage is."""
    program = build.program("jit", "grad") if usage.is_backward else build.program("jit")
    is_wide = any(tensor.dtype in _WIDE_DTYPES for tensor in program.inputs.values())
    return replace(program, settings={"jax_enable_x64": True}) if is_wide else program


def result_dtype(view: CallView) -> str | None:
    """Return the dtype that a convolution or a product is asked for, unless it is that of its first operand."""
    wanted = view.call.get("preferred_element_type")
    name = wanted.name.removeprefix("jnp.") if isinstance(wanted, Symbol) else None
    return None if name == view.dtype("lhs") else name


def precision_of(view: CallView) -> str | None:
    precision = view.call.get("precision")
    return precision if isinstance(precision, str) else None
