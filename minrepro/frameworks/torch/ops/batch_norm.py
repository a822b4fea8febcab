"""PyTorch's batch normalisation."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.binding import Binding, Slot
from minrepro.frameworks.building import Builder, Usage, options
from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.domains import Departure, ranks
from minrepro.frameworks.torch.ops import FUNCTIONAL, GRADIENT_SLOTS, finished
from minrepro.model.program import Program
from minrepro.model.strides import dense_strides
from minrepro.ops.batch_norm import PER_CHANNEL, BatchNorm

_PER_CHANNEL = ("weight", "bias", "running_mean", "running_var")
_KERNELS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")


class TorchBatchNorm(Binding[BatchNorm]):
    """The channels are always the second axis. A channels-last layout is a matter of strides."""

    op_type = BatchNorm
    targets = frozenset(("batch_norm", *_KERNELS, *(f"{kernel}_backward" for kernel in _KERNELS)))
    relatives = frozenset(
        (
            *(f"_native_batch_norm_legit{form}" for form in ("", "_functional", "_no_training")),
            *(f"_batch_norm_{form}" for form in ("impl_index", "no_update", "with_update", "with_update_functional")),
            *(f"batch_norm_{step}" for step in ("stats", "elemt", "backward_elemt", "backward_reduce")),
            *("batch_norm_gather_stats_with_counts", "sync_batch_norm", "native_batch_norm_backward_backward"),
        )
    )

    def read(self, view: CallView) -> BatchNorm:
        if len(shape := view.shape("input")) < 2:
            raise NoRule
        return BatchNorm(dtype=view.dtype("input"), input_shape=shape, training=bool(view.call.get("training")))

    def slots(self, view: CallView) -> dict[str, Slot]:
        return {"input": Slot("input"), **dict.fromkeys(_PER_CHANNEL, Slot(PER_CHANNEL)), **GRADIENT_SLOTS}

    def unusual_forms(self, view: CallView) -> Iterator[Departure]:
        yield from ranks(view, 2, "input")

    def rewrites(self, view: CallView) -> Iterator[Program | None]:
        if view.call.name == "batch_norm" and view.has("running_mean"):
            yield view.with_call(view.call.with_values(running_mean=None, running_var=None)).program

    def build(self, op: BatchNorm, usage: Usage) -> Program:
        build = Builder(op.dtype)
        x = build.tensor(op.input_shape, strides=dense_strides(op.input_shape, usage.orders.get("input")))
        each = build.tensor(op.shape(PER_CHANNEL), "float32")
        # Without a weight and a bias, PyTorch does not use cuDNN.
        named = options(weight=(build.input(each), None), bias=(build.input(each), None), training=(op.training, False))
        operands = {"input": build.input(x, usage.is_backward)}
        operands |= {name: build.input(each) for name in ("running_mean", "running_var")}
        build.call(f"{FUNCTIONAL}batch_norm", replace(x, requires_grad=usage.is_backward), *named, **operands)
        return finished(build, usage)


BINDING = TorchBatchNorm()
