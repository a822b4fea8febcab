"""What the ops share that slide a window over an image."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from minrepro.model.size_parameters import Sizes
from minrepro.model.strides import Shape
from minrepro.ops.base import Axis, Dials, Op, spatial_names

W = TypeVar("W", bound="Windowed")
Padding = tuple[tuple[int, int], ...]  # before and after each axis
NO_ROOM = "its kernel is larger than its padded input"
_PER_AXIS = {"input_size": "{}", "kernel": "kernel {}", "stride": "stride {}", "dilation": "dilation {}"}


def paired(low: Shape | None, high: Shape | None) -> Padding | None:
    return tuple(zip(low, high)) if low and high and len(low) == len(high) else None


def spatial_axes(name: str, sizes: Shape) -> tuple[Axis, ...]:
    return tuple(Axis(name, size) for size in sizes)


@dataclass(frozen=True, kw_only=True)
class Windowed(Op):
    """Each tuple has one item for each spatial axis."""

    batch: int = 2
    input_size: Shape = (18, 18)
    kernel: Shape = (3, 3)
    stride: Shape = (1, 1)
    padding: Padding | Literal["same"] = ((0, 0), (0, 0))
    dilation: Shape = (1, 1)

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.input_size)

    @property
    def reach(self) -> Shape:
        """How much of the input one window covers."""
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilation))

    @property
    def pads(self) -> Padding:
        """The padding in numbers."""
        if self.padding != "same":
            return self.padding
        pads = []
        for size, step, reach in zip(self.input_size, self.stride, self.reach):
            last_start = (size - 1) // step * step
            total = max(last_start + reach - size, 0)
            pads.append((total // 2, total - total // 2))
        return tuple(pads)

    def room_in(self, sizes: Shape) -> Shape:
        """Return how far the window can move along each axis of an input of these sizes."""
        return tuple(size + sum(pads) - reach for size, pads, reach in zip(sizes, self.pads, self.reach))

    @property
    def output_size(self) -> Shape:
        return tuple(room // step + 1 for room, step in zip(self.room_in(self.input_size), self.stride))

    def broken_rules(self) -> Iterator[str]:
        too_small = [name for name in ("stride", "dilation") if min(getattr(self, name), default=1) < 1]
        yield from (f"its {name} is below 1" for name in too_small)
        if not too_small and min(self.output_size, default=1) < 1:
            yield NO_ROOM

    def without_axis(self: W, axis: int) -> W:
        names = [*_PER_AXIS, *(["padding"] if self.padding != "same" else [])]
        shorter = {name: getattr(self, name)[:axis] + getattr(self, name)[axis + 1 :] for name in names}
        return replace(self, **shorter)

    def window_quantities(self) -> dict[str, int]:
        per_axis = {name: getattr(self, name) for name in ("input_size", "kernel", "stride")}
        per_axis["padding"] = [low for low, _ in self.pads]
        per_axis |= {"dilation": self.dilation, "output_size": self.output_size}
        return {f"{name}[{axis}]": size for name, sizes in per_axis.items() for axis, size in enumerate(sizes)}

    @abc.abstractmethod
    def count_dials(self: W) -> Dials[W]:
        """Return the dials for all that is not spatial."""

    def _padding_dials(self) -> dict[str, int]:
        """Padding that is equal at both ends has one dial, and stays equal."""
        if self.padding == "same":
            return {}
        axes = list(zip(spatial_names(self.rank), self.pads))
        dials = {f"padding {axis}": low for axis, (low, _) in axes}
        if any(low != high for low, high in self.pads):
            dials |= {f"end padding {axis}": high for axis, (_, high) in axes}
        return dials

    def _input_dials(self: W) -> Dials[W]:
        counts, axes, padding = self.count_dials(), spatial_names(self.rank), self._padding_dials()
        labels = {name: [label.format(axis) for axis in axes] for name, label in _PER_AXIS.items()}
        window = {label: size for name in labels for label, size in zip(labels[name], getattr(self, name))}

        def turned(sizes: Sizes) -> W:
            changes: dict[str, Any] = {name: tuple(sizes[label] for label in labels[name]) for name in labels}
            if padding:
                lows = [sizes[f"padding {axis}"] for axis in axes]
                highs = [sizes.get(f"end padding {axis}", low) for axis, low in zip(axes, lows)]
                changes["padding"] = tuple(zip(lows, highs))
            return replace(counts.turned({name: sizes[name] for name in counts.sizes}), **changes)

        return Dials({**counts.sizes, **window, **padding}, turned, dict.fromkeys(padding, 0))

    def _with_output_size(self: W, wanted: Shape) -> W:
        if self.padding == "same":
            return replace(self, input_size=tuple((size - 1) * step + 1 for size, step in zip(wanted, self.stride)))
        axes = zip(self.input_size, self.room_in(self.input_size), wanted, self.stride)
        return replace(self, input_size=tuple(max(size - room + (out - 1) * step, 1) for size, room, out, step in axes))

    @property
    def slides_over_its_input(self) -> bool:
        """False for a transposed op, whose output's size says little about its input's."""
        return True

    def dials(self: W) -> Iterator[Dials[W]]:
        """Yield the sizes twice: by the input's size, and by the output's, which moves kernel and input together."""
        by_input = self._input_dials()
        yield by_input
        if not self.slides_over_its_input or any(self.broken_rules()):
            return
        axes = spatial_names(self.rank)
        outputs = {f"output {axis}": size for axis, size in zip(axes, self.output_size)}
        others = {label: size for label, size in by_input.sizes.items() if label not in axes}

        def turned(sizes: Sizes) -> W:
            op = by_input.turned({**by_input.sizes, **sizes})
            return op._with_output_size(tuple(sizes[label] for label in outputs))

        yield Dials({**others, **outputs}, turned, by_input.floors)
