"""The kinds of failure, one to a file. Nothing outside this package branches on the kind."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

from minrepro.model.errors import UsageError
from minrepro.model.failure import Failure
from minrepro.symptoms.base import Origin, Symptom


def _is_kind(item: object) -> bool:
    """Return whether this is a class of symptom that has a `kind`, and so is more than a base for others."""
    return inspect.isclass(item) and issubclass(item, Symptom) and hasattr(item, "kind")


def all_kinds() -> list[type[Symptom]]:
    """Return the symptoms of this package's files, each before those that it refines."""
    kinds: list[type[Symptom]] = []
    for found in pkgutil.iter_modules(__path__, f"{__name__}."):
        module = importlib.import_module(found.name)
        kinds += [item for item in vars(module).values() if _is_kind(item)]
    return sorted(dict.fromkeys(kinds), key=lambda kind: -len(kind.__mro__))


def symptom_of(failure: Failure, origin: Origin = "run") -> Symptom:
    """Return the most specific symptom that covers the failure."""
    for kind in all_kinds():
        if kind.covers(failure):
            return kind(failure, origin)
    raise UsageError(f"This minrepro knows no failure of the kind {failure.kind[:40]!r}. Upgrade it.")


def symptoms_titled(title: str) -> list[Symptom]:
    """Return each way to read the first line of a script. A warning and an exception can look alike there."""
    failures = dict.fromkeys(kind.from_title(title) for kind in all_kinds())
    return [symptom_of(failure) for failure in failures if failure is not None]


def asked_for(options: Mapping[str, Any]) -> list[type[Symptom]]:
    """Return the symptoms whose options are set."""
    return [kind for kind in all_kinds() if kind.is_asked_for(options)]
