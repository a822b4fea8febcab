"""xFormers' list of the inputs for which it has no attention kernel. Its shapes have the length before the heads."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from minrepro.frameworks.building import Usage
from minrepro.logs.attention import LENGTH_FIRST, attention_sizes
from minrepro.logs.limits import integers
from minrepro.logs.operation import Operation, logged
from minrepro.model.strides import Shape
from minrepro.ops.attention import Attention

_TENSOR = r":shape=\(([0-9,]{1,200})\)\(torch\.(b?float(?:16|32|64))\)"
_MESSAGE = re.compile(
    rf"memory_efficient_attention(?:_(forward|backward))?`?(?:withinputs|doesnotsupportinputs):query{_TENSOR}"
    rf"(?:key{_TENSOR})?(?:value{_TENSOR})?(?:attn_bias:(?:<class'([\w.]{{1,200}})'>)?)?(?:p:([01]\.[0-9]{{1,20}})(?![0-9]*$))?"
)


def _heads_first(text: str | None) -> Shape | None:
    """With three axes there is one head, and with five the heads come in groups."""
    shape = integers(text or "")
    return (shape[0], math.prod(shape[2:-1]), shape[1], shape[-1]) if len(shape) in (3, 4, 5) else None


def read(packed: str) -> Iterator[Operation]:
    for found in _MESSAGE.finditer(packed):
        direction, query, dtype, key, _, value, _, bias, dropout = found.groups()
        name = bias and bias.rpartition(".")[2]
        is_blocked = bool(name) and ("Block" in name or "Local" in name)
        yield logged(
            Attention,
            "torch",
            Usage("backward" if direction == "backward" else "forward", orders=LENGTH_FIRST, backend="mem_efficient"),
            knows_pass=direction is not None,
            dtype=dtype,
            bias=("Tensor" in name) if name else None,
            causal=bool(re.search("Triangular|Causal", name)) if name else None,
            dropout=float(dropout) if dropout else None,
            left_out=(
                "the call of xFormers itself, for which PyTorch's port of its kernel stands",
                *(["the blocks of the mask"] if is_blocked else []),
            ),
            **attention_sizes(*map(_heads_first, (query, key, value))),
        )
