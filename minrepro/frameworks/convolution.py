"""The geometry of a convolution, as parameters. Each framework maps its own layout and arguments onto it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from minrepro.frameworks.call_view import spatial_names
from minrepro.model.program import Program
from minrepro.model.size_parameters import SizeParameters, Sizes
from minrepro.model.strides import Shape

_PER_AXIS = ("size", "kernel", "stride", "low", "high", "dilation")
_LABELS = {"size": "{}", "low": "padding {}", "high": "end padding {}"}


@dataclass(frozen=True)
class Convolution:
    """The sizes of a convolution, with one item in each tuple for each spatial axis."""

    batch: int
    groups: int
    in_per_group: int
    out_per_group: int
    size: Shape
    kernel: Shape
    stride: Shape
    low: Shape  # padding before each axis
    high: Shape
    dilation: Shape

    @property
    def in_channels(self) -> int:
        return self.groups * self.in_per_group

    @property
    def out_channels(self) -> int:
        return self.groups * self.out_per_group

    def _room(self) -> Shape:
        """Return how far the kernel can move along each axis."""
        axes = zip(self.size, self.low, self.high, self.kernel, self.dilation)
        return tuple(size + low + high - (kernel - 1) * dilation - 1 for size, low, high, kernel, dilation in axes)

    @property
    def output_size(self) -> Shape:
        return tuple(room // stride + 1 for room, stride in zip(self._room(), self.stride))

    def with_output_size(self, output: Shape) -> Convolution:
        axes = zip(self.size, self._room(), output, self.stride)
        return replace(self, size=tuple(max(size - room + (out - 1) * stride, 1) for size, room, out, stride in axes))

    def without_axis(self, axis: int) -> Convolution:
        shorter = {name: getattr(self, name)[:axis] + getattr(self, name)[axis + 1 :] for name in _PER_AXIS}
        return replace(self, **shorter)


def convolution_parameters(
    conv: Convolution, build: Callable[[Convolution], Program | None], transposed: bool = False
) -> Iterator[SizeParameters]:
    """Yield the sizes twice: with the input's size, and with the output's, which moves kernel and input together."""
    axes = spatial_names(len(conv.size))
    fields = [name for name in _PER_AXIS if name != "high" or conv.low != conv.high]
    labels = {name: [_LABELS.get(name, name + " {}").format(axis) for axis in axes] for name in fields}
    per_group = " per group" if conv.groups > 1 else ""
    counts = {"batch": "batch", "groups": "groups"}
    counts |= {"in_per_group": f"input channels{per_group}", "out_per_group": f"output channels{per_group}"}
    sizes = {label: getattr(conv, name) for name, label in counts.items()}
    sizes |= {label: size for name in fields for label, size in zip(labels[name], getattr(conv, name))}
    floors = {label: 0 for name in ("low", "high") for label in labels.get(name, ())}

    def turned(new: Sizes) -> Convolution:
        per_axis = {name: tuple(new[label] for label in labels[name]) for name in fields}
        per_axis.setdefault("high", per_axis["low"])
        return Convolution(**{name: new[label] for name, label in counts.items()}, **per_axis)  # type: ignore[arg-type]

    yield SizeParameters(sizes, lambda new: build(turned(new)), floors)
    if not transposed and min((*conv.stride, 1)) > 0 and min((*conv.output_size, 1)) > 0:
        outputs = [f"output {axis}" for axis in axes]
        rest = {label: size for label, size in sizes.items() if label not in axes}
        yield SizeParameters(
            rest | dict(zip(outputs, conv.output_size)),
            lambda new: build(turned({**sizes, **new}).with_output_size(tuple(new[label] for label in outputs))),
            floors,
        )
