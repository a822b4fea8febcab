"""What JAX's documentation allows, for its cuDNN ops. Its own primitives check their operands."""

from __future__ import annotations

from collections.abc import Iterator

from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.domains import Departure, attention_mask, ranks, with_open_mask
from minrepro.frameworks.jax.rules import lstm_parameters
from minrepro.model.program import Program

_ATTENTION = "dot_product_attention"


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


def departures(view: CallView) -> Iterator[Departure]:
    call = view.call
    if call.name == _ATTENTION:
        yield from _attention(view)
    elif call.name == "lstm" and set(call.operands) <= view.program.inputs.keys() and not _fits_its_sizes(view):
        yield Departure("its operands do not have the shapes that its sizes call for")


def with_plain_values(view: CallView) -> Program:
    return with_open_mask(view, "mask") if view.call.name == _ATTENTION else view.program
