"""--nan: a NaN or an infinity that reaches the loss, a gradient, a weight, or what the script shows."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minrepro.frameworks.base import Framework, ProgramGuess
from minrepro.frameworks.writer import Writer
from minrepro.model.details import Source, WrongValue
from minrepro.model.program import FILLS_NEW_MEMORY, Arg, Call, Check, Program
from minrepro.model.recording import Recording
from minrepro.model.report import Avoidance, Cause, CauseKind, Incident, Note, Report
from minrepro.model.tensor import Tensor, Values
from minrepro.model.variant import Variant
from minrepro.probe.non_finite import MADE_INFINITY, MADE_NAN, MADE_NAN_OF_INFINITY
from minrepro.probe.protocol import ProbeOptions
from minrepro.symptoms import in_source
from minrepro.symptoms.opinions import UNKNOWN, Opinions
from minrepro.symptoms.own_check import OwnCheck
from minrepro.trials.outcome import Outcome

# Ops whose true derivative is infinite somewhere, or overflows. All devices share the formula of any other gradient,
# so their agreeing does not show it to be right.
_SINGULAR = re.compile(
    r"r?sqrt|log(2|10|1p|it)?|r?pow|r?(true)?div|reciprocal|mul|exp|a(cos|sin|tan)[h2]?|(\w+_)?norm|std"
)
# Ops whose definition itself overflows, or is 0/0 or inf-inf, for some inputs. A special function may just be badly
# approximated, in the same way on every device.
_ELEMENTARY = re.compile(
    r"[ir]?(add|sub|mul|(true|floor)?_?div(ide)?|pow|mod)|subtract|multiply|(integer_)?pow(er)?|square|fmod|rem(ainder)?"
    r"|(reduce_|cum)?(sum|prod|mean)|var|exp2|expm1|sinh|cosh|arc(cos|sin|tan)h?|real_?div|matmul|conv"
    r"|to|half|cast|convert_element_type|(log_)?softmax|attention|normalize|cross_entropy|kl_div|\w+_loss"
)
_LOOKUP = re.compile(r"take(_along_axis)?|gather")
_LOSSES_SHOWN = 4
# For each kind of source: the line of the incident, and the cause.
_SOURCES: dict[str, tuple[str, CauseKind, str]] = {
    "data": (
        "it came in with the data, or as a constant, at {}",
        "usage",
        "The value was not finite before any op had touched it. Clean the data there, or leave such samples out.",
    ),
    "unwritten": (
        "it lay in memory that was reserved, and not filled, at {}",
        "unknown",
        "Nothing has written that part of the tensor, unless a kernel from outside the framework has.",
    ),
    "optimizer": (
        "the weights became non-finite in the optimizer's step at {}",
        "unknown",
        "The loss of that step was finite. To see which op of the step did it, run again with --nan --sync.",
    ),
    "unseen": (
        "it was first seen at {}, and came from code that minrepro cannot look into, such as a compiled graph",
        "unknown",
        "To find the op, run again with --nan --sync, and with the compiler off.",
    ),
}


def _without_non_finite(tensor: Tensor, keeps_infinity: bool) -> Tensor:
    """Return the tensor with zeros in place of its NaNs and, unless they are to be kept, of its infinities."""
    values = tensor.values
    if not tensor.is_float or values.kind not in ("data", "constant"):
        return tensor
    with np.errstate(over="ignore"):  # a rounded constant may be too large for its dtype
        if values.data:
            array = values.data.array
        else:
            dtype = "float16" if tensor.dtype == "float16" else "float64"
            array = np.array(values.number, dtype)
    is_spoilt = np.isnan(array) if keeps_infinity else ~np.isfinite(array)
    if not is_spoilt.any():
        return tensor
    if not values.data:
        return replace(tensor, values=Values())
    return replace(tensor, values=Values.recorded(np.where(is_spoilt, 0, array)))


def _source_in(recording: Recording) -> Source | None:
    return recording.details.source if isinstance(recording.details, WrongValue) else None


def _divergence(losses: Sequence[float]) -> Note:
    shown = [*losses[:1], *losses[1:][-_LOSSES_SHOWN:]]
    course = ", ".join(f"{loss:g}" for loss in shown).replace(", ", ", ..., ", len(shown) < len(losses))
    text = f"Training diverged. Over its last {len(losses)} steps the loss grew: {course}."
    return Note(
        f"{text} The op is only where that overflowed. Try a lower learning rate, or clip the gradients.", "diverged"
    )


def _called_function(opinions: Opinions) -> str:
    return opinions.formula.rpartition(".")[2] if opinions.formula else opinions.op or ""


def _is_filled_in(opinions: Opinions) -> bool:
    """Return whether an op that only picks among finite values has given a NaN, as JAX's do for a bad index."""
    has_made_nan = opinions.check is not None and opinions.check.kind == MADE_NAN
    return has_made_nan and not opinions.in_gradient and _LOOKUP.fullmatch(_called_function(opinions)) is not None


def _is_non_finite_by_definition(opinions: Opinions) -> bool:
    """Return whether the function that the user has called is one whose mathematics can give such a value."""
    function = _called_function(opinions)
    if _SINGULAR.fullmatch(function):
        return True
    return not opinions.in_gradient and _ELEMENTARY.fullmatch(function) is not None


def _objects_only_to_nan(check: Check | None, in_gradient: bool) -> bool:
    """Return whether an infinity passes the check.

    Where a gradient has no finite value, only what flows into it decides between a NaN and an infinity.
    """
    if check is None or check.kind == MADE_INFINITY:
        return False
    return check.kind == MADE_NAN_OF_INFINITY or not in_gradient


def _zero_floats(call: Call) -> list[str | None]:
    return [arg.name for arg in call.args if type(arg.value) is float and arg.value == 0]


class NonFinite(OwnCheck):
    """The script asserts that its values are finite, or free of NaN if that is what the op gave."""

    kind = "nan"
    option = "nan"
    fault = "is not finite"
    narrower_faults = ("has a NaN",)
    own_message = r"(the result|a gradient) (is not finite|has a NaN)"

    @classmethod
    def probe_options(cls, value: Any) -> ProbeOptions:
        return {"nan": True}

    def guesses(self, recording: Recording, framework: Framework) -> Iterator[ProgramGuess]:
        """Yield the op, and last of all with NaN in new memory. It may have left its output as it found it."""
        guesses = list(super().guesses(recording, framework))
        yield from guesses
        for guess in guesses[:1]:
            if filled := framework.with_new_memory_filled(guess.program):
                yield replace(guess, description=f"{guess.description}, with NaN in new memory", program=filled)

    def variants(self, program: Program, framework: Framework) -> list[Variant]:
        """Add float64. Where that cures the user's call, a candidate such as 0/0 is another failure."""
        in_float64 = Variant(
            name="in float64",
            advice="compute this call in float64",
            rewrite=framework.in_float64,
            group="in float32",  # the cheaper cure is offered alone
            is_same_call=False,
        )
        has_narrower_floats = any(tensor.is_float and tensor.dtype != "float64" for tensor in program.inputs.values())
        return [*super().variants(program, framework), *([in_float64] if has_narrower_floats else [])]

    def own_explanation(
        self, first: Program, framework: Framework, run: Callable[[Program], Outcome]
    ) -> tuple[Cause, tuple[Avoidance, ...]] | None:
        settings = {name: value for name, value in first.settings.items() if name != FILLS_NEW_MEMORY}
        if settings == first.settings or not run(replace(first, settings=settings)).passed:
            return None
        text = "The op leaves part of its output unwritten. It is finite unless new memory happens to hold a NaN."
        return Cause("library", text), ()

    def is_settled_by(self, recording: Recording) -> bool:
        source = _source_in(recording)
        return source is not None and source.kind != "unseen"

    def with_account(self, report: Report, recording: Recording, framework: Framework) -> Report:
        details, source = recording.details, _source_in(recording)
        if isinstance(details, WrongValue) and details.losses:
            report = report.with_findings(_divergence(details.losses))
        if isinstance(details, WrongValue) and details.nan_from:
            text = f"In your run this op gave an infinity. The NaN was made from it later, by {details.nan_from}."
            report = report.with_findings(Note(text, "nan"))
        if source is None:
            return report
        origin, kind, text = _SOURCES[source.kind]
        incident = Incident(origins=(origin.format(source.location or "a line of a library"),))
        report = replace(report, incident=incident)
        return (
            report.with_cause(Cause(kind, text))
            if self.is_settled_by(recording)
            else report.with_findings(Note(text, "hint"))
        )

    def check_lines(self, writer: Writer) -> list[str]:
        program = writer.program
        if program.check is None:
            return writer.plain_lines()
        what = "a gradient" if program.ends_in_gradient else "the result"
        if not _objects_only_to_nan(program.check, program.ends_in_gradient):
            return writer.checked_lines(
                lambda value: f'assert {writer.all_finite.format(value)}, "{what} is not finite"'
            )
        return writer.checked_lines(lambda value: f'assert not {writer.any_nan.format(value)}, "{what} has a NaN"')

    def around_source(self, source: str, framework: Framework, hint: str) -> str:
        return in_source.with_assertion(source, framework.checks, "np.isfinite(x).all()", '"the result is not finite"')

    def with_sound_inputs(self, program: Program) -> Program:
        """Take out of the inputs the values that the check objects to.

        The call's operands were sound when it ran. A weight may have been spoilt by the time that it was saved.
        """
        keeps_infinity = program.check is not None and program.check.kind == MADE_NAN_OF_INFINITY
        return program.map_inputs(lambda tensor: _without_non_finite(tensor, keeps_infinity))

    def is_promised_by(self, argument: Arg) -> bool:
        is_about_non_finite = re.search(r"inf(inity)?$|(^|_)nan", argument.name or "") is not None
        return is_about_non_finite and argument.value is not False

    def admits(self, first: Program, case: Program) -> bool:
        """Refuse a float argument that has become zero. Without its epsilon, almost any op can make a NaN."""
        had_zero = {(call.target, name) for call in first.calls for name in _zero_floats(call)}
        return all((call.target, name) in had_zero for call in case.calls for name in _zero_floats(call))

    def cause(self, opinions: Opinions) -> Cause:
        if misuse := opinions.as_misuse:
            return misuse
        sound = "no NaN" if _objects_only_to_nan(opinions.check, opinions.in_gradient) else "finite values"
        if opinions.passes_as_is:
            return Cause("library", f"The same call gives {sound} {opinions.passes_as_is}.")
        if opinions.is_private or (opinions.on_gpu and not opinions.fails_on_cpu):
            return UNKNOWN
        if _is_filled_in(opinions):
            return Cause("usage", "An index is out of range. The op gives NaN for it, and raises no error.")
        value = "gradient" if opinions.in_gradient else "result"
        cure = f" It gives {sound} {opinions.passes_changed}." if opinions.passes_changed else ""
        if not _is_non_finite_by_definition(opinions):
            formula = f"the formula of {opinions.formula}" if opinions.formula else "the framework's formula for it"
            return Cause(
                "unknown", f"The {value} is not finite. That may be in the mathematics, or in {formula}.{cure}"
            )
        where = ", on the CPU too" if opinions.on_gpu else ""
        return Cause("arithmetic", f"For these inputs the op has no finite {value}{where}.{cure}")
