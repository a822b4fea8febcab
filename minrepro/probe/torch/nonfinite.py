"""--nan: finds the call that made a non-finite value which went on to matter.

Healthy training is full of infinities: attention masks, and gradients that a loss scaler throws away. So the call
that first makes one is only a suspect. Its name travels with every tensor that the value spoils, and the run stops
when such a tensor becomes the loss, a weight or a Python number, or when the script gives up.
"""

from __future__ import annotations

import math
import re
from collections import OrderedDict
from typing import Any, NamedTuple, Sequence

import torch

from ..marks import is_from_a_call
from .recorder import Callee, Recorder
from .tensors import local_tensor, tensors_in

_INFINITE, _NAN = 1, 2
_UNINITIALISED = re.compile(r"empty|resize_|\.set_$|\.new$")
_READS = re.compile(r"\.(item|__float__|tolist|numpy)$")
_WRITES_IN_PLACE = re.compile(r"[a-z]_$|__i\w+__$|__setitem__$")
_MAX_SKIPPED_STEPS = 40  # by then a scaler has halved its scale to nothing
_MAX_TRACKED = 4096


class Suspect(NamedTuple):
    """The call that first made a non-finite value."""

    serial: int
    target: str
    is_nan: bool
    in_backward: bool
    values: dict[int, list[Any]]  # the operands of this call, and of its forward calls, by serial
    had_infinity: bool


def _level(tensor: Any) -> int:
    tensor = local_tensor(tensor)
    if not tensor.is_floating_point() or tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        return 0
    # A sum takes one kernel and no memory. It can overflow by itself, so it is only a first look.
    if tensor.element_size() < 2 or math.isfinite(tensor.detach().sum(dtype=torch.float32).item()):
        return 0
    if tensor.isfinite().all():
        return 0
    return _NAN if tensor.isnan().any() else _INFINITE


def _address(tensor: Any) -> int:
    return int(local_tensor(tensor).untyped_storage()._cdata)


def _has_odd_number(values: Sequence[Any]) -> bool:
    return any(
        _has_odd_number(value)
        if isinstance(value, (tuple, list))
        else isinstance(value, float) and not math.isfinite(value)
        for value in values
    )


class NonFiniteWatch:
    """Follows each suspect through the tensors that it spoils."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._spoilt: OrderedDict[int, tuple[int, Suspect | None]] = OrderedDict()  # by storage
        self._forward: list[tuple[int, int, bool, list[Any]]] = []  # (sequence, serial, is aten, operands)
        self._node_start: tuple[int, int, list[Any]] = (-1, 0, [])
        self._latest: Suspect | None = None
        self._skipped_steps = -1  # until a loss scaler shows itself
        recorder.journal.on_fatal_error.append(self._give_up)

    def before(self, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any], aten: bool) -> Any:
        operands = tensors_in([*args, *kwargs.values()])
        if callee.is_backward or _READS.search(callee.target):
            for tensor in operands[:1]:
                suspect = self._suspect_of(tensor)
                is_scaled = suspect is not None and suspect.in_backward and self._skipped_steps >= 0
                if suspect is not None and not is_scaled and (callee.is_backward or _level(tensor) == _NAN):
                    self._stop(suspect)
        if not _WRITES_IN_PLACE.search(callee.target) or "foreach" in callee.target:
            return operands, operands, torch._C._autograd._get_sequence_nr() - aten
        return operands, [tensor.detach().clone() for tensor in operands], torch._C._autograd._get_sequence_nr() - aten

    def _suspect_of(self, tensor: Any) -> Suspect | None:
        found = self._spoilt.get(_address(tensor)) if self._spoilt else None
        return found[1] if found and _level(tensor) else None

    def after(self, state: Any, serial: int, callee: Callee, call: Any, result: Any, aten: bool) -> None:
        operands, originals, sequence = state
        node = torch._C._current_autograd_node()
        if node is not None and self._node_start[0] != node._sequence_nr():
            self._node_start = (node._sequence_nr(), serial, operands)
        elif node is None and torch._C._autograd._get_sequence_nr() > sequence:
            self._forward = [*self._forward[-_MAX_TRACKED:], (sequence, serial, aten, originals)]
        if callee.is_backward:
            self._forward, self._node_start = [], (-1, 0, [])
        elif "non_finite_check_and_unscale" in callee.target:
            self._note_scaler(found_infinity=bool(operands[-2].item()))
        elif not callee.encloses:
            written = tensors_in(result) or (operands if _WRITES_IN_PLACE.search(callee.target) else [])
            written = tensors_in(call[1][:1]) if "foreach" in callee.target and not tensors_in(result) else written
            self._inspect(serial, callee, call, originals, operands, written, node)

    def _note_scaler(self, found_infinity: bool) -> None:
        self._skipped_steps = max(self._skipped_steps, 0) + 1 if found_infinity else 0
        if self._latest is not None and self._skipped_steps > _MAX_SKIPPED_STEPS:
            self._stop(self._latest)

    def _inspect(
        self,
        serial: int,
        callee: Callee,
        call: Any,
        originals: list[Any],
        operands: list[Any],
        written: list[Any],
        node: Any,
    ) -> None:
        inherited = (
            [self._spoilt[key] for key in map(_address, operands) if key in self._spoilt] if self._spoilt else []
        )
        for tensor in written:
            level = 0 if _UNINITIALISED.search(callee.target) else _level(tensor)
            if not level:
                if self._spoilt and tensor.numel() * tensor.element_size() >= tensor.untyped_storage().nbytes():
                    self._spoilt.pop(_address(tensor), None)
                continue
            suspect = next((suspect for _, suspect in inherited if suspect is not None), None)
            # What came in already, from a mask, a constant or the data, is not this call's doing.
            given = max(map(_level, originals), default=0) if suspect is None else level
            is_meant = not operands or (level == _INFINITE and _has_odd_number([*call[1], *call[2].values()]))
            if level > given and not is_meant:
                values = {serial: originals, **self._forward_values(node)}
                suspect = self._latest = Suspect(serial, callee.target, level == _NAN, bool(node), values, given > 0)
            self._spoilt[_address(tensor)] = (level, suspect)
            if len(self._spoilt) > _MAX_TRACKED:
                self._spoilt.popitem(last=False)
            if suspect is not None and isinstance(tensor, torch.nn.Parameter):
                self._stop(suspect)

    def _forward_values(self, node: Any) -> dict[int, list[Any]]:
        if node is None:
            return {}
        number = node._sequence_nr()
        inner = [entry for entry in self._forward if entry[2] and entry[0] == number][:1]
        outer = [entry for entry in self._forward if not entry[2] and entry[0] <= number][-1:]
        return {self._node_start[1]: self._node_start[2], **{entry[1]: entry[3] for entry in inner + outer}}

    def _give_up(self, error: BaseException) -> None:
        """The script's own check raised. An error of an op is a failure in its own right."""
        if self._latest is not None and not is_from_a_call(error) and self._skipped_steps < 1:
            self._stop(self._latest)

    def _stop(self, suspect: Suspect) -> None:
        with torch._C.DisableTorchFunction():
            for serial, tensors in suspect.values.items():
                self._recorder.keep_values(serial, tensors)
        message = f"{suspect.target} gives {'NaN' if suspect.is_nan else 'an infinity'}"
        message += "" if suspect.had_infinity else " on finite inputs"
        check = {"kind": "not-nan" if suspect.had_infinity else "finite"}
        self._recorder.journal.stop_run("nan", suspect.serial, message, check=check)
