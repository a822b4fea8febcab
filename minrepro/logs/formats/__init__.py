"""The texts that describe an operation, one to a file. Each has `read(packed) -> Iterator[Operation]`."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterator

from minrepro.logs.operation import Operation


def read_all(packed: str) -> Iterator[Operation]:
    for found in pkgutil.iter_modules(__path__, f"{__name__}."):
        yield from importlib.import_module(found.name).read(packed)
