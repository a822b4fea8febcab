"""Writes a region that is a transform of a function, such as `vmap` or `grad`. A framework gives a table of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from minrepro.frameworks.spelling import tuple_text
from minrepro.frameworks.writer import BATCH_SIZE, Body, Writer
from minrepro.model.program import Region
from minrepro.model.tensor import Tensor

CONSTANT = "constant"  # the form of a tensor that a function closes over, so that a compiler can fold it


@dataclass(frozen=True)
class Transform:
    """How a script applies one transform to the function `{f}`.

    The template may also name `{operands}`, `{tuple}` (the same as a tuple), `{batches}` (a batch of each), `{options}`
    (the region's, each after a comma) and `{argnums}`.
    """

    template: str
    differentiates: bool = False
    takes_all: bool = False  # otherwise the function closes over the tensors that the transform does not follow
    takes_scalar: bool = False  # the function must return one number


@dataclass(frozen=True)
class Transforms:
    """A framework's transforms, by the kind of their region."""

    by_kind: Mapping[str, Transform]
    stack: str  # the function that stacks a list of tensors

    def applied(self, writer: Writer, region: Region, body: Body, lines: list[str]) -> str:
        """Return the expression that runs `body` under the region's transform."""
        transform = self.by_kind[region.kind]
        followed = _followed(transform, region, body.operands)
        variable = [index for index, tensor in enumerate(body.operands) if tensor.form != CONSTANT]
        given = variable if transform.takes_all else followed
        names = [body.parameters[index] for index in given]
        returned = _total(body) if transform.takes_scalar else body.returned
        expression = transform.template.format(
            f=writer.function(names, body.lines, returned, lines),
            operands=", ".join(names),
            tuple=tuple_text(names),
            batches=", ".join(self._batch(writer, region, name) for name in names),
            options=writer.options_of(region, body),
            argnums=_argnums([given.index(index) for index in followed]),
        )
        has_several_gradients = transform.takes_scalar and len(followed) > 1
        if has_several_gradients and self._is_differentiated(writer, region):
            return f"sum(each.sum() for each in {expression})"
        return expression

    def _batch(self, writer: Writer, region: Region, name: str) -> str:
        size = region.get(BATCH_SIZE)
        return f"{name}[None]" if size is None else f"{self.stack}([{name}] * {writer.literal(size)})"

    def _is_differentiated(self, writer: Writer, region: Region) -> bool:
        """Return whether a derivative is taken of the region's result, which must then be one tensor."""
        nest = next(call.regions for call in writer.program.calls if region in call.regions)
        around = (self.by_kind.get(outer.kind) for outer in nest[: nest.index(region)])
        return any(transform is not None and transform.differentiates for transform in around)


def _followed(transform: Transform, region: Region, operands: list[Tensor]) -> list[int]:
    """Return the positions of the operands that the transform maps over, or differentiates."""
    recorded = [index for index, tensor in enumerate(operands) if region.number in tensor.levels]
    candidates = recorded or [index for index, tensor in enumerate(operands) if tensor.form != CONSTANT]
    if not transform.differentiates:
        return candidates
    floats = [index for index in candidates if operands[index].is_float]
    wanted = [index for index in floats if operands[index].requires_grad]
    return wanted or floats[:1] or candidates[:1]


def _argnums(followed: list[int]) -> str:
    if followed in ([], [0]):
        return ""
    return f", {followed[0] if len(followed) == 1 else tuple_text(followed)}"


def _total(body: Body) -> str:
    """Return one real number that depends on all the results of a body."""
    floats = [(text, tensor) for text, tensor in zip(body.returns, body.results) if tensor.is_float]
    terms = [f"abs({text}).sum()" if "complex" in tensor.dtype else f"{text}.sum()" for text, tensor in floats]
    if terms:
        return " + ".join(terms)
    return f"{body.returns[0]}.sum() * 1.0" if body.returns else "0.0"
