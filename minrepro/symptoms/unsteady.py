"""--compare rerun: a call that gives other bits when it is repeated on the same operands and random state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from minrepro.frameworks import framework_named
from minrepro.frameworks.base import Framework, ProgramGuess
from minrepro.frameworks.spelling import indented
from minrepro.frameworks.writer import Writer
from minrepro.model.details import SampledCall
from minrepro.model.plurals import counted
from minrepro.model.program import Check, Program
from minrepro.model.recording import Recording
from minrepro.model.report import Avoidance, Cause, Note, Report
from minrepro.model.script import Script
from minrepro.model.variant import Variant
from minrepro.probe import samples
from minrepro.probe.protocol import ProbeOptions
from minrepro.reduce.program import STEADY_PASSES
from minrepro.symptoms import sampled
from minrepro.symptoms.base import NextRun
from minrepro.symptoms.own_check import OwnCheck
from minrepro.symptoms.time_account import in_words
from minrepro.trials.outcome import Isolation, Outcome

_REPEATS = 100  # in the user's script, which ends at the first difference
_TRIAL_REPEATS = 12
_CLEAR_SHARE = 0.5  # of a trial's repeats must differ, so that the script fails on another device too
_CALLS_TRIED = 3
_MOST_LISTED = 12
_COUNT_PREFIX = "@differing "
_TIME_PREFIX = "@seconds "
_TIMED = Check("timed")
_AS_IT_IS = Variant(name="as it is", advice="")


def _printed(prefix: str, outcome: Outcome) -> float | None:
    lines = [line for line in outcome.output.splitlines() if line.startswith(prefix)]
    return float(lines[-1].removeprefix(prefix)) if lines else None


def _finding(call: SampledCall) -> Note:
    what = "gradient" if call.of_gradient else "result"
    size = f"up to {call.difference:g} times its largest value"
    judgement = "which is rounding" if call.is_rounding else "which is more than rounding"
    place = f"{call.location}: the" if call.location else "The"
    return Note(f"{place} {what} of {call.op}({call.form}) varies by {size}, {judgement}.", "varies")


def _by_line(calls: Sequence[SampledCall]) -> list[SampledCall]:
    """Return the largest difference of each op at each line, in the order of the run."""
    largest: dict[object, SampledCall] = {}
    for call in calls:
        key = (call.location, call.op, call.of_gradient)
        largest[key] = max(largest.get(key, call), call, key=lambda each: each.difference or 0)
    return list(largest.values())


class Unsteady(OwnCheck):
    """The script makes its calls many times, and asserts that the results are equal."""

    kind = "unsteady"
    holds_a_reference = True
    option = "compare"
    fault = "differs from run to run"
    own_message = "(?!)"  # it ends on the framework's own assertion
    source_route = "never"
    passes = STEADY_PASSES
    guess_isolation = Isolation.WARM
    repeated_guesses = 0  # each trial repeats its calls already
    _is_rounding: bool | None = None  # known once the recording has been read

    @classmethod
    def is_asked_for(cls, options: Mapping[str, Any]) -> bool:
        return options.get("compare") == "rerun"

    @classmethod
    def probe_options(cls, value: Any) -> ProbeOptions:
        return {"samples": cls.kind}

    @classmethod
    def when_absent(cls, environments: Sequence[Mapping[str, Any]]) -> tuple[Note, ...]:
        count = sum(each.get("compared", 0) for each in environments)
        if not count:
            return (Note("No framework call was repeated.", "hint"),)
        others = (
            "Runs can also differ by their seeds, by the order of their data, and by kernels that are chosen by "
            "timing. To find where two runs part, record each with `minrepro trace --fingerprints` and `diff` them."
        )
        agreed = f"{counted(count, 'call')} gave the same bits in {samples.REPEATS + 1} runs each."
        return Note(agreed), Note(others, "hint")

    def guesses(self, recording: Recording, framework: Framework) -> Iterator[ProgramGuess]:
        for call in sampled.samples_in(recording).calls[:_CALLS_TRIED]:
            programs = sampled.programs_of(call, recording, framework)
            for program in programs[-1:] if call.of_gradient else programs[:1]:
                yield from sampled.guesses_of(program) if program.calls else ()

    def suspects(self, lone_calls: Iterator[Program]) -> Iterator[Program]:
        return iter(())

    def _repeating(self, writer: Writer) -> tuple[list[str], list[str]]:
        """Return the lines up to the first run, and those that compare one more run with it."""
        checks = framework_named(writer.framework).checks
        work, values = writer.value_lines()
        returned = values[0] if len(values) == 1 else f"[{', '.join(values)}]"
        start = ["def run():", *indented([*work, f"return {returned}"]), "", "first = run()"]

        def equal(got: str, want: str) -> str:
            return checks.close(checks.comparable.format(got), checks.comparable.format(want))

        if len(values) == 1:
            return start, [equal("run()", "first")]
        return start, ["for got, want in zip(run(), first):", *indented([equal("got", "want")])]

    def check_lines(self, writer: Writer) -> list[str]:
        if writer.observe or writer.program.check is None:
            return writer.plain_lines()
        start, comparison = self._repeating(writer)
        return ["", *start, f"for _ in range({_REPEATS}):", *indented(comparison)]

    def trial_lines(self, writer: Writer) -> list[str]:
        if writer.observe or writer.program.check is None:
            return writer.plain_lines()
        if writer.program.check == _TIMED:
            timed = framework_named(writer.framework).checks.timed_lines(writer, _AS_IT_IS)
            return [*timed, f'print("{_TIME_PREFIX}" + str(min(slow_s, fast_s)))']
        start, comparison = self._repeating(writer)
        attempt = [
            "try:",
            *indented(comparison),
            "except AssertionError as error:",
            *indented(["errors.append(error)"]),
        ]
        return [
            *start,
            "errors = []",
            f"for _ in range({_TRIAL_REPEATS}):",
            *indented(attempt),
            f'print("{_COUNT_PREFIX}" + str(len(errors)), flush=True)',
            "if errors:",
            *indented(["raise errors[0]"]),
        ]

    def is_clear_in(self, outcome: Outcome, script: Script, run_again: Callable[[], Outcome]) -> bool:
        def is_mostly_different(each: Outcome) -> bool:
            return (_printed(_COUNT_PREFIX, each) or 0) >= _CLEAR_SHARE * _TRIAL_REPEATS

        return is_mostly_different(outcome) and is_mostly_different(run_again())

    def variants(self, program: Program, framework: Framework) -> list[Variant]:
        return [each for each in framework.determinism if each.applies(program) and each.applied(program) != program]

    def second_opinions(self, devices: Sequence[Variant]) -> Sequence[Variant]:
        return ()

    def twins(self, variants: Sequence[Variant]) -> Sequence[Variant]:
        """Another device adds in another order, and says nothing about this one."""
        return [variant for variant in variants if variant.switch is not None]

    def with_account(self, report: Report, recording: Recording, framework: Framework) -> Report:
        calls = sampled.samples_in(recording).calls
        self._is_rounding = calls[0].is_rounding if calls else None
        listed = _by_line(calls)
        more = [Note(f"So do {len(listed) - _MOST_LISTED} more.", "varies")] if len(listed) > _MOST_LISTED else []
        return report.with_findings(*map(_finding, listed[:_MOST_LISTED]), *more)

    def last_resort(self) -> NextRun | str:
        return "Next, turn on the framework's deterministic mode, and see whether two runs then agree."

    def _cause(self, first: Program, cure: Variant | None) -> Cause:
        cured = f" It gives the same bits {cure.name}." if cure else ""
        if self._is_rounding:
            return Cause("arithmetic", f"The results differ by no more than rounding does.{cured}")
        if any(not tensor.is_float for tensor in first.inputs.values()):
            doubt = "Where indices repeat, many ops leave it open which value wins."
            return Cause("unknown", f"The results differ by more than rounding does.{cured} {doubt}")
        return Cause("library", f"On the same floats, the results differ by more than rounding does.{cured}")

    def own_explanation(
        self, first: Program, framework: Framework, run: Callable[[Program], Outcome]
    ) -> tuple[Cause, tuple[Avoidance, ...]] | None:
        """Try each switch on the user's own call, and time those that work."""
        is_one_call = sum(not call.sink for call in first.calls) == 1

        def seconds(program: Program) -> float | None:
            is_timed = is_one_call and (program.on_gpu or not framework.checks.times_one_thread)
            return _printed(_TIME_PREFIX, run(replace(program, check=_TIMED))) if is_timed else None

        run(first)
        cures = [variant for variant in self.variants(first, framework) if run(variant.applied(first)).passed]
        before = seconds(first) if cures else None
        ways = []
        for cure in cures:
            after = before and seconds(cure.applied(first))
            cost = f" (this call takes {in_words(after)} in place of {in_words(before)})" if before and after else ""
            slowdown = round(after / before, 2) if before and after else None
            ways.append(Avoidance(f"{cure.advice}{cost}", "workaround", cure.switch, slowdown))
        return self._cause(first, next(iter(cures), None)), tuple(ways)
