"""Which calls a script may make, and which it spells in a way of their own."""

import re
from collections.abc import Collection

from minrepro.frameworks.torch.optimizers import STEPS
from minrepro.frameworks.vetting import KERNELS, is_listed
from minrepro.model.program import Call, Program
from minrepro.probe.layout import KERNEL_LAUNCH, TORCH_NAMESPACES

BACKWARD = "torch.Tensor.backward"
GRAD = "torch.autograd.grad"
FLEX = "torch.nn.attention.flex_attention"
# What Python does with a tensor's values, which a compiler may be unable to trace.
PYTHON_USES = {
    "torch.Tensor.__bool__": "(1 if {} else 0)",
    "torch.Tensor.__iter__": "[item for item in {}]",
    "torch.Tensor.__index__": "list(range({}))",
    "torch.Tensor.__float__": "float({})",
    "torch.Tensor.__len__": "list(range(len({})))",
    "torch.Tensor.tolist": "{}.tolist()",
}
_HIGHER_ORDER = ("torch.cond", f"{FLEX}.flex_attention", f"{FLEX}.create_block_mask")
RNN_MODULES = ("torch.nn.LSTM", "torch.nn.GRU", "torch.nn.RNN")
OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "truediv": "/",
    "pow": "**",
    "matmul": "@",
    "and": "&",
    "or": "|",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
}
PROPERTIES = ("T", "mT", "H", "mH", "real", "imag")
_NAMESPACES = r"torch(\.(Tensor|nn\.functional|nn\.init|linalg|fft|special|autograd|ops\.aten|_C\._nn))?"


def writes_in_place(call: Call) -> bool:
    is_operator = re.fullmatch(r"__(setitem|i(add|sub|mul|truediv|div|and|or|xor|pow))__", call.name)
    return bool(is_operator or call.get("inplace") or (call.name.endswith("_") and not call.name.endswith("__")))


def is_operation(call: Call, libraries: Collection[str]) -> bool:
    namespace = call.target.rpartition(".")[0]
    library = namespace.split(".")[2] if namespace.startswith("torch.ops.") else namespace.partition(".")[0]
    is_admitted = library in libraries and library != "torch"
    if call.target == KERNEL_LAUNCH:
        return KERNELS in libraries
    return (
        call.target in (*RNN_MODULES, *PYTHON_USES, *_HIGHER_ORDER, *STEPS)
        or is_admitted
        or is_listed(call, "torch", _NAMESPACES)
    )


def library_modules(program: Program) -> list[str]:
    """Return the modules of other libraries whose autograd functions or custom ops the program calls."""
    targets = [call.target for call in program.calls if call.target != KERNEL_LAUNCH]
    functions = (target.rsplit(".", 2)[0] for target in targets if not target.startswith("torch."))
    # A library registers its ops when it is imported, by convention under its own name.
    namespaces = (target.split(".")[2] for target in targets if target.startswith("torch.ops."))
    return list(dict.fromkeys([*functions, *(name for name in namespaces if name not in TORCH_NAMESPACES)]))
