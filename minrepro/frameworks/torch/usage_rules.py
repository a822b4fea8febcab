"""The rules of autograd, DDP, checkpoints and CUDA graphs."""

from __future__ import annotations

from minrepro.frameworks.torch.calls import writes_in_place
from minrepro.frameworks.torch.regions import TWICE
from minrepro.frameworks.usage_rules import UsageRule
from minrepro.model.program import Program


def _overwrites_what_autograd_needs(program: Program) -> bool:
    has_gradients = any(tensor.requires_grad for tensor in program.tensors.values())
    return has_gradients and any(map(writes_in_place, program.calls))


def _goes_backward_twice(program: Program) -> bool:
    sinks = [call for call in program.calls if call.sink]
    return any(not call.get("retain_graph") and not call.get("create_graph") for call in sinks[:-1])


def _has_no_graph(program: Program) -> bool:
    sources = (program.tensors[call.operands[0]] for call in program.calls if call.sink)
    return any(not tensor.requires_grad for tensor in sources)


def _leaves_out_a_weight(program: Program) -> bool:
    return any(region.kind == "ddp" and not region.get("find_unused_parameters") for region in program.regions)


def _mixes_dtensors(program: Program) -> bool:
    return len({bool(tensor.placements) for tensor in program.inputs.values()}) > 1


RULES = (
    UsageRule("writes in place to a tensor that autograd needs", r"in-?place", _overwrites_what_autograd_needs),
    UsageRule("goes backward through a graph that an earlier pass has freed", r"retain_graph", _goes_backward_twice),
    UsageRule("asks for the gradient of a tensor that has no graph", r"requires?[ _]grad", _has_no_graph),
    UsageRule("gives a weight no gradient, and DDP waits for each", r"find_unused_parameters", _leaves_out_a_weight),
    UsageRule(
        "makes other calls when its checkpoint recomputes", r"recomput", lambda p: any(r.body for r in p.regions)
    ),
    UsageRule(
        "reads a result of a CUDA graph after its next run",
        r"CUDAGraph",
        lambda p: any(r.get(TWICE) for r in p.regions),
    ),
    UsageRule(
        "makes a call that a CUDA graph cannot capture",
        r"captur",
        lambda p: any(r.kind == "cuda_graph" for r in p.regions),
    ),
    UsageRule("gives one call a DTensor and a plain tensor", r"DTensor", _mixes_dtensors),
)
