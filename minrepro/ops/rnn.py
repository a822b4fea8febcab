"""Stacks of recurrent layers, as cuDNN runs them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from minrepro.ops.base import OUTPUT, Axis, Dials, Op, field_dials

CELLS = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # in the order of cuDNN's numbers
GATES = {"rnn_relu": 1, "rnn_tanh": 1, "lstm": 4, "gru": 3}
_SIZES = ("length", "batch", "input_size", "hidden_size", "layers")
_LEAST_WORK_OF_A_STEP = 1 << 10
_LEAST_WORK_OF_A_LAYER = 1 << 22


@dataclass(frozen=True, kw_only=True)
class Rnn(Op):
    """The input has the axes length, batch and features, in that order."""

    family = "rnn"
    noun = "RNN"
    error_words = r"lstm|gru|rnn"
    suspicion = 70
    reported = ("cell", "dtype", "layers", "input_size", "hidden_size", "bidirectional", "length", "batch")

    cell: str = "lstm"
    layers: int = 1
    input_size: int = 8
    hidden_size: int = 8
    bidirectional: bool = False
    length: int = 8
    batch: int = 2
    bias: bool = True

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def weight_count(self) -> int:
        """Each gate of each layer weighs that layer's input and its own state, and has two biases."""
        later_inputs = (self.layers - 1) * self.directions * self.hidden_size
        own = self.layers * (self.hidden_size + (2 if self.bias else 0))
        return self.directions * GATES[self.cell] * self.hidden_size * (self.input_size + later_inputs + own)

    def axes(self) -> dict[str, tuple[Axis, ...]]:
        length, batch = Axis("the length", self.length), Axis("the batch", self.batch)
        layers = Axis("the layers", self.layers * self.directions)
        return {
            "input": (length, batch, Axis("the features", self.input_size)),
            "state": (layers, batch, Axis("the hidden size", self.hidden_size)),
            "weight": (Axis("the number of weights", self.weight_count),),
            "lengths": (batch,),
            OUTPUT: (length, batch, Axis("the output's size", self.directions * self.hidden_size)),
        }

    def broken_rules(self) -> Iterator[str]:
        yield from (f"its {name} is below 1" for name in ("hidden_size", "layers") if getattr(self, name) < 1)

    def dials(self) -> Iterator[Dials[Rnn]]:
        yield field_dials(self, *_SIZES)

    def quantities(self) -> dict[str, int]:
        sizes = {name: getattr(self, name) for name in _SIZES}
        return {**sizes, "input_elements": self.length * self.batch * self.input_size}

    @property
    def elements(self) -> int:
        """Each gate of each layer also keeps its value at every step."""
        gates = self.layers * self.directions * GATES[self.cell]
        return super().elements + gates * self.length * self.batch * self.hidden_size

    @property
    def work(self) -> int:
        """Steps and layers run one after another, so each costs time and memory however small it is."""
        step = max(self.batch * self.input_size * self.hidden_size, _LEAST_WORK_OF_A_STEP)
        return self.layers * max(self.length * step, _LEAST_WORK_OF_A_LAYER)
