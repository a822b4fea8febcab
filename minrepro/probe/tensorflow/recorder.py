"""Writes one op or graph run to the journal: before it runs, after it returns, and when it raises."""

from __future__ import annotations

import json
import os
import re
import sys
from typing import Any, Callable, Hashable, NamedTuple, Sequence

import tensorflow as tf
from tensorflow.python.eager import context, core
from tensorflow.python.util import tf_stack

from .. import lineage
from ..journal import KEPT_FILES, Journal, Template, message_of
from ..locations import format_line, is_own, user_line
from ..marks import marked, put_mark
from ..memory import host_capacity, host_use
from ..protocol import CallTemplate, MemoryDescription, TensorDescription
from . import settings
from .graphs import is_of_gradient
from .signatures import Signature
from .tensors import decode, describe_tensor, key_of, storage_of, tensor_key, values_of

_QUOTED_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_NAMED_NODE = re.compile(r"(?:\{\{node |\[\[node |Detected at node '?)([\w./>-]+)")
_MAX_GRAPHS = 4096

Rerun = Callable[[Callable[[Any], Any]], Any]  # runs the op again, with each operand passed through a function


class Begun(NamedTuple):
    """An op or a graph run that the journal has, and that has not ended yet."""

    serial: int
    template: Template
    operands: list[Any]
    device: str
    signature: Signature | None = None  # None for a graph
    is_tracing: bool = False


def _last_users_line(lines: Sequence[tuple[str, int]]) -> tuple[str, int] | None:
    return next((line for line in lines[::-1] if is_own(line[0])), None)


def _last_users(lines: Sequence[tuple[str, int]]) -> str | None:
    return format_line(_last_users_line(lines))


def _maker(tensor: Any) -> lineage.Maker | None:
    if not isinstance(tensor, tf.Tensor) or tensor.shape.rank is None:
        return None
    shape, dtype = tensor.shape.as_list(), tensor.dtype.name
    op = tensor.op if tf.is_symbolic_tensor(tensor) else None
    if op is None or op.type in ("Placeholder", "ReadVariableOp"):
        return lineage.Maker(shape, dtype, None, None, ())
    location = _last_users([(frame.filename, frame.lineno) for frame in op.traceback or ()])
    return lineage.Maker(shape, dtype, op.type, location, list(op.inputs))


class Recorder:
    """Turns ops and graph runs into journal lines."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self._has_gpu: bool | None = None
        self._gpu: str | None = None
        self._graphs: dict[Hashable, int] = {}
        self._graphs_written = 0
        self.replayed_op: Any = None  # the op of a graph that the next eager op stands for

    def _device(self, asked: str) -> str:
        """Return where an op runs. This waits for the first op, since the question makes TensorFlow load the driver."""
        if self._has_gpu is None:
            self._has_gpu = bool(tf.config.get_visible_devices("GPU"))
            build = tf.sysconfig.get_build_info() if self._has_gpu else {}
            if build.get("is_rocm_build"):
                self.journal.environment["rocm"] = build.get("rocm_version") or "unknown"
            elif build:
                self.journal.environment.update(cuda=build.get("cuda_version"), cudnn=build.get("cudnn_version"))
        if not self._has_gpu or "CPU" in asked:
            return "cpu"
        self._follow(asked)
        return "cuda"

    def _follow(self, device: str) -> None:
        """Note the GPU behind one of TensorFlow's device names, which count only the visible ones."""
        name = "GPU:" + (device.rpartition("GPU:")[2] if "GPU:" in device else "0")
        if name != self._gpu:
            self._gpu, visible = name, tf.config.get_visible_devices("GPU")
            gpu = visible[min(int(name[4:]) if name[4:].isdigit() else 0, len(visible) - 1)]
            model = tf.config.experimental.get_device_details(gpu).get("device_name")
            self.journal.use_gpu(int(gpu.name.rpartition(":")[2]), model)

    def note_peak(self, *_: object) -> None:
        if self._gpu is not None:
            self.journal.note_peak(tf.config.experimental.get_memory_info(self._gpu)["peak"])

    def describe_memory(self, _: str) -> MemoryDescription | None:
        """TensorFlow lists no live tensors, and does not tell the limit of its allocator on a GPU."""
        if self._gpu is not None:
            return None
        return MemoryDescription(on_gpu=False, capacity=host_capacity(), in_use=host_use(), held=[], by_step=[])

    def _line_of_op(self) -> tuple[str, int] | None:
        frames = (self.replayed_op.traceback or ()) if self.replayed_op is not None else ()
        lines = [(frame.filename, frame.lineno) for frame in frames]
        return _last_users_line(lines) or user_line(sys._getframe(1))

    def begin_op(self, signature: Signature, inputs: Sequence[Any], attributes: dict[str, Any], phase: str) -> Begun:
        operands: list[Any] = []
        keys = [
            tuple([key_of(item, is_structural, operands) for item in value])
            if is_list and isinstance(value, (list, tuple))
            else key_of(value, is_structural, operands)
            for value, is_list, is_structural in zip(inputs, signature.is_list, signature.is_structural)
        ]
        is_tracing = phase == "trace"
        # Shape inference is the same on every device, and autograph's frames are not the user's lines.
        device = "cpu" if is_tracing else self._device(context.context().device_name)
        line = None if is_tracing else self._line_of_op()
        flags = None if is_tracing else settings.kernel_flags()
        key = (signature.op, phase, device, line, flags, repr(attributes), *keys)
        template = self.journal.template(key)
        if template is None:
            described: list[TensorDescription] = []
            call = signature.describe([decode(item, device, described) for item in keys], attributes.get)
            description: CallTemplate = {
                "framework": "tensorflow",
                "target": call["target"],
                "args": call["args"],
                "replayable": call["replayable"],
                "operands": described,
                "location": format_line(line),
                "settings": {} if is_tracing else settings.changed(device == "cuda", in_graph=False),
                "phase": phase,
            }
            template = self.journal.add_template(key, description)
        serial = self.journal.begin(template, [storage_of(operand) for operand in operands])
        return Begun(serial, template, operands, device, signature, is_tracing)

    def _graph_number(self, identity: Hashable, describe: Callable[[], Any]) -> int:
        """Write the graph once, or again if the journal has since made room for newer ones."""
        identity = (os.getpid(), identity)
        number = self._graphs.get(identity)
        if number is None or self._graphs_written - number >= KEPT_FILES["graph"] // 2:
            if len(self._graphs) >= _MAX_GRAPHS:
                self._graphs.clear()
            self._graphs_written += 1
            number = self._graphs[identity] = self._graphs_written
            with self.journal.guarded():
                self.journal.keep("graph", f"tf{number}", json.dumps(describe()).encode())
        return number

    def begin_graph(self, target: str, identity: Hashable, describe: Callable[[], Any], fed: Sequence[Any]) -> Begun:
        number = self._graph_number(identity, describe)
        operands: list[Any] = []
        keys = [key_of(value, False, operands) for value in fed]
        device, line = self._device(context.context().device_name), user_line(sys._getframe(1))
        key = (target, number, device, line, settings.kernel_flags(), *keys)
        template = self.journal.template(key)
        if template is None:
            described: list[TensorDescription] = []
            for item in keys:
                decode(item, device, described)
            description: CallTemplate = {
                "framework": "tensorflow",
                "target": target,
                "args": [{"name": "device", "value": device}],
                "operands": described,
                "replayable": False,
                "graph": f"tf{number}",
                "location": format_line(line),
                "settings": settings.changed(device == "cuda", in_graph=True),
                "phase": "run",
            }
            template = self.journal.add_template(key, description)
        return Begun(self.journal.begin(template, [storage_of(item) for item in operands]), template, operands, device)

    def end(self, begun: Begun, result: Any) -> None:
        signature = begun.signature
        if signature is None or begun.is_tracing or result is None:
            self.journal.end(begun.serial, begun.template)
            return
        tensors = [result] if isinstance(result, tf.Tensor) else tf.nest.flatten(result)
        keys = [tensor_key(tensor) for tensor in tensors]
        key = ("outputs", signature.op, begun.device, *keys)
        outputs = self.journal.template(key)
        if outputs is None:
            described: list[TensorDescription] = [
                {**describe_tensor(k, begun.device), "path": signature.path(i)} for i, k in enumerate(keys)
            ]
            outputs = self.journal.add_template(key, described)
        self.journal.end(begun.serial, begun.template, outputs, [storage_of(tensor) for tensor in tensors])

    def raised(self, begun: Begun, error: Exception) -> None:
        # The runtime's own error is not the one that the script will see.
        shown = core._status_to_exception(error) if isinstance(error, core._NotOkStatusException) else error
        ends_epoch = begun.signature is not None and "Iterator" in begun.signature.op
        if isinstance(error, core._FallbackException) or (ends_epoch and isinstance(shown, tf.errors.OutOfRangeError)):
            self.journal.note("u", begun.serial, None)
            return
        if not self.journal.raised(begun.serial, shown, **self._details(begun, shown)):
            return
        put_mark(error, marked(shown))
        if self.journal.options.get("values", True) and not isinstance(shown, tf.errors.ResourceExhaustedError):
            self.keep_values(begun)

    @staticmethod
    def _details(begun: Begun, error: Exception) -> dict[str, Any]:
        if begun.is_tracing:  # TensorFlow's own stack maps autograph's frames back to the source
            lines = [(frame.filename, frame.lineno) for frame in tf_stack.extract_stack()]
            return {"location": _last_users(lines), "lineage": lineage.describe(begun.operands, _maker)}
        if begun.signature is not None:
            return {}
        message = message_of(error)
        nodes = list(dict.fromkeys(_NAMED_NODE.findall(message)))
        lines = [(name, int(number)) for name, number in _QUOTED_FRAME.findall(message)]
        lines = [line for line in lines if os.path.isfile(line[0])]  # older releases cut the paths short
        details = {"nodes": nodes, "location": _last_users(lines)}
        return {**details, "phase": "backward"} if nodes and is_of_gradient(nodes[0]) else details

    def keep_values(self, begun: Begun) -> None:
        room = KEPT_FILES["values"]
        for index, operand in enumerate(begun.operands):
            try:
                array = values_of(operand) if room else None
            except tf.errors.OpError:  # the device died, and the values with it
                return
            if array is not None:
                room -= 1
                self.journal.keep_values(f"{begun.serial}.{index}", array.dtype.name, array.shape, array.tobytes())
