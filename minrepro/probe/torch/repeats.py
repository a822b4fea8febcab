"""The cheap path for a training step that repeats an earlier one.

On a GPU the host must stay ahead of the device, and recording a call costs more than making it. So a call that
looks as the one at the same place in an earlier step did is only remembered. When a call differs or raises, the
remembered calls are written to the journal from their earlier records, and the rest of the step is recorded in full.
"""

from __future__ import annotations

from collections import deque
from typing import Any, Hashable, Sequence, Tuple

import torch

from ..handlers import pass_on_handlers_error
from ..journal import Journal
from . import settings
from .contexts import current as _open
from .recorder import Callee, Record
from .tensors import adopt_storages

_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter
_is_grad_enabled, _is_autocast_enabled = torch.is_grad_enabled, torch.is_autocast_enabled
_AS_THEY_ARE = {int, bool, str, type(None), torch.dtype, torch.device, torch.memory_format, torch.Size}
_MAX_LISTED = 16
_MAX_KNOWN = 50_000
_KEPT_STEPS = 2  # a graph may outlive its step, as in a GAN

# The earlier record, autograd's sequence number, and the address of the result (0 unless that is one plain tensor).
Skipped = Tuple[Record, int, int]


def _glance(values: Any, seen: list[Any], by_position: bool) -> None:
    """Return what chooses a kernel. Floats and positions change from step to step, and do not."""
    for value in values:
        kind = type(value)
        if kind is _Tensor:
            seen += (value.shape, value.stride(), value.dtype, value.is_cpu, value.requires_grad, value.data_ptr() & 15)
        elif kind is _Parameter:
            seen += (value.shape, value.requires_grad)
        elif kind in _AS_THEY_ARE:
            seen.append(kind if by_position else value)
        elif kind is tuple or kind is list:
            seen.append(len(value))
            _glance(value[:_MAX_LISTED], seen, by_position)
        elif isinstance(value, _Tensor):
            seen += (kind, value.shape, value.dtype)
        else:
            seen.append(kind)


def frees_its_graph(callee: Callee, kwargs: dict[str, Any]) -> bool:
    keeps = kwargs.get("retain_graph") or kwargs.get("create_graph") or kwargs.get("inputs") is not None
    return callee.target == "torch.Tensor.backward" and not keeps and not torch.is_anomaly_enabled()


class Repeats:
    """Remembers the calls of one thread's last steps, and writes them when they turn out to matter."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._known: dict[Hashable, Record] = {}
        self._position = 0
        self._is_recording = True
        self._earlier: deque[list[Skipped]] = deque(maxlen=_KEPT_STEPS)
        self._skipped: list[Skipped] = []

    def look(
        self, function: Any, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Hashable, Record | None]:
        """Return a key to `learn` this call by, if it may ever be skipped, and its earlier record, if it may be now."""
        self._position += 1
        # Only in a backward pass that frees its graph can the node that failed be found afterwards.
        if callee.has_checked_gradient or (callee.is_backward and not frees_its_graph(callee, kwargs)):
            return None, None
        seen = [self._position, function, _is_grad_enabled(), _is_autocast_enabled(), _open.contexts, *kwargs]
        try:
            _glance((*args, *kwargs.values()) if kwargs else args, seen, callee.indexes)
            key = (*seen, *settings.snapshot()) if callee.is_backward or "attention" in callee.target else tuple(seen)
            known = self._known.get(key)
        except Exception:  # sparse, nested or symbolic
            pass_on_handlers_error()
            return None, None
        return key, None if self._is_recording else known

    def skip(self, record: Record, sequence: int, result: Any) -> None:
        try:
            address = result.data_ptr() if type(result) is _Tensor and record.output_storages[0] > 0 else 0
        except (RuntimeError, IndexError):
            address = 0
        self._skipped.append((record, sequence, address))

    def learn(self, key: Hashable, record: Record) -> None:
        if len(self._known) >= _MAX_KNOWN:
            self._known.clear()
        self._known[key] = record

    def end_step(self) -> None:
        if len(self._earlier) == _KEPT_STEPS:
            for record, _, _ in self._earlier[0]:
                record.template.successes += 1
        self._earlier.append(self._skipped)
        self._skipped, self._position, self._is_recording = [], 0, False
        adopt_storages({})

    def catch_up(self) -> None:
        """Write the skipped calls. Their results keep the storage numbers that those records give them."""
        if self._is_recording:
            return
        self._is_recording = True
        skipped = [call for step in (*self._earlier, self._skipped) for call in step]
        self._earlier.clear()
        self._skipped = []
        for record, sequence, _ in skipped:
            serial = self._journal.begin(record.template, record.storages, record.floats, sequence=sequence)
            self._journal.end(serial, record.template, record.outputs, record.output_storages)
        adopt_storages({address: record.output_storages[0] for record, _, address in skipped if address})
