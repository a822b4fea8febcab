"""TensorFlow's matrix products."""

from __future__ import annotations

from dataclasses import replace

from minrepro.frameworks.building import Builder, Usage, keywords, options
from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.matrices import Labels, MatrixBinding, lost_cast, lost_gaps, stored_shape
from minrepro.frameworks.tensorflow.ops import ADDERS, names_of
from minrepro.model.program import Program
from minrepro.ops.base import OUTPUT
from minrepro.ops.matmul import A, B, Matmul


def _transposes(view: CallView) -> tuple[bool, bool]:
    get = view.call.get
    return bool(get("transpose_a") or get("adj_x")), bool(get("transpose_b") or get("adj_y"))


class TensorFlowMatmul(MatrixBinding):
    """Both operands are matrices, or batches of them."""

    targets = names_of("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
    relatives = frozenset(("SparseMatMul", "QuantizedMatMul"))
    adders = ADDERS

    def labels(self, view: CallView) -> dict[str, Labels]:
        names = (view.named("a", "x"), view.named("b", "y"))
        labels = {}
        for name, matrix, is_transposed in zip(names, (("rows", "inner"), ("inner", "columns")), _transposes(view)):
            batch_axes = len(view.shape(name)) - 2
            if batch_axes < 0:
                raise NoRule
            labels[name] = ("batch",) * batch_axes + (matrix[::-1] if is_transposed else matrix)
        return labels

    def with_flags(self, view: CallView, op: Matmul) -> Matmul:
        transpose_a, transpose_b = _transposes(view)
        return replace(op, transpose_a=transpose_a, transpose_b=transpose_b)

    def transposed(self, view: CallView, name: str) -> Program | None:
        index, tensor = list(self.labels(view)).index(name), view.tensor(name)
        if tensor is None:
            return None
        flag = (("adj_x", "adj_y") if view.call.name.startswith("Batch") else ("transpose_a", "transpose_b"))[index]
        flipped = view.with_options(**{flag: (not _transposes(view)[index], False)})
        *batch, first, second = tensor.shape
        return flipped.with_tensors(**{name: tensor.resized((*batch, second, first))})

    def can_build(self, op: Matmul, usage: Usage) -> bool:
        return not op.dtype.startswith(("int8", "float8"))

    def not_rebuilt(self, op: Matmul, usage: Usage) -> list[str]:
        return [*lost_gaps(op, usage), *lost_cast(op)]

    def build(self, op: Matmul, usage: Usage) -> Program:
        build = Builder(op.dtype)
        out = build.tensor(stored_shape(op, OUTPUT))
        x, w = (build.input(build.tensor(stored_shape(op, role))) for role in (A, B))
        named = options(transpose_a=(op.transpose_a, False), transpose_b=(op.transpose_b, False))
        y = build.call("tf.matmul", out, *named, a=x, b=w)
        if op.bias:
            y = build.call("tf.nn.bias_add", out, *keywords(value=y, bias=build.input(out.resized((op.columns,)))))
        if usage.activation:
            build.call(f"tf.nn.{usage.activation}", out, features=y)
        return build.program("function") if op.bias else build.program()  # only a graph fuses the bias


BINDING = TensorFlowMatmul()
