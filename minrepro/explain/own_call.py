"""The user's own call, at its own size, with no more around it than the reduction has shown that it needs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from minrepro.engine.oracle import Oracle
from minrepro.frameworks.families import family_of
from minrepro.model.literals import Symbol
from minrepro.model.program import Program
from minrepro.model.tensor import Values
from minrepro.reduce.program.calls import alone_in_context
from minrepro.reduce.program.tensors import retyped


def _plainer(program: Program, reduced: Program) -> Iterator[Program]:
    program = program.map_inputs(lambda t: replace(t, values=Values()) if t.values.data and t.is_float else t)
    needed = {region.kind for region in reduced.regions}
    plain = replace(program, settings=reduced.settings, env=reduced.env)
    for region in (region for region in program.regions if region.kind not in needed):
        if isinstance(dtype := region.get("dtype"), Symbol):
            plain = retyped(plain, "float32", dtype.name.rpartition(".")[2])
        plain = plain.without_regions(region)
    yield plain.map_inputs(lambda tensor: replace(tensor, strides=None)) if _is_dense(reduced) else plain
    yield plain
    yield program


def _is_dense(program: Program) -> bool:
    return all(tensor.strides is None for tensor in program.inputs.values())


def own_call(first: Program, reduced: Program, oracle: Oracle[Program]) -> Program | None:
    """Return None if the failure takes more than one op, or particular values, or if it is not the same every time."""
    ops = [call for call in reduced.calls if not call.sink]
    has_values = any(tensor.values.kind not in ("zeros", "ones") for tensor in reduced.inputs.values())
    is_plain = oracle.symptom.has_plain_call
    if len(ops) != 1 or has_values or not is_plain or oracle.evidence.runs > 1 or reduced.free_bytes is not None:
        return None
    same = [index for index, call in enumerate(first.calls) if not call.sink and family_of(call) == family_of(ops[0])]
    same.sort(key=lambda index: first.calls[index].location != ops[0].location)
    is_alone = sum(not call.sink for call in first.calls) == 1
    candidates = [first] if is_alone else [each for index in same[:3] for each in alone_in_context(first, index)]
    for candidate in candidates:
        if candidate.calls[0].operands and candidate.calls[0].operands[0] in candidate.inputs:
            for program in _plainer(candidate, reduced):
                if oracle.observation(program).same:
                    return program
    return None
