"""Which sizes of PyTorch's ops are coupled, and which of them have a simpler form."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from minrepro.frameworks.call_view import CallView, NoRule, batch_names, spatial_names
from minrepro.frameworks.convolution import Convolution, convolution_parameters
from minrepro.frameworks.torch import ctc
from minrepro.frameworks.torch.calls import BACKWARD, CONVOLUTION, RNN_MODULES, image_of
from minrepro.model.literals import Ref
from minrepro.model.program import Call, Program
from minrepro.model.size_parameters import SizeParameters, Sizes

_DEFAULTS = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0, "groups": 1, "num_layers": 1}
_PER_CHANNEL = ("weight", "bias", "running_mean", "running_var")


def _convolution(view: CallView) -> Iterator[SizeParameters]:
    x, w, groups = view.shape(image_of(view.call)), view.shape("weight"), view.integer("groups", 1)
    count, transposed = len(w) - 2, "transpose" in view.call.name or bool(view.call.get("transposed"))
    if count < 1 or len(x) != len(w) or groups < 1 or w[0] % groups or x[1] != (w[0] if transposed else w[1] * groups):
        raise NoRule
    is_named = isinstance(view.call.get("padding"), str)
    padding = (0,) * count if is_named else view.integers("padding", count, 0)
    stride, dilation = view.integers("stride", count, 1), view.integers("dilation", count, 1)
    outputs = w[1] if transposed else w[0] // groups
    extra = view.integers("output_padding", count, 0)

    def build(conv: Convolution) -> Program | None:
        channels = (conv.in_channels, conv.out_per_group) if transposed else (conv.out_channels, conv.in_per_group)
        return view.changed(
            **{image_of(view.call): (conv.batch, conv.in_channels, *conv.size)},
            z=(conv.batch, conv.out_channels, *conv.output_size),  # what a fused convolution adds
            weight=(*channels, *conv.kernel),
            bias=(conv.out_channels,),
            stride=conv.stride,
            padding=view.call.get("padding") if is_named else conv.low,
            output_padding=tuple(min(pad, step - 1) for pad, step in zip(extra, conv.stride)),
            dilation=conv.dilation,
            groups=conv.groups,
        )

    conv = Convolution(x[0], groups, x[1] // groups, outputs, x[2:], w[2:], stride, padding, padding, dilation)
    return convolution_parameters(conv, build, transposed, view.call.get("padding") == "same")


def _image_axes(rank: int) -> tuple[str, ...]:
    return ("batch", "channels", *spatial_names(rank - 2))[:rank]


def _channel_norm(view: CallView) -> Iterator[SizeParameters]:
    yield view.labelled({"input": _image_axes(len(view.shape("input"))), **dict.fromkeys(_PER_CHANNEL, ("channels",))})


def _group_norm(view: CallView) -> Iterator[SizeParameters]:
    x, groups = view.shape("input"), view.integer("num_groups")
    if len(x) < 2 or groups < 1 or x[1] % groups:
        raise NoRule
    axes = spatial_names(len(x) - 2)

    def build(new: Sizes) -> Program | None:
        channels = new["groups"] * new["channels per group"]
        shape = (new["batch"], channels, *(new[axis] for axis in axes))
        return view.changed(input=shape, weight=(channels,), bias=(channels,), num_groups=new["groups"])

    yield SizeParameters(
        {"batch": x[0], "groups": groups, "channels per group": x[1] // groups, **dict(zip(axes, x[2:]))}, build
    )


def _attention(view: CallView) -> Iterator[SizeParameters]:
    q, k, v = (view.shape(name) for name in ("query", "key", "value"))
    lead = ("batch", "heads") if len(q) == 4 else batch_names(len(q) - 2)
    mask_rank = len(view.shape("attn_mask")) if view.has("attn_mask") else 0
    # Self-attention first: equal lengths let one tensor serve for all three.
    lengths = [("query length", "key length")]
    if q[-2:-1] == k[-2:-1]:
        lengths.insert(0, ("length", "length"))
    for rows, columns in lengths:
        value_size = "head size" if v[-1:] == q[-1:] else "value size"
        yield view.labelled(
            {
                "query": (*lead, rows, "head size"),
                "key": (*lead, columns, "head size"),
                "value": (*lead, columns, value_size),
                "attn_mask": (*lead, rows, columns)[len(q) - mask_rank :],
            }
        )


def _grid_sample(view: CallView) -> Iterator[SizeParameters]:
    x, grid = view.shape("input"), view.shape("grid")
    if len(grid) != len(x) or grid[:1] != x[:1]:
        raise NoRule
    outputs = tuple(f"output {axis}" for axis in spatial_names(len(x) - 2))
    parameters = view.labelled({"input": _image_axes(len(x)), "grid": ("batch", *outputs, "coordinates")})
    yield replace(parameters, floors={"coordinates": grid[-1]})


def _rnn(view: CallView) -> Iterator[SizeParameters]:
    x = view.shape("input")
    axes = ("length",) if len(x) == 2 else ("batch", "length") if view.call.get("batch_first") else ("length", "batch")
    if len(x) != len(axes) + 1 or view.call.get("hx"):
        raise NoRule
    sizes = {"input size": x[-1], "hidden size": view.integer("hidden_size"), "layers": view.integer("num_layers", 1)}

    def build(new: Sizes) -> Program | None:
        shape = (*(new[axis] for axis in axes), new["input size"])
        return view.changed(
            input=shape, input_size=new["input size"], hidden_size=new["hidden size"], num_layers=new["layers"]
        )

    yield SizeParameters({**dict(zip(axes, x)), **sizes}, build)


def _linear(view: CallView) -> Iterator[SizeParameters]:
    x = (*batch_names(len(view.shape("input")) - 1), "input features")
    yield view.labelled({"input": x, "weight": ("output features", "input features"), "bias": ("output features",)})


def _matmul(view: CallView) -> Iterator[SizeParameters]:
    other = "other" if view.has("other") else "mat2"
    a, b = len(view.shape("input")), len(view.shape(other))
    lead = batch_names(max(a, b, 2) - 2)
    yield view.labelled({"input": (*lead, "rows", "inner size")[-a:], other: (*lead, "inner size", "columns")[-b:]})


def _reshape(view: CallView) -> Iterator[SizeParameters]:
    """Yield both shapes as products of the same factors, where there are such."""
    old, argument = view.shape("input"), "size" if view.call.get("size") is not None else "shape"
    value = view.call.get(argument)
    new = view.integers(argument, len(value)) if isinstance(value, tuple) and value else ()
    known = math.prod(size for size in new if size != -1)
    full = tuple(math.prod(old) // known if size == -1 and known else size for size in new)
    ends = [[math.prod(shape[: i + 1]) for i in range(len(shape))] for shape in (old, full)]
    cuts = sorted({1, *ends[0], *ends[1]})
    if not new or math.prod(old) != math.prod(full) or cuts[0] < 1 or any(b % a for a, b in itertools.pairwise(cuts)):
        raise NoRule
    factors = {f"factor {index}": (low, high) for index, (low, high) in enumerate(itertools.pairwise(cuts))}

    def build(sizes: Sizes) -> Program | None:
        before, after = (
            tuple(
                math.prod(sizes[name] for name, (low, high) in factors.items() if start <= low and high <= end)
                for start, end in zip([1, *axis_ends], axis_ends)
            )
            for axis_ends in ends
        )
        return view.changed(input=before, **{argument: tuple(-1 if a == -1 else b for a, b in zip(new, after))})

    yield SizeParameters({name: high // low for name, (low, high) in factors.items()}, build)


_RULES: tuple[tuple[str, Callable[[CallView], Iterator[SizeParameters]]], ...] = (
    (CONVOLUTION, _convolution),
    (r"batch_norm|instance_norm", _channel_norm),
    (r"group_norm", _group_norm),
    (r"scaled_dot_product_attention", _attention),
    (r"grid_sample", _grid_sample),
    (r"LSTM|GRU|RNN", _rnn),
    (r"linear", _linear),
    (r"matmul|mm|bmm", _matmul),
    (r"view|reshape", _reshape),
)


def size_parameters(view: CallView) -> Iterator[SizeParameters]:
    for pattern, rule in _RULES:
        has_its_names = rule is _convolution or not view.call.target.startswith("torch.ops.")
        if re.fullmatch(pattern, view.call.name) and has_its_names:
            yield from rule(view)


def with_defaults(program: Program) -> Program:
    call = program.calls[0]
    if not re.fullmatch(r"conv(_transpose)?[123]d", call.name):
        return program
    defaults = {name: _DEFAULTS[name] for name in ("stride", "padding", "dilation", "groups")}
    return program.with_call(0, call.with_defaults(defaults))


def _lower_ranks(view: CallView) -> Iterator[Program]:
    """Yield conv2d for conv3d, max_pool1d for max_pool2d, and so on."""
    named = re.fullmatch(r"(\D+)([23])d(\D*)", view.call.target)
    if named is None:
        return
    count, program = int(named.group(2)), view.program
    for axis in range(count):
        shorter = (
            replace(arg, value=arg.value[:axis] + arg.value[axis + 1 :])
            if isinstance(arg.value, tuple) and len(arg.value) == count
            else arg
            for arg in view.call.args
        )
        call = replace(view.call, target=f"{named.group(1)}{count - 1}d{named.group(3)}", args=tuple(shorter))
        thinner = program.map_inputs(lambda t, at=axis + 2: t.without_axis(at) if t.rank == count + 2 else t)  # type: ignore[misc]
        yield thinner.with_call(view.index, call)


def rewrites(view: CallView) -> Iterator[Program | None]:
    program, call = view.program, view.call
    spelled_defaults = [
        name
        for name, default in _DEFAULTS.items()
        if any(
            a.name == name and a.optional and a.value in (default, (default,) * 2, (default,) * 3) for a in call.args
        )
    ]
    yield program.with_call(view.index, call.without(*spelled_defaults))
    yield from _lower_ranks(view)
    if call.name in ("batch_norm", "instance_norm") and view.has("running_mean"):
        yield program.with_call(view.index, call.with_values(running_mean=None, running_var=None))
    if call.target in RNN_MODULES and call.get("batch_first") and len(x := view.shape("input")) == 3:
        swapped = view.changed(input=(x[1], x[0], x[2]))
        yield swapped and swapped.with_call(view.index, call.without("batch_first"))
    if call.name == ctc.NAME:
        yield from ctc.rewrites(view)
    if call.target == BACKWARD and isinstance(gradient := call.get("gradient"), Ref):
        tensor = program.inputs.get(gradient.name)
        if tensor is not None and tensor.values.data is None:
            yield program.with_inputs({gradient.name: replace(tensor, like=call.operands[0])})


def rnn_weights(call: Call) -> int:
    inputs, hidden, layers = call.get("input_size"), call.get("hidden_size"), call.get("num_layers", 1)
    if call.target not in RNN_MODULES or not (
        isinstance(inputs, int) and isinstance(hidden, int) and isinstance(layers, int)
    ):
        return 0
    directions, biases = 2 if call.get("bidirectional") else 1, 2 if call.get("bias", True) else 0
    columns = inputs + (layers - 1) * directions * hidden + layers * (hidden + biases)
    return directions * RNN_MODULES[call.target] * hidden * columns
