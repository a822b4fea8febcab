"""Writes one torch call to the journal: before it runs, after it returns, and when it raises."""

from __future__ import annotations

import itertools
import re
import sys
from typing import Any, Hashable, NamedTuple, Sequence

import torch

from ..journal import Journal, Template, message_of
from ..layout import OUT_OF_MEMORY
from ..locations import format_line, user_line
from ..protocol import CallTemplate, RegionDescription
from . import contexts, loader, settings, transforms
from .gpu import GpuInUse
from .lists import Arguments, Blanking, blanking_for
from .memory import MemoryUse
from .novelty import Novelty
from .signatures import bind, is_importable, target_of
from .tensors import (
    Decoder,
    TensorKey,
    describe_tensor,
    key_of,
    local_tensor,
    making,
    raw_values,
    tensor_key,
    tensors_in,
)

_QUERIES = re.compile(
    r"\.(size|dim|ndimension|numel|nelement|stride|storage_offset|data_ptr|element_size|is_\w+|_is_\w+|get_device"
    r"|untyped_storage|_typed_storage|storage|register_\w+|has_names|result_type|record_stream|share_memory_"
    r"|__(len|hash|repr|format|dir|iter|deepcopy|reduce_ex|setstate|dlpack\w*)__|_has_\w+|sym_\w+|_parse_to)$"
    r"|^torch\.(_C\.(?!_nn)|ops\.(profiler|prim|_?c10d\w*)\.|device$|set_|get_|manual_seed)"
)
# Reading every flag costs as much as recording a call, so only the ops that look at them pay on each call.
_READS_SETTINGS = re.compile(r"conv|attention|lstm|gru|rnn|grid_sampl|ctc|\.backward$|\.grad$")
_BACKWARD = re.compile(r"\.(backward|grad)$")
_TAKES_LISTS = re.compile(r"_foreach_|_fused_(adam|sgd|adagrad)")
_CHECKS_GRADIENT = re.compile(r"linalg|svd|eig|cholesky|ctc")
_MULTI_HEAD_ATTENTION = torch.nn.functional.multi_head_attention_forward
next_sequence = torch._C._autograd._get_sequence_nr


class Callee(NamedTuple):
    """What the tracer must know about a function, worked out once."""

    target: str
    reads_settings: bool = False
    encloses: bool = False  # the calls inside it are recorded too
    is_backward: bool = False
    is_composite: bool = False  # the calls inside it are recorded in its place
    is_node: bool = False  # of the autograd graph, which no script can call
    takes_lists: bool = False  # of all the model's weights, as an optimiser's calls do
    has_checked_gradient: bool = False  # its backward op rejects some values, so those must be seen
    blanking: Blanking | None = None

    def without_data(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        return (args, kwargs) if self.blanking is None else self.blanking(args, kwargs)


class Record:
    """A call as the journal has it."""

    __slots__ = ("floats", "output_storages", "outputs", "serial", "storages", "template")

    def __init__(self, serial: int, template: Template, storages: list[int], floats: list[float]) -> None:
        self.serial = serial
        self.template = template
        self.storages = storages
        self.floats = floats
        self.outputs: Template | None = None
        self.output_storages: list[int] = []


def _regions() -> tuple[Any, ...]:
    current = contexts.current
    return (contexts.flags(), current.contexts + transforms.active(), current.flags)


def _describe_flags(flags: contexts.Flags) -> list[RegionDescription]:
    grad_enabled, inference, *autocast = flags
    described: list[RegionDescription] = [
        {"kind": "autocast", "options": {"device": device, "dtype": {"symbol": str(dtype)}}}
        for device, dtype in autocast
    ]
    if inference or not grad_enabled:
        described.insert(0, {"kind": "inference_mode" if inference else "no_grad", "options": {}})
    return described


def _describe_regions(regions: tuple[Any, ...]) -> list[RegionDescription]:
    """Return the regions, outermost first. A flag stands outside the contexts that were entered under it."""
    flags, around, flags_at_entry = regions
    pending = _describe_flags(flags)
    described: list[RegionDescription] = []
    for (kind, number, options), at_entry in itertools.zip_longest(around, flags_at_entry):
        if ("reentrant", True) in options:  # it turns gradients off by itself
            pending = [region for region in pending if region["kind"] != "no_grad"]
        if kind == "stream" and any(other[0] == "cuda_graph" for other in around):  # a capture has its own
            continue
        outside = _describe_flags(at_entry) if at_entry else []
        described += [region for region in pending if region in outside]
        pending = [region for region in pending if region not in outside]
        described.append({"kind": kind, "options": dict(options), "number": number})
    return described + pending


def current_regions() -> list[RegionDescription]:
    return _describe_regions(_regions())


def _output_keys(value: Any, path: tuple[int, ...], storages: list[int], keys: list[Any]) -> None:
    if isinstance(value, torch.Tensor):
        key = tensor_key(value, storages)
        if isinstance(key, TensorKey):
            keys.append((path, key))
    elif isinstance(value, (tuple, list)) and value and not isinstance(value[0], (int, float)):
        for index, item in enumerate(value):
            _output_keys(item, (*path, index), storages, keys)


class Recorder:
    """Turns calls into journal lines."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self._callees: dict[Any, Callee | None] = {}
        self.has_checked_gradient = False  # of any call so far
        self.steps = 0
        self.novelty = Novelty()
        self._wanted = journal.options.get("save_before")  # a call that takes its process or device down with it
        journal.environment.update(torch=str(torch.__version__))
        self.gpu = GpuInUse(journal)
        self.memory = MemoryUse(self.gpu)

    def callee(self, function: Any) -> Callee | None:
        try:
            return self._callees[function]
        except KeyError:
            target = target_of(function)
        except TypeError:
            return None
        callee = None
        if target is not None and not _QUERIES.search(target):
            is_backward = bool(_BACKWARD.search(target))
            callee = Callee(
                target,
                reads_settings=bool(_READS_SETTINGS.search(target)),
                encloses=is_backward,
                is_backward=is_backward,
                is_composite=function is _MULTI_HEAD_ATTENTION,
                blanking=blanking_for(target),
                takes_lists=bool(_TAKES_LISTS.search(target)),
                has_checked_gradient=bool(_CHECKS_GRADIENT.search(target)),
            )
        if len(self._callees) < 20_000:
            self._callees[function] = callee
        return callee

    def begin(
        self,
        function: Any,
        callee: Callee,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        parent: int,
        aten: bool = False,
        node: Any = None,
        line: tuple[str, int] | None = None,
    ) -> Record:
        """Record a call before it runs. `line` is the user's, where the stack no longer shows it."""
        args, kwargs = callee.without_data(args, kwargs)
        self.has_checked_gradient |= callee.has_checked_gradient
        storages: list[int] = []
        floats: list[float] = []
        keys = [key_of(value, storages, floats) for value in (*args, *kwargs.values())]
        node = node or torch._C._current_autograd_node()
        is_written = not (aten or callee.is_node)
        regions = _regions() if is_written else ((True, False), (), ())
        line = line or (user_line(sys._getframe(2)) if is_written or not node else None)
        flags = settings.snapshot() if callee.reads_settings else None
        key: Hashable = (function, callee.target, regions, line, flags, node is None, *kwargs, *keys)
        template = self.journal.template(key)
        if template is None:
            decoder = Decoder()
            description: CallTemplate = {
                "framework": "torch",
                "target": callee.target,
                "args": bind(function, args, kwargs, [decoder.decode(item) for item in keys]),
                "operands": decoder.operands,
                "replayable": decoder.replayable and not callee.is_node and is_importable(callee.target),
                "regions": _describe_regions(regions),
                "location": format_line(line),
                "settings": settings.changed(flags or settings.snapshot()),
                "phase": "backward" if node or callee.is_backward else "forward",
            }
            template = self.journal.add_template(key, description)
            self.gpu.follow((*args, *kwargs.values()))
            if not callee.is_node:  # a node follows from its forward call
                self.novelty.note_call((callee.target, regions[0], line, flags), decoder.operands)
        if callee.is_backward:
            self.count_step()
        # Below autograd, the node of this op has been made already.
        sequence = next_sequence() - aten
        serial = self.journal.begin(template, storages, floats, parent, sequence, node._sequence_nr() if node else -1)
        if self._wanted and self._wanted == [callee.target, format_line(line)] and not self.gpu.pending_error():
            self.keep_values(serial, tensors_in([*args, *kwargs.values()]))
        return Record(serial, template, storages, floats)

    def count_step(self) -> None:
        contexts.end_step()
        self.steps += 1
        self.novelty.note_backward_pass()
        self.memory.note_step(self.steps)
        self.gpu.note_memory()

    def end(self, record: Record, result: Any) -> None:
        keys: list[Any] = []
        making[0] = record.template
        _output_keys(result, (), record.output_storages, keys)
        making[0] = None
        key = tuple(keys)
        outputs = self.journal.template(key)
        if outputs is None:
            outputs = self.journal.add_template(
                key, [{**describe_tensor(item), "path": list(path)} for path, item in keys]
            )
        record.outputs = outputs
        self.journal.end(record.serial, record.template, outputs, record.output_storages)

    def raised(self, serial: int, error: BaseException, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if type(error).__name__ == "_StopRecomputationError":  # how a checkpoint stops once it has what it needs
            self.journal.note("u", serial, None)
            return
        with self.journal.guarded():
            self.gpu.follow((*args, *kwargs.values()))
        device_error = self.gpu.pending_error()
        # Most calls keep the settings that they first ran under.
        details: dict[str, Any] = {"device_error": device_error, "settings": settings.changed(settings.snapshot())}
        with self.journal.guarded():
            details.update(loader.details_of_error())
        if not self.journal.raised(serial, error, **details) or device_error:
            return
        self.gpu.note_memory(at_once=True)
        if not OUT_OF_MEMORY.search(message_of(error)):
            self.keep_values(serial, tensors_in([*args, *kwargs.values()]))

    def keep_values(self, serial: int, tensors: list[Any]) -> None:
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if self.journal.options.get("values", True) and not is_capturing:
            for index, tensor in enumerate(tensors[:8]):
                try:
                    values = raw_values(tensor)
                except RuntimeError:  # reading it may be the very thing that has failed
                    continue
                if values is not None:
                    self.journal.keep_values(f"{serial}.{index}", values[0], local_tensor(tensor).shape, values[1])
