"""Restates recorded calls as the public calls that a person would write."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from minrepro.frameworks.torch import kernels, optimizers
from minrepro.frameworks.torch.calls import BACKWARD, GRAD
from minrepro.model.literals import Ref, Symbol, Value, leaves
from minrepro.model.program import Arg, Call, CallResult
from minrepro.model.recording import Event, Operand
from minrepro.model.tensor import Tensor
from minrepro.ops.rnn import CELLS, GATES

_F = "torch.nn.functional."
_ATEN = "torch.ops.aten."
_RNN_NAMES = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "RNN", "rnn_relu": "RNN"}
_REDUCTIONS = ("none", "mean", "sum")
_IGNORED = -100
# Aten ops that `torch` offers under the same name and arguments.
_SAME_IN_TORCH = re.compile(
    r"(add|sub|mul|div|mm|bmm|addmm|cat|relu|sigmoid|tanh|exp|log|sum|mean|gather|index_select)"
)


def tensor_of(event: Event, value: Value) -> Tensor | None:
    return event.operands[int(value.name)].tensor if isinstance(value, Ref) else None


def _call(event: Event, target: str, required: dict[str, Value], **options: tuple[Value, Value]) -> Call:
    """Each option is (value, default), and is left out where they agree. Only the first result is kept."""
    args = [Arg(name, value) for name, value in required.items()]
    for name, (value, default) in options.items():
        if not (value is None or value == default or (isinstance(value, tuple) and set(value) <= {default})):
            args.append(Arg.option(name, value))
    results = tuple(replace(result, path=()) for result in event.call.results[:1])
    return replace(event.call, target=target, args=tuple(args), results=results)


def _convolution(event: Event) -> Call | None:
    get, weight = event.call.get, tensor_of(event, event.call.get("weight"))
    if weight is None or not 3 <= weight.rank <= 5:
        return None
    transposed = get("transposed")
    return _call(
        event,
        f"{_F}conv{'_transpose' if transposed else ''}{weight.rank - 2}d",
        {"input": get("input"), "weight": get("weight")},
        bias=(get("bias"), None),
        stride=(get("stride"), 1),
        padding=(get("padding"), 0),
        output_padding=(get("output_padding") if transposed else None, 0),
        dilation=(get("dilation"), 1),
        groups=(get("groups"), 1),
    )


def _attention(event: Event) -> Call:
    get = event.call.get
    return _call(
        event,
        f"{_F}scaled_dot_product_attention",
        {name: get(name) for name in ("query", "key", "value")},
        attn_mask=(get("attn_bias") or get("attn_mask"), None),
        dropout_p=(get("dropout_p"), 0),
        is_causal=(get("is_causal"), False),
        scale=(get("scale"), None),
    )


def _batch_norm(event: Event) -> Call:
    get = event.call.get
    return _call(
        event,
        f"{_F}batch_norm",
        {name: get(name) for name in ("input", "running_mean", "running_var")},
        weight=(get("weight"), None),
        bias=(get("bias"), None),
        training=(get("training", "no_training" not in event.call.name), False),
    )


def _group_norm(event: Event) -> Call:
    get = event.call.get
    required = {"input": get("input"), "num_groups": get("group")}
    return _call(event, f"{_F}group_norm", required, weight=(get("weight"), None), bias=(get("bias"), None))


def _layer_norm(event: Event) -> Call:
    get = event.call.get
    required = {"input": get("input"), "normalized_shape": get("normalized_shape")}
    return _call(event, f"{_F}layer_norm", required, weight=(get("weight"), None), bias=(get("bias"), None))


def _grid_sample(event: Event) -> Call:
    get = event.call.get
    required = {"input": get("self"), "grid": get("grid")}
    return _call(event, f"{_F}grid_sample", required, align_corners=(True, None))


def _softmax(event: Event) -> Call:
    get = event.call.get
    return _call(event, f"torch.{event.call.name.lstrip('_')}", {"input": get("self"), "dim": get("dim")})


def _nll_loss(event: Event) -> Call:
    get = event.call.get
    reduction, ignored = get("reduction", 1), get("ignore_index", _IGNORED)
    assert isinstance(reduction, int) and isinstance(ignored, int)
    return _call(
        event,
        f"{_F}nll_loss",
        {"input": get("self"), "target": get("target")},
        weight=(get("weight"), None),
        ignore_index=(ctypes.c_int64(ignored).value, _IGNORED),  # an autograd node gives it without its sign
        reduction=(_REDUCTIONS[reduction], "mean"),
    )


def _rnn(event: Event) -> Call | None:
    """`nn.LSTM` and its kin make their own weights, in the layout that cuDNN wants."""
    get, name = event.call.get, event.call.name
    mode, weights = get("mode"), get("params") or get("weight")
    name = CELLS[mode] if name == "_cudnn_rnn" and isinstance(mode, int) else name
    x = tensor_of(event, get("input"))
    first = tensor_of(event, weights[0]) if isinstance(weights, tuple) and weights else None
    if x is None or first is None or first.rank != 2 or x.rank != 3:
        return None
    hidden = first.shape[0] // GATES[name]
    state = get("hx")  # only worth keeping when it carries a graph from an earlier call
    states = [tensor_of(event, leaf) for leaf in leaves(state)]
    call = _call(
        event,
        f"torch.nn.{_RNN_NAMES[name]}",
        {"input": get("input"), "input_size": first.shape[1], "hidden_size": hidden},
        num_layers=(get("num_layers"), 1),
        nonlinearity=("relu" if name == "rnn_relu" else None, None),
        bias=(get("has_biases"), True),
        batch_first=(get("batch_first"), False),
        dropout=(get("dropout"), 0),
        bidirectional=(get("bidirectional"), False),
        dtype=(Symbol(f"torch.{first.dtype}"), Symbol("torch.float32")),
        training=(get("train"), True),
        hx=(state if any(tensor and not tensor.leaf for tensor in states) else None, None),
    )
    paths = ((0,), (1, 0), (1, 1)) if name == "lstm" else ((0,), (1,))
    return replace(call, results=tuple(replace(result, path=path) for result, path in zip(event.call.results, paths)))


_PUBLIC: tuple[tuple[str, Callable[[Event], Call | None]], ...] = (
    (r"torch\.(lstm|gru|rnn_tanh|rnn_relu)|torch\.ops\.aten\._cudnn_rnn", _rnn),
    (r"(torch\.ops\.aten\._?)?convolution(_backward)?", _convolution),
    (r"(torch\.ops\.aten\._)?scaled_dot_product_\w+", _attention),
    (r"torch\.ops\.aten\.(cudnn_batch_norm|_?native_batch_norm(_legit\w*)?)", _batch_norm),
    (r"torch\.ops\.aten\._(log_)?softmax", _softmax),
    (r"(torch\.ops\.aten\.)?nll_loss(2d)?_(for|back)ward", _nll_loss),
    (r"torch\.ops\.aten\.native_group_norm", _group_norm),
    (r"torch\.ops\.aten\.native_layer_norm", _layer_norm),
    (r"torch\.ops\.aten\.cudnn_grid_sampler", _grid_sample),
)


def public(event: Event) -> Event:
    """Return the nearest public spelling.

    For a gradient op, that is its forward call.
    """
    call = event.call
    lift = next((lift for pattern, lift in _PUBLIC if re.fullmatch(pattern, call.target)), None)
    if lift is not None and (lifted := lift(event)):
        return replace(event, call=lifted)
    if call.target.startswith(_ATEN) and _SAME_IN_TORCH.fullmatch(call.name):
        return replace(event, call=replace(call, target=f"torch.{call.name}"))
    return event


def public_call(call: Call, tensors: Mapping[str, Tensor]) -> Call:
    """Return the same for a call of a graph."""
    names = list(dict.fromkeys(call.operands))
    numbered = call.substituted({name: Ref(str(number)) for number, name in enumerate(names)})
    lifted = public(Event(0, numbered, tuple(Operand(0, 0, tensors[name]) for name in names))).call
    return lifted.substituted({str(number): Ref(name) for number, name in enumerate(names)})


def _gradient_call(call: Call) -> Call:
    """Return `torch.autograd.grad` of one tensor as a sink."""
    outputs, inputs = (tuple(leaves(call.get(name))) for name in ("outputs", "inputs"))
    if len(outputs) != 1 or not all(isinstance(leaf, Ref) for leaf in (*outputs, *inputs)):
        return call
    options = [arg for arg in call.args if arg.name not in ("outputs", "inputs")]
    options = [arg for arg in options if any(leaf is not None for leaf in leaves(arg.value))]
    return replace(call, args=(Arg("outputs", outputs[0]), Arg("inputs", inputs), *options), sink=True)


def normalised(event: Event) -> Event:
    """Return the call as recorded, but with one spelling for a backward pass and no device numbers."""
    call = event.call.map_leaves(lambda leaf: "cuda" if isinstance(leaf, str) and leaf.startswith("cuda:") else leaf)
    if call.target in (BACKWARD, "torch.autograd.backward") and call.operands:
        gradient = call.get("gradient") or call.get("grad_tensors")
        gradient = gradient[0] if isinstance(gradient, tuple) and gradient else gradient
        options = [arg for arg in call.args if arg.name in ("retain_graph", "create_graph")]
        options += [Arg("gradient", gradient, optional=True)] if isinstance(gradient, Ref) else []
        call = replace(call, target=BACKWARD, args=(Arg("input", Ref(call.operands[0])), *options), sink=True)
    elif call.target == GRAD:
        call = _gradient_call(call)
    elif kernels.is_launch(call):
        call = kernels.as_recorded(call)
    elif optimizers.is_step(call):
        call = optimizers.as_recorded(call)
    call = replace(call, regions=tuple(region for region in call.regions if region.kind != "recomputation"))
    return replace(event, call=call)


def backward_call(source: CallResult, gradient: str | None = None) -> Call:
    options = (Arg("gradient", Ref(gradient), optional=True),) if gradient else ()
    return Call(BACKWARD, (Arg("input", Ref(source.name)), *options), sink=True)
