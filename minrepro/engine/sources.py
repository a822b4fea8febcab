"""The user's own code as the engine's subject. Each of its trials is a fork or a fresh process in the sandbox."""

from __future__ import annotations

import itertools
import math
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path

from minrepro.engine.trials import Trials
from minrepro.model.guess import Guess
from minrepro.model.masking import Mask
from minrepro.model.report import Size
from minrepro.model.script import Script
from minrepro.probe import layout
from minrepro.reduce.source import observe, text
from minrepro.reduce.source.changes import Change, bypasses, changes_for
from minrepro.reduce.source.groups import with_launcher, with_socketless_group
from minrepro.reduce.source.polish import polished
from minrepro.reduce.source.rules.numbers import lower_numbers
from minrepro.reduce.source.search import PASSES
from minrepro.reduce.source.slicing.repairs import without_line
from minrepro.reduce.source.slicing.slices import Start
from minrepro.reduce.source.stacks import library_functions
from minrepro.reduce.source.subject import Source, SourceSubject
from minrepro.reduce.source.tree import Tree
from minrepro.symptoms.base import Symptom
from minrepro.trials.outcome import Isolation, Outcome

_BLOCKED = re.compile(
    r"Permission denied|not permitted|Read-only file|Network is unreachable|Connection refused|name resolution"
)
_FRAME = re.compile(rf'File "[^"]*{re.escape(layout.SCRIPT_NAME)}", line (\d+)')
_SETS_VARIABLE = re.compile(r"^os\.environ(?:\[|\.setdefault\()['\"](\w+)['\"](?:\] =|,) ['\"](.*)['\"]\)?$", re.M)
# Module -> words of a script that will import it late, which costs each fork a second or more.
_LATE_IMPORTS = {
    "torch.fx.experimental.symbolic_shapes": r"torch(?s:.*)(backward|grad)",
    "torch._dynamo": r"torch(?s:.*)(optim|compile|checkpoint|export|grad\(|Parallel|shard)",
    "torch._inductor.codecache": r"torch(?s:.*)compile",
    "torch._inductor.compile_fx": r"torch(?s:.*)compile",
    "keras": r"(tf|tensorflow)\.keras|import keras",
}
_OPENS_A_GPU = ("torch._inductor.compile_fx",)  # as it is imported, after which no fork can use the device
_OBSERVED_SLOWDOWN = 2
_LONG_TRIAL_S = 20.0  # a script that takes longer is cut down before its control is looked for
_MOST_CHANGES = 24
_LOOK_AGAIN_AT = 0.5  # of the size at which no control was found


def _modules_to_preload(texts: Sequence[str], own_packages: Sequence[str]) -> list[str]:
    """Return the libraries that the texts import. The fork parent is outside the sandbox, so none is the user's."""
    imported = [name for each in texts for name in text.imported_modules(each)]
    late = [name for name, words in _LATE_IMPORTS.items() if any(re.search(words, each) for each in texts)]
    return [name for name in dict.fromkeys([*imported, *late]) if text.package_of(name) not in own_packages]


def guesses_from(starts: Sequence[Start], own_packages: Sequence[str], on_gpu: bool) -> Iterator[Guess[Source]]:
    """Yield each start in a fork of a parent that has done its imports, and then the widest in sounder ways.

    A library that computes as it is imported can make a fork hang.
    """
    wanted = _modules_to_preload([start.text for start in starts], own_packages)
    libraries = tuple(name for name in wanted if not (on_gpu and name in _OPENS_A_GPU))
    for start in starts:
        yield Guess(start.description, Source(start.text, start.world_size, libraries))
    if socketless := with_socketless_group(starts[0].text):
        yield Guess(f"{starts[0].description}, with no sockets", Source(socketless, preload=libraries))
    frameworks = tuple(name for name in libraries if text.package_of(name) in layout.FRAMEWORKS)
    widest = Source(starts[-1].text, starts[-1].world_size)
    yield Guess(f"{starts[-1].description}, with fewer imports before it", replace(widest, preload=frameworks))
    yield Guess(f"{starts[-1].description}, in a fresh interpreter", widest)


@dataclass(frozen=True)
class Setting:
    """What all the cases of one reduction share."""

    like: Script  # a script with the same needs
    shared: Path  # a folder that trials may write to
    respell: Callable[[str], str]  # makes a text fit to share
    with_check: Callable[[str], str]  # adds the assertion of a failure that raises nothing
    stand_ins: Mapping[str, str]  # for the variables of the user's run
    in_code: Mask  # knows the words of the user's code
    switches: Sequence[Change] = ()
    is_in_op: bool = False  # one of the framework's ops has failed, and no check of a library
    is_same_finding: Callable[[Script], bool] | None = None  # asks the probe about a failure that raises nothing


class Sources(SourceSubject):
    """Changed copies of the user's code. With `start`, those that are the same bug as it."""

    passes = PASSES
    has_slow_trials = True
    speeds_up = True
    most_repeated_guesses = 1

    def __init__(self, setting: Setting, symptom: Symptom, trials: Trials, start: Source | None = None) -> None:
        super().__init__(start or Source(""))
        self.start = start
        self.in_code = setting.in_code
        if setting.like.on_gpu:  # such a machine has cores to spare, and each trial waits for the device
            self.trials_in_a_round *= 2
        if symptom.keeps_sizes_in_source:
            self.rules = tuple(rule for rule in self.rules if rule is not lower_numbers)
        self.control: Change | None = None  # under which every accepted case has passed, since it was found
        self._setting = setting
        self._symptom = symptom
        self._trials = trials
        self._seconds: dict[str, float] = {}  # of the trials of each text that have shown the failure
        self._stacks: dict[str, frozenset[tuple[str, str]]] = {}  # of the same trials
        self._control_seconds = 0.0
        self._size_without_control = math.inf
        self._observations: dict[Source, Future[tuple[Tree, observe.Seen]]] = {}
        self._control_runs: dict[Source, Future[Outcome | None]] = {}
        self._report_numbers = itertools.count()
        self._lock = threading.Lock()

    def starting_from(self, guess: Guess[Source], isolation: Isolation) -> Sources:
        subject = Sources(self._setting, self._symptom, self._trials, guess.program)
        subject._seconds, subject._stacks = self._seconds, self._stacks
        # A compiler's cache makes some trials far quicker than others, so a short limit must not be lowered.
        subject.speeds_up = self._seconds.get(guess.program.text, 0) > _LONG_TRIAL_S
        return subject

    # Writing a case

    def measure(self, case: Source) -> Size:
        return Size(lines=text.count_lines(case.text))

    def fingerprint(self, case: Source) -> Hashable:
        return case

    def _script(self, case: Source, source: str) -> Script:
        # Many variables are read once, at import, so the fork parent starts with those that the script sets.
        env = layout.behaviour_variables(dict(_SETS_VARIABLE.findall(case.text)))
        return replace(
            self._setting.like,
            source=with_launcher(source, case.world_size) if case.world_size else source,
            env=env,
            preload=case.preload,
            reads_working_folder=case.reads_working_folder,
        )

    def render(self, case: Source) -> Script:
        return self._script(case, self._setting.with_check(case.text))

    def present(self, case: Source) -> Script:
        script = self.render(case)
        return replace(script, source=polished(self._setting.respell(text.canonical(script.source))))

    def isolation(self, case: Source, least: Isolation) -> Isolation:
        return Isolation.FORK

    # Staying on the same bug

    @staticmethod
    def changed(case: Source, change: Change) -> Source | None:
        source = change.applied(case.text)
        return None if source is None else replace(case, text=source)

    def changes(self, case: Source) -> list[Change]:
        return changes_for(case.text, self._setting.switches)[:_MOST_CHANGES]

    def outcome_if_passing(self, case: Source, change: Change) -> Outcome | None:
        """Return how the case ended under a change, if it passed."""
        changed = self.changed(case, change)
        if changed is None:
            return None
        outcome = self._trials.recall(self.render(changed), Isolation.FORK)
        return outcome if outcome.passed and not self._symptom.shown_by(outcome) else None

    def _look_for_control(self, case: Source) -> None:
        self._try_as_control(case, self.changes(case))
        if self.control is None:
            self._try_as_control(case, bypasses(*self.observation(case)))

    def _try_as_control(self, case: Source, changes: Sequence[Change]) -> None:
        width = self._trials.runner.jobs
        for first in range(0, len(changes), width):
            tried = changes[first : first + width]
            started = [self._trials.threads.start(self.outcome_if_passing, case, change) for change in tried]
            for change, running in zip(tried, started):
                if (outcome := running.result()) is not None:
                    self.control, self._control_seconds = change, outcome.seconds
                    return

    def prepare(self, best: Source) -> None:
        self.trial_seconds = int(self._seconds.get(best.text, 0))
        size = text.size(best.text)
        is_due = size <= _LOOK_AGAIN_AT * self._size_without_control and self.trial_seconds <= _LONG_TRIAL_S
        if self.control is None and is_due and self._symptom.has_control_in_source:
            self._size_without_control = size
            self.anticipate(best)
            self._look_for_control(best)

    def keeps_form(self, case: Source) -> bool:
        if self._symptom.checks_values and not text.ends_on_expression(case.text):
            return False
        return super().keeps_form(case) and (self.control is None or self.control.applies_to(case.text))

    def _keeps_control(self, case: Source) -> bool:
        return self.control is None or self._controlling(case, self.control).result() is not None

    def _controlling(self, case: Source, control: Change) -> Future[Outcome | None]:
        with self._lock:
            if case not in self._control_runs:
                self._control_runs[case] = self._trials.threads.start(self.outcome_if_passing, case, control)
            return self._control_runs[case]

    def admits(self, case: Source) -> bool:
        """Run the control first where it is far quicker, as it is without a compiler. Most bad edits break both."""
        return 2 * self._control_seconds >= self.trial_seconds or self._keeps_control(case)

    def _keeps_stack(self, case: Source) -> bool:
        """Return whether a failure that no control vouches for still comes through the same library functions."""
        is_vouched_for = self._setting.is_in_op or (self.control is not None and self.control.tests_failing_call)
        if is_vouched_for or self.start is None:
            return True
        return self._stacks.get(self.start.text, frozenset()) <= self._stacks.get(case.text, frozenset())

    def is_valid(self, case: Source) -> bool:
        is_same_finding = self._setting.is_same_finding
        if not self._keeps_stack(case):
            return False
        return self._keeps_control(case) and (is_same_finding is None or is_same_finding(self.render(case)))

    def judged(self, case: Source, outcome: Outcome) -> Outcome:
        if case.may_run_on and outcome.cut_off == "time":
            outcome = _as_if_ended(outcome)
        if self._symptom.shown_by(outcome):
            self._seconds.setdefault(case.text, outcome.seconds)
            self._stacks.setdefault(case.text, library_functions(outcome.output))
        return outcome

    # Looking inside a run

    def _observe(self, case: Source) -> tuple[Tree, observe.Seen]:
        report = self._setting.shared / f"observed-{id(self)}-{next(self._report_numbers)}"
        script = self._script(case, observe.instrumented(case.text, report))
        outcome = self._trials.run(script, Isolation.FORK, _OBSERVED_SLOWDOWN * self._trials.timeout)
        tree = Tree(case.text)
        return tree, observe.read_report(tree, report, script.source, map(int, _FRAME.findall(outcome.output)))

    def _observing(self, case: Source) -> Future[tuple[Tree, observe.Seen]]:
        key = replace(case, may_run_on=False, reads_working_folder=False)
        with self._lock:
            if key not in self._observations:
                self._observations[key] = self._trials.threads.start(self._observe, case)
            return self._observations[key]

    def anticipate(self, case: Source) -> None:
        self._observing(case)
        if self.control is not None:
            self._controlling(case, self.control)

    def observation(self, case: Source) -> tuple[Tree, observe.Seen]:
        return self._observing(case).result()

    def repaired(self, case: Source, outcome: Outcome) -> Source | None:
        """Leave out a statement that the sandbox stops, or that fails before the last one has been reached."""
        lines = self.render(case).source.splitlines()
        stack = [lines[int(number) - 1] for number in _FRAME.findall(outcome.output) if int(number) <= len(lines)]
        own = [line for line in stack if line.strip() in map(str.strip, case.text.splitlines())]
        if not own:
            return None
        is_blocked = any(_BLOCKED.search(failure.message) for failure in outcome.failures)
        fails_after_line = self._symptom.shown_by(_as_if_ended(outcome)) is not None
        is_last = own[0].strip() == case.text.splitlines()[-1].strip()
        if is_last and not is_blocked and not fails_after_line:
            return None
        line = own[-1] if is_blocked or fails_after_line else own[0]
        repaired = without_line(case.text, line, self._setting.stand_ins)
        return None if repaired in (None, case.text) else replace(case, text=str(repaired))


def _as_if_ended(outcome: Outcome) -> Outcome:
    return replace(outcome, status=0, cut_off=None)
