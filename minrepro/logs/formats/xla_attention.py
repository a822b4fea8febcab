"""XLA's calls of cuDNN's fused attention."""

from __future__ import annotations

import re
from collections.abc import Iterator

from minrepro.frameworks.building import Usage
from minrepro.logs.attention import LENGTH_FIRST, attention_sizes
from minrepro.logs.hlo import CustomCall, custom_calls
from minrepro.logs.limits import integers
from minrepro.logs.operation import Operation, logged
from minrepro.model.strides import Shape
from minrepro.ops.attention import Attention

_SCORES = re.compile(r'"intermediate_tensor_shape"+:\{[^{}]{0,100}?"dimensions"+:(\[[^\[\]]{0,200}\])')
# Of the product whose left operand is the query, or has its layout.
_BATCH_AXES = re.compile(
    r'"bmm(?:1|2_grad_gemm2)_dot_dimension_numbers"+:\{[^{}]{0,200}?"lhs_batch_dimensions"+:\[([^\]]{0,40})'
)


def _is_length_first(call: CustomCall, query: Shape | None, scores: Shape) -> bool:
    if found := _BATCH_AXES.search(call.config):
        return integers(found[1]) == (0, 2)
    return not query or query[:3] != scores[:3]  # JAX's public function has no other layout


def _operation(call: CustomCall) -> Operation:
    is_backward = "Backward" in call.target
    arrays = [array if array and len(array.shape) == 4 else None for array in (*call.operands, None, None, None)[:3]]
    scores = integers(found[1]) if (found := _SCORES.search(call.config)) else ()
    shapes = [array.shape if array else None for array in arrays]
    if _is_length_first(call, shapes[0], scores):
        shapes = [shape and (shape[0], shape[2], shape[1], shape[3]) for shape in shapes]
    # The results always have their heads first: the output, or the three gradients.
    results = [result for result in call.results if len(result.shape) == 4][: 3 if is_backward else 1]
    shapes = [shape or (results[i].shape if i < len(results) else None) for i, shape in enumerate(shapes)]
    if shapes[0] and shapes[1] and len(scores) == 4 and shapes[1][2:] == (shapes[0][3], scores[3]):
        shapes[1] = (*shapes[1][:2], scores[3], shapes[0][3])  # older releases pass the key transposed
    mask, rate = call.setting("mask_type"), call.setting("dropout_rate")
    has_rate = rate is not None and re.fullmatch(r"0(\.[0-9]+)?|1", rate)
    bias = call.operands[5 if is_backward else 3 :][:1] if "Bias" in call.target else []
    window = integers(call.setting("sliding_window_length") or "")
    shapes_of_bias = [array.shape for array in bias if array and len(array.shape) == 4 and not is_backward]
    usage = Usage(
        "backward" if is_backward else "forward", orders=LENGTH_FIRST, shapes=dict(zip(["mask"], shapes_of_bias))
    )
    return logged(
        Attention,
        "jax",
        usage,
        knows_pass=True,
        dtype=next((array.dtype for array in (*arrays, *results) if array), None),
        bias="Bias" in call.target,
        causal=None if mask is None else "CAUSAL" in mask,
        dropout=round(float(rate or 0), 6) if has_rate else None if "Dropout" in call.target else 0.0,
        padded="PADDING" in (mask or ""),
        window=next((size for size in window if size > 0), None),
        **attention_sizes(*shapes),
    )


def read(packed: str) -> Iterator[Operation]:
    return map(_operation, custom_calls(packed, r"__cudnn\$f(?:mha|hma)\w{0,60}"))
