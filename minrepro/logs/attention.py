"""What the formats of attention calls share."""

from __future__ import annotations

from typing import Any

from minrepro.model.strides import Shape

LENGTH_FIRST = dict.fromkeys(("query", "key", "value"), (0, 2, 1, 3))  # in memory, the length comes before the heads


def attention_sizes(query: Shape | None, key: Shape | None, value: Shape | None) -> dict[str, Any]:
    """Return the op's sizes. Each shape is in the order batch, heads, length, size, and may be lost."""
    q, k, v = (shape if shape and len(shape) == 4 else (None,) * 4 for shape in (query, key, value))
    sizes = {"batch": q[0], "heads": q[1], "query_length": q[2], "head_dim": q[3]}
    return {**sizes, "kv_heads": k[1], "key_length": k[2], "value_dim": None if v[3] == q[3] else v[3]}
