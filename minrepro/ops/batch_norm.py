"""Batch normalisation."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from minrepro.model.size_parameters import Sizes
from minrepro.model.strides import Shape
from minrepro.ops.base import OUTPUT, Axis, Dials, Op, spatial_names

PER_CHANNEL = "weight or statistic"


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Op):
    """`input_shape` has the batch first and the channels second."""

    family = "batch_norm"
    noun = "batch norm"
    error_words = r"batch_?norm"
    suspicion = 60
    reported = ("dtype", "input_shape")

    input_shape: Shape = (2, 8, 8, 8)
    training: bool = True

    @property
    def _names(self) -> tuple[str, ...]:
        return ("batch", "channels", *spatial_names(len(self.input_shape) - 2))

    def axes(self) -> dict[str, tuple[Axis, ...]]:
        image = tuple(Axis(f"the {name}", size) for name, size in zip(self._names, self.input_shape))
        return {"input": image, PER_CHANNEL: image[1:2], OUTPUT: image}

    def dials(self) -> Iterator[Dials[BatchNorm]]:
        def turned(sizes: Sizes) -> BatchNorm:
            return replace(self, input_shape=tuple(sizes[name] for name in self._names))

        yield Dials(dict(zip(self._names, self.input_shape)), turned)

    def quantities(self) -> dict[str, int]:
        sizes = {name.replace(" ", "_"): size for name, size in zip(self._names, self.input_shape)}
        return {**sizes, "input_elements": math.prod(self.input_shape)}
