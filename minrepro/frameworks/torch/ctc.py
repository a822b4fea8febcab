"""The CTC loss, whose values are coupled to its sizes: lengths count frames and labels, and labels name classes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.domains import Departure, ranks, values_of
from minrepro.model.literals import Value
from minrepro.model.program import Program
from minrepro.model.tensor import Tensor, Values

NAME = "ctc_loss"
_ROUNDING = 0.02  # of a frame's total probability, as its logarithm


@dataclass(frozen=True)
class _Batch:
    scores: NDArray[Any]  # frames, samples, classes
    labels: Sequence[Sequence[int]]
    frames: Sequence[int]
    blank: int

    def samples(self, chosen: slice) -> _Batch:
        return replace(self, scores=self.scores[:, chosen], labels=self.labels[chosen], frames=self.frames[chosen])

    def until(self, frame: int) -> _Batch:
        return replace(self, scores=self.scores[:frame], frames=[min(count, frame) for count in self.frames])

    def with_used_classes(self) -> _Batch:
        used = [self.blank, *sorted({label for labels in self.labels for label in labels} - {self.blank})]
        scores = self.scores[..., used]
        renumbered = [[used.index(label) for label in labels] for labels in self.labels]
        return _Batch(np.round(scores - _totals(scores)[..., None], 3) + 0.0, renumbered, self.frames, 0)


def _totals(scores: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.logaddexp.reduce(scores, -1))


def _array(view: CallView, name: str) -> NDArray[Any]:
    tensor, value = view.tensor(name), view.call.get(name)
    if isinstance(value, tuple) and all(type(item) is int for item in value):
        return np.array(value, np.int64)
    if tensor is None or (array := values_of(tensor)) is None:
        raise NoRule
    return array


def _read(view: CallView) -> _Batch:
    scores, targets = _array(view, "log_probs"), _array(view, "targets")
    frames, lengths = (_array(view, name).ravel().astype(int) for name in ("input_lengths", "target_lengths"))
    if scores.ndim != 3 or not scores.size or not len(frames) == len(lengths) == scores.shape[1]:
        raise NoRule
    rows = list(targets) if targets.ndim == 2 else np.split(targets.ravel(), np.cumsum(lengths))
    labels = [row[:length].astype(int).tolist() for row, length in zip(rows, lengths)]
    if list(map(len, labels)) != lengths.tolist():
        raise NoRule
    return _Batch(scores.astype(np.float64), labels, frames.tolist(), view.integer("blank", 0))


def departures(view: CallView) -> Iterator[Departure]:
    yield from ranks(view, 3, "log_probs", is_misuse=False)
    scores = view.tensor("log_probs")
    values = None if scores is None or not scores.elements else values_of(scores)
    if (scores and scores.values.is_random) or (values is not None and not (abs(_totals(values)) < _ROUNDING).all()):
        yield Departure("its log_probs are not normalised, as log_softmax would make them", is_about_values=True)
    if values is None:
        return
    try:
        batch = _read(view)
    except NoRule:
        yield Departure("its lengths do not fit its other arguments", is_misuse=False)
        return
    labels = {label for row in batch.labels for label in row}
    if batch.blank in labels:
        yield Departure("a target is the blank", is_about_values=True)
    if not labels <= set(range(batch.scores.shape[2])):
        yield Departure("a target is not one of the classes", is_about_values=True)
    if min(batch.frames) < 1 or not all(batch.labels):
        yield Departure("a length is 0", is_misuse=False)


def _holding(tensor: Tensor, array: NDArray[Any]) -> Tensor:
    is_constant = array.size and (array == array.flat[0]).all()
    values = Values.of(array.flat[0].item()) if is_constant else Values.recorded(array)
    return replace(tensor, shape=array.shape, strides=None, values=values)


def _written(view: CallView, batch: _Batch) -> Program:
    lengths = [len(row) for row in batch.labels]
    targets = [label for row in batch.labels for label in row]
    if len(view.shape("targets")) == 2:
        targets = [[*row, *[0] * (max(lengths) - len(row))] for row in batch.labels]  # type: ignore[misc]
    lists = {"log_probs": batch.scores, "targets": targets, "input_lengths": batch.frames, "target_lengths": lengths}
    tensors = {name: _holding(old, np.array(new)) for name, new in lists.items() if (old := view.tensor(name))}
    literals: dict[str, Value] = {"input_lengths": tuple(batch.frames), "target_lengths": tuple(lengths)}
    program = view.with_tensors(**tensors)
    changed = {"blank": batch.blank, **{name: value for name, value in literals.items() if name not in tensors}}
    return program.with_call(view.index, program.calls[view.index].with_values(**changed))


def _smaller(batch: _Batch) -> Iterator[_Batch]:
    frames, samples, classes = batch.scores.shape
    if samples > 1:
        yield from (batch.samples(half) for half in (slice(samples // 2), slice(samples // 2, None)))
    for count in (1, frames // 2, frames - 1):
        if 0 < count < frames:
            yield batch.until(count)
    if (longest := max(map(len, batch.labels))) > 1:
        for part in (slice(longest // 2), slice(-(longest // 2), None), slice(longest - 1), slice(1 - longest, None)):
            yield replace(batch, labels=[row[part] for row in batch.labels])
    if all(0 <= label < classes for row in (*batch.labels, [batch.blank]) for label in row):
        yield batch.with_used_classes()


def rewrites(view: CallView) -> Iterator[Program]:
    """Yield the call on fewer samples, frames, labels or classes, with all of its values still in agreement."""
    return (_written(view, batch) for batch in _smaller(_read(view)))
