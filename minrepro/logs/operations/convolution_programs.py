"""An operation as a Program, spelt as the framework's own lift would spell it, so that its op rules apply."""

from __future__ import annotations

from dataclasses import replace

from minrepro.frameworks.jax.lift import spatial_letters
from minrepro.frameworks.tensorflow.calls import RAW
from minrepro.frameworks.tensorflow.lift import public
from minrepro.logs.operations.base import Builder, keywords, options
from minrepro.logs.operations.convolution_sizes import Completed
from minrepro.model.literals import Ref, Symbol, Value
from minrepro.model.program import Program
from minrepro.model.strides import Shape
from minrepro.model.tensor import Tensor

_F = "torch.nn.functional."


def _laid_out(shape: Shape, labels: str) -> Shape:
    """Reorder a shape from channels first to the order of XLA's letters."""
    return tuple(shape[int(letter) + 2 if letter.isdigit() else letter in "fi"] for letter in labels)


def _layouts(operation: Completed) -> tuple[str, str, str]:
    digits, logged = "0123456789"[: len(operation.conv.size)], operation.logged.layouts
    return logged if logged and len(logged[0]) == len(digits) + 2 else (f"bf{digits}", f"oi{digits}", f"bf{digits}")


def _jax(operation: Completed, dense_gradient: bool) -> Program:
    conv, logged, build, labels = operation.conv, operation.logged, Builder(operation.dtype), _layouts(operation)
    spatial = spatial_letters(len(conv.size))
    letters = str.maketrans("bfoi" + "0123456789"[: len(spatial)], "NCOI" + spatial)
    usual = (f"NC{spatial}", f"OI{spatial}", f"NC{spatial}")
    out = build.tensor(_laid_out(operation.output_shape, labels[2]), logged.out_dtype)
    x = build.input(build.tensor(_laid_out(operation.input_shape, labels[0])), operation.gradients[0])
    w = build.input(kernel := build.tensor(_laid_out(operation.filter_shape, labels[1])), operation.gradients[1])
    if logged.kernel_reversed:  # XLA folds this into the window
        axes = tuple(
            labels[1].index(str(axis)) for axis, is_reversed in enumerate(logged.kernel_reversed) if is_reversed
        )
        w = build.call("jax.lax.rev", kernel, rhs=w, dimensions=axes)
    y = build.call(
        "jax.lax.conv_general_dilated",
        out,
        *options(
            lhs_dilation=(logged.input_dilation, 1),
            rhs_dilation=(conv.dilation, 1),
            feature_group_count=(conv.groups, 1),
            batch_group_count=(logged.batch_groups, 1),
            precision=(logged.precision, None),
            dimension_numbers=(tuple(label.translate(letters) for label in labels), usual),
            preferred_element_type=(Symbol(f"jnp.{out.dtype}"), Symbol(f"jnp.{operation.dtype}")),
        ),
        lhs=x,
        rhs=w,
        window_strides=conv.stride,
        padding=tuple(zip(conv.low, conv.high)),
    )
    if logged.scale is not None:
        y = build.call("jax.lax.mul", out, x=y, y=logged.scale)
    if logged.bias:
        shape = _laid_out((1, operation.output_shape[1], *(1,) * len(spatial)), labels[2])
        y = build.call("jax.lax.add", out, x=y, bias=build.input(out.resized(shape)))
    if logged.side_input_scale is not None:
        side = build.call("jax.lax.mul", out, x=build.input(out), y=logged.side_input_scale)
        y = build.call("jax.lax.add", out, x=y, y=side)
    if logged.activation:
        y = build.call(f"jax.nn.{logged.activation}", out, x=y)
    if dense_gradient and any(operation.gradients):
        build.call("jax.lax.mul", out, x=y, gradient=build.input(out))
    return build.program("jit", *(["grad"] if any(operation.gradients) else []))


def _torch(operation: Completed) -> Program:
    conv, logged, build = operation.conv, operation.logged, Builder(operation.dtype)
    x = build.input(build.tensor(operation.input_shape, strides=logged.input_strides), operation.gradients[0])
    w = build.input(build.tensor(operation.filter_shape, strides=logged.filter_strides), operation.gradients[1])
    is_even = conv.low == conv.high and min(conv.low) >= 0
    if not is_even:
        size = (max(sum(parts), 0) for parts in zip(conv.size, conv.low, conv.high))
        pads = tuple(pad for pair in reversed(list(zip(conv.low, conv.high))) for pad in pair)
        x = build.call(f"{_F}pad", build.tensor((*operation.input_shape[:2], *size)), input=x, pad=pads)
    out = replace(build.tensor(operation.output_shape), requires_grad=any(operation.gradients))
    named = options(
        bias=(build.input(build.tensor(operation.filter_shape[:1])) if logged.bias else None, None),
        stride=(conv.stride, 1),
        padding=(conv.low if is_even else None, 0),
        dilation=(conv.dilation, 1),
        groups=(conv.groups, 1),
    )
    y = build.call(f"{_F}conv{len(conv.size)}d", out, *named, input=x, weight=w)
    if logged.activation:
        build.call(_F + logged.activation, out, input=y)
    return build.torch_program(any(operation.gradients), **logged.settings)


def _tensorflow(operation: Completed) -> Program:
    conv, logged, build, labels = operation.conv, operation.logged, Builder(operation.dtype), _layouts(operation)[0]
    rank = len(conv.size)
    x, y = (build.tensor(_laid_out(shape, labels)) for shape in (operation.input_shape, operation.output_shape))
    w = build.tensor(_laid_out(operation.filter_shape, "012"[:rank] + "io"))
    data_format = f"NC{spatial_letters(rank)}" if labels.startswith("bf") else None
    pads = tuple(zip(_laid_out((0, 0, *conv.low), labels), _laid_out((0, 0, *conv.high), labels)))
    padding = "SAME" if logged.padding == "same" else "EXPLICIT" if any(conv.low + conv.high) else "VALID"
    named = options(
        explicit_paddings=(sum(pads, ()) if padding == "EXPLICIT" else None, None),
        data_format=(data_format, None),
        dilations=(_laid_out((1, 1, *conv.dilation), labels), 1),
    )

    def convolve(suffix: str, result: Tensor, **operands: Value) -> Ref:
        given = {**operands, "strides": _laid_out((1, 1, *conv.stride), labels), "padding": padding}
        return build.call(
            f"{RAW}Conv{rank}D{suffix}{'V2' if suffix and rank == 3 else ''}", result, *keywords(**given), *named
        )

    if logged.direction in ("forward", None) or not any(operation.gradients):
        out = convolve("", y, input=build.input(x), filter=build.input(w))
        if logged.bias:
            bias, where = build.input(build.tensor(operation.filter_shape[:1])), data_format and "NCHW"
            out = build.call("tf.nn.bias_add", y, *options(data_format=(where, None)), value=out, bias=bias)
        if logged.activation:
            build.call(f"tf.nn.{logged.activation}", y, features=out)
    if operation.gradients[0]:
        convolve("BackpropInput", x, input_sizes=x.shape, filter=build.input(w), out_backprop=build.input(y))
    if operation.gradients[1]:
        convolve("BackpropFilter", w, input=build.input(x), filter_sizes=w.shape, out_backprop=build.input(y))
    # Only a graph fuses a bias into the convolution.
    return public(build.program(*(["function"] if logged.bias else [])))


def programs(operation: Completed, framework: str) -> list[Program]:
    """Return the spellings, the plainest first. XLA may simplify the constant gradient of a sum, so one is an input."""
    if framework == "jax":
        return [_jax(operation, dense) for dense in (False, True)[: 1 + any(operation.gradients)]]
    return [_torch(operation) if framework == "torch" else _tensorflow(operation)]
