"""Reads from the stack of a failure which layer was running, and which libraries. It costs nothing until then."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any, Sequence

from . import layout
from .locations import format_line, installed_package, is_own, is_users, search_path_of
from .loops import Stack
from .protocol import SceneDescription

_BELOW_LIBRARIES = (*layout.FRAMEWORKS, "jaxlib", "numpy", "triton", "opt_einsum")


def is_a(value: Any, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(value), kind)  # `isinstance` would run a proxy's code


def _receiver(frame: FrameType) -> Any:
    code = frame.f_code
    is_layers_method = code.co_argcount and code.co_name in ("forward", "call", "__call__")
    return frame.f_locals.get(code.co_varnames[0] if is_layers_method else "self")


def running_layers(frames: Sequence[FrameType], module: str, name: str) -> list[Any]:
    return [layer for layer in map(_receiver, frames) if is_a(layer, module, name)]


def _in_library(filename: str, line: int) -> str | None:
    """Return a line of a library that is built on a framework, with the file named as it is imported."""
    package = installed_package(filename)
    if package is None:
        folder = search_path_of(filename) if is_users(filename) else None
        return f"{os.path.relpath(filename, folder)}:{line}" if folder else None
    inside = filename.rpartition(f"-packages{os.sep}")[2]
    is_plumbing = os.path.basename(filename).startswith("traceback_util")  # it only raises the error again
    return None if package in _BELOW_LIBRARIES or is_plumbing else f"{inside}:{line}"


def _lines_beside(stack: Stack) -> SceneDescription:
    """Return the lines that are worth naming beside the user's innermost: a library's below it, and the script's."""
    lines = [(frame.f_code.co_filename, line) for frame, line in stack]
    own = [index for index, (filename, _) in enumerate(lines) if is_own(filename)]
    if not own:
        return SceneDescription()
    below = (_in_library(*line) for line in reversed(lines[own[-1] + 1 :]))
    direct = [lines[index] for index in own if search_path_of(lines[index][0]) is None]
    is_on_search_path = search_path_of(lines[own[-1]][0]) is not None
    script_line = format_line(direct[-1]) if direct and is_on_search_path else None
    return SceneDescription(library_line=next(filter(None, below), None), script_line=script_line)


def describe(stack: Stack) -> SceneDescription:
    frames = [frame for frame, _ in stack]
    packages = (installed_package(frame.f_code.co_filename) for frame in frames)
    scene = SceneDescription(packages=sorted(set(filter(None, packages))))
    scene.update(_lines_beside(stack))
    for layer in running_layers(frames, "flax.linen", "Module")[-1:]:
        scene["module"] = "/".join(layer.scope.path if layer.scope else ()) or layer.name or type(layer).__name__
    for layer in running_layers(frames, "keras", "Layer")[-1:]:  # Keras runs on any of the frameworks
        scene["module"] = getattr(layer, "path", None) or layer.name
    return scene
