"""Notes what a call runs inside, where torch keeps no flag for that: checkpoints, DDP, graph captures and streams."""

from __future__ import annotations

import functools
import sys
import threading
from collections import Counter
from typing import Any, Callable, Tuple

import torch

from ..frames import hide_probe
from ..patching import patch
from .hiding import never_compile

Context = Tuple[str, int, Tuple[Tuple[str, Any], ...]]  # its kind, its number among those of the step, and its options
Flags = Tuple[Any, ...]  # whether gradients and inference mode are on, and then each autocast's device and dtype
_is_compiling = torch.compiler.is_compiling


class _Open(threading.local):
    contexts: tuple[Context, ...] = ()
    flags: tuple[Flags, ...] = ()  # as they were when each context was entered


current = _Open()
_counts: Counter[str] = Counter()


def end_step() -> None:
    """Numbers start again in each step, so that a repeated step repeats its records."""
    _counts.clear()


def flags() -> Flags:
    autocast = [
        (device, torch.get_autocast_dtype(device)) for device in ("cuda", "cpu") if torch.is_autocast_enabled(device)
    ]
    return (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *autocast)


def _enter(kind: str, **options: Any) -> None:
    current.flags += (flags(),)
    _counts[kind] += 1
    current.contexts += ((kind, _counts[kind], tuple((name, v) for name, v in options.items() if v)),)


def _leave(kind: str) -> None:
    kinds = [context[0] for context in current.contexts]
    if kind in kinds:
        index = len(kinds) - 1 - kinds[::-1].index(kind)
        current.contexts = current.contexts[:index] + current.contexts[index + 1 :]
        current.flags = current.flags[:index] + current.flags[index + 1 :]


def _wrap(owner: Any, name: str, before: Callable[..., None] | None, after: Callable[[], None] | None) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        is_real = not _is_compiling()
        if before is not None and is_real:
            before(*args)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            hide_probe(error)
            raise
        finally:
            if after is not None and is_real:
                after()

    never_compile(wrapped, with_callees=False)
    for function in filter(None, (before, after)):
        never_compile(function)
    patch(owner, name, staticmethod(wrapped) if isinstance(vars(owner).get(name), staticmethod) else wrapped)


def _between(owner: Any, begin: str, end: str, kind: str) -> None:
    _wrap(owner, begin, lambda *_: _enter(kind), None)
    _wrap(owner, end, None, lambda: _leave(kind))


def _note_policy(mode: Any) -> None:
    """Give the innermost context the ops whose results a selective checkpoint has saved so far.

    Its policy is the user's code, so what that decided is known only once the recomputation begins.
    """
    not_saved = getattr(sys.modules["torch.utils.checkpoint"], "_RECOMPUTE", None)
    saved = []
    for op, entries in mode.storage.items():
        results = entries.values() if isinstance(entries, dict) else entries
        if getattr(op, "namespace", None) == "aten" and any(result is not not_saved for result in results):
            saved.append(op.__name__)
    for kind, number, options in current.contexts[-1:]:
        current.contexts = (*current.contexts[:-1], (kind, number, (*options, ("saves", tuple(saved)))))


def watch_checkpoints() -> None:
    module = sys.modules["torch.utils.checkpoint"]
    for name in ("_CachingTorchDispatchMode", "_CachedTorchDispatchMode"):
        _wrap(getattr(module, name), "__enter__", _note_policy, None)
    _between(module._checkpoint_hook, "__enter__", "__exit__", "checkpoint")
    _between(module._recomputation_hook, "__enter__", "__exit__", "recomputation")
    _wrap(
        module.CheckpointFunction,
        "forward",
        lambda *_: _enter("checkpoint", reentrant=True),
        lambda: _leave("checkpoint"),
    )


def watch_data_parallel() -> None:
    def enter(model: Any, *_: object) -> None:
        _enter("ddp", find_unused_parameters=model.find_unused_parameters, static_graph=model.static_graph)

    _wrap(torch.nn.parallel.DistributedDataParallel, "forward", enter, lambda: _leave("ddp"))


def watch_captures() -> None:
    _between(torch.cuda.CUDAGraph, "capture_begin", "capture_end", "cuda_graph")
    _between(torch.cuda.StreamContext, "__enter__", "__exit__", "stream")
