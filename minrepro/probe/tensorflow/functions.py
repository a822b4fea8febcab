"""Keeps what it takes to replay one call of a `tf.function`: its variables as they were, and what it read or drew."""

from __future__ import annotations

import re
import threading
from typing import Any, Callable, Sequence

import tensorflow as tf
from tensorflow.python.eager import context

from .graphs import is_compiled
from .replay import Replay, copy_of_variable

_UNREPEATABLE = re.compile(r"IteratorGetNext|^Random|^Truncated|^Multinomial|PyFunc|^LookupTableFind")


def value_of(handle: Any) -> Any:
    """Return a variable's value, or None for another resource. TensorFlow copies it only if the variable is written."""
    forms: Any = getattr(getattr(handle, "_handle_data", None), "shape_and_type", ())
    if len(forms) != 1:
        return None
    return tf.identity(tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.as_dtype(forms[0].dtype)))


class _Telling:
    """A copy of a function that also returns what it has read or drawn. It runs in the function's place, every time."""

    def __init__(self, function: Any, sources: Sequence[Any]) -> None:
        definition = type(function.cached_definition)()
        definition.CopyFrom(function.cached_definition)
        definition.signature.name += "_telling"
        self.name = definition.signature.name.encode()
        self.tensors: list[str] = []
        for op in sources:
            for index, tensor in enumerate(op.outputs):
                output = f"told_{len(self.tensors)}"
                definition.signature.output_arg.add(name=output, type=tensor.dtype.as_datatype_enum)
                definition.ret[output] = f"{op.name}:{op.op_def.output_arg[0].name}:{index}"
                self.tensors.append(tensor.name)
        context.context().add_function_def(definition)


class FunctionCall:
    """One call, which is made just after this object is."""

    def __init__(self, function: Any, inputs: Sequence[Any]) -> None:
        self.function = function
        self.inputs = inputs
        self.variables = {index: value_of(item) for index, item in enumerate(inputs) if item.dtype == tf.resource}
        self.told: dict[str, Any] = {}

    def given(self) -> list[Any]:
        """Return the values that the call started from."""
        values = (self.variables.get(index, item) for index, item in enumerate(self.inputs))
        return [value for value in (*values, *self.told.values()) if value is not None]

    def changes(self) -> list[tuple[Any, Any]]:
        """Return the value of each variable before the call, and now."""
        known = {index: value for index, value in self.variables.items() if value is not None}
        return [(value, value_of(self.inputs[index])) for index, value in known.items()]

    def copied_inputs(self) -> list[Any]:
        inputs = list(self.inputs)
        for index, value in self.variables.items():
            inputs[index] = None if value is None else copy_of_variable(value)
        return inputs

    def replay(self, inputs: Sequence[Any], before_op: Callable[[Any], None]) -> list[Any]:
        return Replay(before_op).of_function(self.function, inputs, self.told)


class FunctionCalls(threading.local):
    """Makes each call tell what a replay could not get again."""

    current: FunctionCall | None = None
    _telling: dict[bytes, _Telling | None] = {}  # noqa: RUF012 - shared by all threads, as TensorFlow's functions are

    def begin(self, function: Any, inputs: Sequence[Any]) -> FunctionCall:
        if function.name not in self._telling:
            ops = () if is_compiled(function) else function.graph.get_operations()  # more outputs would change fusion
            sources = [op for op in ops if _UNREPEATABLE.search(op.type) and len(op.op_def.output_arg) == 1]
            self._telling[function.name] = _Telling(function, sources) if sources else None
        self.current = FunctionCall(function, inputs)
        return self.current

    def run(self, call_function: Any, owner: Any, name: bytes, tensor_inputs: Any, num_outputs: int) -> Any:
        """Stand in for `Context.call_function`."""
        call, self.current = self.current, None
        telling = self._telling.get(name)
        if call is None or telling is None:
            return call_function(owner, name, tensor_inputs, num_outputs)
        outputs = call_function(owner, telling.name, tensor_inputs, num_outputs + len(telling.tensors)) or []
        call.told = dict(zip(telling.tensors, outputs[num_outputs:]))
        return outputs[:num_outputs] or None
