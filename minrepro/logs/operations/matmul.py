"""A matrix product, `a @ b`, in row-major terms."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from minrepro.logs.operations.base import Builder, Operation, keywords, options
from minrepro.model.literals import Ref, Symbol
from minrepro.model.program import Arg, Program
from minrepro.model.strides import Shape, dense_strides
from minrepro.model.tensor import Tensor, Values


@dataclass(frozen=True)
class Matmul(Operation):
    """An operand that is transposed is stored with its two axes the other way round."""

    op: ClassVar[str] = "matmul"
    noun: ClassVar[str] = "matrix product"
    assumed: ClassVar[dict[str, Any]] = {
        "dtype": "float32",
        "batch": 2,
        **dict.fromkeys(("rows", "inner", "columns"), 8),
        **dict.fromkeys(("transpose_a", "transpose_b", "bias"), False),
    }

    dtype: str | None = None
    rows: int | None = None
    inner: int | None = None
    columns: int | None = None
    transpose_a: bool | None = None
    transpose_b: bool | None = None
    bias: bool | None = False
    batch: int | None = 1
    out_dtype: str | None = None
    activation: str | None = None
    precision: str | None = None
    leading: tuple[int, int] | None = None  # the strides of the stored rows of both operands
    is_scaled: bool = False  # its operands are floats of 8 bits

    @property
    def frameworks(self) -> tuple[str, ...]:
        is_byte = self.value("dtype").startswith(("int8", "float8"))  # which `tf.matmul` does not take
        return tuple(each for each in super().frameworks if not (is_byte and each == "tensorflow"))

    def value(self, name: str) -> Any:
        return "float8_e4m3fn" if name == "dtype" and self.is_scaled else super().value(name)

    def described(self) -> dict[str, Any]:
        present = {name: value for name in ("out_dtype", "activation", "precision") if (value := getattr(self, name))}
        return {**super().described(), **present}

    def _shapes(self) -> tuple[Shape, Shape, Shape]:
        lead = (self.value("batch"),) if self.value("batch") > 1 else ()
        rows, inner, columns = map(self.value, ("rows", "inner", "columns"))
        return (*lead, rows, inner), (*lead, inner, columns), (*lead, rows, columns)

    def _stored(self) -> list[Shape]:
        pairs = zip(self._shapes(), (self.transpose_a, self.transpose_b))
        return [(*shape[:-2], shape[-1], shape[-2]) if is_turned else shape for shape, is_turned in pairs]

    def _strided(self, build: Builder) -> list[Tensor]:
        """Return the operands as they are stored, with the gaps that their rows have."""
        tensors = []
        for shape, leading in zip(self._stored(), self.leading or (0, 0)):
            row = max(leading, shape[-1])
            tensors.append(build.tensor(shape, strides=(*(row * shape[-2],) * (len(shape) - 2), row, 1)))
        return tensors

    def _torch(self, build: Builder, out: Tensor) -> Program:
        a, b = self._strided(build)
        is_linear = self.bias and self.transpose_b and a.rank == 2 and a.item_bytes > 1
        x = build.input(_transposed(a) if self.transpose_a else a)
        w = build.input(_transposed(b) if self.transpose_b and not is_linear else b)
        bias = build.input(out.resized(out.shape[-1:])) if self.bias else None
        if a.dtype == "int8":
            y = build.call("torch._int_mm", out, input=x, mat2=w)
        elif a.dtype.startswith("float8"):
            scale = build.input(replace(build.tensor((), "float32"), values=Values("ones")))
            wanted = options(bias=(bias, None), out_dtype=(Symbol(f"torch.{self.out_dtype or 'bfloat16'}"), None))
            y = build.call("torch._scaled_mm", out, *wanted, input=x, mat2=w, scale_a=scale, scale_b=scale)
        elif is_linear:
            y = build.call("torch.nn.functional.linear", out, Arg("bias", bias, optional=True), input=x, weight=w)
        elif bias is not None:
            y = build.call("torch.addmm" if a.rank == 2 else "torch.baddbmm", out, bias=bias, input=x, mat2=w)
        else:
            y = build.call("torch.matmul", out, input=x, other=w)
        if self.activation:
            build.call(f"torch.nn.functional.{self.activation}", out, input=y)
        return build.torch_program(is_backward=False)

    def _operands(self, build: Builder) -> list[Ref]:
        return [build.input(build.tensor(shape)) for shape in self._stored()]

    def _jax(self, build: Builder, out: Tensor) -> Program:
        (x, w), lead = self._operands(build), tuple(range(out.rank - 2))
        contracted = ((len(lead) + (not self.transpose_a),), (len(lead) + bool(self.transpose_b),))
        wanted = Symbol(f"jnp.{self.out_dtype}") if self.out_dtype else None
        named = options(precision=(self.precision, None), preferred_element_type=(wanted, None))
        y = build.call("jax.lax.dot_general", out, *named, lhs=x, rhs=w, dimension_numbers=(contracted, (lead, lead)))
        if self.bias:
            y = build.call("jax.lax.add", out, x=y, bias=build.input(out.resized(out.shape[-1:])))
        if self.activation:
            build.call(f"jax.nn.{self.activation}", out, x=y)
        return build.program("jit")

    def _tensorflow(self, build: Builder, out: Tensor) -> Program:
        x, w = self._operands(build)
        named = options(transpose_a=(self.transpose_a, False), transpose_b=(self.transpose_b, False))
        y = build.call("tf.matmul", out, *named, a=x, b=w)
        if self.bias:
            y = build.call("tf.nn.bias_add", out, *keywords(value=y, bias=build.input(out.resized(out.shape[-1:]))))
        if self.activation:
            build.call(f"tf.nn.{self.activation}", out, features=y)
        return build.program(*(["function"] if self.bias else []))  # only a graph fuses the bias

    def not_rebuilt(self, framework: str) -> tuple[str, ...]:
        has_gaps = any(leading > shape[-1] for leading, shape in zip(self.leading or (), self._stored()))
        is_cast = (
            self.out_dtype and (self.dtype or "").startswith(("float", "bfloat")) and "float8" not in (self.dtype or "")
        )
        lost = {
            "the gaps between rows": has_gaps and framework != "torch",
            "the precision": self.precision and framework != "jax",
            "the result's dtype": is_cast and framework != "jax",
        }
        return (*self.left_out, *(name for name, is_lost in lost.items() if is_lost))

    def programs(self, framework: str) -> list[Program]:
        build = Builder(self.value("dtype"))
        spell = {"torch": self._torch, "jax": self._jax, "tensorflow": self._tensorflow}[framework]
        return [spell(build, build.tensor(self._shapes()[2], self.out_dtype))]


def _transposed(tensor: Tensor) -> Tensor:
    shape, strides = tensor.shape, tensor.strides or dense_strides(tensor.shape)
    return replace(tensor, shape=(*shape[:-2], shape[-1], shape[-2]), strides=(*strides[:-2], strides[-1], strides[-2]))


def from_column_major(operation: Matmul, m: int, n: int, k: int, first: bool, second: bool) -> Matmul:
    """cuBLAS computes the transpose of the row-major product, so its first operand is our second."""
    leading = operation.leading and (operation.leading[1], operation.leading[0])
    return replace(operation, rows=n, inner=k, columns=m, transpose_a=second, transpose_b=first, leading=leading)
