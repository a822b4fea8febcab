"""JAX's matrix product, which contracts any axes with any others."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.building import Builder, Usage, options
from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.jax.ops import ADDERS, finished, precision_of, result_dtype
from minrepro.frameworks.matrices import Labels, MatrixBinding, lost_gaps, stored_shape
from minrepro.model.literals import Symbol, leaves
from minrepro.model.program import Program
from minrepro.ops.base import OUTPUT
from minrepro.ops.matmul import A, B, Matmul


def _comes_before(labels: Labels, first: str, second: str) -> bool:
    return first in labels and second in labels and labels.index(first) < labels.index(second)


class JaxMatmul(MatrixBinding):
    """An operand is transposed if the contracted axis is not where a plain product has it."""

    targets = frozenset(("dot_general",))
    relatives = frozenset(("dot", "matmul", "ragged_dot", "ragged_dot_general", "scaled_dot", "scaled_matmul"))
    adders = ADDERS

    def labels(self, view: CallView) -> dict[str, Labels]:
        lhs, rhs = ["rows"] * len(view.shape("lhs")), ["columns"] * len(view.shape("rhs"))
        numbers = view.call.get("dimension_numbers")
        if not isinstance(numbers, tuple):
            raise NoRule
        for label, pair in zip(("inner", "batch"), numbers):
            axes = [axis for axis in leaves(pair) if isinstance(axis, int)]
            for left, right in zip(axes, axes[len(axes) // 2 :]):
                if not (0 <= left < len(lhs) and 0 <= right < len(rhs)):
                    raise NoRule
                lhs[left] = rhs[right] = label
        return {"lhs": tuple(lhs), "rhs": tuple(rhs)}

    def with_flags(self, view: CallView, op: Matmul) -> Matmul:
        lhs, rhs = self.labels(view).values()
        return replace(
            op,
            transpose_a=_comes_before(lhs, "inner", "rows"),
            transpose_b=_comes_before(rhs, "columns", "inner"),
            out_dtype=result_dtype(view),
            precision=precision_of(view),
        )

    def transposed(self, view: CallView, name: str) -> Program | None:
        labels, tensor, numbers = self.labels(view)[name], view.tensor(name), view.call.get("dimension_numbers")
        if tensor is None or not isinstance(numbers, tuple) or "inner" not in labels:
            return None
        first, second = (axis for axis, label in enumerate(labels) if label != "batch")
        other = {first: second, second: first}
        shape = tuple(tensor.shape[other.get(axis, axis)] for axis in range(tensor.rank))
        contracted = {
            side: tuple(i for i, label in enumerate(each) if label == "inner")
            for side, each in self.labels(view).items()
        }
        contracted[name] = tuple(other[axis] for axis in contracted[name])
        moved = view.with_call(view.call.with_values(dimension_numbers=(tuple(contracted.values()), numbers[1])))
        return moved.with_tensors(**{name: tensor.resized(shape)})

    def rewrites(self, view: CallView) -> Iterator[Program | None]:
        """Yield any contraction as a product of vectors, of matrices, or of batches of matrices."""
        labels = self.labels(view)

        def size(name: str, label: str) -> int:
            return math.prod(size for each, size in zip(labels[name], view.shape(name)) if each == label)

        batch, rows, columns = size("lhs", "batch"), size("lhs", "rows"), size("rhs", "columns")
        left, right = size("lhs", "inner"), size("rhs", "inner")  # they may disagree
        yield view.changed(lhs=(left,), rhs=(right,), dimension_numbers=(((0,), (0,)), ((), ())))
        yield view.changed(lhs=(rows, left), rhs=(right, columns), dimension_numbers=(((1,), (0,)), ((), ())))
        batched = (((2,), (1,)), ((0,), (0,)))
        yield view.changed(lhs=(batch, rows, left), rhs=(batch, right, columns), dimension_numbers=batched)

    def not_rebuilt(self, op: Matmul, usage: Usage) -> list[str]:
        return lost_gaps(op, usage)

    def build(self, op: Matmul, usage: Usage) -> Program:
        build = Builder(op.dtype)
        out = build.tensor(stored_shape(op, OUTPUT), op.out_dtype)
        x, w = (build.input(build.tensor(stored_shape(op, role))) for role in (A, B))
        batch = (0,) if op.batch > 1 else ()
        contracted = ((len(batch) + (not op.transpose_a),), (len(batch) + op.transpose_b,))
        wanted = Symbol(f"jnp.{op.out_dtype}") if op.out_dtype else None
        named = options(precision=(op.precision, None), preferred_element_type=(wanted, None))
        y = build.call("jax.lax.dot_general", out, *named, lhs=x, rhs=w, dimension_numbers=(contracted, (batch, batch)))
        if op.bias:
            y = build.call("jax.lax.add", out, x=y, bias=build.input(out.resized((op.columns,))))
        if usage.activation:
            build.call(f"jax.nn.{usage.activation}", out, x=y)
        return finished(build, usage)


BINDING = JaxMatmul()
