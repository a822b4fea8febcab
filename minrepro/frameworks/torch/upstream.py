"""What PyTorch's maintainers ask for beside a script: a test in their style, and the kernels that ran."""

from __future__ import annotations

from minrepro.frameworks.base import KERNEL_PREFIX
from minrepro.frameworks.spelling import indented
from minrepro.frameworks.upstream import UpstreamStyle, with_unittest
from minrepro.frameworks.writer import Writer

_PLAIN = with_unittest(
    "torch.cuda.is_available()",
    large='@unittest.skipIf(torch.cuda.is_available() and torch.cuda.mem_get_info()[0] < {gigabytes} << 30, "memory")',
)
TEST_STYLES = (
    UpstreamStyle(
        imports=("import unittest", "from torch.testing._internal.common_utils import TEST_CUDA, TestCase, run_tests"),
        base="TestCase",
        on_gpu=('@unittest.skipIf(not TEST_CUDA, "CUDA not available")',),
        main="run_tests()",
        large=_PLAIN.large,
        needs=("expecttest",),
    ),
    _PLAIN,
)
_PRINTS_KERNELS = f"""\
for event in profile.events():
    outermost = event
    while outermost.cpu_parent is not None:
        outermost = outermost.cpu_parent
    for kernel in event.kernels:
        print({KERNEL_PREFIX!r} + json.dumps([kernel.duration, kernel.name, "autograd::" in outermost.name]))"""


def profiled_lines(writer: Writer) -> list[str]:
    return [
        "import json",
        "with torch.profiler.profile() as profile:",
        *indented(writer.plain_lines()),
        _PRINTS_KERNELS,
    ]
