"""Keeps the probe's own frames out of what a script can see: tracebacks, stack dumps and the origin of warnings."""

from __future__ import annotations

import functools
import itertools
import sys
import traceback
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any, Callable, Iterator, Sequence

from .locations import PROBE
from .patching import patch

# On one line, so that every instruction of a copy has the line number that the copy is given.
_STAND_IN = (lambda _minrepro_function, args, kwargs: _minrepro_function(*args, **kwargs)).__code__
_walk_stack = traceback.walk_stack
_OURS_BETWEEN = 6  # frames, for each of the script's
_MAX_STAND_INS = 50_000
_stand_ins: dict[tuple[int, int], tuple[CodeType, CodeType]] = {}  # the caller's code is kept so that its id stays


def as_if_from(frame: FrameType, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
    """Return the call, to be made from a frame with the file, line and module of `frame`.

    A warning names the frame that called, and filters go by that name.
    """
    code = frame.f_code
    key = (id(code), frame.f_lasti)
    known = _stand_ins.get(key)
    if known is None:
        if len(_stand_ins) >= _MAX_STAND_INS:
            _stand_ins.clear()
        copy = _STAND_IN.replace(co_filename=code.co_filename, co_name=code.co_name, co_firstlineno=frame.f_lineno or 1)
        known = _stand_ins[key] = (copy, code)
    # Made anew each time: a kept function would keep the module's globals, and its unclosed files, from being freed.
    return functools.partial(FunctionType(known[0], frame.f_globals), function, args, kwargs)


def as_if_at(line: tuple[str, int] | None, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Make a call from a frame with this file and line."""
    code = _STAND_IN.replace(co_filename=line[0], co_firstlineno=line[1]) if line else _STAND_IN
    return FunctionType(code, {})(function, args, kwargs)


def is_probes(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_filename.startswith(PROBE) or code.co_varnames == _STAND_IN.co_varnames


def is_detour(frame: FrameType) -> bool:
    """Say whether torch hands a call to our mode in this frame. The frame before it is then entered a second time."""
    if frame.f_code.co_name != "handle_torch_function":
        return False
    return bool(getattr(frame.f_locals.get("mode"), "is_minrepros", False))


def _visible(entries: Sequence[Any], frame_of: Callable[[Any], FrameType]) -> list[Any]:
    """Return the entries, outermost first, that an untraced run would have."""
    kept: list[Any] = []
    for entry in entries:
        if is_detour(frame_of(entry)):
            del kept[-1:]
        elif not is_probes(frame_of(entry)):
            kept.append(entry)
    return kept


def as_if_unwatched(function: Any, args: Sequence[Any], kwargs: dict[str, Any], depth: int) -> Callable[[], Any]:
    """Return the call, to be made under frames like the last `depth` that an untraced run would have here."""
    frames = [frame for frame, _ in itertools.islice(_walk_stack(sys._getframe()), depth * _OURS_BETWEEN)]
    call = functools.partial(function, *args, **kwargs)
    for frame in _visible(frames[::-1], lambda frame: frame)[: -depth - 1 : -1]:
        call = functools.partial(as_if_from(frame, call, (), {}))
    return call


def hide_probe(error: BaseException) -> None:
    """Take our frames out of a traceback. Entries are unlinked in place, since callers may hold the first already.

    From Python 3.11 on, a bare `raise` after this does not bring the frame that raises back.
    """
    entries: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    kept = _visible(entries, lambda entry: entry.tb_frame)
    if len(kept) < len(entries):
        for outer, inner in zip(kept, [*kept[1:], None]):
            outer.tb_next = inner
        BaseException.with_traceback(error, kept[0] if kept else None)  # its own class may be frozen


def unseen_in_tracebacks(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def hidden(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            hide_probe(error)
            raise

    return hidden


def hide_from_stack_dumps() -> None:
    """Anomaly detection and `print_stack` show the stack of a running call, through this function."""
    original = traceback.walk_stack

    @functools.wraps(original)
    def walk_stack(f: FrameType | None) -> Iterator[tuple[FrameType, int]]:
        if f is None:
            return original(f)
        return iter(_visible([*original(f)][::-1], lambda entry: entry[0])[::-1])

    patch(traceback, "walk_stack", walk_stack)
