"""--nan: finds the op that made a non-finite value. A function that gives one is replayed op by op."""

from __future__ import annotations

import re
from collections import OrderedDict
from typing import Any, Callable, NamedTuple, Sequence

import tensorflow as tf

from .. import arrays
from ..marks import is_from_a_call
from .functions import FunctionCall
from .graphs import is_of_gradient
from .recorder import Begun, Recorder, Rerun

_WRITES_A_VARIABLE = re.compile(r"Assign\w*VariableOp|Resource(Sparse)?Apply|ResourceScatter")
_MAX_TRACKED = 4096
_NAN = 2  # of `arrays.level`


class Suspect(NamedTuple):
    """The op that first made a non-finite value."""

    begun: Begun
    message: str
    check: dict[str, Any]


class NonFiniteWatch:
    """The op that makes a non-finite value is only a suspect, until the value is differentiated or stored."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._spoilt: OrderedDict[int, Suspect] = OrderedDict()
        self._latest: Suspect | None = None
        recorder.journal.on_fatal_error.append(self._give_up)

    def _suspect_of(self, tensors: Sequence[Any]) -> Suspect | None:
        return next(filter(None, (self._spoilt.get(getattr(tensor, "_id", -1)) for tensor in tensors)), None)

    def after(self, begun: Begun, op: str, result: Any, rerun: Rerun) -> None:
        suspect = self._suspect_of(begun.operands)
        if suspect is not None and _WRITES_A_VARIABLE.match(op):
            self._stop(suspect)
        for tensor in tf.nest.flatten(result):
            made = arrays.level(tensor) if isinstance(tensor, tf.Tensor) and begun.operands else 0
            if made and suspect is None and op != "ReadVariableOp":
                given = max(arrays.level(operand) for operand in begun.operands)
                if made > given:
                    own = Suspect(begun, *arrays.non_finite_finding(op, made, given))
                    suspect = self._latest = self._forward_suspect(begun) or own
            if made and suspect is not None:
                self._spoil(tensor, suspect)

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
        stored = [after for before, after in call.changes() if arrays.level(after) and not arrays.level(before)]
        if not stored and not any(map(arrays.level, outputs)):
            return
        for output, replayed in zip(outputs, replay()):
            if suspect := self._suspect_of([replayed]):
                self._spoil(output, suspect)
        if any(map(arrays.level, call.given())):
            return
        whole = Suspect(begun, *arrays.non_finite_finding("A function", _NAN, 0))
        if _NAN in map(arrays.level, stored):
            self._stop(whole)
        for output in outputs:
            if arrays.level(output) == _NAN and self._suspect_of([output]) is None:
                self._latest = whole
                self._spoil(output, whole)

    def before_gradient(self, targets: Sequence[Any]) -> None:
        suspect = self._suspect_of(targets)
        if suspect is not None:
            self._stop(suspect)

    def _give_up(self, error: BaseException) -> None:
        if self._latest is not None and not is_from_a_call(error):
            self._stop(self._latest)

    def _stop(self, suspect: Suspect) -> None:
        self._recorder.keep_values(suspect.begun)
        self._recorder.journal.stop_run("nan", suspect.begun.serial, suspect.message, check=suspect.check)
