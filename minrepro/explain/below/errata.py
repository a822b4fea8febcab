"""Looks for engines of cuDNN without which the user's convolution is sound, and writes the rules that block them."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

from minrepro.engine.oracle import Observation
from minrepro.engine.trials import FULL_RUN_S
from minrepro.explain import earned
from minrepro.explain.below.kernel import frontend_log_level
from minrepro.explain.below.subject import Addition, Verified, is_one_op
from minrepro.explain.own_call import plainer
from minrepro.explain.pasted import Measured, measured_in
from minrepro.frameworks.variants import has_family
from minrepro.logs.kernels import engines_in
from minrepro.model.report import Avoidance
from minrepro.model.script import Script
from minrepro.model.tensor import Values
from minrepro.symptoms.time_account import in_words
from minrepro.trials.outcome import Isolation, Outcome

ERRATA = "errata.json"
Engines = frozenset[tuple[str, int]]  # each a pass of a convolution, with the number of an engine
_ROUNDS = 2  # the engine that takes over may be as bad
_LEAST_SPEED_UP = 2
_WORTH_A_RULE = 0.8  # one more rule must cut the time to this share
# A user's file takes the place of PyTorch's own rules, which are for convolutions in three dimensions.
_OF_PYTORCH = [
    {
        "rule_id": "pytorch",
        "operation": "ConvFwd",
        "engine": 23,
        "cudnn_version_start": 90800,
        "cudnn_version_end": 91500,
    },
    {"rule_id": "pytorch", "operation": "ConvBwdData", "engine": 23},
]
# PyTorch reads the file once, at the first convolution of a process. The log's plans are printed on the way out.
_AROUND = """\
import os
with open({name!r}, "w") as file:
    file.write({rules!r})
os.environ.update(CUDNN_FRONTEND_LOG_INFO={level!r}, CUDNN_FRONTEND_LOG_FILE="plans.log")
if {blocks_any}:
    os.environ["CUDNN_ERRATA_JSON_FILE"] = {name!r}
try:
    exec(compile({source!r}, __file__, "exec"))
finally:
    if os.path.exists("plans.log"):
        print(*(line for line in open("plans.log", errors="replace") if "EXECUTION_PLAN_DESCRIPTOR" in line))
"""


def _rules(blocked: Engines) -> str:
    ours = [{"rule_id": "minrepro", "operation": operation, "engine": number} for operation, number in sorted(blocked)]
    return json.dumps({"version": 1, "rules": [*ours, *_OF_PYTORCH]}, indent=2) + "\n"


def _subsets(engines: Engines) -> Iterator[Engines]:
    """Yield each set of these engines, the smallest first."""
    for count in range(1, len(engines) + 1):
        yield from map(frozenset, itertools.combinations(sorted(engines), count))


@dataclass(frozen=True)
class _Attempt:
    """The user's call, with some engines blocked."""

    blocked: Engines
    used: Engines
    measured: Measured | None


class _Search:
    """Each run is in a new fork, and they run one after another, since they are timed."""

    def __init__(self, case: Verified) -> None:
        self._case = case
        self._is_slow = case.oracle.symptom.is_about_time
        self._needed: Engines = frozenset()
        call = next(plainer(case.first, case.reduced, Values("normal")))
        paste = case.framework.paste(call)
        self._measuring = paste.writer.script(paste.measuring_lines(paste.plain_lines()))

    def _run(self, script: Script, blocked: Engines) -> Outcome:
        level = frontend_log_level(self._case.first)
        source = _AROUND.format(
            name=ERRATA, rules=_rules(blocked), blocks_any=bool(blocked), level=level, source=script.source
        )
        script = replace(script, source=source, device_bytes=self._case.first.device_bytes)
        return self._case.oracle.trials.run(script, Isolation.FORK, FULL_RUN_S)

    def attempt(self, blocked: Engines) -> _Attempt:
        outcome = self._run(self._measuring, blocked)
        return _Attempt(blocked, frozenset(engines_in(outcome.output).items()), measured_in(outcome))

    def own_check(self, blocked: Engines) -> Observation:
        """Run the user's call as the failure's own trials do, which is with its gradient and its comparison."""
        case = self._case
        return case.oracle.judge(case.first, self._run(case.programs.awaited(case.first), blocked))

    def _is_cure(self, attempt: _Attempt, usual: _Attempt) -> bool:
        if attempt.measured is None:
            return False
        if not self._is_slow:
            return self.own_check(attempt.blocked).passed
        assert usual.measured is not None
        is_faster = attempt.measured.seconds * _LEAST_SPEED_UP <= usual.measured.seconds
        return is_faster and attempt.measured.agrees_with(usual.measured)

    def _attempts_from(self, start: _Attempt) -> Iterator[_Attempt]:
        """Yield the call with more of its engines blocked. One without which a slow call is slower yet is left on."""
        for more in _subsets(start.used - start.blocked):
            if not more & self._needed:
                attempt = self.attempt(start.blocked | more)
                if self._is_slow and len(more) == 1 and _WORTH_A_RULE * _seconds(attempt) > _seconds(start):
                    self._needed |= more
                yield attempt

    def best(self, usual: _Attempt) -> _Attempt | None:
        """Return the fewest rules that cure the call, or for a slow one those that are worth the most."""
        start = usual
        for _ in range(_ROUNDS):
            best, fastest = None, start
            for attempt in self._attempts_from(start):
                is_better = best is None or _seconds(attempt) < _WORTH_A_RULE * _seconds(best)
                if is_better and self._is_cure(attempt, usual):
                    best = attempt
                if best is not None and not self._is_slow:
                    return best
                if attempt.measured is not None and (fastest is start or _seconds(attempt) < _seconds(fastest)):
                    fastest = attempt
            if best is not None or fastest is start:
                return best
            start = fastest
        return None


def _seconds(attempt: _Attempt) -> float:
    return attempt.measured.seconds if attempt.measured else float("inf")


def _avoidance(cure: _Attempt, usual: _Attempt, cudnn: object) -> Avoidance:
    engines = " and ".join(f"{operation}_eng{number}" for operation, number in sorted(cure.blocked))
    before = f" in place of {in_words(_seconds(usual))}" if usual.measured else ""
    version = f"cuDNN {cudnn}" if cudnn else "this release of cuDNN"
    text = f"block {engines} with {ERRATA} ({in_words(_seconds(cure))}{before}; only for {version})"
    return Avoidance(text, "workaround", f"# with no change of code: CUDNN_ERRATA_JSON_FILE={ERRATA} python ...")


def block_engines(case: Verified) -> Addition:
    call, report = case.first, case.report
    is_cudnns = report.kernel is not None and report.kernel.library == "cuDNN" and has_family(call, "conv")
    is_users = report.cause is not None and report.cause.kind == "usage"
    if not case.framework.reads_errata or not is_cudnns or is_users or not is_one_op(call) or not case.is_steady:
        return Addition()
    search = _Search(case)
    usual = search.attempt(frozenset())
    is_shown = usual.measured is not None if case.oracle.symptom.is_about_time else search.own_check(frozenset()).same
    cure = search.best(usual) if is_shown else None
    if cure is None or cure.measured is None:
        return Addition()
    way = earned.workaround(_avoidance(cure, usual, report.environment.get("cudnn")), [cure.measured.run])
    return Addition(workarounds=(way,) if way else (), files={ERRATA: _rules(cure.blocked)})
