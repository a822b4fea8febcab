"""JAX's convolution."""

from __future__ import annotations

import math
from collections.abc import Iterator

from minrepro.frameworks.binding import Binding, Slot
from minrepro.frameworks.building import Builder, Usage, in_own_order, laid_out, options
from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.jax.lift import spatial_letters
from minrepro.frameworks.jax.ops import ADDERS, finished, precision_of, result_dtype
from minrepro.model.literals import Ref, Symbol, leaves
from minrepro.model.program import Program
from minrepro.model.strides import Shape
from minrepro.ops.base import OUTPUT
from minrepro.ops.convolution import Convolution
from minrepro.ops.windows import NO_ROOM

_ROLES = ("input", "weight", OUTPUT)


def _usual_layouts(rank: int) -> tuple[str, str, str]:
    letters = spatial_letters(rank)
    return f"NC{letters}", f"OI{letters}", f"NC{letters}"


def _orders(view: CallView) -> dict[str, Shape]:
    """Return the order of the axes of both operands and of the result."""
    usual = _usual_layouts(len(view.shape("lhs")) - 2)
    layouts = view.call.get("dimension_numbers", usual)
    if not isinstance(layouts, tuple) or [sorted(str(each)) for each in layouts] != list(map(sorted, usual)):
        raise NoRule
    return {role: tuple(map(letters.index, str(layout))) for role, layout, letters in zip(_ROLES, layouts, usual)}


def _bias_shape(op: Convolution, order: Shape) -> Shape:
    return laid_out((1, op.out_channels, *(1,) * op.rank), order)


class JaxConvolution(Binding[Convolution]):
    """A transposed convolution is one with a dilated input here, and a bias is a call of its own."""

    op_type = Convolution
    targets = frozenset(("conv_general_dilated",))
    relatives = frozenset(("conv", "conv_transpose", "convolve"))
    tolerated = frozenset((NO_ROOM,))

    def _bias(self, view: CallView, out_channels: int) -> str | None:
        name = view.added_input(ADDERS)
        if name is None:
            return None
        shape, order = view.program.inputs[name].shape, _orders(view)[OUTPUT]
        is_per_channel = len(shape) == len(order) and shape[order.index(1)] == math.prod(shape) == out_channels
        return name if is_per_channel else None

    def read(self, view: CallView) -> Convolution:
        orders, rank = _orders(view), len(view.shape("lhs")) - 2
        padding = tuple(pad for pad in leaves(view.call.get("padding")) if isinstance(pad, int))
        if rank < 0 or len(view.shape("rhs")) != rank + 2 or len(padding) != 2 * rank:
            raise NoRule
        x, w = in_own_order(view.shape("lhs"), orders["input"]), in_own_order(view.shape("rhs"), orders["weight"])
        batch_groups = view.integer("batch_group_count", 1)
        is_spread = view.call.get("lhs_dilation") is not None
        return Convolution(
            dtype=view.dtype("lhs"),
            batch=x[0],
            in_channels=x[1],
            out_channels=w[0],
            groups=view.integer("feature_group_count", 1),
            input_size=x[2:],
            kernel=w[2:],
            stride=view.integers("window_strides", rank),
            padding=tuple(zip(padding[::2], padding[1::2])),
            dilation=view.integers("rhs_dilation", rank, 1),
            bias=self._bias(view, w[0]) is not None,
            input_dilation=view.integers("lhs_dilation", rank) if is_spread else None,
            batch_groups=batch_groups if batch_groups > 1 else None,
            out_dtype=result_dtype(view),
            precision=precision_of(view),
        )

    def slots(self, view: CallView) -> dict[str, Slot]:
        orders = _orders(view)
        return {"lhs": Slot("input", orders["input"]), "rhs": Slot("weight", orders["weight"])}

    def has_a_dial_for_each_axis(self, view: CallView) -> bool:
        return self.read(view).batch_groups is None

    def _with_window(self, view: CallView, op: Convolution) -> Program:
        changed = view.with_call(view.call.with_values(window_strides=op.stride, padding=op.pads))
        return changed.with_options(
            lhs_dilation=(op.input_dilation, 1), rhs_dilation=(op.dilation, 1), feature_group_count=(op.groups, 1)
        ).program

    def update(self, view: CallView, op: Convolution) -> Program | None:
        if op.batch % (op.batch_groups or 1) or op.out_channels % (op.batch_groups or 1):
            return None
        program = self.resized(view, op)
        if program is None:
            return None
        if bias := self._bias(view, self.read(view).out_channels):
            program = program.with_inputs({bias: program.inputs[bias].resized(_bias_shape(op, _orders(view)[OUTPUT]))})
        return self._with_window(CallView(program, view.index), op)

    def rewrites(self, view: CallView) -> Iterator[Program | None]:
        """Yield the call in the usual layout, and then also without each of its spatial axes."""
        op = self.read(view)
        if self.violations(view) or op.batch_groups:
            return
        plain = view.with_call(view.call.without("dimension_numbers"))
        thinner = [op.without_axis(axis) for axis in range(op.rank) if op.rank > 1]
        for each in (op, *thinner):
            program = plain.changed(lhs=each.shape("input"), rhs=each.shape("weight"))
            yield program and self._with_window(CallView(program, view.index), each)

    def can_build(self, op: Convolution, usage: Usage) -> bool:
        return not op.is_transposed

    def spellings(self, op: Convolution, usage: Usage) -> list[Program]:
        """XLA may simplify the constant gradient of a sum, so a second spelling has the gradient as an input."""
        if not usage.is_backward:
            return [self.build(op, usage)]
        return [self.build(op, usage), _built(op, usage, has_dense_gradient=True)]

    def build(self, op: Convolution, usage: Usage) -> Program:
        return _built(op, usage, has_dense_gradient=False)


def _convolved(build: Builder, op: Convolution, usage: Usage, orders: dict[str, Shape]) -> Ref:
    x, kernel, out = (build.tensor(laid_out(op.shape(role), orders[role])) for role in _ROLES)
    out = build.tensor(out.shape, op.out_dtype)
    lhs, rhs = build.input(x, usage.has_gradient("input")), build.input(kernel, usage.has_gradient("weight"))
    if usage.reversed_axes:  # XLA folds this into the window
        axes = tuple(orders["weight"].index(axis + 2) for axis in usage.reversed_axes)
        rhs = build.call("jax.lax.rev", kernel, rhs=rhs, dimensions=axes)
    usual = _usual_layouts(op.rank)
    layouts = tuple("".join(letters[axis] for axis in orders[role]) for role, letters in zip(_ROLES, usual))
    named = options(
        lhs_dilation=(op.input_dilation, 1),
        rhs_dilation=(op.dilation, 1),
        feature_group_count=(op.groups, 1),
        batch_group_count=(op.batch_groups, 1),
        precision=(op.precision, None),
        dimension_numbers=(layouts, usual),
        preferred_element_type=(Symbol(f"jnp.{out.dtype}"), Symbol(f"jnp.{op.dtype}")),
    )
    target = "jax.lax.conv_general_dilated"
    return build.call(target, out, *named, lhs=lhs, rhs=rhs, window_strides=op.stride, padding=op.pads)


def _built(op: Convolution, usage: Usage, has_dense_gradient: bool) -> Program:
    build = Builder(op.dtype)
    orders = {role: usage.orders.get(role) or tuple(range(op.rank + 2)) for role in _ROLES}
    out = build.tensor(laid_out(op.shape(OUTPUT), orders[OUTPUT]), op.out_dtype)
    y = _convolved(build, op, usage, orders)
    if usage.scale is not None:
        y = build.call("jax.lax.mul", out, x=y, y=usage.scale)
    if op.bias:
        y = build.call("jax.lax.add", out, x=y, bias=build.input(out.resized(_bias_shape(op, orders[OUTPUT]))))
    if usage.side_input_scale is not None:
        side = build.call("jax.lax.mul", out, x=build.input(out), y=usage.side_input_scale)
        y = build.call("jax.lax.add", out, x=y, y=side)
    if usage.activation:
        y = build.call(f"jax.nn.{usage.activation}", out, x=y)
    if has_dense_gradient:
        build.call("jax.lax.mul", out, x=y, gradient=build.input(out))
    return finished(build, usage)


BINDING = JaxConvolution()
