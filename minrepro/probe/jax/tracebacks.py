"""What an error raised while tracing or differentiating leaves behind: no jaxpr, but a traceback.

Its frames still hold the primitive that was being bound, the jaxprs that were being transformed and the public
function that was called. Reading them after the fact costs a healthy run nothing.
"""

from __future__ import annotations

from types import CodeType, FrameType, TracebackType
from typing import Any, Iterator, Sequence

from jax._src import core

from ..locations import frames_of, installed_package, is_users
from ..protocol import MadeDescription
from .around import changed_carry, mesh_in, refused_shard_map
from .graphs import Encoder, call_behind, location_in, open_jaxpr
from .lineage import of_refused_call
from .public import public_call
from .transforms import JAX_FOLDER, transforms_of

_DEPENDENCIES = ("jax", "numpy", "opt_einsum", "ml_dtypes")
_MAX_GRAPHS = 5


def _is_jax(code: CodeType) -> bool:
    return code.co_filename.startswith(JAX_FOLDER)


def _is_caller(code: CodeType) -> bool:
    """Say whether code is the user's or a library's, and not JAX, its plugins or what it calls on its own behalf."""
    name = code.co_filename
    package = installed_package(name)
    return not _is_jax(code) and (is_users(name) or not (package is None or package.startswith(_DEPENDENCIES)))


def _after_last_caller(codes: Sequence[CodeType]) -> int:
    return max((index + 1 for index, code in enumerate(codes) if _is_caller(code)), default=0)


def _origin(equation: Any) -> dict[str, Any] | None:
    """Return the transforms under which an equation was made, and whether the innermost has made it by itself."""
    traceback = equation.source_info.traceback
    if not hasattr(traceback, "raw_frames"):
        return None
    codes = traceback.raw_frames()[0][::-1]
    return {"transforms": transforms_of(codes), "is_of_a_rule": bool(transforms_of(codes[_after_last_caller(codes) :]))}


def _locate(graph: dict[str, Any], equation: Any) -> None:
    """Give a call that has failed the line of the equation that it was to evaluate."""
    for call in graph["equations"][:1]:
        if call["primitive"] == equation.primitive.name:
            call.setdefault("location", location_in(equation.source_info.traceback))


def _equations_in(graph: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for equation in graph["equations"]:
        yield equation
        for value in equation["params"].values():
            if isinstance(value, dict) and "jaxpr" in value:
                yield from _equations_in(value["jaxpr"])


def _locate_by_likeness(graphs: Sequence[dict[str, Any]]) -> None:
    """Give a call without a line that of the equations like it in the graphs around it, if they all have one."""

    def form(equation: dict[str, Any]) -> tuple[Any, ...]:
        return (equation["primitive"], *(atom["array"] for atom in equation["in"]))

    for call in graphs[0]["equations"][:1] if graphs else ():
        alike = (each for graph in graphs[1:] for each in _equations_in(graph) if form(each) == form(call))
        lines = {each.get("location") for each in alike} - {None}
        if not call.get("location") and len(lines) == 1:
            call["location"] = lines.pop()


def _refusing_frames(traceback: TracebackType | None) -> list[FrameType]:
    """Return JAX's frames below its last caller."""
    frames = [frame for frame, _ in frames_of(traceback)]
    start = _after_last_caller([frame.f_code for frame in frames])
    return [frame for frame in frames[start:] if _is_jax(frame.f_code)]


def read_lineage(traceback: TracebackType | None) -> list[MadeDescription]:
    return of_refused_call(_refusing_frames(traceback))


def read_traceback(traceback: TracebackType | None) -> dict[str, Any] | None:
    """Return candidate graphs, innermost first, and the transforms around them; None if the error is not JAX's."""
    frames = [frame for frame, _ in frames_of(traceback)]
    codes = [frame.f_code for frame in frames]
    own = _refusing_frames(traceback)
    if not own:
        return None
    encoder, graphs, seen = Encoder(), [], set()
    origin = made_by = None
    for frame in reversed([frame for frame in frames if _is_jax(frame.f_code)]):
        scope = frame.f_locals
        if frame.f_code.co_name == "bind" and isinstance(scope.get("self"), core.Primitive):
            if not any(open_jaxpr(value) and "reduce" not in scope["self"].name for value in scope["params"].values()):
                graphs.append(encoder.bind(scope["self"], scope["args"], scope["params"]))
            candidates = list(scope["params"].values())
        else:
            candidates = [scope.get("jaxpr")]
            # A transform or a lowering walks through a jaxpr, and this is the equation that it had come to.
            equation = scope.get("eqn")
            if made_by is None and len(graphs) < 2 and isinstance(equation, core.JaxprEqn):
                made_by = call_behind(equation.source_info.traceback)
            if not graphs and isinstance(equation, core.JaxprEqn):
                graphs.append(encoder.alone(equation))
                origin = _origin(equation)
            elif len(graphs) == 1 and isinstance(equation, core.JaxprEqn):
                _locate(graphs[0], equation)
        for jaxpr in filter(None, map(open_jaxpr, candidates)):
            if id(jaxpr) not in seen and len(graphs) < _MAX_GRAPHS:
                seen.add(id(jaxpr))
                graphs.append(encoder.jaxpr(jaxpr))
    _locate_by_likeness(graphs)
    return {
        "jaxprs": graphs,
        # A transform of a jitted function fails outside that function's frame.
        "call": next(filter(None, map(public_call, own)), None) or made_by,
        "loop": changed_carry(own, encoder),
        "shard_map": refused_shard_map(own, encoder),
        "transforms": transforms_of(codes),
        "origin": origin,
        "mesh": mesh_in(frames),
        "signatures": encoder.signatures,
    }
