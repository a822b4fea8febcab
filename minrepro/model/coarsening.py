"""Keeps of the literal arguments of calls only what is known to be safe to share.

Sizes, axes and modes say how a call works, and stay. A number that takes part as a tensor's element would, as in
`x[0] = salary`, may be data: only its sign and its power of ten stay. Those are enough for an overflow to show.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from minrepro.model.literals import Value, map_leaves
from minrepro.model.masking import Mask
from minrepro.model.program import Call

_ELEMENT_NAMES = re.compile(
    r"\w*values?|scalars?|other|input|self|data|x|y|a|b|min|max|low|high|mean|std|test_element|seed|from_?|to"
)
_SIZE_NAMES = re.compile(r"size|shape|dim|num|len|count|repeat|split|chunk|step|bins|pad|depth|max_|^[kmn]$|^[A-Z]")
_RATIO_NAMES = re.compile(r"scale_factors?|scales(_\w)?|\w+_ratio")  # they decide a shape
_MODE_NAMES = re.compile(
    r"mode|format|reduc|padding|activation|approx|method|type|device|backend|layout|direction|kind|side|norm|index"
    r"|interpolation|align|driver|^(ord|p|UPLO)$"
)
_MODE = re.compile(r"[A-Za-z][A-Za-z_-]{0,30}\d?(:\d{1,2})?")
_LAYOUT = re.compile(r"[A-Z\d]{2,8}")  # one letter or digit for each axis, as in "NHWC" or "OI012"
_EQUATION = re.compile(r"[A-Za-z., ]*(->[A-Za-z. ]*)?")
_SMALL_SETTING = 1024
_LARGEST_FLOATS = (65504.0, 3.3895314e38, 3.4028235e38, 1.7976931e308)  # of float16, bfloat16, float32 and float64


def _power_of_ten(number: float, rounds_up: bool) -> float:
    exponent = math.log10(abs(number))
    whole = min(math.ceil(exponent), 308) if rounds_up else math.floor(exponent)
    if isinstance(number, int):
        size: int = 10 ** min(whole, 18)
        return size if number > 0 else -size
    return math.copysign(float(f"1e{whole}"), number)


@dataclass(frozen=True)
class Coarsening:
    """Makes literals safe. A number that the `error` quotes is rounded up, so that it is still too large."""

    mask: Mask
    error: str = ""

    def _is_plain(self, number: float) -> bool:
        if isinstance(number, int):
            return self.mask.is_safe_number(number)
        if not math.isfinite(number) or abs(number) == 0.5:
            return True
        if number.is_integer() and self.mask.is_safe_number(int(number)):
            return True
        return any(math.isclose(abs(number), largest, rel_tol=1e-6) for largest in _LARGEST_FLOATS)

    def element(self, value: Any, rounds_up: bool = False) -> Any:
        """Return what may be shared of a scalar that goes into a tensor."""
        if isinstance(value, complex):
            return complex(self.element(value.real), self.element(value.imag))
        if type(value) not in (int, float) or self._is_plain(value):
            return value
        is_quoted = re.search(rf"(?<![\d.]){re.escape(str(value))}(?!\d)", self.error) is not None
        return _power_of_ten(value, rounds_up or is_quoted)

    def _text(self, text: str, target: str, name: str) -> str:
        if "einsum" in target.lower() and _EQUATION.fullmatch(text):
            return text
        if name == "dimension_numbers" and _LAYOUT.fullmatch(text):
            return text
        is_mode = _MODE.fullmatch(text) and (_MODE_NAMES.search(name) or self.mask.text(text) == text)
        return text if is_mode or name == "source" else ""

    def _leaf(self, leaf: Any, target: str, name: str, is_element: bool, reach: int, rounds_up: bool) -> Any:
        if isinstance(leaf, str):
            return self._text(leaf, target, name)
        if is_element or isinstance(leaf, complex):
            return self.element(leaf, rounds_up)
        if type(leaf) is float:
            digits = 3 if abs(leaf) < 1 else 2  # 0.999 is a usual setting
            is_setting = _RATIO_NAMES.fullmatch(name) or float(f"{leaf:.{digits}g}") == leaf
            return leaf if is_setting and abs(leaf) <= _SMALL_SETTING else self.element(leaf, rounds_up)
        if type(leaf) is int:
            is_size = _SIZE_NAMES.search(name) if name else not target.endswith("item__")
            return leaf if is_size or abs(leaf) <= max(reach, _SMALL_SETTING) else self.element(leaf, rounds_up)
        return leaf

    def call(self, call: Call, reach: int = 0, has_failed: bool = False) -> Call:
        """Return the call with safe literals. `reach` is the size of its largest tensor, which positions are within."""
        args = []
        for position, arg in enumerate(call.args):
            name = arg.name or ""
            is_element = _is_element(call.target, name, position)

            def changed(leaf: Value, name: str = name, is_element: bool = is_element) -> Any:
                return self._leaf(leaf, call.target, name, is_element, reach, has_failed)

            args.append(replace(arg, value=map_leaves(arg.value, changed)))
        return replace(call, args=tuple(args))

    def described_call(self, call: dict[str, Any]) -> dict[str, Any]:
        """Do the same for a call of a graph, which is JSON."""
        reach = max(self.mask.sizes, default=0)

        def changed(data: Any, name: str, is_element: bool) -> Any:
            if isinstance(data, list):
                return [changed(item, name, is_element) for item in data]
            if not isinstance(data, dict):
                return self._leaf(data, call["target"], name, is_element, reach, False)
            if "target" in data:  # in the body of a function
                return self.described_call(data)
            holders = data.keys() & {"list", "slice", "complex", "args", "calls", "returns"}
            return {**data, **{key: changed(data[key], name, is_element) for key in holders}}

        args = []
        for position, arg in enumerate(call["args"]):
            name = arg["name"] or ""
            is_element = not arg.get("structural") and _is_element(call["target"], name, position)
            args.append({**arg, "value": changed(arg["value"], name, is_element)})
        return {**call, "args": args}


def _is_element(target: str, name: str, position: int) -> bool:
    function = target.rpartition(".")[2]
    if function in ("__getitem__", "__setitem__"):
        return position == 2
    is_operator = function.startswith("__") or target.startswith("operator.")
    is_range = function in ("arange", "linspace", "Range")
    return is_operator or (is_range and name != "steps") or _ELEMENT_NAMES.fullmatch(name) is not None
