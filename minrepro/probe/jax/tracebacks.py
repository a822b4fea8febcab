"""What an error raised while tracing or differentiating leaves behind: no jaxpr, but a traceback.

Its frames still hold the primitive that was being bound, the jaxprs that were being transformed and the public
function that was called. Reading them after the fact costs a healthy run nothing.
"""

from __future__ import annotations

import inspect
import re
from types import FrameType, TracebackType
from typing import Any

import jax
from jax._src import core

from ..locations import frames_of, installed_package, is_users
from .around import changed_carry, refused_shard_map
from .graphs import Encoder, describe_array, open_jaxpr, placement
from .transforms import JAX_FOLDER, transforms_of

_PUBLIC_MODULES = {
    "_src/numpy/linalg": "jax.numpy.linalg",
    "_src/numpy/fft": "jax.numpy.fft",
    "_src/numpy/": "jax.numpy",
    "_src/lax/": "jax.lax",
    "_src/nn/": "jax.nn",
    "_src/image/": "jax.image",
    "_src/pjit.py": "jax.lax",
}
_PLACING = ("device_put", "with_sharding_constraint")
_DEPENDENCIES = ("jax", "numpy", "opt_einsum", "ml_dtypes")
_MAX_GRAPHS = 5
# The parameters whose lists of numbers configure a call. Any other list is the user's data.
_STRUCTURAL = re.compile(
    r"shape|size|ax[ie]s|dim|reps|pad|section|stride|perm|dilation|window|source|destination|shift|precision"
    r"|(start|limit)_indices|^s$"
)


def _is_jax(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(JAX_FOLDER)


def _is_caller(frame: FrameType) -> bool:
    """Say whether a frame is the user's or a library's, and not JAX, its plugins or what it calls on its own behalf."""
    name = frame.f_code.co_filename
    package = installed_package(name)
    return not _is_jax(frame) and (is_users(name) or not (package is None or package.startswith(_DEPENDENCIES)))


def _public_function(frame: FrameType) -> tuple[str, Any] | None:
    path, name = frame.f_code.co_filename[len(JAX_FOLDER) :], frame.f_code.co_name
    module_name = next((module for folder, module in _PUBLIC_MODULES.items() if path.startswith(folder)), None)
    module_name = "jax" if path == "_src/api.py" and name in _PLACING else module_name
    module: Any = jax
    for part in (module_name or "").split(".")[1:]:
        module = getattr(module, part)
    function = vars(module).get(name) if module_name and not name.startswith("_") else None
    return (f"{module_name}.{name}", function) if callable(function) else None


def _without_data(value: Any, is_listed: bool = False) -> Any:
    """Keep the form of a list, since that is what JAX complains of."""
    if isinstance(value, list):
        return [_without_data(item, True) for item in value]
    return type(value)() if is_listed and isinstance(value, (int, float, str)) else value


def _public_call(frame: FrameType, encoder: Encoder) -> dict[str, Any] | None:
    found = _public_function(frame)
    if found is None:
        return None
    count = iter(range(10_000))

    def encode(value: Any) -> Any:
        if made := placement(value):
            return made
        if not isinstance(value, (type, bool, int, float)) and describe_array(value) is not None:
            return {"operand": encoder.operand(value, next(count))}
        return [encode(item) for item in value] if isinstance(value, (tuple, list)) else encoder.value(value)

    declared = inspect.getargvalues(frame)
    try:
        defaults = {name: p.default for name, p in inspect.signature(found[1]).parameters.items()}
    except (TypeError, ValueError):
        defaults = {}
    args = []
    for name in declared.args:
        default = defaults.get(name, inspect.Parameter.empty)
        given = declared.locals.get(name)
        if name == "x" and found[0].endswith(_PLACING) and describe_array(given) is None:
            given = jax.tree_util.tree_leaves(given)  # a batch or a model, whose names are the user's
        is_optional, value = default is not inspect.Parameter.empty, encode(given)
        value = value if _STRUCTURAL.search(name) else _without_data(value)
        if not is_optional or value != encode(default):
            args.append({"name": name, "value": value, "optional": is_optional})
    rest = list(declared.locals.get(declared.varargs or "", ()))
    if rest and declared.args and rest[0] is declared.locals.get(declared.args[0]) and isinstance(rest[0], str):
        del rest[0]  # einsum has put its first argument in front of the others
    args += [{"name": None, "value": _without_data(encode(item))} for item in rest]
    return {"call": found[0], "args": args}


def read_traceback(traceback: TracebackType | None) -> dict[str, Any] | None:
    """Return candidate graphs, innermost first, and the transforms around them; None if the error is not JAX's."""
    frames = [frame for frame, _ in frames_of(traceback)]
    own = frames[max((index + 1 for index, frame in enumerate(frames) if _is_caller(frame)), default=0) :]
    own = [frame for frame in own if _is_jax(frame)]
    if not own:
        return None
    encoder, graphs, seen = Encoder(), [], set()
    for frame in reversed([frame for frame in frames if _is_jax(frame)]):
        scope = frame.f_locals
        if frame.f_code.co_name == "bind" and isinstance(scope.get("self"), core.Primitive):
            if not any(open_jaxpr(value) and "reduce" not in scope["self"].name for value in scope["params"].values()):
                graphs.append(encoder.bind(scope["self"], scope["args"], scope["params"]))
            candidates = list(scope["params"].values())
        else:
            candidates = [scope.get("jaxpr")]
            # A transform or a lowering walks through a jaxpr, and this is the equation that it had come to.
            equation = scope.get("eqn")
            if not graphs and isinstance(equation, core.JaxprEqn):
                graphs.append(encoder.alone(equation))
        for jaxpr in filter(None, map(open_jaxpr, candidates)):
            if id(jaxpr) not in seen and len(graphs) < _MAX_GRAPHS:
                seen.add(id(jaxpr))
                graphs.append(encoder.jaxpr(jaxpr))
    calls = (_public_call(frame, encoder) for frame in own)
    return {
        "jaxprs": graphs,
        "call": next(filter(None, calls), None),
        "loop": changed_carry(own, encoder),
        "shard_map": refused_shard_map(own, encoder),
        "transforms": transforms_of(frames),
        "signatures": encoder.signatures,
    }
