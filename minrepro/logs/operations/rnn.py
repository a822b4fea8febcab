"""A stack of recurrent layers, as cuDNN runs it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from minrepro.frameworks.jax.custom import LSTM
from minrepro.frameworks.tensorflow.calls import RAW
from minrepro.logs.operations.base import Builder, Operation, keywords, options
from minrepro.model.literals import Symbol
from minrepro.model.program import Arg, Program
from minrepro.model.tensor import Tensor, Values

CELLS = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # in the order of cuDNN's numbers
_GATES = {"lstm": 4, "gru": 3}


@dataclass(frozen=True)
class Rnn(Operation):
    """JAX offers cuDNN's LSTM alone, and only in float32."""

    op: ClassVar[str] = "rnn"
    noun: ClassVar[str] = "RNN"
    assumed: ClassVar[dict[str, Any]] = {
        "cell": "lstm",
        "direction": "backward",
        "dtype": "float32",
        "layers": 1,
        "input_size": 8,
        "hidden_size": 8,
        "bidirectional": False,
        "length": 8,
        "batch": 2,
    }

    cell: str | None = None
    direction: str | None = None
    dtype: str | None = None
    layers: int | None = None
    input_size: int | None = None
    hidden_size: int | None = None
    bidirectional: bool | None = None
    length: int | None = None
    batch: int | None = None

    @property
    def frameworks(self) -> tuple[str, ...]:
        return (
            "torch",
            "tensorflow",
            *(["jax"] if self.value("cell") == "lstm" and self.value("dtype") == "float32" else []),
        )

    @property
    def _directions(self) -> int:
        return 2 if self.bidirectional else 1

    def _state_and_weights(self, build: Builder) -> tuple[Tensor, Tensor]:
        layers, hidden = self.value("layers"), self.value("hidden_size")
        columns = self.value("input_size") + (layers - 1) * self._directions * hidden + layers * (hidden + 2)
        count = self._directions * _GATES.get(self.value("cell"), 1) * hidden * columns
        return build.tensor((layers * self._directions, self.value("batch"), hidden)), build.tensor((count,))

    def _torch(self, build: Builder, x: Tensor, out: Tensor, is_backward: bool) -> Program:
        cell = self.value("cell")
        named = options(
            num_layers=(self.value("layers"), 1),
            nonlinearity=("relu" if cell == "rnn_relu" else None, None),
            bidirectional=(self.bidirectional, False),
            dtype=(Symbol(f"torch.{x.dtype}"), Symbol("torch.float32")),
        )
        self._state_and_weights(build)  # which refuses weights over the limit
        sizes = (Arg(name, self.value(name)) for name in ("input_size", "hidden_size"))
        target = f"torch.nn.{cell.partition('_')[0].upper()}"
        build.call_for_several(
            target, {0: replace(out, requires_grad=True)}, Arg("input", build.input(x)), *sizes, *named
        )
        return build.torch_program(is_backward)

    def _jax(self, build: Builder, x: Tensor, out: Tensor, is_backward: bool) -> Program:
        (state, weights), (length, batch) = self._state_and_weights(build), x.shape[:2]
        start = build.input(state)
        given = {
            "x": build.input(x.resized((batch, length, x.shape[2])), is_backward),
            "h": start,
            "c": start,
            "weights": build.input(weights, is_backward),
            "lengths": build.input(replace(build.tensor((batch,), "int32"), values=Values.of(length))),
            **{name: self.value(name) for name in ("input_size", "hidden_size")},
            "num_layers": self.value("layers"),
            "dropout": 0.0,
            "bidirectional": self.value("bidirectional"),
        }
        results = {0: out.resized((batch, length, out.shape[2]))}
        build.call_for_several(LSTM, results, *(Arg(name, value) for name, value in given.items()))
        return build.program("jit", *(["grad"] if is_backward else []))

    def _tensorflow(self, build: Builder, x: Tensor, out: Tensor, is_backward: bool) -> Program:
        state, weights = self._state_and_weights(build)
        start = build.input(state)
        args = keywords(input=build.input(x), input_h=start, input_c=start, params=build.input(weights))
        args += options(
            rnn_mode=(self.value("cell"), "lstm"), direction=("bidirectional" if self.bidirectional else None, None)
        )
        results = dict(enumerate((out, state, state, build.tensor((1,)))))
        y, h, c, reserve = build.call_for_several(f"{RAW}CudnnRNN", results, *args)
        if is_backward:
            made = keywords(output=y, output_h=h, output_c=c, reserve_space=reserve)
            gradients = keywords(output_backprop=y, output_h_backprop=h, output_c_backprop=c)
            build.call_for_several(f"{RAW}CudnnRNNBackprop", {0: x}, *args, *made, *gradients)
        return build.program()

    def programs(self, framework: str) -> list[Program]:
        build, lead = Builder(self.value("dtype")), (self.value("length"), self.value("batch"))
        x = build.tensor((*lead, self.value("input_size")))
        out = build.tensor((*lead, self._directions * self.value("hidden_size")))
        spell = {"torch": self._torch, "jax": self._jax, "tensorflow": self._tensorflow}[framework]
        return [spell(build, x, out, self.value("direction") == "backward")]
