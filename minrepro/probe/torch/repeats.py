"""The cheap path for a training step that repeats an earlier one.

On a GPU the host must stay ahead of the device, and recording a call costs more than making it. So of a call that has
the form of the one at the same place in an earlier step, only the sizes are remembered. When a call has another form,
is larger or smaller than ever, or raises, the remembered calls are written to the journal from their earlier records.
The rest of that step is recorded in full.
"""

from __future__ import annotations

import json
from collections import deque
from typing import Any, Callable, Hashable, Optional, Sequence, Tuple

import torch

from ..handlers import pass_on_handlers_error
from ..journal import Journal, Template
from . import settings
from .contexts import current as _open
from .recorder import Callee, Record
from .sizes import Sizes, count_elements, glance, resized_call, resized_results, sizes_of_result
from .tensors import adopt_storages

_Tensor = torch.Tensor
_is_grad_enabled, _is_autocast_enabled = torch.is_grad_enabled, torch.is_autocast_enabled
_MAX_KNOWN = 50_000
_KEPT_STEPS = 2  # a graph may outlive its step, as in a GAN

Glance = Tuple[Hashable, Sizes]  # a call's form, with its place in the step, and its sizes


def frees_its_graph(callee: Callee, kwargs: dict[str, Any]) -> bool:
    keeps = kwargs.get("retain_graph") or kwargs.get("create_graph") or kwargs.get("inputs") is not None
    return callee.target == "torch.Tensor.backward" and not keeps and not torch.is_anomaly_enabled()


class Known:
    """The last call of one form that was recorded, and the range of elements that such calls have had."""

    __slots__ = ("_is_resizable", "fewest", "most", "record", "sizes")

    def __init__(self, record: Record, sizes: Sizes, earlier: Known | None) -> None:
        elements = count_elements(sizes)
        self.record = record
        self.sizes = sizes
        self.fewest: int = min(elements, earlier.fewest) if earlier else elements
        self.most: int = max(elements, earlier.most) if earlier else elements
        self._is_resizable: bool | None = None

    def stands_for(self, sizes: Sizes) -> bool:
        """Return whether a call with other sizes can be written from this record, and is of no extreme size."""
        if self._is_resizable is None:  # its own sizes must give its own description
            text = self.record.template.text
            self._is_resizable = resized_call(text, self.sizes) == json.loads(text)
        return self._is_resizable and self.fewest <= count_elements(sizes) <= self.most


OtherSizes = Optional[Tuple[Sizes, Sizes]]  # of a call and of its result, where the call's are not the earlier one's
# The last two are autograd's sequence number, and the address of the result (0 unless that is one plain tensor).
Skipped = Tuple[Known, OtherSizes, int, int]


class Repeats:
    """Remembers the calls of one thread's last steps, and writes them when they turn out to matter."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._known: dict[Hashable, Known] = {}
        self._position = 0
        self._is_recording = True
        self._earlier: deque[list[Skipped]] = deque(maxlen=_KEPT_STEPS)
        self._skipped: list[Skipped] = []
        self.has_skipped_other_sizes = False  # such calls are not counted

    def look(
        self, function: Any, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Glance | None, Known | None]:
        """Return a glance to `learn` this call by, if it may ever be skipped, and its like, if it may be now."""
        self._position += 1
        # Only in a backward pass that frees its graph can the node that failed be found afterwards.
        if callee.has_checked_gradient or (callee.is_backward and not frees_its_graph(callee, kwargs)):
            return None, None
        form = [self._position, function, _is_grad_enabled(), _is_autocast_enabled(), _open.contexts, *kwargs]
        sizes: Sizes = []
        try:
            args, kwargs = callee.without_data(args, kwargs)
            glance((*args, *kwargs.values()) if kwargs else args, form, sizes)
            key = (*form, *settings.snapshot()) if callee.is_backward or "attention" in callee.target else tuple(form)
            known = None if self._is_recording else self._known.get(key)
        except Exception:  # sparse, nested or symbolic
            pass_on_handlers_error()
            return None, None
        if known is not None and sizes == known.sizes:
            return (key, known.sizes), known  # the very list, so that `skip` need not compare them again
        return (key, sizes), known if known is not None and known.stands_for(sizes) else None

    def skip(self, known: Known, sizes: Sizes, sequence: int, result: Any) -> None:
        try:
            address = result.data_ptr() if type(result) is _Tensor and known.record.output_storages[0] > 0 else 0
        except (RuntimeError, IndexError):
            address = 0
        other_sizes = None
        if sizes is not known.sizes:
            other_sizes, self.has_skipped_other_sizes = (sizes, sizes_of_result(result)), True
        self._skipped.append((known, other_sizes, sequence, address))

    def learn(self, seen: Glance, record: Record) -> None:
        key, sizes = seen
        if len(self._known) >= _MAX_KNOWN:
            self._known.clear()
        self._known[key] = Known(record, sizes, self._known.get(key))

    def end_step(self) -> None:
        if len(self._earlier) == _KEPT_STEPS:
            for known, other_sizes, *_ in self._earlier[0]:
                known.record.template.successes += other_sizes is None
        self._earlier.append(self._skipped)
        self._skipped, self._position, self._is_recording = [], 0, False
        adopt_storages({})

    def _resized(self, template: Template, sizes: Sizes, resize: Callable[[bytes, Sizes], Any]) -> Template:
        key = (template, *sizes)
        if known := self._journal.template(key):
            return known
        description = resize(template.text, sizes)
        return template if description is None else self._journal.add_template(key, description)

    def _write(self, known: Known, other_sizes: OtherSizes, sequence: int) -> None:
        record = known.record
        call, outputs = record.template, record.outputs
        if other_sizes is not None:
            of_call, of_result = other_sizes
            call = self._resized(call, of_call, resized_call)
            outputs = outputs and self._resized(outputs, of_result, resized_results)
        serial = self._journal.begin(call, record.storages, record.floats, sequence=sequence)
        self._journal.end(serial, call, outputs, record.output_storages)

    def catch_up(self) -> None:
        """Write the skipped calls. Their results keep the storage numbers that the earlier records give them."""
        if self._is_recording:
            return
        self._is_recording = True
        skipped = [call for step in (*self._earlier, self._skipped) for call in step]
        self._earlier.clear()
        self._skipped = []
        for known, other_sizes, sequence, _ in skipped:
            self._write(known, other_sizes, sequence)
        adopt_storages({address: known.record.output_storages[0] for known, *_, address in skipped if address})
