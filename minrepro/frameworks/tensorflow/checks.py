"""TensorFlow's equivalent spellings, and its scripts that compare two ways of running the same calls."""

from __future__ import annotations

from collections.abc import Iterator

from minrepro.frameworks.checks import Checks
from minrepro.frameworks.spellings import Spelling, in_float32, respelled
from minrepro.frameworks.writer import Writer, indented
from minrepro.model.program import Program, Region


class TensorFlowChecks(Checks):
    """Writes them as TensorFlow does. Its choice of oneDNN or cuDNN is made at import, so that is no spelling."""

    as_float64 = "np.float64({})"
    widened = "tf.cast({}, tf.float32)"
    is_finite = "np.isfinite({})"

    def spellings(self, program: Program) -> Iterator[Spelling]:
        return in_float32(program, self.widened)

    def timed_lines(self, writer: Writer, spelling: Spelling) -> list[str]:
        on_gpu = writer.program.on_gpu
        work = [*writer.seed_lines(), *writer.input_lines()]
        wait, other = (["tf.test.experimental.sync_devices()"] if on_gpu else []), respelled(writer, spelling)
        for name, each in (("slow", writer), ("fast", other)):
            work += ["", f"def {name}():", *indented([*each.body_lines(), *wait])]
        work += ["", "slow_s, fast_s = (min(timeit.repeat(f, number=1)) for f in (slow, fast))"]
        return [*writer.setting_lines(), f'with tf.device("/{"GPU" if on_gpu else "CPU"}:0"):', *indented(work)]

    def pasted_lines(self, writer: Writer, spelling: Spelling) -> list[str]:
        other = respelled(writer, spelling)
        return [
            f"out = tf.cast({other.call(other.program.calls[0])}, tf.{writer.program.calls[0].results[0].tensor.dtype})"
        ]

    def compiler(self, writer: Writer, region: Region) -> str | None:
        return "tf.function({}, jit_compile=True)" if region.get("jit_compile") else None
