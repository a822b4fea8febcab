"""TensorFlow's "cuDNN launch failure : input shape (...)". It is the same for both passes, so the node tells which."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.building import Usage, in_own_order
from minrepro.logs.limits import integers
from minrepro.logs.operation import Operation, logged
from minrepro.logs.tensorflow_nodes import Node
from minrepro.model.strides import Shape, channels_last_order
from minrepro.ops.batch_norm import BatchNorm

# A convolution's message goes on to its filter.
_MESSAGE = re.compile(r"cuDNN(Backward)?launchfailure:inputshape\(\[([0-9,]{1,200})\]\)(?!f(?:$|i))")


def _reading(node: Node, is_backward: bool, stored: Shape | None, has_channels_first: bool) -> Operation:
    rank = len(stored) if stored else 4
    order = tuple(range(rank)) if has_channels_first else channels_last_order(rank)
    knows_pass = is_backward or "FusedBatchNorm" in node.text
    operation = logged(
        BatchNorm,
        "tensorflow",
        Usage("forward" if knows_pass and not is_backward else "backward", orders={"input": order}),
        knows_pass=knows_pass,
        dtype=node.dtype,
        input_shape=stored and in_own_order(stored, order),
        training=node.flag("is_training") is not False,
    )
    return replace(operation, facts={**operation.facts, "input_shape": stored})  # in the log's own order


def _operation(node: Node, is_backward: bool, stored: Shape | None) -> Operation:
    if layout := re.search(r'data_format="*N(C|[DH])', node.text):
        return _reading(node, is_backward, stored, has_channels_first=layout[1] == "C")
    # A square image is the likelier reading.
    has_channels_first = stored is not None and stored[-1] == stored[-2] and stored[1] != stored[2]
    likely = _reading(node, is_backward, stored, has_channels_first)
    assumed = {**likely.assumed, "layout": "channels first" if has_channels_first else "channels last"}
    return replace(likely, assumed=assumed, other_reading=_reading(node, is_backward, stored, not has_channels_first))


def read(packed: str) -> Iterator[Operation]:
    for found in _MESSAGE.finditer(packed):
        node = Node.after(packed, found.end())
        before = packed[max(found.start() - 200, 0) : found.start()]
        if re.search("BatchNorm|batch_norm", node.text + before):
            stored = integers(found[2])
            is_backward = bool(found[1]) or "BatchNormGrad" in node.text
            yield _operation(node, is_backward, stored if len(stored) in (4, 5) else None)
