"""What PyTorch's documentation allows of ops without a family, where its kernels or shape-only runs do not check."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from minrepro.frameworks.call_view import CallView
from minrepro.frameworks.domains import (
    FULLY_MASKED,
    Departure,
    positive,
    probabilities,
    ranks,
    values_of,
)
from minrepro.frameworks.torch import ctc, export, optimizers

# With fewer axes these ops are called without a batch, and their axes change their meaning.
_BATCHED_RANKS = {"cross_entropy": 2, "nll_loss": 2, "instance_norm": 3}


def _softmax(view: CallView) -> Iterator[Departure]:
    if view.call.get("dim") is None:
        yield Departure("it names no dim, which is deprecated", is_misuse=False)
    scores, axis = view.tensor("input") or view.tensor("self"), view.integer("dim")
    values = None if scores is None or not scores.elements else values_of(scores)
    if values is not None and -values.ndim <= axis < values.ndim and (values == -math.inf).all(axis).any():
        yield FULLY_MASKED


def departures(view: CallView) -> Iterator[Departure]:
    name = view.call.name
    yield from export.departures(view)
    if optimizers.is_step(view.call):
        yield from optimizers.departures(view)
    elif name == ctc.NAME:
        yield from ctc.departures(view)
    elif name == "binary_cross_entropy" or (name == "kl_div" and not view.call.get("log_target")):
        yield from probabilities(view, "target")
    elif name in ("softmax", "log_softmax"):
        yield from _softmax(view)
    elif name == "group_norm":
        yield from ranks(view, 2, "input")
        yield from ranks(view, 1, "weight", "bias")
        yield from positive(view, "num_groups")
    elif pooling := re.fullmatch(r"(?:adaptive|fractional|lp|max_un)\w*pool([123])d\w*", name):
        yield from ranks(view, int(pooling[1]) + 2, "input", is_misuse=False)
    elif name in _BATCHED_RANKS:
        yield from ranks(view, _BATCHED_RANKS[name], "input", is_misuse=False)
