"""The interface of a framework."""

from __future__ import annotations

import abc
import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.domains import Departure
from minrepro.frameworks.remedies import Remedy
from minrepro.frameworks.writer import Writer
from minrepro.model.coarsening import Coarsening
from minrepro.model.guess import Guess
from minrepro.model.program import Call, Program
from minrepro.model.recording import Event, Recording
from minrepro.model.script import Script
from minrepro.model.size_parameters import SizeParameters
from minrepro.model.tensor import Tensor
from minrepro.reduce.program.rules import Rules
from minrepro.reduce.program.tensors import on_cpu

if TYPE_CHECKING:
    from minrepro.frameworks.checks import Checks
    from minrepro.frameworks.workarounds import Workaround

ProgramGuess = Guess[Program]
CheckLines = Callable[[Writer], list[str]]  # writes all of a script that follows its imports

# More different numbers than this, at one place of equal calls from one line, are taken for the user's data.
MOST_CONSTANTS_OF_A_LINE = 3
# Families in the order in which they are likely to be a culprit, each with the words that name its members.
_FAMILIES = {
    "attention": ("attention",),
    "conv": ("conv_", "conv1", "conv2", "conv3", "convolution", "depthwise"),
    "rnn": ("lstm", "gru", "rnn"),
    "batch_norm": ("batch_norm", "batchnorm"),
    "group_norm": ("group_norm",),
    "layer_norm": ("layer_norm",),
    "grid_sample": ("grid_sampl",),
    "ctc": ("ctc",),
    "pool": ("pool", "reduce_window", "select_and_scatter"),
    "matmul": ("matmul", "dot_general", "addmm", "bmm", "linear_"),
}


def family_of(call: Call) -> str:
    """Return the kernel family: equal across ranks, spellings, and a forward op and its gradient."""
    name = call.name.lower().strip("_")
    return next((family for family, words in _FAMILIES.items() if any(w in name + "_" for w in words)), name)


def is_heavy(call: Call) -> bool:
    return family_of(call) in _FAMILIES


def by_suspicion(calls: Iterable[Call], message: str = "") -> list[Call]:
    """Sort calls: those that the error names, then the heavy ones by family, and later ones before earlier."""
    order, text = list(_FAMILIES), message.lower()

    def suspicion(call: Call) -> tuple[bool, int]:
        family = family_of(call)
        is_named = any(len(word) > 2 and word in text for word in _FAMILIES.get(family, (family,)))
        return not is_named, order.index(family) if family in order else len(order)

    return sorted(calls, key=suspicion, reverse=True)[::-1]  # reversing twice puts the later of equals first


def likeliest_culprit(program: Program, message: str = "") -> Call:
    return by_suspicion([call for call in program.calls if not call.sink] or program.calls, message)[0]


class OpRules(Protocol):
    """A framework's `rules` module. Either function may raise NoRule."""

    def size_parameters(self, view: CallView) -> Iterator[SizeParameters]: ...

    def rewrites(self, view: CallView) -> Iterator[Program | None]: ...


class Domains(Protocol):
    """A framework's `domains` module. Either function may raise NoRule."""

    def departures(self, view: CallView) -> Iterator[Departure]: ...

    def with_plain_values(self, view: CallView) -> Program: ...


class Framework(Rules, abc.ABC):
    """All that the rest of minrepro knows about one framework."""

    name: str
    op_rules: OpRules
    op_domains: Domains
    writer: type[Writer]
    checks: Checks
    distributions: str  # a pattern for the names under which it is installed
    related_packages: str  # a pattern for those whose versions a bug report should list
    open_device: str | None = None  # a statement that makes the GPU's context, and allocates nothing
    compiles_each_trial = False  # then trials are slow, and many should run at once
    caches_plans_per_thread = False
    has_strides = False
    float_dtypes: tuple[str, ...] = ("float32", "bfloat16", "float16", "float64")

    def size_parameters(self, program: Program, index: int) -> Iterator[SizeParameters]:
        with contextlib.suppress(NoRule):
            yield from self.op_rules.size_parameters(CallView(program, index))

    def rewrites(self, program: Program, index: int) -> Iterator[Program | None]:
        with contextlib.suppress(NoRule):
            yield from self.op_rules.rewrites(CallView(program, index))

    def departures(self, program: Program) -> list[Departure]:
        """Return the ways in which the calls leave what their documentation allows."""
        found = []
        if any(tensor.elements == 0 for tensor in program.inputs.values()):
            found.append(Departure("a tensor is empty", is_misuse=False))
        for index in range(len(program.calls)):
            with contextlib.suppress(NoRule):
                for departure in self.op_domains.departures(CallView(program, index)):
                    found.append(departure)
        return list(dict.fromkeys(found))

    def with_plain_values(self, program: Program) -> Program:
        """Return a guess with valid values in place of the zeros that an op's domain forbids."""
        for index in range(len(program.calls)):
            with contextlib.suppress(NoRule):
                program = self.op_domains.with_plain_values(CallView(program, index))
        return program

    @abc.abstractmethod
    def guesses(self, recording: Recording, was_raised: bool) -> Iterator[ProgramGuess]:
        """Yield Programs that may show the failure, the smallest first. `was_raised` says that it was an exception."""

    @abc.abstractmethod
    def whole_step(self, recording: Recording) -> Program:
        """Return the step that failed, as a measure of where the reduction started."""

    @abc.abstractmethod
    def graphs_without_data(self, graphs: dict[str, Any], coarsening: Coarsening) -> dict[str, Any]:
        """Return a recording's graphs without the constants that may be the user's data."""

    @abc.abstractmethod
    def smoke_test(self, on_gpu: bool) -> str:
        """Return the lines of one small convolution, which name the framework only by its own name."""

    @abc.abstractmethod
    def trivial_call(self) -> Call:
        """Return a call on the input `x` that any sound installation accepts."""

    @abc.abstractmethod
    def is_operation(self, call: Call, program: Program, libraries: Collection[str]) -> bool:
        """Say whether a call from a stranger's recording is a plain tensor operation, and so may be run."""

    @abc.abstractmethod
    def workarounds(self, program: Program, phase: str | None) -> Iterator[Workaround]:
        """Yield the changes that may steer this program away from a faulty kernel."""

    def render(self, program: Program, check_lines: CheckLines | None = None, observe: bool = False) -> Script:
        """Write the script. With `observe`, it reports the results of each call to the worker."""
        writer = self.writer(program, observe)
        script = writer.script(check_lines(writer) if check_lines else writer.plain_lines())
        return replace(script, preallocates=program.on_gpu and self.preallocates({**os.environ, **program.env}))

    def calls_of(self, event: Event, recording: Recording) -> Sequence[Call]:
        """Return the event's call, or those of the graph that it stands for."""
        return (event.call,)

    def trivial_program(self, on_gpu: bool, env: Mapping[str, str]) -> Program:
        x = Tensor((1,), device="cuda" if on_gpu else "cpu")
        return Program({"x": x}, (self.trivial_call(),), env=dict(env))

    def through_xla(self, program: Program) -> Program:
        """Return the program as one that XLA compiles, where that is a choice."""
        return program

    def preallocates(self, env: Mapping[str, str]) -> bool:
        """Say whether a process with these variables takes most of the GPU's memory at its first op."""
        return False

    def shape_only(self, program: Program) -> Script | None:
        """Return a script that checks the forward calls without running a kernel."""
        return None

    def on_cpu(self, program: Program) -> Program:
        return on_cpu(program)

    def with_defaults(self, program: Program) -> Program:
        """Spell out the sizes that the first call leaves at their defaults, so that they can be changed."""
        return program

    def writes_in_place(self, call: Call) -> bool:
        return False

    def offending_index(self, event: Event, recording: Recording) -> tuple[int, int] | None:
        """Return a recorded index that is out of range, and the number of items that it chooses among."""
        return None

    def remedies(self, program: Program) -> Iterator[list[Remedy]]:
        """Yield changes to the first call, each with its variants in the order in which to try them."""
        return iter(())

    def reference_for_remedies(self, program: Program) -> Script | None:
        """Return a script that prints the sample which a remedy's must agree with."""
        return None

    def holds_users_code(self, call: Call) -> bool:
        return False

    def builds_kernels(self, program: Program) -> bool:
        """Say whether a compiler writes source for this program and builds it, which a trial can be told to skip."""
        return False

    def stages(self, program: Program) -> list[tuple[str, Program]]:
        """Return the program as each stage of its compiler would end with it, by the stage's name and in order."""
        return []

    def attachments(self, program: Program, phase: str | None) -> dict[str, Script]:
        """Return files that maintainers ask for, each with the script that prints it."""
        return {}

    def libraries(self, program: Program) -> list[str]:
        """Return other installed packages whose own kernels the program calls."""
        return []

    def phase_in(self, program: Program, output: str) -> str | None:
        """Return the phase in which a trial failed, if its traceback tells."""
        return None
