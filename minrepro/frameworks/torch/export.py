"""Calls under `torch.export`. The axes that their inputs mark as dynamic are all one `Dim`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.call_view import CallView
from minrepro.frameworks.domains import Departure
from minrepro.frameworks.spelling import indented, tuple_text
from minrepro.frameworks.writer import Body, Writer
from minrepro.model.program import Program, Region
from minrepro.model.variant import Variant

KIND = "export"
_AUTO = "auto"  # an option of the region: the sizes are open as far as the calls allow. Its others are the Dim's.


def is_exported(program: Program) -> bool:
    return any(region.kind == KIND for region in program.regions)


def exported(writer: Writer, region: Region, body: Body, lines: list[str]) -> str:
    model = writer.new_name("Model")
    forward = [f"def forward({', '.join(['self', *body.parameters])}):", *indented(body.statements)]
    lines += ["", f"class {model}(torch.nn.Module):", *indented(forward), ""]
    arguments = [f"{model}()", tuple_text(body.parameters)]
    if any(tensor.dynamic for tensor in body.operands):
        size = writer.new_name("n")
        dim = "torch.export.Dim.AUTO" if region.get(_AUTO) else f'torch.export.Dim("n"{writer.options_text(region)})'
        lines.append(f"{size} = {dim}")
        shapes = ("{" + ", ".join(f"{axis}: {size}" for axis in tensor.dynamic) + "}" for tensor in body.operands)
        arguments.append(f"dynamic_shapes={tuple_text(shapes)}")
    return f"torch.export.export({', '.join(arguments)})"


def departures(view: CallView) -> Iterator[Departure]:
    """Each of these makes an open size a constant, in the same words as any other cause does."""
    if not any(region.kind == KIND for region in view.call.regions):
        return
    inputs = view.program.inputs.values()
    open_sizes = {tensor.shape[axis] for tensor in inputs for axis in tensor.dynamic if axis < tensor.rank}
    if any(size < 2 for size in open_sizes):
        yield Departure("the example of an open size is below 2", is_misuse=False)
    if any(size in open_sizes for t in inputs for axis, size in enumerate(t.shape) if axis not in t.dynamic):
        yield Departure("a fixed size is equal to an open one", is_misuse=False)


FIXED_SIZES = Variant(
    name="with fixed sizes",
    advice="export for fixed sizes",
    applies=lambda program: is_exported(program) and any(tensor.dynamic for tensor in program.inputs.values()),
    rewrite=lambda program: program.map_inputs(lambda tensor: replace(tensor, dynamic=())),
    is_same_call=False,
)
