"""Which sizes of JAX's ops are coupled, and which of them have a simpler form."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.convolution import Convolution, convolution_parameters
from minrepro.frameworks.jax.lift import spatial_letters
from minrepro.model.literals import Value, leaves
from minrepro.model.program import Program
from minrepro.model.size_parameters import SizeParameters, Sizes
from minrepro.model.strides import Shape


def _usual_layouts(count: int) -> tuple[str, str]:
    return f"NC{spatial_letters(count)}", f"OI{spatial_letters(count)}"


def _layouts(view: CallView) -> tuple[str, str]:
    usual = _usual_layouts(len(view.shape("lhs")) - 2)
    match view.call.get("dimension_numbers", (*usual, "")):
        case (str(lhs), str(rhs), _) if (sorted(lhs), sorted(rhs)) == tuple(map(sorted, usual)):
            return lhs, rhs
    raise NoRule


def _reordered(shape: Shape, source: str, target: str) -> Shape:
    if len(shape) != len(source):
        raise NoRule
    return tuple(shape[source.index(letter)] for letter in target)


def _geometry(view: CallView) -> Convolution:
    count, layouts = len(view.shape("lhs")) - 2, _layouts(view)
    x, w = (
        _reordered(view.shape(n), have, want) for n, have, want in zip(("lhs", "rhs"), layouts, _usual_layouts(count))
    )
    groups = view.integer("feature_group_count", 1)
    padding = tuple(pad for pad in leaves(view.call.get("padding")) if isinstance(pad, int))
    if view.integer("batch_group_count", 1) != 1 or len(padding) != 2 * count or x[1] != w[1] * groups or not groups:
        raise NoRule
    strides, dilation = view.integers("window_strides", count), view.integers("rhs_dilation", count, 1)
    return Convolution(x[0], groups, w[1], w[0] // groups, x[2:], w[2:], strides, padding[::2], padding[1::2], dilation)


def _with_geometry(view: CallView, conv: Convolution, layouts: tuple[str, str], **more: Value) -> Program | None:
    usual = _usual_layouts(len(conv.size))
    return view.changed(
        lhs=_reordered((conv.batch, conv.in_channels, *conv.size), usual[0], layouts[0]),
        rhs=_reordered((conv.out_channels, conv.in_per_group, *conv.kernel), usual[1], layouts[1]),
        window_strides=conv.stride,
        padding=tuple(zip(conv.low, conv.high)),
        rhs_dilation=conv.dilation,
        feature_group_count=conv.groups,
        **more,
    )


def with_defaults(program: Program) -> Program:
    call = program.calls[0]
    if call.name != "conv_general_dilated":
        return program
    axes = program.tensors[call.operands[0]].rank - 2
    defaults: dict[str, Value] = {"rhs_dilation": (1,) * axes, "feature_group_count": 1}
    return program.with_call(0, call.with_defaults(defaults))


def _plainer_convolutions(view: CallView) -> Iterator[Program | None]:
    conv, count = _geometry(view), len(view.shape("lhs")) - 2
    plain = CallView(view.program.with_call(view.index, view.call.without("dimension_numbers")), view.index)
    yield _with_geometry(plain, conv, _usual_layouts(count))
    spread = view.integers("lhs_dilation", count, 1)
    for axis in range(count if count > 1 else 0):
        thinner = conv.without_axis(axis)
        yield _with_geometry(plain, thinner, _usual_layouts(count - 1), lhs_dilation=spread[:axis] + spread[axis + 1 :])


def _dot_labels(view: CallView) -> tuple[list[str], list[str]]:
    lhs = [f"rows {axis}" for axis in range(len(view.shape("lhs")))]
    rhs = [f"columns {axis}" for axis in range(len(view.shape("rhs")))]
    numbers = view.call.get("dimension_numbers")
    for label, pair in zip(("inner size", "batch"), numbers if isinstance(numbers, tuple) else ()):
        axes = [axis for axis in leaves(pair) if isinstance(axis, int)]
        for number, (left, right) in enumerate(zip(axes, axes[len(axes) // 2 :])):
            if left >= len(lhs) or right >= len(rhs):
                raise NoRule
            lhs[left] = rhs[right] = f"{label} {number}"
    return lhs, rhs


def _plainer_dots(view: CallView) -> Iterator[Program | None]:
    """Yield any contraction as a product of vectors, of matrices, or of batches of matrices."""
    lhs, rhs = _dot_labels(view)
    sizes = {**dict(zip(rhs, view.shape("rhs"))), **dict(zip(lhs, view.shape("lhs")))}
    b, m, k, n = (math.prod(size for label, size in sizes.items() if label[0] == letter) for letter in "bric")
    right_k = math.prod(size for label, size in zip(rhs, view.shape("rhs")) if label[0] == "i")
    yield view.changed(lhs=(k,), rhs=(right_k,), dimension_numbers=(((0,), (0,)), ((), ())))
    yield view.changed(lhs=(m, k), rhs=(right_k, n), dimension_numbers=(((1,), (0,)), ((), ())))
    yield view.changed(lhs=(b, m, k), rhs=(b, right_k, n), dimension_numbers=(((2,), (1,)), ((0,), (0,))))


def lstm_parameters(view: CallView) -> SizeParameters:
    if len(x := view.shape("x")) != 3:
        raise NoRule
    directions = 2 if view.call.get("bidirectional") else 1

    def build(new: Sizes) -> Program | None:
        inputs, hidden, layers = new["input size"], new["hidden size"], new["layers"]
        weights = directions * 4 * hidden * (inputs + (layers - 1) * directions * hidden + layers * (hidden + 2))
        state = (directions * layers, new["batch"], hidden)
        shapes = {"x": (new["batch"], new["length"], inputs), "h": state, "c": state, "lengths": (new["batch"],)}
        return view.changed(**shapes, weights=(weights,), input_size=inputs, hidden_size=hidden, num_layers=layers)

    sizes = {"hidden size": view.integer("hidden_size"), "layers": view.integer("num_layers")}
    return SizeParameters({**dict(zip(("batch", "length", "input size"), x)), **sizes}, build)


def _attention(view: CallView) -> Iterator[SizeParameters]:
    # Self-attention first: equal lengths let one array serve for all three.
    is_square = view.shape("query")[1:2] == view.shape("key")[1:2]
    lengths = [("query length", "key length")]
    if is_square:
        lengths.insert(0, ("length", "length"))
    for rows, columns in lengths:
        yield view.labelled(
            {
                "query": ("batch", rows, "heads", "head size"),
                **dict.fromkeys(("key", "value"), ("batch", columns, "heads", "head size")),
                **dict.fromkeys(("mask", "bias"), ("batch", "heads", rows, columns)),
                **dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), ("batch",)),
            }
        )


def size_parameters(view: CallView) -> Iterator[SizeParameters]:
    name = view.call.name
    if name == "conv_general_dilated":
        layouts = _layouts(view)
        is_transposed = view.call.get("lhs_dilation") is not None
        yield from convolution_parameters(
            _geometry(view), lambda conv: _with_geometry(view, conv, layouts), is_transposed
        )
    elif name == "dot_general":
        yield view.labelled(dict(zip(("lhs", "rhs"), _dot_labels(view))))
    elif name == "lstm":
        yield lstm_parameters(view)
    elif name == "dot_product_attention":
        yield from _attention(view)


def rewrites(view: CallView) -> Iterator[Program | None]:
    call = view.call
    if call.name == "conv_general_dilated":
        yield from _plainer_convolutions(view)
    elif call.name == "dot_general":
        yield from _plainer_dots(view)
    elif call.name == "reduce_window" and isinstance(padding := call.get("padding"), tuple):
        yield view.program.with_call(view.index, call.with_values(padding=((0, 0),) * len(padding)))
        yield view.program.with_call(view.index, replace(call, args=call.args[:4]))
