"""JAX's equivalent spellings, and its scripts that compare two ways of running the same calls."""

from __future__ import annotations

from collections.abc import Iterator

from minrepro.frameworks.checks import Checks
from minrepro.frameworks.spellings import Spelling, in_float32, respelled
from minrepro.frameworks.writer import Writer
from minrepro.model.program import Program, Region

LOOP = Region("scan")
_UNROLLED = Spelling("with the loop unrolled")


def _function(writer: Writer, parameters: list[str]) -> str:
    return f"lambda {', '.join(parameters)}: {writer.call(writer.program.calls[0])}"


class JaxChecks(Checks):
    """Writes them as JAX does."""

    as_float64 = "np.float64({})"
    widened = "{}.astype(jnp.float32)"
    is_finite = "np.isfinite({})"

    def spellings(self, program: Program) -> Iterator[Spelling]:
        if LOOP in program.regions:
            yield _UNROLLED
        yield from in_float32(program, self.widened)

    def timed_lines(self, writer: Writer, spelling: Spelling) -> list[str]:
        lines = [*writer.setting_lines(), *writer.input_lines(), ""]
        names = [writer.text[name] for name in writer.program.inputs]
        slow, fast = _function(writer, names), _function(respelled(writer, spelling), names)
        args = ", ".join(names)
        if LOOP in writer.program.regions:
            # Each turn has operands of its own, or the compiler would take the call out of the loop.
            loop = "lambda *xs: lax.scan(lambda _, x: (None, {}(*x)), None, xs{})"
            lines += [
                f"f = {slow}",
                *([f"g = {fast}"] if fast != slow else []),
                f"stacks = [jnp.stack([a, a]) for a in [{args}]]",
            ]
            unroll = ", unroll=True" if spelling == _UNROLLED else ""
            slow, fast, args = loop.format("f", ""), loop.format("f" if fast == slow else "g", unroll), "*stacks"
        timed = f"min(timeit.repeat(lambda: jax.block_until_ready(run({args})), number=1))"
        return [
            *lines,
            f"slow = jax.jit({slow})",
            f"fast = jax.jit({fast})",
            f"slow_s, fast_s = ({timed} for run in (slow, fast))",
        ]

    def pasted_lines(self, writer: Writer, spelling: Spelling) -> list[str]:
        if spelling == _UNROLLED:
            return ["jax.lax.scan(..., unroll=True)  # in Flax, nn.scan(..., unroll=length)"]
        other = respelled(writer, spelling)
        return [
            f"out = {other.call(other.program.calls[0])}.astype(jnp.{writer.program.calls[0].results[0].tensor.dtype})"
        ]

    def compiler(self, writer: Writer, region: Region) -> str | None:
        return "jax.jit({})" if region.kind == "jit" else None
