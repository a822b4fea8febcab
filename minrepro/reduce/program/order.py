"""What "smaller" means: fewer ranks, then fewer calls, then fewer elements, then plainer arguments."""

from __future__ import annotations

from minrepro.model.expressions import nodes
from minrepro.model.literals import Value, leaves
from minrepro.model.program import Program
from minrepro.model.strides import restrided
from minrepro.model.tensor import Tensor
from minrepro.reduce.program.rules import Rules

_VALUE_RANKS = {"zeros": 0, "ones": 1, "constant": 2, "normal": 3, "uniform": 3, "data": 5}


def count_elements(program: Program, rules: Rules) -> int:
    """Count the elements of all input tensors, weights included."""
    return sum(t.elements for t in program.inputs.values()) + sum(map(rules.hidden_elements, program.calls))


def _oddities(tensor: Tensor) -> int:
    strides = tensor.strides
    has_gaps = strides is not None and strides != restrided(tensor.shape, strides, tensor.shape, keep_gaps=False)
    flags = (
        strides is not None,
        has_gaps,
        tensor.offset > 0,
        tensor.requires_grad,
        not tensor.leaf,
        tensor.dtype != "float32",
        tensor.device != "cpu",
        tensor.form != "dense",
        len(tensor.dynamic),
        sum(placement.ranks for placement in tensor.placements),
    )
    return sum(flags) + _VALUE_RANKS[tensor.values.kind]


def _magnitude(value: Value) -> int:
    if isinstance(value, float):
        return len(repr(value)) * 1000 + int(min(abs(value), 999) if value == value else 0)
    return abs(value) if isinstance(value, int) else 0


def size_key(program: Program, rules: Rules) -> tuple[int, ...]:
    tensors = program.inputs.values()
    # A tensor that follows a result has no size of its own to shrink.
    shapes = [tensor.shape for tensor in tensors if tensor.like is None]
    following = sum(tensor.elements for tensor in tensors if tensor.like is not None)
    args = [arg for call in program.calls for arg in call.args]
    args += [option for region in program.regions for option in region.options]
    literals = [leaf for arg in args for leaf in leaves(arg.value)]
    return (
        program.world_size,
        len(program.calls),
        sum(len(call.regions) for call in program.calls),
        program.free_bytes is not None,
        count_elements(program, rules) - following,
        len(tensors),
        sum(map(len, shapes)),
        sum(size != 1 for shape in shapes for size in shape),
        sum(map(sum, shapes)),
        len(args) + len(program.settings) + len(program.env) + sum(map(_oddities, tensors)),
        sum(1 for arg in args for _ in nodes(arg.value)),
        sum(len(leaf) for leaf in literals if isinstance(leaf, str) and "\n" in leaf),  # source code
        len(literals) + sum(map(len, program.env.values())),
        sum(map(_magnitude, literals)) + sum(t.offset + _magnitude(t.values.number) for t in tensors),
        -(program.free_bytes or 0),
    )
