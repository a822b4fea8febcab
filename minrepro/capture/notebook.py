"""A Jupyter notebook's code cells as a script."""

from __future__ import annotations

import ast
import json
import re
from dataclasses import replace
from pathlib import Path

from minrepro.capture.command import Command
from minrepro.model.errors import UsageError

_RUNS_ITS_BODY = re.compile(r"%%(time|timeit|capture)\b")
_ENVIRONMENT = re.compile(r"%env\s+(\w+)[= ]\s*(.*)")
_MAGIC = re.compile(r"(\s*)(?:\w+\s*=\s*)?[%!].*|(\s*)[\w.]+\?{1,2}\s*")


def _line(line: str) -> str:
    """Shell escapes and magics are left out, since they install and download. Two are plain Python in disguise."""
    if variable := _ENVIRONMENT.fullmatch(line):
        return f"__import__('os').environ[{variable.group(1)!r}] = {variable.group(2)!r}"
    if timed := re.fullmatch(r"(\s*)%time\s+(.*)", line):
        return timed.group(1) + timed.group(2)
    magic = _MAGIC.fullmatch(line)
    return f"{magic.group(1) or ''}pass" if magic else line


def _cell(source: str) -> str:
    if source.lstrip().startswith("%%"):
        first, _, body = source.lstrip().partition("\n")
        return _cell(body) if _RUNS_ITS_BODY.match(first) else ""
    try:
        ast.parse(source)
    except SyntaxError:
        return "\n".join(map(_line, source.splitlines()))
    return source


def as_script(command: Command, scratch: Path) -> Command:
    """Return a command that runs a notebook's cells as a script. Any other command comes back as it is."""
    path = command.script
    if path is None or path.suffix != ".ipynb":
        return command
    try:
        cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
        code = [_cell("".join(cell["source"])) for cell in cells]
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{path} is not a Jupyter notebook of format 4.") from error
    script = scratch / f"{path.stem}.py"
    prologue = f"import sys; sys.path[0] = {str(path.resolve().parent)!r}; display = print"
    script.write_text("\n".join([prologue, *code]) + "\n", encoding="utf-8")
    return replace(command, argv=(command.argv[0], str(script), *command.argv[2:]), script=script)
