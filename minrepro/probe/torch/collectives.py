"""Records the collectives of a rank, in a small ring of their own that reaches further back than the last steps.

DDP makes its collectives in C++, so they are recorded as the three things that it does: compare the models, send the
buffers, and reduce the gradients in a backward pass.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import json
import os
import sys
import threading
from typing import Any, Callable, ContextManager, Iterator

import torch

from .. import layout
from ..frames import as_if_from, hide_probe
from ..journal import Journal
from ..locations import format_line, user_line
from ..patching import patch
from ..protocol import ArgumentDescription, CollectiveRecord
from ..ring import Ring
from ..stacks import offer_stacks
from .hiding import never_compile
from .tensors import Decoder, key_of

_RING_BYTES = 256 << 10
_MOST_WEIGHTS = 64
_OPTIONS = ("src", "dst", "group_src", "group_dst", "output_split_sizes", "input_split_sizes")
_REDUCTIONS = ("AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")  # SUM is the default
_is_compiling = torch.compiler.is_compiling


class _Thread(threading.local):
    is_inside = False  # one public function may call another


def _holds_tensors(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, (list, tuple)) and value else value, torch.Tensor)


class Collectives:
    """Writes a line before each collective, and one more when it has returned."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._thread = _Thread()
        self.forget_process()

    def forget_process(self) -> None:
        self._ring: Ring | None = None
        self._owed: list[Any] = []  # the group over which the next backward pass reduces its gradients

    def _write(self, name: str, group: Any, arguments: dict[str, Any]) -> None:
        dist = torch.distributed
        group = dist.group.WORLD if group is None else group
        if self._ring is None:
            self._ring = Ring(self._journal.path(layout.COLLECTIVES), _RING_BYTES)
            offer_stacks(self._journal)
            atexit.register(self._at_exit, os.getpid())
        decoder = Decoder()
        with torch._C.DisableTorchFunction():
            args: list[ArgumentDescription] = [
                {"name": key, "value": decoder.decode(key_of(value, [], [])), "keyword": key in _OPTIONS}
                for key, value in arguments.items()
                if _holds_tensors(value) or (key in _OPTIONS and value is not None)
            ]
        if (op := getattr(arguments.get("op"), "name", None)) in _REDUCTIONS:
            args.append({"name": "op", "value": {"symbol": f"torch.distributed.ReduceOp.{op}"}, "keyword": True})
        record = CollectiveRecord(
            rank=dist.get_rank(),
            world_size=dist.get_world_size(),
            backend=str(dist.get_backend(group)),
            group=group.group_name,
            members=None if group is dist.group.WORLD else dist.get_process_group_ranks(group),
            number=self._number(group),
            call={
                "target": f"torch.distributed.{name}",
                "args": args,
                "location": format_line(user_line(sys._getframe())),
            },
            operands=decoder.operands,
        )
        self._ring.write(json.dumps(record).encode() + b"\n")

    @staticmethod
    def _number(group: Any) -> int | None:
        """The back end's own count includes the collectives that are made in C++."""
        try:
            return int(group._get_sequence_number_for_group())
        except RuntimeError:  # only gloo and NCCL count
            return None

    def _at_exit(self, pid: int) -> None:
        if pid == os.getpid() and not hasattr(sys, "last_value") and torch.distributed.is_initialized():
            with self.made(layout.EXIT, None):
                pass

    @contextlib.contextmanager
    def made(self, name: str, group: Any, arguments: Callable[[], dict[str, Any]] = dict) -> Iterator[None]:
        is_member = group is None or isinstance(group, torch.distributed.ProcessGroup)
        if self._thread.is_inside or not is_member or not torch.distributed.is_initialized():
            yield
            return
        with self._journal.guarded():
            self._write(name, group, arguments())
        self._thread.is_inside = name != layout.DDP_BACKWARD  # a hook or a layer may make collectives of its own
        try:
            yield
        finally:
            self._thread.is_inside = False
        if self._ring is not None:
            self._ring.write(f"{layout.RETURNED}{name}\n".encode())

    def around_backward(self, writes_gradients: bool) -> ContextManager[None]:
        is_owed = self._owed and writes_gradients
        return self.made(layout.DDP_BACKWARD, self._owed.pop()) if is_owed else contextlib.nullcontext()

    def _wrap(self, original: Any, around: Callable[..., ContextManager[None]]) -> Any:
        @functools.wraps(original)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if _is_compiling():
                return original(*args, **kwargs)
            try:
                with around(*args, **kwargs):
                    return as_if_from(sys._getframe(1), original, args, kwargs)()
            except BaseException as error:
                hide_probe(error)
                raise

        never_compile(recorded)
        return recorded

    def _public(self, name: str, original: Any) -> Any:
        names = list(inspect.signature(original).parameters)

        def around(*args: Any, **kwargs: Any) -> ContextManager[None]:
            given = {**dict(zip(names, args)), **kwargs}
            return self.made(name, given.get("group"), lambda: {key: given[key] for key in names if key in given})

        return self._wrap(original, around)

    def _comparing_models(self, group: Any, weights: Any, *_: object, **__: object) -> ContextManager[None]:
        return self.made(layout.DDP_INIT, group, lambda: {"weights": list(weights[:_MOST_WEIGHTS])})

    def _after_forward(self, model: Any, *_: object, **__: object) -> ContextManager[None]:
        if torch.is_grad_enabled() and model.require_backward_grad_sync:
            self._owed = [model.process_group]
        return contextlib.nullcontext()

    def install(self) -> None:
        if not torch.distributed.is_available():
            return
        c10d, parallel = torch.distributed.distributed_c10d, sys.modules["torch.nn.parallel.distributed"]
        for name in (name for name in layout.COLLECTIVE_NAMES if hasattr(c10d, name)):
            recorded = self._public(name, getattr(c10d, name))
            for module in (torch.distributed, c10d):  # torch tells its collectives by identity, under both names
                patch(module, name, recorded)
        ddp = parallel.DistributedDataParallel
        for owner, name, around in (
            (parallel, "_verify_param_shape_across_processes", self._comparing_models),
            (ddp, "_sync_buffers", lambda model: self.made(layout.DDP_FORWARD, model.process_group)),
            (ddp, "_post_forward", self._after_forward),
        ):
            patch(owner, name, self._wrap(getattr(owner, name), around))
        os.register_at_fork(after_in_child=self.forget_process)
