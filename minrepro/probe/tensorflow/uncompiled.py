"""--compare eager: runs a function that XLA compiles again, with and without XLA, and puts its variables back."""

from __future__ import annotations

import re
from typing import Any, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from ..journal import Journal
from ..verdicts import Schedule, Wrong, judge_compiled, nudge_for, scale_of
from .functions import value_of
from .graphs import describe_function, is_compiled

# XLA draws other random numbers, and what a graph has read from an iterator cannot be put back.
UNREPEATABLE = re.compile(r"Random|Truncated|Multinomial|Iterator|Collective|Print|PyFunc|Summary|Table")


def _without_xla(function: Any) -> str:
    definition = type(function.cached_definition)()
    definition.CopyFrom(function.cached_definition)
    definition.signature.name += "_uncompiled"
    del definition.attr["_XlaMustCompile"]
    if not context.context().has_function(definition.signature.name):
        context.context().add_function_def(definition)
    return str(definition.signature.name)


def _floats(values: Sequence[Any]) -> list[Any]:
    return [
        v.numpy().astype(np.float64) for v in values if v.dtype.is_floating or v.dtype.is_integer or v.dtype.is_bool
    ]


def evaluate(name: str, outputs: int, inputs: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """Run a function, and put its variables back. `values` holds one for each input, or where its variable starts."""
    handles = [(item, value) for item, value in zip(inputs, values) if item.dtype == tf.resource]
    before = [value_of(handle) for handle, _ in handles]
    try:
        for handle, value in handles:
            tf.raw_ops.AssignVariableOp(resource=handle, value=tf.identity(value))
        given = [item if item.dtype == tf.resource else value for item, value in zip(inputs, values)]
        results = context.context().call_function(name.encode(), given, outputs) or []
        return _floats([*results, *(value_of(handle) for handle, _ in handles)])
    finally:
        for (handle, _), value in zip(handles, before):
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)


class Comparison:
    """Compares the results of a function, and the values that it leaves in its variables."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._schedule = Schedule(journal)
        self._without_xla: set[bytes] = set()  # the names of functions that one look has told all about

    def _wrong(self, function: Any, inputs: Sequence[Any], values: Sequence[Any], nodes: list[Any]) -> Wrong | None:
        is_short = any(output["dtype"] in ("float16", "bfloat16") for node in nodes for output in node["outputs"])
        name, outputs = _without_xla(function), len(function.cached_definition.signature.output_arg)
        noise = np.random.default_rng(0)

        def nudge(value: Any) -> Any:
            factors = 1 + nudge_for(is_short) * noise.standard_normal(value.shape)
            return tf.cast(tf.cast(value, tf.float64) * factors, value.dtype) if value.dtype.is_floating else value

        got = evaluate(function.cached_definition.signature.name, outputs, inputs, values)
        want = evaluate(name, outputs, inputs, values)
        with np.errstate(all="ignore"):
            return judge_compiled(
                got,
                want,
                is_short,
                lambda: None,
                lambda: evaluate(name, outputs, inputs, list(map(nudge, values))),
                is_exact=not any("float" in output["dtype"] for node in nodes for output in node["outputs"]),
            )

    def before(self, serial: int, function: Any, inputs: Sequence[Any]) -> None:
        if function.name in self._without_xla:
            return
        if not self._schedule.is_due(function.name, tuple(str(i.shape) for i in inputs)):
            return
        if not is_compiled(function):
            self._without_xla.add(function.name)
            if any(node.get("compiled") for node in describe_function(function)["nodes"]):
                self._schedule.count("it stands inside a function without XLA")
            return
        nodes, wrong = describe_function(function)["nodes"], None
        is_repeatable = not any(UNREPEATABLE.search(node.get("target", "")) for node in nodes)
        try:
            values = [value_of(item) if item.dtype == tf.resource else item for item in inputs]
            is_repeatable &= all(value is not None for value in values)  # each resource is a variable
            wrong = self._wrong(function, inputs, values, nodes) if is_repeatable else None
        except tf.errors.OpError:  # an op that only XLA has
            is_repeatable = False
        if wrong is None:
            obstacle = "it draws random numbers, reads a data set, or has an op that only XLA can run"
            self._schedule.count(None if is_repeatable else obstacle)
            return
        arrays = {str(index): np.asarray(value) for index, value in enumerate(values) if value.dtype.is_floating}
        for index, array in arrays.items() if self._journal.options.get("values", True) else ():
            array = array.astype(np.float32) if array.itemsize < 4 else array
            self._journal.keep_values(f"{serial}.{index}", array.dtype.name, array.shape, array.tobytes())
        scales = {index: scale_of(array.astype(np.float64)) for index, array in arrays.items()}
        message = f"The result of a compiled graph {wrong.fault}"
        self._journal.stop_run("miscompiled", serial, message, check=wrong.check, scales=scales)
