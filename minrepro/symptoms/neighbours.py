"""The same call at a slightly smaller size. Libraries switch algorithms at a size, and one step past it may cost."""

from __future__ import annotations

from collections.abc import Iterator

from minrepro.frameworks.base import Framework
from minrepro.model.program import Program
from minrepro.model.tensor import Tensor
from minrepro.model.variant import Variant
from minrepro.reduce.program.axes import all_size_parameters

_MOST_SIZES = 3
_LEAST_SIZE = 16
_LEAST_SHARE = 0.8  # of the size. Work that grows with its cube is then only halved.
_ALIGNMENT = 8


def _below(size: int) -> int:
    """Return the likeliest boundary below a size: a power of two, a multiple of 8, or else one less."""
    power = 1 << ((size - 1).bit_length() - 1)
    aligned = size - size % _ALIGNMENT
    return next(each for each in (power, aligned, size - 1) if _LEAST_SHARE * size <= each < size)


def _is_a_little_smaller(new: Tensor, old: Tensor) -> bool:
    """A size that stands for several axes is rebuilt in another form, which no cut of the operand gives."""
    return new.rank == old.rank and all(_LEAST_SHARE * was <= now <= was for was, now in zip(old.shape, new.shape))


def _cut(old: Tensor, new: Tensor, framework: Framework) -> str:
    axes = ", ".join(":" if was == now else f":{now}" for was, now in zip(old.shape, new.shape))
    keeps_layout = framework.has_strides and old.strides is None
    return f"{{}}[{axes}]{'.contiguous()' if keeps_layout else ''}"


def _variant(name: str, size: int, smaller: Program, templates: dict[str, str]) -> Variant:
    """Its name stays as the call is shrunk. Its advice has the size."""
    return Variant(
        name=f"with {name} a little smaller",
        advice=f"with {name} at {size}",
        rewrite=lambda _: smaller,
        operands=lambda _: templates,
        is_same_call=False,
        keeps_result=False,
    )


def neighbours(program: Program, framework: Framework) -> Iterator[Variant]:
    """Yield variants of this very program, each with one of its largest sizes cut a little."""
    parameters = next(all_size_parameters(program, framework))
    large = [(name, size) for name, size in parameters.sizes.items() if size > _LEAST_SIZE]
    for name, size in sorted(large, key=lambda item: -item[1])[:_MOST_SIZES]:
        smaller = parameters.build({**parameters.sizes, name: _below(size)})
        if smaller is None or smaller.inputs.keys() != program.inputs.keys():
            continue
        pairs = {key: (old, smaller.inputs[key]) for key, old in program.inputs.items() if old.like is None}
        if not all(_is_a_little_smaller(new, old) for old, new in pairs.values()):
            continue
        cuts = {key: _cut(old, new, framework) for key, (old, new) in pairs.items() if old.shape != new.shape}
        yield _variant(name, _below(size), smaller, cuts)
