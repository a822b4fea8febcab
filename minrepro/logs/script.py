"""One script for all the operations of a log, with what was assumed or left out in comments."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from minrepro.frameworks.base import Framework
from minrepro.logs.operation import Operation
from minrepro.model.program import Program
from minrepro.model.script import Script

_WIDTH = 110


def comment(text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent="# ", subsequent_indent="# ") + "\n"


def programs_of(operation: Operation, framework: Framework) -> list[Program]:
    """What XLA has compiled for the reporter must go through XLA again."""
    programs = operation.programs(framework.name)
    return [framework.through_xla(program) for program in programs] if operation.framework == "jax" else programs


def whole_script(framework: Framework, operations: Sequence[Operation]) -> Script:
    imports: set[str] = set()
    sections = []
    for number, operation in enumerate(operations, 1):
        lines = framework.render(programs_of(operation, framework)[0]).source.splitlines()
        own = {line for line in lines if line.startswith(("import ", "from "))}
        imports |= own
        section = comment(f"Operation {number} of {len(operations)}") if len(operations) > 1 else ""
        section += comment(f"Not in the log, so assumed: {operation.assumptions}") if operation.assumptions else ""
        if lost := operation.not_rebuilt(framework.name):
            section += comment(f"In the log, but not rebuilt: {', '.join(lost)}")
        sections.append(section + "\n".join(line for line in lines if line not in own).strip())
    ordered = sorted(imports, key=lambda line: (line.startswith("from "), line))
    return Script(framework.name, "\n\n".join(["\n".join(ordered), *sections]) + "\n")
