"""Matrix products: plain, batched, with a bias, and scaled."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from minrepro.ops.base import OUTPUT, Axis, Dials, Op, field_dials

A, B = "first operand", "second operand"


@dataclass(frozen=True, kw_only=True)
class Matmul(Op):
    """`a @ b`, in row-major terms. An operand that is transposed is stored with its two axes the other way round."""

    family = "matmul"
    noun = "matrix product"
    error_words = r"matmul|\bdot|addmm|bmm|gemm|blas"
    suspicion = 10
    reported = ("dtype", "batch", "rows", "inner", "columns", "transpose_a", "transpose_b", "bias")
    reported_if_set = ("out_dtype", "precision")

    batch: int = 2
    rows: int = 8
    inner: int = 8
    columns: int = 8
    transpose_a: bool = False
    transpose_b: bool = False
    bias: bool = False
    out_dtype: str | None = None
    precision: str | None = None

    def axes(self) -> dict[str, tuple[Axis, ...]]:
        batch = Axis("the batch", self.batch, may_broadcast=True)
        rows, columns = Axis("the rows", self.rows), Axis("the columns", self.columns)
        inner = Axis("the inner size", self.inner)
        return {
            A: (batch, rows, inner),
            B: (batch, inner, columns),
            OUTPUT: (batch, rows, columns),
        }

    def dials(self) -> Iterator[Dials[Matmul]]:
        yield field_dials(self, "batch", "rows", "inner", "columns")

    def quantities(self) -> dict[str, int]:
        sizes = {"batch": self.batch, "rows": self.rows, "inner": self.inner, "columns": self.columns}
        return {**sizes, "output_elements": self.batch * self.rows * self.columns}

    @property
    def work(self) -> int:
        return self.batch * self.rows * self.inner * self.columns
