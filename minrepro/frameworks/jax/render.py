"""Writes a Program as a JAX script."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from minrepro.frameworks.jax import tensors
from minrepro.frameworks.jax.calls import DONATES, KERNELS, OPERATORS, SHARD_MAP
from minrepro.frameworks.spelling import indented, tuple_text
from minrepro.frameworks.transforms import CONSTANT, Transform, Transforms
from minrepro.frameworks.writer import Body, Writer
from minrepro.model.expressions import nodes
from minrepro.model.literals import Apply, Parameter, Ref, Symbol, Value, leaves
from minrepro.model.program import Arg, Call, Region
from minrepro.model.tensor import Tensor
from minrepro.probe.layout import JAX_OPTIONS

INSIST_ON_GPU = 'assert jax.default_backend() == "gpu", "this script needs a GPU"'  # or JAX would use the CPU
_BY_CUDNN = 'implementation="cudnn"'
PREDICATE = "predicate"  # an option of a cond region. Without it, no transform follows what decides the branch.
_MODULES = {"jax.numpy.": "jnp.", "jax.lax.": "lax.", "jax.experimental.rnn.": "rnn."}
_BASIC_CONVOLUTION = {"lhs", "rhs", "window_strides", "padding", "precision", "preferred_element_type"}
_PLACES = {"jax.make_mesh": "mesh", "jax.sharding.NamedSharding": "sharding"}  # with their names in a script
_ONE_DEVICE = Arg("mesh", Apply("jax.make_mesh", ((1,), ("i",))), keyword=True)
# The calls inside work on blocks. Where each device has the whole, a block has the shape of the operand.
_REPLICATED = "in_specs=jax.P(), out_specs=jax.P(), check_vma=False"
TRANSFORMS = Transforms(
    {
        "jit": Transform("jax.jit({f}{options})({operands})", takes_all=True),
        "remat": Transform("jax.checkpoint({f})({operands})", takes_all=True),
        "shard_map": Transform(f"jax.shard_map({{f}}{{options}}, {_REPLICATED})({{operands}})", takes_all=True),
        "eval_shape": Transform("jax.eval_shape({f}, {operands})", takes_all=True),
        "hlo": Transform('print(jax.jit({f}).lower({operands}).as_text("hlo"))', takes_all=True),
        "vmap": Transform("jax.vmap({f})({batches})"),
        "grad": Transform("jax.grad({f}{argnums})({operands})", differentiates=True, takes_all=True, takes_scalar=True),
        "jvp": Transform("jax.jvp({f}, {tuple}, {tuple})[1]", differentiates=True),
        "linearize": Transform("jax.linearize({f}, {operands})[1]({operands})", differentiates=True),
        "linear_transpose": Transform(
            "jax.linear_transpose({f}, {operands})(1.0)[0]", differentiates=True, takes_scalar=True
        ),
    },
    stack="jnp.stack",
)
DERIVATIVES = frozenset(kind for kind, transform in TRANSFORMS.by_kind.items() if transform.differentiates)


def _is_array(arg: Arg) -> bool:
    return isinstance(arg.value, Ref | Parameter | Apply)


class JaxWriter(Writer):
    """Spells arrays, calls and transforms as JAX does."""

    framework = "jax"
    imports: tuple[tuple[str, str], ...] = (
        (r"jax\.", "import jax"),
        (r"jnp\.", "import jax.numpy as jnp"),
        (r"np\.", "import numpy as np"),
        (r"lax\.", "from jax import lax"),
        (r"rnn\.", "from jax.experimental import rnn"),
    )
    all_finite = "jnp.isfinite({}).all()"
    any_nan = "jnp.isnan({}).any()"

    def role(self, call: Call, arg: Arg) -> str | None:
        return "w" if arg.name == "rhs" and "conv" in call.name else super().role(call, arg)

    def literal(self, value: Value) -> str:
        if isinstance(value, tuple) and value and isinstance(value[0], Symbol) and value[0].name.endswith("Numbers"):
            return f"{value[0].name}({', '.join(map(self.literal, value[1:]))})"
        if isinstance(value, Apply) and value.target in _PLACES and self._deserves_name(value):
            return self.defined(_PLACES[value.target], super().literal(value))
        return super().literal(value)

    def _deserves_name(self, value: Value) -> bool:
        """Return whether a mesh or a sharding is used twice, or would make the line of a transform too long."""
        options = (option for region in self.program.regions for option in region.options)
        if any(value in nodes(option.value) for option in options):
            return True
        return sum(value in nodes(arg.value) for call in self.program.calls for arg in call.args) > 1

    def tensor(self, tensor: Tensor, name: str) -> str:
        data = self.data(tensor, name)
        return tensors.standalone(tensor, data, seed=len(self.text) - 1)

    def call(self, call: Call) -> str:
        if call.name in OPERATORS and len(call.args) == 2 and any(map(_is_array, call.args)):
            return f"({self.literal(call.args[0].value)} {OPERATORS[call.name]} {self.literal(call.args[1].value)})"
        if call.target == SHARD_MAP and isinstance(operands := call.get("operands"), tuple):
            arguments = self.arguments(call.without("operands").args)
            return f"{SHARD_MAP}({arguments})({', '.join(map(self.literal, operands))})"
        if call.target.startswith(KERNELS):
            self.imports = (*self.imports, ("", f"from {call.target.rpartition('.')[0]} import {call.name}"))
            return f"{call.name}({self.arguments(call.args)})"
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
        if region.kind in TRANSFORMS.by_kind:
            return TRANSFORMS.applied(self, region, body, lines)
        if region.kind == "jvp_rule":
            return self._as_own_rule(body, lines)
        name = self.named_function(body.parameters, body, lines)
        operands = ", ".join(body.parameters)
        if region.kind == "cond":
            predicate = self.literal(region.get(PREDICATE)) if region.operands else "jnp.array(True)"
            return f"lax.cond({predicate}, {name}, {name}, {operands})"
        if region.kind == "custom_vjp":
            return f"{self._with_own_gradient(name, body, lines)}({operands})"
        return self._loop(region, f"{name}({operands})")

    def _with_own_gradient(self, function: str, body: Body, lines: list[str]) -> str:
        """Return the function as a `custom_vjp`. The user's rule is not recorded, so this one gives zeros."""
        name = self.new_name("custom")
        zeros = tuple_text(["None"] * len(body.parameters))
        lines.append(f"{name} = jax.custom_vjp({function})")
        lines.append(f"{name}.defvjp(lambda *x: ({function}(*x), None), lambda *_: {zeros})")
        return name

    def _as_own_rule(self, body: Body, lines: list[str]) -> str:
        """Return the body as a `custom_jvp` whose rule applies it to the tangent, as is right for a linear one."""
        floats = [name for name, tensor in zip(body.parameters, body.operands) if tensor.is_float]
        operand = (floats or body.parameters)[:1]
        function = self.named_function(operand, body, lines)
        name = self.new_name("custom")
        lines += [f"{name} = jax.custom_jvp({function})", f"{name}.defjvps(lambda tangent, *_: {function}(tangent))"]
        return f"{name}({', '.join(operand)})"

    def options_of(self, region: Region, body: Body) -> str:
        if region.get(DONATES):
            operands = [tensor for tensor in body.operands if tensor.form != CONSTANT]
            positions = [index for index, tensor in enumerate(operands) if region.number in tensor.levels]
            return f"{self.options_text(region, DONATES)}, donate_argnums={tuple_text(positions)}"
        if region.kind != "shard_map":
            return super().options_of(region, body)
        is_inner = any(each.get("mesh") for each in self.program.regions)
        text = self.options_text(region if is_inner else replace(region, options=(_ONE_DEVICE,)), "axis_names")
        axes = region.get("axis_names")
        return f"{text}, axis_names={{{', '.join(map(self.literal, axes))}}}" if isinstance(axes, tuple) else text

    def _loop(self, region: Region, step: str) -> str:
        """Return two turns that carry the results of `step`."""
        if region.kind == "scan":
            unroll = ", unroll=True" if region.get("unroll") else ""
            return f"lax.scan(lambda *_: ({step}, None), {step}, None, length=2{unroll})[0]"
        return f"lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, {step}), (0, {step}))[1]"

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

    def value_lines(self) -> tuple[list[str], list[str]]:
        unused = self.keep_unused_results()
        work = [*self.setting_lines(), *self._work()]
        return work, [self.text[name] for name in unused]

    def compared_lines(self, assertion: str) -> list[str]:
        work, result = self._work_and_result()
        if any(_BY_CUDNN in line for line in work):  # the CPU has no such kernel
            either = [line.replace(_BY_CUDNN, "implementation=implementation") for line in work]
            run = ["def run(implementation):", *indented([*either, f"return np.asarray({result}, np.float64)"])]
            return [*self.setting_lines(), "", *run, "", 'got, want = run("cudnn"), run("xla")', assertion]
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
