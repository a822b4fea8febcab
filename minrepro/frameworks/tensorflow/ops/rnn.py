"""TensorFlow's calls of cuDNN's recurrent layers."""

from __future__ import annotations

from minrepro.frameworks.binding import Binding, Slot
from minrepro.frameworks.building import Builder, Usage, keywords, options
from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.tensorflow.calls import RAW
from minrepro.model.program import Program
from minrepro.ops.base import OUTPUT
from minrepro.ops.rnn import CELLS, Rnn

_VERSIONS = ("", "V2", "V3")


class TensorFlowRnn(Binding[Rnn]):
    """The state tells the number of layers. Only an LSTM reads its second state."""

    op_type = Rnn
    targets = frozenset(f"CudnnRNN{direction}{version}" for direction in ("", "Backprop") for version in _VERSIONS)
    relatives = frozenset(
        (
            *(f"BlockLSTM{form}" for form in ("", "V2", "Grad", "GradV2")),
            *(f"{cell}BlockCell{form}" for cell in ("LSTM", "GRU") for form in ("", "Grad")),
        )
    )

    def read(self, view: CallView) -> Rnn:
        x, state, cell = view.shape("input"), view.shape("input_h"), view.call.get("rnn_mode", "lstm")
        is_plain = view.call.get("time_major", True) and not view.call.get("num_proj")
        is_plain = is_plain and view.call.get("input_mode", "linear_input") == "linear_input"
        if len(x) != 3 or len(state) != 3 or cell not in CELLS or not is_plain:
            raise NoRule
        is_bidirectional = view.call.get("direction") == "bidirectional"
        return Rnn(
            dtype=view.dtype("input"),
            cell=str(cell),
            length=x[0],
            batch=x[1],
            input_size=x[2],
            hidden_size=state[2],
            layers=state[0] // (2 if is_bidirectional else 1),
            bidirectional=is_bidirectional,
        )

    def slots(self, view: CallView) -> dict[str, Slot]:
        states = ["input_h", "output_h", "output_h_backprop"]
        if view.call.get("rnn_mode", "lstm") == "lstm":
            states += ["input_c", "output_c", "output_c_backprop"]
        slots = {"input": Slot("input"), "params": Slot("weight"), "sequence_lengths": Slot("lengths")}
        return slots | dict.fromkeys(states, Slot("state")) | dict.fromkeys(("output", "output_backprop"), Slot(OUTPUT))

    def build(self, op: Rnn, usage: Usage) -> Program:
        build = Builder(op.dtype)
        x, state, weights, out = (build.tensor(op.shape(role)) for role in ("input", "state", "weight", OUTPUT))
        start = build.input(state)
        cell_start = start if op.cell == "lstm" else build.input(build.tensor(()))
        args = keywords(input=build.input(x), input_h=start, input_c=cell_start, params=build.input(weights))
        args += options(rnn_mode=(op.cell, "lstm"), direction=("bidirectional" if op.bidirectional else None, None))
        results = dict(enumerate((out, state, state, build.tensor((1,)))))
        y, h, c, reserve = build.call_for_several(f"{RAW}CudnnRNN", results, *args)
        if usage.is_backward:
            made = keywords(output=y, output_h=h, output_c=c, reserve_space=reserve)
            gradients = keywords(output_backprop=y, output_h_backprop=h, output_c_backprop=c)
            build.call_for_several(f"{RAW}CudnnRNNBackprop", {0: x}, *args, *made, *gradients)
        return build.program()


BINDING = TensorFlowRnn()
