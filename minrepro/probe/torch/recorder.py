"""Writes one torch call to the journal: before it runs, after it returns, and when it raises."""

from __future__ import annotations

import re
import sys
import time
from typing import Any, Hashable, NamedTuple, Sequence

import torch

from ..journal import Journal, Template, message_of
from ..locations import format_line, user_line
from ..protocol import CallTemplate, RegionDescription
from . import settings
from .signatures import bind, target_of
from .tensors import Decoder, TensorKey, describe_tensor, key_of, raw_values, tensor_key, tensors_in

_QUERIES = re.compile(
    r"\.(size|dim|ndimension|numel|nelement|stride|storage_offset|data_ptr|element_size|is_\w+|_is_\w+|get_device"
    r"|untyped_storage|_typed_storage|storage|register_\w+|has_names|result_type|record_stream|share_memory_"
    r"|__(len|hash|repr|format|dir|iter|deepcopy|reduce_ex|setstate|dlpack\w*)__|_has_\w+|sym_\w+)$"
    r"|^torch\.(_C\.(?!_nn)|ops\.(profiler|prim|_?c10d\w*)\.|device$|set_|get_|manual_seed)"
)
# Reading every flag costs as much as recording a call, so only the ops that look at them pay on each call.
_READS_SETTINGS = re.compile(r"conv|attention|lstm|gru|rnn|grid_sampl|ctc|\.backward$|\.grad$")
_ENCLOSING = re.compile(r"\.(backward|grad|multi_head_attention_forward)$")
_TAKES_LISTS = re.compile(r"_foreach_|_fused_(adam|sgd|adagrad)")
_CHECKS_GRADIENT = re.compile(r"linalg|svd|eig|cholesky|ctc")
_MEMORY_INTERVAL_S = 1.0
next_sequence = torch._C._autograd._get_sequence_nr


class Callee(NamedTuple):
    """What the tracer must know about a function, worked out once."""

    target: str
    reads_settings: bool
    encloses: bool  # the ops inside it are recorded too
    is_backward: bool
    takes_lists: bool = False  # of all the model's weights, as an optimiser's calls do
    indexes: bool = False
    has_checked_gradient: bool = False  # its backward op rejects some values, so those must be seen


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
    autocast = [
        (device, torch.get_autocast_dtype(device)) for device in ("cuda", "cpu") if torch.is_autocast_enabled(device)
    ]
    return (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *autocast)


def _describe_regions(regions: tuple[Any, ...]) -> list[RegionDescription]:
    grad_enabled, inference, *autocast = regions
    described: list[RegionDescription] = [
        {"kind": "autocast", "options": {"device": device, "dtype": {"symbol": str(dtype)}}}
        for device, dtype in autocast
    ]
    if inference or not grad_enabled:
        described.insert(0, {"kind": "inference_mode" if inference else "no_grad", "options": {}})
    return described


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
        self._memory_read_at = 0.0
        self.uses_gpu = False
        self.steps = 0
        self.repeated_steps = 0  # backward passes since the last call that was new
        self._wanted = journal.options.get("save_before")  # a call that takes its process or device down with it
        journal.environment.update(torch=str(torch.__version__), cuda=torch.version.cuda)

    def callee(self, function: Any) -> Callee | None:
        try:
            return self._callees[function]
        except KeyError:
            target = target_of(function)
        except TypeError:
            return None
        callee = None
        if target is not None and not _QUERIES.search(target):
            encloses = bool(_ENCLOSING.search(target))
            is_backward = encloses and "attention" not in target
            callee = Callee(
                target,
                reads_settings=bool(_READS_SETTINGS.search(target)),
                encloses=encloses,
                is_backward=is_backward,
                takes_lists=bool(_TAKES_LISTS.search(target)),
                indexes=target.endswith("etitem__"),
                has_checked_gradient=bool(_CHECKS_GRADIENT.search(target)),
            )
        if len(self._callees) < 20_000:
            self._callees[function] = callee
        return callee

    def begin(
        self, function: Any, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any], parent: int, aten: bool
    ) -> Record:
        storages: list[int] = []
        floats: list[float] = []
        keys = [key_of(value, storages, floats) for value in (*args, *kwargs.values())]
        node = torch._C._current_autograd_node() if aten else None
        regions = (True, False) if aten else _regions()
        line = None if node else user_line(sys._getframe(2))
        flags = settings.snapshot() if callee.reads_settings else None
        key: Hashable = (function, regions, line, flags, node is None, *kwargs, *keys)
        template = self.journal.template(key)
        if template is None:
            self.repeated_steps = 0
            decoder = Decoder()
            description: CallTemplate = {
                "framework": "torch",
                "target": callee.target,
                "args": bind(function, args, kwargs, [decoder.decode(item) for item in keys]),
                "operands": decoder.operands,
                "replayable": decoder.replayable,
                "regions": _describe_regions(regions),
                "location": format_line(line),
                "settings": settings.changed(flags or settings.snapshot()),
                "phase": "backward" if node or callee.is_backward else "forward",
            }
            template = self.journal.add_template(key, description)
            if not self.uses_gpu and any(operand["device"] == "cuda" for operand in decoder.operands):
                self._describe_gpu()
        if callee.is_backward:
            self.count_step()
        # Below autograd, the node of this op has been made already.
        sequence = next_sequence() - aten
        serial = self.journal.begin(template, storages, floats, parent, sequence, node._sequence_nr() if node else -1)
        if self._wanted and self._wanted == [callee.target, format_line(line)] and not self.device_error():
            self.keep_values(serial, tensors_in([*args, *kwargs.values()]))
        return Record(serial, template, storages, floats)

    def count_step(self) -> None:
        self.steps += 1
        self.repeated_steps += 1
        if time.monotonic() > self._memory_read_at + _MEMORY_INTERVAL_S:
            self._note_memory()

    def end(self, record: Record, result: Any) -> None:
        keys: list[Any] = []
        _output_keys(result, (), record.output_storages, keys)
        key = tuple(keys)
        outputs = self.journal.template(key)
        if outputs is None:
            outputs = self.journal.add_template(
                key, [{**describe_tensor(item), "path": list(path)} for path, item in keys]
            )
        record.outputs = outputs
        self.journal.end(record.serial, record.template, outputs, record.output_storages)

    def name_node(self, op: str, sequence: int, parent: int) -> int:
        """Record a stand-in for a backward op that ran unseen. Its forward call says what it was."""
        description = CallTemplate(
            framework="torch", target=f"{op}_backward", args=[], replayable=False, phase="backward"
        )
        return self.journal.begin(Template(description), parent=parent, node=sequence)

    def raised(self, serial: int, error: BaseException, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        device_error = self.device_error()
        if not self.journal.raised(serial, error, device_error=device_error) or device_error:
            return
        self._describe_gpu()
        self._note_memory()
        if "out of memory" not in message_of(error):
            self.keep_values(serial, tensors_in([*args, *kwargs.values()]))

    def keep_values(self, serial: int, tensors: list[Any]) -> None:
        if self.journal.options.get("values", True):
            for index, tensor in enumerate(tensors[:8]):
                values = raw_values(tensor)
                if values is not None:
                    self.journal.keep_values(f"{serial}.{index}", values[0], tensor.shape, values[1])

    @staticmethod
    def device_error() -> str | None:
        """Return what an earlier kernel left behind. Libraries that meet it report it under statuses of their own."""
        try:
            if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
                torch.cuda.synchronize()
        except RuntimeError as error:
            return f"{type(error).__name__}: {error}"
        return None

    def _note_memory(self) -> None:
        self._memory_read_at = time.monotonic()
        if torch.cuda.is_initialized():
            self.journal.note("m", 0, torch.cuda.mem_get_info()[0])

    def _describe_gpu(self) -> None:
        if not self.uses_gpu and torch.cuda.is_initialized():
            self.uses_gpu = True
            self.journal.environment.update(gpu=torch.cuda.get_device_name(), gpu_index=torch.cuda.current_device())
            # The version that torch was built for: asking the library itself would load it.
            if hasattr(torch._C, "_cudnn"):
                self.journal.environment["cudnn"] = ".".join(map(str, torch._C._cudnn.getCompileVersion()))
            self.journal.describe_process()
