"""XLA's cuDNN custom calls, as warnings, errors and module dumps print them."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from minrepro.logs.limits import integers
from minrepro.logs.operation import PASSES, Direction, Operation, paired
from minrepro.model.strides import Shape
from minrepro.model.tensor import Tensor

_DTYPES = {
    "bf16": "bfloat16",
    "f8e4m3fn": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"c{bits}": f"complex{bits}" for bits in (64, 128)},
    **{
        f"{letter}{bits}": f"{name}{bits}" for letter, name in (("s", "int"), ("u", "uint")) for bits in (8, 16, 32, 64)
    },
}
_ARRAY = rf"({'|'.join(_DTYPES)})\[([0-9,]{{0,200}})\](?:\{{[^{{}}]{{0,80}}\}})?"
_START = re.compile(r"custom-call\(|window=\{(?<!\),window=\{)")
_RESULT = re.compile(rf"\({_ARRAY},(?:f32\[\],){{0,4}}u8\[[0-9]{{1,20}}\](?:\{{0\}})?\)$")
_CALL = re.compile(
    r"(?:custom-call\((?P<operands>(?:[^()]|\(\d{1,3}\)){0,1500})\)?,?)?"
    r"(?:window=\{(?P<window>[\w=-]{0,400}\}?),?)?"
    r"(?:dim_labels=(?P<x>[bf0-9?]{3,12})_(?P<w>[io0-9?]{3,12})->?(?P<y>[bf0-9?]{3,12}),?)?"
    r"(?:feature_group_count=(?P<groups>[0-9]{1,40}),)?(?:batch_group_count=[0-9]{1,40},)?"
    r'(?:custom_call_target="{0,2}(?P<target>[\w$]{1,60})")?'
)
_OPERAND = re.compile(rf"(?:{_ARRAY})?%?([\w.-]{{0,200}})(?:,|$)")
_DEFINITION = re.compile(rf"={_ARRAY}(?:convert\((?:{_ARRAY})?%?([\w.-]{{1,200}})\)|[a-z-]{{1,40}}\()")
_NAME_BACKWARDS = re.compile(r"[\w.-]*")
_WINDOW = re.compile(r"(size|stride|pad|lhs_dilate|rhs_dilate)=([-0-9_x]+)(?=[splr}])")
_NUMBER = r'"*:(-?[0-9]{1,20}(?:\.[0-9]{1,30})?(?:e[-+]?[0-9]{1,3})?)[,}]'
_TARGETS: dict[str, Direction] = {"BackwardInput": "input_grad", "BackwardFilter": "weight_grad", "Forward": "forward"}
_NAMES: dict[str, Direction] = {"-bw-input": "input_grad", "-bw-filter": "weight_grad", "": "forward"}
_NAME = re.compile(r"cudnn-conv(-bw-input|-bw-filter|)(?:-bias-activation)?[.0-9]{0,20}=\(")
_ACTIVATIONS = {"kSigmoid": "sigmoid", "kRelu": "relu", "kRelu6": "relu6", "kTanh": "tanh", "kElu": "elu"}
_ACTIVATIONS |= {"kLeakyRelu": "leaky_relu", "1": "sigmoid", "2": "relu", "3": "relu6", "5": "tanh", "7": "elu"}
_CONFIG_REACH = 6000
_MAX_CONVERTS = 8


@dataclass(frozen=True)
class _Array:
    dtype: str
    shape: Shape
    converts: str | None = None  # the instruction whose result this is a conversion of

    def in_order(self, labels: str, leading: str) -> Shape | None:
        """Return the sizes with channels first. A `?` marks the axis that vectorised channels were split into."""
        if len(labels) != len(self.shape):
            return None
        sizes = dict(zip(labels, self.shape))
        sizes[leading[1]] *= sizes.pop("?", 1)
        return tuple(sizes[letter] for letter in (*leading, *sorted(set(sizes) - set(leading))))


class _Dump:
    """The instructions of every module in the log. Modules reuse names, so a name is looked up near a position."""

    def __init__(self, packed: str) -> None:
        self._definitions: dict[str, list[tuple[int, _Array]]] = {}
        for found in _DEFINITION.finditer(packed):
            backwards = _NAME_BACKWARDS.match(packed[max(found.start() - 200, 0) : found.start()][::-1])
            name = (backwards[0] if backwards else "")[::-1].lstrip("0123456789").removeprefix("ROOT")
            array = _Array(_DTYPES[found[1]], integers(found[2]), found[5])
            self._definitions.setdefault(name, []).append((found.start(), array))

    def _find(self, name: str | None, position: int, after: bool) -> tuple[int, _Array] | None:
        known = self._definitions.get(name, []) if name else []
        index = bisect.bisect_left(known, position, key=lambda item: item[0]) - (not after)
        return known[index] if 0 <= index < len(known) else None

    def operand(self, name: str, position: int, after: bool) -> _Array | None:
        """XLA widens the operands of a mixed convolution itself, so a widening `convert` is not the program's."""
        if (found := self._find(name, position, after)) is None:
            return None
        for _ in range(_MAX_CONVERTS):
            source = self._find(found[1].converts, found[0], after=False)
            if source is None or Tensor((), source[1].dtype).item_bytes >= Tensor((), found[1].dtype).item_bytes:
                break
            found = source
        return found[1]


def _with_window(operation: Operation, window: str) -> Operation:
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
    )


def _with_fusion(operation: Operation, config: str) -> Operation:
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
    base: Operation, direction: Direction, labels: tuple[str, str, str] | None, arrays: list[_Array | None]
) -> tuple[Operation, bool]:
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
        not (x and y) or x[0] == y[0],
        not (w and y) or w[0] == y[1],
        not (x and w) or x[1] == w[1] * (operation.groups or 0),
        not (w and base.kernel) or w[2:] == base.kernel,
        not (x and smallest) or all(0 <= a - b < step for a, b, step in zip(x[2:], smallest, base.stride or ())),
    ]
    if x is None and set(operation.stride or ()) == {1} and operation.input_dilation is None:
        operation = replace(operation, input_size=smallest)
    return operation, all(checks)


def _agreed(operations: list[Operation]) -> Operation:
    first = operations[0]
    names = (field.name for field in fields(first))
    open_: dict[str, Any] = {n: None for n in names if any(getattr(o, n) != getattr(first, n) for o in operations)}
    return replace(first, **open_)


def _operation(before: str, record: str, dump: _Dump, position: int) -> Operation | None:
    call, result, name = _CALL.match(record), _RESULT.search(before), _NAME.search(before)
    if call is None:
        return None
    target = call["target"] or ""
    is_cut_off = not target and result is not None and (name or call["window"] or "conv" in before.lower())
    if not (target.startswith("__cudnn$conv") or is_cut_off):
        return None
    known = [each for word, each in _TARGETS.items() if word in target] or ([_NAMES[name[1]]] if name else [])
    operands = [found for found in _OPERAND.findall(call["operands"] or "") if any(found)]
    groups = integers(call["groups"])[0] if call["groups"] else 1 if target else None
    base = _with_window(Operation("jax", groups=groups), call["window"] or "")
    is_fused = "BiasActivation" in target or (not target and len(operands) > 2 and call["window"] is not None)
    base = _with_fusion(replace(base, bias=is_fused or None), record[call.end() :] if target else "")
    output = _Array(_DTYPES[result[1]], integers(result[2])) if result else None

    def arrays(after: bool | None) -> list[_Array | None]:
        found = []
        for dtype, sizes, operand in [*operands, ("", "", ""), ("", "", "")][:2]:
            inline = _Array(_DTYPES[dtype], integers(sizes)) if dtype else None
            dumped = None if after is None else dump.operand(operand, position, after)
            found.append(dumped if dumped and (inline is None or inline.shape == dumped.shape) else inline)
        return [*found, output]

    # A dump's operands stand before the call; an error quotes the call first and the dump after it.
    choices = sorted(map(arrays, (False, True, None)), key=lambda choice: choice.count(None))
    for choice in choices:
        readings = [_placed(base, direction, _labels(call), choice) for direction in known or PASSES]
        if fitting := [operation for operation, agrees in readings if agrees]:
            return _agreed(fitting)
    return _agreed([operation for operation, _ in readings])


def read(packed: str) -> Iterator[Operation]:
    if "custom-call(" not in packed and "__cudnn$conv" not in packed:
        return
    dump = _Dump(packed)
    starts = [found.start() for found in _START.finditer(packed)]
    if (headless := packed.find("),window={")) >= 0 and "custom-call(" not in packed[:headless]:
        bisect.insort(starts, headless + 2)
    for previous, start, end in zip([0, *starts], starts, [*starts[1:], len(packed)]):
        before, record = packed[max(previous, start - 300) : start], packed[start : min(end, start + _CONFIG_REACH)]
        if operation := _operation(before, record, dump, start):
            yield operation
