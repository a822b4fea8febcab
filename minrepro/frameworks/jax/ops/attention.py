"""JAX's attention, which reaches cuDNN with `implementation="cudnn"`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.binding import Slot
from minrepro.frameworks.building import Builder, Usage, laid_out, options
from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.domains import Departure, fully_masked_rows, ranks, with_open_mask
from minrepro.frameworks.jax.custom import ATTENTION
from minrepro.frameworks.jax.ops import finished
from minrepro.frameworks.masks import MaskedBinding
from minrepro.model.literals import Ref
from minrepro.model.program import Program
from minrepro.model.tensor import Values
from minrepro.ops.attention import Attention
from minrepro.ops.base import OUTPUT

_OPERANDS, _MASKS = ("query", "key", "value"), ("mask", "bias")
_LENGTH_FIRST = (0, 2, 1, 3)


class JaxAttention(MaskedBinding):
    """The operands have the length before the heads. A mask has the heads first."""

    masks = _MASKS
    targets = frozenset(("dot_product_attention",))

    def read(self, view: CallView) -> Attention:
        q, k, v = map(view.shape, _OPERANDS)
        if not len(q) == len(k) == len(v) == 4:
            raise NoRule
        window = view.call.get("local_window_size")
        behind = window[0] if isinstance(window, tuple) else window
        return Attention(
            dtype=view.dtype("query"),
            batch=q[0],
            heads=q[2],
            kv_heads=k[2],
            query_length=q[1],
            key_length=k[1],
            head_dim=q[3],
            value_dim=None if v[3] == q[3] else v[3],
            bias=any(map(view.has, _MASKS)),
            causal=bool(view.call.get("is_causal")),
            padded=view.has("query_seq_lengths"),
            window=behind + 1 if isinstance(behind, int) else None,
        )

    def slots(self, view: CallView) -> dict[str, Slot]:
        slots = {name: Slot(name, _LENGTH_FIRST) for name in _OPERANDS}
        for name in _MASKS:
            missing_axes = max(4 - len(view.sizes(name) or ()), 0)
            slots[name] = Slot("mask", (0, 1, 2, 3)[missing_axes:])
        return slots | dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), Slot("lengths"))

    def unusual_forms(self, view: CallView) -> Iterator[Departure]:
        yield from ranks(view, 4, *_OPERANDS, *_MASKS, is_misuse=False)
        for name in _MASKS:
            yield from fully_masked_rows(view, name)

    def with_plain_values(self, view: CallView) -> Program:
        return with_open_mask(view, "mask")

    def not_rebuilt(self, op: Attention, usage: Usage) -> list[str]:
        return ["the dropout"] if op.dropout else []

    def build(self, op: Attention, usage: Usage) -> Program:
        build = Builder(op.dtype)

        def lengths(length: int) -> Ref | None:
            tensor = replace(build.tensor(op.shape("lengths"), "int32"), values=Values.of(length))
            return build.input(tensor) if op.padded else None

        operands = {
            role: build.input(build.tensor(laid_out(op.shape(role), _LENGTH_FIRST)), usage.is_backward)
            for role in _OPERANDS
        }
        query_lengths, key_lengths = lengths(op.query_length), lengths(op.key_length)
        bias = build.tensor(usage.shapes.get("mask") or op.shape("mask"))
        named = options(
            bias=(build.input(bias) if op.bias else None, None),
            is_causal=(op.causal, False),
            query_seq_lengths=(query_lengths, None),
            key_value_seq_lengths=(key_lengths, None),
            local_window_size=((op.window - 1, 0) if op.window else None, None),
            implementation=("cudnn", None),
        )
        build.call(ATTENTION, build.tensor(laid_out(op.shape(OUTPUT), _LENGTH_FIRST)), *named, **operands)
        return finished(build, usage)


BINDING = JaxAttention()
