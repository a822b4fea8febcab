"""What JAX's documentation allows, where it checks nothing: its cuDNN ops, and the start of a reduction."""

from __future__ import annotations

import math
from collections.abc import Iterator

from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.domains import Departure, attention_mask, ranks, with_open_mask
from minrepro.frameworks.jax.rules import lstm_parameters
from minrepro.model.literals import Symbol
from minrepro.model.program import Program

_ATTENTION = "dot_product_attention"
_IDENTITIES = {"lax.add": 0, "lax.mul": 1, "lax.max": -math.inf, "lax.min": math.inf}


def _attention(view: CallView) -> Iterator[Departure]:
    yield from ranks(view, 4, "query", "key", "value", "mask", "bias", is_misuse=False)
    query, key = view.shape("query"), view.shape("key")
    if len(query) == len(key) == 4:
        for name in ("mask", "bias"):
            yield from attention_mask(view, name, (query[0], query[2], query[1], key[1]))


def _fits_its_sizes(view: CallView) -> bool:
    """The cuDNN LSTM takes operands of any shape, and reads past their ends."""
    try:
        lstm = lstm_parameters(view)
    except NoRule:
        return False
    return min(lstm.sizes.values()) > 0 and lstm.build(lstm.sizes) == view.program


def _starts_at_identity(view: CallView) -> bool:
    computation, start = view.call.get("computation"), view.call.get("init_value")
    if isinstance(computation, Symbol) and isinstance(start, int | float):
        return _IDENTITIES.get(computation.name, start) == start
    return True


def departures(view: CallView) -> Iterator[Departure]:
    call = view.call
    if call.name == _ATTENTION:
        yield from _attention(view)
    elif call.name in ("reduce", "reduce_window") and not _starts_at_identity(view):
        yield Departure("its init_value is not the identity of its computation", is_misuse=False)
    elif call.name == "lstm" and set(call.operands) <= view.program.inputs.keys() and not _fits_its_sizes(view):
        yield Departure("its operands do not have the shapes that its sizes call for")


def with_plain_values(view: CallView) -> Program:
    return with_open_mask(view, "mask") if view.call.name == _ATTENTION else view.program
