"""How a script spells what stands around calls: autocast, torch.compile, a checkpoint, DDP, a graph capture."""

from __future__ import annotations

from dataclasses import replace

from minrepro.frameworks.torch import export
from minrepro.frameworks.transforms import Transform, Transforms
from minrepro.frameworks.writer import Body, Writer
from minrepro.model.literals import Symbol, Value
from minrepro.model.program import Arg, Program, Region

TWICE = "twice"  # an option of a compile region: what follows it uses the results of the first of two calls
WEIGHTS = "weights"  # an option of a DDP region: those that the model has beside the ones that its calls use
SAVES = "saves"  # an option of a selective checkpoint: the aten ops whose results it keeps
REPEAT = Region("repeat")
HEADERS = {
    "no_grad": "with torch.no_grad()",
    "inference_mode": "with torch.inference_mode()",
    "cuda_graph": "with torch.cuda.graph(torch.cuda.CUDAGraph())",
    "stream": "with torch.cuda.stream(torch.cuda.Stream())",
    "meta": 'with torch.device("meta")',
    "repeat": "for _ in range(2)",
}
TRANSFORMS = Transforms(
    {
        "vmap": Transform("torch.vmap({f}{options})({batches})"),
        "grad": Transform(
            "torch.func.grad({f}{argnums})({operands})", differentiates=True, takes_all=True, takes_scalar=True
        ),
        "jvp": Transform("torch.func.jvp({f}, {tuple}, {tuple})[1]", differentiates=True),
        "functionalize": Transform("torch.func.functionalize({f})({operands})", takes_all=True),
    },
    stack="torch.stack",
)
# The calls inside these have the shapes that they have without them, and nothing can be observed there.
OPAQUE = ("compile", "checkpoint", "ddp", "cuda_graph", "stream", "repeat", export.KIND, *TRANSFORMS.by_kind)
GROUP_OF_ONE = 'dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)'


def with_options(program: Program, kind: str, **options: Value) -> Program:
    """Set options of each region of one kind. None takes one away."""

    def changed(region: Region) -> Region:
        merged = {**{option.name or "": option.value for option in region.options}, **options}
        given = tuple(Arg.option(name, value) for name, value in merged.items() if value is not None)
        return replace(region, options=given) if region.kind == kind else region

    return program.with_calls(replace(call, regions=tuple(map(changed, call.regions))) for call in program.calls)


def with_compile_options(program: Program, **options: Value) -> Program:
    return with_options(program, "compile", **options)


def transforms_in(program: Program) -> list[Region]:
    return [region for region in program.regions if region.kind in TRANSFORMS.by_kind]


def dynamic_marks(body: Body) -> list[str]:
    marked = ((name, axis) for name, t in zip(body.parameters, body.operands) for axis in t.dynamic if axis < t.rank)
    return [f"torch._dynamo.maybe_mark_dynamic({name}, {axis})" for name, axis in marked]


def _compiled(writer: Writer, region: Region, body: Body, lines: list[str]) -> str:
    """A function that is called again is compiled once, before any loop."""
    arguments = ", ".join(body.parameters)
    lines += dynamic_marks(body)
    is_called_again = bool(region.get(TWICE)) or REPEAT in writer.program.regions
    function = writer.function(
        body.parameters, body.lines, body.returned, writer.definitions if is_called_again else lines
    )
    compiled = f"torch.compile({function}{writer.options_text(region, TWICE)})"
    call = f"{writer.defined('compiled', compiled) if is_called_again else compiled}({arguments})"
    return f"({call}, {call})[0]" if region.get(TWICE) else call


def _checkpointed(writer: Writer, region: Region, body: Body, lines: list[str]) -> str:
    """A second body is what runs when the checkpoint recomputes."""
    if body.others:
        runs = writer.new_name("runs")
        functions = [writer.function([], each.lines, each.returned, lines) for each in (body, *body.others)]
        lines.append(f"{runs} = [{', '.join(functions)}]")
        arguments = [f"lambda: {runs}.pop(0)()"]
    else:
        arguments = [writer.function(body.parameters, body.lines, body.returned, lines), *body.parameters]
    options = [f"use_reentrant={bool(region.get('reentrant'))}"]
    if isinstance(saves := region.get(SAVES), tuple):
        ops = ", ".join(Symbol(f"torch.ops.aten.{name}").name for name in saves)
        options.append(f"context_fn=lambda: create_selective_checkpoint_contexts([{ops}])")
    return f"checkpoint({', '.join([*arguments, *options])})"


def _data_parallel(writer: Writer, region: Region, body: Body) -> str:
    """The model is made once, before any loop. Its weights are the inputs that take a gradient."""
    inputs = {writer.text.get(name) for name, tensor in writer.program.inputs.items() if tensor.requires_grad}
    weights = list(dict.fromkeys(name for name in body.parameters if name in inputs))
    weights += [writer.text[name] for name in region.operands if writer.text[name] not in weights]
    others = [name for name in body.parameters if name not in inputs]
    setup, module, model = writer.definitions, writer.new_name("net"), writer.new_name("model")
    setup += [] if GROUP_OF_ONE in setup else [GROUP_OF_ONE]
    function = writer.function([*others, *weights], body.lines, body.returned, setup)
    function = function if function.isidentifier() else f"({function})"
    setup += [
        f"{module} = torch.nn.Module()",
        f"{module}.weights = torch.nn.ParameterList([{', '.join(weights)}])",
        f"{module}.forward = lambda *inputs: {function}(*inputs, *{module}.weights)",
        f"{model} = torch.nn.parallel.DistributedDataParallel({module}{writer.options_text(region, WEIGHTS)})",
    ]
    return f"{model}({', '.join(others)})"


def applied(writer: Writer, region: Region, body: Body, lines: list[str]) -> str:
    if region.kind in TRANSFORMS.by_kind:
        return TRANSFORMS.applied(writer, region, body, lines)
    if region.kind == "ddp":
        return _data_parallel(writer, region, body)
    if region.kind == export.KIND:
        return export.exported(writer, region, body, lines)
    return (_checkpointed if region.kind == "checkpoint" else _compiled)(writer, region, body, lines)
