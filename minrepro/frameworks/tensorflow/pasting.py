"""Lines to paste in the place of a TensorFlow call."""

from __future__ import annotations

from minrepro.frameworks.pasting import NUMPY_SAMPLE, Paste
from minrepro.frameworks.spelling import indented
from minrepro.frameworks.tensorflow.render import TensorFlowWriter
from minrepro.model.program import Program


class TensorFlowPaste(Paste):
    """The lines are tried inside a `tf.function` if the user's call was."""

    regions = ("function",)

    def __init__(self, program: Program) -> None:
        super().__init__(TensorFlowWriter, program)

    def narrowed(self, expression: str, dtype: str | None) -> list[str]:
        return [f"out = tf.cast({expression}, tf.{dtype})" if dtype else f"out = {expression}"]

    def harness(self) -> tuple[list[str], list[str]]:
        regions = self.program.regions
        is_compiled = any(region.get("jit_compile") for region in regions)
        function = f"tf.function(attempt, jit_compile={is_compiled}, autograph=False)" if regions else "attempt"
        call = f"return tf.nest.flatten(step({', '.join(self.names.values())}))[0].numpy()"
        run = [f'with tf.device("/{"GPU" if self.program.on_gpu else "CPU"}:0"):', *indented([call])]
        return ["tf.random.set_seed(0)"], [f"step = {function}", "def run():", *indented(run), "run()", *NUMPY_SAMPLE]
