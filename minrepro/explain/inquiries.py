"""The inquiries that follow the cause and the workarounds. A fault in one costs only its own finding."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future

from minrepro.engine.deliver import Wrapping
from minrepro.engine.trials import COULD_NOT
from minrepro.explain.below.errata import block_engines
from minrepro.explain.below.kernel import name_kernel
from minrepro.explain.below.regression import write_test
from minrepro.explain.below.sanitizer import ask_sanitizer
from minrepro.explain.below.subject import Addition, Verified
from minrepro.explain.below.switches import find_switch
from minrepro.explain.condition.infer import find_condition
from minrepro.explain.earned import statements
from minrepro.model.errors import Stopped
from minrepro.model.report import Note
from minrepro.trials.outcome import Isolation

_FEWEST_JOBS_TO_SHARE = 4
Inquiries = Mapping[str, Callable[[Verified], Addition]]  # by their purpose


def _attach_compiled_code(case: Verified) -> Addition:
    """Run the framework's scripts that print what its compiler has made of the program."""
    failure, trials = case.oracle.symptom.failure, case.oracle.trials
    scripts = case.framework.attachments(case.reduced, case.programs.render(case.reduced), failure.phase)
    outcomes = {name: trials.run(script, Isolation.WARM) for name, script in scripts.items()}
    files = {name: outcome.output for name, outcome in outcomes.items() if outcome.passed and "\n" in outcome.output}
    attached = [Note(f"What the compiler makes of the script: {name}", "attached") for name in files]
    return Addition(findings=tuple(attached), files=files)


def _state_condition(case: Verified) -> Addition:
    if case.own_call is None:
        return Addition()
    condition, doubts = find_condition(case.own_call, case.reduced, case.framework, case.oracle)
    return Addition(condition=condition, findings=statements(doubts))


def _in_turn(inquiries: Inquiries, case: Verified) -> Iterator[Addition]:
    """Yield what each inquiry finds. Each is given what those before it have found."""
    for purpose, inquire in inquiries.items():
        try:
            addition = inquire(case)
        except Stopped:
            raise
        except Exception as error:
            case.oracle.trials.progress.notice(f"{COULD_NOT} {purpose}: {type(error).__name__}: {error}")
            continue
        case = case.with_addition(addition)
        yield addition


def _begun(inquiries: Inquiries, case: Verified) -> Iterator[Addition]:
    """Return what the inquiries find. They begin now if there are jobs to spare, and otherwise when that is read."""
    trials, findings = case.oracle.trials, _in_turn(inquiries, case)
    if trials.runner.jobs < _FEWEST_JOBS_TO_SHARE:
        return findings
    return _when_done(trials.threads.start(lambda: list(findings)))


def _when_done(findings: Future[list[Addition]]) -> Iterator[Addition]:
    yield from findings.result()


def additions(case: Verified, wrapping: Wrapping) -> Iterator[Addition]:
    """Yield what all inquiries find, the most useful first.

    The searches use every job, so they take turns. The others mostly wait for one fresh process, and run beside them.
    """
    searches = {"search the compiler's switches": find_switch, "find a condition": _state_condition}
    beside: list[Inquiries] = [
        {"name the kernel": name_kernel, "ask the sanitizer": ask_sanitizer},
        {"attach the compiled code": _attach_compiled_code},
        {"write a regression test": functools.partial(write_test, wrapping=wrapping)},
    ]
    for addition in itertools.chain(_in_turn(searches, case), *(_begun(each, case) for each in beside)):
        case = case.with_addition(addition)
        yield addition
    yield from _in_turn({"block an engine": block_engines}, case)  # it is timed, so all else must have ended
