"""Records a PyTorch script with the lightest hooks that see enough.

A function mode sees the public calls that a person would write, also those in custom functions, in checkpoints and
in compiled code. `nodes` sees the backward pass, and `scripted` sees TorchScript. None of them changes which kernel
runs, and `hiding` keeps the mode from the parts of torch that look for one.

Once steps only repeat calls that were seen before, backward passes and the optimiser's list calls are recorded only
if they raise. They are most of the cost, and the forward calls say what they were. `novelty` says when that is so. On a
GPU it is not cheap enough, and `repeats` skips the forward calls too.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import threading
from types import FrameType
from typing import Any, Callable, Sequence

import torch

from ..frames import as_if_unwatched, hide_probe
from ..imports import imports
from ..journal import Journal
from ..marks import is_from_a_call
from ..memory import describe_when_short
from ..patching import patch
from ..protocol import SceneDescription
from ..samples import samples_for
from . import contexts, hiding
from .calls import ThreadState, Work
from .collectives import Collectives
from .compare import CpuComparison
from .extensions import record_library_functions
from .fingerprints import Fingerprinter
from .graphs import record_compiled_graphs
from .kernels import record_kernel_launches
from .layers import name_layers
from .long_run import LongRun
from .modes import AtenOps, PublicCalls
from .nodes import BackwardPass, begin_node, failed_node
from .nonfinite import NonFiniteWatch
from .optimizers import record_failed_step
from .recorder import Callee, Recorder, next_sequence
from .repeats import Glance, Known, Repeats, frees_its_graph
from .sampling import Keeper, Repeater
from .scripted import record_scripted_calls
from .sizes import Sizes
from .timing import Timer

_C = torch._C
_FAKE = _C._TorchDispatchModeKey.FAKE
_TRACING_MODES = (_FAKE, _C._TorchDispatchModeKey.PROXY)
_PLAIN = {torch.Tensor, torch.nn.Parameter}
_BACKWARD_FRAMES = 4  # a warning from a hook counts them to name the line that called `backward`
_STEPS_UNTIL_STEADY = 16
_WATCHING_OPTIONS = ("sync", "nan", "compare", "match", "light", "eager", "slow", "hang", "samples")


class Tracer:
    """Decides for each call how much of it to record."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.recorder = Recorder(journal)
        self.collectives = Collectives(journal)
        self.thread = ThreadState()
        self.is_watching = any(journal.options.get(name) for name in _WATCHING_OPTIONS)
        self.steady_after = math.inf if self.is_watching else _STEPS_UNTIL_STEADY
        self.records_only_errors = False  # in a backward pass, which may run on other threads
        self.inspector: NonFiniteWatch | CpuComparison | Keeper | Repeater | Fingerprinter | None = None
        self.samples = samples_for(journal)
        self.function_mode = PublicCalls(self)
        self.dispatch_mode = AtenOps(self)
        self.long_run: LongRun | None = None
        self.on_query: Callable[[Any, Sequence[Any]], None] | None = None
        if journal.options.get("nan"):
            self.long_run = LongRun(self.recorder, self.thread, self.function_mode, self._set_close)
            self.inspector, self.on_query = self.long_run.watch, self.long_run.take_query
        elif journal.options.get("compare"):
            self.inspector = CpuComparison(self.recorder, self.thread)
        elif self.samples is not None and self.samples.kind == "fingerprints":
            self.inspector = Fingerprinter(self.samples)
        elif self.samples is not None:
            kind = Repeater if self.samples.kind == "unsteady" else Keeper
            self.inspector = kind(self.recorder, self.thread, self.samples)
        self.timer = Timer(self.recorder) if journal.options.get("slow") else None

    def _set_close(self, is_close: bool) -> None:
        """Turn the inspection of each call on or off. While it is off, steps that repeat take the cheap path."""
        assert self.long_run is not None
        self.inspector = self.long_run.watch if is_close else None
        self.steady_after = math.inf if is_close else _STEPS_UNTIL_STEADY
        if is_close:
            self.catch_up()
            self.forget_repeats()

    @property
    def is_steady(self) -> bool:
        return self.thread.repeats is not None or self.recorder.novelty.repeated_steps > self.steady_after

    def enter_thread(self) -> None:
        # Pushed and not entered: entering sets process-wide flags that turn other features off.
        if self.journal.options.get("light"):
            _C._push_on_torch_dispatch_stack(self.dispatch_mode)
        else:
            _C._push_on_torch_function_stack(self.function_mode)

    def callee(self, function: Any) -> Callee | None:
        """Return None for a call to leave alone. Under a tracer of torch's own, even reading a shape leaves a mark."""
        callee = None if self.thread.busy else self.recorder.callee(function)
        if callee is None or _C._is_tracing():
            return None
        return None if _C._len_torch_dispatch_stack() and any(map(_C._get_dispatch_mode, _TRACING_MODES)) else callee

    def public_call(
        self, work: Work, function: Any, callee: Callee, types: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if self.long_run is None or self.long_run.tape is None:
            return self._public_call(work, function, callee, types, args, kwargs, sys._getframe(2))
        recorded = functools.partial(self._public_call, work, function, callee, types, args, kwargs, sys._getframe(2))
        return self.long_run.call(recorded, function, callee, args, kwargs)

    def _public_call(
        self,
        work: Work,
        function: Any,
        callee: Callee,
        types: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        caller: FrameType,
    ) -> Any:
        if callee.is_backward:
            work = functools.partial(self._owing_mode, work)
        elif callee.is_composite and _PLAIN.issuperset(types) and not _C._len_torch_function_stack():
            opened = hiding.from_its_caller(caller, hiding.without_its_own_dispatch(function), args, kwargs)
            with self.function_mode.pushed():
                return self._recorded_if_it_raises(opened, function, callee, args, kwargs)
        if self.records_only_errors or (callee.takes_lists and self.is_steady):
            return self._recorded_if_it_raises(work, function, callee, args, kwargs)
        return self.run(work, function, callee, args, kwargs)

    def _owing_mode(self, work: Work) -> Any:
        self.thread.owes_mode = True
        try:
            return work()
        finally:
            self.thread.owes_mode = False

    def backward_pass(self, outputs: Sequence[Any], work: Work) -> Any:
        """Run autograd's engine, which hands the modes of this thread to its own."""
        thread = self.thread
        owes_mode, thread.owes_mode = thread.owes_mode, False
        with contextlib.ExitStack() as stack:
            if owes_mode:
                stack.enter_context(self.function_mode.pushed())
            is_seen = any(map(hiding.is_ours, hiding.function_modes())) and not _C._get_dispatch_mode(_FAKE)
            if thread.busy or self.records_only_errors or not is_seen or _autograd_is_compiled():
                return work()
            if isinstance(self.inspector, (NonFiniteWatch, Fingerprinter)):  # they follow values from op to op
                stack.enter_context(self.dispatch_mode.pushed())
                return work()
            self.catch_up()
            return BackwardPass(self.recorder, thread.parent, self._wait, self.timer).run(outputs, work)

    def _wait(self) -> None:
        if self.journal.options.get("sync"):
            self.recorder.gpu.wait()

    def run(
        self, work: Work, function: Any, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any], aten: bool = False
    ) -> Any:
        thread, seen = self.thread, None
        repeats, is_outermost = thread.repeats, not thread.parent
        if repeats is not None and is_outermost:
            thread.busy = True
            try:
                seen, known = repeats.look(function, callee, args, kwargs)
                if seen is not None and known is not None:
                    return self._skip(repeats, known, seen[1], work, function, callee, args, kwargs)
            finally:
                thread.busy = False
            self.catch_up()
        result = self._record(work, function, callee, args, kwargs, aten, seen)
        uses_gpu = self.recorder.gpu.ordinal is not None
        if callee.is_backward and is_outermost and uses_gpu and self.recorder.steps >= self.steady_after:
            thread.repeats = repeats or Repeats(self.journal)
            thread.repeats.end_step()
        return result

    def _skip(
        self,
        repeats: Repeats,
        known: Known,
        sizes: Sizes,
        work: Work,
        function: Any,
        callee: Callee,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        sequence = next_sequence()
        if callee.is_backward:
            self.records_only_errors, self.thread.busy = True, False
        try:
            result = self._recorded_if_it_raises(work, function, callee, args, kwargs)
        finally:
            self.records_only_errors &= not callee.is_backward
        repeats.skip(known, sizes, sequence, result)
        if callee.is_backward:
            repeats.end_step()
            with self.journal.guarded():
                self.recorder.count_step()
        return result

    def catch_up(self, *_: object) -> None:
        if self.thread.repeats is not None:
            with self.journal.guarded():
                self.thread.repeats.catch_up()

    def note_step(self, frames: Sequence[FrameType], scene: SceneDescription) -> None:
        """The recorder counts a backward pass when it begins."""
        is_unfinished = any(frame.f_code.co_name == "_engine_run_backward" for frame in frames)
        scene["step"] = max(self.recorder.steps - is_unfinished, 0)
        if self.thread.repeats is not None and self.thread.repeats.has_skipped_other_sizes:
            scene["has_uncounted_calls"] = True

    def forget_repeats(self) -> None:
        self.thread.repeats = None

    def _record(
        self,
        work: Work,
        function: Any,
        callee: Callee,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        aten: bool,
        seen: Glance | None,
    ) -> Any:
        thread, recorder = self.thread, self.recorder
        parent = thread.parent
        thread.busy = True
        try:
            try:
                record = recorder.begin(function, callee, args, kwargs, parent, aten)
            except Exception:
                self.journal.log_fault()
                record = None
            if record is None:  # not in the handler, or our fault would become the context of the script's error
                return work()
            serial = record.serial
            if self.timer is not None and not parent:
                work = functools.partial(self.timer.timed, work, record, callee, [*args, *kwargs.values()])
            state = self._inspect("before", callee, args, kwargs, aten) if self.inspector else None
            try:
                if callee.encloses:
                    thread.busy, thread.parent = False, serial
                    self.records_only_errors |= self._is_routine(callee, kwargs)
                result = work() if aten or callee.encloses else self.dispatch_mode.without(work)
                self._wait()
            except Exception as error:
                thread.busy = True
                self._raised(serial, error, callee, args, kwargs, was_watched=not self.records_only_errors)
                raise
            thread.busy = True
            try:
                recorder.end(record, result)
                if seen is not None and thread.repeats is not None:
                    thread.repeats.learn(seen, record)
            except Exception:
                self.journal.log_fault()
            if state is not None:
                self._inspect("after", state, serial, callee, (function, args, kwargs), result, aten)
            if callee.is_backward and not parent and self.samples is not None:
                self.samples.end_step()
            return result
        finally:
            thread.busy, thread.parent = False, parent
            self.records_only_errors &= not callee.is_backward

    def _is_routine(self, callee: Callee, kwargs: dict[str, Any]) -> bool:
        """Say whether this is a backward pass like many before it, whose failing node could be found afterwards."""
        if not callee.is_backward or self.recorder.has_checked_gradient:
            return False
        novelty = self.recorder.novelty
        is_usual = novelty.repeated_steps > self.steady_after and not novelty.had_extreme_size
        return is_usual and frees_its_graph(callee, kwargs)

    def _recorded_if_it_raises(
        self, work: Work, function: Any, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        try:
            return work()
        except Exception as error:
            was_busy, self.thread.busy = self.thread.busy, True
            self.catch_up()
            with self.journal.guarded():
                if not (callee.is_composite and is_from_a_call(error)):
                    serial = self.recorder.begin(function, callee, args, kwargs, self.thread.parent).serial
                    self._raised(serial, error, callee, args, kwargs, was_watched=False)
            self.thread.busy = was_busy
            raise

    def _raised(
        self,
        serial: int,
        error: Exception,
        callee: Callee,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        was_watched: bool,
    ) -> None:
        recorder = self.recorder
        with self.journal.guarded():
            is_unexplained = not was_watched and not is_from_a_call(error)
            if is_unexplained and frees_its_graph(callee, kwargs) and (node := failed_node(args[0])):
                record, arguments = begin_node(recorder, node, (), serial)
                recorder.raised(record.serial, error, (), arguments)
        with self.journal.guarded():
            recorder.raised(serial, error, *callee.without_data(args, kwargs))

    def _inspect(self, moment: str, *arguments: Any) -> Any:
        with self.journal.guarded():
            return self.dispatch_mode.without(functools.partial(getattr(self.inspector, moment), *arguments))


def _autograd_is_compiled() -> bool:
    """Compiled autograd would trace our hooks into its graph."""
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def _watch_backward_passes(tracer: Tracer) -> None:
    """`backward` and `grad` both start the engine through this function."""
    original = torch.autograd._engine_run_backward

    @functools.wraps(original)
    def run_backward(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        try:
            work = as_if_unwatched(original, (outputs, *args), kwargs, _BACKWARD_FRAMES)
            with tracer.collectives.around_backward(kwargs.get("accumulate_grad", False)):
                return tracer.backward_pass(outputs, work)
        except BaseException as error:
            hide_probe(error)
            raise

    hiding.never_compile(run_backward)
    patch(torch.autograd, "_engine_run_backward", run_backward)


def _trace_new_threads(tracer: Tracer) -> None:
    thread_class: Any = threading.Thread
    bootstrap = thread_class._bootstrap_inner

    def traced_bootstrap(thread: threading.Thread) -> None:
        with tracer.journal.guarded():
            tracer.enter_thread()
        bootstrap(thread)

    patch(thread_class, "_bootstrap_inner", traced_bootstrap)


def install(journal: Journal) -> None:
    tracer = Tracer(journal)

    def guarded(step: Callable[..., None], *arguments: Any) -> None:
        with journal.guarded():
            step(*arguments)

    guarded(hiding.never_compile, PublicCalls.__torch_function__)
    guarded(hiding.never_compile, AtenOps.__torch_dispatch__)
    guarded(hiding.hide_from_fast_paths)
    guarded(_watch_backward_passes, tracer)
    guarded(record_scripted_calls, tracer.recorder, tracer.dispatch_mode, tracer.is_watching)
    guarded(record_library_functions, tracer, tracer.long_run and tracer.long_run.stay_close)
    tracer.enter_thread()
    _trace_new_threads(tracer)
    journal.on_error += [tracer.catch_up, tracer.recorder.gpu.note_peak]
    journal.on_error.append(functools.partial(record_failed_step, tracer.recorder))
    journal.on_scene += [tracer.note_step, name_layers]
    if tracer.long_run is not None:  # after those, since it puts the step back to where the trouble began
        guarded(tracer.long_run.install)
    describe_when_short(journal, tracer.recorder.memory.describe)
    os.register_at_fork(after_in_child=tracer.forget_repeats)
    imports.watch("torch._dynamo.variables.torch_function", lambda: guarded(hiding.hide_from_dynamos_trace))
    guarded(contexts.watch_data_parallel)
    guarded(contexts.watch_captures)
    guarded(tracer.collectives.install)
    imports.watch("torch.utils.checkpoint", lambda: guarded(contexts.watch_checkpoints))
    imports.watch("triton.runtime.jit", lambda: guarded(record_kernel_launches, tracer))
    imports.watch(
        "torch._dynamo.symbolic_convert",
        lambda: guarded(record_compiled_graphs, tracer.recorder, tracer.thread, tracer.samples),
    )
