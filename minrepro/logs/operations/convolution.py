"""A convolution as far as a log describes it. None stands for whatever the log does not say."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

from minrepro.logs.operations.base import Operation
from minrepro.logs.operations.convolution_programs import programs
from minrepro.logs.operations.convolution_sizes import completed
from minrepro.model.literals import Value
from minrepro.model.program import Program
from minrepro.model.strides import Shape

Direction = Literal["forward", "input_grad", "weight_grad"]
Padding = tuple[tuple[int, int], ...]
PASSES: tuple[Direction, ...] = ("forward", "input_grad", "weight_grad")
COUNTS = ("batch", "in_channels", "out_channels", "groups")
PER_AXIS = ("kernel", "stride", "dilation", "input_size", "output_size", "input_dilation", "padding", "kernel_reversed")
_ALWAYS = ("dtype", *COUNTS[:3], "input_size", "kernel", "stride", "padding", "dilation", "groups")
_WHERE_PRESENT: tuple[str, ...] = ("bias", "scale", "side_input_scale", "activation", "out_dtype", "input_dilation")
_WHERE_PRESENT += ("kernel_reversed", "batch_groups", "precision", "fused_ops")


@dataclass(frozen=True)
class LoggedConvolution(Operation):
    """Sizes are those of the forward convolution, whichever pass failed."""

    op: ClassVar[str] = "conv"
    noun: ClassVar[str] = "convolution"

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

    @property
    def rank(self) -> int | None:
        """Return the number of spatial axes."""
        return next((len(sizes) for name in PER_AXIS if isinstance(sizes := getattr(self, name), tuple)), None)

    def described(self) -> dict[str, Any]:
        """Return an item of `operations` in report.json."""
        present = {name: getattr(self, name) for name in _WHERE_PRESENT if getattr(self, name) is not None}
        return {"op": "conv", "pass": self.direction, **{name: getattr(self, name) for name in _ALWAYS}, **present}

    @property
    def frameworks(self) -> tuple[str, ...]:
        is_xlas_own = (
            self.input_dilation or self.kernel_reversed or self.batch_groups or self.scale or self.side_input_scale
        )
        if is_xlas_own or (self.rank or 0) > 3:
            return ("jax",) if self.framework == "jax" else ()
        return ("torch", "jax", *(["tensorflow"] if self.rank != 1 else []))

    def not_rebuilt(self, framework: str) -> tuple[str, ...]:
        lost = {"the precision": self.precision, "the result's dtype": self.out_dtype}
        return (*self.left_out, *(name for name, value in lost.items() if value and framework != "jax"))

    @property
    def assumptions(self) -> str:
        return completed(self).assumptions

    def programs(self, framework: str) -> list[Program]:
        return programs(completed(self), framework)

    def with_shapes(self, x: Shape | None, w: Shape | None, y: Shape | None) -> LoggedConvolution:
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

    def sound(self) -> LoggedConvolution:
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


def paired(low: Shape | None, high: Shape | None) -> Padding | None:
    return tuple(zip(low, high)) if low and high and len(low) == len(high) else None
