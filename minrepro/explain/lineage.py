"""The tensors that led to a call, and the op among them that brought in one property: a dtype, a size or a layout."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from minrepro.frameworks.base import Framework
from minrepro.model.details import Made
from minrepro.model.recording import Event, Operand, Recording
from minrepro.model.tensor import Tensor

# They give their operand's values another place, order or type, and so are never where a value comes from.
_MOVES_VALUES = re.compile(
    r"to|cuda|cpu|contiguous|clone|detach|pin_memory|long|int|float|half|bfloat16|double|type(_as)?|cast|astype"
    r"|view(_as)?|reshape|(un)?flatten|(un)?squeeze|expand(_as|_?dims)?|repeat|permute|transpose|t|movedim|identity"
    r"|unbind|chunk|split|getitem|narrow|select|(strided)?slice|stack|pack|(con)?cat(v2|enate)?"
    r"|flip(lr|ud)?|roll|rot90|rev|reverse(v2)?|tile|repeat_interleave|swap(axes|dims)|moveaxis|ravel|broadcast_?to"
    r"|index_select|[hvd]stack|convert_element_type|broadcast_in_dim"
)
_READS_DATA = re.compile(r"IteratorGetNext|OptionalGetValue")
_MOST_STEPS = 2000


@dataclass(frozen=True)
class Node:
    """A tensor, and the op that made it."""

    tensor: Tensor
    op: str | None = None
    location: str | None = None
    weight: str | None = None  # its name, if it is a parameter or a buffer
    find_parents: Callable[[], Sequence[Node]] = tuple
    has_known_past: bool = True  # False for one that a checkpoint has recomputed, whose storage is not followed

    @cached_property
    def parents(self) -> Sequence[Node]:
        return [parent for parent in self.find_parents() if parent.tensor.elements]

    @property
    def only_moves_values(self) -> bool:
        return _MOVES_VALUES.fullmatch((self.op or "").lower().strip("_")) is not None

    @property
    def source(self) -> str | None:
        """Where it comes from, to complete "comes from ..."."""
        if self.weight:
            return self.weight
        op = "the data set" if _READS_DATA.match(self.op or "") else self.op
        return " at ".join(filter(None, (op, self.location))) or None


def first_with(node: Node, has_it: Callable[[Node], bool]) -> Node:
    """Return the earliest tensor from which a property has been handed on to this one. A weight is the last resort."""
    for _ in range(_MOST_STEPS):
        carriers = [parent for parent in node.parents if has_it(parent)]
        if not carriers:
            break
        carrier = next((parent for parent in carriers if not parent.weight), carriers[0])
        if not carrier.source:  # it was made before the recorded calls, or outside the traced function
            return replace(node, op=f"an input of {node.op}")
        node = carrier
    return node


def maker_of_values(node: Node) -> Node:
    """Return the op that computed a tensor's values, behind those that have only moved them."""
    for _ in range(_MOST_STEPS):
        if not node.only_moves_values or not node.parents or not node.parents[0].source:
            break
        node = node.parents[0]
    return node


def operands_of(event: Event, recording: Recording, framework: Framework) -> list[Node]:
    """Return the operands of a recorded call. A call that has written to a tensor in place counts as its maker."""
    latest_first = [call for call in reversed(recording.events) if call.finished and call.graph is None]

    def has_made(call: Event, operand: Operand) -> bool:
        is_written = any(each.storage == operand.storage for each in call.operands[:1])
        is_result = any(each.place == operand.place for each in call.outputs)
        return is_result or (is_written and framework.writes_in_place(call.call))

    def node_of(operand: Operand, before: int) -> Node:
        weight = recording.scene.weights.get(str(operand.storage))
        earlier = (call for call in latest_first if call.serial < before) if operand.storage and not weight else ()
        maker = next((call for call in earlier if has_made(call, operand)), None)
        if maker is None:
            return Node(operand.tensor, weight=weight, has_known_past=bool(operand.storage))
        parents = maker.operands
        name, location = maker.call.name, maker.call.location
        return Node(operand.tensor, name, location, None, lambda: [node_of(each, maker.serial) for each in parents])

    return [node_of(operand, event.serial) for operand in event.operands]


def traced_operands(lineage: Sequence[Made]) -> list[Node]:
    """Return the operands of a call that has failed while it was traced."""

    def node_of(made: Made) -> Node:
        tensor = Tensor(tuple(1 if size < 0 else size for size in made.shape), made.dtype)
        known = [lineage[index] for index in made.parents if 0 <= index < len(lineage)]
        return Node(tensor, made.op, made.location, None, lambda: list(map(node_of, known)))

    return [node_of(made) for made in lineage if made.is_operand]
