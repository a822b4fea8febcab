"""test_repro.py: the failing call and its passing neighbour against a reference, in the style of upstream's tests."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from minrepro.engine.deliver import Wrapping
from minrepro.engine.trials import FULL_RUN_S
from minrepro.explain.below.subject import Addition, Verified
from minrepro.frameworks.spelling import indented
from minrepro.frameworks.upstream import UpstreamStyle
from minrepro.frameworks.writer import Writer
from minrepro.model.program import Program
from minrepro.model.report import Note
from minrepro.model.script import Script
from minrepro.model.tensor import Values
from minrepro.probe.verdicts import tolerance_for
from minrepro.reduce.program.axes import all_size_parameters
from minrepro.symptoms.two_sides import has_short_floats
from minrepro.trials.outcome import Isolation, Outcome

TEST = "test_repro.py"
_SIZES_TRIED = 3
_REFERENCES_TRIED = 2
_LEAST_LARGE_BYTES = 1 << 30
_INSISTS_ON_GPU = re.compile(r'assert .*"this script needs a GPU"')


@dataclass(frozen=True)
class _Reference:
    """A sound way to compute the same: another Program, or the same one inside a context."""

    words: str
    program: Program
    context: str | None = None


def _references(program: Program, case: Verified, style: UpstreamStyle) -> Iterator[_Reference]:
    """Yield the ways that leave no setting behind for the tests that follow."""
    framework = case.framework
    if case.programs.other_devices(program):
        on_cpu = replace(framework.on_cpu(program), settings=program.settings)
        yield _Reference("on the CPU", on_cpu, style.on_cpu)
    for variant in framework.variants(program):
        changed = variant.applied(program)
        if variant.keeps_result and variant.context is not None:
            yield _Reference(variant.name, program, variant.context)
        elif (
            variant.keeps_result
            and changed != program
            and (changed.settings, changed.env) == (program.settings, program.env)
        ):
            yield _Reference(variant.name, changed)


def _neighbour(program: Program, case: Verified) -> tuple[str, Program] | None:
    """Return the name of a size, and the program with it one smaller, if that passes."""
    if any(tensor.values.data for tensor in program.inputs.values()):  # the folder has values for one size only
        return None
    parameters = next(all_size_parameters(program, case.framework))
    loose = [(name, size) for name, size in parameters.sizes.items() if size > parameters.floor(name)]
    for name, size in sorted(loose, key=lambda item: -item[1])[:_SIZES_TRIED]:
        smaller = parameters.build({**parameters.sizes, name: size - 1})
        if smaller is not None and case.oracle.observation(smaller).passed:
            return f"{name} at {size - 1}", smaller
    return None


class _Tests:
    """Writes the file for one Program in one style."""

    def __init__(self, program: Program, case: Verified, style: UpstreamStyle) -> None:
        self._program = program
        self._case = case
        self._style = style
        self._op = re.sub(r"\W+", "_", (case.report.failure and case.report.failure.op) or "call").strip("_")
        self._neighbour = _neighbour(program, case)

    def _function(self, name: str, writer: Writer, context: str | None = None) -> list[str]:
        writer.draws_with_numpy = True  # so that the reference gets the same values on any device
        work, values = writer.value_lines()
        body = [*(line for line in work if not _INSISTS_ON_GPU.match(line)), f"return [{', '.join(values)}]"]
        return [f"def {name}():", *indented([f"{context}:", *indented(body)] if context else body), ""]

    def _method(self, name: str, tested: _Reference, reference: _Reference, writer: Writer) -> list[str]:
        framework, style = self._case.framework, self._style
        checks, program = framework.checks, self._program
        ours, theirs = (framework.writer(replace(each.program, check=None)) for each in (tested, reference))
        body = [*self._function("run", ours, tested.context), *self._function("reference", theirs, reference.context)]
        writer.files.update(ours.files)
        writer.imports = (*writer.imports, *ours.imports)
        tolerance = checks.tolerated(tolerance_for(has_short_floats(program)), "want")
        comparison = [f"got, want = {checks.on_host.format('got')}, {checks.on_host.format('want')}"]
        body += [
            "for got, want in zip(run(), reference()):",
            *indented([*comparison, checks.close("got", "want", tolerance)]),
        ]
        decorators = list(style.on_gpu) if program.on_gpu else []
        if program.on_gpu and style.large and program.device_bytes > _LEAST_LARGE_BYTES:
            decorators.append(style.large.format(gigabytes=-(-4 * program.device_bytes >> 30)))
        return [
            *decorators,
            f"def {name}(self):",
            *indented([f"# {tested.words} The reference runs {reference.words}.", *body]),
            "",
        ]

    def script(self, position: int, is_control: bool = False) -> Script | None:
        """Return the file with the reference at this position. As a control, it tests that reference against itself."""
        program, style = self._program, self._style
        references = list(_references(program, self._case, style))
        # One that is not compiled tells more about a compiler, and takes a fraction of the time.
        references.sort(key=lambda each: self._case.framework.builds_kernels(each.program))
        reference = next(iter(references[position:]), None)
        if reference is None:
            return None

        def lines(writer: Writer) -> list[str]:
            writer.imports = (*(("", line) for line in style.imports if line.startswith("import ")), *writer.imports)
            methods = []
            if self._neighbour is not None:  # its name sorts first, since the failure may take the process with it
                size, smaller = self._neighbour
                for same in (each for each in _references(smaller, self._case, style) if each.words == reference.words):
                    passing = _Reference(f"This passes, with {size}.", smaller)
                    methods += self._method(f"test_{self._op}_neighbour", passing, same, writer)
                    break
            tested = replace(reference if is_control else _Reference("", program), words="This fails.")
            methods += self._method(f"test_{self._op}_regression", tested, reference, writer)
            writer.imports = (*writer.imports, *(("", line) for line in style.imports))
            heading = f"class Test{self._op.title().replace('_', '')}({style.base}):"
            return [*style.of_class, heading, *indented(methods), 'if __name__ == "__main__":', *indented([style.main])]

        return self._case.framework.render(program, lines)


def _has(modules: tuple[str, ...], case: Verified) -> bool:
    source = f"from importlib.util import find_spec\nassert all(map(find_spec, {modules!r}))\n"
    script = Script(case.framework.name, source, case.reduced.env)
    return not modules or case.oracle.trials.run(script, Isolation.WARM).passed


def _on_telling_values(case: Verified) -> Program:
    """Return the script's calls on random floats, if they fail on those. Zeros would agree with any reference."""
    reduced = case.reduced
    varied = reduced.map_inputs(
        lambda tensor: (
            replace(tensor, values=Values("normal"))
            if tensor.is_float and tensor.values.kind in ("zeros", "ones")
            else tensor
        )
    )
    return varied if case.programs.admits(varied) and case.oracle.observation(varied).same else reduced


def _fails_rightly(outcome: Outcome, case: Verified) -> bool:
    symptom = case.oracle.symptom
    has_asserted = symptom.checks_values and any(each.type == "AssertionError" for each in outcome.failures)
    return has_asserted or symptom.shown_by(outcome) is not None


def write_test(case: Verified, wrapping: Wrapping) -> Addition:
    cause, reduced, trials = case.report.cause, case.reduced, case.oracle.trials
    is_plain = not reduced.world_size and reduced.free_bytes is None and not case.oracle.symptom.is_about_time
    if cause is None or cause.kind != "library" or not is_plain or not case.is_steady:
        return Addition()
    program = case.framework.with_gradient_call(_on_telling_values(case))
    style = next(each for each in case.framework.test_styles if _has(each.needs, case))
    tests = _Tests(program, case, style)
    for position in range(_REFERENCES_TRIED):
        test, control = tests.script(position), tests.script(position, is_control=True)
        if test is None or control is None or wrapping.changes_code(test):
            break
        failing, passing = trials.threads.map(
            lambda each: trials.run(each, Isolation.COLD, FULL_RUN_S), (test, control)
        )
        if passing.passed and _fails_rightly(failing, case):
            note = Note(f"A regression test for upstream, which fails here: {TEST}", "attached")
            return Addition(findings=(note,), files={TEST: test.source})
    return Addition()
