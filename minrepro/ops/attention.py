"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from minrepro.model.size_parameters import Sizes
from minrepro.ops.base import OUTPUT, Axis, Dials, Op

_GROUP = "heads for each of kv_heads"


@dataclass(frozen=True, kw_only=True)
class Attention(Op):
    """Operands have the axes batch, heads, length and size, in that order."""

    family = "attention"
    noun = "attention call"
    error_words = r"attention|fmha"
    suspicion = 90
    reported = (
        *("dtype", "batch", "heads", "kv_heads", "query_length", "key_length", "head_dim"),
        *("bias", "causal", "dropout"),
    )
    reported_if_set = ("value_dim", "padded", "window")

    dtype: str = "float16"
    batch: int = 2
    heads: int = 2
    kv_heads: int = 1
    query_length: int = 64
    key_length: int = 64
    head_dim: int = 64
    bias: bool = False  # or a mask
    causal: bool = False
    dropout: float = 0.0
    value_dim: int | None = None  # where it is not `head_dim`
    padded: bool = False  # each item of the batch has its own lengths
    window: int | None = None

    def axes(self) -> dict[str, tuple[Axis, ...]]:
        batch = Axis("the batch", self.batch, may_broadcast=True)
        heads, kv_heads = Axis("the heads", self.heads), Axis("the key's heads", self.kv_heads)
        queries, keys = Axis("the query's length", self.query_length), Axis("the key's length", self.key_length)
        size, value_size = Axis("the head size", self.head_dim), Axis("the value size", self.value_dim or self.head_dim)
        return {
            "query": (batch, heads, queries, size),
            "key": (batch, kv_heads, keys, size),
            "value": (batch, kv_heads, keys, value_size),
            "mask": tuple(axis._replace(may_broadcast=True) for axis in (batch, heads, queries, keys)),
            "lengths": (batch,),
            OUTPUT: (batch, heads, queries, value_size),
        }

    def broken_rules(self) -> Iterator[str]:
        if self.kv_heads and self.heads % self.kv_heads:
            yield "its heads are no multiple of its key's heads"

    def _dials(self, lengths: dict[str, int]) -> Dials[Attention]:
        is_grouped = self.heads != self.kv_heads
        heads = {"heads": self.heads}
        if is_grouped:
            heads = {"kv_heads": self.kv_heads, _GROUP: self.heads // max(self.kv_heads, 1)}
        value = {} if self.value_dim is None else {"value_dim": self.value_dim}

        def turned(sizes: Sizes) -> Attention:
            kv_heads = sizes["kv_heads" if is_grouped else "heads"]
            return replace(
                self,
                batch=sizes["batch"],
                heads=kv_heads * sizes.get(_GROUP, 1),
                kv_heads=kv_heads,
                query_length=sizes.get("query_length", sizes.get("length", 0)),
                key_length=sizes.get("key_length", sizes.get("length", 0)),
                head_dim=sizes["head_dim"],
                value_dim=sizes.get("value_dim"),
            )

        return Dials({"batch": self.batch, **heads, **lengths, "head_dim": self.head_dim, **value}, turned)

    def dials(self) -> Iterator[Dials[Attention]]:
        """Self-attention comes first: with equal lengths, one tensor can serve for all three operands."""
        if self.query_length == self.key_length:
            yield self._dials({"length": self.query_length})
        yield self._dials({"query_length": self.query_length, "key_length": self.key_length})

    def quantities(self) -> dict[str, int]:
        names = ("batch", "heads", "kv_heads", "query_length", "key_length", "head_dim")
        sizes = {name: getattr(self, name) for name in names}
        if self.value_dim is not None:
            sizes["value_dim"] = self.value_dim
        return {**sizes, "query_elements": math.prod(self.shape("query"))}

    @property
    def elements(self) -> int:
        """The scores are never stored, and a mask is seldom as large."""
        return sum(math.prod(self.shape(role)) for role in ("query", "key", "value"))

    @property
    def work(self) -> int:
        return math.prod(self.shape("query")) * self.key_length
