"""Answers the reducer's question, "does this still fail the same way?", by running the rendered script."""

from __future__ import annotations

import itertools
import json
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from minrepro.diagnose.variants import Verdict
from minrepro.frameworks.base import Framework, family_of
from minrepro.model.failure import Failure
from minrepro.model.messages import is_from_cudnn, is_out_of_memory, is_sticky
from minrepro.model.program import Program
from minrepro.model.report import Verified
from minrepro.model.script import Script
from minrepro.model.wire import read_tensor
from minrepro.probe.layout import OBSERVED_PREFIX
from minrepro.reduce.order import count_elements
from minrepro.trials.outcome import Isolation, Outcome, Runner
from minrepro.trials.signature import shown_failure
from minrepro.workflow.progress import Progress

T = TypeVar("T")
_MAX_CPU_ELEMENTS = 1 << 25
_CHEAP_TRIAL_S = 0.1  # below this on average, a second worker costs more to start than it saves
_FEWEST_TIMED = 8  # so that one trial which loads a library does not decide
_PATIENCE_S = 0.6
_MAX_SHOWN_OUTPUT = 6000
_FULL_RUN_S = 60.0  # an op that passes does all its work, where the one that failed may have done none
_IMPORT_ALLOWANCE_S = 120.0
_LEAST_IMPORT_ALLOWANCE_S = 20.0
_MAX_COLD_CONFIRMATIONS = 10
_MAX_REMEMBERED_OUTPUT = 20_000
_IN_BALLAST = re.compile(r"^ +ballast = ", re.MULTILINE)  # as a traceback quotes it


def _in_background(work: Callable[[], T]) -> Future[T]:
    pool = ThreadPoolExecutor(1)
    answer = pool.submit(work)
    pool.shutdown(wait=False)
    return answer


def verified_by(runs: int, failing: Sequence[Outcome], error: str | None) -> Verified:
    return Verified(runs, len(failing), error, failing[0].output[-_MAX_SHOWN_OUTPUT:] if failing else "")


class Lab:
    """Runs the trials for one failure, and learns how long they may take."""

    def __init__(self, framework: Framework, runner: Runner, failure: Failure, progress: Progress) -> None:
        self.framework = framework
        self.runner = runner
        self.failure = failure
        self.progress = progress
        self.trials = 0
        self.timeout = 120.0
        self.import_allowance = _IMPORT_ALLOWANCE_S
        self._outcomes: dict[str, Outcome] = {}
        self._anticipated: dict[str, Future[Outcome]] = {}
        self._lock = threading.Lock()

    def calibrate_imports(self, script_seconds: float) -> None:
        """The user's script imported the framework too. A cold run that hangs should not cost minutes."""
        if script_seconds:
            self.import_allowance = min(max(3 * script_seconds, _LEAST_IMPORT_ALLOWANCE_S), _IMPORT_ALLOWANCE_S)

    def calibrate(self, seconds: float, on_gpu: bool) -> None:
        """From a trial that showed the failure. Smaller programs are seldom slower, but may wait for a busy device."""
        # An overrun on the CPU often hangs where it does not crash, so those trials must be given up early.
        self.timeout = 5 * seconds + (20 if on_gpu else 1 if self.failure.kind == "signal" else 5)

    def run(self, script: Script, isolation: Isolation, least_seconds: float = 0) -> Outcome:
        timeout = max(self.timeout, least_seconds) + (self.import_allowance if isolation is Isolation.COLD else 0)
        outcome = self.runner.run(script, isolation, timeout)
        if self.runner.jobs > 1 and not script.exclusive and is_out_of_memory(outcome.summary):
            # A trial beside it may have held the memory, so this was no verdict.
            outcome = self.runner.run(replace(script, exclusive=True), isolation, timeout)
        with self._lock:
            if isolation is Isolation.COLD and not outcome.cut_off:
                self.import_allowance = min(self.import_allowance, 3 * outcome.seconds + 2)
            self.trials += 1
        self.progress.trial(outcome.summary)
        return outcome

    def shows(self, program: Program, outcome: Outcome) -> bool:
        if shown_failure(self.failure, outcome) is None:
            return False
        if program.free_bytes is not None and _IN_BALLAST.search(outcome.output):
            return False
        has_phase = self.failure.kind in ("exception", "signal") and not is_sticky(self.failure.message)
        phase = self.framework.phase_in(program, outcome.output) if has_phase else None
        return phase is None or self.failure.phase in (None, phase)

    def try_program(self, program: Program, isolation: Isolation, least_seconds: float = 0) -> Outcome:
        script = self.framework.render(program)
        outcome = self.run(script, isolation, least_seconds)
        if len(outcome.output) < _MAX_REMEMBERED_OUTPUT:
            self._outcomes[script.digest] = outcome
        return outcome

    def recall(self, program: Program, isolation: Isolation) -> Outcome:
        """The diagnosis asks mostly about neighbours that the reduction has tried already."""
        digest = self.framework.render(program).digest
        if digest in self._anticipated:
            return self._anticipated[digest].result()
        return self._outcomes.get(digest) or self.try_program(program, isolation, _FULL_RUN_S)

    def anticipate(self, program: Program) -> None:
        """Starts a long trial that `recall` will ask for. In a fork, so that the warm workers stay free."""
        script = self.framework.render(program)
        self._anticipated[script.digest] = _in_background(partial(self.run, script, Isolation.FORK, _FULL_RUN_S))

    def repeat(self, script: Script, isolation: Isolation, runs: int) -> list[Outcome]:
        with ThreadPoolExecutor(runs) as pool:
            return list(pool.map(lambda _: self.run(script, isolation), range(runs)))

    def count_failures(self, program: Program, isolation: Isolation, runs: int) -> Verified:
        outcomes = self.repeat(self.framework.render(program), isolation, runs)
        failing = [outcome for outcome in outcomes if self.shows(program, outcome)]
        shown = shown_failure(self.failure, failing[0]) if failing else None
        return verified_by(runs, failing, shown.title if shown else None)

    def observe(self, program: Program, isolation: Isolation) -> tuple[Program, int, Outcome]:
        """The program with its result shapes as they are now, and how many of its calls returned."""
        outcome = self.run(self.framework.render(program, observe=True), min(isolation, Isolation.FORK))
        calls, returned = list(program.calls), 0
        for line in reversed(outcome.output.splitlines()):  # a comparison runs each call again, on the CPU
            if line.startswith(OBSERVED_PREFIX):
                index, described = json.loads(line.removeprefix(OBSERVED_PREFIX))
                seen = {tuple(path): read_tensor(data) for path, data in described}
                results = (replace(r, tensor=seen.get(r.path, r.tensor)) for r in calls[index].results)
                calls[index], returned = replace(calls[index], results=tuple(results)), max(returned, index + 1)
        program = replace(program, calls=tuple(calls))
        shapes = program.tensors
        return program.map_inputs(lambda t: t.resized(shapes[t.like].shape) if t.like else t), returned, outcome

    def passes_shape_only(self, program: Program) -> bool | None:
        script = None if program.check else self.framework.shape_only(program)
        if script is None:
            return None
        return self._second_opinion(self.run(script, Isolation.WARM))

    def _second_opinion(self, outcome: Outcome) -> bool | None:
        """None where it asked the same GPU library, and so says nothing new."""
        is_repeat = is_from_cudnn(self.failure.message) and shown_failure(self.failure, outcome) is not None
        return None if is_repeat else outcome.passed

    def passes_on_cpu(self, program: Program) -> bool | None:
        """None where that says nothing new, or would take too long."""
        if not program.on_gpu or count_elements(program, self.framework) > _MAX_CPU_ELEMENTS:
            return None
        if program.check and program.check.kind == "cpu":
            program = replace(program, check=None)
        return self._second_opinion(self.recall(self.framework.on_cpu(program), Isolation.WARM))

    def is_valid(self, program: Program) -> bool:
        return bool(self.passes_shape_only(program) or self.passes_on_cpu(program))

    def start_validating(self, program: Program) -> Callable[[], bool]:
        """Returns what waits for the answer."""
        return _in_background(partial(self.is_valid, program)).result


@dataclass(frozen=True)
class TrialOracle:
    lab: Lab
    isolation: Isolation
    op: str | None = None  # a candidate without this family fails for some other reason
    must_be_valid: Callable[[], bool] = bool  # whether the original was, which is found out beside the first trials
    fork_runs: int = 0  # forks that a candidate must fail too, where a warm worker may be spoilt
    cold_runs: int = 0  # cold runs that a candidate must fail too, where forks have proved misleading
    must_be_well_formed: bool = False
    is_exclusive: bool = False

    _confirmations: Iterator[int] = field(default_factory=itertools.count, init=False)
    _rejection_seconds: list[float] = field(default_factory=list, init=False)

    @property
    def width(self) -> int:
        jobs = self.lab.runner.ready
        # One place stays free for the trial that matters next. A ballast takes the whole device anyway.
        return 1 if self.is_exclusive else jobs - (jobs > 2)

    @property
    def patience(self) -> float:
        # Only a rejection makes the trials beside it useful.
        usual = sum(self._rejection_seconds) / max(len(self._rejection_seconds), _FEWEST_TIMED)
        is_slow = self.isolation is not Isolation.WARM or self.lab.framework.compiles_each_trial
        return 0 if is_slow or usual > _CHEAP_TRIAL_S else _PATIENCE_S

    def fingerprint(self, program: Program) -> Hashable:
        return self.lab.framework.render(program).digest

    def is_candidate(self, program: Program) -> bool:
        has_op = self.op is None or any(family_of(call) == self.op for call in program.calls)
        return has_op and (not self.must_be_well_formed or self.lab.framework.is_well_formed(program))

    def fails(self, program: Program) -> bool:
        if not self.is_candidate(program):
            return False
        outcome = self.lab.try_program(program, self.isolation)
        if not (shows := self.lab.shows(program, outcome)):
            self._rejection_seconds.append(outcome.seconds)
        return shows

    def verdict(self, program: Program) -> Verdict:
        """For the diagnosis, which also wants to know how a program that does not fail ends."""
        outcome = self.lab.recall(program, self.isolation)
        same = self.lab.shows(program, outcome)
        return Verdict(same, outcome.passed and not same, outcome.summary, is_known=not outcome.cut_off)

    def confirms(self, program: Program) -> bool:
        if self.must_be_valid() and not self.lab.is_valid(program):
            return False
        if not all(
            self.lab.shows(program, self.lab.try_program(program, Isolation.FORK)) for _ in range(self.fork_runs)
        ):
            return False
        if self.cold_runs and next(self._confirmations) >= _MAX_COLD_CONFIRMATIONS:
            return False  # each takes seconds, and a reliable script is at hand already
        return not self.cold_runs or self.lab.count_failures(program, Isolation.COLD, self.cold_runs).rate == 1

    def observed(self, program: Program) -> Program:
        return self.lab.observe(program, self.isolation)[0]
