"""--nan: finds where a non-finite value was made that went on to matter.

Healthy training is full of infinities: attention masks, and gradients that a loss scaler throws away. So the call
that first makes one is only a suspect. Its name travels with every tensor that the value spoils. The run stops when
such a tensor becomes the loss or a weight, or when the script shows it, saves it or raises on it.
"""

from __future__ import annotations

import contextlib
import math
import re
import sys
import traceback
from collections import OrderedDict
from typing import Any, NamedTuple, Sequence

import torch

from .. import loops
from ..journal import Stop
from ..locations import format_line, is_own, user_line
from ..marks import is_from_a_call
from ..non_finite import FINITE, INFINITE, NAN, Losses, Source, finding, stop_at_op, stop_at_source
from ..protocol import SceneDescription
from .recorder import Callee, Recorder
from .tensors import local_tensor, tensors_in
from .transforms import example_of, examples, levels_of, unwrapped

_UNINITIALISED = re.compile(r"empty|resize_|\.set_$|\.new$")
READS = re.compile(r"\.(item|__float__|tolist|numpy|__array__)$")
# On a GPU these assert on a NaN, and take the device and its values with them.
_ASSERTS = re.compile(r"\.(multinomial|binary_cross_entropy|bernoulli|poisson)$")
WRITES_IN_PLACE = re.compile(r"[a-z]_$|__i(add|sub|mul|truediv|div|pow)__$|__setitem__$")
_MAX_SKIPPED_STEPS = 40  # by then a scaler has halved its scale to nothing
_MAX_TRACKED = 4096


class Suspect(NamedTuple):
    """The call that first made a non-finite value, or else the `source` that brought it in."""

    level: int
    source: Source | None = None
    serial: int = 0
    target: str = ""
    given: int = FINITE  # the level of its operands
    in_backward: bool = False
    values: dict[int, list[Any]] | None = None  # the operands of this call, and of its forward calls, by serial
    nan_from: str | None = None  # the later call that has made a NaN of its infinity
    formula: str | None = None  # the method of one of PyTorch's distributions that has made the call
    moment: SceneDescription | None = None  # the step and the turns of the script's loops at that call

    @property
    def may_be_a_mask(self) -> bool:
        return self.source is not None and self.level == INFINITE


def _holder_of_values(tensor: Any) -> Any:
    """Return the plain tensor inside a distributed one, or inside the wrappers of `torch.func`."""
    return local_tensor(unwrapped(tensor))


def level_of(tensor: Any) -> int:
    tensor = _holder_of_values(tensor)
    if not tensor.is_floating_point() or tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        return FINITE
    if tensor.element_size() < 2:  # few ops take 8-bit floats, and none takes packed ones
        tensor = tensor.float() if "float8" in str(tensor.dtype) else torch.zeros(())
    # A sum takes one kernel and no memory. It can overflow by itself, so it is only a first look.
    if math.isfinite(tensor.detach().sum(dtype=torch.float32).item()) or tensor.isfinite().all():
        return FINITE
    return NAN if tensor.isnan().any() else INFINITE


def _operands_behind(result: Any, level: int, operands: list[Any]) -> list[Any]:
    """Return the operands as plain tensors. Under vmap, they are those of the first example with such a result."""
    if not any(map(levels_of, operands)):
        return operands
    spoilt = next(each for each in examples() if level_of(example_of(result, each)) == level)
    return [example_of(operand, spoilt) for operand in operands]


def _address(tensor: Any) -> int:
    return int(_holder_of_values(tensor).untyped_storage()._cdata)


def _fills_its_storage(tensor: Any) -> bool:
    plain = _holder_of_values(tensor)
    return bool(plain.numel() * plain.element_size() >= plain.untyped_storage().nbytes())


def _odd_level(values: Sequence[Any]) -> int:
    """Return the level of the Python numbers among a call's arguments."""
    numbers = (item for value in values for item in (value if isinstance(value, (tuple, list)) else [value]))
    odd = [number for number in numbers if isinstance(number, float) and not math.isfinite(number)]
    return NAN if any(map(math.isnan, odd)) else INFINITE if odd else FINITE


def here(kind: Any) -> Source:
    return Source(kind, format_line(user_line(sys._getframe())))


def _formula_under_way() -> str | None:
    """Return the outermost method of a distribution that is running. Its ops are PyTorch's choice, not the user's."""
    formula = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if is_own(code.co_filename):
            break
        if module.startswith("torch.distributions."):
            formula = f"{module}.{getattr(code, 'co_qualname', code.co_name)}"
    return formula


def _in_words(callee: Callee, node: Any) -> str:
    """Return which call is running, or else which node of a backward pass."""
    if node is not None:
        return f"{node.name()} in the backward pass"
    line = format_line(user_line(sys._getframe()))
    return callee.target.rpartition(".")[2].strip("_") + (f" at {line}" if line else "")


class NonFiniteWatch:
    """Looks at the result of every call, and follows each suspect through the tensors that it spoils."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.losses = Losses()
        self._spoilt: OrderedDict[int, Suspect] = OrderedDict()  # by storage
        self._forward: list[tuple[int, int, bool, list[Any]]] = []  # (sequence, serial, is aten, operands)
        self._node_start: tuple[int, int, list[Any]] = (-1, 0, [])
        self._running: list[Any] = []  # the operands of the call that has not returned
        self._examined: Suspect | None = None  # the script has tested such a value, and computed no float since
        self.in_gradient: Suspect | None = None  # it has spoilt a gradient of the last backward pass
        self._skipped_steps = -1  # until a loss scaler shows itself
        self._backward_moment = SceneDescription()  # its nodes may run on a thread that has none of the script's frames
        self.replayed_moment: SceneDescription | None = None  # when the calls that are made again were first made
        self.stopped_moment = SceneDescription()  # of the suspect at which the run is stopped

    def moment(self) -> SceneDescription:
        """Return the step and the turns of the script's loops."""
        if self.replayed_moment:
            return self.replayed_moment
        return SceneDescription(step=self._recorder.steps, turns=loops.turns_here(sys._getframe()))

    # Following a value

    def suspect_of(self, tensor: Any) -> Suspect | None:
        """Return where a tensor's non-finite values are from, or None if it has none."""
        level = level_of(tensor)
        if level == FINITE:
            return None
        known = self._spoilt.get(_address(tensor)) or Suspect(level, here("unseen"))
        return known._replace(level=level) if known.source else known

    def mark(self, tensor: Any, suspect: Suspect) -> None:
        self._spoilt[_address(tensor)] = suspect
        self._spoilt.move_to_end(_address(tensor))
        if len(self._spoilt) > _MAX_TRACKED:
            self._spoilt.popitem(last=False)

    def note_loaded(self, tensors: Sequence[Any], source: Source) -> None:
        """Mark the non-finite ones among tensors from outside, unless a call of this process has spoilt them."""
        for tensor in tensors:
            suspect = self.suspect_of(tensor)
            if suspect is not None and suspect.source and suspect.source.kind != "data":
                self.mark(tensor, Suspect(suspect.level, source))

    def before(self, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any], aten: bool) -> Any:
        operands = self._running = tensors_in([*args, *(value for name, value in kwargs.items() if name != "out")])
        if callee.is_backward and operands:
            self.in_gradient = None
            self._backward_moment = self.replayed_moment or {**self.moment(), "step": self._recorder.steps - 1}
            self.take_loss(operands[0])
        elif READS.search(callee.target) or _ASSERTS.search(callee.target):
            self.take_shown(operands[:1], is_a_number=True)
        is_overwritten = WRITES_IN_PLACE.search(callee.target) and "foreach" not in callee.target
        originals = [tensor.detach().clone() for tensor in operands] if is_overwritten else operands
        return operands, originals, torch._C._autograd._get_sequence_nr() - aten

    def after(self, state: Any, serial: int, callee: Callee, call: Any, result: Any, aten: bool) -> None:
        operands, originals, sequence = state
        node, results, self._running = torch._C._current_autograd_node(), tensors_in(result), []
        if node is not None and self._node_start[0] != node._sequence_nr():
            self._node_start = (node._sequence_nr(), serial, operands)
        elif node is None and torch._C._autograd._get_sequence_nr() > sequence:
            self._forward = [*self._forward[-_MAX_TRACKED:], (sequence, serial, aten, originals)]
        if callee.is_backward:
            self._forward, self._node_start = [], (-1, 0, [])
            self.in_gradient = next(filter(None, map(self.suspect_of, results)), self.in_gradient)
        elif "non_finite_check_and_unscale" in callee.target:
            self._note_scaler(found_infinity=bool(operands[-2].item()))
        elif not callee.encloses:
            written = results or (operands[:1] if WRITES_IN_PLACE.search(callee.target) else [])
            written = tensors_in(call[1][:1]) if "foreach" in callee.target and not results else written
            self._note_examination(operands, written)
            for tensor in written:
                self._follow(tensor, serial, callee, call, operands, originals)

    def _note_examination(self, operands: Sequence[Any], written: Sequence[Any]) -> None:
        if any(tensor.is_floating_point() for tensor in written):
            self._examined = None
        else:
            self._examined = next(filter(None, map(self.suspect_of, operands)), self._examined)

    def _follow(
        self, tensor: Any, serial: int, callee: Callee, call: Any, operands: list[Any], originals: list[Any]
    ) -> None:
        """Give one result of a call its suspect, or clear it."""
        if _UNINITIALISED.search(callee.target):
            if tensor.is_floating_point() and tensor.layout is torch.strided and not tensor.is_meta:
                self.mark(tensor, Suspect(NAN, here("unwritten")))
            return
        level = level_of(tensor)
        if level == FINITE:
            if self._spoilt and _fills_its_storage(tensor):
                self._spoilt.pop(_address(tensor), None)
            return
        node = torch._C._current_autograd_node()
        given = max(map(level_of, originals), default=FINITE)
        is_meant = not operands or _odd_level([*call[1], *call[2].values()]) == level
        suspect = self._inherited(operands, originals, level)
        if suspect is None and node is not None and level <= given:
            # What autograd had saved was made inside the forward call, whose own result may have been finite.
            forward = [tensor for tensors in self._forward_values(node).values() for tensor in tensors]
            suspect = self._inherited(forward, forward, level)
        if suspect is None and (is_meant or level <= given):
            suspect = Suspect(level, here("data" if is_meant else "unseen"))
        if suspect is None:
            values = {serial: _operands_behind(tensor, level, originals), **self._forward_values(node)}
            suspect = Suspect(level, None, serial, callee.target, given, bool(node), values)
            moment = self.moment() if node is None else self._backward_moment
            suspect = suspect._replace(formula=_formula_under_way(), moment=moment)
        if level == NAN > suspect.level and suspect.nan_from is None and not suspect.in_backward:
            suspect = suspect._replace(nan_from=_in_words(callee, node))
        self.mark(tensor, suspect)
        if node is not None and node.name().endswith("AccumulateGrad"):
            self.in_gradient = suspect
        is_being_filled = suspect.source is not None and suspect.source.kind == "unwritten"
        if isinstance(tensor, torch.nn.Parameter) and not suspect.may_be_a_mask and not is_being_filled:
            self.stop(suspect)

    def _inherited(self, operands: Sequence[Any], originals: Sequence[Any], level: int) -> Suspect | None:
        """Return the suspect of an operand. A call that makes a NaN of a mask's infinity is itself to blame."""
        for operand, original in zip(operands, originals):
            suspect = self._spoilt.get(_address(operand)) if self._spoilt else None
            given = level_of(original) if suspect else FINITE
            if suspect is not None and given and (suspect.source is None or given >= level):
                return suspect._replace(level=given) if suspect.source else suspect
        return None

    def _forward_values(self, node: Any) -> dict[int, list[Any]]:
        if node is None:
            return {}
        number = node._sequence_nr()
        inner = [entry for entry in self._forward if entry[2] and entry[0] == number][:1]
        outer = [entry for entry in self._forward if not entry[2] and entry[0] <= number][-1:]
        return {self._node_start[1]: self._node_start[2], **{entry[1]: entry[3] for entry in inner + outer}}

    # Where it matters

    def take_loss(self, loss: Any) -> None:
        suspect = self.suspect_of(loss)
        if suspect is not None and not self._is_scaled(suspect):
            self.stop(suspect)
        elif loss.numel() == 1 and loss.is_floating_point():
            self.losses.add(float(_holder_of_values(loss).detach().mean()))  # under vmap, of all examples

    def take_shown(self, tensors: Sequence[Any], is_a_number: bool = False) -> None:
        """Stop at a NaN that leaves the framework.

        As a number, a script also reads a gradient to skip a step by itself, and data whose gaps it knows of.
        """
        for tensor in tensors:
            suspect = self.suspect_of(tensor) if level_of(tensor) == NAN else None
            if suspect is None or self._is_scaled(suspect):
                continue
            is_a_gap = suspect.source is not None and suspect.source.kind == "data" and tensor.numel() > 1
            if not (is_a_number and (suspect.in_backward or is_a_gap)):
                self.stop(suspect)

    def _is_scaled(self, suspect: Suspect) -> bool:
        return suspect.in_backward and self._skipped_steps >= 0

    def _note_scaler(self, found_infinity: bool) -> None:
        self._skipped_steps = max(self._skipped_steps, 0) + 1 if found_infinity else 0
        if self.in_gradient is not None and self._skipped_steps > _MAX_SKIPPED_STEPS:
            self.stop(self.in_gradient)

    def take_error(self, error: BaseException) -> None:
        """Stop if the script has given up because of such a value: it has just tested it, or a call has refused it."""
        if is_from_a_call(error):
            self.take_shown(self._running)
        elif self._examined is not None and not self._is_scaled(self._examined):
            self.stop(self._examined)

    def take_exit(self) -> None:
        """The last gradients have not reached a weight, and no later step has got over them."""
        if self.in_gradient is not None and not self._is_scaled(self.in_gradient):
            with contextlib.suppress(Stop):
                self.stop(self.in_gradient)

    def stop(self, suspect: Suspect) -> None:
        journal = self._recorder.journal
        if journal.has_stopped:
            return
        self.stopped_moment = suspect.moment or self.replayed_moment or SceneDescription()
        if suspect.source is not None:
            stop_at_source(journal, suspect.source, suspect.level, self.losses)
            return
        with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
            for serial, tensors in (suspect.values or {}).items():
                self._recorder.keep_values(serial, tensors)
        message, check = finding(suspect.target, suspect.level, suspect.given)
        stop_at_op(journal, suspect.serial, message, check, self.losses, suspect.nan_from, suspect.formula)
