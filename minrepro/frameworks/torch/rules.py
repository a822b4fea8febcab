"""Which sizes are coupled in PyTorch's ops that have no family, and which calls have a simpler form."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.torch import ctc
from minrepro.frameworks.torch.calls import BACKWARD
from minrepro.model.literals import Ref
from minrepro.model.program import Program
from minrepro.model.size_parameters import SizeParameters, Sizes
from minrepro.ops.base import spatial_names

_DEFAULTS = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0, "groups": 1, "num_layers": 1}
_PER_CHANNEL = ("weight", "bias", "running_mean", "running_var")


def _image_axes(rank: int) -> tuple[str, ...]:
    return ("batch", "channels", *spatial_names(rank - 2))[:rank]


def _instance_norm(view: CallView) -> Iterator[SizeParameters]:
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


def _grid_sample(view: CallView) -> Iterator[SizeParameters]:
    x, grid = view.shape("input"), view.shape("grid")
    if len(grid) != len(x) or grid[:1] != x[:1]:
        raise NoRule
    outputs = tuple(f"output {axis}" for axis in spatial_names(len(x) - 2))
    parameters = view.labelled({"input": _image_axes(len(x)), "grid": ("batch", *outputs, "coordinates")})
    yield replace(parameters, floors={"coordinates": grid[-1]})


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


_RULES: dict[str, Callable[[CallView], Iterator[SizeParameters]]] = {
    "instance_norm": _instance_norm,
    "group_norm": _group_norm,
    "grid_sample": _grid_sample,
    "view": _reshape,
    "reshape": _reshape,
}


def size_parameters(view: CallView) -> Iterator[SizeParameters]:
    has_public_names = not view.call.target.startswith("torch.ops.")
    if view.call.name in _RULES and has_public_names:
        yield from _RULES[view.call.name](view)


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
    if call.name == "instance_norm" and view.has("running_mean"):
        yield program.with_call(view.index, call.with_values(running_mean=None, running_var=None))
    if call.name == ctc.NAME:
        yield from ctc.rewrites(view)
    if call.target == BACKWARD and isinstance(gradient := call.get("gradient"), Ref):
        tensor = program.inputs.get(gradient.name)
        if tensor is not None and tensor.values.data is None:
            yield program.with_inputs({gradient.name: replace(tensor, like=call.operands[0])})
