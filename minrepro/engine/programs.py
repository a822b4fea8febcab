"""A Program as the engine's subject: how it is rendered, and what keeps a candidate on the same bug."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace

from minrepro.engine.trials import Trials
from minrepro.frameworks.base import Framework, ProgramGuess, by_suspicion, family_of, likeliest_culprit
from minrepro.frameworks.domains import Departure
from minrepro.frameworks.workarounds import Workaround, in_float32
from minrepro.model.failure import Failure
from minrepro.model.messages import headline
from minrepro.model.program import Arg, CallResult, Program
from minrepro.model.report import Size
from minrepro.model.script import NO_KERNELS, Script
from minrepro.model.tensor import Tensor, Values
from minrepro.model.twin import Twin
from minrepro.model.wire import read_tensor, received
from minrepro.probe.layout import OBSERVED_PREFIX
from minrepro.probe.protocol import Observed
from minrepro.reduce.program import PASSES, SIZE_KEEPING_PASSES, TIMED_PASSES
from minrepro.reduce.program.calls import alone_in_context, sinks_over, without_calls
from minrepro.reduce.program.order import count_elements, size_key
from minrepro.reduce.program.rules import ProgramSubject
from minrepro.symptoms.base import Symptom
from minrepro.trials.environment import memory_limits
from minrepro.trials.outcome import Isolation, Outcome

_MAX_CPU_ELEMENTS = 1 << 25  # beyond this, a second opinion from the CPU takes too long
_IN_BALLAST = re.compile(r"^ +ballast = ", re.MULTILINE)  # as a traceback quotes it
_LARGE_BYTES = 4 << 30
_SUSPECTS = 4  # calls that are tried alone before the calls are bisected
_MOST_NAMED = 5
_CONTROL_FLOW = ("while", "scan", "cond")


def _has_op(program: Program, family: str | None) -> bool:
    return family is None or any(family_of(call) == family for call in program.calls)


def _has_same_collectives(first: Program, case: Program) -> bool:
    """Others would disagree in another way. Two forms of one collective each keep to their own ranks."""
    counts = Counter(call.target for call in case.calls)
    stay_apart = all(call.regions for call in case.calls if counts[call.target] > 1)
    return stay_apart and counts.keys() == {call.target for call in first.calls}


def _as_seen(result: CallResult, seen: Tensor | None) -> CallResult:
    """A result keeps the recipe that it will have as an input."""
    values = result.tensor.values
    return replace(result, tensor=replace(seen, values=Values() if values.data else values)) if seen else result


class Programs(ProgramSubject):
    """The Programs of one framework, written to show one symptom."""

    def __init__(self, framework: Framework, symptom: Symptom, trials: Trials) -> None:
        super().__init__(framework)
        self.framework = framework
        self.passes = SIZE_KEEPING_PASSES if symptom.keeps_sizes else TIMED_PASSES if symptom.is_timed else PASSES
        self.has_slow_trials = framework.compiles_each_trial
        self._symptom = symptom
        self._trials = trials
        self._first: Program | None = None
        self._op: str | None = None
        self._checks_gradient = False
        self._departures: frozenset[Departure] = frozenset()
        self._promises: frozenset[Arg] = frozenset()
        self._was_valid: Future[bool] | None = None
        self._observes_in = Isolation.FORK
        self._fails_before_kernels = False

    def size(self, case: Program) -> tuple[int, ...]:
        return size_key(case, self.framework)

    def measure(self, case: Program) -> Size:
        return Size(len(case.calls), count_elements(case, self.framework))

    def render(self, case: Program) -> Script:
        return self._script(case)

    def _script(self, case: Program, observe: bool = False) -> Script:
        script = self.framework.render(case, self._symptom.check_lines, observe)
        if self._symptom.is_timed:
            return replace(script, is_timed=True)
        # To find where memory runs out is to take all of it.
        is_unbounded = self._symptom.depends_on_free_memory and case.free_bytes is None
        return replace(script, exclusive=True, fills_gpu=case.on_gpu) if is_unbounded else script

    def screening(self, case: Program) -> Script:
        script = self.render(case)
        return replace(script, source=f"{NO_KERNELS}()\n{script.source}") if self._fails_before_kernels else script

    def present(self, case: Program) -> Script:
        needs_limits = self._symptom.depends_on_free_memory or case.free_bytes is not None
        limits = memory_limits() if needs_limits and case.on_gpu and self.framework.preallocates({}) else {}
        return self.render(replace(case, env={**limits, **case.env}))

    def start_from(self, guess: ProgramGuess) -> None:
        self._first, self._op = guess.program, guess.op
        self._checks_gradient = self._symptom.checks_values and guess.program.ends_in_gradient
        self._departures = frozenset(self.framework.departures(guess.program))
        self._promises = self._promises_in(guess.program)
        self._was_valid = self._trials.threads.start(self._passes_shape_only, guess.program)
        self.has_slow_trials |= self.framework.builds_kernels(guess.program)
        if self.framework.builds_kernels(guess.program) and not self._symptom.checks_values:
            self._fails_before_kernels = True  # building them takes most of the time of a trial which passes
            outcome = self._trials.run(self.screening(guess.program), Isolation.WARM)
            self._fails_before_kernels = self._symptom.shown_by(outcome) is not None

    def _promises_in(self, program: Program) -> frozenset[Arg]:
        return frozenset(arg for call in program.calls for arg in call.args if self._symptom.is_promised_by(arg))

    def isolation(self, case: Program, least: Isolation) -> Isolation:
        if self._symptom.compares_devices and not self.framework.compiles_each_trial:
            least = max(least, Isolation.THREAD)  # a cached plan may hide a wrong value
        # A fork pays for a new context on the GPU, and the driver makes those one at a time. A thread may do there.
        has_threads = self.framework.caches_plans_per_thread and case.on_gpu
        needs_fork = (
            case.free_bytes is not None or case.world_size > 0 or (least is Isolation.THREAD and not has_threads)
        )
        self._observes_in = Isolation.FORK if needs_fork else least
        return self._observes_in

    def admits(self, case: Program) -> bool:
        if self._checks_gradient and not case.ends_in_gradient:  # a wrong result is another bug than a wrong gradient
            return False
        if self._first is not None and not self._symptom.admits(self._first, case):
            return False
        if self._first is not None and case.world_size and not _has_same_collectives(self._first, case):
            return False
        is_same_call = _has_op(case, self._op) and self._promises <= self._promises_in(case)
        return is_same_call and self._departures.issuperset(self.framework.departures(case))

    def is_valid(self, case: Program) -> bool:
        """A shape-only run must accept a candidate if it accepted the first Program."""
        if self._symptom.with_sound_inputs(case).inputs != case.inputs:
            return False
        return self._was_valid is None or not self._was_valid.result() or self._passes_shape_only(case)

    def shape_only_run(self, program: Program) -> Outcome | None:
        script = self.framework.shape_only(replace(program, check=None))
        return None if script is None else self._trials.recall(script, Isolation.WARM)

    def _passes_shape_only(self, program: Program) -> bool:
        outcome = None if program.check else self.shape_only_run(program)
        return outcome is not None and outcome.passed

    def cpu_twin(self, case: Program) -> Twin[Program] | None:
        is_affordable = case.on_gpu and count_elements(case, self.framework) <= _MAX_CPU_ELEMENTS
        return Twin("on the CPU", self.framework.on_cpu) if is_affordable else None

    def workarounds(self, case: Program) -> list[Workaround]:
        known = (*self.framework.workarounds(case, self._symptom.failure.phase), *in_float32(case))
        return [workaround for workaround in known if workaround.apply(case) != case]

    def twins(self, case: Program) -> Sequence[Twin[Program]]:
        if case.free_bytes is not None:
            return [Twin("with more free memory", lambda program: replace(program, free_bytes=None))]
        # Any other way of computing it needs another amount of memory or of time. A comparison holds its own twin.
        if self._symptom.depends_on_free_memory or self._symptom.is_timed or self._symptom.is_between_calls:
            return []
        twins = [*filter(None, [self.cpu_twin(case)]), *self.workarounds(case)]
        # A twin that is not compiled answers many times sooner.
        return sorted(twins, key=lambda twin: self.framework.builds_kernels(twin.apply(case)))

    def judged(self, case: Program, outcome: Outcome) -> Outcome | None:
        if case.free_bytes is not None and _IN_BALLAST.search(outcome.output):
            return None
        has_phase = self._symptom.ends_run and not self._symptom.is_reported_late
        phase = self.framework.phase_in(case, outcome.output) if has_phase else None
        return outcome if phase is None or self._symptom.failure.phase in (None, phase) else None

    def placed(self, case: Program, failure: Failure) -> Failure:
        """Name the op that the reduction arrived at. The call that reported the error may have been another."""
        if case.world_size:
            return replace(failure, op=case.calls[-1].name, phase=None)
        named = [call for call in case.calls if family_of(call) == self._op]
        call = named[-1] if named else likeliest_culprit(case, headline(failure.message))
        phase = "backward" if case.calls[-1].sink or self._checks_gradient else failure.phase or "forward"
        # An error about a loop or a branch is not the fault of the op that happens to be left in it.
        flow = (region.kind for region in call.regions if region.kind in _CONTROL_FLOW)
        op = next(
            (kind for kind in flow if re.search(rf"\b{kind}(_loop)?\b", headline(failure.message))), family_of(call)
        )
        if (
            self._symptom.is_between_calls
            and 1 < len(names := dict.fromkeys(map(family_of, case.calls))) <= _MOST_NAMED
        ):
            op = " + ".join(names)
        return replace(failure, op=op, phase=phase, location=call.location or failure.location)

    def _observe(self, program: Program, isolation: Isolation) -> tuple[Program, int]:
        """Return the program with its result shapes as they are now, and how many of its calls returned."""
        outcome = self._trials.run(self._script(program, observe=True), isolation)
        calls, returned = list(program.calls), 0
        for line in reversed(outcome.output.split("\n")[:-1]):  # a comparison runs each call again, on the CPU
            if line.startswith(OBSERVED_PREFIX) and line.endswith("]}"):  # a long output has lost its middle
                observed = received(Observed, line.removeprefix(OBSERVED_PREFIX))
                index, seen = observed["call"], {tuple(r.get("path", ())): read_tensor(r) for r in observed["results"]}
                results = (_as_seen(result, seen.get(result.path)) for result in calls[index].results)
                calls[index], returned = replace(calls[index], results=tuple(results)), max(returned, index + 1)
        program = replace(program, calls=tuple(calls))
        shapes = program.tensors
        return program.map_inputs(lambda t: t.resized(shapes[t.like].shape) if t.like else t), returned

    def observed(self, case: Program) -> Program:
        return case if case.world_size else self._observe(case, self._observes_in)[0]

    def is_stale(self, case: Program) -> bool:
        return any(tensor.like for tensor in case.inputs.values())

    def is_large(self, case: Program) -> bool:
        return sum(tensor.elements * tensor.item_bytes for tensor in case.tensors.values()) > _LARGE_BYTES

    def repaired(self, case: Program, outcome: Outcome) -> Program | None:
        """A long replay may trip over an op that needs real values."""
        if len(case.calls) <= 2 or case.world_size or outcome.status != 1 or outcome.cut_off:
            return None
        returned = self._observe(case, Isolation.FORK)[1]
        return without_calls(case, [returned]) if returned < len(case.calls) - 1 else None

    def _until_first_failing_call(self, program: Program) -> Iterator[Program]:
        """Replay with a wait after each call: the first that does not return is the cause, wherever it was reported."""
        program, returned = self._observe(program, Isolation.FORK)
        for calls in (program.calls[returned : returned + 1], program.calls[: returned + 1]):
            if 0 < len(calls) < len(program.calls) and not calls[0].sink:
                yield program.with_calls(calls)

    def _suspects_alone(self, program: Program) -> Iterator[Program]:
        """A backward pass does not say which call it failed for, but its error often does."""
        feeding = (program.calls[index] for index in program.ancestors(len(program.calls) - 1))
        ranked = by_suspicion((call for call in feeding if not call.sink), headline(self._symptom.failure.message))
        for target in list(dict.fromkeys(call.target for call in ranked))[:_SUSPECTS]:
            indices = [program.calls.index(call) for call in ranked if call.target == target]
            # Of two uses of one layer, the one that is differentiated twice has more ways to fail.
            index = max(indices, key=lambda index: len(sinks_over(program, index)))
            yield from itertools.islice(alone_in_context(program, index), 1)

    def shortcuts(self, guess: ProgramGuess) -> Iterator[Program]:
        program = guess.program
        if len(program.calls) < 3 or program.world_size or self._symptom.is_between_calls:
            return
        if program.calls[-1].sink and not guess.stateful and not self._symptom.is_reported_late:
            yield from (case for case in self._suspects_alone(program) if _has_op(case, guess.op))
        if guess.op is None:
            yield from self._until_first_failing_call(program)
