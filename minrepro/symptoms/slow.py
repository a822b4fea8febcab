"""--slow: a call that takes many times as long as a variant that computes the same."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from minrepro.frameworks import framework_named
from minrepro.frameworks.base import Framework, ProgramGuess
from minrepro.frameworks.writer import Writer
from minrepro.model.details import Timings
from minrepro.model.failure import Failure
from minrepro.model.program import Check, Program
from minrepro.model.recording import Recording
from minrepro.model.report import Avoidance, Cause, Note, Report, Verdict
from minrepro.model.script import Script
from minrepro.model.variant import Variant
from minrepro.probe.protocol import ProbeOptions
from minrepro.reduce.program import TIMED_PASSES
from minrepro.symptoms import in_source, time_account
from minrepro.symptoms.neighbours import neighbours
from minrepro.symptoms.own_check import OwnCheck
from minrepro.symptoms.time_account import in_words
from minrepro.trials.outcome import Isolation, Outcome

RATIO = 5
_MARGIN = 2  # a script is shrunk only while it is this far above the ratio, so that it fails on a noisy machine too
_CLEAR_RUNS = 4  # in a row, or the search would end on whichever case had a lucky timing
_BEYOND_NOISE = 5  # one run is enough if it is this many times above the margin
_FAULT = f"is at least {RATIO} times slower than"
_TIMES_PREFIX = "@times "  # before the line in which a trial prints both times, as JSON
_PRINTS_TIMES = f'print("{_TIMES_PREFIX}" + str([slow_s, fast_s]), flush=True)'


class Times(NamedTuple):
    """The seconds of the call as it is, and of the variant."""

    slow: float
    fast: float


def _references(program: Program, framework: Framework) -> list[Variant]:
    """Return the variants to time against, the likeliest to be faster first: other operands, kernels, then sizes."""
    variants = [each for each in framework.variants(program) if each.may_be_faster and each.reaches_first_call(program)]
    return [*sorted(variants, key=lambda variant: variant.is_same_call), *neighbours(program, framework)]


def _in_words(variant: Variant) -> str:
    return variant.name if variant.keeps_result else variant.advice


def _is_second_choice(guess: ProgramGuess) -> bool:
    """Few calls on floats alone take a time that depends on their values, and zeros make the shorter script."""
    return all(tensor.values.is_random for tensor in guess.program.inputs.values())


def _assertion(variant_name: str) -> str:
    message = f"it takes {{slow_s:.2g}} s, and {{fast_s:.2g}} s {variant_name}"
    return f'assert slow_s < {RATIO} * fast_s, f"{message}"'


def _timed_against(program: Program, variant: Variant) -> Program:
    return replace(program, check=Check("slow", spelling=variant.name))


def _pasted(program: Program, variant: Variant, framework: Framework) -> str:
    """Return the lines of a variant in the form in which it was timed."""
    if variant.switch is not None:
        return variant.switch
    paste = framework.paste(program)
    return paste.shown(paste.lines(variant))


class Slow(OwnCheck):
    """The script times the call and a variant of it, and asserts on their ratio."""

    kind = "slow"
    holds_a_reference = True
    is_about_time = True
    option = "slow"
    own_message = r"it takes "
    passes = TIMED_PASSES
    guess_isolation = Isolation.WARM  # they are many, run one by one, and harm no worker
    repeated_guesses = 0  # a time that is long only now and then is noise
    issue_type = "Performance"
    source_route = "on request"  # where no call is slow by itself, the usual answer is that nothing is
    has_control_in_source = False
    is_judged_by_probe = False

    @classmethod
    def probe_options(cls, value: Any) -> ProbeOptions:
        return {"slow": True}

    @classmethod
    def from_title(cls, title: str) -> Failure | None:
        return Failure(cls.kind, "", title) if re.fullmatch(rf"AssertionError: .* {_FAULT} .*", title) else None

    @classmethod
    def when_absent(cls, environments: Sequence[Mapping[str, Any]]) -> tuple[Note, ...]:
        return (Note("No framework call ran twice, so none could be timed.", "hint"),)

    def title(self, shown: Failure) -> str:
        return f"AssertionError: {shown.op or 'the call'} {_FAULT} a call that does about the same work"

    def guesses(self, recording: Recording, framework: Framework) -> Iterator[ProgramGuess]:
        if isinstance(recording.details, Timings):
            yield from sorted(framework.timed_guesses(recording, recording.details), key=_is_second_choice)

    def forms(self, guess: ProgramGuess, framework: Framework) -> Iterator[ProgramGuess]:
        if guess.program.check is not None:  # it was saved by a run that was stopped
            yield guess
            return
        for variant in _references(guess.program, framework):
            description = f"{guess.description} {variant.name}"
            yield replace(guess, description=description, program=_timed_against(guess.program, variant))

    def _lines(self, writer: Writer, before_assertion: Sequence[str]) -> list[str]:
        framework, check = framework_named(writer.framework), writer.program.check
        named = (each for each in _references(writer.program, framework) if check and each.name == check.spelling)
        variant = next(named, None)
        if variant is None or writer.observe:
            return writer.plain_lines()
        return [*framework.checks.timed_lines(writer, variant), *before_assertion, _assertion(_in_words(variant))]

    def check_lines(self, writer: Writer) -> list[str]:
        return self._lines(writer, ())

    def trial_lines(self, writer: Writer) -> list[str]:
        return self._lines(writer, [_PRINTS_TIMES])

    def hint_for_source(self, recording: Recording) -> str:
        """Return the name and the line of the switch to time against, as JSON."""
        framework = framework_named(recording.framework)
        programs = (guess.program for guess in self.guesses(recording, framework))
        variants = (variant for program in programs for variant in _references(program, framework))
        switches = ([each.name, each.switch] for each in variants if each.switch and each.is_same_call)
        return json.dumps(next(switches, ["as it is", "pass"]))

    def around_source(self, source: str, framework: Framework, hint: str) -> str:
        name, switch = json.loads(hint)
        return in_source.timed(source, framework.checks, switch, [_PRINTS_TIMES, _assertion(name)])

    def source_jobs(self, wanted: int | None) -> int | None:
        return 1

    def scheduled(self, script: Script, program: Program) -> Script:
        return replace(script, runs_alone=True)

    def twins(self, variants: Sequence[Variant]) -> Sequence[Variant]:
        """The script holds its own twin."""
        return ()

    def times_in(self, outcome: Outcome) -> Times | None:
        """Return the times of a trial that shows the failure."""
        lines = [line for line in outcome.output.splitlines() if line.startswith(_TIMES_PREFIX)]
        if not lines or not self.shown_by(outcome):
            return None
        return Times(*json.loads(lines[-1].removeprefix(_TIMES_PREFIX)))

    def is_clear_in(self, outcome: Outcome, script: Script, run_again: Callable[[], Outcome]) -> bool:
        least_seconds = framework_named(script.framework).checks.least_seconds

        def has_margin(each: Outcome) -> bool:
            times = self.times_in(each)
            return times is not None and times.slow >= max(least_seconds, _MARGIN * RATIO * times.fast)

        first = self.times_in(outcome)
        if first is not None and first.slow >= _BEYOND_NOISE * max(least_seconds, _MARGIN * RATIO * first.fast):
            return True
        return has_margin(outcome) and all(has_margin(run_again()) for _ in range(_CLEAR_RUNS - 1))

    def with_account(self, report: Report, recording: Recording, framework: Framework) -> Report:
        if not isinstance(recording.details, Timings):
            return report
        return report.with_findings(*time_account.findings(recording, recording.details, framework))

    def without_script(self, report: Report, tried: Mapping[str, Outcome], next_step: Note) -> Report | None:
        """The run has only named suspects. If none has a much faster variant, nothing has failed."""
        timed = [description for description, outcome in tried.items() if outcome.passed]
        notes = [Note("No other spelling of these calls was timed.")]
        if timed:
            text = f"No equivalent spelling, and no neighbouring size, is {RATIO} times faster."
            notes = [Note(f"{text} Timed: {'; '.join(timed)}.")]
        for description, outcome in tried.items():
            if not outcome.passed:
                notes.append(Note(f"Could not time {description}: {outcome.summary}", "tried"))
        verdict: Verdict = "inconclusive" if tried and not timed else "no-failure"
        return replace(report, verdict=verdict, failure=None).with_findings(*notes)

    def own_explanation(
        self, first: Program, framework: Framework, run: Callable[[Program], Outcome]
    ) -> tuple[Cause, tuple[Avoidance, ...]] | None:
        """Time each variant at the user's own size, one after another."""
        faster: list[tuple[Times, Variant]] = []
        for variant in _references(first, framework):
            if not variant.keeps_result and any(each.keeps_result for _, each in faster):
                continue  # it could add nothing, and each timing repeats the slow call
            if times := self.times_in(run(_timed_against(first, variant))):
                faster.append((times, variant))
        if not faster:
            return Cause("unknown", "At your own size, the call was not as much slower when it was timed again."), ()
        faster.sort(key=lambda pair: pair[0].fast)
        best_times, best = faster[0]
        how = ", on one thread" if framework.checks.times_one_thread and not first.on_gpu else ""
        # Made-up indices collide about as yours do, but the time may differ many times over.
        made_up = ", on made-up values" if any(not tensor.is_float for tensor in first.inputs.values()) else ""
        how += made_up
        ways = []
        for times, variant in (pair for pair in faster if pair[1].keeps_result):
            text = f"the same call {variant.name} ({in_words(times.fast)} in place of {in_words(times.slow)}{how})"
            slowdown = round(times.fast / best_times.fast, 2)
            ways.append(Avoidance(text, "workaround", _pasted(first, variant, framework), slowdown))
        subject = "The same computation" if best.keeps_result else "The call"
        text = f"{subject} is {best_times.slow / best_times.fast:,.0f} times as fast {_in_words(best)}{made_up}."
        return Cause("environment" if best.is_a_choice else "library", text), tuple(ways)
