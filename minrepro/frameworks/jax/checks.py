"""JAX's scripts that compare two ways of running the same calls."""

from __future__ import annotations

from minrepro.frameworks.checks import Checks
from minrepro.frameworks.jax.variants import LOOP, UNROLLED
from minrepro.frameworks.pasting import respelled, under_context
from minrepro.frameworks.writer import Writer
from minrepro.model.program import Region
from minrepro.model.variant import Variant


def _function(writer: Writer, parameters: list[str]) -> str:
    return f"lambda {', '.join(parameters)}: {writer.call(writer.program.calls[0])}"


class JaxChecks(Checks):
    """Writes them as JAX does."""

    as_float64 = "np.float64({})"
    widened = "{}.astype(jnp.float32)"
    is_finite = "np.isfinite({})"
    arrays_in = "[np.array(x, float) for x in jax.tree.leaves({}) if jnp.isdtype(jnp.result_type(x), 'numeric')]"
    uncompiled = ("with jax.disable_jit():", "    want = run()")
    on_cpu = ('with jax.default_device(jax.devices("cpu")[0]):', "    want = run()")

    def timed_lines(self, writer: Writer, variant: Variant) -> list[str]:
        lines = [*writer.setting_lines(), *writer.input_lines(), ""]
        names = [writer.text[name] for name in writer.program.inputs]
        other = respelled(writer, variant)
        slow, fast = _function(writer, names), _function(other, names)
        args = ", ".join(names)
        if LOOP in writer.program.regions:
            # Each turn has operands of its own, or the compiler would take the call out of the loop.
            loop = "lambda *xs: lax.scan(lambda _, x: (None, {}(*x)), None, xs{})"
            lines += [
                f"f = {slow}",
                *([f"g = {fast}"] if fast != slow else []),
                f"stacks = [jnp.stack([a, a]) for a in [{args}]]",
            ]
            unroll = ", unroll=True" if any(UNROLLED in region.options for region in other.program.regions) else ""
            slow, fast, args = loop.format("f", ""), loop.format("f" if fast == slow else "g", unroll), "*stacks"
        lines += [f"slow = jax.jit({slow})", f"fast = jax.jit({fast})"]
        timed = f"min(timeit.repeat(lambda: jax.block_until_ready({{}}({args})), number=1))"
        if variant.context is None:
            return [*lines, f"slow_s, fast_s = ({timed.format('run')} for run in (slow, fast))"]
        return [
            *lines,
            f"slow_s = {timed.format('slow')}",
            *under_context(variant, [f"fast_s = {timed.format('fast')}"]),
        ]

    def compiler(self, writer: Writer, region: Region) -> str | None:
        return "jax.jit({})" if region.kind == "jit" else None
