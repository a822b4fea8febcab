"""--compare cpu: a result or a gradient that differs from the CPU's by more than rounding explains."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from minrepro.frameworks import framework_named
from minrepro.frameworks.base import Framework
from minrepro.frameworks.writer import Writer
from minrepro.model.failure import Failure
from minrepro.model.report import Cause, Note
from minrepro.model.variant import Variant
from minrepro.probe.protocol import ProbeOptions
from minrepro.reduce.source.changes import on_device
from minrepro.reduce.source.tree import Tree
from minrepro.symptoms import in_source
from minrepro.symptoms.opinions import UNKNOWN, Opinions
from minrepro.symptoms.own_check import OwnCheck
from minrepro.trials.outcome import Isolation

_FROM_XLAS = "differs from XLA's"  # for an op that the CPU lacks
_DEVICE = "run_on"  # a name that the user's code is unlikely to have


class Mismatch(OwnCheck):
    """The script runs its calls on both devices, and asserts that the values agree."""

    kind = "mismatch"
    holds_a_reference = True
    option = "compare"
    fault = "differs from the CPU's"
    own_message = "the GPU gives "  # as stored scripts of the first releases word it
    has_control_in_source = False

    @classmethod
    def is_asked_for(cls, options: Mapping[str, Any]) -> bool:
        return options.get("compare") == "cpu"

    @classmethod
    def probe_options(cls, value: Any) -> ProbeOptions:
        return {"compare": value}

    @classmethod
    def when_absent(cls, environments: Sequence[Mapping[str, Any]]) -> tuple[Note, ...]:
        if any("gpu" in environment for environment in environments):
            return ()
        return (Note("No op ran on a GPU, so nothing was compared with the CPU.", "hint"),)

    def isolation_in(self, framework: Framework) -> Isolation:
        """Give each trial a thread of its own, unless the framework compiles each trial.

        A plan that an earlier trial has cached may hide a wrong value. A compiler makes new ones each time.
        """
        return Isolation.WARM if framework.compiles_each_trial else Isolation.THREAD

    def second_opinions(self, devices: Sequence[Variant]) -> Sequence[Variant]:
        """Ask no other device. On the CPU, the call would be compared with itself."""
        return ()

    def check_lines(self, writer: Writer) -> list[str]:
        check = writer.program.check
        if check is None:
            return writer.plain_lines()
        checks = framework_named(writer.framework).checks
        if check.kind == "infinities":
            return writer.compared_lines(checks.close(checks.is_finite.format("got"), checks.is_finite.format("want")))
        return writer.compared_lines(checks.close("got", "want", checks.tolerated(check.tolerance, "want")))

    def title(self, shown: Failure) -> str:
        title = super().title(shown)
        return title.replace(self.fault, _FROM_XLAS) if _FROM_XLAS in self.failure.message else title

    @classmethod
    def from_title(cls, title: str) -> Failure | None:
        found = super().from_title(title.replace(_FROM_XLAS, cls.fault))
        return found and replace(found, message=title)

    def around_source(self, source: str, framework: Framework, hint: str) -> str:
        checks = framework.checks
        if checks.on_cpu is not None:
            return in_source.compared(source, checks, ["got = run()", *checks.on_cpu], "", hint)
        tree = Tree(source)
        on_either = tree.edited(on_device(tree, _DEVICE))
        return in_source.compared(on_either, checks, ['got, want = run("cuda"), run("cpu")'], _DEVICE, hint)

    def cause(self, opinions: Opinions) -> Cause:
        if misuse := opinions.as_misuse:
            return misuse
        if where := opinions.passes_as_is or opinions.passes_changed:
            return Cause("library", f"The difference is more than rounding explains, and the two agree {where}.")
        return UNKNOWN
