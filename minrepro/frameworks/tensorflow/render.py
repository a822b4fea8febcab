"""Writes a Program as a TensorFlow script."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from minrepro.frameworks.spelling import indented, quoted
from minrepro.frameworks.tensorflow import tensors
from minrepro.frameworks.tensorflow.calls import LOOP, OPEN_SHAPES, SHAPES_ONLY, TAPE
from minrepro.frameworks.writer import Body, Writer
from minrepro.model.literals import Value
from minrepro.model.program import Arg, Call, Region
from minrepro.model.tensor import Tensor

# Without a GPU, TensorFlow quietly runs on the CPU what was placed on one.
INSIST_ON_GPU = 'assert {}.config.list_physical_devices("GPU"), "this script needs a GPU"'
_EACH_GPU = 'for gpu in tf.config.list_physical_devices("GPU"):'
_SETTINGS = {
    "deterministic": ["tf.config.experimental.enable_op_determinism()"],
    "no_tf32": ["tf.config.experimental.enable_tensor_float_32_execution(False)"],
    "autoclustering": ['tf.config.optimizer.set_jit("autoclustering")'],
}
_OPTIMIZER = "optimizer."
_TAKES_ONE_NUMBER = ("conv2d", "conv2d_transpose", "max_pool2d", "avg_pool2d")


def _collapsed(arg: Arg) -> Arg:
    """`strides=[1, 2, 2, 1]` is `2`."""
    match arg.name, arg.value:
        case "strides" | "ksize" | "dilations", (1, height, width, 1) if height == width:
            return replace(arg, value=height)
    return arg


class TensorFlowWriter(Writer):
    """Spells tensors, calls and functions as TensorFlow does."""

    framework = "tensorflow"
    imports = ((r"np\.", "import numpy as np"), ("", "import tensorflow as tf"))
    all_finite = "tf.reduce_all(tf.math.is_finite({}))"
    any_nan = "tf.reduce_any(tf.math.is_nan({}))"

    def literal(self, value: Value) -> str:
        return f"[{', '.join(map(self.literal, value))}]" if isinstance(value, tuple) else super().literal(value)

    def role(self, call: Call, arg: Arg) -> str | None:
        if arg.name == "value" or (arg.name == "out_backprop" and call.name.endswith("_transpose")):
            return "x"
        return super().role(call, arg)

    def tensor(self, tensor: Tensor, name: str) -> str:
        return tensors.standalone(tensor, self.data(tensor, name))

    def call(self, call: Call) -> str:
        collapses = call.name in _TAKES_ONE_NUMBER and call.get("data_format") is None
        return f"{call.target}({self.arguments([_collapsed(arg) if collapses else arg for arg in call.args])})"

    def apply_region(self, region: Region, body: Body, lines: list[str]) -> str:
        if region.kind == TAPE.kind:
            return self._gradient(body, lines)
        if region.kind == LOOP.kind:
            step = f"{self.named_function(body.parameters, body, lines)}({', '.join(body.parameters)})"
            return f"tf.while_loop(lambda _: True, lambda _: [{step}], [{step}], maximum_iterations=2)[0]"
        parts = [self.function(body.parameters, body.lines, body.returned, lines)]
        parts += ["jit_compile=True"] if region.get("jit_compile") else []
        if OPEN_SHAPES in region.options:
            specs = (f"tf.TensorSpec({[None] * tensor.rank}, tf.{tensor.dtype})" for tensor in body.operands)
            parts.append(f"input_signature=[{', '.join(specs)}]")
        if region == SHAPES_ONLY:
            return f"tf.function({parts[0]}, autograph=False).get_concrete_function({', '.join(body.parameters)})"
        return f"tf.function({', '.join(parts)})({', '.join(body.parameters)})"

    def _gradient(self, body: Body, lines: list[str]) -> str:
        floats = [name for name, tensor in zip(body.parameters, body.operands) if tensor.is_float]
        watched = floats[0] if len(floats) == 1 else f"[{', '.join(floats)}]"
        tape, result = self.new_name("tape"), self.new_name("y", "z", "out")
        inside = [f"{tape}.watch({watched})", *body.lines, f"{result} = {body.bare_returned}"]
        lines += [f"with tf.GradientTape() as {tape}:", *indented(inside)]
        return f"{tape}.gradient({result}, {watched})"

    def setting_lines(self) -> list[str]:
        settings, free = dict(self.program.settings), self.program.free_bytes
        lines = [INSIST_ON_GPU.format("tf")] if self.program.on_gpu else []
        if free is not None:
            # TensorFlow cannot say how much memory is free, so its allocator gets a limit in place of a ballast.
            limit = f"[tf.config.LogicalDeviceConfiguration(memory_limit={free >> 20})]"
            lines += [_EACH_GPU, *indented([f"tf.config.set_logical_device_configuration(gpu, {limit})"])]
        lines += [line for name in settings for line in _SETTINGS.get(name, ())]
        options = [
            f"{quoted(name.removeprefix(_OPTIMIZER))}: {value}"
            for name, value in settings.items()
            if name.startswith(_OPTIMIZER) and isinstance(value, int)
        ]
        return lines + ([f"tf.config.optimizer.set_experimental_options({{{', '.join(options)}}})"] if options else [])

    def seed_lines(self) -> list[str]:
        is_random = self.has_random_inputs or any("Random" in call.name for call in self.program.calls)
        return ["tf.random.set_seed(0)"] if is_random else []

    def _on_own_device(self) -> list[str]:
        program = self.program
        work = [*self.input_lines(), *self.call_lines()]
        # Always named: left to itself, TensorFlow takes a GPU wherever there is one.
        lines = [f'with tf.device("/{"GPU" if program.on_gpu else "CPU"}:0"):', *indented(work)]
        if program.settings.get("synchronize") and program.on_gpu:
            lines.append("tf.test.experimental.sync_devices()")
        return lines

    def _kept_results(self) -> list[str]:
        names = [result.name for result in self.program.calls[-1].results[:1]]
        self.keep.update(names)
        return names

    def plain_lines(self) -> list[str]:
        return [*self.setting_lines(), *self.seed_lines(), *self._on_own_device()]

    def checked_lines(self, assertion: Callable[[str], str]) -> list[str]:
        names = self._kept_results()
        return [*self.plain_lines(), *(assertion(self.text[name]) for name in names)]

    def value_lines(self) -> tuple[list[str], list[str]]:
        unused = self.keep_unused_results()
        work = self.plain_lines()
        return work, [self.text[name] for name in unused]

    def compared_lines(self, assertion: str) -> list[str]:
        name = self._kept_results()[0]
        # The inputs are made once, so that random values are the same on both devices.
        inputs, calls = self.input_lines(), self.call_lines()
        run = ["with tf.device(device):", *indented([*calls, f"return tf.cast({self.text[name]}, tf.float64)"])]
        return [
            *self.setting_lines(),
            *self.seed_lines(),
            *inputs,
            "",
            "def run(device):",
            *indented(run),
            "",
            f'got, want = run("/{"GPU" if self.program.on_gpu else "CPU"}:0"), run("/CPU:0")',
            assertion,
        ]
