"""Reports which statements of a script ran, and what its expressions were worth.

A copy of the script calls in here. Each fact is written as it becomes known, since the run may end in a signal.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import Any

from .inner_calls import inner_calls
from .layer_calls import LayerCalls
from .layout import LAYER_INPUT
from .stand_ins import Speller, unseen_by_torch

_MAX_STAND_IN = 200
_MAX_REPORTS = 50  # of one expression. A loop may run for long.


def _kind(value: Any) -> str:
    """Return what is equal for values of which one may well do for the other, and that have no stand-in."""
    if hasattr(type(value), "dtype") and hasattr(type(value), "shape"):
        return f"array {value.dtype} {value.shape}"
    return "callable" if callable(value) else type(value).__name__


def _is_compiling() -> bool:
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_compiling()


class Observer:
    """Writes one line of JSON for each fact that is new: a number, a kind and a stand-in."""

    def __init__(self, path: str, runs_eagerly: bool) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._latest: dict[tuple[int, bool], tuple[str, str]] = {}
        self._counts: dict[int, int] = {}
        self._values: dict[int, Any] = {}
        self._makers: dict[int, int] = {}  # by the id of a value, the first call that returned it
        self._layer_calls = LayerCalls(self._called)
        if runs_eagerly:  # PyTorch's compiler would take long, and show no value
            with contextlib.suppress(Exception):
                __import__("torch").compiler.set_stance("force_eager")

    def _report(self, number: int, kind: str, text: str) -> None:
        key = (number, kind == LAYER_INPUT)
        if self._latest.get(key) != (kind, text):
            self._latest[key] = (kind, text)
            os.write(self._descriptor, json.dumps([number, kind, text]).encode() + b"\n")

    def _describe(self, number: int, value: Any) -> None:
        with contextlib.suppress(Exception), unseen_by_torch():
            text = Speller().text(value) or ""
            self._report(number, _kind(value), text if len(text) <= _MAX_STAND_IN else "")

    def _called(self, layer: Any, arguments: Any) -> None:
        """Report the input of a layer that one of the script's expressions has made."""
        if not _is_compiling() and arguments and id(layer) in self._makers:
            with unseen_by_torch():
                if text := Speller().text(arguments[0]):
                    self._report(self._makers[id(layer)], LAYER_INPUT, text)

    def value(self, number: int, value: Any) -> Any:
        if not _is_compiling():
            self._values[number] = value
            self._counts[number] = self._counts.get(number, 0) + 1
            if self._counts[number] <= _MAX_REPORTS:
                self._describe(number, value)
        return value

    def result(self, number: int, value: Any) -> Any:
        """Do as `value` does for what a call has returned, which may be a new layer."""
        if not _is_compiling() and callable(value):
            self._makers.setdefault(id(value), number)
            self._layer_calls.notice(value)
        return self.value(number, value)

    def failed(self) -> None:
        """Report the last value of each expression, and the calls into the framework that a library was making."""
        error = sys.exc_info()[1]
        for number, value in self._values.items():
            if self._counts[number] > _MAX_REPORTS:
                self._describe(number, value)
        with contextlib.suppress(Exception), unseen_by_torch():
            for number, text in enumerate(inner_calls(error, self._values)):
                self._report(-1 - number, "inner call", text)


for _method in (Observer.value, Observer.result):
    _method.autograph_info__ = None  # type: ignore[attr-defined]  # TensorFlow must call it, and not convert it
