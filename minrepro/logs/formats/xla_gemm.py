"""XLA's calls of cuBLAS and cuBLASLt."""

from __future__ import annotations

import math
from collections.abc import Iterator

from minrepro.frameworks.building import Usage
from minrepro.logs.hlo import CustomCall, custom_calls
from minrepro.logs.limits import integers
from minrepro.logs.operation import Operation, logged
from minrepro.ops.matmul import Matmul


def _sizes(call: CustomCall, index: int, side: str) -> tuple[int | None, int | None, int | None, bool | None]:
    """Return an operand's batch, its own size, the size that is summed over, and whether that one comes last."""
    array = call.operands[index] if index < len(call.operands) else None
    summed, batch = (call.setting(f"{side}_{kind}_dimensions") for kind in ("contracting", "batch"))
    if array is None or summed is None or batch is None:
        return None, None, None, None
    axes = [[axis for axis in integers(text) if 0 <= axis < len(array.shape)] for text in (batch, summed)]
    own = [axis for axis in range(len(array.shape)) if axis not in axes[0] + axes[1]]
    lead, free, inner = (math.prod(array.shape[axis] for axis in each) for each in (axes[0], own, axes[1]))
    return lead, free, inner, (min(axes[1], default=0) > max(own) if own else side == "lhs")


def read(packed: str) -> Iterator[Operation]:
    for call in custom_calls(packed, r"__cublas\$(?:gemm|lt\$matmul(?:\$f8)?)"):
        (batch, rows, inner, a_last), (_, columns, _, b_last) = _sizes(call, 0, "lhs"), _sizes(call, 1, "rhs")
        dtype = next((array.dtype for array in call.operands[:1] if array), None)
        words = set((call.setting("epilogue") or "DEFAULT").split("_")) - {"DEFAULT"}
        precisions = (call.setting("operand_precision") or "").lower()
        lost = {
            "the factor alpha": call.setting("alpha_real") not in (None, "1"),
            "the matrix that is added": call.setting("beta") not in (None, "0"),
            "the epilogue": words - {"BIAS", "RELU", "GELU"},
            "the dot algorithm": call.setting("algorithm") not in (None, "ALG_UNSET"),
        }
        yield logged(
            Matmul,
            "jax",
            Usage(activation=next((word.lower() for word in ("RELU", "GELU") if word in words), None)),
            dtype=dtype,
            batch=batch,
            rows=rows,
            inner=inner,
            columns=columns,
            transpose_a=None if a_last is None else not a_last,
            transpose_b=b_last,
            bias="BIAS" in words,
            out_dtype=next((result.dtype for result in call.results[:1] if dtype and result.dtype != dtype), None),
            precision=next((word for word in ("highest", "high") if word in precisions), None),
            left_out=tuple(name for name, is_lost in lost.items() if is_lost),
        )
