"""Primitives that only a public function makes, such as cuDNN's. A backward one is the gradient of that function."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from minrepro.frameworks.domains import MASKED
from minrepro.frameworks.jax.lift import Equation, Opaque, make_call
from minrepro.model.literals import Ref, Symbol, Value
from minrepro.model.program import Arg, Call, Program
from minrepro.model.tensor import Tensor, Values

LSTM = "jax.experimental.rnn.lstm"
ATTENTION = "jax.nn.dot_product_attention"
_LSTM_SIZES = ("input_size", "hidden_size", "num_layers", "dropout", "bidirectional")
_HEADS_FIRST = 1  # JAX's number for the layout that the public function does not offer
Describe = Callable[[Value], "Tensor | None"]


@dataclass(frozen=True)
class Lifted:
    """A public call, and for a backward primitive the gradient that reached its first result."""

    call: Call
    cotangent: Value = None
    result_path: tuple[int, ...] = ()


def _attention_call(equation: Equation, describe: Describe) -> Call:
    query, key, value, bias, query_lengths, key_lengths = equation.operands[:6]
    tensor, mask_type = describe(query), str(equation.params.get("mask_type"))
    if tensor is None or equation.params.get("layout") == _HEADS_FIRST:
        raise Opaque
    options: dict[str, Value] = {}
    if (given := describe(bias)) is not None and given.elements:  # an operand that is not used is empty
        options["bias"] = bias
    if isinstance(scale := equation.get("scale"), float) and not math.isclose(scale, tensor.shape[-1] ** -0.5):
        options["scale"] = scale
    if "CAUSAL" in mask_type:
        options["is_causal"] = True
    if "PADDING" in mask_type:
        options |= {"query_seq_lengths": query_lengths, "key_value_seq_lengths": key_lengths}
    if isinstance(window := equation.get("sliding_window_length"), int):
        options["local_window_size"] = (window - 1, 0)
    named = (Arg.option(name, option) for name, option in (options | {"implementation": "cudnn"}).items())
    return make_call(ATTENTION, *named, query=query, key=key, value=value)


def with_boolean_mask(program: Program) -> Program | None:
    """Return a lone attention call with a mask for its bias, if that can have been one.

    JAX turns a mask into a bias before the primitive, but gives it another backward kernel, with no gradient for it.
    """
    call = program.calls[0]
    bias = call.get("bias") if call.target == ATTENTION else None
    if not isinstance(bias, Ref) or (tensor := program.inputs.get(bias.name)) is None:
        return None
    data = tensor.values.data
    if data is not None and not ((data.array == 0) | (data.array <= MASKED)).all():
        return None
    values = Values("ones") if data is None else Values.recorded(data.array == 0)
    args = tuple(replace(arg, name="mask") if arg.name == "bias" else arg for arg in call.args)
    mask = replace(tensor, dtype="bool", values=values, requires_grad=False)
    return program.with_call(0, replace(call, args=args)).with_inputs({bias.name: mask})


def _lstm_call(equation: Equation, operands: tuple[Value, ...]) -> Call:
    named = dict(zip(("x", "h", "c", "weights", "lengths"), operands))
    return make_call(LSTM, **named, **{name: equation.get(name) for name in _LSTM_SIZES})


def _pooling_call(equation: Equation) -> Call:
    is_minimum = equation.params.get("select_prim") == {"opaque": "Primitive", "name": "le"}
    return make_call(
        "jax.lax.reduce_window",
        *equation.options(base_dilation=1, window_dilation=1),
        operand=equation.operands[1],
        init_value=math.inf if is_minimum else -math.inf,
        computation=Symbol("lax.min" if is_minimum else "lax.max"),
        **{name: equation.get(name) for name in ("window_dimensions", "window_strides", "padding")},
    )


def _lifted(equation: Equation, describe: Describe) -> Lifted | None:
    operands = equation.operands
    match equation.primitive.removesuffix("_wrapper"):
        case "dot_product_attention_fwd":
            return Lifted(_attention_call(equation, describe))
        case "dot_product_attention_bwd":
            return Lifted(_attention_call(equation, describe), operands[-1])
        case "rnn_fwd":
            return Lifted(_lstm_call(equation, operands))
        case "rnn_bwd":
            return Lifted(_lstm_call(equation, (*operands[3:7], operands[-1])), operands[0], (0,))
        case "select_and_gather_add":  # the tangent of pooling, which is met while a transform is under way
            return Lifted(_pooling_call(equation))
        case "select_and_scatter_add":
            return Lifted(_pooling_call(equation), operands[0])
    return None


def lift_custom(equation: Equation, describe: Describe) -> Lifted | None:
    """Return None for any other primitive, and for a form that the public function cannot make."""
    try:
        return _lifted(equation, describe)
    except (Opaque, KeyError, ValueError):
        return None
