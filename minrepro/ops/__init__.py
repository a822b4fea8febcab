"""One definition for each family of ops, each in a file of its own. They know no framework and no log."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil

from minrepro.ops.base import Op


@functools.cache
def all_families() -> dict[str, type[Op]]:
    """Return the families that this package's files define, by name."""
    families = {}
    for found in pkgutil.iter_modules(__path__, f"{__name__}."):
        for item in vars(importlib.import_module(found.name)).values():
            if inspect.isclass(item) and issubclass(item, Op) and hasattr(item, "family"):
                families[item.family] = item
    return families
