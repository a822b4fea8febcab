"""TensorFlow's "Blas GEMM launch failed". Its shapes are as stored, so the sizes tell which operand is transposed."""

from __future__ import annotations

import re
from collections.abc import Iterator

from minrepro.logs.limits import integers
from minrepro.logs.operation import Operation, logged
from minrepro.logs.tensorflow_nodes import Node
from minrepro.model.strides import Shape
from minrepro.ops.matmul import Matmul

_SHAPE = r"[\[(]([0-9,]{1,200})[\])]"
_MESSAGE = re.compile(
    rf"Blas([xSDH]?)GEM[MV](Batched)?launchfailed:(?:a\.shape={_SHAPE},b\.shape={_SHAPE},)?"
    r"m=([0-9]{1,40}),n=([0-9]{1,40}),k=([0-9]{1,40})(?:,batch_size=([0-9]{1,40}))?"
)


def _is_transposed(stored: Shape, wanted: Shape, stated: bool | None) -> bool | None:
    return stated if len(stored) < 2 or wanted[0] == wanted[1] else stored[-2:] != wanted


def _last_number(text: str, known: set[int]) -> int:
    """With its line break gone, a number may have run into the date that starts the next line."""
    prefixes = (integers(text[:length])[0] for length in range(min(len(text), 18), 0, -1))
    return next((number for number in prefixes if number in known), integers(text[:18])[0])


def read(packed: str) -> Iterator[Operation]:
    for found in _MESSAGE.finditer(packed):
        node, a, b = Node.after(packed, found.end()), integers(found[3] or ""), integers(found[4] or "")
        rows, columns = integers(f"{found[5]} {found[6]}")
        inner = _last_number(found[7], {*a, *b})
        yield logged(
            Matmul,
            "tensorflow",
            dtype=node.dtype or ("float32" if found[1] == "S" else None),
            rows=rows,
            inner=inner,
            columns=columns,
            transpose_a=_is_transposed(a, (rows, inner), node.flag("transpose_a", "adj_x")),
            transpose_b=_is_transposed(b, (inner, columns), node.flag("transpose_b", "adj_y")),
            bias=False,
            batch=_last_number(found[8], {*a[:1], *b[:1]}) if found[8] else None if found[2] else 1,
        )
