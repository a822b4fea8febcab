"""A Program as the engine's subject: how it is rendered, and what keeps a candidate on the same bug."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from minrepro.engine.ill_written import is_ill_written
from minrepro.engine.observing import observed
from minrepro.engine.same_bug import FirstProgram, has_op
from minrepro.engine.trials import Trials
from minrepro.frameworks.base import Framework, ProgramGuess
from minrepro.frameworks.families import by_suspicion, family_of, likeliest_culprit, with_other_options
from minrepro.model.failure import Failure
from minrepro.model.literals import Ref
from minrepro.model.messages import headline
from minrepro.model.program import Call, Program
from minrepro.model.report import Size
from minrepro.model.script import NO_KERNELS, Script
from minrepro.model.variant import Variant
from minrepro.reduce.program.calls import alone_in_context, sinks_over, without_calls
from minrepro.reduce.program.order import count_elements, size_key
from minrepro.reduce.program.rules import ProgramSubject
from minrepro.symptoms.base import Symptom
from minrepro.trials.outcome import Isolation, Outcome

_MAX_CPU_ELEMENTS = 1 << 25  # beyond this, a second opinion from the CPU takes too long
_IN_BALLAST = re.compile(r"^ +ballast = ", re.MULTILINE)  # as a traceback quotes it
_LARGE_BYTES = 4 << 30
_SUSPECTS = 4  # calls that are tried alone before the calls are bisected
_AROUND_A_CALL = ("while", "scan", "cond", "custom_vjp")


def _without_kernels(script: Script) -> Script:
    """Return a script that ends where its compiler would build the kernels."""
    return replace(script, source=f"{NO_KERNELS}()\n{script.source}")


def _op_named_in(message: str, call: Call) -> str:
    """Return the call's family, unless the error is about a loop or a wrapper that the call happens to be left in."""
    if call.is_stand_in and call.regions:
        return call.regions[-1].kind
    for region in call.regions:
        if region.kind in _AROUND_A_CALL and re.search(rf"\b{region.kind}(_loop)?\b", message):
            return region.kind
    return family_of(call)


def _is_same_site(call: Call, other: Call) -> bool:
    return (call.target, call.location) == (other.target, other.location)


def _options_of(call: Call) -> list[str]:
    """Return the optional flags and tensors. A number mostly changes sizes, and other sizes can make up for it."""
    return [arg.name for arg in call.args if arg.optional and arg.name and isinstance(arg.value, bool | Ref)]


def _omitting(program: Program, site: Call, names: tuple[str, ...]) -> Program:
    for index, call in enumerate(program.calls):
        if _is_same_site(call, site):
            program = with_other_options(program, index, call.without(*names))
    return program


class Programs(ProgramSubject):
    """The Programs of one framework, written to show one symptom. With `first`, those that are the same bug as it."""

    def __init__(
        self, framework: Framework, symptom: Symptom, trials: Trials, first: FirstProgram | None = None
    ) -> None:
        super().__init__(framework)
        self.framework = framework
        self.passes = symptom.passes
        builds_kernels = first is not None and framework.builds_kernels(first.program)
        self.has_slow_trials = framework.compiles_each_trial or builds_kernels
        self._symptom = symptom
        self._trials = trials
        self._first = first

    def starting_from(self, guess: ProgramGuess, isolation: Isolation) -> Programs:
        first = FirstProgram(
            guess,
            self.framework,
            self._symptom,
            has_valid_shapes=self._trials.threads.start(self._passes_shape_only, guess.program),
            fails_before_kernels=self._fails_before_kernels(guess.program),
            isolation=isolation,
        )
        return Programs(self.framework, self._symptom, self._trials, first)

    def _fails_before_kernels(self, program: Program) -> bool:
        """Return whether trials can skip building the kernels, which takes most of the time of one that passes."""
        if self._symptom.checks_values or not self.framework.builds_kernels(program):
            return False
        outcome = self._trials.run(_without_kernels(self.render(program)), Isolation.WARM)
        return self._symptom.shown_by(outcome) is not None

    # Measuring and writing a case

    def size(self, case: Program) -> tuple[int, ...]:
        return size_key(case, self.framework)

    def measure(self, case: Program) -> Size:
        return Size(len(case.calls), count_elements(case, self.framework))

    def is_large(self, case: Program) -> bool:
        return sum(tensor.elements * tensor.item_bytes for tensor in case.tensors.values()) > _LARGE_BYTES

    def render(self, case: Program) -> Script:
        return self._symptom.scheduled(self.framework.render(case, self._symptom.trial_lines), case)

    def fingerprint(self, case: Program) -> Hashable:
        """The lines of a check are left out, since it may take a run to write them."""
        return self.render(case).digest if case.check is None else (self.framework.render(case).digest, case.check)

    def screening(self, case: Program) -> Script:
        script = self.render(case)
        return _without_kernels(script) if self._first and self._first.fails_before_kernels else script

    def awaited(self, case: Program) -> Script:
        waits = {"synchronize": True, "wait": True} if case.on_gpu and not case.world_size else {}
        return self.render(replace(case, settings={**case.settings, **waits}))

    def present(self, case: Program) -> Script:
        case = self._symptom.presented(case, self.framework)
        if case.free_bytes is not None:
            case = self.framework.with_memory_limits(case)
        return self._symptom.scheduled(self.framework.render(case, self._symptom.check_lines), case)

    def isolation(self, case: Program, least: Isolation) -> Isolation:
        least = max(least, self._symptom.isolation_in(self.framework))
        if case.free_bytes is not None or case.world_size:
            return Isolation.FORK
        # A fork pays for a new context on the GPU, and the driver makes those one at a time. A thread may do there.
        thread_will_do = self.framework.caches_plans_per_thread and case.on_gpu
        if least is Isolation.THREAD and not thread_will_do:
            return Isolation.FORK
        return least

    # Staying on the same bug

    def admits(self, case: Program) -> bool:
        return self._first is None or self._first.admits(case)

    def is_valid(self, case: Program) -> bool:
        """A shape-only run must accept a candidate if it accepted the first Program."""
        if self._symptom.with_sound_inputs(case).inputs != case.inputs:
            return False
        if self._first is None or not self._first.has_valid_shapes.result():
            return True
        return self._passes_shape_only(case)

    def shape_only_run(self, program: Program) -> Outcome | None:
        script = self.framework.shape_only(replace(program, check=None))
        return None if script is None else self._trials.recall(script, Isolation.WARM)

    def _passes_shape_only(self, program: Program) -> bool:
        outcome = None if program.check else self.shape_only_run(program)
        return outcome is not None and outcome.passed

    def other_devices(self, case: Program) -> list[Variant]:
        """Return the CPU, if the case runs on a GPU and is small enough for it."""
        if not case.on_gpu or count_elements(case, self.framework) > _MAX_CPU_ELEMENTS:
            return []
        return [Variant(name="on the CPU", advice="run it on the CPU", rewrite=self.framework.on_cpu)]

    def variants(self, case: Program) -> list[Variant]:
        return self._symptom.variants(case, self.framework)

    def twins(self, case: Program) -> dict[str, Callable[[Program], Program]]:
        if case.free_bytes is not None:
            return {"with more free memory": lambda program: replace(program, free_bytes=None)}
        if self._first is not None and self._first.breaks_a_rule:  # only a kernel that checks nothing would pass it
            return {}
        variants = self._symptom.twins([*self.other_devices(case), *self.variants(case)])
        twins = [variant for variant in variants if variant.rewrite is not None]
        twins.sort(key=lambda twin: self.framework.builds_kernels(twin.applied(case)))  # uncompiled ones answer sooner
        return {twin.name: twin.applied for twin in twins}

    def omissions(self, original: Program, case: Program) -> Iterator[Callable[[Program], Program]]:
        """Each flag or optional tensor goes by itself, and then all those tensors, since some come in pairs."""
        for call in case.calls if self._symptom.has_plain_call else ():
            was = next((old for old in original.calls if _is_same_site(old, call)), call)
            options = _options_of(was)
            if not call.sink and any(call.get(name) is None for name in options):
                tensors = tuple(name for name in options if isinstance(was.get(name), Ref))
                for names in dict.fromkeys([*((name,) for name in options), *filter(None, [tensors])]):
                    yield functools.partial(_omitting, site=call, names=names)

    def judged(self, case: Program, outcome: Outcome) -> Outcome | None:
        if is_ill_written(case, outcome, self.framework) and not self._symptom.shown_by(outcome):
            self._trials.report_own_fault(outcome)
        if case.free_bytes is not None and _IN_BALLAST.search(outcome.output):
            return None
        failure = self._symptom.failure
        if not self._symptom.ends_run or failure.is_reported_late or failure.phase is None:
            return outcome
        phase = self.framework.phase_in(case, outcome.output)
        return outcome if phase in (None, failure.phase) else None

    def placed(self, case: Program, failure: Failure) -> Failure:
        """Name the op that the reduction arrived at. The call that reported the error may have been another."""
        if case.world_size:
            return replace(failure, op=case.calls[-1].name, phase=None)
        message = headline(failure.message)
        named = [call for call in case.calls if self._first and family_of(call) == self._first.op]
        call = named[-1] if named else likeliest_culprit(case, message)
        op = self._symptom.op_name(case, _op_named_in(message, call))
        is_backward = case.calls[-1].sink or (self._first is not None and self._first.checks_gradient)
        phase = "backward" if is_backward else failure.phase or "forward"
        is_of_the_body = op in _AROUND_A_CALL and not call.is_stand_in  # the call only happens to be left in there
        location = None if is_of_the_body else call.location
        return replace(failure, op=op, phase=phase, location=location or failure.location)

    # Looking inside a run

    def _observe(self, program: Program, isolation: Isolation) -> tuple[Program, int]:
        """Return the program with its result shapes as they are now, and how many of its calls returned."""
        script = self.framework.render(program, self._symptom.check_lines, observe=True)
        outcome = self._trials.run(self._symptom.scheduled(script, program), isolation)
        return observed(program, outcome.output)

    def observed(self, case: Program) -> Program:
        if case.world_size:
            return case
        return self._observe(case, self._first.isolation if self._first else Isolation.FORK)[0]

    def is_stale(self, case: Program) -> bool:
        return any(tensor.like for tensor in case.inputs.values())

    def repaired(self, case: Program, outcome: Outcome) -> Program | None:
        """Drop the call that a long replay has tripped over, as one that needs real values does."""
        if len(case.calls) <= 2 or case.world_size or outcome.status != 1 or outcome.cut_off:
            return None
        _, returned = self._observe(case, Isolation.FORK)
        return without_calls(case, [returned]) if returned < len(case.calls) - 1 else None

    def _until_first_failing_call(self, program: Program) -> Iterator[Program]:
        """Replay with a wait after each call: the first that does not return is the cause, wherever it was reported."""
        program, returned = self._observe(program, Isolation.FORK)
        for calls in (program.calls[returned : returned + 1], program.calls[: returned + 1]):
            if 0 < len(calls) < len(program.calls) and not calls[0].sink:
                yield program.with_calls(calls)

    def _suspects_alone(self, program: Program) -> Iterator[Program]:
        """Yield the likeliest calls of a backward pass, each alone. The pass does not say for which it failed."""
        feeding = [program.calls[index] for index in program.ancestors(len(program.calls) - 1)]
        ranked = by_suspicion((call for call in feeding if not call.sink), headline(self._symptom.failure.message))
        targets = list(dict.fromkeys(call.target for call in ranked))
        for target in targets[:_SUSPECTS]:
            indices = [program.calls.index(call) for call in ranked if call.target == target]
            # Of two uses of one layer, the one that is differentiated twice has more ways to fail.
            index = max(indices, key=lambda index: len(sinks_over(program, index)))
            yield from itertools.islice(alone_in_context(program, index), 1)

    def _lone_calls(self, guess: ProgramGuess) -> Iterator[Program]:
        program = guess.program
        if program.calls[-1].sink and not guess.stateful and not self._symptom.failure.is_reported_late:
            yield from (case for case in self._suspects_alone(program) if has_op(case, guess.op))
        if guess.op is None:
            yield from self._until_first_failing_call(program)

    def shortcuts(self, guess: ProgramGuess) -> Iterator[Program]:
        if len(guess.program.calls) >= 3 and not guess.program.world_size:
            yield from self._symptom.suspects(self._lone_calls(guess))
