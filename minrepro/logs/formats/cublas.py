"""Matrix products in cuBLAS's column-major terms: PyTorch's message, and the logs of cuBLAS and cuBLASLt."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from minrepro.frameworks.building import Usage
from minrepro.logs.limits import integers
from minrepro.logs.operation import Operation, logged
from minrepro.ops.matmul import A, B, Matmul

_DTYPES = {"32F": "float32", "64F": "float64", "16F": "float16", "16BF": "bfloat16", "8I": "int8", "32I": "int32"}
_DTYPES |= {"8F_E4M3": "float8_e4m3fn", "8F_E5M2": "float8_e5m2"}
_NUMBERED = {"0": "32F", "1": "64F", "2": "16F", "3": "8I", "10": "32I", "14": "16BF", "28": "8F_E4M3", "29": "8F_E5M2"}
_LETTERS = {"S": "32F", "D": "64F", "H": "16F"}
_N = r"([0-9]{1,40})"
_MESSAGE = re.compile(
    rf"cublasLtMatmulwithtranspose_mat1([01tnTN])transpose_mat2([01tnTN])m{_N}n{_N}k{_N}(?=[ml])"
    rf"(?:(mat1_ld|lda){_N}(?:mat2_ld|ldb){_N}(?:result_ld|ldc){_N}"
    r"(?:abcType([0-9]{1,2})(?=c)|abType([0-9]{1,2})cType([0-9]{1,2})(?=c))?)?"
)
_CALLED = re.compile(r"cublas([SDH]?)[gG]emm(StridedBatched|Batched|)(?:Ex|_v2)?(?:_64)?\([^()]{0,600}\)called:")
_FIELD = re.compile(r"(\w{1,12}):type=\w{1,30};val=(?:CUBLAS_OP_([NTC])|CUDA_R_(\w{1,8})\(|([0-9]{1,40})(?=i!))")
_TRACED = re.compile(r"\[cublasLt\w{0,6}Matmul(?:AlgoGetHeuristic)?\](?=A)")
_LAYOUT = re.compile(
    r"([ABD])desc=\[type=R_(\w{1,8}?)rows=([0-9]{1,40})cols=([0-9]{1,40})ld=([0-9]{1,40})([^\[\]]{0,200})\]"
)
_COMPUTE = re.compile(r"computeDesc=\[([^\[\]]{0,600})\]")
_REACH = 2500
_SCALED_DTYPE = "float8_e4m3fn"  # the message of a scaled product names none


def _dtypes(given: str | None, result: str | None) -> dict[str, Any]:
    dtype, out = _DTYPES.get(given or ""), _DTYPES.get(result or "")
    return {"dtype": dtype, "out_dtype": out if dtype and out != dtype else None}


def _row_major(m: int, n: int, k: int, first: bool, second: bool) -> dict[str, Any]:
    """cuBLAS computes the transpose of the row-major product, so its first operand is our second."""
    return {"rows": n, "inner": k, "columns": m, "transpose_a": second, "transpose_b": first}


def _from_message(found: re.Match[str]) -> Operation:
    """The names of the fields tell which of PyTorch's functions wrote it."""
    first, second, m, n, k, form, lda, ldb, _, both, operands, result = found.groups()
    types = _dtypes(_NUMBERED.get(both or operands), _NUMBERED.get(result))
    is_fused = form == "mat1_ld"
    is_scaled = is_fused and first.isalpha()
    has_bias = (
        None if is_scaled or not form or (is_fused and not types["dtype"]) else is_fused and types["dtype"] != "int8"
    )
    usage = Usage(row_strides={B: integers(lda)[0], A: integers(ldb)[0]} if form else {})
    sizes = _row_major(integers(m)[0], integers(n)[0], integers(k)[0], first in "1tT", second in "1tT")
    operation = logged(Matmul, "torch", usage, bias=has_bias, batch=1 if is_fused else None, **types, **sizes)
    if not is_scaled:
        return operation
    assumed = {**operation.assumed, "dtype": _SCALED_DTYPE}
    return replace(operation, op=replace(operation.op, dtype=_SCALED_DTYPE), assumed=assumed)


def _from_call(found: re.Match[str], record: str) -> Operation | None:
    fields = {name: "".join(values) for name, *values in reversed(_FIELD.findall(record.replace("i!", "i! ")))}
    if not all(fields.get(name, "").isdigit() for name in "mnk") or not {"transa", "transb"} <= fields.keys():
        return None
    types = _dtypes(fields.get("Atype") or _LETTERS.get(found[1]), fields.get("Ctype"))
    m, n, k, lda, ldb, batch = (
        next(iter(integers(fields.get(name, ""))), 0) for name in (*"mnk", "lda", "ldb", "batchCount")
    )
    sizes = _row_major(m, n, k, fields["transa"] != "N", fields["transb"] != "N")
    usage = Usage(row_strides={B: lda, A: ldb})
    return logged(Matmul, None, usage, batch=batch if found[2] else 1, bias=False, **types, **sizes)


def _from_trace(record: str) -> Operation | None:
    """A field that has its default is left out."""
    layouts, compute = {found[0]: found[1:] for found in reversed(_LAYOUT.findall(record))}, _COMPUTE.search(record)
    if compute is None or not {"A", "B"} <= layouts.keys():
        return None
    first, second = (f"trans{letter}=OP_T" in compute[1] for letter in "ab")
    a, b = (integers(" ".join(layouts[name][1:4])) for name in "AB")
    count = re.search(r"batchCount=([0-9]{1,40})", layouts["A"][4])
    epilogue = re.search(r"epilogue=EPILOGUE_([A-Z_]{1,20})", compute[1])
    words = set(epilogue[1].split("_")) - {"DEFAULT"} if epilogue else set()
    types = _dtypes(layouts["A"][0], layouts.get("D", [None])[0])
    lost = {
        "the row order of an operand": "order=" in layouts["A"][4] + layouts["B"][4],
        "the scales of blocks": "ScaleMode=" in compute[1],
        "the epilogue": words - {"BIAS", "RELU", "GELU"},
    }
    activation = next((word.lower() for word in ("RELU", "GELU") if word in words), None)
    return logged(
        Matmul,
        None,
        Usage(row_strides={B: a[2], A: b[2]}, activation=activation),
        bias="BIAS" in words,
        batch=integers(count[1])[0] if count else 1,
        left_out=tuple(name for name, is_lost in lost.items() if is_lost),
        **types,
        **_row_major(a[first], b[not second], a[not first], first, second),
    )


def read(packed: str) -> Iterator[Operation]:
    yield from map(_from_message, _MESSAGE.finditer(packed))
    for found in _CALLED.finditer(packed):
        yield from filter(None, [_from_call(found, packed[found.end() : found.end() + _REACH].partition("Time:")[0])])
    for found in _TRACED.finditer(packed):
        yield from filter(None, [_from_trace(packed[found.end() : found.end() + _REACH].partition("[cublasLt]")[0])])
