"""Jaxprs as JSON. They do not pickle, and the controller has no JAX to read them with."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import inspect
import json
from typing import Any, Sequence

import jax
import numpy as np
from jax._src import core

from ..arrays import is_float
from ..journal import KEPT_FILES, Template
from ..locations import format_line, is_own
from ..protocol import TensorDescription

_MAX_SEQUENCE = 256
_MAX_REMEMBERED_CALLS = 20_000
_MAX_CALLS_OF_A_GRAPH = 200
# The public call behind an equation, by the id of its traceback. That is kept too, so that its id stays.
_calls: dict[int, tuple[Any, dict[str, Any]]] = {}


def call_behind(traceback: Any) -> dict[str, Any] | None:
    return _calls.get(id(traceback), (None, None))[1]


def remember_call(traceback: Any, call: dict[str, Any]) -> None:
    _calls[id(traceback)] = (traceback, call)
    if len(_calls) > _MAX_REMEMBERED_CALLS:
        _calls.pop(next(iter(_calls)), None)


def describe_array(value: Any) -> TensorDescription | None:
    """Describe an array, or return None for what no script could make: tokens, references, random keys, symbolic
    shapes.
    """
    shape, dtype = getattr(value, "shape", None), getattr(value, "dtype", None)
    if shape is None or not isinstance(dtype, np.dtype) or dtype == jax.dtypes.float0:
        return None
    return {"shape": list(shape), "dtype": dtype.name} if all(type(size) is int for size in shape) else None


def is_float_array(value: Any) -> bool:
    return describe_array(value) is not None and is_float(value)


def open_jaxpr(value: Any) -> Any:
    """Return the Jaxpr in a Jaxpr or ClosedJaxpr, and None for anything else."""
    if isinstance(value, core.Jaxpr):
        return value
    return value.jaxpr if type(value).__name__ == "ClosedJaxpr" else None


def location_in(traceback: Any) -> str | None:
    for code, instruction in zip(*traceback.raw_frames()) if hasattr(traceback, "raw_frames") else ():
        if is_own(code.co_filename):
            return format_line((code.co_filename, traceback.code_addr2line(code, instruction)))
    return None


def _applied(target: str, *args: Any, **keywords: Any) -> dict[str, Any]:
    return {"apply": target, "args": list(args), "keywords": [list(item) for item in keywords.items()]}


def placement(value: Any) -> dict[str, Any] | None:
    """Return the call that makes a sharding, a mesh or a partition spec, or None for anything else."""
    sharding = jax.sharding
    if isinstance(value, sharding.NamedSharding) and isinstance(value.mesh, sharding.Mesh):
        return _applied("jax.sharding.NamedSharding", placement(value.mesh), placement(value.spec))
    if isinstance(value, sharding.Mesh):
        kinds = [{"symbol": f"jax.sharding.AxisType.{kind.name}"} for kind in getattr(value, "axis_types", None) or ()]
        options = {"axis_types": kinds} if kinds else {}
        return _applied("jax.make_mesh", list(value.devices.shape), list(map(str, value.axis_names)), **options)
    if isinstance(value, sharding.PartitionSpec):
        return _applied("jax.sharding.PartitionSpec", *Encoder().value(tuple(value)))
    return None


def _is_dtype(value: Any) -> bool:
    is_scalar_type = isinstance(value, type) and (issubclass(value, np.generic) or hasattr(value, "dtype"))
    return isinstance(value, np.dtype) or is_scalar_type


class Encoder:
    """Turns jaxprs into JSON, and collects the signatures of their primitives and the public calls behind them."""

    def __init__(self) -> None:
        self.signatures: dict[str, Any] = {}
        self._calls: dict[str, dict[str, Any]] = {}

    @property
    def calls(self) -> list[dict[str, Any]]:
        """Return one call of each function for each line and form of its operands, with the primitives that it made."""
        return list(self._calls.values())[:_MAX_CALLS_OF_A_GRAPH]

    def _note_call(self, equation: Any) -> None:
        call = call_behind(equation.source_info.traceback)
        if call is not None:
            operands = [arg["value"] for arg in call["args"] if isinstance(arg["value"], dict)]
            known = self._calls.setdefault(str((call["call"], call["location"], operands)), {**call, "primitives": []})
            if equation.primitive.name not in known["primitives"]:
                known["primitives"].append(equation.primitive.name)

    def value(self, value: Any) -> Any:
        if open_jaxpr(value) is not None:
            return {"jaxpr": self.jaxpr(open_jaxpr(value))}
        if isinstance(value, enum.Enum):
            kind = type(value).__name__
            needs_class = kind != "Precision" and vars(jax.lax).get(kind) is type(value)
            return {"member": f"{kind}.{value.name}"} if needs_class else value.name
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, (np.number, np.bool_)) and not np.iscomplexobj(value):
            return value.item()
        if _is_dtype(value):
            return {"dtype": np.dtype(value).name}
        if isinstance(value, (tuple, list, range)) and len(value) <= _MAX_SEQUENCE:
            return [self.value(item) for item in value]
        if isinstance(value, frozenset) and all(isinstance(item, str) for item in value):
            return sorted(value)
        if isinstance(value, (jax.sharding.NamedSharding, jax.sharding.Mesh)) and (made := placement(value)):
            return made
        if dataclasses.is_dataclass(value) and vars(jax.lax).get(type(value).__name__) is type(value):
            fields = [self.value(getattr(value, field.name)) for field in dataclasses.fields(value)]
            return _applied(f"jax.lax.{type(value).__name__}", *fields)
        if isinstance(value, core.Primitive):
            return {"opaque": "Primitive", "name": value.name}
        return {"opaque": type(value).__name__}

    def equation(
        self, primitive: Any, operands: list[Any], params: dict[str, Any], results: list[Any]
    ) -> dict[str, Any]:
        self.signatures[primitive.name] = _public_signature(primitive.name)
        return {
            "primitive": primitive.name,
            "in": operands,
            "out": results,
            "many": primitive.multiple_results,
            "params": {name: self.value(value) for name, value in params.items()},
        }

    def located(self, equation: Any, operands: list[Any], results: list[Any]) -> dict[str, Any]:
        self._note_call(equation)
        return {
            **self.equation(equation.primitive, operands, equation.params, results),
            "location": location_in(equation.source_info.traceback),
        }

    def jaxpr(self, jaxpr: Any) -> dict[str, Any]:
        return self._jaxpr(jaxpr.invars, jaxpr.eqns, jaxpr.outvars)

    def _jaxpr(self, invars: Sequence[Any], eqns: Sequence[Any], outvars: Sequence[Any]) -> dict[str, Any]:
        numbers: dict[int, int] = {}

        def atom(variable: Any) -> dict[str, Any]:
            array = describe_array(variable.aval)
            if isinstance(variable, core.Literal) and array and not array["shape"] and "complex" not in array["dtype"]:
                return {"array": array, "literal": np.asarray(variable.val).astype(array["dtype"]).item()}
            return {"array": array, "id": numbers.setdefault(id(variable), len(numbers))}

        inputs = [atom(variable) for variable in invars]
        equations = [self.located(e, [atom(v) for v in e.invars], [atom(v) for v in e.outvars]) for e in eqns]
        return {"in": inputs, "equations": equations, "out": [atom(variable) for variable in outvars]}

    def alone(self, equation: Any) -> dict[str, Any]:
        """Return one equation as a jaxpr of its own."""
        return self._jaxpr([], [equation], [])

    def bind(self, primitive: Any, args: Sequence[Any], params: dict[str, Any]) -> dict[str, Any]:
        """Return a call that failed before it became an equation, as a jaxpr of its own."""
        operands = [self.operand(value, number) for number, value in enumerate(args)]
        return {"in": [], "equations": [self.equation(primitive, operands, params, [])], "out": []}

    @staticmethod
    def operand(value: Any, number: int) -> dict[str, Any]:
        if isinstance(value, (bool, int, float)):
            dtype = "bool" if isinstance(value, bool) else "int32" if isinstance(value, int) else "float32"
            return {"array": {"shape": [], "dtype": dtype}, "literal": value}
        array = describe_array(value)
        if array is not None and not jax.config.jax_enable_x64 and "complex" not in array["dtype"]:
            array["dtype"] = array["dtype"].replace("64", "32")
        return {"array": array, "id": number}


@functools.lru_cache(maxsize=None)
def _public_signature(name: str) -> dict[str, Any] | None:
    """Most primitives have a function of their name in `lax`, which takes their parameters by name."""
    for module in (jax.lax, jax.lax.linalg):
        function = vars(module).get(name.replace("-", "_"))
        with contextlib.suppress(TypeError, ValueError):
            parameters = inspect.signature(function).parameters.values()
            return {
                "target": f"{module.__name__}.{name.replace('-', '_')}",
                "names": [parameter.name for parameter in parameters],
                "defaults": {p.name: Encoder().value(p.default) for p in parameters if p.default is not p.empty},
            }
    return None


class Graph:
    """One computation, encoded once and written again whenever the journal has made room."""

    def __init__(self, key: str, content: dict[str, Any], jaxpr: Any) -> None:
        self.key = key
        self.text = json.dumps(content).encode()
        self.jaxpr = jaxpr  # kept only by the modes that evaluate it
        self.name: str = content.get("function", "")
        self.is_sharded = "in_shardings" in content or "out_shardings" in content
        self.donated: list[int] = content.get("donated", [])
        self.is_a_step = jaxpr is not None and len(open_jaxpr(jaxpr).eqns) > 1 and content.get("is_users", False)
        self.kept_at = -KEPT_FILES["graph"]
        self.templates: dict[str, Template] = {}
