"""Records a PyTorch script at two levels.

The function mode sees the public calls that a person would write. The dispatch mode sees what it cannot: backward
ops, TorchScript, compiled graphs and the inside of a few large functions. Under any other public call the dispatch
mode is taken off the stack, which saves its cost and lets composite ops choose the kernels that they always do.

Once steps only repeat calls that were seen before, backward ops and the optimiser's list calls are recorded only if
they raise. They are most of the cost, and the forward calls say what they were. On a GPU that is not cheap enough,
and `repeats` skips the forward calls too.
"""

from __future__ import annotations

import math
import os
import threading
from typing import Any, Callable, Hashable, Sequence

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..imports import imports
from ..journal import Journal
from .compare import CpuComparison
from .extensions import record_library_functions
from .graphs import record_compiled_graphs
from .nodes import failed_node
from .nonfinite import NonFiniteWatch
from .recorder import Callee, Record, Recorder, next_sequence
from .repeats import Repeats

_C = torch._C
_is_compiling = torch.compiler.is_compiling
_STEPS_UNTIL_STEADY = 16
_WATCHING_OPTIONS = ("sync", "nan", "compare", "match", "light")


class _Thread(threading.local):
    busy = False  # inside a call that is recorded as a whole, or in the tracer's own work
    parent = 0
    repeats: Repeats | None = None


class Tracer:
    """Decides for each call how much of it to record."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.recorder = Recorder(journal)
        self.thread = _Thread()
        self.waits = bool(journal.options.get("sync"))
        is_watching = any(journal.options.get(name) for name in _WATCHING_OPTIONS)
        self.steady_after = math.inf if is_watching else _STEPS_UNTIL_STEADY
        self.records_only_errors = False
        self.inspector: NonFiniteWatch | CpuComparison | None = None
        if journal.options.get("nan"):
            self.inspector = NonFiniteWatch(self.recorder)
        elif journal.options.get("compare"):
            self.inspector = CpuComparison(self.recorder, self.thread)
        self.function_mode = PublicCalls(self)
        self.dispatch_mode = AtenOps(self)

    @property
    def is_steady(self) -> bool:
        return self.thread.repeats is not None or self.recorder.repeated_steps > self.steady_after

    def enter_thread(self) -> None:
        # Pushed and not entered: entering sets process-wide flags that turn other features off.
        if not self.journal.options.get("light"):
            _C._push_on_torch_function_stack(self.function_mode)
        _C._push_on_torch_dispatch_stack(self.dispatch_mode)

    def run(self, function: Any, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any], aten: bool) -> Any:
        thread, key = self.thread, None
        repeats, is_outermost = thread.repeats, not thread.parent
        if repeats is not None and is_outermost:
            thread.busy = True
            try:
                key, known = repeats.look(function, callee, args, kwargs)
                if known is not None:
                    return self._skip(repeats, known, function, callee, args, kwargs, aten)
            finally:
                thread.busy = False
            self.catch_up()
        result = self._record(function, callee, args, kwargs, aten, key)
        if callee.is_backward and is_outermost and self.recorder.uses_gpu and self.recorder.steps >= self.steady_after:
            thread.repeats = repeats or Repeats(self.journal)
            thread.repeats.end_step()
        return result

    def _skip(
        self,
        repeats: Repeats,
        known: Record,
        function: Any,
        callee: Callee,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        aten: bool,
    ) -> Any:
        sequence = next_sequence() - aten
        self.records_only_errors = looks_inside = callee.encloses and not callee.is_backward
        try:
            result = function(*args, **kwargs) if looks_inside else self.unseen(function, args, kwargs)
        except Exception as error:
            self.records_only_errors = False
            self.record_late(error, function, callee, args, kwargs, aten)
            raise
        finally:
            self.records_only_errors = False
        repeats.skip(known, sequence, result)
        if callee.is_backward:
            repeats.end_step()
            with self.journal.guarded():
                self.recorder.count_step()
        return result

    def catch_up(self, *_: object) -> None:
        if self.thread.repeats is not None:
            with self.journal.guarded():
                self.thread.repeats.catch_up()

    def forget_repeats(self) -> None:
        self.thread.repeats = None

    def _record(
        self, function: Any, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any], aten: bool, key: Hashable
    ) -> Any:
        thread, recorder = self.thread, self.recorder
        parent = thread.parent
        thread.busy = True
        try:
            try:
                record = recorder.begin(function, callee, args, kwargs, parent, aten)
            except Exception:
                self.journal.log_fault()
                return function(*args, **kwargs)
            serial = record.serial
            state = self._inspect("before", callee, args, kwargs, aten) if self.inspector else None
            try:
                if callee.encloses:
                    thread.busy, thread.parent = False, serial
                    self.records_only_errors = callee.is_backward and recorder.repeated_steps > self.steady_after
                result = function(*args, **kwargs) if aten or callee.encloses else self.unseen(function, args, kwargs)
                if self.waits and torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
                    torch.cuda.synchronize()
            except Exception as error:
                thread.busy = True
                with self.journal.guarded():
                    recorder.raised(serial, error, args, kwargs)
                raise
            thread.busy = True
            try:
                recorder.end(record, result)
                if key is not None and thread.repeats is not None:
                    thread.repeats.learn(key, record)
            except Exception:
                self.journal.log_fault()
            if state is not None:
                self._inspect("after", state, serial, callee, (function, args, kwargs), result, aten)
            return result
        finally:
            thread.busy, thread.parent = False, parent
            self.records_only_errors &= not callee.is_backward

    def record_late(
        self, error: Exception, function: Any, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any], aten: bool
    ) -> None:
        """Record a call that ran unrecorded, and raised."""
        was_busy, self.thread.busy = self.thread.busy, True
        self.catch_up()
        with self.journal.guarded():
            recorder = self.recorder
            serial = recorder.begin(function, callee, args, kwargs, self.thread.parent, aten).serial
            with self.journal.guarded():
                if callee.is_backward and (node := failed_node(args[0])):
                    recorder.raised(recorder.name_node(*node, parent=serial), error, (), {})
            recorder.raised(serial, error, args, kwargs)
        self.thread.busy = was_busy

    def _inspect(self, moment: str, *arguments: Any) -> Any:
        with self.journal.guarded():
            return self.unseen(getattr(self.inspector, moment), arguments, {})

    def unseen(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a function with the dispatch mode off the stack."""
        if _C._len_torch_dispatch_stack() != 1 or _C._get_dispatch_stack_at(0) is not self.dispatch_mode:
            return function(*args, **kwargs)
        _C._pop_torch_dispatch_stack(None)
        try:
            return function(*args, **kwargs)
        finally:
            _C._push_on_torch_dispatch_stack(self.dispatch_mode)


class PublicCalls(TorchFunctionMode):
    """Sees the calls that a person would write."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_compiling():
            return function(*args, **kwargs)
        tracer = self.tracer
        callee = None if tracer.thread.busy else tracer.recorder.callee(function)
        if callee is None:
            return function(*args, **kwargs)
        if not callee.takes_lists or not tracer.is_steady:
            return tracer.run(function, callee, args, kwargs, False)
        try:
            return tracer.unseen(function, args, kwargs)
        except Exception as error:
            tracer.record_late(error, function, callee, args, kwargs, False)
            raise


class AtenOps(TorchDispatchMode):
    """Sees the ops below autograd."""

    supports_higher_order_operators = True

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would silently run eagerly

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's own wrapper imports dynamo, which takes a second; `_hide_from_dynamo` does its job

    def __torch_dispatch__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tracer = self.tracer
        if tracer.records_only_errors:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                if failed := tracer.recorder.callee(function):
                    tracer.record_late(error, function, failed, args, kwargs, True)
                raise
        callee = None if tracer.thread.busy or _is_compiling() else tracer.recorder.callee(function)
        if callee is None:
            return function(*args, **kwargs)
        return tracer.run(function, callee, args, kwargs, True)


def _hide_from_dynamo(function: Callable[..., Any]) -> None:
    """After a graph break dynamo compiles each frame that it meets. Ours must run as they are written."""
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(function.__code__)


def _trace_new_threads(tracer: Tracer) -> None:
    thread_class: Any = threading.Thread
    bootstrap = thread_class._bootstrap_inner

    def traced_bootstrap(thread: threading.Thread) -> None:
        with tracer.journal.guarded():
            tracer.enter_thread()
        bootstrap(thread)

    thread_class._bootstrap_inner = traced_bootstrap


def install(journal: Journal) -> None:
    tracer = Tracer(journal)
    with journal.guarded():
        _hide_from_dynamo(PublicCalls.__torch_function__)
        _hide_from_dynamo(AtenOps.__torch_dispatch__)
    tracer.enter_thread()
    _trace_new_threads(tracer)
    journal.on_error.append(tracer.catch_up)
    os.register_at_fork(after_in_child=tracer.forget_repeats)
    with journal.guarded():
        record_library_functions(tracer.thread, tracer.run, _hide_from_dynamo)
    imports.watch("torch._dynamo.output_graph", lambda: record_compiled_graphs(tracer.recorder))
