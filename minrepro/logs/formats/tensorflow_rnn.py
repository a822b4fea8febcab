"""TensorFlow's "Failed to call ThenRnnForward with model config", and the later "DoRnnForward"."""

from __future__ import annotations

import re
from collections.abc import Iterator

from minrepro.frameworks.building import Usage
from minrepro.logs.limits import integers
from minrepro.logs.operation import Operation, logged
from minrepro.logs.tensorflow_nodes import Node
from minrepro.ops.rnn import CELLS, Rnn

_MESSAGE = re.compile(
    r"(?:Then|Do)Rnn(Forward|Backward)withmodelconfig:\[[a-z_,]{1,80}\]:([0-3]),([0-9]),([01]),"
    r"\[([a-z_,]{1,200})\]:\[([0-9,]{1,200})(\]?)"
)


def read(packed: str) -> Iterator[Operation]:
    for found in _MESSAGE.finditer(packed):
        numbers = integers(found[6] if found[7] else found[6].rpartition(",")[0])  # a cut may have shortened the last
        sizes = dict(zip(found[5].split(","), numbers))
        cell = CELLS[int(found[2])]
        has_projection = cell == "lstm" and sizes.get("cell_num_units") not in (None, 0, sizes.get("num_units"))
        lost = {"the projection": has_projection, "the input mode": found[3] != "0"}
        yield logged(
            Rnn,
            "tensorflow",
            Usage("backward" if found[1] == "Backward" else "forward"),
            knows_pass=True,
            cell=cell,
            dtype=Node.after(packed, found.end()).dtype,
            layers=sizes.get("num_layers"),
            input_size=sizes.get("input_size"),
            hidden_size=sizes.get("num_units"),
            bidirectional=found[4] == "1",
            length=sizes.get("max_seq_length") or sizes.get("seq_length"),
            batch=sizes.get("batch_size"),
            left_out=tuple(name for name, is_lost in lost.items() if is_lost),
        )
