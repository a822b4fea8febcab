"""Inputs that are DTensors. One process plays the first rank, since most of their errors come before any exchange."""

from __future__ import annotations

import math
from dataclasses import replace

from minrepro.frameworks.spelling import quoted, tuple_text
from minrepro.frameworks.torch.regions import GROUP_OF_ONE
from minrepro.model.program import Program
from minrepro.model.strides import Shape
from minrepro.model.tensor import Tensor
from minrepro.model.variant import Variant

IMPORTS = (
    *(
        (rf"{name}[.(]", f"from torch.distributed.tensor import {name}")
        for name in ("DTensor", "Partial", "Replicate", "Shard")
    ),
    (r"FakeStore\(", "from torch.testing._internal.distributed.fake_pg import FakeStore"),
)


def has_dtensors(program: Program) -> bool:
    return any(tensor.placements for tensor in program.inputs.values())


def as_local(program: Program) -> Program:
    """Return the program on the parts that the rank held, as plain tensors."""
    if not any(tensor.placements for tensor in program.tensors.values()):
        return program
    calls = (
        replace(call, results=tuple(replace(r, tensor=replace(r.tensor, placements=())) for r in call.results))
        for call in program.calls
    )
    return replace(program.map_inputs(lambda tensor: replace(tensor, placements=())), calls=tuple(calls))


def _mesh(tensor: Tensor) -> Shape:
    return tuple(placement.ranks for placement in tensor.placements)


def _mesh_names(program: Program) -> dict[Shape, str]:
    meshes = dict.fromkeys(_mesh(tensor) for tensor in program.inputs.values() if tensor.placements)
    return {mesh: f"mesh{number + 1}" if number else "mesh" for number, mesh in enumerate(meshes)}


def setup_lines(program: Program) -> list[str]:
    """Return the lines that make the process group and the meshes."""
    names = _mesh_names(program)
    if not names:
        return []
    ranks = max(map(math.prod, names))
    pretence = f'dist.init_process_group("fake", store=FakeStore(), rank=0, world_size={ranks})'
    device = quoted("cuda" if program.on_gpu else "cpu")
    meshes = (f"{name} = dist.init_device_mesh({device}, {tuple_text(mesh)})" for mesh, name in names.items())
    return [pretence if ranks > 1 else GROUP_OF_ONE, *meshes]


def distributed(local: str, tensor: Tensor, program: Program) -> str:
    """Return the expression that makes a DTensor of this rank's part."""
    placements = ", ".join(f"{each.kind}({each.axis if each.kind == 'Shard' else ''})" for each in tensor.placements)
    return f"DTensor.from_local({local}, {_mesh_names(program)[_mesh(tensor)]}, [{placements}])"


ON_PLAIN_TENSORS = Variant(
    name="on plain tensors",
    advice="make this call on plain tensors, from `full_tensor()` or `to_local()`",
    applies=has_dtensors,
    rewrite=as_local,
    is_same_call=False,
)
