"""--compare eager: a compiled result or gradient that differs from the uncompiled one by more than rounding does."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from minrepro.frameworks import framework_named
from minrepro.frameworks.base import Framework, ProgramGuess
from minrepro.frameworks.families import family_of
from minrepro.frameworks.writer import Writer
from minrepro.model.details import WrongGraph
from minrepro.model.failure import Failure
from minrepro.model.plurals import counted
from minrepro.model.program import Program
from minrepro.model.recording import Recording
from minrepro.model.report import Cause, Note
from minrepro.model.tensor import Tensor
from minrepro.model.variant import Variant
from minrepro.probe.protocol import ProbeOptions
from minrepro.symptoms import in_source
from minrepro.symptoms.opinions import Opinions
from minrepro.symptoms.own_check import OwnCheck

_BREAKS_TIES = re.compile(r"max|min|sort|top_?k|median|mode|kthvalue|clamp|select_and|reduce_window")
_ROUNDING_MARGIN = 4
_MOST_NAMED = 5


def _is_all_ties(tensor: Tensor) -> bool:
    """Return whether the tensor is several floats that are all equal."""
    return tensor.is_float and tensor.elements > 1 and tensor.values.kind in ("zeros", "ones", "constant")


class Miscompiled(OwnCheck):
    """The script runs one function compiled and uncompiled, and asserts that the values agree."""

    kind = "miscompiled"
    holds_a_reference = True
    option = "compare"
    fault = "differs from the uncompiled one"
    own_message = r"compiled it is "  # as stored scripts of the first releases word it
    has_control_in_source = False

    @classmethod
    def is_asked_for(cls, options: Mapping[str, Any]) -> bool:
        return options.get("compare") == "eager"

    @classmethod
    def probe_options(cls, value: Any) -> ProbeOptions:
        return {"eager": True}

    @classmethod
    def when_absent(cls, environments: Sequence[Mapping[str, Any]]) -> tuple[Note, ...]:
        agreed = sum(each.get("compared", 0) for each in environments)
        if not agreed:
            return (Note("No compiled graph was compared.", "hint"),)
        agreement = Note(
            f"Up to what rounding explains, compiled and uncompiled agreed in {counted(agreed, 'run')} of a graph."
        )
        limit = "After some seconds, only the runs 4, 16, 64 and so on are compared. A fault in another is missed."
        return (agreement, Note(f"{limit} If you see a NaN, use --nan.", "hint"))

    def guesses(self, recording: Recording, framework: Framework) -> Iterator[ProgramGuess]:
        if isinstance(recording.details, WrongGraph):
            yield from framework.wrong_graph_guesses(recording, recording.details)

    def suspects(self, lone_calls: Iterator[Program]) -> Iterator[Program]:
        """Try no call alone. A compiler goes wrong between calls, and seldom in one."""
        return iter(())

    def twins(self, variants: Sequence[Variant]) -> Sequence[Variant]:
        """Ask for no twin, since the script holds its own."""
        return ()

    def op_name(self, program: Program, blamed: str) -> str:
        names = dict.fromkeys(map(family_of, program.calls))
        return " + ".join(names) if 1 < len(names) <= _MOST_NAMED else blamed

    def check_lines(self, writer: Writer) -> list[str]:
        checks = framework_named(writer.framework).checks
        check = writer.program.check
        if check is None or writer.observe:
            return writer.plain_lines()
        has_reference = check.kind == "precise"
        names = ("got", "want", "exact") if has_reference else ("got", "want")
        widened = [checks.as_float64.format(name) for name in names]
        widening = f"{', '.join(names)} = {', '.join(widened)}"
        if check.kind == "finite":
            test = checks.close(checks.is_finite.format("got"), checks.is_finite.format("want"))
        elif has_reference:
            rounding = f"{_ROUNDING_MARGIN} * {checks.magnitude.format('(want - exact)')}"
            test = checks.close("got", "exact", f"{rounding} + {checks.tolerated(check.tolerance, 'exact')}")
        else:
            test = checks.close("got", "want", checks.tolerated(check.tolerance, "want"))
        return checks.compared_lines(writer, [widening, test], has_reference)

    def around_source(self, source: str, framework: Framework, hint: str) -> str:
        checks = framework.checks
        return in_source.compared(source, checks, ["got = run()", *checks.uncompiled], "", hint)

    def is_same_finding(self, found: Failure) -> bool:
        return found.kind == self.kind  # it names a graph, and that is what shrinks

    def admits(self, first: Program, case: Program) -> bool:
        """Refuse a case that gives new ties to an op such as max or sort.

        Among equal values, a compiler is free to choose another.
        """
        if not any(_BREAKS_TIES.search(call.name) for call in case.calls):
            return True
        for name, tensor in case.inputs.items():
            if not _is_all_ties(tensor):
                continue
            is_as_at_first = name in first.inputs and first.inputs[name].values == tensor.values
            if not is_as_at_first:
                return False
        return True

    def cause(self, opinions: Opinions) -> Cause:
        text = "The compiled value differs from the uncompiled one by far more than rounding explains."
        return opinions.as_misuse or Cause("library", text)
