"""Convolutions, plain and transposed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from minrepro.model.size_parameters import Sizes
from minrepro.model.strides import Shape
from minrepro.ops.base import OUTPUT, Axis, Dials
from minrepro.ops.windows import Windowed, spatial_axes


@dataclass(frozen=True, kw_only=True)
class Convolution(Windowed):
    """Channels are totals over all groups. Sizes are those of the forward call, whichever pass failed."""

    family = "conv"
    noun = "convolution"
    error_words = r"conv(?!er)|depthwise|num_dimensions"
    suspicion = 80
    reported = (
        *("dtype", "batch", "in_channels", "out_channels", "input_size"),
        *("kernel", "stride", "padding", "dilation", "groups"),
    )
    reported_if_set = ("bias", "out_dtype", "input_dilation", "batch_groups", "precision")

    in_channels: int = 8
    out_channels: int = 8
    groups: int = 1
    bias: bool = False
    output_padding: Shape | None = None  # only a transposed convolution has this, as PyTorch means it
    # Only XLA has the rest.
    input_dilation: Shape | None = None
    batch_groups: int | None = None
    out_dtype: str | None = None
    precision: str | None = None

    @property
    def is_transposed(self) -> bool:
        return self.output_padding is not None

    @property
    def slides_over_its_input(self) -> bool:
        return not self.is_transposed and self.input_dilation is None

    @property
    def output_size(self) -> Shape:
        if self.output_padding is not None:
            axes = zip(self.input_size, self.stride, self.pads, self.reach, self.output_padding)
            return tuple((size - 1) * step - sum(pads) + reach + extra for size, step, pads, reach, extra in axes)
        gaps = self.input_dilation or (1,) * self.rank
        spread = tuple((size - 1) * gap + 1 for size, gap in zip(self.input_size, gaps))
        return tuple(room // step + 1 for room, step in zip(self.room_in(spread), self.stride))

    def _per_group(self, channels: int) -> int:
        return max(channels // max(self.groups, 1), min(channels, 1))

    def axes(self) -> dict[str, tuple[Axis, ...]]:
        inputs, outputs = Axis("the channels", self.in_channels), Axis("the filters", self.out_channels)
        if self.is_transposed:
            channels = (inputs, outputs._replace(size=self._per_group(self.out_channels)))
        else:
            channels = (outputs, inputs._replace(size=self._per_group(self.in_channels)))
        output_batch = Axis("the batch", self.batch // (self.batch_groups or 1))
        return {
            "input": (Axis("the batch", self.batch), inputs, *spatial_axes("the size", self.input_size)),
            "weight": (*channels, *spatial_axes("the kernel", self.kernel)),
            "bias": (outputs,),
            OUTPUT: (output_batch, outputs, *spatial_axes("the output's size", self.output_size)),
        }

    def broken_rules(self) -> Iterator[str]:
        if self.groups < 1:
            yield "its groups is below 1"
        elif self.in_channels % self.groups or self.out_channels % self.groups:
            yield "its channels cannot be divided among its groups"
        if self.is_transposed and min(*self.stride, *self.dilation) > 0:
            return  # an empty result is an edge case there, and no mistake
        yield from super().broken_rules()

    def count_dials(self) -> Dials[Convolution]:
        suffix = " per group" if self.groups > 1 else ""
        inputs, outputs = f"input channels{suffix}", f"output channels{suffix}"

        def turned(sizes: Sizes) -> Convolution:
            groups = sizes["groups"]
            in_channels, out_channels = groups * sizes[inputs], groups * sizes[outputs]
            return replace(
                self, batch=sizes["batch"], groups=groups, in_channels=in_channels, out_channels=out_channels
            )

        channels = {inputs: self._per_group(self.in_channels), outputs: self._per_group(self.out_channels)}
        return Dials({"batch": self.batch, "groups": self.groups, **channels}, turned)

    def without_axis(self, axis: int) -> Convolution:
        gaps = self.input_dilation
        return replace(super().without_axis(axis), input_dilation=gaps and gaps[:axis] + gaps[axis + 1 :])

    def quantities(self) -> dict[str, int]:
        counts = {name: getattr(self, name) for name in ("batch", "in_channels", "out_channels", "groups")}
        elements = {f"{role}_elements": math.prod(self.shape(role)) for role in ("input", "weight", OUTPUT)}
        return {**counts, **self.window_quantities(), **elements}

    @property
    def work(self) -> int:
        return math.prod(self.shape(OUTPUT)) * self._per_group(self.in_channels) * math.prod(self.kernel)
