"""Finds the op at which TorchScript failed.

Only the dispatch mode sees into TorchScript, and an error that passes through it loses its text. So a scripted call
runs unwatched. If the script gives up on its error, the tensor ops of the call's graph are replayed, watched, on copies
of its module and arguments. Nothing that the script can see is changed, and none of its Python runs again.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import re
from typing import Any, Callable, Iterator, Sequence

import torch
from torch.utils._pytree import tree_map_only

from ..frames import hide_probe
from ..marks import marked, take_deferred
from ..patching import patch
from .hiding import never_compile
from .modes import AtenOps
from .recorder import Recorder

_FAILED_CALL = "scripted call"
_OWN_NODE = re.compile(r"(aten|prim|quantized)::\w+")
_REACHES_OUTSIDE = re.compile(r"\w+::(Print|PythonOp|Call\w+|Enter|Exit|fork|awaitable\w*|rpc_\w+|warn|save|from_file)")


def _nodes_in(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes_in(inner)


def _without_outside_effects(graph: Any) -> Any:
    """Return a copy of the graph that only computes, or None if it needs a result from Python or from an extension."""
    graph = graph.copy()
    for node in reversed(list(_nodes_in(graph))):
        if _OWN_NODE.fullmatch(node.kind()) and not _REACHES_OUTSIDE.fullmatch(node.kind()):
            continue
        if any(output.uses() for output in node.outputs()):
            return None
        node.destroy()
    return graph


def _copy_of(tensor: Any) -> Any:
    return copy.deepcopy(tensor.detach()).requires_grad_(tensor.requires_grad)


class _FailedCall:
    """Is kept with an error, and so holds the operands for no longer than its traceback does."""

    def __init__(self, scripted: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._scripted = scripted
        self._arguments = (args, kwargs)
        self._has_gradients = torch.is_grad_enabled()
        self._autocast = {d: torch.get_autocast_dtype(d) for d in ("cuda", "cpu") if torch.is_autocast_enabled(d)}

    def on_copies(self) -> Callable[[], Any] | None:
        """Return the replay, or None where the graph cannot be replayed by itself."""
        graph = _without_outside_effects(self._scripted.inlined_graph)
        if graph is None:
            return None
        with torch._C.DisableTorchFunction():
            args, kwargs = tree_map_only(torch.Tensor, _copy_of, self._arguments)
            if isinstance(self._scripted, torch._C.ScriptMethod):
                args = (copy.deepcopy(self._scripted.owner), *args)
        # A graph has no default values, so each parameter gets its argument here.
        rest = self._scripted.schema.arguments[len(args) :]
        args = (*args, *(kwargs.get(parameter.name, parameter.default_value) for parameter in rest))
        return functools.partial(torch._C._create_function_from_graph("replay", graph), *args)

    @contextlib.contextmanager
    def surroundings(self) -> Iterator[None]:
        """Enter the modes that the call ran in. The state of the random generators is put back afterwards."""
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(gpus))
            stack.enter_context(torch.set_grad_enabled(self._has_gradients))
            for device, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            yield


def record_scripted_calls(recorder: Recorder, dispatch_mode: AtenOps, is_watching: bool) -> None:
    """Hook the calls of TorchScript. With `is_watching`, their ops are recorded as they run, and not in a replay."""

    def watched(work: Callable[[], Any]) -> Any:
        with dispatch_mode.pushed(), torch._C.DisableTorchFunction():
            return work()

    def wrap(owner: Any) -> None:
        original = owner.__call__

        @functools.wraps(original)
        def __call__(scripted: Any, /, *args: Any, **kwargs: Any) -> Any:
            work = functools.partial(original, scripted, *args, **kwargs)
            try:
                return watched(work) if is_watching else work()
            except BaseException as error:
                if isinstance(error, Exception) and not is_watching:
                    marked(error).deferred[_FAILED_CALL] = _FailedCall(scripted, args, kwargs)
                hide_probe(error)
                raise

        never_compile(__call__)
        patch(owner, "__call__", __call__)

    def replay_failed_call(error: BaseException) -> None:
        failed = take_deferred(error, _FAILED_CALL)
        if failed is None or recorder.gpu.pending_error():
            return
        with contextlib.suppress(Exception):  # the error that is looked for, or too little memory for the copies
            if replay := failed.on_copies():
                with failed.surroundings():
                    watched(replay)

    wrap(torch._C.ScriptFunction)
    wrap(torch._C.ScriptMethod)
    recorder.journal.on_fatal_error.insert(0, replay_failed_call)
