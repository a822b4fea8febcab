"""Which calls a script may make, and which it spells in a way of their own."""

from collections.abc import Collection

from minrepro.frameworks.vetting import is_listed
from minrepro.model.program import Call, Program

BACKWARD = "torch.Tensor.backward"
GRAD = "torch.autograd.grad"
RNN_MODULES = {"torch.nn.LSTM": 4, "torch.nn.GRU": 3, "torch.nn.RNN": 1}  # with their number of gates
CONVOLUTION = r"conv(_transpose)?[123]d|_?convolution|cudnn_convolution(_relu|_add_relu|_transpose)?"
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
_OWN_NAMESPACES = (
    "aten",
    "prims",
    "prim",
    "quantized",
    "mkldnn",
    "mkl",
    "onednn",
    "c10d",
    "_c10d_functional",
    "inductor",
)
PROPERTIES = ("T", "mT", "H", "mH", "real", "imag")
_NAMESPACES = r"torch(\.(Tensor|nn\.functional|nn\.init|linalg|fft|special|autograd|ops\.aten|_C\._nn))?"


def image_of(call: Call) -> str:
    """Return the name of a convolution's first argument, which some aten ops call `self`."""
    return "self" if call.get("self") is not None else "input"


def is_operation(call: Call, libraries: Collection[str]) -> bool:
    namespace = call.target.rpartition(".")[0]
    library = namespace.split(".")[2] if namespace.startswith("torch.ops.") else namespace.partition(".")[0]
    is_admitted = library in libraries and library != "torch"
    return call.target in RNN_MODULES or is_admitted or is_listed(call, "torch", _NAMESPACES)


def library_modules(program: Program) -> list[str]:
    """Return the modules of other libraries whose autograd functions or custom ops the program calls."""
    targets = [call.target for call in program.calls]
    functions = (target.rsplit(".", 2)[0] for target in targets if not target.startswith("torch."))
    # A library registers its ops when it is imported, by convention under its own name.
    namespaces = (target.split(".")[2] for target in targets if target.startswith("torch.ops."))
    return list(dict.fromkeys([*functions, *(name for name in namespaces if name not in _OWN_NAMESPACES)]))
