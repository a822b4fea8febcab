"""Tells an observer what each layer of a model is called with."""

from __future__ import annotations

import sys
from typing import Any, Callable

from .scene import is_a

Listener = Callable[[Any, Any], None]  # takes a layer and its positional arguments


def _listen_to_torch(listener: Listener) -> None:
    sys.modules["torch"].nn.modules.module.register_module_forward_pre_hook(listener)


def _listen_to_keras(listener: Listener) -> None:
    base = sys.modules["keras"].Layer
    original = base.__call__

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        listener(layer, args)
        return original(layer, *args, **kwargs)

    call.autograph_info__ = None  # type: ignore[attr-defined]  # TensorFlow must call it, and not convert it
    base.__call__ = call


class LayerCalls:
    """Starts to listen to a framework's layers when the first of them is made."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._kinds = {("torch.nn", "Module"): _listen_to_torch, ("keras", "Layer"): _listen_to_keras}

    def notice(self, value: Any) -> None:
        for kind in [kind for kind in self._kinds if is_a(value, *kind)]:
            self._kinds.pop(kind)(self._listener)
