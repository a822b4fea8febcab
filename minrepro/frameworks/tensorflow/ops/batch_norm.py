"""TensorFlow's fused batch normalisation."""

from __future__ import annotations

from collections.abc import Iterator

from minrepro.frameworks.binding import Binding, Slot
from minrepro.frameworks.building import Builder, Usage, keywords, laid_out, options
from minrepro.frameworks.call_view import CallView
from minrepro.frameworks.domains import Departure, ranks
from minrepro.frameworks.tensorflow.calls import RAW
from minrepro.frameworks.tensorflow.ops import image_order, own_sizes, wanted_order
from minrepro.model.program import Program
from minrepro.ops.base import OUTPUT
from minrepro.ops.batch_norm import PER_CHANNEL, BatchNorm

_PER_CHANNEL = ("scale", "offset", "mean", "variance", "reserve_space_1", "reserve_space_2")


class TensorFlowBatchNorm(Binding[BatchNorm]):
    """While it trains, the mean and the variance may be empty."""

    op_type = BatchNorm
    targets = frozenset(f"FusedBatchNorm{each}{version}" for each in ("", "Grad") for version in ("", "V2", "V3"))

    def read(self, view: CallView) -> BatchNorm:
        stored = view.shape("x")
        shape = own_sizes(stored, image_order(view, max(len(stored), 4)))
        return BatchNorm(dtype=view.dtype("x"), input_shape=shape, training=bool(view.call.get("is_training", True)))

    def slots(self, view: CallView) -> dict[str, Slot]:
        order = image_order(view, len(view.shape("x")))
        per_channel = {name: Slot(PER_CHANNEL) for name in _PER_CHANNEL if view.sizes(name) != (0,)}
        return {"x": Slot("input", order), "y_backprop": Slot(OUTPUT, order), **per_channel}

    def unusual_forms(self, view: CallView) -> Iterator[Departure]:
        yield from ranks(view, 4, "x", "y_backprop")

    def can_build(self, op: BatchNorm, usage: Usage) -> bool:
        return len(op.input_shape) in (4, 5)

    def build(self, op: BatchNorm, usage: Usage) -> Program:
        build, rank = Builder(op.dtype), len(op.input_shape)
        order, data_format = wanted_order(usage, rank)
        x, statistic = build.tensor(laid_out(op.input_shape, order)), build.tensor(op.shape(PER_CHANNEL), "float32")
        image, each = build.input(x), build.input(statistic)
        channels_last = "NDHWC" if rank == 5 else None
        named = options(data_format=(data_format or channels_last, None), is_training=(op.training, True))
        given = keywords(x=image, scale=each, offset=each, mean=each, variance=each)
        results = {0: x, **dict.fromkeys((3, 4, 5), statistic)}
        y, *spaces = build.call_for_several(f"{RAW}FusedBatchNormV3", results, *given, *named)
        if usage.is_backward:
            reserved = {f"reserve_space_{number}": space for number, space in enumerate(spaces, 1)}
            given = keywords(y_backprop=y, x=image, scale=each, **reserved)
            build.call_for_several(f"{RAW}FusedBatchNormGradV3", {0: x}, *given, *named)
        return build.program()


BINDING = TensorFlowBatchNorm()
