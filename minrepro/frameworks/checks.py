"""What a framework must write for the failures that compare two ways of running the same calls."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import replace

from minrepro.frameworks.spelling import indented
from minrepro.frameworks.writer import Body, Writer
from minrepro.model.program import Region
from minrepro.model.tensor import Tensor
from minrepro.model.variant import Variant


class Checks(abc.ABC):
    """Writes scripts that time calls against a variant, or that compare compiled calls with uncompiled ones."""

    as_float64: str  # an expression about the tensor in the braces, on which `abs` and `.max()` work
    widened: str  # the same tensor in a dtype that rounds far less
    is_finite: str  # for each element
    magnitude = "np.abs(np.nan_to_num({})).max()"  # the largest, as a number
    comparable = "np.float64({})"  # the tensor as `close` takes it
    on_host = "np.float64({})"
    as_number = "{}.item()"  # of a tensor with one element
    # For trials. numpy has no floats below 16 bits, and subtracts no booleans.
    defines_as_array = (
        "def as_array(x):\n"
        "    x = np.asarray(x)\n"
        "    return x if x.dtype.kind == 'c' else x.astype(int if x.dtype.kind in 'biu' else float)"
    )
    # For the user's own code:
    arrays_in: str  # a list of the tensors in the nested value in the braces, each as a numpy array of float64
    seeding: tuple[str, ...] = ()
    uncompiled: tuple[str, ...]  # lines that leave in `want` what `run()` gives without the compiler
    on_cpu: tuple[str, ...] | None = None  # and on the CPU. None where the code itself must name the device.

    times_one_thread = False  # on the CPU
    least_seconds = 0.002  # of a timed call: well above the cost of a launch, and of waking a pool of threads

    @abc.abstractmethod
    def timed_lines(self, writer: Writer, variant: Variant) -> list[str]:
        """Return all that follows the imports, up to lines that set `slow_s` and `fast_s` to the two times."""

    @abc.abstractmethod
    def compiler(self, writer: Writer, region: Region) -> str | None:
        """Return a template for the compiled form of a function, if that is what the region does."""

    def close(self, got: str, want: str, tolerance: str = "0") -> str:
        """Return the assertion that the framework's own tests make of two tensors."""
        return f"np.testing.assert_allclose({got}, {want}, rtol=0, atol={tolerance})"

    def tolerated(self, share: float, reference: str) -> str:
        """Return the largest difference that does not count, as an expression about the reference."""
        return f"{share} * (1 + {self.magnitude.format(reference)})" if share else "0"

    def results(self, writer: Writer, body: Body) -> list[str]:
        """Return the lines that return what is compared, given a list of the results in `out`."""
        return ["return out"]

    def written_inputs(self, writer: Writer) -> list[str]:
        """Return the inputs that the calls change in place. They are results too, and may be the only wrong ones."""
        return []

    def before_call(self, body: Body) -> list[str]:
        return []

    def compared_lines(self, writer: Writer, test: list[str], has_reference: bool) -> list[str]:
        """Return the script that runs `test` on each pair of `got` and `want`, and on `exact` if it has a reference.

        Each run makes its own inputs, since the calls may write to them.
        """
        found: list[tuple[str, Body]] = []
        written_inputs = self.written_inputs(writer)

        def intercept(region: Region, body: Body, lines: list[str]) -> str | None:
            written = [writer.text.get(name) for name in written_inputs]
            body = replace(body, returns=[*body.returns, *(name for name in body.parameters if name in written)])
            if found or not body.returns or (compiler := self.compiler(writer, region)) is None:
                return None
            found.append((compiler, body))
            lines += self.before_call(body)
            call = f"f({', '.join(map(self._argument(has_reference), body.parameters, body.operands))})"
            return f"out = {call}" if len(body.returns) > 1 else f"out = [{call}]"

        for name in ("f", "out"):
            writer.new_name(name)
        writer.intercept = intercept
        work = [*writer.seed_lines(), *writer.input_lines(), *writer.call_lines()]
        if not found:
            return [*writer.setting_lines(), *work]
        compiler, body = found[0]
        work += self.results(writer, body)
        if work[-1] == "return out" and work[-2].startswith("out = "):
            work[-2:] = [work[-2].replace("out = ", "return ", 1)]
        runs = [
            f"run({compiler.format('f')})",
            "run(f)",
            *([f"run(f, lambda x: {self.widened.format('x')})"] if has_reference else []),
        ]
        names = ", ".join(("got", "want", "exact")[: len(runs)])
        return [
            *writer.setting_lines(),
            "",
            f"def f({', '.join(body.parameters)}):",
            *indented([*body.lines, f"return {body.bare_returned}"]),
            "",
            "def run(f, cast=lambda x: x):" if has_reference else "def run(f):",
            *indented(work),
            "",
            f"for {names} in zip({', '.join(runs)}):",
            *indented(test),
        ]

    @staticmethod
    def _argument(has_reference: bool) -> Callable[[str, Tensor], str]:
        return lambda name, tensor: f"cast({name})" if has_reference and tensor.is_float else name
