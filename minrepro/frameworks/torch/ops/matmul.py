"""PyTorch's matrix products."""

from __future__ import annotations

from dataclasses import replace

from minrepro.frameworks.building import Builder, Usage, options
from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.matrices import Labels, MatrixBinding, lost_cast, stored_shape
from minrepro.frameworks.torch.ops import FUNCTIONAL, finished
from minrepro.model.literals import Ref, Symbol
from minrepro.model.program import Arg, Program
from minrepro.model.strides import dense_strides
from minrepro.model.tensor import Tensor, Values
from minrepro.ops.base import OUTPUT
from minrepro.ops.matmul import A, B, Matmul

_BIAS_FIRST = ("addmm", "baddbmm")
_USUAL_RESULTS = {"_int_mm": "int32"}


def _last(count: int, *labels: str) -> Labels:
    """Return the labels of an operand with this many axes. Those before the given ones are the batch."""
    return (*["batch"] * count, *labels)[len(labels) :]


def _is_column_major(tensor: Tensor | None) -> bool:
    if tensor is None or tensor.strides is None or tensor.rank < 2:
        return False
    return tensor.strides[-1] > tensor.strides[-2] and min(tensor.shape[-2:]) > 1


def _transposed(tensor: Tensor) -> Tensor:
    shape, strides = tensor.shape, tensor.strides or dense_strides(tensor.shape)
    return replace(tensor, shape=(*shape[:-2], shape[-1], shape[-2]), strides=(*strides[:-2], strides[-1], strides[-2]))


class TorchMatmul(MatrixBinding):
    """The functions name their operands in many ways, so those are told by their places."""

    targets = frozenset(("matmul", "__matmul__", "mm", "bmm", "linear", *_BIAS_FIRST, "_int_mm", "_scaled_mm"))
    relatives = frozenset(
        (
            *("__rmatmul__", "linalg_matmul", "addbmm", "_addmm_activation", "mkldnn_linear"),
            *("_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"),
            *("_weight_int4pack_mm", "_weight_int8pack_mm"),
        )
    )

    def labels(self, view: CallView) -> dict[str, Labels]:
        names = [arg.name for arg in view.call.args if isinstance(arg.value, Ref) and arg.name]
        if view.call.name in _BIAS_FIRST:
            names = [*names[1:], *names[:1]]
        if len(names) < 2 or len(names) != len(view.call.operands):
            raise NoRule
        first, second, *others = names
        ranks = {name: len(view.shape(name)) for name in names}
        if view.call.name == "linear":
            factors = {first: ("rows",) * (ranks[first] - 1) + ("inner",), second: ("columns", "inner")}
        else:
            second_labels = ("inner",) if ranks[second] == 1 else _last(ranks[second], "inner", "columns")
            factors = {first: _last(ranks[first], "rows", "inner"), second: second_labels}
        if not ranks[first] or not ranks[second]:
            raise NoRule
        return {**factors, **{name: _last(ranks[name], "rows", "columns") for name in others}}

    def with_flags(self, view: CallView, op: Matmul) -> Matmul:
        first, second, *_ = self.labels(view)
        wanted = view.call.get("out_dtype")
        return replace(
            op,
            transpose_a=_is_column_major(view.tensor(first)),
            transpose_b=_is_column_major(view.tensor(second)) != (view.call.name == "linear"),
            bias=view.has("bias") or view.call.name in _BIAS_FIRST,
            out_dtype=wanted.name.removeprefix("torch.")
            if isinstance(wanted, Symbol)
            else _USUAL_RESULTS.get(view.call.name),
        )

    def transposed(self, view: CallView, name: str) -> Program | None:
        tensor = view.tensor(name)
        if tensor is None:
            return None
        *batch, rows, columns = range(tensor.rank)
        order = None if _is_column_major(tensor) else (*batch, columns, rows)
        return view.with_tensors(**{name: replace(tensor, strides=dense_strides(tensor.shape, order))})

    def not_rebuilt(self, op: Matmul, usage: Usage) -> list[str]:
        return lost_cast(op)

    def build(self, op: Matmul, usage: Usage) -> Program:
        build = Builder(op.dtype)
        out = build.tensor(stored_shape(op, OUTPUT), op.out_dtype)
        a, b = (_stored(build, op, usage, role) for role in (A, B))
        is_linear = op.bias and op.transpose_b and a.rank == 2 and a.item_bytes > 1
        x = build.input(_transposed(a) if op.transpose_a else a)
        w = build.input(_transposed(b) if op.transpose_b and not is_linear else b)
        bias = build.input(out.resized((op.columns,))) if op.bias else None
        if op.dtype == "int8":
            y = build.call("torch._int_mm", out, input=x, mat2=w)
        elif op.dtype.startswith("float8"):
            scale = build.input(replace(build.tensor((), "float32"), values=Values("ones")))
            named = options(bias=(bias, None), out_dtype=(Symbol(f"torch.{op.out_dtype or 'bfloat16'}"), None))
            y = build.call("torch._scaled_mm", out, *named, input=x, mat2=w, scale_a=scale, scale_b=scale)
        elif is_linear:
            y = build.call(f"{FUNCTIONAL}linear", out, Arg("bias", bias, optional=True), input=x, weight=w)
        elif bias is not None:
            y = build.call("torch.addmm" if a.rank == 2 else "torch.baddbmm", out, bias=bias, input=x, mat2=w)
        else:
            y = build.call("torch.matmul", out, input=x, other=w)
        if usage.activation:
            build.call(FUNCTIONAL + usage.activation, out, input=y)
        return finished(build, usage)


def _stored(build: Builder, op: Matmul, usage: Usage, role: str) -> Tensor:
    """Return an operand as it is stored, with the gaps that its rows have."""
    shape = stored_shape(op, role)
    row = max(usage.row_strides.get(role, 0), shape[-1])
    return build.tensor(shape, strides=(row * shape[-2], row, 1)[-len(shape) :])


BINDING = TorchMatmul()
