"""Records which error ended a process.

An uncaught error speaks for itself. One that the script caught counts only on evidence: it failed a test, the process
exited while handling it, or its traceback was printed or logged. The controller adds the exit status to that.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import functools
import os
import sys
import threading
import time
import traceback
from types import FrameType, ModuleType, TracebackType
from typing import IO, Any, Callable

from . import layout
from .frames import hide_from_stack_dumps, hide_probe
from .handled import was_handled
from .imports import imports
from .journal import Journal, Stop, message_of
from .locations import format_line, frames_of, installed_package, is_own, is_users
from .marks import mark_of
from .patching import patch
from .protocol import ErrorLink, Evidence

_STRENGTH = {"printed": 1, "exited": 2, "uncaught": 3, "failed a test": 4}
_fault_files: list[IO[str]] = []  # faulthandler keeps only the descriptor


def _chain(error: BaseException | None) -> list[BaseException]:
    """Return the error and what it wraps, outermost first. `from None` hides a context but does not erase it."""
    chain: list[BaseException] = []
    while error is not None and not any(error is seen for seen in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _hide_probe_in_chain(*args: Any, **kwargs: Any) -> None:
    for link in _chain(_error_among(*args, **kwargs)):
        hide_probe(link)


def _error_among(*args: Any, **kwargs: Any) -> BaseException | None:
    return next((item for item in (*args, *kwargs.values()) if isinstance(item, BaseException)), None)


def _uses_a_framework(frame: FrameType) -> bool:
    modules = (value for value in list(frame.f_globals.values()) if type(value) is ModuleType)
    return any(module.__name__.partition(".")[0] in layout.FRAMEWORKS for module in modules)


def _is_from_library_over_framework(frames: list[FrameType]) -> bool:
    """Return whether the innermost frame belongs to an installed library that is built on a framework, as Flax is."""
    packages = [installed_package(frame.f_code.co_filename) for frame in frames]
    own = [frame for frame, package in zip(frames, packages) if package and package == packages[-1]]
    return any(map(_uses_a_framework, own))


def _describe(error: BaseException, outer: BaseException | None) -> ErrorLink:
    """`outer` is the link before it in the chain."""
    hide_probe(error)
    frames = frames_of(error.__traceback__)
    lines = [(frame.f_code.co_filename, number) for frame, number in frames]
    users = [line for line in lines if is_own(line[0])]
    mark = mark_of(error)
    return {
        "type": type(error).__name__,
        "module": str(type(error).__module__).partition(".")[0],
        "message": message_of(error),
        "serial": mark.serial if mark is not None and mark.pid == os.getpid() else None,
        "location": format_line(users[-1] if users else None),
        "raised_in": installed_package(lines[-1][0]) if lines else None,
        "is_over_framework": _is_from_library_over_framework([frame for frame, _ in frames]),
        "was_handled": outer is not None and outer.__cause__ is None and was_handled(error, outer),
    }


def _stack_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """Return the frames from the outermost to where the error was raised, with those above a handler that has it."""
    raised_through = frames_of(error.__traceback__)
    handler = raised_through[0][0] if raised_through else None
    above = list(traceback.walk_stack(handler.f_back)) if handler and handler.f_back else []
    return [*above[::-1], *raised_through]


def _before(owner: Any, name: str, listener: Callable[..., None], journal: Journal) -> None:
    """Let `listener` see the arguments of each call of a function."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        with journal.guarded():
            listener(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            hide_probe(error)
            raise

    patch(owner, name, watched)


def _caller_of_traceback() -> str:
    """Return the file that called into the `traceback` module."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename in (__file__, traceback.__file__):
        frame = frame.f_back
    return frame.f_code.co_filename if frame is not None else ""


class _Endings:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._is_shutting_down = False
        self.forget_process()

    def forget_process(self) -> None:
        self._strength = 0
        self._main_thread = threading.get_ident()

    def _write(self, evidence: Evidence, chain: list[ErrorLink]) -> None:
        self._strength = _STRENGTH[evidence]
        if evidence in ("printed", "failed a test"):  # the process goes on, and would write over the calls that matter
            self._journal.set_aside(has_calls=any(link["serial"] is not None for link in chain))
        self._journal.write_ending({"evidence": evidence, "chain": chain, "time": time.time()})

    def record(self, evidence: Evidence, error: BaseException | None) -> None:
        """Keep the strongest evidence: of equals the last, but the first test that failed."""
        is_superseded = _STRENGTH[evidence] < self._strength or self._strength == _STRENGTH["failed a test"]
        if error is None or is_superseded or not (evidence == "uncaught" or self._journal.frameworks):
            return
        chain = _chain(error)
        self._journal.is_ending |= evidence in ("uncaught", "exited")
        listeners = [*self._journal.on_error, *(self._journal.on_fatal_error if evidence != "printed" else ())]
        self._journal.stack_of_error = _stack_of(error)
        for listener in listeners:
            for link in chain:
                with self._journal.guarded(), contextlib.suppress(Stop):
                    listener(link)
        self._journal.stack_of_error = ()
        if self._journal.has_stopped:  # the finding stands
            return
        # To read the locals of a frame that goes on running would keep them alive.
        first = int(evidence == "printed")
        with self._journal.guarded():
            self._journal.read_scene([entry for link in chain for entry in frames_of(link.__traceback__)[first:]])
        with self._journal.guarded():
            self._journal.write_trail(_stack_of(error), with_facts=evidence != "printed")
        with self._journal.guarded():
            self._write(evidence, list(map(_describe, chain, [None, *chain])))

    def at_exit(self) -> None:
        self._is_shutting_down = True
        if self._strength < _STRENGTH["uncaught"]:  # a script may have replaced the hook, but the error is left here
            self.record("uncaught", getattr(sys, "last_value", None))

    def on_exit_call(self, status: object = None) -> None:
        handled = sys.exc_info()[1]
        if status not in (None, 0) and isinstance(handled, Exception):
            self.record("exited", handled)

    def on_error_freed(self, serial: int) -> None:
        """`raise SystemExit` has no hook. But only its context is freed with no code running, and before shutdown."""
        is_at_top = sys._getframe(1).f_back is None and threading.get_ident() == self._main_thread
        if is_at_top and not self._is_shutting_down and self._strength < _STRENGTH["exited"]:
            link: ErrorLink = {
                "type": "",
                "module": "",
                "message": "",
                "serial": serial,
                "location": None,
                "raised_in": None,
                "is_over_framework": False,
                "was_handled": False,
            }
            self._write("exited", [link])

    def on_printed(self, *args: Any, **kwargs: Any) -> None:
        error = _error_among(*args, **kwargs)
        self.record("printed", error if isinstance(error, Exception) else None)

    def on_formatted(self, *args: Any, **kwargs: Any) -> None:
        """Libraries format errors that they go on to hide or to wrap. The user's code does so to show them."""
        if is_users(_caller_of_traceback()):
            self.on_printed(*args, **kwargs)

    def watch_unittest(self) -> None:
        def on_result(*args: Any, err: Any = None, **_: Any) -> None:
            info = err or args[-1]
            self.record("failed a test", info[1] if isinstance(info, tuple) else None)

        for name in ("addError", "addFailure", "addSubTest"):
            _before(sys.modules["unittest.result"].TestResult, name, on_result, self._journal)

    def watch_pytest(self) -> None:
        def on_report(call: Any, report: Any) -> None:
            if report.failed and call.excinfo is not None:
                self.record("failed a test", call.excinfo.value)

        with self._journal.guarded():  # this sees each report once expected failures have been told from real ones
            _before(sys.modules["_pytest.runner"], "check_interactive_exception", on_report, self._journal)


def watch_endings(journal: Journal) -> None:
    endings, previous = _Endings(journal), sys.excepthook
    uses_own_faulthandler = faulthandler.is_enabled()

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        endings.record("uncaught", error)
        with journal.guarded():
            _hide_probe_in_chain(error)
        previous(kind, error, error.__traceback__)

    def watch_signals() -> None:
        if not uses_own_faulthandler:
            _fault_files.append(open(journal.path(layout.FAULT), "w"))  # noqa: SIM115
            faulthandler.enable(_fault_files[-1], all_threads=False)

    patch(sys, "excepthook", excepthook)
    atexit.register(endings.at_exit)
    os.register_at_fork(after_in_child=endings.forget_process)
    _before(sys, "exit", endings.on_exit_call, journal)
    _before(os, "_exit", endings.on_exit_call, journal)
    _before(traceback, "print_exception", endings.on_printed, journal)
    _before(traceback, "format_exception", endings.on_formatted, journal)
    _before(traceback.TracebackException, "__init__", _hide_probe_in_chain, journal)
    _before(threading, "excepthook", lambda hook: _hide_probe_in_chain(hook.exc_value), journal)
    hide_from_stack_dumps()
    imports.watch("unittest.result", endings.watch_unittest)
    imports.watch("_pytest.runner", endings.watch_pytest)
    journal.on_open = watch_signals
    journal.on_error_freed = endings.on_error_freed
