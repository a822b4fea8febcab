"""How values and blocks are spelt in the text of a script, in every framework."""

from __future__ import annotations

import math
from collections.abc import Iterable

from minrepro.model.tensor import Tensor

_INDENT = "    "


def quoted(text: str) -> str:
    """Return a string literal, whatever the text holds."""
    literal = ascii(text)
    return f'"{literal[1:-1]}"' if literal[0] == "'" and '"' not in literal else literal


def number_text(number: complex) -> str:
    if isinstance(number, complex):
        return f"complex({number_text(number.real)}, {number_text(number.imag)})"
    return f'float("{number}")' if isinstance(number, float) and not math.isfinite(number) else repr(number)


def tuple_text(items: Iterable[object]) -> str:
    texts = [str(item) for item in items]
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


def numpy_values(tensor: Tensor) -> str:
    """Return the expression with which numpy follows a tensor's recipe."""
    values, shape = tensor.values, tuple_text(tensor.shape)
    if not values.is_random:
        return f"np.full({shape}, {number_text({'zeros': 0, 'ones': 1}.get(values.kind, tensor.constant))})"
    if not tensor.is_float:
        return f"np.random.randint({max(int(values.number), 2)}, size={shape})"
    scale = "" if values.number == 1 else f" * {number_text(values.number)}"
    return f"np.random.{'randn' if values.kind == 'normal' else 'rand'}({', '.join(map(str, tensor.shape))}){scale}"


def indented(lines: Iterable[str]) -> list[str]:
    return [_INDENT + line if line else line for line in lines]


def list_text(item: object, dtype: str) -> str:
    if isinstance(item, list):
        return f"[{', '.join(list_text(inner, dtype) for inner in item)}]"
    if isinstance(item, float) and dtype != "float64":
        item = float(f"{item:.8g}")
    return number_text(item) if isinstance(item, int | float | complex) else "0"
