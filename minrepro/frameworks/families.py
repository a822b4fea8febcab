"""Which family a call belongs to, and which calls are likely culprits."""

from __future__ import annotations

import contextlib
import functools
import importlib
import pkgutil
import re
from collections.abc import Iterable
from typing import Any

from minrepro.frameworks.binding import Binding
from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.model.program import Call, Program
from minrepro.ops import all_families

_FRAMEWORK_OF_MODULE = {"torch": "torch", "jax": "jax", "tf": "tensorflow"}
_GRADIENT = "_backward"
# Kernels of the GPU's libraries that have no definition in `ops/`, with the names of their other forms.
_OTHER_KERNELS = {
    "group_norm": ("native_group_norm",),
    "layer_norm": ("native_layer_norm",),
    "grid_sample": ("grid_sampler", "grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler"),
    "ctc": ("ctc_loss", "cudnn_ctc_loss", "miopen_ctc_loss", "ctc_loss_v2"),
}
_SUSPICION_OF_OTHERS = 50
_RELABELS_AXES = ("reshape", "view", "squeeze", "unsqueeze", "expand", "expand_dims", "broadcast_in_dim")


@functools.cache
def bindings_of(framework: str) -> dict[str, Binding[Any]]:
    """Return the bindings in a framework's `ops/` folder, by their family."""
    package = importlib.import_module(f"{__package__}.{framework}.ops")
    modules = (
        importlib.import_module(found.name) for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    )
    bindings = (module.BINDING for module in modules if hasattr(module, "BINDING"))
    return {binding.op_type.family: binding for binding in bindings}


def _key(name: str) -> str:
    """Return what a function, its in-place form, its gradient and its autograd node have in common."""
    return name.lower().strip("_").removesuffix(_GRADIENT).replace("_", "")


@functools.cache
def _families_by_key(framework: str) -> dict[str, str]:
    names = {family: (family, *others) for family, others in _OTHER_KERNELS.items()}
    names |= {family: (*binding.targets, *binding.relatives) for family, binding in bindings_of(framework).items()}
    return {_key(name): family for family, members in names.items() for name in members}


def _framework_of(call: Call) -> str | None:
    module, dot, _ = call.target.partition(".")
    return _FRAMEWORK_OF_MODULE.get(module) if dot else "torch"  # an autograd node has no module


def binding_of(call: Call) -> Binding[Any] | None:
    """Return the binding that can read this call, if there is one."""
    framework = _framework_of(call)
    bindings = bindings_of(framework).values() if framework else ()
    return next((binding for binding in bindings if call.name in binding.targets), None)


def with_other_options(program: Program, index: int, call: Call) -> Program:
    """Return the program with `call` at that index, which differs from the one there in its options only.

    An option such as `batch_first` says which axis is which. The axes move with it, so the op keeps its sizes.
    """
    changed, binding = program.with_call(index, call), binding_of(call)
    before, after = CallView(program, index), CallView(changed, index)
    with contextlib.suppress(NoRule):
        if binding is not None and binding.slots(before) != binding.slots(after):
            return binding.resized(after, binding.read(before)) or changed
    return changed


def _kernel_family(call: Call) -> str | None:
    framework = _framework_of(call)
    return _families_by_key(framework).get(_key(call.name)) if framework else None


def family_of(call: Call) -> str:
    """Return a name that is equal across ranks and spellings, and for a forward op and its gradient."""
    return _kernel_family(call) or call.name.lower().strip("_")


def is_heavy(call: Call) -> bool:
    """Return whether a library of kernels, such as cuDNN, does the call's work."""
    return _kernel_family(call) is not None


def is_named_in(message: str, call: Call) -> bool:
    family = family_of(call)
    if op_type := all_families().get(family):
        return re.search(op_type.error_words, message, re.IGNORECASE) is not None
    return len(family) > 2 and family in message.lower()


def by_suspicion(calls: Iterable[Call], message: str = "") -> list[Call]:
    """Sort calls: those that the error names, the heavy ones by family, the rest, and last those that compute nothing.

    Among equals, later ones come first.
    """

    def suspicion(call: Call) -> tuple[bool, int]:
        if not is_heavy(call):
            return is_named_in(message, call), -1 if call.name in _RELABELS_AXES else 0
        op_type = all_families().get(family_of(call))
        return is_named_in(message, call), op_type.suspicion if op_type else _SUSPICION_OF_OTHERS

    return sorted(calls, key=suspicion)[::-1]


def likeliest_culprit(program: Program, message: str = "") -> Call:
    forward = [call for call in program.calls if not call.sink]
    return by_suspicion(forward or program.calls, message)[0]
