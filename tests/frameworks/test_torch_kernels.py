"""Cutting down the source of a user's Triton kernel, which needs no Triton."""

from minrepro.frameworks.torch.kernels import smaller_kernels
from minrepro.model.literals import Ref
from minrepro.model.program import Arg, Call, Program
from minrepro.model.tensor import Tensor
from minrepro.probe.layout import KERNEL_LAUNCH

SOURCE = """\
import triton
import triton.language as tl

@triton.jit
def double(x, stride):
    row = tl.program_id(0)
    place = x + row * stride
    tl.store(place, 2 * tl.load(place))
"""


def test_no_smaller_kernel_reads_a_name_that_it_has_lost():
    args = (Arg("source", SOURCE), Arg("grid", (4,)), Arg("x_", Ref("x")), Arg("stride_", 8))
    program = Program({"x": Tensor((4, 8))}, (Call(KERNEL_LAUNCH, args),))
    sources = [each.calls[0].get("source") for each in smaller_kernels(program, 0)]
    assert any("tl.store" not in source and "tl.load" in source for source in sources)
    assert all(f"{name} =" in source for source in sources for name in ("row", "place") if name in source)
