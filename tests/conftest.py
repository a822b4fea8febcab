import compileall
import contextlib
import signal
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
from helpers import assert_that_every_guess_compiles, recording_of

from minrepro.engine.find import Found, find_failing
from minrepro.engine.oracle import Oracle
from minrepro.engine.programs import Programs
from minrepro.engine.trials import OWN_FAULT, Trials
from minrepro.frameworks import framework_named
from minrepro.model.budget import Budget
from minrepro.model.failure import Failure
from minrepro.model.progress import Progress
from minrepro.model.report import Size
from minrepro.model.threads import Threads
from minrepro.reduce.reduction import Reduction
from minrepro.symptoms import symptom_of
from minrepro.trials.local import LocalRunner
from minrepro.trials.outcome import Isolation
from minrepro.trials.places import Place


def pytest_sessionstart():
    # A shell starts a background job with SIGINT ignored, and every child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Child processes write no bytecode, which keeps the fixtures clean. Each would compile the package anew.
    compileall.compile_dir(Path(__file__).parent.parent / "minrepro", quiet=1)


@pytest.fixture(scope="session")
def threads():
    with contextlib.closing(Threads()) as made:
        yield made


@pytest.fixture(scope="session")
def shared_runner(tmp_path_factory, threads):
    """One fork parent for each framework serves all the tests of ops."""
    with contextlib.closing(LocalRunner(sys.executable, Place(tmp_path_factory.mktemp("scratch")), jobs=2)) as runner:
        yield runner


class Notices(Progress):
    def __init__(self):
        self.texts = []

    def notice(self, text):
        self.texts.append(text)


@dataclass
class Reduced:
    code: str
    size: Size
    failure: Failure
    error: str  # of the result, in a new fork


@pytest.fixture
def reduce_op(shared_runner, threads, tmp_path):
    """Traces a script, given as a path or as text, and reduces its failure. The gate has tests of its own."""

    def reduce(script, env=None, **options):
        if isinstance(script, str):
            (tmp_path / "train.py").write_text(textwrap.dedent(script))
        recording = recording_of("train.py" if isinstance(script, str) else script, cwd=tmp_path, env=env, **options)
        assert_that_every_guess_compiles(recording)
        framework, symptom = framework_named(recording.framework), symptom_of(recording.failure)
        trials = Trials(shared_runner, threads, Budget(), progress := Notices())
        subject = Programs(framework, symptom, trials)
        oracle = Oracle(trials, subject, symptom)
        found = find_failing(symptom.guesses(recording, framework), oracle)
        assert isinstance(found, Found), found
        oracle = oracle.starting_from(found.guess, subject.isolation(found.guess.program, Isolation.WARM))
        subject = oracle.subject
        problem = Reduction(found.guess.program, subject, oracle, threads, trials.budget)
        problem.reduce({})
        problem.refresh()
        best = problem.best
        error = oracle.run(best, Isolation.FORK).summary
        assert not any(OWN_FAULT in text for text in progress.texts), progress.texts
        return Reduced(
            subject.render(best).source, subject.measure(best), subject.placed(best, recording.failure), error
        )

    return reduce
