"""Changes that are known to steer a JAX call away from a faulty kernel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.workarounds import Workaround, setting
from minrepro.model.program import Program


def _xla_flag(flag: str) -> Workaround:
    def apply(program: Program) -> Program:
        return replace(program, env={**program.env, "XLA_FLAGS": f"{program.env.get('XLA_FLAGS', '')} {flag}".strip()})

    return Workaround(f"XLA_FLAGS={flag}", apply)


def workarounds(program: Program, phase: str | None) -> Iterator[Workaround]:
    if program.on_gpu and phase in ("compile", "run"):
        yield _xla_flag("--xla_gpu_autotune_level=0")
        yield setting(
            'jax.config.update("jax_default_matmul_precision", "highest")', jax_default_matmul_precision="highest"
        )
