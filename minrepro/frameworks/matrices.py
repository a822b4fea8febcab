"""What the bindings of matrix products share: one size of the op may stand for several axes of an operand, or none."""

from __future__ import annotations

import abc
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from minrepro.frameworks.binding import Binding, Slot
from minrepro.frameworks.building import Usage
from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.model.program import Program
from minrepro.model.strides import Shape
from minrepro.ops.base import OUTPUT
from minrepro.ops.matmul import A, B, Matmul

Labels = tuple[str, ...]  # for each axis of an operand: "batch", "rows", "inner", "columns", or "" if it stays
_LABELS_OF_ROLE = {A: ("batch", "rows", "inner"), B: ("batch", "inner", "columns")}


def _sizes_of(label: str, labels: Labels, shape: Shape) -> Shape:
    return tuple(size for each, size in zip(labels, shape) if each == label)


def _spread(total: int, like: Shape) -> Shape:
    """Return sizes whose product is `total`: those of `like` if they fit, or else all on its largest axis."""
    if math.prod(like) == total:
        return like
    largest = like.index(max(like))
    return tuple(total if axis == largest else 1 for axis in range(len(like)))


def stored_shape(op: Matmul, role: str) -> Shape:
    """Return the shape in which an operand is stored. A batch of one has no axis."""
    batch, first, second = op.shape(role)
    is_transposed = {A: op.transpose_a, B: op.transpose_b, OUTPUT: False}[role]
    matrix = (second, first) if is_transposed else (first, second)
    return (batch, *matrix) if batch > 1 else matrix


def lost_gaps(op: Matmul, usage: Usage) -> list[str]:
    has_gaps = any(stride > stored_shape(op, role)[-1] for role, stride in usage.row_strides.items())
    return ["the gaps between rows"] if has_gaps else []


def lost_cast(op: Matmul) -> list[str]:
    is_cast = op.out_dtype and "float" in op.dtype and "float8" not in op.dtype
    return [*(["the precision"] if op.precision else []), *(["the result's dtype"] if is_cast else [])]


class MatrixBinding(Binding[Matmul]):
    """A subclass labels the axes of its operands, and the rest follows from that."""

    op_type = Matmul
    adders: frozenset[str] = frozenset()  # the calls that add a bias, where that is no argument

    @abc.abstractmethod
    def labels(self, view: CallView) -> dict[str, Labels]:
        """Return the labels of each tensor argument, by its name. The two factors come first."""

    @abc.abstractmethod
    def with_flags(self, view: CallView, op: Matmul) -> Matmul:
        """Return the op, which has its sizes, with the rest of its fields."""

    def _labelled(self, view: CallView) -> dict[str, tuple[Labels, Shape]]:
        labelled = {name: (labels, view.shape(name)) for name, labels in self.labels(view).items()}
        if any(len(labels) != len(shape) for labels, shape in labelled.values()):
            raise NoRule
        return labelled

    def _axes_of(self, view: CallView) -> dict[str, Shape]:
        """Return the sizes of the axes that each size of the op stands for."""
        (a_labels, a), (b_labels, b), *_ = self._labelled(view).values()
        batches = [_sizes_of("batch", labels, shape) for labels, shape in ((a_labels, a), (b_labels, b))]
        batch = max(batches, key=lambda sizes: (math.prod(sizes), len(sizes)))
        if any(sizes != batch and math.prod(sizes) != 1 for sizes in batches):
            raise NoRule  # each is broadcast along another axis, or they disagree
        sizes = {label: _sizes_of(label, a_labels, a) for label in ("rows", "inner")}
        return {"batch": batch, **sizes, "columns": _sizes_of("columns", b_labels, b)}

    def _bias(self, view: CallView, columns: int) -> str | None:
        name = view.added_input(self.adders)
        return name if name and view.program.inputs[name].shape == (columns,) else None

    def read(self, view: CallView) -> Matmul:
        batch, rows, inner, columns = map(math.prod, self._axes_of(view).values())
        dtype = view.dtype(next(iter(self.labels(view))))
        op = Matmul(dtype=dtype, batch=batch, rows=rows, inner=inner, columns=columns)
        return self.with_flags(view, replace(op, bias=self._bias(view, columns) is not None))

    @abc.abstractmethod
    def transposed(self, view: CallView, name: str) -> Program | None:
        """Return the program with one factor, which is a matrix or a batch of them, stored the other way round."""

    def switches(self, view: CallView) -> dict[str, bool]:
        op, factors = self.read(view), list(self.labels(view).values())
        flags = {"transpose_a": (op.transpose_a, factors[0]), "transpose_b": (op.transpose_b, factors[1])}
        return {name: is_on for name, (is_on, labels) in flags.items() if len(labels) - labels.count("batch") == 2}

    def switched(self, view: CallView, name: str, is_on: bool) -> Program | None:
        return self.transposed(view, list(self.labels(view))[name == "transpose_b"])

    def slots(self, view: CallView) -> dict[str, Slot]:
        first, second, *others = self.labels(view)
        return {first: Slot(A), second: Slot(B), **dict.fromkeys(others, Slot(OUTPUT))}

    def shapes(self, view: CallView, op: Matmul) -> Iterator[tuple[str, Shape]]:
        for role, (labels, shape) in zip((A, B), self._labelled(view).values()):
            yield role, tuple(math.prod(_sizes_of(label, labels, shape)) for label in _LABELS_OF_ROLE[role])

    def has_a_dial_for_each_axis(self, view: CallView) -> bool:
        return all(sum(size > 1 for size in sizes) <= 1 for sizes in self._axes_of(view).values())

    def update(self, view: CallView, op: Matmul) -> Program | None:
        old = self._axes_of(view)
        if any(not sizes and getattr(op, label) != 1 for label, sizes in old.items()):
            return None
        new = {label: _spread(getattr(op, label), sizes) for label, sizes in old.items() if sizes}
        shapes = {name: _resized(labels, shape, old, new) for name, (labels, shape) in self._labelled(view).items()}
        program = view.changed(**shapes)
        if program is not None and (bias := self._bias(view, math.prod(old["columns"]))):
            return program.with_inputs({bias: program.inputs[bias].resized((op.columns,))})
        return program


def _resized(labels: Labels, shape: Shape, old: Mapping[str, Shape], new: Mapping[str, Shape]) -> Shape:
    """Return an operand's new shape. Along a size for which it was broadcast, it still is."""
    sizes = {label: iter(new[label]) for label in new if _sizes_of(label, labels, shape) == old[label]}
    return tuple(next(sizes[label]) if label in sizes else size for label, size in zip(labels, shape))
