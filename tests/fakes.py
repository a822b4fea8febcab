"""A runner that starts no process, and a subject whose cases are numbers, for testing policy."""

import re
import threading
from collections import Counter

from minrepro.engine.deliver import Wrapping
from minrepro.engine.oracle import Oracle
from minrepro.engine.trials import Trials
from minrepro.model.budget import Budget
from minrepro.model.failure import Failure
from minrepro.model.progress import Progress
from minrepro.model.redaction import Redactor
from minrepro.model.script import Script
from minrepro.reduce.subject import Subject
from minrepro.symptoms import symptom_of
from minrepro.trials.outcome import Outcome

FAILURE = Failure("exception", "RuntimeError", "the kernel broke")
PASSES = Outcome(0)


def raising(title):
    return Outcome(1, f'Traceback (most recent call last):\n  File "lib.py", line 1, in f\n{title}\n')


FAILS = raising(FAILURE.title)


class FakeRunner:
    """`behave(script, isolation, nth)` gives the outcome of the nth such run of that script."""

    jobs = ready = 1

    def __init__(self, behave):
        self.behave = behave
        self.ran = []
        self._counts = Counter()
        self._lock = threading.Lock()

    def expect(self, hint):
        pass

    def run(self, script, isolation, timeout, budget):
        with self._lock:
            self.ran.append((script, isolation))
            self._counts[script.source, isolation] += 1
            nth = self._counts[script.source, isolation]
        outcome = self.behave(script, isolation, nth)
        budget.check()
        return outcome

    def close(self):
        pass


def count_down(problem):
    problem.each(lambda size: [size - 1] if size else [])


class Sizes(Subject):
    passes = (count_down,)

    def size(self, case):
        return (case,)

    def render(self, case):
        return Script("toy", f"size = {case}\n")


def size_in(script):
    return int(re.search(r"size = (\d+)", script.source)[1])


def oracle_on(behave, threads, budget=None, subject=None, failure=FAILURE):
    """`behave(size, isolation, nth)` says whether the script fails, or gives its outcome."""

    def outcome_of(script, isolation, nth):
        result = behave(size_in(script), isolation, nth)
        return result if isinstance(result, Outcome) else FAILS if result else PASSES

    trials = Trials(FakeRunner(outcome_of), threads, budget or Budget(), Progress())
    return Oracle(trials, subject or Sizes(), symptom_of(failure))


def wrapping():
    return Wrapping(Redactor(), "toy 1.0, CPU")
