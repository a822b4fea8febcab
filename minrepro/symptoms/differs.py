"""--compare python= and env=: a call whose result differs on the other side by more than rounding explains."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minrepro.frameworks import framework_named
from minrepro.frameworks.base import Framework, ProgramGuess
from minrepro.frameworks.spelling import number_text, quoted
from minrepro.frameworks.writer import Writer
from minrepro.model.errors import Stopped
from minrepro.model.failure import Failure
from minrepro.model.program import Program
from minrepro.model.recording import Recording
from minrepro.model.report import Cause
from minrepro.model.tensor import Data, Values
from minrepro.model.variant import Variant
from minrepro.probe.protocol import ProbeOptions
from minrepro.symptoms.base import NextRun, Origin
from minrepro.symptoms.opinions import UNKNOWN, Opinions
from minrepro.symptoms.own_check import OwnCheck
from minrepro.symptoms.two_sides import Deviation, Expected, Side, expected_of
from minrepro.trials.outcome import Isolation

_FAULT = re.compile(r"differs from the one .+")


@dataclass(frozen=True)
class Sides:
    """The side on which the script is to fail, the one that gives its expected values, and why it is that way round."""

    failing: Side
    passing: Side
    cause: Cause


def _largest_element(expected: Expected) -> Deviation:
    """Return what to assert on where nothing deviates, as in a control."""
    array = np.nan_to_num(np.abs(expected.arrays[0]))
    return Deviation(0, tuple(map(int, np.unravel_index(array.argmax(), array.shape))) if array.size else None)


class Differs(OwnCheck):
    """The script asserts that one number of its result is as the other side gives it. Trials compare all of them."""

    kind = "differs"
    holds_a_reference = True
    option = "compare"
    fault = "differs from the one on the other side"
    own_message = "it is finite "
    source_route = "never"
    has_plain_call = True
    plain_floats = Values("normal")
    runs_per_trial = 2
    guess_isolation = Isolation.WARM
    repeated_guesses = 0

    def __init__(self, failure: Failure, origin: Origin = "run", sides: Sides | None = None) -> None:
        super().__init__(failure, origin)
        self._sides = sides

    @classmethod
    def is_asked_for(cls, options: Mapping[str, Any]) -> bool:
        return str(options.get("compare")).startswith(("python=", "env="))

    @classmethod
    def probe_options(cls, value: Any) -> ProbeOptions:
        return {"samples": cls.kind}

    @classmethod
    def from_title(cls, title: str) -> Failure | None:
        found = super().from_title(_FAULT.sub(cls.fault, title))
        return found and replace(found, message=title)

    def title(self, shown: Failure) -> str:
        title = super().title(shown)
        return title.replace("on the other side", self._sides.passing.words) if self._sides else title

    def guesses(self, recording: Recording, framework: Framework) -> Iterator[ProgramGuess]:
        """Yield nothing. Which call differs is known only once two sides have made them all."""
        return iter(())

    def suspects(self, lone_calls: Iterator[Program]) -> Iterator[Program]:
        return iter(())

    def second_opinions(self, devices: Sequence[Variant]) -> Sequence[Variant]:
        return ()

    def _expected(self, writer: Writer) -> Expected | None:
        if self._sides is None or writer.observe or writer.program.check is None:
            return None
        return expected_of(writer.program, self._sides.passing)

    def could_show(self, program: Program) -> bool:
        expected = expected_of(program, self._sides.passing) if self._sides else None
        return expected is not None and expected.is_telling

    def trial_lines(self, writer: Writer) -> list[str]:
        if writer.observe:
            return writer.plain_lines()
        expected = self._expected(writer)
        writer.draws_with_numpy = True
        work, values = writer.value_lines()
        if expected is None:
            return [*work, 'raise SystemExit("These calls do not run on the other side.")']
        checks = framework_named(writer.framework).checks
        work.append(checks.defines_as_array)
        for position, (value, array, tolerance) in enumerate(zip(values, expected.arrays, expected.tolerances)):
            name = f"expected{position}.npy"
            writer.files[name] = Data(array)
            work.append(f'got, want = as_array({value}), np.load(Path(__file__).with_name("{name}"))')
            work.append("np.testing.assert_allclose(got.shape, want.shape)")
            work.append(f"np.testing.assert_allclose(got, want, rtol=0, atol={tolerance})")
        return work

    def check_lines(self, writer: Writer) -> list[str]:
        try:
            expected = self._expected(writer)
            got = expected and self._sides and self._sides.failing.evaluate(writer.program).arrays
        except Stopped:
            return writer.plain_lines()
        if expected is None or not got or self._sides is None:
            return writer.plain_lines()
        writer.draws_with_numpy = True
        work, values = writer.value_lines()
        place = expected.deviation(got) or _largest_element(expected)
        checks, value = framework_named(writer.framework).checks, values[place.position]
        want, remark = expected.arrays[place.position], f"# as it is {self._sides.passing.words}"
        if place.index is None:
            return [*work, remark, checks.close(f"tuple({value}.shape)", str(want.shape))]
        element = f"{value}[{', '.join(map(str, place.index))}]" if place.index else value
        number = want[place.index].item()
        if not np.isfinite(got[place.position][place.index]) and np.isfinite(number):
            message = quoted(f"{self.own_message}{self._sides.passing.words}")
            return [*work, f"assert np.isfinite({checks.as_number.format(element)}), {message}"]
        literal = number_text(float(f"{number:.7g}") if isinstance(number, float) else number)
        tolerance = f"{expected.tolerances[place.position]:g}"
        return [*work, remark, checks.close(checks.as_number.format(element), literal, tolerance)]

    def last_resort(self) -> NextRun | str:
        return "Next, look at that call yourself: its results differed once, and did not in a later run."

    def cause(self, opinions: Opinions) -> Cause:
        return opinions.as_misuse or (self._sides.cause if self._sides else UNKNOWN)
