"""All that a pasted log says."""

from __future__ import annotations

from dataclasses import dataclass, replace

from minrepro.logs import cudnn_api, cudnn_frontend, pytorch, tensorflow, xla
from minrepro.logs.environment import environment_findings, versions
from minrepro.logs.failures import find_failure
from minrepro.logs.limits import MAX_OPERATIONS
from minrepro.logs.operation import Operation
from minrepro.logs.paste import tidied
from minrepro.model.errors import UsageError
from minrepro.model.failure import Failure
from minrepro.model.report import Note

# A framework's own text comes before cuDNN's, which does not tell who called it.
_FORMATS = (xla.read, tensorflow.read, pytorch.read, cudnn_api.read, cudnn_frontend.read)


@dataclass(frozen=True)
class Log:
    """The operations, the failure and the versions of one paste."""

    operations: tuple[Operation, ...]
    failure: Failure | None
    environment: dict[str, str]
    findings: tuple[Note, ...]


def _operations(packed: str) -> tuple[Operation, ...]:
    """Return each operation once. One that only repeats a part of another is a copy that was cut off."""
    seen: set[Operation] = set()
    by_facts: dict[frozenset[tuple[str, object]], Operation] = {}
    for operation in (operation for read in _FORMATS for operation in read(packed)):
        if operation in seen:
            continue
        seen.add(operation)
        operation = operation.sound()
        facts = frozenset(item for item in operation.described().items() if item[1] is not None)
        if operation.framework == "jax" or (operation.rank or 0) <= 3:
            by_facts.setdefault(facts, operation)
        if len(by_facts) > MAX_OPERATIONS:
            raise UsageError(
                f"The log has more than the limit of {MAX_OPERATIONS:,} distinct operations. "
                "Pass only the part around the error."
            )
    return tuple(op for facts, op in by_facts.items() if not (op.missing and any(facts < other for other in by_facts)))


def read_log(text: str) -> Log:
    paste = tidied(text)
    operations = _operations(paste.packed)
    if "FINDwasunabletofindanengine" in paste.packed:  # PyTorch says GET without the benchmark
        operations = tuple(replace(op, settings={**op.settings, "cudnn.benchmark": True}) for op in operations)
    return Log(operations, find_failure(paste), versions(paste), environment_findings(paste))
