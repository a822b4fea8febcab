"""TensorFlow's binding of each family of ops, one to a file. It has no attention kernel."""

from __future__ import annotations

from minrepro.frameworks.building import Usage, in_own_order
from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.tensorflow.lift import public_target
from minrepro.model.strides import Shape, channels_last_order

ADDERS = frozenset(("BiasAdd", "bias_add"))


def names_of(*ops: str) -> frozenset[str]:
    """Return the names of raw ops, and of the public functions that stand for them."""
    return frozenset(name for op in ops for name in (op, public_target(op).rpartition(".")[2]))


def image_order(view: CallView, rank: int) -> Shape:
    """Return the order of the axes of an image with `rank` axes in all."""
    has_channels_first = str(view.call.get("data_format")).startswith("NC")
    return tuple(range(rank)) if has_channels_first else channels_last_order(rank)


def wanted_order(usage: Usage, rank: int) -> tuple[Shape, str | None]:
    """Return the order of an image's axes for a usage, and the `data_format` unless that is the default."""
    if usage.orders.get("input", (0, 1))[1] != 1:
        return channels_last_order(rank), None
    return tuple(range(rank)), "NC" + "DHW"[5 - rank :]


def own_sizes(stored: Shape | None, order: Shape) -> Shape:
    """Return the sizes of a tensor or an attribute in the family's order."""
    if stored is None or len(stored) != len(order):
        raise NoRule
    return in_own_order(stored, order)


def spatial_attribute(view: CallView, name: str, order: Shape) -> Shape:
    """Return an attribute that has an item for each axis, such as `strides`, without those for batch and channels."""
    batch, channels, *spatial = own_sizes(view.integers(name, len(order), 1), order)
    if (batch, channels) != (1, 1):
        raise NoRule
    return tuple(spatial)
