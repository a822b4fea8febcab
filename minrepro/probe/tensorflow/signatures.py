"""An op's inputs and attributes, under the names that `tf.raw_ops` gives them."""

from __future__ import annotations

import functools
import inspect
import re
from typing import Any, Callable, Sequence

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from ..protocol import ArgumentDescription, CallDescription

# Integer inputs that configure an op and are not its data. A script spells them as literals.
_STRUCTURAL = re.compile(
    r"(\w+_)?(shape|sizes?|dims?|axis|axes|splits)|perm|paddings|begin|end|strides|ksize|multiples|crops|dimension"
    r"|depth|k|num_\w+|fft_length|shift|start|limit|delta"
)
_REQUIRED = inspect.Parameter.empty


class Unspellable(Exception):
    """An attribute that no literal can stand for, such as a function."""


def _attribute(kind: str, value: Any) -> Any:
    if kind.startswith("list("):
        return [_attribute(kind[5:-1], item) for item in value]
    if kind == "type":
        return {"symbol": "tf." + tf.as_dtype(value).name}
    if kind == "shape":
        shape = tf.TensorShape(value)
        return None if shape.rank is None else shape.as_list()
    if kind == "string":
        return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    if kind == "float":
        return float(f"{float(value):.7g}")  # attributes are single precision
    if kind in ("int", "bool"):
        return int(value) if kind == "int" else bool(value)
    raise Unspellable(kind)


class Signature:
    """Maps what the runtime is given for one op to the arguments of its Python function."""

    def __init__(self, definition: Any, function: Any) -> None:
        self.op: str = definition.name
        self.inputs = list(definition.input_arg)
        self.is_list = [bool(item.number_attr or item.type_list_attr) for item in self.inputs]
        inferred = {name for item in self.inputs for name in (item.type_attr, item.number_attr, item.type_list_attr)}
        own = [attribute for attribute in definition.attr if attribute.name not in inferred]
        own.sort(key=lambda attribute: attribute.HasField("default_value"))
        self.attributes = {attribute.name: attribute.type for attribute in own}
        self._parameters = dict(inspect.signature(function).parameters) if function else {}
        # The Python API renames some arguments, but keeps their order.
        names = [*(item.name for item in self.inputs), *self.attributes]
        renamed = (name for name in self._parameters if name not in names)
        self._public = {name: name if name in self._parameters else next(renamed, name) for name in names}
        self.is_structural = [bool(_STRUCTURAL.fullmatch(self._public[item.name])) for item in self.inputs]
        lists = [bool(item.number_attr or item.type_list_attr) for item in definition.output_arg]
        self._returns_tensor = lists == [False]
        is_nested = len(lists) > 1 and any(lists)
        self._is_callable = function is not None and not is_nested and not any(item.is_ref for item in self.inputs)

    def path(self, index: int) -> list[int]:
        """Return where output `index` lies in what the Python function returns."""
        return [] if self._returns_tensor else [index]

    def grouped(self, flat: Sequence[Any], attribute: Callable[[str], Any]) -> list[Any]:
        """Return one item for each input, from the flat list that the runtime takes."""
        groups, start = [], 0
        for item, is_list in zip(self.inputs, self.is_list):
            count = attribute(item.number_attr) if item.number_attr else 1
            count = len(attribute(item.type_list_attr)) if item.type_list_attr else count
            groups.append(list(flat[start : start + count]) if is_list else flat[start])
            start += count
        return groups

    def describe(self, inputs: Sequence[Any], attribute: Callable[[str], Any]) -> CallDescription:
        """`inputs` are JSON already. Attributes at their default are left out."""
        args: list[ArgumentDescription] = [
            {"name": self._public[item.name], "value": value, "keyword": True, "structural": is_structural}
            for item, value, is_structural in zip(self.inputs, inputs, self.is_structural)
        ]
        replayable = self._is_callable
        for name, kind in self.attributes.items():
            parameter = self._parameters.get(self._public[name])
            default = parameter.default if parameter else _REQUIRED
            if attribute(name) is None:
                continue
            try:
                arg = ArgumentDescription(
                    name=self._public[name], value=_attribute(kind, attribute(name)), keyword=True
                )
                if default is _REQUIRED:
                    args.append(arg)
                elif default is None or arg["value"] != _attribute(kind, default):
                    args.append({**arg, "default": None})
            except (Unspellable, TypeError, ValueError):
                replayable = False
        return {"target": "tf.raw_ops." + self.op, "args": args, "replayable": replayable}


@functools.lru_cache(maxsize=4096)
def signature_of(op: str) -> Signature | None:
    """Return an op's signature, or None for the name of a function, which the runtime executes as if it were an op."""
    definition = op_def_registry.get(op)
    return None if definition is None else Signature(definition, getattr(tf.raw_ops, op, None))
