"""xFormers' list of the inputs for which it has no attention kernel. Its shapes have the length before the heads."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from minrepro.logs.limits import integers
from minrepro.logs.operations.attention import Attention
from minrepro.model.strides import Shape

_TENSOR = r":shape=\(([0-9,]{1,200})\)\(torch\.(b?float(?:16|32|64))\)"
_MESSAGE = re.compile(
    rf"memory_efficient_attention(?:_(forward|backward))?`?(?:withinputs|doesnotsupportinputs):query{_TENSOR}"
    rf"(?:key{_TENSOR})?(?:value{_TENSOR})?(?:attn_bias:(?:<class'([\w.]{{1,200}})'>)?)?(?:p:([01]\.[0-9]{{1,20}})(?![0-9]*$))?"
)


def _heads_first(text: str | None) -> Shape | None:
    """With three axes there is one head, and with five the heads come in groups."""
    shape = integers(text or "")
    return (shape[0], math.prod(shape[2:-1]), shape[1], shape[-1]) if len(shape) in (3, 4, 5) else None


def read(packed: str) -> Iterator[Attention]:
    for found in _MESSAGE.finditer(packed):
        direction, query, dtype, key, _, value, _, bias, dropout = found.groups()
        name = bias and bias.rpartition(".")[2]
        is_blocked = bool(name) and ("Block" in name or "Local" in name)
        operation = Attention(
            "torch",
            direction,
            dtype,
            bias=("Tensor" in name) if name else None,
            causal=bool(re.search("Triangular|Causal", name)) if name else None,
            dropout=float(dropout) if dropout else None,
            is_length_first=True,
            backend="mem_efficient",
            left_out=(
                "the call of xFormers itself, for which PyTorch's port of its kernel stands",
                *(["the blocks of the mask"] if is_blocked else []),
            ),
        )
        yield operation.with_shapes(*map(_heads_first, (query, key, value)))
