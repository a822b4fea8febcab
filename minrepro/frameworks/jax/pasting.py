"""Lines to paste in the place of a JAX call."""

from __future__ import annotations

from minrepro.frameworks.jax.render import JaxWriter
from minrepro.frameworks.pasting import NUMPY_SAMPLE, Paste
from minrepro.frameworks.spelling import indented
from minrepro.model.program import Program


class JaxPaste(Paste):
    """The lines are tried compiled, and differentiated if the user's call was."""

    regions = ("jit", "grad")
    full_names = {"jnp": "jax.numpy", "lax": "jax.lax", "rnn": "jax.experimental.rnn"}  # noqa: RUF012

    def __init__(self, program: Program) -> None:
        super().__init__(JaxWriter, program)

    def narrowed(self, expression: str, dtype: str | None) -> list[str]:
        return [f"out = {expression}.astype(jnp.{dtype})" if dtype else f"out = {expression}"]

    def harness(self) -> tuple[list[str], list[str]]:
        step = ["out = jax.tree.leaves(attempt(*operands))[0]", "return out.sum(), out"]
        function = "step"
        if self.program.ends_in_gradient:
            tensors = [self.program.inputs[name] for name in self.names]
            floats = [index for index, tensor in enumerate(tensors) if tensor.is_float]
            chosen = [index for index in floats if tensors[index].requires_grad] or floats[:1]
            function = f"jax.grad(step, {tuple(chosen)}, has_aux=True)"
        run = f"return jax.block_until_ready(compiled({', '.join(self.names.values())}))[1]"
        after = ["def step(*operands):", *indented(step), f"compiled = jax.jit({function})"]
        return [], [*after, "def run():", *indented([run]), "run()  # compiles", *NUMPY_SAMPLE]
