"""Batch normalisation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from minrepro.frameworks.tensorflow.calls import RAW
from minrepro.logs.operations.base import Builder, Operation, keywords, options
from minrepro.model.program import Program
from minrepro.model.strides import Shape, channels_last_order, dense_strides


@dataclass(frozen=True)
class BatchNorm(Operation):
    """`input_shape` is in the order in which the log has it."""

    op: ClassVar[str] = "batch_norm"
    noun: ClassVar[str] = "batch norm"
    assumed: ClassVar[dict[str, Any]] = {"direction": "backward", "dtype": "float32", "input_shape": (2, 8, 8, 8)}

    direction: str | None = None
    dtype: str | None = None
    input_shape: Shape | None = None
    channels_first: bool | None = None
    training: bool = True

    @property
    def frameworks(self) -> tuple[str, ...]:
        return "tensorflow", "torch"  # XLA does not use cuDNN's

    def sound(self) -> BatchNorm:
        is_sound = self.input_shape and len(self.input_shape) in (4, 5) and min(self.input_shape) >= 0
        return self if is_sound else replace(self, input_shape=None)

    @property
    def _orders(self) -> list[bool]:
        """Return whether the channels come first. If the log does not say, a square image is the likelier way."""
        shape = self.value("input_shape")
        likely = shape[-1] == shape[-2] and shape[1] != shape[2]
        return [likely, not likely] if self.channels_first is None else [self.channels_first]

    @property
    def assumptions(self) -> str:
        layout = f"channels {'first' if self._orders[0] else 'last'}" if self.channels_first is None else ""
        return ", ".join(filter(None, (super().assumptions, layout)))

    def _program(self, framework: str, channels_first: bool) -> Program:
        build, shape, is_backward = (
            Builder(self.value("dtype")),
            self.value("input_shape"),
            self.value("direction") == "backward",
        )
        stats = build.tensor((shape[1 if channels_first else -1],), "float32")
        if framework == "torch":
            logical = shape if channels_first else (shape[0], shape[-1], *shape[1:-1])
            x = build.tensor(
                logical, strides=None if channels_first else dense_strides(logical, channels_last_order(len(shape)))
            )
            # Without a weight and a bias, PyTorch does not use cuDNN.
            named = options(
                weight=(build.input(stats), None), bias=(build.input(stats), None), training=(self.training, False)
            )
            operands = {
                "input": build.input(x, is_backward),
                "running_mean": build.input(stats),
                "running_var": build.input(stats),
            }
            build.call("torch.nn.functional.batch_norm", replace(x, requires_grad=is_backward), *named, **operands)
            return build.torch_program(is_backward)
        x, spatial = build.tensor(shape), "DHW"[5 - len(shape) :]
        image, each = build.input(x), build.input(stats)
        named = options(
            data_format=(f"NC{spatial}" if channels_first else f"N{spatial}C", "NHWC"),
            is_training=(self.training, True),
        )
        given = keywords(x=image, scale=each, offset=each, mean=each, variance=each)
        y, *spaces = build.call_for_several(
            f"{RAW}FusedBatchNormV3", {0: x, 3: stats, 4: stats, 5: stats}, *given, *named
        )
        if is_backward:
            reserved = {f"reserve_space_{number}": space for number, space in enumerate(spaces, 1)}
            given = keywords(y_backprop=y, x=image, scale=each, **reserved)
            build.call_for_several(f"{RAW}FusedBatchNormGradV3", {0: x}, *given, *named)
        return build.program()

    def programs(self, framework: str) -> list[Program]:
        return [self._program(framework, channels_first) for channels_first in self._orders]
