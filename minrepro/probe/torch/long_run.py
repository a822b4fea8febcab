"""--nan, cheap enough for a run that goes wrong after hours.

The first steps are watched call by call. From then on only the loss, the weights and what the script reads are checked,
and the step's calls go on a tape. When a check fails, the tape is replayed under the close watch.

No check leaves the device idle. The loss is read once its backward pass is queued. The weights are read one step late,
so a copy of them is kept.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import re
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch.utils._pytree import tree_leaves

from .. import loops
from ..frames import unseen_in_tracebacks
from ..journal import Stop
from ..locations import user_line
from ..marks import is_from_a_call
from ..non_finite import CLOSELY_WATCHED_STEPS, INFINITE, NAN, Source
from ..patching import patch
from ..protocol import SceneDescription
from . import hiding
from .calls import ThreadState, Work
from .modes import PublicCalls
from .nonfinite import READS, NonFiniteWatch, Suspect, here, level_of
from .readings import Reading
from .recorder import Callee, Recorder
from .tape import Tape
from .tensors import tensors_in

_SHOW_A_TENSOR = (torch.Tensor.__repr__, torch.Tensor.__format__)
_TESTS = re.compile(r"\.(is(nan|inf|finite)|item|__(bool|float)__)$")
_SPARE_SHARE = 8  # the copy of the weights may take this part of the free memory
_MOST_SKIPPED_STEPS = 16  # of a loss scaler, before the close watch is asked why


class _Step(NamedTuple):
    """A step that has updated its weights, and all that it takes to look at it again."""

    tape: Tape
    loaded: list[tuple[list[Any], Source]]
    weights: dict[int, Any]  # as they were before it
    largest: Reading  # magnitude among the new weights
    optimizer: Source
    scene: SceneDescription


class LongRun:
    """Decides how closely each step is watched. `set_close` turns the tracer's call-by-call inspection on and off."""

    def __init__(
        self, recorder: Recorder, thread: ThreadState, mode: PublicCalls, set_close: Callable[[bool], None]
    ) -> None:
        self._mode = mode
        self.watch = NonFiniteWatch(recorder)
        self.tape: Tape | None = None  # None while the watch is close
        self._recorder = recorder
        self._journal = recorder.journal
        self._thread = thread
        self._set_close = set_close
        self._may_relax = not recorder.journal.options.get("sync")
        self._trainer = 0  # the thread whose calls are taped
        self._loaded: list[tuple[list[Any], Source]] = []
        self._spares: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()  # by optimizer
        self._before_update: dict[int, Any] = {}
        self._unchecked: _Step | None = None
        self._is_paused = self._is_updating = False
        self._scaler_checks = 0
        self._operands: Sequence[Any] = ()  # of a taped call that has not returned
        self._replayed_scene = SceneDescription()

    @contextlib.contextmanager
    def _unseen(self) -> Iterator[None]:
        """Keep our own calls out of the journal and off the tape."""
        was_busy, self._thread.busy = self._thread.busy, True
        try:
            with self._journal.guarded():
                yield
        finally:
            self._thread.busy = was_busy

    def _watch_closely(self) -> None:
        self.tape, self._unchecked, self._loaded = None, None, []
        self._set_close(True)

    # Taping

    def call(self, work: Work, function: Any, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make a call of a step that is not watched closely."""
        tape, is_update = self.tape, self._is_updating and not torch.is_grad_enabled()
        if tape is None or self._is_paused or is_update or threading.get_ident() != self._trainer:
            return work()
        if callee.takes_lists or callee.is_composite:  # the calls inside the second kind come here by themselves
            self._scaler_checks += "unscale" in callee.target
            return work()
        losses = tensors_in(args[:1])[:1] if callee.is_backward else []
        reading = self._before_backward(tape, losses[0]) if losses else None
        try:
            arguments = tape.arguments(callee, args, kwargs)
        except RuntimeError:  # a tensor with no memory of its own, as under vmap
            return self._give_up_taping(work)
        self._is_paused, self._operands = callee.is_backward, args
        try:
            result = work()
        finally:
            self._is_paused = False
        self._operands = ()
        if losses:
            self._check_loss(losses[0], reading)
        try:
            tape.add(function, callee, arguments, user_line(sys._getframe(2)), result)
        except RuntimeError:
            return self._give_up_taping(lambda: result)
        if READS.search(callee.target) and (type(result) is not float or math.isnan(result)):
            self.take_shown(tensors_in(args[:1]), is_a_number=True)
        if self.tape is not None and tape.is_full:
            self.tape, self._loaded = Tape(), []
        return result

    def stay_close(self) -> None:
        """Watch all further steps closely, since a replay could not do what they do."""
        self._may_relax = False
        if self.tape is not None:
            self._watch_closely()

    def _give_up_taping(self, work: Work) -> Any:
        self.stay_close()
        return work()

    def before_update(self, optimizer: Any, *_: object) -> None:
        self._is_updating = True
        if self.tape is not None:
            with self._unseen():
                self._check_weights()
                with torch.no_grad(), torch._C.DisableTorchFunction():
                    self._before_update = self._copies(optimizer)

    def _copies(self, optimizer: Any) -> dict[int, Any]:
        """Return a copy of each of its weights, by the weight's id, if there is room for that."""
        weights, spares = _weights_of(optimizer), self._spares.get(optimizer, [])
        if [spare.shape for spare in spares] != [weight.shape for weight in weights]:
            spares = self._spares[optimizer] = list(map(torch.empty_like, weights)) if _have_room(weights) else []
        if spares:
            torch._foreach_copy_(spares, weights)
        return dict(zip(map(id, weights), spares))

    def after_update(self, optimizer: Any, *_: object) -> None:
        self._is_updating, self._scaler_checks = False, 0
        with self._unseen(), torch.no_grad(), torch._C.DisableTorchFunction():
            weights = _weights_of(optimizer)
            self._may_relax &= all(type(weight) is torch.nn.Parameter and not weight.is_sparse for weight in weights)
            if not self._may_relax or self._recorder.steps < CLOSELY_WATCHED_STEPS or not weights:
                return
            if self.tape is not None:
                largest = Reading(_largest_magnitude(weights))
                scene = SceneDescription(step=self._recorder.steps - 1, turns=loops.turns_here(sys._getframe()))
                self._unchecked = _Step(self.tape, self._loaded, self._before_update, largest, here("optimizer"), scene)
            self.tape, self._loaded, self._trainer = Tape(), [], threading.get_ident()
            self._set_close(False)

    def note_loaded(self, loaded: Any) -> None:
        """Remember the line that has brought tensors in."""
        with self._unseen():
            tensors = [
                leaf for leaf in tree_leaves(loaded) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
            ]
            if self.tape is None:
                self.watch.note_loaded(tensors, here("data"))
            elif tensors and threading.get_ident() == self._trainer:
                self._loaded.append((tensors, here("data")))

    # Checking

    def _before_backward(self, tape: Tape, loss: Any) -> Reading | None:
        """Check the last update, and begin to read the loss if it is one number."""
        with self._unseen():
            self._check_weights()
            tape.note_moment(self.watch.moment())
            if loss.numel() == 1 and loss.is_floating_point():
                return Reading(loss)
        return None

    def _check_loss(self, loss: Any, reading: Reading | None) -> None:
        with self._unseen():
            if reading is not None and math.isfinite(value := reading.value()):
                self.watch.losses.add(value)
            elif level_of(loss):
                self._replayed_scene = SceneDescription(step=self._recorder.steps - 1)  # its pass has been counted
                self.watch.take_loss(self._made_again(loss))
                self._replayed_scene = SceneDescription()
            if self._scaler_checks > _MOST_SKIPPED_STEPS:
                self._watch_closely()

    def _check_weights(self) -> None:
        step, self._unchecked = self._unchecked, None
        if step is not None and not math.isfinite(largest := step.largest.value()):
            self._replayed_scene, self.watch.in_gradient = step.scene, None
            if step.weights:
                self._replay(step.tape, step.loaded, step.weights, with_gradients=True)
            source = step.optimizer if step.weights else step.optimizer._replace(kind="unseen")
            self.watch.stop(self.watch.in_gradient or Suspect(NAN if math.isnan(largest) else INFINITE, source))

    def take_shown(self, tensors: Sequence[Any], is_a_number: bool = False) -> None:
        with self._unseen():
            if self.tape is None:
                self.watch.take_shown(tensors, is_a_number)
                return
            for tensor in tensors:
                is_scaled_gradient = self._scaler_checks and tensor.grad_fn is None
                if not is_scaled_gradient and level_of(tensor) == NAN:
                    self._check_weights()
                    self._show_again(tensor, is_a_number)

    def _show_again(self, tensor: Any, is_a_number: bool) -> None:
        """Judge a tensor with a NaN that the script reads. A gradient is left to the next check of the weights."""
        entries = self.tape.entries if self.tape else ()
        may_be_a_gradient = tensor.grad_fn is None and any(entry.callee.is_backward for entry in entries)
        if not may_be_a_gradient:
            self.watch.take_shown([self._made_again(tensor)], is_a_number)

    def _made_again(self, tensor: Any) -> Any:
        """Return a spoilt tensor of this step as the close watch has seen it made, if the tape can do that."""
        if self.tape is None:
            return tensor
        again = self._replay(self.tape, self._loaded, {}, with_gradients=False, wanted=tensor)
        return again if again is not None and level_of(again) else tensor

    def _replay(
        self,
        tape: Tape,
        loaded: list[tuple[list[Any], Source]],
        weights: dict[int, Any],
        with_gradients: bool,
        wanted: Any = None,
    ) -> Any:
        def copy_of(tensor: Any) -> Any:
            copy = tensor.clone()
            if suspect := self.watch.suspect_of(tensor):
                self.watch.mark(copy, suspect)
            return copy

        def go_to(moment: SceneDescription | None) -> None:
            self.watch.replayed_moment = moment

        self._watch_closely()
        for tensors, source in loaded:
            self.watch.note_loaded(tensors, source)
        was_busy, self._thread.busy = self._thread.busy, False
        try:
            is_seen = any(map(hiding.is_ours, hiding.function_modes()))
            with contextlib.nullcontext() if is_seen else self._mode.pushed():
                return tape.replay(copy_of, weights, with_gradients, go_to, wanted)
        finally:
            self.watch.replayed_moment = None
            self._thread.busy = was_busy

    def _take_error(self, error: BaseException) -> None:
        with self._unseen():
            self._check_weights()
            if self.tape is not None and is_from_a_call(error):
                self.take_shown(tensors_in(self._operands))
            elif self.tape is not None and any(_TESTS.search(entry.callee.target) for entry in self.tape.entries[-4:]):
                self._replay(self.tape, self._loaded, {}, with_gradients=True)
            self.watch.take_error(error)

    def _take_exit(self) -> None:
        with contextlib.suppress(Stop), self._unseen():
            if not self._journal.is_ending:
                self._check_weights()
                self.watch.take_exit()

    def _amend_scene(self, _: Sequence[FrameType], scene: SceneDescription) -> None:
        scene.update(self._replayed_scene)
        scene.update(self.watch.stopped_moment)

    # Hooks

    def take_query(self, function: Any, args: Sequence[Any]) -> None:
        """Look at a call that is not recorded, in case it prints a tensor."""
        if function in _SHOW_A_TENSOR and not self._thread.busy:
            self.take_shown(tensors_in(args[:1]))

    def _after_loading(self, owner: Any, name: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def load(*args: Any, **kwargs: Any) -> Any:
            loaded = original(*args, **kwargs)
            if not torch.compiler.is_compiling():
                self.note_loaded(loaded)
            return loaded

        patch(owner, name, unseen_in_tracebacks(load))

    def _after_saving(self) -> None:
        original = torch.save

        @functools.wraps(original)
        def save(obj: Any, *args: Any, **kwargs: Any) -> None:
            original(obj, *args, **kwargs)
            self.take_shown([leaf for leaf in tree_leaves(obj) if isinstance(leaf, torch.Tensor)])

        patch(torch, "save", unseen_in_tracebacks(save))

    def install(self) -> None:
        self._journal.on_fatal_error.append(self._take_error)
        self._journal.on_scene.append(self._amend_scene)
        atexit.register(self._take_exit)
        self._after_loading(torch, "from_numpy")
        self._after_loading(torch, "load")
        self._after_loading(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__")
        self._after_saving()
        hooks = sys.modules["torch.optim.optimizer"]
        hooks.register_optimizer_step_pre_hook(self.before_update)
        hooks.register_optimizer_step_post_hook(self.after_update)
        for hook in (LongRun.before_update, LongRun.after_update):
            hiding.never_compile(hook)


def _largest_magnitude(weights: list[Any]) -> Any:
    """Return it as a tensor on their device, which is NaN if any of them holds one."""
    norms = torch._foreach_norm(weights, math.inf)
    device = norms[0].device
    return torch.stack([norm if norm.device == device else norm.to(device) for norm in norms]).max()


def _have_room(weights: list[Any]) -> bool:
    on_gpu = [weight for weight in weights if weight.is_cuda]
    free, _ = torch.cuda.mem_get_info(on_gpu[0].device) if on_gpu else (0, 0)
    return bool(sum(weight.nbytes for weight in on_gpu) <= free / _SPARE_SHARE)


def _weights_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
