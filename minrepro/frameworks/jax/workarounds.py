"""Changes that are known to steer a JAX call away from a faulty kernel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.workarounds import Workaround, setting, without_regions
from minrepro.model.program import Program


def _xla_flag(flag: str) -> Workaround:
    def apply(program: Program) -> Program:
        flags = program.env.get("XLA_FLAGS", "").split()
        return replace(program, env={**program.env, "XLA_FLAGS": " ".join(dict.fromkeys([*flags, flag]))})

    return Workaround(f"with XLA_FLAGS={flag}", apply, f"XLA_FLAGS={flag}")


def without_cudnn(program: Program) -> Program:
    calls = (c.with_values(implementation="xla") if c.get("implementation") == "cudnn" else c for c in program.calls)
    return replace(program, calls=tuple(calls))


def _default_precision(program: Program) -> Program:
    return replace(program, calls=tuple(call.without("precision") for call in program.calls))


def workarounds(program: Program, phase: str | None) -> Iterator[Workaround]:
    yield Workaround("with XLA's attention in place of cuDNN's", without_cudnn, 'implementation="xla"')
    if phase not in ("compile", "run"):
        return
    if len(program.calls) > 1:  # one op is compiled either way
        yield without_regions("without jax.jit", "leave this part out of jax.jit", "jit")
    if program.on_gpu:
        yield _xla_flag("--xla_gpu_autotune_level=0")
        text = 'jax.config.update("jax_default_matmul_precision", "highest")'
        yield setting("at the highest precision", text, jax_default_matmul_precision="highest")
    yield Workaround("at the default precision", _default_precision, "leave out `precision`", is_same_call=False)
