"""PyTorch's recurrent layers. A Program holds one as a single call, with the layer's arguments and its input."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.binding import Binding, Slot
from minrepro.frameworks.building import Builder, Usage, options
from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.domains import Departure, ranks
from minrepro.frameworks.torch.ops import finished
from minrepro.model.literals import Symbol
from minrepro.model.program import Arg, Call, Program
from minrepro.model.strides import Shape
from minrepro.ops.base import OUTPUT
from minrepro.ops.rnn import CELLS, Rnn


def _layer(call: Call) -> Rnn:
    """Return the op as far as the layer's own arguments tell it."""
    inputs, hidden, layers = call.get("input_size"), call.get("hidden_size"), call.get("num_layers", 1)
    if not (isinstance(inputs, int) and isinstance(hidden, int) and isinstance(layers, int)):
        raise NoRule
    plain_cell = "rnn_relu" if call.get("nonlinearity") == "relu" else "rnn_tanh"
    return Rnn(
        cell=plain_cell if call.name == "RNN" else call.name.lower(),
        input_size=inputs,
        hidden_size=hidden,
        layers=layers,
        bidirectional=bool(call.get("bidirectional")),
        bias=bool(call.get("bias", True)),
    )


def _order(view: CallView) -> Shape:
    rank = len(view.shape("input"))
    if rank not in (2, 3) or view.call.get("hx"):
        raise NoRule
    if rank == 2:
        return (0, 2)
    return (1, 0, 2) if view.call.get("batch_first") else (0, 1, 2)


class TorchRnn(Binding[Rnn]):
    """The layer makes its own weights."""

    op_type = Rnn
    targets = frozenset(("LSTM", "GRU", "RNN"))
    relatives = frozenset(
        (
            *CELLS,
            *(f"{cell}_cell" for cell in CELLS),
            *("_cudnn_rnn", "_cudnn_rnn_flatten_weight", "miopen_rnn", "mkldnn_rnn_layer"),
            *("_thnn_fused_lstm_cell", "_thnn_fused_gru_cell", "quantized_lstm", "quantized_gru"),
        )
    )

    def read(self, view: CallView) -> Rnn:
        sizes = dict(zip(_order(view), view.shape("input")))
        return replace(_layer(view.call), dtype=view.dtype("input"), length=sizes[0], batch=sizes.get(1, 1))

    def slots(self, view: CallView) -> dict[str, Slot]:
        return {"input": Slot("input", _order(view))}

    def update(self, view: CallView, op: Rnn) -> Program | None:
        program = self.resized(view, op, input_size=op.input_size, hidden_size=op.hidden_size)
        return program and CallView(program, view.index).with_options(num_layers=(op.layers, 1)).program

    def unusual_forms(self, view: CallView) -> Iterator[Departure]:
        yield from ranks(view, 3, "input", is_misuse=False)

    def rewrites(self, view: CallView) -> Iterator[Program | None]:
        shape = view.shape("input")
        if view.call.get("batch_first") and len(shape) == 3:
            yield view.with_call(view.call.without("batch_first")).changed(input=(shape[1], shape[0], shape[2]))

    def hidden_elements(self, call: Call) -> int:
        return _layer(call).weight_count

    def build(self, op: Rnn, usage: Usage) -> Program:
        build = Builder(op.dtype)
        named = options(
            num_layers=(op.layers, 1),
            nonlinearity=("relu" if op.cell == "rnn_relu" else None, None),
            bidirectional=(op.bidirectional, False),
            dtype=(Symbol(f"torch.{op.dtype}"), Symbol("torch.float32")),
        )
        x = Arg("input", build.input(build.tensor(op.shape("input"))))
        sizes = (Arg("input_size", op.input_size), Arg("hidden_size", op.hidden_size))
        out = replace(build.tensor(op.shape(OUTPUT)), requires_grad=True)
        build.call_for_several(f"torch.nn.{op.cell.partition('_')[0].upper()}", {0: out}, x, *sizes, *named)
        return finished(build, usage)


BINDING = TorchRnn()
