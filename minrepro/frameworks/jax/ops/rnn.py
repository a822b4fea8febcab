"""cuDNN's LSTM, the only recurrent kernel that JAX offers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.binding import Binding, Slot
from minrepro.frameworks.building import Builder, Usage, laid_out
from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.domains import Departure
from minrepro.frameworks.jax.custom import LSTM
from minrepro.frameworks.jax.ops import finished
from minrepro.model.literals import Value
from minrepro.model.program import Arg, Program
from minrepro.model.tensor import Values
from minrepro.ops.base import OUTPUT
from minrepro.ops.rnn import Rnn

_BATCH_FIRST = (1, 0, 2)


class JaxRnn(Binding[Rnn]):
    """It takes operands of any shape, and reads past their ends. So only the op's definition can refuse a call."""

    op_type = Rnn
    targets = frozenset(("lstm",))

    def read(self, view: CallView) -> Rnn:
        if len(x := view.shape("x")) != 3:
            raise NoRule
        return Rnn(
            dtype=view.dtype("x"),
            batch=x[0],
            length=x[1],
            input_size=view.integer("input_size"),
            hidden_size=view.integer("hidden_size"),
            layers=view.integer("num_layers"),
            bidirectional=bool(view.call.get("bidirectional")),
        )

    def slots(self, view: CallView) -> dict[str, Slot]:
        states = dict.fromkeys(("h", "c"), Slot("state"))
        return {"x": Slot("input", _BATCH_FIRST), **states, "weights": Slot("weight"), "lengths": Slot("lengths")}

    def update(self, view: CallView, op: Rnn) -> Program | None:
        return self.resized(view, op, input_size=op.input_size, hidden_size=op.hidden_size, num_layers=op.layers)

    def unusual_forms(self, view: CallView) -> Iterator[Departure]:
        if len(view.shape("x")) != 3:
            yield Departure("its input has the wrong number of axes")

    def can_build(self, op: Rnn, usage: Usage) -> bool:
        return (op.cell, op.dtype) == ("lstm", "float32")

    def build(self, op: Rnn, usage: Usage) -> Program:
        build = Builder(op.dtype)
        start = build.input(build.tensor(op.shape("state")))
        given: dict[str, Value] = {
            "x": build.input(build.tensor(laid_out(op.shape("input"), _BATCH_FIRST)), usage.is_backward),
            "h": start,
            "c": start,
            "weights": build.input(build.tensor(op.shape("weight")), usage.is_backward),
            "lengths": build.input(replace(build.tensor(op.shape("lengths"), "int32"), values=Values.of(op.length))),
            "input_size": op.input_size,
            "hidden_size": op.hidden_size,
            "num_layers": op.layers,
            "dropout": 0.0,
            "bidirectional": op.bidirectional,
        }
        out = build.tensor(laid_out(op.shape(OUTPUT), _BATCH_FIRST))
        build.call_for_several(LSTM, {0: out}, *(Arg(name, value) for name, value in given.items()))
        return finished(build, usage)


BINDING = JaxRnn()
