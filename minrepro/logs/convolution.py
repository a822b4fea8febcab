"""Collects what a log says of a convolution, and works out the sizes that follow from the others."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from minrepro.frameworks.building import Direction, Usage
from minrepro.logs.operation import Operation, logged
from minrepro.model.literals import Value
from minrepro.model.strides import Shape
from minrepro.ops.base import OUTPUT
from minrepro.ops.convolution import Convolution
from minrepro.ops.windows import Padding

PASSES: tuple[Direction, ...] = ("forward", "input_grad", "weight_grad")
COUNTS = ("batch", "in_channels", "out_channels", "groups")
PER_AXIS = ("kernel", "stride", "dilation", "input_size", "output_size", "input_dilation", "padding", "kernel_reversed")
_FUSED = ("scale", "side_input_scale", "kernel_reversed", "fused_ops")
_CHANNELS, _KERNEL, _ROOM = 8, 3, 15  # what is assumed: small, plain values


def _order(letters: str) -> Shape:
    """Return the order of axes that XLA's letters stand for, such as "b01f"."""
    return tuple(int(letter) + 2 if letter.isdigit() else int(letter in "fi") for letter in letters)


@dataclass(frozen=True)
class ConvolutionFacts:
    """None stands for whatever the log does not say. Sizes are those of the forward call, whichever pass failed."""

    framework: str | None
    direction: Direction | None = None
    dtype: str | None = None
    batch: int | None = None
    in_channels: int | None = None
    out_channels: int | None = None
    input_size: Shape | None = None
    kernel: Shape | None = None
    stride: Shape | None = None
    padding: Padding | Literal["same"] | None = None
    dilation: Shape | None = None
    groups: int | None = None
    bias: bool | None = None
    scale: float | None = None
    side_input_scale: float | None = None
    activation: str | None = None
    out_dtype: str | None = None
    input_dilation: Shape | None = None
    kernel_reversed: tuple[bool, ...] | None = None
    batch_groups: int | None = None
    precision: str | None = None
    fused_ops: tuple[str, ...] | None = None  # those that follow it in its fusion
    output_size: Shape | None = None
    layouts: tuple[str, str, str] | None = None  # of input, filter and output, in XLA's letters: "b01f", "01io"
    input_strides: Shape | None = None
    filter_strides: Shape | None = None
    settings: dict[str, Value] = field(default_factory=dict, compare=False)
    left_out: tuple[str, ...] = ()

    @property
    def rank(self) -> int | None:
        """Return the number of spatial axes."""
        return next((len(sizes) for name in PER_AXIS if isinstance(sizes := getattr(self, name), tuple)), None)

    def with_shapes(self, x: Shape | None, w: Shape | None, y: Shape | None) -> ConvolutionFacts:
        """Fill in the sizes from input, filter and output in channels-first order, any of which may be lost."""
        x, w, y = (shape if shape and len(shape) > 2 else None for shape in (x, w, y))
        groups = self.groups or (x[1] // w[1] if x and w and w[1] > 0 and x[1] % w[1] == 0 else None)
        return replace(
            self,
            batch=x[0] if x else y[0] * (self.batch_groups or 1) if y else None,
            in_channels=x[1] if x else w[1] * groups if w and groups else None,
            out_channels=w[0] if w else y[1] if y else None,
            input_size=x[2:] if x else None,
            kernel=w[2:] if w else self.kernel,
            output_size=y[2:] if y else None,
            groups=groups,
        )

    def sound(self) -> ConvolutionFacts:
        """Drop the values that no convolution has, which are what damage to the text leaves."""
        lost: dict[str, Any] = {name: None for name in COUNTS if (getattr(self, name) or 0) < 1}
        for name in PER_AXIS:
            sizes = getattr(self, name)
            if isinstance(sizes, tuple):
                fits = 0 < len(sizes) == self.rank and len(sizes) <= 10
                lost |= {} if fits and (name in ("padding", "kernel_reversed") or min(sizes) > 0) else {name: None}
        lost |= {name: None for name in ("scale", "side_input_scale") if not math.isfinite(getattr(self, name) or 0)}
        return replace(self, **lost)

    def smallest_input(self) -> Shape | None:
        """Return the smallest input that gives the output. It is the only one where all strides are 1."""
        if not (self.output_size and self.kernel and self.stride and self.dilation and isinstance(self.padding, tuple)):
            return None
        axes = zip(self.output_size, self.kernel, self.stride, self.dilation, self.padding)
        spans = [(out - 1) * step + (kernel - 1) * gap - sum(pads) for out, kernel, step, gap, pads in axes]
        return tuple(max(-(-span // gap), 0) + 1 for span, gap in zip(spans, self.input_dilation or (1,) * len(spans)))

    def _assumed_sizes(self) -> dict[str, Any]:
        """Return a value for each size, that of the log where there is one."""
        rank = self.rank or (len(self.layouts[0]) - 2 if self.layouts else 2)
        ones, groups = (1,) * rank, self.groups or 1
        kernel = self.kernel or tuple(min(size, _KERNEL) for size in self.input_size or (_KERNEL,) * rank)
        roomy = tuple((size - 1) * gap + 1 + _ROOM for size, gap in zip(kernel, self.dilation or ones))
        return {
            "in_channels": self.in_channels or _CHANNELS * groups,
            "out_channels": self.out_channels or _CHANNELS * groups,
            "input_size": self.input_size or self.smallest_input() or roomy,
            "kernel": kernel,
            "stride": self.stride or ones,
            "padding": self.padding or ((0, 0),) * rank,
            "dilation": self.dilation or ones,
        }

    def _usage(self, op: Convolution) -> Usage:
        has_gradients = "float" in op.dtype or "complex" in op.dtype
        has_layouts = self.layouts is not None and len(self.layouts[0]) == op.rank + 2
        strides = {"input": self.input_strides, "weight": self.filter_strides}
        return Usage(
            self.direction if has_gradients else "forward",
            orders=dict(zip(("input", "weight", OUTPUT), map(_order, self.layouts or ()))) if has_layouts else {},
            strides={role: each for role, each in strides.items() if each},
            reversed_axes=tuple(axis for axis, is_reversed in enumerate(self.kernel_reversed or ()) if is_reversed),
            scale=self.scale,
            side_input_scale=self.side_input_scale,
            activation=self.activation,
            settings=self.settings,
        )

    def operation(self) -> Operation:
        """Return the whole op, with a plain value for each fact that the log lacks."""
        sound = self.sound()
        given = {name: getattr(sound, name) for name in (*Convolution.reported, *Convolution.reported_if_set)}
        stated = logged(Convolution, self.framework, left_out=self.left_out, **given)
        assert isinstance(stated.op, Convolution)
        op = replace(stated.op, **sound._assumed_sizes())
        usage = sound._usage(op)
        fused = {name: getattr(sound, name) for name in ("activation", *_FUSED) if getattr(sound, name) is not None}
        facts = {"op": op.family, "pass": self.direction, **stated.facts, **fused}
        assumed = {name: getattr(op, name) for name in stated.assumed}
        if self.direction is None:
            assumed = {"pass": usage.direction or "forward and both gradients", **assumed}
        return replace(stated, op=op, usage=usage, facts=facts, assumed=assumed)
