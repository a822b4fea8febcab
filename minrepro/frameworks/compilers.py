"""The switches of a compiler, and XLA's, which JAX and TensorFlow share."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from minrepro.frameworks import xla_flags
from minrepro.model.script import Script
from minrepro.model.variant import Variant
from minrepro.trials.outcome import Isolation, Outcome

Run = Callable[[Script, Isolation], Outcome]
_DUMP = re.compile(r"module_\d+\.(.+)\.\d{4}\..*?\.after_([\w-]+)\.before_.*")
_OF_THE_SCRIPT = re.compile(r"lambda|jit_f\b|inference")  # the other modules make its inputs, or are its reference
# Each turns off a library or a code generator, and not a pass. A release that lacks one refuses it.
_CPU_FLAGS = (
    "--xla_cpu_experimental_ynn_fusion_type=",
    "--xla_cpu_use_xnnpack=false",
    "--xla_cpu_use_fusion_emitters=false",
    "--xla_backend_optimization_level=0",
)
_GPU_FLAGS = ("--xla_gpu_enable_triton_gemm=false", "--xla_gpu_enable_command_buffer=")


class Compiler(Protocol):
    """What can be turned off in one compiler."""

    switches_combine: bool  # any of them can be off together, so they can be searched in groups

    def switches(self, script: Script, run: Run) -> list[Variant]:
        """Return those that may bear on a script, the narrowest first. The installed release is asked for them."""


def _flag(flag: str, words: str) -> Variant:
    statement = f'os.environ["XLA_FLAGS"] = "{flag}"  # before the framework is imported'
    return Variant(name=f"with XLA_FLAGS={flag}", advice=words, rewrite=xla_flags.adding(flag), switch=statement)


class Xla:
    """Many of its passes are needed for any program to compile, so each is turned off alone."""

    switches_combine = False

    def _passes(self, script: Script, run: Run) -> list[str]:
        """Return the passes that have changed the script's module, in their order. XLA dumps it after each of those."""
        with tempfile.TemporaryDirectory(prefix="minrepro-") as folder:
            flags = f" --xla_dump_to={folder} --xla_dump_hlo_pass_re=.*"
            # The script sets its own flags before its imports, so ours are added at the first of those.
            dumping = f'__import__("os").environ["XLA_FLAGS"] = {script.env.get("XLA_FLAGS", "") + flags!r}\n'
            source = re.sub(r"(?m)^(?=(import|from) (jax|tensorflow))", lambda _: dumping, script.source, count=1)
            run(xla_flags.for_a_fork(replace(script, source=source)), Isolation.FORK)
            dumps = [found for path in sorted(Path(folder).iterdir()) if (found := _DUMP.fullmatch(path.name))]
        own = [found for found in dumps if _OF_THE_SCRIPT.search(found[1])] or dumps
        return list(dict.fromkeys(found[2] for found in own if found[2] != "pipeline-start"))

    def switches(self, script: Script, run: Run) -> list[Variant]:
        passes = reversed(self._passes(script, run))  # an early pass may only prepare what a later one gets wrong
        named = [_flag(f"--xla_disable_hlo_passes={name}", f"turn off XLA's pass {name}") for name in passes]
        flags = _GPU_FLAGS if script.on_gpu else _CPU_FLAGS
        return [*named, *(_flag(flag, f"give XLA the flag {flag}") for flag in flags)]
