"""Reads from a stack which of JAX's transforms were under way."""

from __future__ import annotations

import os
import re
from types import CodeType
from typing import Sequence

import jax

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
# The kind of a region -> "file:function" of the frames that apply its transform.
_FRAMES = {
    "grad": r"api.py:(value_and_grad_f|_?vjp\w*)",
    "jvp": r"api.py:_?jvp",
    "vmap": r"api.py:vmap_f",
    "linearize": r"api.py:(linearize|_lift_linearized)",
    "linear_transpose": r"api.py:(linear_transpose|transposed_fun)",
    "jit": r"pjit.py:cache_miss",
    "remat": r"ad_checkpoint.py:fun_remat",
    "scan": r"loops.py:scan",
    "while": r"loops.py:while_loop",
    "cond": r"conditionals.py:(_?cond|switch)",
    "jvp_rule": r"custom_derivatives.py:_flatten_jvp",
    "shard_map": r"shard_map.py:wrapped",
}
# These frames are entered anew for each transform. Others may only do a part of the work of the frame before them.
_ENTRIES = ("value_and_grad_f", "vmap_f", "jvp")


def _kind(code: CodeType) -> str | None:
    place = f"{os.path.basename(code.co_filename)}:{code.co_name}"
    return next((kind for kind, pattern in _FRAMES.items() if re.fullmatch(pattern, place)), None)


def transforms_of(codes: Sequence[CodeType]) -> list[str]:
    """Return the kinds of the transforms, outermost first, from the code of each frame of a stack."""
    kinds = []
    under_way = None  # since the last frame that was not JAX's
    for code in codes:
        if not code.co_filename.startswith(JAX_FOLDER):
            under_way = None
        elif (kind := _kind(code)) and (kind != under_way or code.co_name in _ENTRIES):
            kinds.append(kind)
            under_way = kind
    return kinds
