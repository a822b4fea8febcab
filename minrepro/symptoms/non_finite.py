"""--nan: a NaN or an infinity that reaches the loss or a weight."""

from __future__ import annotations

from typing import Any

from minrepro.frameworks.writer import Writer
from minrepro.model.report import Note
from minrepro.probe.protocol import ProbeOptions
from minrepro.symptoms.base import Opinions
from minrepro.symptoms.own_check import OwnCheck


class NonFinite(OwnCheck):
    """The script asserts that its values are finite, or free of NaN if an infinity went in."""

    kind = "nan"
    option = "nan"
    fault = "is not finite"
    own_message = r"(the result|a gradient) (is not finite|has a NaN)|$"  # released scripts have no message

    @classmethod
    def probe_options(cls, value: Any) -> ProbeOptions:
        return {"nan": True}

    def check_lines(self, writer: Writer) -> list[str]:
        program = writer.program
        if program.check is None:
            return writer.plain_lines()
        what = "a gradient" if program.calls[-1].sink else "the result"
        if program.check.kind == "finite":
            return writer.checked_lines(
                lambda value: f'assert {writer.all_finite.format(value)}, "{what} is not finite"'
            )
        return writer.checked_lines(lambda value: f'assert not {writer.any_nan.format(value)}, "{what} has a NaN"')

    def cause(self, opinions: Opinions) -> tuple[Note, ...]:
        if opinions.cpu:
            return (
                Note("The CPU gives finite values for the same inputs, so this looks like a library bug.", "cause"),
            )
        if opinions.on_gpu and opinions.cpu is None:
            return ()
        return (
            Note("The CPU gives this non-finite value: it is the model's arithmetic, and no library bug.", "cause"),
        )
