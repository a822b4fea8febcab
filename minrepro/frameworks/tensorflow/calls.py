"""Which recorded calls may be written into a script.

A recording may come from a stranger, so its own word that a call is harmless counts for nothing. A call is replayed
only if it is a raw op on numbers: no op that touches files, the network, Python or state, and no free text.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from minrepro.model.literals import Slice, Symbol, leaves
from minrepro.model.program import Arg, Call, Region
from minrepro.model.tensor import Tensor

RAW = "tf.raw_ops."
FUNCTION = Region("function")
COMPILED = Region("function", (Arg.option("jit_compile", True),))
TAPE = Region("grad")
LOOP = Region("while")
SHAPES_ONLY = Region("trace")
OPEN_SHAPES = Arg.option("input_signature", True)  # sizes are hidden from shape inference, so the kernel sees them

_NUMERIC = re.compile(r"bool|b?float\d+(_e\dm\d\w*)?|u?int\d+|complex\d+")
_SIDE_EFFECTS = re.compile(
    r"File|Save|Restore|Checkpoint|Load|Read|Write|Summary|Print|Debug|Dump|Abort|Immutable|PyFunc|Call|Rpc|Send|Recv"
    r"|Collective|Nccl|TPU|Infeed|Outfeed|Dataset|Iterator|Optional|Variable|VarHandle|Resource|Assign|Queue|Table"
    r"|Stage|Barrier|Mutex|Accumulator|Session|TensorArray|TensorList|^Stack|String|Unicode|Encode|Decode|Parse|Serial"
    r"|Vocab|Placeholder|Remote|Timestamp|Assert|^(Stateless)?(If|While|Case|For)$"
    r"|^(Ref)?(Switch|Merge|Enter|Exit|NextIteration)$|^(NoOp|LoopCond|Const|ControlTrigger)$"
)
_TEXT_ATTRIBUTE = re.compile(r"padding|equation|method|direction|align|message|kernel_type|(\w+_)?(format|mode|types)")


def is_numeric(tensor: Tensor) -> bool:
    return _NUMERIC.fullmatch(tensor.dtype) is not None


def _is_plain(arg: Arg) -> bool:
    for leaf in leaves(arg.value):
        if isinstance(leaf, str) and not _TEXT_ATTRIBUTE.fullmatch(arg.name or ""):
            return False
        if isinstance(leaf, Symbol) and not (leaf.name.startswith("tf.") and _NUMERIC.fullmatch(leaf.name[3:])):
            return False
    return arg.name is not None and not isinstance(arg.value, Slice)


def may_replay(call: Call, operands: Iterable[Tensor]) -> bool:
    return (
        call.target == RAW + call.name
        and call.name[0].isupper()
        and not _SIDE_EFFECTS.search(call.name)
        and all(map(_is_plain, call.args))
        and all(map(is_numeric, (*operands, *(result.tensor for result in call.results))))
    )
