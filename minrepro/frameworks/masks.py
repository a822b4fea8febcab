"""What the bindings of attention share about a mask, or a bias that is added to the scores."""

from __future__ import annotations

from minrepro.frameworks.binding import Binding
from minrepro.frameworks.call_view import CallView
from minrepro.model.program import Program
from minrepro.ops.attention import Attention


class MaskedBinding(Binding[Attention]):
    """A subclass names the arguments that may hold a mask."""

    op_type = Attention
    masks: tuple[str, ...]

    def _mask(self, view: CallView) -> str | None:
        return next((name for name in self.masks if view.sizes(name)), None)

    def switches(self, view: CallView) -> dict[str, bool]:
        name = self._mask(view)
        if name is None:
            return {}
        return {"mask_broadcasts_keys": view.shape(name)[-1] == 1 < self.read(view).key_length}

    def switched(self, view: CallView, name: str, is_on: bool) -> Program | None:
        mask = self._mask(view)
        if mask is None:
            return None
        return view.changed(**{mask: (*view.shape(mask)[:-1], 1 if is_on else self.read(view).key_length)})
