"""The variables that choose kernels, as the script has set them. What a framework sets for itself is left out."""

from __future__ import annotations

import functools
import os
import re
import sys
from types import FrameType
from typing import Any

from . import layout
from .patching import patch

_PLUMBING = ("os", "collections", "_collections_abc", "_minrepro_probe")
_FRAMEWORK_PARTS = (*layout.FRAMEWORKS, "jaxlib", "jax_plugins", "keras", "triton")
_READ_AT_IMPORT = re.compile(r"JAX_\w+|\w+_NUM_THREADS")


def _setting_package() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _PLUMBING:
            return package
        frame = frame.f_back
    return ""


class Variables:
    """Is made just before the first framework is imported. Most variables are read later, at their first use."""

    def __init__(self) -> None:
        self._at_import = layout.behaviour_variables(os.environ)
        self._changed: set[str] = set()
        for name in ("putenv", "unsetenv"):  # `os.environ` goes through these
            patch(os, name, self._noting(getattr(os, name)))

    def _noting(self, change: Any) -> Any:
        @functools.wraps(change)
        def noted(name: Any, *value: Any) -> None:
            change(name, *value)
            text = os.fsdecode(name)
            takes_effect = layout.is_behaviour_variable(text) and not _READ_AT_IMPORT.fullmatch(text)
            if takes_effect and _setting_package() not in _FRAMEWORK_PARTS:
                self._changed.add(text)

        return noted

    def now(self) -> dict[str, str]:
        merged = {**self._at_import, **{name: os.environ.get(name) for name in list(self._changed)}}
        return layout.behaviour_variables({name: value for name, value in merged.items() if value is not None})
