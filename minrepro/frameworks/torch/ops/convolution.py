"""PyTorch's convolutions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.binding import Binding, Slot
from minrepro.frameworks.building import Builder, Usage, options
from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.domains import Departure, positive, ranks
from minrepro.frameworks.torch.ops import FUNCTIONAL, GRADIENT_SLOTS, IMAGE, finished
from minrepro.model.literals import Ref, Value
from minrepro.model.program import Program
from minrepro.ops.base import OUTPUT
from minrepro.ops.convolution import Convolution


def _pads_evenly(op: Convolution) -> bool:
    return all(low == high >= 0 for low, high in op.pads)


class TorchConvolution(Binding[Convolution]):
    """PyTorch pads both ends of an axis alike. Any other padding is a call of its own."""

    op_type = Convolution
    targets = frozenset(
        (
            *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in "123"),
            *("convolution", "_convolution", "convolution_backward"),
            *(f"cudnn_convolution{form}" for form in ("", "_relu", "_add_relu", "_transpose")),
        )
    )
    relatives = frozenset(
        (
            *(
                "conv_tbc",
                "_conv_depthwise2d",
                "conv_depthwise3d",
                "_convolution_mode",
                "convolution_backward_backward",
            ),
            *("_convolution_double_backward", "convolution_overrideable", "_convolution_pointwise", "thnn_conv2d"),
            *(
                "mkldnn_convolution",
                "miopen_convolution",
                "miopen_convolution_transpose",
                "miopen_depthwise_convolution",
            ),
            *("_slow_conv2d", "_slow_conv2d_forward", "slow_conv3d", "slow_conv3d_forward"),
            *(f"slow_conv_{kind}{rank}d" for kind in ("dilated", "transpose") for rank in "23"),
        )
    )

    def read(self, view: CallView) -> Convolution:
        image = view.named(*IMAGE)
        x, w = view.shape(image), view.shape("weight")
        rank, groups = len(w) - 2, view.integer("groups", 1)
        if rank < 1 or len(x) != len(w):
            raise NoRule
        is_transposed = "transpose" in view.call.name or bool(view.call.get("transposed"))
        padding = view.call.get("padding")
        low = (0,) * rank if isinstance(padding, str) else view.integers("padding", rank, 0)
        return Convolution(
            dtype=view.dtype(image),
            batch=x[0],
            in_channels=x[1],
            out_channels=w[1] * groups if is_transposed else w[0],
            groups=groups,
            input_size=x[2:],
            kernel=w[2:],
            stride=view.integers("stride", rank, 1),
            padding="same" if padding == "same" else tuple(zip(low, low)),
            dilation=view.integers("dilation", rank, 1),
            bias=view.has("bias"),
            output_padding=view.integers("output_padding", rank, 0) if is_transposed else None,
        )

    def slots(self, view: CallView) -> dict[str, Slot]:
        operands = {**dict.fromkeys(IMAGE, Slot("input")), "weight": Slot("weight"), "bias": Slot("bias")}
        return {**operands, "z": Slot(OUTPUT), **GRADIENT_SLOTS}  # a fused convolution adds `z`

    def update(self, view: CallView, op: Convolution) -> Program | None:
        if op.padding == "same" and set(op.stride) != {1} and op.stride != self.read(view).stride:
            return None
        padding: Value = tuple(low for low, _ in op.pads)
        if op.padding == "same" or (view.call.get("padding") == "valid" and not any(map(sum, op.pads))):
            padding = view.call.get("padding")
        arguments = {"stride": (op.stride, 1), "padding": (padding, 0), "dilation": (op.dilation, 1)}
        if op.output_padding is not None:
            extra = tuple(
                min(pad, max(step, gap) - 1) for pad, step, gap in zip(op.output_padding, op.stride, op.dilation)
            )
            op = replace(op, output_padding=extra)
            arguments["output_padding"] = (extra, 0)
        has_bias_sizes = any(view.sizes("bias_sizes") or ())
        program = self.resized(view, op, **({"bias_sizes": op.shape("bias")} if has_bias_sizes else {}))
        return program and CallView(program, view.index).with_options(**arguments, groups=(op.groups, 1)).program

    def unusual_forms(self, view: CallView) -> Iterator[Departure]:
        yield from positive(view, "groups", "stride", "dilation")
        yield from ranks(view, 3, "weight")
        if len(view.shape(view.named(*IMAGE))) != len(view.shape("weight")):
            yield Departure("it has no batch axis", is_misuse=False)

    def can_build(self, op: Convolution, usage: Usage) -> bool:
        is_xlas_own = (
            op.input_dilation or op.batch_groups or usage.reversed_axes or usage.scale or usage.side_input_scale
        )
        return not is_xlas_own and op.rank <= 3

    def not_rebuilt(self, op: Convolution, usage: Usage) -> list[str]:
        lost = {"the precision": op.precision, "the result's dtype": op.out_dtype}
        return [name for name, value in lost.items() if value]

    def build(self, op: Convolution, usage: Usage) -> Program:
        build = Builder(op.dtype)
        x, w = (
            build.input(build.tensor(op.shape(role), strides=usage.strides.get(role)), usage.has_gradient(role))
            for role in ("input", "weight")
        )
        padding: Value = tuple(low for low, _ in op.pads)
        if op.padding == "same" and set(op.stride) == {1} and not op.is_transposed:
            padding = "same"
        elif not _pads_evenly(op):
            x, padding = _padded(build, x, op), None
        named = options(
            bias=(build.input(build.tensor(op.shape("bias"))) if op.bias else None, None),
            stride=(op.stride, 1),
            padding=(padding, 0),
            output_padding=(op.output_padding, 0),
            dilation=(op.dilation, 1),
            groups=(op.groups, 1),
        )
        out = replace(build.tensor(op.shape(OUTPUT)), requires_grad=usage.is_backward)
        name = f"conv{'_transpose' if op.is_transposed else ''}{op.rank}d"
        y = build.call(FUNCTIONAL + name, out, *named, input=x, weight=w)
        if usage.activation:
            build.call(FUNCTIONAL + usage.activation, out, input=y)
        return finished(build, usage)


def _padded(build: Builder, x: Ref, op: Convolution) -> Ref:
    size = (max(size + sum(pads), 0) for size, pads in zip(op.input_size, op.pads))
    last_axis_first = tuple(pad for pair in reversed(op.pads) for pad in pair)
    return build.call(f"{FUNCTIONAL}pad", build.tensor((op.batch, op.in_channels, *size)), input=x, pad=last_axis_first)


BINDING = TorchConvolution()
