"""Scaled dot-product attention."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from minrepro.frameworks.jax.custom import ATTENTION
from minrepro.logs.operations.base import Builder, Operation, options
from minrepro.model.literals import Ref, Value
from minrepro.model.program import Program
from minrepro.model.strides import Shape, dense_strides
from minrepro.model.tensor import Values

_BACKENDS = ("flash", "mem_efficient", "math", "cudnn")


@dataclass(frozen=True)
class Attention(Operation):
    """`backend` is PyTorch's name for the kernel that the log is of."""

    op: ClassVar[str] = "attention"
    noun: ClassVar[str] = "attention call"
    assumed: ClassVar[dict[str, Any]] = {
        "direction": "forward",
        "dtype": "float16",
        "batch": 2,
        "heads": 2,
        "kv_heads": 1,
        "query_length": 64,
        "key_length": 64,
        "head_dim": 64,
        "bias": False,
        "causal": False,
        "dropout": 0.0,
    }

    direction: str | None = None
    dtype: str | None = None
    batch: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    query_length: int | None = None
    key_length: int | None = None
    head_dim: int | None = None
    bias: bool | None = None
    causal: bool | None = None
    dropout: float | None = None
    value_dim: int | None = None  # where it is not `head_dim`
    padded: bool = False  # each item of the batch has its own lengths
    window: int | None = None
    bias_shape: Shape | None = None
    is_length_first: bool = False  # in memory, the length comes before the heads
    backend: str = "cudnn"

    @property
    def frameworks(self) -> tuple[str, ...]:
        return "torch", "jax"

    def described(self) -> dict[str, Any]:
        present = {name: value for name in ("value_dim", "padded", "window") if (value := getattr(self, name))}
        return {**super().described(), **present}

    def with_shapes(self, query: Shape | None, key: Shape | None, value: Shape | None) -> Attention:
        """Each is in the order batch, heads, length, size, and may be lost."""
        q, k, v = (shape if shape and len(shape) == 4 else (None,) * 4 for shape in (query, key, value))
        value_dim = v[3] if v[3] != q[3] and (v[3] or 0) > 0 else None
        sizes = {"batch": q[0], "heads": q[1], "query_length": q[2], "head_dim": q[3]}
        return replace(self, **sizes, kv_heads=k[1], key_length=k[2], value_dim=value_dim)  # type: ignore[arg-type]

    def not_rebuilt(self, framework: str) -> tuple[str, ...]:
        lost = {
            "the dropout": self.dropout and framework == "jax",
            "the lengths of the items": self.padded and framework == "torch",
            "the sliding window": self.window and framework == "torch",
        }
        return (*self.left_out, *(name for name, is_lost in lost.items() if is_lost))

    def _shapes(self) -> list[Shape]:
        batch, size, keys = (
            self.value("batch"),
            self.value("head_dim"),
            (self.value("kv_heads"), self.value("key_length")),
        )
        query = (batch, self.value("heads"), self.value("query_length"), size)
        return [query, (batch, *keys, size), (batch, *keys, self.value_dim or size)]

    def _bias(self, build: Builder) -> Ref | None:
        query, key, _ = self._shapes()
        return build.input(build.tensor(self.bias_shape or (*query[:3], key[2]))) if self.bias else None

    def _torch(self, build: Builder, is_backward: bool) -> Program:
        order = (0, 2, 1, 3) if self.is_length_first else (0, 1, 2, 3)
        tensors = [build.tensor(shape, strides=dense_strides(shape, order)) for shape in self._shapes()]
        q, k, v = (build.input(tensor, is_backward) for tensor in tensors)
        named = options(
            attn_mask=(self._bias(build), None),
            dropout_p=(self.dropout, 0),
            is_causal=(self.causal, False),
            enable_gqa=(tensors[0].shape[1] != tensors[1].shape[1], False),
        )
        out = replace(tensors[0], requires_grad=is_backward)
        build.call("torch.nn.functional.scaled_dot_product_attention", out, *named, query=q, key=k, value=v)
        return build.torch_program(is_backward, **{f"sdp__{name}": False for name in _BACKENDS if name != self.backend})

    def _jax(self, build: Builder, is_backward: bool) -> Program:
        tensors = [build.tensor((b, length, heads, size)) for b, heads, length, size in self._shapes()]
        q, k, v = (build.input(tensor, is_backward) for tensor in tensors)
        lengths: list[Value] = [
            build.input(replace(build.tensor(each.shape[:1], "int32"), values=Values.of(each.shape[1])))
            if self.padded
            else None
            for each in tensors[:2]
        ]
        named = options(
            bias=(self._bias(build), None),
            is_causal=(self.causal, False),
            query_seq_lengths=(lengths[0], None),
            key_value_seq_lengths=(lengths[1], None),
            local_window_size=((self.window - 1, 0) if self.window else None, None),
            implementation=("cudnn", None),
        )
        build.call(ATTENTION, tensors[0], *named, query=q, key=k, value=v)
        return build.program("jit", *(["grad"] if is_backward else []))

    def programs(self, framework: str) -> list[Program]:
        spell = self._torch if framework == "torch" else self._jax
        return [spell(Builder(self.value("dtype")), self.direction == "backward")]
