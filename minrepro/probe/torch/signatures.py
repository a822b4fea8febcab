"""The public name of a torch callable, and the names and defaults of its arguments."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from typing import Any, NamedTuple, Sequence

import torch

from ..layout import TORCH_NAMESPACES
from ..locations import installed_package
from ..protocol import ArgumentDescription
from .lists import Listed
from .tensors import constant

REQUIRED = inspect.Parameter.empty
_TENSOR_PROPERTIES = ("T", "mT", "H", "mH", "real", "imag")
_PYTHON_TYPES: dict[str, Any] = {
    "Tensor": (torch.Tensor, Listed),
    "str": str,
    "bool": (bool, int),
    "int": (int, torch.dtype, torch.memory_format, torch.layout, str),
    "float": (int, float),
    "number": (int, float, complex),
}


class Parameter(NamedTuple):
    """One parameter of a Python function or of an op's schema."""

    name: str | None
    default: Any = REQUIRED
    keyword_only: bool = False
    type: str = ""


@functools.lru_cache(maxsize=None)
def _public_names() -> dict[int, str]:
    namespaces = {
        "torch.Tensor": torch.Tensor,
        "torch": torch,
        "torch.autograd": torch.autograd,
        "torch.special": torch.special,
        "torch.linalg": torch.linalg,
        "torch.fft": torch.fft,
        "torch.nn.init": torch.nn.init,
        "torch.nn.functional": torch.nn.functional,
    }
    names: dict[int, str] = {}
    for prefix, namespace in namespaces.items():
        members = vars(namespace) if inspect.ismodule(namespace) else dict(inspect.getmembers(namespace))
        # Where one object has two names, the one that it calls itself wins.
        for name, member in sorted(members.items(), key=lambda item: item[0] == _own_name(item[1])):
            if inspect.isroutine(member):
                names[id(member)] = f"{prefix}.{name}"
    return names


def _own_name(member: Any) -> str:
    return member.__name__ if inspect.isroutine(member) else ""


def target_of(function: Any) -> str | None:
    """Return the function's public name, or None for what is not worth recording, such as reading a shape."""
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return "torch.ops." + ".".join(str(function).split(".")[:2])
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(getattr(function, "__self__", None), "__name__", "")
        return f"torch.Tensor.{attribute}" if name == "__get__" and attribute in _TENSOR_PROPERTIES else None
    if id(function) in _public_names():
        return _public_names()[id(function)]
    if inspect.isfunction(function) and hasattr(torch.Tensor, name) and function.__module__ == "torch._tensor":
        return f"torch.Tensor.{name}"
    for prefix, namespace in (("torch.nn.functional", torch.nn.functional), ("torch._C._nn", torch._C._nn)):
        if name and hasattr(namespace, name):
            return f"{prefix}.{name}"
    return None


def is_importable(target: str) -> bool:
    """Return whether a script can reach this function. It gets a custom op by importing the library of that name."""
    namespace = target.split(".")[2] if target.startswith("torch.ops.") else "aten"
    file = getattr(sys.modules.get(namespace), "__file__", None)
    return namespace in TORCH_NAMESPACES or installed_package(file or "") is not None


def _of_schema(schema: Any, keep_self: bool) -> list[Parameter]:
    parameters = []
    for argument in schema.arguments:
        default = argument.default_value if argument.has_default_value() else REQUIRED
        name = "input" if argument.name == "self" and not keep_self else argument.name
        parameters.append(Parameter(name, default, argument.kwarg_only, str(argument.type)))
    return parameters


@functools.lru_cache(maxsize=None)
def _overloads(function: Any) -> list[list[Parameter]]:
    if isinstance(function, torch._ops.OpOverload):
        return [_of_schema(function._schema, keep_self=True)]
    if inspect.isfunction(function):
        with contextlib.suppress(TypeError, ValueError):
            found = inspect.signature(function).parameters.values()
            if not any(item.kind is item.VAR_POSITIONAL for item in found):
                named = (item for item in found if item.kind is not item.VAR_KEYWORD)
                return [[Parameter(item.name, item.default, item.kind is item.KEYWORD_ONLY) for item in named]]
    is_packet = isinstance(function, torch._ops.OpOverloadPacket)
    name = function._qualified_op_name if is_packet else "aten::" + getattr(function, "__name__", "")
    schemas = [] if name.startswith("aten::__") else torch._C._jit_get_schemas_for_operator(name)
    return [_of_schema(schema, is_packet) for schema in schemas if not any(item.is_out for item in schema.arguments)]


def _accepts(kind: str, value: Any) -> bool:
    if kind.startswith("Optional["):
        return value is None or _accepts(kind[9:-1], value)
    if kind.startswith("List["):
        return (
            all(_accepts(kind[5:-1], item) for item in value)
            if isinstance(value, (tuple, list))
            else (kind == "List[int]" and isinstance(value, int))
        )
    if kind == "int" and isinstance(value, str):
        return False
    return isinstance(value, _PYTHON_TYPES.get(kind, object)) or (kind == "Tensor" and isinstance(value, (int, float)))


def _fits(parameters: list[Parameter], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    positional = [parameter for parameter in parameters if not parameter.keyword_only]
    rest = {parameter.name: parameter for parameter in parameters[len(args) :]}
    return (
        len(args) <= len(positional)
        and all(_accepts(parameter.type, value) for parameter, value in zip(positional, args))
        and all(parameter.default is not REQUIRED or name in kwargs for name, parameter in rest.items())
        and all(_accepts(rest[name].type, value) for name, value in kwargs.items() if name in rest)
    )


def _argument(parameter: Parameter, value: Any, by_keyword: bool) -> ArgumentDescription:
    argument: ArgumentDescription = {"name": parameter.name, "value": value, "keyword": by_keyword}
    if parameter.default is not REQUIRED:
        argument.update({"keyword": True, "default": constant(parameter.default)})
    return argument


def bind(function: Any, args: Sequence[Any], kwargs: dict[str, Any], encoded: list[Any]) -> list[ArgumentDescription]:
    """Name each argument. `encoded` holds the JSON of `args`, then of `kwargs`."""
    positional, by_name = encoded[: len(args)], encoded[len(args) :]
    overloads = _overloads(function)
    parameters = next((overload for overload in overloads if _fits(overload, args, kwargs)), None)
    start = next((index for index, value in enumerate(args) if not isinstance(value, torch.Tensor)), len(args))
    if parameters is None and len(args) > start + 1:  # x.view(2, 3) stands for x.view((2, 3))
        packed = [*args[:start], args[start:]]
        parameters = next((overload for overload in overloads if _fits(overload, packed, kwargs)), None)
        if parameters is not None:
            positional = [*positional[:start], positional[start:]]
    known = parameters or [Parameter(None)] * len(positional)
    bound = [_argument(parameter, value, False) for parameter, value in zip(known, positional)]
    remaining = {parameter.name: parameter for parameter in known[len(positional) :]}
    for name, value in zip(kwargs, by_name):
        bound.append(_argument(remaining.get(name, Parameter(name, None)), value, True))
    return bound
