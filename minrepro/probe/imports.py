"""Calls back when the script imports a module, so that the probe itself never has to."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

from .frames import hide_probe


class ImportWatcher:
    """A finder that finds nothing itself: it calls back around the import of the modules that it watches."""

    def __init__(self) -> None:
        self._watched: dict[str, tuple[Callable[[], None], Callable[[], None]]] = {}
        self._finding: set[str] = set()

    def watch(self, name: str, after: Callable[[], None], before: Callable[[], None] = lambda: None) -> None:
        if name in sys.modules:
            after()
        else:
            self._watched[name] = (before, after)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._watched or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        loader: Any = spec and spec.loader
        if not hasattr(loader, "exec_module") or isinstance(loader, type):
            return spec
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            before, after = self._watched.pop(module.__name__, (lambda: None, lambda: None))
            vars(loader).pop("exec_module", None)  # the module keeps its loader, and a script may pickle that
            before()
            try:
                execute(module)
            except BaseException as error:
                hide_probe(error)
                raise
            after()

        loader.exec_module = exec_module
        return spec


imports = ImportWatcher()
