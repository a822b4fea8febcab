"""A variant of the user's call as lines to paste, and the script that runs those very lines."""

from __future__ import annotations

import abc
import re
from collections.abc import Mapping
from dataclasses import replace

from minrepro.frameworks.spelling import indented
from minrepro.frameworks.writer import Writer
from minrepro.model.literals import Ref
from minrepro.model.program import Call, Program
from minrepro.model.tensor import Values
from minrepro.model.variant import Templates, Variant

SAMPLE_PREFIX = "@sample "  # before the line in which such a script prints its seconds, sample and dtype, as JSON
# `run()` makes the call and waits for the device. `sample_of` returns some numbers of the result's first item.
MEASURING = f"""\
def timed():
    start = time.perf_counter()
    out = run()
    return time.perf_counter() - start, sample_of(out), str(out.dtype)
seconds, sample, dtype = timed()
again = [timed()[0] for _ in range(0 if seconds > 3 else 1 if seconds > 0.2 else 5)]
print({SAMPLE_PREFIX!r} + json.dumps([min([seconds, *again]), sample, dtype]))"""

NUMPY_SAMPLE = [
    "def sample_of(out):",
    *indented(
        [
            "first = np.atleast_1d(np.asarray(out))[0].flatten()",
            "return first[:: len(first) // 256 + 1].astype(float).tolist()",
        ]
    ),
]


def respelled(writer: Writer, variant: Variant) -> Writer:
    """Return a writer of the same calls in that variant, on the inputs that `writer` has declared."""
    program, templates = variant.applied(writer.program), variant.templates(writer.program)
    declared = [name for name, tensor in program.inputs.items() if tensor.like is None]
    return writer.beside(program, {name: templates.get(name, "{}").format(writer.text[name]) for name in declared})


def under_context(variant: Variant, lines: list[str]) -> list[str]:
    return [f"{variant.context}:", *indented(lines)] if variant.context else lines


class Paste(abc.ABC):
    """Writes the first call of a Program, on variables that stand for its operands. A framework fills in the rest."""

    regions: tuple[str, ...] = ()  # the kinds that `harness` can put around the lines
    full_names: Mapping[str, str] = {}  # the user's file may not know a script's short names for modules

    def __init__(self, writer: type[Writer], program: Program) -> None:
        self.program = program.map_inputs(lambda t: replace(t, values=Values("normal")) if t.is_float else t)
        self._call = program.calls[0]
        self.writer = writer(self.program.with_calls([self._call]))
        self.input_lines = self.writer.input_lines()
        self.names: Mapping[str, str] = dict(self.writer.text)

    @property
    def can_run(self) -> bool:
        """Whether `harness` puts around the lines all that stands around the call."""
        return bool(self._call.results) and all(region.kind in self.regions for region in self.program.regions)

    def expression(self, templates: Templates, call: Call | None = None) -> str:
        self.writer.text = {name: templates.get(name, "{}").format(text) for name, text in self.names.items()}
        return self.writer.call(call or self._call)

    @abc.abstractmethod
    def narrowed(self, expression: str, dtype: str | None) -> list[str]:
        """Return lines that assign to `out` an expression that is computed in float32, and then cast to any `dtype`."""

    @abc.abstractmethod
    def harness(self) -> tuple[list[str], list[str]]:
        """Return the lines before the inputs, and those that define `run` and `sample_of` around `attempt`."""

    def reference(self, batched: list[str]) -> list[str] | None:
        """Return lines that make the call on the CPU, for the first item of the batch alone."""
        return None

    @property
    def legend(self) -> str:
        roles = [(self.names[arg.value.name], arg.name) for arg in self._call.args if isinstance(arg.value, Ref)]
        return "# in place of the call, with " + ", ".join(
            f"{text} for its {role or 'operand'}" for text, role in roles
        )

    def lines(self, variant: Variant, casts_back: bool = True) -> list[str]:
        """Return the lines that assign the variant's result to `out`. Only a real float should be cast back."""
        if variant.expression is not None:
            return [f"out = {variant.expression(self)}"]
        changed = variant.applied(self.program)
        expression = self.expression(variant.templates(self.program), changed.calls[0])
        lost_casts = {region.kind for region in self.program.regions} - {region.kind for region in changed.regions}
        is_retyped = any(changed.inputs[name].dtype != self.program.inputs[name].dtype for name in self.names)
        if is_retyped or lost_casts:
            return self.narrowed(expression, self._call.results[0].tensor.dtype if casts_back else None)
        return under_context(variant, [f"out = {expression}"])

    def plain_lines(self) -> list[str]:
        return [f"out = {self.expression({})}"]

    def shown(self, lines: list[str]) -> str:
        """Return the lines as the user gets them."""
        text = "\n".join([self.legend, *lines])
        for short, full in self.full_names.items():
            text = re.sub(rf"(?<![\w.]){short}\.", f"{full}.", text)
        return text

    def measuring_lines(self, lines: list[str]) -> list[str]:
        """Return a script's lines that run these, and print their time and a sample of their result."""
        before, after = self.harness()
        attempt = [f"def attempt({', '.join(self.names.values())}):", *indented([*lines, "return out"])]
        return [
            "import json, time",
            *self.writer.setting_lines(),
            *before,
            *self.input_lines,
            *attempt,
            *after,
            MEASURING,
        ]
