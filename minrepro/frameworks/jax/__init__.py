"""JAX."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from minrepro.frameworks.base import Framework, ProgramGuess
from minrepro.frameworks.call_view import CallView
from minrepro.frameworks.compilers import Compiler, Xla
from minrepro.frameworks.domains import Departure
from minrepro.frameworks.jax import calls, guesses, privacy, rules, upstream, variants
from minrepro.frameworks.jax.checks import JaxChecks
from minrepro.frameworks.jax.pasting import JaxPaste
from minrepro.frameworks.jax.render import DERIVATIVES, INSIST_ON_GPU, JaxWriter
from minrepro.frameworks.pasting import Paste
from minrepro.frameworks.writer import Writer
from minrepro.model.coarsening import Coarsening
from minrepro.model.details import Timings, WrongGraph, WrongValue
from minrepro.model.literals import Ref
from minrepro.model.program import Arg, Call, Program
from minrepro.model.recording import Event, Recording
from minrepro.model.script import Script
from minrepro.model.variant import Variant


class Jax(Framework):
    """JAX, as the reducer sees it."""

    name = "jax"
    writer = JaxWriter
    checks = JaxChecks()
    distributions = r"jax"
    sees_gpu = 'jax.default_backend() == "gpu"'
    related_packages = r"jax.*"
    open_device = "jax.devices()"
    places_tensors = False
    has_random_ops = False
    compiles_each_trial = True
    test_styles = upstream.TEST_STYLES
    determinism = variants.DETERMINISM
    float_dtypes = ("float32", "bfloat16", "float16")  # without a setting, float64 would quietly be float32

    def error_guesses(self, recording: Recording, was_raised: bool) -> Iterator[ProgramGuess]:
        return guesses.errors(recording)

    def wrong_value_guesses(self, recording: Recording, details: WrongValue) -> Iterator[ProgramGuess]:
        return guesses.wrong_values(recording, details)

    def wrong_graph_guesses(self, recording: Recording, details: WrongGraph) -> Iterator[ProgramGuess]:
        return guesses.miscompiled(recording, details)

    def timed_guesses(self, recording: Recording, details: Timings) -> Iterator[ProgramGuess]:
        return guesses.timed(recording, details)

    def sampled_programs(self, recording: Recording, event: Event) -> Iterator[Program]:
        return guesses.sampled(recording, event)

    def in_float64(self, program: Program) -> Program:
        widened = super().in_float64(program)
        return replace(widened, settings={**program.settings, "jax_enable_x64": True})

    def whole_step(self, recording: Recording) -> Program:
        return guesses.whole_step(recording)

    def calls_of(self, event: Event, recording: Recording) -> Sequence[Call]:
        return [call for program in guesses.programs_of(recording, event) for call in program.calls]

    def whole_of(self, event: Event, recording: Recording) -> str | None:
        graph = recording.graphs.get(event.graph or "", {})
        around = graph.get("around") or {}
        if around.get("of_gradient") or graph.get("is_of_a_gradient"):
            return f"the gradient of {around.get('call', 'that line')}"
        return around.get("call")

    def other_rewrites(self, view: CallView) -> Iterator[Program | None]:
        return rules.rewrites(view)

    def other_departures(self, view: CallView) -> Iterator[Departure]:
        return rules.departures(view)

    def graphs_without_data(self, graphs: dict[str, Any], coarsening: Coarsening) -> dict[str, Any]:
        return privacy.graphs_without_data(graphs, coarsening)

    def smoke_test(self, on_gpu: bool) -> str:
        work = 'x = jax.numpy.ones((2, 8, 8, 8))\njax.lax.conv(x, x[..., :3, :3], (1, 1), "SAME").block_until_ready()'
        return f"{INSIST_ON_GPU}\n{work}" if on_gpu else work

    def trivial_call(self) -> Call:
        return Call("jax.numpy.sin", (Arg("x", Ref("x")),))

    def is_operation(self, call: Call, program: Program, libraries: Collection[str]) -> bool:
        return calls.is_operation(call)

    def all_variants(self, program: Program, phase: str | None) -> Sequence[Variant]:
        return variants.variants(self.batched_inputs, phase)

    def paste(self, program: Program) -> Paste:
        return JaxPaste(program)

    def preallocates(self, env: Mapping[str, str]) -> bool:
        return env.get("XLA_PYTHON_CLIENT_PREALLOCATE", "").lower() not in ("false", "0")

    def shape_only(self, program: Program) -> Script | None:
        plain = program.without_regions(*(region for region in program.regions if region.kind in DERIVATIVES))
        return self.render(replace(guesses.within(plain, "eval_shape"), free_bytes=None))

    def on_cpu(self, program: Program) -> Program:
        moved = super().on_cpu(variants.without_cudnn(program))
        return replace(moved, settings={**program.settings, "jax_default_device": "cpu"})

    def compiler_of(self, program: Program) -> Compiler | None:
        """Return XLA, unless it only hands the calls on to cuDNN."""
        is_handed_on = all(call.get("implementation") == "cudnn" for call in program.calls if not call.sink)
        return None if is_handed_on else Xla()

    def profiled_lines(self, writer: Writer) -> list[str]:
        return upstream.profiled_lines(writer)

    def attachments(self, program: Program, trial: Script, phase: str | None) -> dict[str, Script]:
        if phase not in ("compile", "run"):
            return {}
        return {"repro.hlo.txt": self.render(replace(guesses.within(program, "hlo"), check=None, free_bytes=None))}

    def takes_scalars(self, call: Call) -> bool:
        return call.name in calls.OPERATORS or call.name in ("reduce_window", "reduce", "pad", "max", "min", "pow")


FRAMEWORK = Jax()
