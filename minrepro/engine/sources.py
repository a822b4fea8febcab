"""The user's own source as the engine's subject. Each of its trials is a fork or a fresh process in the sandbox."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from pathlib import Path

from minrepro.engine.trials import Trials
from minrepro.model.guess import Guess
from minrepro.model.report import Size
from minrepro.model.script import Script
from minrepro.probe import layout
from minrepro.reduce.source.edits import Source, SourceSubject
from minrepro.reduce.source.groups import with_socketless_group
from minrepro.reduce.source.observe import Observer
from minrepro.reduce.source.passes import PASSES
from minrepro.reduce.source.polish import polished
from minrepro.reduce.source.text import canonical, count_lines, imported_modules
from minrepro.reduce.source.tree import Tree
from minrepro.symptoms.base import Symptom
from minrepro.trials.outcome import Isolation, Outcome

_BLOCKED = re.compile(r"Permission denied|Read-only file|Network is unreachable|Connection refused|name resolution")
_FRAME = re.compile(rf'File "[^"]*{re.escape(layout.SCRIPT_NAME)}", line (\d+)')
_SETS_VARIABLE = re.compile(r"^os\.environ(?:\[|\.setdefault\()['\"](\w+)['\"](?:\] =|,) ['\"](.*)['\"]\)?$", re.M)
# Module -> words of a script that will import it late, which costs each fork a second or more.
_LATE_IMPORTS = {
    "torch.fx.experimental.symbolic_shapes": r"torch(?s:.*)(backward|grad)",
    "torch._dynamo": r"torch(?s:.*)(optim|compile|checkpoint)",
    "keras": r"(tf|tensorflow)\.keras",
}
_OBSERVED_SLOWDOWN = 2


def ways_to_run(text: str) -> Iterator[Guess[Source]]:
    """Yield guesses that run the script as it is, and then with a process group that needs no socket."""
    yield from _in_each_interpreter(text)
    alone = with_socketless_group(text)
    if alone is not None:
        yield from _in_each_interpreter(alone)


def _in_each_interpreter(text: str) -> Iterator[Guess[Source]]:
    """Yield the script with ever fewer modules imported before it: from the fastest way to the soundest.

    A library that computes as it is imported can make a fork hang.
    """
    imported = imported_modules(text)
    late = [name for name, words in _LATE_IMPORTS.items() if re.search(words, text)]
    frameworks = [name for name in imported if name.partition(".")[0] in layout.FRAMEWORKS]
    yield Guess("the script after its imports", Source(text, (*imported, *late)))
    yield Guess("the script after its framework's import", Source(text, (*frameworks, *late)))
    yield Guess("the script in a fresh interpreter", Source(text))


class Sources(SourceSubject):
    """Changed copies of one script. `like` is a script with the same needs, and `respell` makes a text fit to share."""

    passes = PASSES
    has_slow_trials = True
    speeds_up = True

    def __init__(
        self, like: Script, symptom: Symptom, trials: Trials, shared: Path, respell: Callable[[str], str]
    ) -> None:
        super().__init__(like.source)
        self._like = like
        self._symptom = symptom
        self._trials = trials
        self._shared = shared
        self._respell = respell

    def measure(self, case: Source) -> Size:
        return Size(lines=count_lines(case.text))

    def fingerprint(self, case: Source) -> Hashable:
        return case

    def render(self, case: Source) -> Script:
        # Many variables are read once, at import, so the fork parent starts with those that the script sets.
        env = layout.behaviour_variables(dict(_SETS_VARIABLE.findall(case.text)))
        return replace(
            self._like, source=case.text, env=env, preload=case.preload, reads_working_folder=case.reads_working_folder
        )

    def present(self, case: Source) -> Script:
        return replace(self.render(case), source=polished(self._respell(case.text)))

    def isolation(self, case: Source, least: Isolation) -> Isolation:
        return Isolation.FORK

    def observer(self, source: Source) -> Observer:
        def run(text: str) -> None:
            script = self.render(replace(source, text=text))
            self._trials.run(script, Isolation.FORK, _OBSERVED_SLOWDOWN * self._trials.timeout)

        return Observer(run, self._shared / "observed")

    def judged(self, case: Source, outcome: Outcome) -> Outcome:
        return _as_if_ended(outcome) if case.may_run_on and outcome.cut_off == "time" else outcome

    def repaired(self, case: Source, outcome: Outcome) -> Source | None:
        """Drop a statement that the sandbox stops, or that fails after the line that was looked for."""
        is_blocked = any(_BLOCKED.search(failure.message) for failure in outcome.failures)
        lines = _FRAME.findall(outcome.output)
        if not lines:
            return None
        if not is_blocked and not self._symptom.shown_by(_as_if_ended(outcome)):
            return None
        failing_line = int(lines[-1])
        tree = Tree(case.text)
        holders = [node for node in tree.all_statements if failing_line in tree.lines[node]]
        if not holders:
            return None
        without_statement = tree.edited({holders[-1]: None})
        return replace(case, text=canonical(without_statement))


def _as_if_ended(outcome: Outcome) -> Outcome:
    return replace(outcome, status=0, cut_off=None)
