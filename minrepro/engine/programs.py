"""A Program as the engine's subject: how it is rendered, and what keeps a candidate on the same bug."""

from __future__ import annotations

import re
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace

from minrepro.engine.trials import Trials
from minrepro.frameworks.base import Framework, ProgramGuess, family_of, likeliest_culprit
from minrepro.model.failure import Failure
from minrepro.model.messages import headline, is_from_cudnn
from minrepro.model.program import Program
from minrepro.model.report import Size
from minrepro.model.script import Script
from minrepro.model.wire import read_tensor, received
from minrepro.probe.layout import OBSERVED_PREFIX
from minrepro.probe.protocol import Observed
from minrepro.reduce.program import PASSES
from minrepro.reduce.program.calls import without_calls
from minrepro.reduce.program.order import count_elements, size_key
from minrepro.reduce.program.rules import ProgramSubject
from minrepro.symptoms.base import Symptom
from minrepro.trials.environment import memory_limits
from minrepro.trials.outcome import Isolation, Outcome

_MAX_CPU_ELEMENTS = 1 << 25  # beyond this, a second opinion from the CPU takes too long
_IN_BALLAST = re.compile(r"^ +ballast = ", re.MULTILINE)  # as a traceback quotes it
_CONTROL_FLOW = ("while", "scan", "cond")


class Programs(ProgramSubject):
    """The Programs of one framework, written to show one symptom."""

    passes = PASSES

    def __init__(self, framework: Framework, symptom: Symptom, trials: Trials) -> None:
        super().__init__(framework)
        self.framework = framework
        self.has_slow_trials = framework.compiles_each_trial
        self._symptom = symptom
        self._trials = trials
        self._op: str | None = None
        self._checks_gradient = False
        self._was_well_formed = False
        self._was_valid: Future[bool] | None = None
        self._observes_in = Isolation.FORK

    def size(self, case: Program) -> tuple[int, ...]:
        return size_key(case, self.framework)

    def measure(self, case: Program) -> Size:
        return Size(len(case.calls), count_elements(case, self.framework))

    def render(self, case: Program) -> Script:
        return self.framework.render(case, self._symptom.check_lines)

    def present(self, case: Program) -> Script:
        needs_limits = self._symptom.depends_on_free_memory or case.free_bytes is not None
        limits = memory_limits() if needs_limits and case.on_gpu and self.framework.preallocates({}) else {}
        return self.render(replace(case, env={**limits, **case.env}))

    def start_from(self, guess: ProgramGuess) -> None:
        self._op = guess.op
        self._checks_gradient = self._symptom.checks_values and guess.program.calls[-1].sink
        self._was_well_formed = self.framework.is_well_formed(guess.program)
        self._was_valid = self._trials.threads.start(self._is_accepted_elsewhere, guess.program)

    def isolation(self, case: Program, least: Isolation) -> Isolation:
        # A fork pays for a new context on the GPU, and the driver makes those one at a time. A thread may do there.
        has_threads = self.framework.caches_plans_per_thread and case.on_gpu
        needs_fork = case.free_bytes is not None or (least is Isolation.THREAD and not has_threads)
        self._observes_in = Isolation.FORK if needs_fork else least
        return self._observes_in

    def admits(self, case: Program) -> bool:
        if self._checks_gradient and not case.calls[-1].sink:  # a wrong result is another bug than a wrong gradient
            return False
        has_op = self._op is None or any(family_of(call) == self._op for call in case.calls)
        return has_op and (not self._was_well_formed or self.framework.is_well_formed(case))

    def is_valid(self, case: Program) -> bool:
        """A candidate must be a valid call if the first Program was, which is found out beside the first trials."""
        if self._symptom.with_sound_inputs(case).inputs != case.inputs:
            return False
        must_be_valid = self._was_valid is not None and self._was_valid.result()
        return not must_be_valid or self._is_accepted_elsewhere(case)

    def _is_accepted_elsewhere(self, program: Program) -> bool:
        return bool(self.passes_shape_only(program) or self.passes_on_cpu(program))

    def _second_opinion(self, outcome: Outcome) -> bool | None:
        """Return None where it asked the same GPU library, and so says nothing new."""
        is_repeat = is_from_cudnn(self._symptom.failure.message) and self._symptom.shown_by(outcome) is not None
        return None if is_repeat else outcome.passed

    def passes_shape_only(self, program: Program) -> bool | None:
        script = None if program.check else self.framework.shape_only(program)
        return None if script is None else self._second_opinion(self._trials.recall(script, Isolation.WARM))

    def passes_on_cpu(self, program: Program) -> bool | None:
        """Return None where that says nothing new, or would take too long."""
        if not program.on_gpu or count_elements(program, self.framework) > _MAX_CPU_ELEMENTS:
            return None
        if self._symptom.compares_devices:
            program = replace(program, check=None)
        return self._second_opinion(self._trials.recall(self.render(self.framework.on_cpu(program)), Isolation.WARM))

    def judged(self, case: Program, outcome: Outcome) -> Outcome | None:
        if case.free_bytes is not None and _IN_BALLAST.search(outcome.output):
            return None
        has_phase = self._symptom.ends_run and not self._symptom.is_reported_late
        phase = self.framework.phase_in(case, outcome.output) if has_phase else None
        return outcome if phase is None or self._symptom.failure.phase in (None, phase) else None

    def placed(self, case: Program, failure: Failure) -> Failure:
        """Name the op that the reduction arrived at. The call that reported the error may have been another."""
        named = [call for call in case.calls if family_of(call) == self._op]
        call = named[-1] if named else likeliest_culprit(case)
        phase = "backward" if case.calls[-1].sink else failure.phase or "forward"
        # An error about a loop or a branch is not the fault of the op that happens to be left in it.
        flow = (region.kind for region in call.regions if region.kind in _CONTROL_FLOW)
        op = next(
            (kind for kind in flow if re.search(rf"\b{kind}(_loop)?\b", headline(failure.message))), family_of(call)
        )
        return replace(failure, op=op, phase=phase, location=call.location or failure.location)

    def _observe(self, program: Program, isolation: Isolation) -> tuple[Program, int]:
        """Return the program with its result shapes as they are now, and how many of its calls returned."""
        outcome = self._trials.run(self.framework.render(program, self._symptom.check_lines, observe=True), isolation)
        calls, returned = list(program.calls), 0
        for line in reversed(outcome.output.split("\n")[:-1]):  # a comparison runs each call again, on the CPU
            if line.startswith(OBSERVED_PREFIX) and line.endswith("]}"):  # a long output has lost its middle
                observed = received(Observed, line.removeprefix(OBSERVED_PREFIX))
                index, seen = observed["call"], {tuple(r.get("path", ())): read_tensor(r) for r in observed["results"]}
                results = (replace(r, tensor=seen.get(r.path, r.tensor)) for r in calls[index].results)
                calls[index], returned = replace(calls[index], results=tuple(results)), max(returned, index + 1)
        program = replace(program, calls=tuple(calls))
        shapes = program.tensors
        return program.map_inputs(lambda t: t.resized(shapes[t.like].shape) if t.like else t), returned

    def observed(self, case: Program) -> Program:
        return self._observe(case, self._observes_in)[0]

    def is_stale(self, case: Program) -> bool:
        return any(tensor.like for tensor in case.inputs.values())

    def repaired(self, case: Program, outcome: Outcome) -> Program | None:
        """A long replay may trip over an op that needs real values."""
        if len(case.calls) <= 2 or outcome.status != 1 or outcome.cut_off:
            return None
        returned = self._observe(case, Isolation.FORK)[1]
        return without_calls(case, [returned]) if returned < len(case.calls) - 1 else None

    def shortcuts(self, guess: ProgramGuess) -> Iterator[Program]:
        """Replay with a wait after each call: the first that does not return is the cause, wherever it was reported."""
        if guess.op is not None or len(guess.program.calls) < 3:
            return
        program, returned = self._observe(guess.program, Isolation.FORK)
        for calls in (program.calls[returned : returned + 1], program.calls[: returned + 1]):
            if 0 < len(calls) < len(program.calls) and not calls[0].sink:
                yield program.with_calls(calls)
