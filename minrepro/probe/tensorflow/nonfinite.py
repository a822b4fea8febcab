"""--nan: finds the op that made a non-finite value. A function that gives one is replayed op by op."""

from __future__ import annotations

import re
import sys
from collections import OrderedDict
from typing import Any, Callable, NamedTuple, Sequence

import tensorflow as tf

from .. import arrays
from ..locations import format_line, user_line
from ..marks import is_from_a_call
from ..non_finite import NAN, Losses, Source, finding, stop_at_op, stop_at_source
from .functions import FunctionCall
from .graphs import is_of_gradient
from .recorder import Begun, Recorder, Rerun

_WRITES_A_VARIABLE = re.compile(r"Assign\w*VariableOp|Resource(Sparse)?Apply|ResourceScatter")
_FETCHES_DATA = re.compile(r"Iterator|Optional|MultiDeviceIterator|Parse|Decode|StringToNumber")
_MAX_TRACKED = 4096


class Suspect(NamedTuple):
    """The op that first made a non-finite value."""

    begun: Begun
    message: str
    check: dict[str, Any]
    source: Source | None = None  # where no op has made it: `begun` is then the first that took it


class NonFiniteWatch:
    """The op that makes a non-finite value is only a suspect, until the value is differentiated or stored."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._spoilt: OrderedDict[int, Suspect] = OrderedDict()
        self._examined: Suspect | None = None  # the script has tested such a value, and computed no float since
        self._losses = Losses()
        recorder.journal.on_fatal_error.append(self._give_up)

    def _suspect_of(self, tensors: Sequence[Any]) -> Suspect | None:
        return next(filter(None, (self._spoilt.get(getattr(tensor, "_id", -1)) for tensor in tensors)), None)

    def after(self, begun: Begun, op: str, result: Any, rerun: Rerun) -> None:
        suspect = self._suspect_of(begun.operands)
        if suspect is not None and _WRITES_A_VARIABLE.match(op):
            self._stop(suspect)
        gives_floats = any(map(arrays.is_float, tf.nest.flatten(result)))
        self._examined = None if gives_floats else suspect or self._examined
        for tensor in tf.nest.flatten(result):
            made = arrays.level(tensor) if isinstance(tensor, tf.Tensor) and begun.operands else 0
            if made and suspect is None and op != "ReadVariableOp":
                given = max(arrays.level(operand) for operand in begun.operands)
                if made > given and not _FETCHES_DATA.match(op):
                    own = Suspect(begun, *finding(op, made, given))
                    suspect = self._forward_suspect(begun) or own
                elif made == NAN:
                    suspect = self._as_data(begun)
            if made and suspect is not None:
                self._spoil(tensor, suspect)

    def _as_data(self, begun: Begun) -> Suspect:
        return Suspect(begun, "", {}, Source("data", format_line(user_line(sys._getframe()))))

    def _forward_suspect(self, begun: Begun) -> Suspect | None:
        """For an op of a replayed gradient, return the forward op that had no finite result for the same operand."""
        node = self._recorder.replayed_op
        if node is None or not is_of_gradient(node.name):
            return None
        operands = {id(operand) for operand in begun.operands}
        suspects = reversed(self._spoilt.values())
        return next((each for each in suspects if operands.intersection(map(id, each.begun.operands))), None)

    def _spoil(self, tensor: Any, suspect: Suspect) -> None:
        self._spoilt[tensor._id] = suspect
        if len(self._spoilt) > _MAX_TRACKED:
            self._spoilt.popitem(last=False)

    def after_function(
        self, begun: Begun, call: FunctionCall, outputs: Sequence[Any], replay: Callable[[], list[Any]]
    ) -> None:
        """Replay a call that has returned or stored a non-finite value. Where that shows no op, blame the whole."""
        if call.variables:
            self._add_loss(outputs)
        stored = [after for before, after in call.changes() if arrays.level(after) and not arrays.level(before)]
        if not stored and not any(map(arrays.level, outputs)):
            return
        for output, replayed in zip(outputs, replay()):
            if suspect := self._suspect_of([replayed]):
                self._spoil(output, suspect)
        if any(map(arrays.level, call.given())):
            return
        whole = Suspect(begun, *finding("A function", NAN, 0))
        if NAN in map(arrays.level, stored):
            self._stop(whole)
        for output in outputs:
            if arrays.level(output) == NAN and self._suspect_of([output]) is None:
                self._spoil(output, whole)

    def before_gradient(self, targets: Sequence[Any]) -> None:
        suspect = self._suspect_of(targets)
        if suspect is not None:
            self._stop(suspect)
        if tf.executing_eagerly():
            self._add_loss(targets)

    def _add_loss(self, values: Sequence[Any]) -> None:
        scalars = (value for value in values if isinstance(value, tf.Tensor) and value.shape.rank == 0)
        for loss in [value for value in scalars if arrays.is_float(value)][:1]:
            self._losses.add(float(loss))

    def take_read(self, tensor: Any) -> None:
        """The script prints a tensor, or makes a number of it."""
        suspect = self._suspect_of([tensor])
        if suspect is not None and arrays.level(tensor) == NAN:
            self._stop(suspect)

    def _give_up(self, error: BaseException) -> None:
        if self._examined is not None and not is_from_a_call(error):
            self._stop(self._examined)

    def _stop(self, suspect: Suspect) -> None:
        journal = self._recorder.journal
        if suspect.source is not None:
            stop_at_source(journal, suspect.source, NAN, self._losses)
            return
        self._recorder.keep_values(suspect.begun)
        stop_at_op(journal, suspect.begun.serial, suspect.message, suspect.check, self._losses)
