"""XLA's convolutions for cuDNN, custom calls and fusions, as warnings, errors and module dumps print them."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

from minrepro.frameworks.building import Direction
from minrepro.logs.convolution import PASSES, ConvolutionFacts
from minrepro.logs.hlo import ARRAY, CONFIG_REACH, DTYPES, OPERAND, Array, Dump
from minrepro.logs.limits import integers
from minrepro.logs.operation import Operation
from minrepro.ops.windows import paired

_START = re.compile(r"custom-call\(|window=\{(?<!\),window=\{)")
_RESULT = re.compile(rf"\({ARRAY},(?:f32\[\],){{0,4}}u8\[[0-9]{{1,20}}\](?:\{{0\}})?\)$")
_CALL = re.compile(
    r"(?:(?:custom-call|convolution)\((?P<operands>(?:[^()]|\(\d{1,3}\)){0,1500})\)?,?)?"
    r"(?:window=\{(?P<window>[\w=-]{0,400}\}?),?)?"
    r"(?:dim_labels=(?P<x>[bf0-9?]{3,12})_(?P<w>[io0-9?]{3,12})->?(?P<y>[bf0-9?]{3,12}),?)?"
    r"(?:feature_group_count=(?P<groups>[0-9]{1,40})(?![0-9]*$),?)?(?:batch_group_count=(?P<batch_groups>[0-9]{1,40})(?![0-9]*$),?)?"
    r"(?:operand_precision=\{(?P<precision>[A-Za-z_,]{1,60})\},?)?"
    r"(?P<others>(?:(?!custom_call_target)[a-z_]{1,40}=(?:\{[^{}]{0,200}\}|\w{1,40}),(?=[a-z_]{1,40}=)){0,4})"
    r'(?:custom_call_target="{0,2}(?P<target>[\w$]{1,60})")?'
)
_WINDOW = re.compile(r"(size|stride|pad|lhs_dilate|rhs_dilate|rhs_reversal)=([-0-9_x]+)(?=[splr}])")
_CONVOLUTION = re.compile(rf"={ARRAY}(?=convolution\()")
_INSTRUCTION = re.compile(
    r"[\]}](add|subtract|multiply|divide|maximum|minimum|clamp|select|compare|convert|tanh|exponential|negate|abs"
    r"|reduce|logistic|exponential-minus-one)\("
)
_REMARKS = {"convolution_kind", "api_version", "metadata", "frontend_attributes", "custom_call_has_side_effect"}
_NUMBER = r'"*:(-?[0-9]{1,20}(?:\.[0-9]{1,30})?(?:e[-+]?[0-9]{1,3})?)[,}]'
_TARGETS: dict[str, Direction] = {"BackwardInput": "input_grad", "BackwardFilter": "weight_grad", "Forward": "forward"}
_NAMES: dict[str, Direction] = {"-bw-input": "input_grad", "-bw-filter": "weight_grad", "": "forward"}
_NAME = re.compile(r"cudnn-conv(-bw-input|-bw-filter|)(?:-bias-activation)?[.0-9]{0,20}=\(")
_ACTIVATIONS = {"kSigmoid": "sigmoid", "kRelu": "relu", "kRelu6": "relu6", "kTanh": "tanh", "kElu": "elu"}
_ACTIVATIONS |= {"kLeakyRelu": "leaky_relu", "1": "sigmoid", "2": "relu", "3": "relu6", "5": "tanh", "7": "elu"}


def _with_window(operation: ConvolutionFacts, window: str) -> ConvolutionFacts:
    given = {name: integers(text) for name, text in _WINDOW.findall(window)}
    # A default is left out of the text, so it is known only if the text is whole.
    ones = (1,) * len(given["size"]) if window.endswith("}") and "size" in given else None
    pads = given.get("pad") or (ones and (0, 0) * len(ones))
    return replace(
        operation,
        kernel=given.get("size"),
        stride=given.get("stride", ones),
        padding=paired(pads[::2], pads[1::2]) if pads else None,
        dilation=given.get("rhs_dilate", ones),
        input_dilation=given.get("lhs_dilate"),
        kernel_reversed=tuple(map(bool, given["rhs_reversal"])) if any(given.get("rhs_reversal", ())) else None,
    )


def _with_attributes(operation: ConvolutionFacts, call: re.Match[str]) -> ConvolutionFacts:
    precisions = (call["precision"] or "").lower().split(",")
    batch_groups = integers(call["batch_groups"] or "1")[0]
    others = set(re.findall(r"([a-z_]+)=", re.sub(r"\{.*?\}", "", call["others"]))) - _REMARKS
    return replace(
        _with_window(operation, call["window"] or ""),
        batch_groups=batch_groups if batch_groups > 1 else None,
        precision=next((word for word in ("highest", "high") if word in precisions), None),
        left_out=(("an attribute that minrepro does not know",) if others else ()),
    )


def _with_fusion(operation: ConvolutionFacts, config: str) -> ConvolutionFacts:
    scale, side = (re.search(name + _NUMBER, config) for name in ("conv_result_scale", "side_input_scale"))
    mode = re.search(r'activation_mode"*:"*(\w{1,20})["},]', config)
    return replace(
        operation,
        scale=float(scale[1]) if scale and float(scale[1]) != 1 else None,
        side_input_scale=float(side[1]) or None if side else None,
        activation=_ACTIVATIONS.get(mode[1]) if mode else None,
    )


def _labels(call: re.Match[str]) -> tuple[str, str, str] | None:
    labels = (call["x"] or "", call["w"] or "", call["y"] or "")
    digits = "0123456789"[: len(labels[0].replace("?", "")) - 2]
    expected = (sorted(letters + digits) for letters in ("bf", "io", "bf"))
    return labels if all(sorted(have.replace("?", "", 1)) == want for have, want in zip(labels, expected)) else None


def _placed(
    base: ConvolutionFacts, direction: Direction, labels: tuple[str, str, str] | None, arrays: list[Array | None]
) -> tuple[ConvolutionFacts, bool]:
    """Return the operation if its two operands and result are those of this pass, and whether they then agree."""
    order = {"forward": (0, 1, 2), "input_grad": (2, 1, 0), "weight_grad": (0, 2, 1)}[direction]
    placed = [arrays[index] for index in order]
    dtype = next((array.dtype for array in arrays if array), None)
    out_dtype = arrays[2].dtype if arrays[2] and arrays[2].dtype != dtype else None
    operation = replace(base, direction=direction, dtype=dtype, out_dtype=out_dtype)
    if labels is None:
        return operation, True
    x, w, y = (a.in_order(*axes) if a else None for a, axes in zip(placed, zip(labels, ("bf", "oi", "bf"))))
    plain = [label.replace("?", "") for label in labels]
    operation = replace(operation.with_shapes(x, w, y), layouts=(plain[0], plain[1], plain[2])).sound()
    smallest = operation.smallest_input()
    checks = [
        not (x and y) or x[0] == y[0] * (base.batch_groups or 1),
        not (w and y) or w[0] == y[1],
        not (x and w) or x[1] == w[1] * (operation.groups or 0),
        not (w and base.kernel) or w[2:] == base.kernel,
        not (x and smallest) or all(0 <= a - b < step for a, b, step in zip(x[2:], smallest, base.stride or ())),
    ]
    if x is None and set(operation.stride or ()) == {1} and operation.input_dilation is None:
        operation = replace(operation, input_size=smallest)
    return operation, all(checks)


def _agreed(operations: list[ConvolutionFacts]) -> ConvolutionFacts:
    first = operations[0]
    names = (field.name for field in fields(first))
    open_: dict[str, Any] = {n: None for n in names if any(getattr(o, n) != getattr(first, n) for o in operations)}
    return replace(first, **open_)


def _operation(before: str, record: str, dump: Dump, position: int) -> ConvolutionFacts | None:
    call, result, name = _CALL.match(record), _RESULT.search(before), _NAME.search(before)
    if call is None:
        return None
    target = call["target"] or ""
    is_cut_off = not target and result is not None and (name or call["window"] or "conv" in before.lower())
    if not (target.startswith("__cudnn$conv") or is_cut_off) or "Reorder" in target:  # that only rearranges weights
        return None
    known = [each for word, each in _TARGETS.items() if word in target] or ([_NAMES[name[1]]] if name else [])
    operands = [found for found in OPERAND.findall(call["operands"] or "") if any(found)]
    groups = integers(call["groups"])[0] if call["groups"] else 1 if target else None
    base = _with_attributes(ConvolutionFacts("jax", groups=groups), call)
    if "Graph" in target:
        base = replace(base, left_out=(*base.left_out, "the ops of its cuDNN graph"))
    is_fused = "BiasActivation" in target or (not target and len(operands) > 2 and call["window"] is not None)
    base = _with_fusion(replace(base, bias=is_fused or None), record[call.end() :] if target else "")
    output = Array(DTYPES[result[1]], integers(result[2])) if result else None
    return _with_arrays(base, call, output, known or PASSES, dump, position)


def _with_arrays(
    base: ConvolutionFacts,
    call: re.Match[str],
    output: Array | None,
    passes: Sequence[Direction],
    dump: Dump,
    position: int,
) -> ConvolutionFacts:
    operands = [found for found in OPERAND.findall(call["operands"] or "") if any(found)]

    def arrays(after: bool | None) -> list[Array | None]:
        found = []
        for dtype, sizes, operand in [*operands, ("", "", ""), ("", "", "")][:2]:
            inline = Array(DTYPES[dtype], integers(sizes)) if dtype else None
            dumped = None if after is None else dump.operand(operand, position, after)
            found.append(dumped if dumped and (inline is None or inline.shape == dumped.shape) else inline)
        return [*found, output]

    # A dump's operands stand before the call; an error quotes the call first and the dump after it.
    choices = sorted(map(arrays, (False, True, None)), key=lambda choice: choice.count(None))
    for choice in choices:
        readings = [_placed(base, direction, _labels(call), choice) for direction in passes]
        if fitting := [operation for operation, agrees in readings if agrees]:
            return _agreed(fitting)
    return _agreed([operation for operation, _ in readings])


def _fused(found: re.Match[str], packed: str, dump: Dump) -> ConvolutionFacts | None:
    """An HLO convolution says all that it does, so whichever pass it serves, it is rebuilt as a forward one."""
    record = packed[found.end() : found.end() + CONFIG_REACH]
    if (call := _CALL.match(record)) is None or not call["window"]:
        return None
    is_root = "ROOT" in re.split(r"[)}]", packed[max(found.start() - 200, 0) : found.start()])[-1]
    rest = "" if is_root else record[call.end() :]
    ops = tuple(_INSTRUCTION.findall(rest[: root.end()] if (root := re.search(r"ROOT.{0,300}?\(", rest)) else ""))
    base = ConvolutionFacts(
        "jax", groups=integers(call["groups"] or "1")[0] if call["y"] else None, fused_ops=ops or None
    )
    base = replace(
        _with_attributes(base, call), bias="add" in ops or None, activation="relu" if "maximum" in ops else None
    )
    lost = (
        f"the fused {name}" for index, name in enumerate(ops) if name not in ("add", "maximum") or name in ops[:index]
    )
    base = replace(base, left_out=(*base.left_out, *dict.fromkeys(lost)))
    return _with_arrays(base, call, Array(DTYPES[found[1]], integers(found[2])), ["forward"], dump, found.start())


def _facts(packed: str) -> Iterator[ConvolutionFacts]:
    if "__cudnn$fusion" in packed:
        dump = Dump(packed)
        yield from filter(None, (_fused(found, packed, dump) for found in _CONVOLUTION.finditer(packed)))
    if "custom-call(" not in packed and "__cudnn$conv" not in packed:
        return
    dump = Dump(packed)
    starts = [found.start() for found in _START.finditer(packed)]
    if (headless := packed.find("),window={")) >= 0 and "custom-call(" not in packed[:headless]:
        bisect.insort(starts, headless + 2)
    for previous, start, end in zip([0, *starts], starts, [*starts[1:], len(packed)]):
        before, record = packed[max(previous, start - 300) : start], packed[start : min(end, start + CONFIG_REACH)]
        if operation := _operation(before, record, dump, start):
            yield operation


def read(packed: str) -> Iterator[Operation]:
    return (facts.operation() for facts in dict.fromkeys(_facts(packed)))
