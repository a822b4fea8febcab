"""Writes a Program as a JAX script."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from minrepro.frameworks.jax import tensors
from minrepro.frameworks.jax.calls import OPERATORS, SHARD_MAP
from minrepro.frameworks.writer import Body, Writer, indented, tuple_text
from minrepro.model.literals import Apply, Parameter, Ref, Symbol, Value, leaves
from minrepro.model.program import Arg, Call, Region
from minrepro.model.tensor import Tensor
from minrepro.probe.layout import JAX_OPTIONS

INSIST_ON_GPU = 'assert jax.default_backend() == "gpu", "this script needs a GPU"'  # or JAX would use the CPU
_MODULES = {"jax.numpy.": "jnp.", "jax.lax.": "lax.", "jax.experimental.rnn.": "rnn."}
_BASIC_CONVOLUTION = {"lhs", "rhs", "window_strides", "padding", "precision", "preferred_element_type"}
_WRAPPERS = {"jit": "jax.jit", "remat": "jax.checkpoint"}


def _is_array(arg: Arg) -> bool:
    return isinstance(arg.value, Ref | Parameter | Apply)


class JaxWriter(Writer):
    """Spells arrays, calls and transforms as JAX does."""

    framework = "jax"
    imports = (
        (r"jax\.", "import jax"),
        (r"jnp\.", "import jax.numpy as jnp"),
        (r"np\.", "import numpy as np"),
        (r"lax\.", "from jax import lax"),
        (r"rnn\.", "from jax.experimental import rnn"),
    )
    all_finite = "jnp.isfinite({}).all()"
    any_nan = "jnp.isnan({}).any()"
    norm = "np.linalg.norm({})"
    same_infinities = "np.array_equal(np.isinf({}), np.isinf({}))"

    def role(self, call: Call, arg: Arg) -> str | None:
        return "w" if arg.name == "rhs" and "conv" in call.name else super().role(call, arg)

    def literal(self, value: Value) -> str:
        if isinstance(value, tuple) and value and isinstance(value[0], Symbol) and value[0].name.endswith("Numbers"):
            return f"{value[0].name}({', '.join(map(self.literal, value[1:]))})"
        return super().literal(value)

    def tensor(self, tensor: Tensor, name: str) -> str:
        data = self.data(tensor, name)
        return tensors.standalone(tensor, data, seed=len(self.text) - 1)

    def call(self, call: Call) -> str:
        if call.name in OPERATORS and len(call.args) == 2 and any(map(_is_array, call.args)):
            return f"({self.literal(call.args[0].value)} {OPERATORS[call.name]} {self.literal(call.args[1].value)})"
        if call.target == SHARD_MAP and isinstance(operands := call.get("operands"), tuple):
            arguments = self.arguments(call.without("operands").args)
            return f"{SHARD_MAP}({arguments})({', '.join(map(self.literal, operands))})"
        call = self._shorter(call)
        prefix = next((prefix for prefix in _MODULES if call.target.startswith(prefix)), "")
        return f"{_MODULES.get(prefix, '')}{call.target.removeprefix(prefix)}({self.arguments(call.args)})"

    def _shorter(self, call: Call) -> Call:
        """Return the same call as a person would write it."""
        padding = call.get("padding")
        if isinstance(padding, tuple) and not any(leaves(padding)) and call.name != "pad":
            call = call.with_values(padding="VALID")
        if call.name == "conv_general_dilated" and {arg.name for arg in call.args} <= _BASIC_CONVOLUTION:
            return replace(call, target="jax.lax.conv")
        ranks = [self.program.tensors[name].rank for name in call.operands]
        is_plain_dot = len(ranks) == 2 and call.get("dimension_numbers") == (((ranks[0] - 1,), (0,)), ((), ()))
        if call.name == "dot_general" and is_plain_dot and max(ranks) <= 2:
            return replace(call.without("dimension_numbers"), target="jax.lax.dot")
        return call

    def apply_region(self, region: Region, body: Body, lines: list[str]) -> str:
        operands = ", ".join(body.parameters)
        if region.kind == "grad":
            return self._gradient(body, lines)
        if region.kind in ("scan", "while"):
            return self._loop(region, body, lines)
        function = self.function(body.parameters, body.lines, body.returned, lines)
        if region.kind == "vmap":
            return f"jax.vmap({function})({', '.join(f'{name}[None]' for name in body.parameters)})"
        if region.kind == "jvp":
            return f"jax.jvp({function}, {tuple_text(body.parameters)}, {tuple_text(body.parameters)})[0]"
        if region.kind == "cond":
            name = self._named(function, lines)
            return f"lax.cond(jnp.array(True), {name}, {name}, {operands})"
        if region.kind == "eval_shape":
            return f"jax.eval_shape({function}, {operands})"
        if region.kind == "hlo":
            return f'print(jax.jit({function}).lower({operands}).as_text("hlo"))'
        return f"{_WRAPPERS.get(region.kind, 'jax.jit')}({function})({operands})"

    def _named(self, function: str, lines: list[str]) -> str:
        if function.isidentifier():
            return function
        name = self.new_name("step")
        lines.append(f"{name} = {function}")
        return name

    def _loop(self, region: Region, body: Body, lines: list[str]) -> str:
        """Return two turns that carry the body's own results."""
        name = self._named(self.function(body.parameters, body.lines, body.returned, lines), lines)
        step = f"{name}({', '.join(body.parameters)})"
        if region.kind == "scan":
            unroll = ", unroll=True" if region.get("unroll") else ""
            return f"lax.scan(lambda *_: ({step}, None), {step}, None, length=2{unroll})[0]"
        return f"lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, {step}), (0, {step}))[1]"

    def _gradient(self, body: Body, lines: list[str]) -> str:
        real = [(text, t) for text, t in zip(body.returns, body.results) if t.is_float]
        terms = [f"jnp.abs({text}).sum()" if "complex" in t.dtype else f"{text}.sum()" for text, t in real]
        total = " + ".join(terms) or f"{(body.returns or ['jnp.zeros(())'])[0]}.sum() * 1.0"
        floats = [index for index, tensor in enumerate(body.operands) if tensor.is_float]
        chosen = [index for index in floats if body.operands[index].requires_grad] or floats[:1] or [0]
        argnums = "" if chosen == [0] else f", {chosen[0] if len(chosen) == 1 else tuple_text(chosen)}"
        function = self.function(body.parameters, body.lines, total, lines)
        return f"jax.grad({function}{argnums})({', '.join(body.parameters)})"

    def setting_lines(self) -> list[str]:
        options = {name: value for name, value in self.program.settings.items() if name in JAX_OPTIONS}
        lines = [f'jax.config.update("{name}", {self.literal(value)})' for name, value in options.items()]
        return [*lines, INSIST_ON_GPU] if self.program.on_gpu else lines

    def _work(self) -> list[str]:
        work, free_bytes = self.input_lines(), self.program.free_bytes
        if free_bytes is not None:
            free = f'stats["bytes_limit"] - stats["bytes_in_use"] - {free_bytes >> 20} * 2**20'
            work += ["stats = jax.devices()[0].memory_stats()", f"ballast = jnp.zeros({free}, jnp.uint8)"]
        return work + self.call_lines()

    def _work_and_result(self) -> tuple[list[str], str]:
        name = self.program.calls[-1].results[0].name
        self.keep.add(name)
        return self._work(), self.text[name]

    def plain_lines(self) -> list[str]:
        *work, last = self._work()
        is_expression = " = " not in last
        waits = self.program.settings.get("wait") and is_expression
        return [*self.setting_lines(), *work, f"jax.block_until_ready({last})" if waits else last]

    def checked_lines(self, assertion: Callable[[str], str]) -> list[str]:
        work, result = self._work_and_result()
        return [*self.setting_lines(), *work, assertion(result)]

    def compared_lines(self, assertion: str) -> list[str]:
        work, result = self._work_and_result()
        return [
            *self.setting_lines(),
            "",
            "def run(platform):",
            *indented(["with jax.default_device(jax.devices(platform)[0]):"]),
            *indented(indented([*work, f"return np.asarray({result}, np.float64)"])),
            "",
            f'got, want = run("{"gpu" if self.program.on_gpu else "cpu"}"), run("cpu")',
            assertion,
        ]
