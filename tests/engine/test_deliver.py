"""The gate ships the bytes that it ran, and no others."""

import os

from fakes import FAILS, FAILURE, PASSES, FakeRunner, wrapping

from minrepro.engine.deliver import RELIABLE, STEADY, Claim, deliver
from minrepro.engine.trials import Trials
from minrepro.model.budget import Budget
from minrepro.model.progress import Progress
from minrepro.model.script import Script
from minrepro.report.header import title_in
from minrepro.symptoms import symptom_of
from minrepro.trials.outcome import Isolation, Outcome


def delivered(source, behave, threads, claim=RELIABLE):
    runner = FakeRunner(behave)
    trials = Trials(runner, threads, Budget(), Progress())
    shown_by = symptom_of(FAILURE).shown_by
    return deliver(Script("toy", source), FAILURE.title, claim, shown_by, wrapping(), trials, Budget()), runner.ran


def test_runs_the_redacted_bytes_with_their_header(threads):
    result, ran = delivered("open('/home/ada/x')\n", lambda *_: FAILS, threads)
    assert ran == [(result.script, Isolation.COLD)] * 3
    title = "RuntimeError: the kernel <hidden>"  # a script that reads the user's files may quote them
    assert result.script.source == f'"""{title}\n\ntoy 1.0, CPU. Failed 3 of 3 runs.\n"""\nopen(\'~/x\')\n'


def test_a_script_that_redaction_has_broken_does_not_hold(threads):
    home = os.path.expanduser("~")
    result, _ = delivered(f"open('{home}/x')", lambda script, *_: FAILS if home in script.source else PASSES, threads)
    assert (result.holds, result.verified.failed) == (False, 0)


def test_stops_at_the_batch_that_decides_the_claim(threads):
    def fails_twice(script, isolation, nth):
        return FAILS if nth <= 2 else PASSES

    steady, _ = delivered("x", fails_twice, threads, STEADY)
    assert (steady.holds, steady.verified.failed, steady.verified.runs) == (False, 2, 4)
    flaky, _ = delivered("x", fails_twice, threads, Claim.flaky())
    assert (flaky.holds, flaky.verified.failed, flaky.verified.runs) == (True, 2, 10)
    assert title_in(flaky.script.source.split('"""')[1]) == FAILURE.title


def test_a_run_that_was_cut_off_proves_nothing(threads):
    result, _ = delivered("x", lambda *_: Outcome(1, FAILS.output, cut_off="time"), threads)
    assert not result.holds
