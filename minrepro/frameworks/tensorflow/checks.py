"""TensorFlow's scripts that compare two ways of running the same calls."""

from __future__ import annotations

from minrepro.frameworks.checks import Checks
from minrepro.frameworks.pasting import respelled, under_context
from minrepro.frameworks.spelling import indented
from minrepro.frameworks.writer import Writer
from minrepro.model.program import Region
from minrepro.model.variant import Variant


class TensorFlowChecks(Checks):
    """Writes them as TensorFlow does."""

    as_float64 = "np.float64({})"
    widened = "tf.cast({}, tf.float32)"
    is_finite = "np.isfinite({})"
    arrays_in = "[np.array(x, float) for x in tf.nest.flatten({}) if tf.is_tensor(x)]"
    as_number = "{}.numpy().item()"
    seeding = ("tf.keras.utils.set_random_seed(0)",)
    uncompiled = ("tf.config.run_functions_eagerly(True)", "want = run()")
    on_cpu = ('with tf.device("CPU"):', "    want = run()")

    def timed_lines(self, writer: Writer, variant: Variant) -> list[str]:
        on_gpu = writer.program.on_gpu
        work = [*writer.seed_lines(), *writer.input_lines()]
        wait = ["tf.test.experimental.sync_devices()"] if on_gpu else []
        fast = under_context(variant, respelled(writer, variant).body_lines())
        for name, body in (("slow", writer.body_lines()), ("fast", fast)):
            work += ["", f"def {name}():", *indented([*body, *wait])]
        work += ["", "slow_s, fast_s = (min(timeit.repeat(f, number=1)) for f in (slow, fast))"]
        return [*writer.setting_lines(), f'with tf.device("/{"GPU" if on_gpu else "CPU"}:0"):', *indented(work)]

    def compiler(self, writer: Writer, region: Region) -> str | None:
        return "tf.function({}, jit_compile=True)" if region.get("jit_compile") else None
