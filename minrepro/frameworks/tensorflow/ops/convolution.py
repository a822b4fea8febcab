"""TensorFlow's convolutions and their gradients, in either spelling and either data format."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.binding import Binding, Slot
from minrepro.frameworks.building import Builder, Usage, keywords, laid_out, options
from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.domains import Departure, positive, ranks
from minrepro.frameworks.tensorflow.calls import RAW
from minrepro.frameworks.tensorflow.lift import public
from minrepro.frameworks.tensorflow.ops import (
    ADDERS,
    image_order,
    names_of,
    own_sizes,
    spatial_attribute,
    wanted_order,
)
from minrepro.model.literals import Ref, Value
from minrepro.model.program import Program
from minrepro.model.strides import Shape
from minrepro.model.tensor import Tensor
from minrepro.ops.base import OUTPUT
from minrepro.ops.convolution import Convolution
from minrepro.ops.windows import NO_ROOM, Padding

_PASSES = ("", "BackpropInput", "BackpropFilter")
_DEPTHWISE = names_of(*(f"DepthwiseConv2dNative{each}" for each in _PASSES))


def _rank(view: CallView) -> int:
    return 5 if "3d" in view.call.name.lower() else 4


def _filter_order(rank: int) -> Shape:
    return (*range(2, rank), 1, 0)


def _name_of(view: CallView, operand: str) -> str:
    """A gradient op takes the sizes of the tensor that it computes, in place of the tensor."""
    if view.has(f"{operand}_sizes"):
        raise NoRule
    return view.named(operand, f"{operand}_sizes")


def _padding(view: CallView, order: Shape) -> Padding:
    if view.call.get("padding") == "VALID":
        return ((0, 0),) * (len(order) - 2)
    if view.call.get("padding") != "EXPLICIT":
        raise NoRule
    pads = view.integers("explicit_paddings", 2 * len(order))
    return tuple(zip(own_sizes(pads[::2], order)[2:], own_sizes(pads[1::2], order)[2:]))


def _explicit_paddings(op: Convolution, order: Shape) -> Shape:
    pads = ((0, 0), (0, 0), *op.pads)
    return tuple(pad for axis in order for pad in pads[axis])


class TensorFlowConvolution(Binding[Convolution]):
    """A depthwise filter has the input's channels, and then the outputs of each."""

    op_type = Convolution
    targets = _DEPTHWISE | names_of(
        *(f"Conv2D{each}" for each in _PASSES), "Conv3D", "Conv3DBackpropInputV2", "Conv3DBackpropFilterV2"
    )
    relatives = frozenset(
        (
            *("Conv", "Conv2DBackpropInputV2", "Conv2DBackpropFilterV2", "Conv3DBackpropInput", "Conv3DBackpropFilter"),
            *("FusedPadConv2D", "FusedResizeAndPadConv2D"),
        )
    )
    tolerated = frozenset((NO_ROOM,))

    def _filter(self, view: CallView) -> Shape:
        """Return the shape of the weight, in the family's order."""
        stored = view.sizes(_name_of(view, "filter"))
        outputs, inputs, *kernel = own_sizes(stored, _filter_order(_rank(view)))
        return (inputs * outputs, 1, *kernel) if view.call.name in _DEPTHWISE else (outputs, inputs, *kernel)

    def read(self, view: CallView) -> Convolution:
        order, w = image_order(view, _rank(view)), self._filter(view)
        x = own_sizes(view.sizes(_name_of(view, "input")), order)
        if min(*x, *w) < 1:
            raise NoRule
        is_depthwise = view.call.name in _DEPTHWISE
        stored_filter = view.sizes(_name_of(view, "filter")) or ()
        return Convolution(
            dtype=view.dtype(view.named("out_backprop", "input")),
            batch=x[0],
            in_channels=x[1],
            out_channels=w[0],
            groups=stored_filter[-2] if is_depthwise else max(x[1] // w[1], 1),
            input_size=x[2:],
            kernel=w[2:],
            stride=spatial_attribute(view, "strides", order),
            padding="same" if view.call.get("padding") == "SAME" else _padding(view, order),
            dilation=spatial_attribute(view, "dilations", order),
            bias=view.added_input(ADDERS) is not None,
        )

    def slots(self, view: CallView) -> dict[str, Slot]:
        order = image_order(view, _rank(view))
        filters = dict.fromkeys(("filter", "filter_sizes"), Slot("weight", _filter_order(len(order))))
        return {
            **dict.fromkeys(("input", "input_sizes"), Slot("input", order)),
            **filters,
            "out_backprop": Slot(OUTPUT, order),
        }

    def shapes(self, view: CallView, op: Convolution) -> Iterator[tuple[str, Shape]]:
        for role, shape in super().shapes(view, op):
            yield role, self._filter(view) if role == "weight" else shape

    def update(self, view: CallView, op: Convolution) -> Program | None:
        order = image_order(view, _rank(view))
        if view.call.get("padding") == "VALID" and any(map(sum, op.pads)):
            return None
        kernel = laid_out(op.shape("weight"), _filter_order(len(order)))
        if view.call.name in _DEPTHWISE:
            if op.in_channels != op.groups:
                return None
            kernel = (*op.kernel, op.groups, op.out_channels // op.groups)
        image = laid_out(op.shape("input"), order)
        program = view.with_options(dilations=(laid_out((1, 1, *op.dilation), order), 1)).changed(
            **dict.fromkeys(("input", "input_sizes"), image),
            **dict.fromkeys(("filter", "filter_sizes"), kernel),
            out_backprop=laid_out(op.shape(OUTPUT), order),
            strides=laid_out((1, 1, *op.stride), order),
            explicit_paddings=_explicit_paddings(op, order) if view.call.get("padding") == "EXPLICIT" else (),
        )
        if view.call.name == "depthwise_conv2d" and set(op.dilation) != {1}:  # its `dilations` has another form
            return None
        if program is not None and (bias := view.added_input(ADDERS)):  # it may be fused, so it must shrink too
            channels = op.in_channels if view.has("out_backprop") else op.out_channels
            return program.with_inputs({bias: program.inputs[bias].resized((channels,))})
        return program

    def unusual_forms(self, view: CallView) -> Iterator[Departure]:
        """The kernels reject an attribute before they look at any operand."""
        yield from ranks(view, _rank(view), "input", "filter", "out_backprop")
        yield from positive(view, "strides", "dilations")

    def rewrites(self, view: CallView) -> Iterator[Program | None]:
        """Dropping `data_format` alone would change what each axis means, so the axes move with it."""
        if view.call.get("data_format") is not None and not self.violations(view):
            yield self.update(view.with_call(view.call.without("data_format")), self.read(view))

    def can_build(self, op: Convolution, usage: Usage) -> bool:
        is_xlas_own = (
            op.input_dilation or op.batch_groups or usage.reversed_axes or usage.scale or usage.side_input_scale
        )
        return not is_xlas_own and not op.is_transposed and op.rank in (2, 3)

    def not_rebuilt(self, op: Convolution, usage: Usage) -> list[str]:
        lost = {"the precision": op.precision, "the result's dtype": op.out_dtype}
        return [name for name, value in lost.items() if value]

    def build(self, op: Convolution, usage: Usage) -> Program:
        build = Builder(op.dtype)
        order, data_format = wanted_order(usage, op.rank + 2)
        x, y = (build.tensor(laid_out(op.shape(role), order)) for role in ("input", OUTPUT))
        w = build.tensor(laid_out(op.shape("weight"), _filter_order(op.rank + 2)))
        padding = "EXPLICIT" if any(map(any, op.pads)) else "VALID"
        if op.padding == "same":
            padding = "SAME"
        named = options(
            explicit_paddings=(_explicit_paddings(op, order) if padding == "EXPLICIT" else None, None),
            data_format=(data_format, None),
            dilations=(laid_out((1, 1, *op.dilation), order), 1),
        )

        def convolve(suffix: str, result: Tensor, **operands: Value) -> Ref:
            given = keywords(**operands, strides=laid_out((1, 1, *op.stride), order), padding=padding)
            version = "V2" if suffix and op.rank == 3 else ""
            return build.call(f"{RAW}Conv{op.rank}D{suffix}{version}", result, *given, *named)

        if usage.direction in ("forward", None):
            out = convolve("", y, input=build.input(x), filter=build.input(w))
            if op.bias:
                where = options(data_format=(data_format and "NCHW", None))
                out = build.call(
                    "tf.nn.bias_add", y, *where, value=out, bias=build.input(replace(y, shape=op.shape("bias")))
                )
            if usage.activation:
                build.call(f"tf.nn.{usage.activation}", y, features=out)
        if usage.has_gradient("input"):
            convolve("BackpropInput", x, input_sizes=x.shape, filter=build.input(w), out_backprop=build.input(y))
        if usage.has_gradient("weight"):
            convolve("BackpropFilter", w, input=build.input(x), filter_sizes=w.shape, out_backprop=build.input(y))
        # Only a graph fuses a bias into the convolution.
        return public(build.program("function") if op.bias else build.program())


BINDING = TensorFlowConvolution()
