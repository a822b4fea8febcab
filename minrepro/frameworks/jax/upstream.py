"""What JAX's maintainers ask for beside a script: a test in their style, and the kernels that ran."""

from __future__ import annotations

from minrepro.frameworks.base import KERNEL_PREFIX
from minrepro.frameworks.spelling import indented
from minrepro.frameworks.upstream import UpstreamStyle, with_unittest
from minrepro.frameworks.writer import Writer

_ON_CPU = 'with jax.default_device(jax.devices("cpu")[0])'
_LARGE = (
    '@unittest.skipIf((jax.devices()[0].memory_stats() or {{}}).get("bytes_limit", 0) < {gigabytes} << 30, "too large")'
)
TEST_STYLES = (
    UpstreamStyle(
        imports=("import unittest", "from absl.testing import absltest", "from jax._src import test_util as jtu"),
        base="jtu.JaxTestCase",
        on_gpu=('@jtu.run_on_devices("cuda")',),
        main="absltest.main(testLoader=jtu.JaxTestLoader())",
        large=_LARGE,
        of_class=('@jtu.with_config(jax_numpy_rank_promotion="allow", jax_numpy_dtype_promotion="standard")',),
        needs=("absl", "hypothesis"),
        on_cpu=_ON_CPU,
    ),
    with_unittest('jax.default_backend() == "gpu"', _LARGE, _ON_CPU),
)
_PRINTS_KERNELS = f"""\
for path in glob.glob("profile/**/*.xplane.pb", recursive=True):
    for plane in jax.profiler.ProfileData.from_file(path).planes:
        for line in plane.lines if "GPU" in plane.name else ():
            for event in line.events if "Stream" in line.name else ():
                print({KERNEL_PREFIX!r} + json.dumps([event.duration_ns, event.name, None]))"""


def profiled_lines(writer: Writer) -> list[str]:
    """The calls run once before the profile begins, since the autotuner tries many kernels."""
    results = writer.keep_unused_results()
    inputs, calls = writer.input_lines(), writer.call_lines()
    waiting = f"jax.block_until_ready([{', '.join(writer.text[name] for name in results)}])"
    function = ["def run():", *indented([*calls, waiting])]
    profile = ['with jax.profiler.trace("profile"):', *indented(["run()"])]
    return ["import glob, json", *writer.setting_lines(), *inputs, *function, "run()", *profile, _PRINTS_KERNELS]
