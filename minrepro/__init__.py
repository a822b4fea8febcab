"""Turn a crashing PyTorch, JAX or TensorFlow script into a minimal, verified reproducer."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from minrepro.api import minimize
    from minrepro.commands.result import Result
    from minrepro.model.errors import UsageError

__version__ = "0.1.0"
__all__ = ["Result", "UsageError", "minimize"]


def __getattr__(name: str) -> object:
    """Import a public name on first use, so that the command line starts at once."""
    if name not in __all__:
        raise AttributeError(f"module 'minrepro' has no attribute {name!r}")
    return getattr(importlib.import_module("minrepro.api"), name)
