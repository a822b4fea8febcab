"""Runs the graph of a function op by op, on copies of its variables, so that each op's result can be looked at.

No Python of the script's runs, and no op that would reach anything outside the copies. The result of such an op is
`None`, for unknown, and so is all that is computed from it.
"""

from __future__ import annotations

import re
from typing import Any, Callable, Mapping, Sequence

import tensorflow as tf
from tensorflow.python.eager import context, execute

from .graphs import CALLS, function_named

_DRAWS_RANDOM_NUMBERS = re.compile(r"Random|Truncated|Multinomial")
_OWN_SEED = 0x5EED  # a kernel is cached by its seeds, and keeps its state: the script's must not be drawn from


def copy_of_variable(value: Any) -> Any:
    """Return the handle of a new variable with this value."""
    with tf.device(value.device):
        handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name=context.anonymous_name())
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return handle


def _attribute(op: Any, definition: Any) -> Any:
    if definition.name in ("seed", "seed2") and _DRAWS_RANDOM_NUMBERS.search(op.type):
        return _OWN_SEED
    value = op.get_attr(definition.name)
    if definition.type == "shape":
        return execute.make_shape(tf.TensorShape(value), definition.name)
    if definition.type == "list(shape)":
        return [execute.make_shape(tf.TensorShape(each), definition.name) for each in value]
    return value


def _is_self_contained(op: Any) -> bool:
    """Return whether the op changes nothing but variables that it is given, which are copies here."""
    if any("func" in definition.type for definition in op.op_def.attr):
        return False
    uses_variable = any(tensor.dtype == tf.resource for tensor in op.inputs)
    return not op.op_def.is_stateful or uses_variable or bool(_DRAWS_RANDOM_NUMBERS.search(op.type))


class Replay:
    """`before_op` is shown each op of the graph just before it runs."""

    def __init__(self, before_op: Callable[[Any], None]) -> None:
        self._before_op = before_op

    def of_function(self, function: Any, inputs: Sequence[Any], known: Mapping[str, Any] | None = None) -> list[Any]:
        """Return the function's outputs. `known` holds, by name, the tensors that the real run has given away."""
        graph = function.graph
        values = {**dict(zip((tensor.name for tensor in graph.inputs), inputs)), **(known or {})}
        for op in graph.get_operations():
            if op.outputs and op.outputs[0].name in values:
                continue
            results = self._of_op(op, [values.get(tensor.name) for tensor in op.inputs])
            values.update(zip((tensor.name for tensor in op.outputs), results))
        return [values.get(tensor.name) for tensor in graph.outputs if tensor is not None]

    def _of_op(self, op: Any, inputs: list[Any]) -> Sequence[Any]:
        kind = op.type.replace("Stateless", "")
        if op.type in ("Identity", "IdentityN"):
            return inputs
        if op.type == "Const":
            return [tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype)]
        if op.type in CALLS:
            return self._of_body(op, op.get_attr("f"), inputs)
        if kind == "While":
            return self._of_loop(op, inputs)
        if kind in ("If", "Case"):
            return self._of_branch(op, inputs[0], inputs[1:])
        if op.type == "Placeholder" or any(value is None for value in inputs) or not _is_self_contained(op):
            return []
        attributes = [item for each in op.op_def.attr for item in (each.name, _attribute(op, each))]
        self._before_op(op)
        try:
            return execute.execute(op.type, len(op.outputs), inputs, tuple(attributes), context.context()) or []
        except tf.errors.OpError:  # an op that only XLA has
            return []

    def _of_body(self, op: Any, body: Any, inputs: Sequence[Any]) -> list[Any]:
        function = function_named(op.graph, body.name)
        return [] if function is None else self.of_function(function, inputs)

    def _of_loop(self, op: Any, state: list[Any]) -> list[Any]:
        while state:
            goes_on = next(iter(self._of_body(op, op.get_attr("cond"), state)), None)
            if goes_on is None:
                return []
            if not goes_on:
                break
            state = self._of_body(op, op.get_attr("body"), state)
        return state

    def _of_branch(self, op: Any, choice: Any, inputs: Sequence[Any]) -> list[Any]:
        if choice is None:
            return []
        if op.type.endswith("If"):
            return self._of_body(op, op.get_attr("then_branch" if choice else "else_branch"), inputs)
        branches, index = op.get_attr("branches"), int(choice)
        return self._of_body(op, branches[index if 0 <= index < len(branches) else -1], inputs)
