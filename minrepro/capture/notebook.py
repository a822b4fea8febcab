"""Jupyter notebooks. `probe/notebook.py` runs one, and source reduction starts from its Python statements."""

from __future__ import annotations

import ast
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from minrepro.capture.command import Command
from minrepro.model.errors import UsageError
from minrepro.probe import layout


def _code_cells(path: Path) -> list[str]:
    try:
        notebook = json.loads(path.read_bytes())
        language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python")
        cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is not a Jupyter notebook of format 4.") from error
    if not str(language).lower().startswith("python"):
        raise UsageError(f"{path} is a notebook for {str(language)[:40]}, not for Python.")
    return cells


def _notebook_of(command: Command) -> Path | None:
    return command.script if command.script is not None and command.script.suffix == ".ipynb" else None


def runnable(command: Command) -> Command:
    """Return a command that runs a notebook in its own folder. Any other command comes back as it is."""
    if (path := _notebook_of(command)) is None:
        return command
    _code_cells(path)
    argv = (command.argv[0], layout.MAIN, "notebook", str(path.absolute()), *command.argv[2:])
    return replace(command, argv=argv, folder=path.absolute().parent)


class _WithoutMagics(ast.NodeTransformer):
    """A script has no shell, so only the magics that are plain Python in disguise stay."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | list[ast.stmt]:
        if not isinstance(node.value, ast.Call) or not ast.unparse(node).startswith("get_ipython()."):
            return node
        match [argument.value for argument in node.value.args if isinstance(argument, ast.Constant)]:
            case ["time", str(code)] | ["time" | "timeit" | "capture", _, str(code)]:
                return list(_statements(code)) or ast.Pass()
            case ["env", str(setting)] if len(parts := setting.replace("=", " ", 1).split(maxsplit=1)) == 2:
                return ast.parse(f"import os; os.environ[{parts[0]!r}] = {parts[1]!r}").body
        return ast.Pass()


def _statements(cell: str) -> Iterator[ast.stmt]:
    from IPython.core.inputtransformer2 import TransformerManager  # slow to import

    try:
        yield from _WithoutMagics().visit(ast.parse(TransformerManager().transform_cell(cell))).body
    except SyntaxError:  # in a cell after the one that failed
        return


def code_cells(command: Command) -> list[str]:
    """Return the cells of the notebook that a command runs, or nothing for any other command."""
    path = _notebook_of(command)
    return [] if path is None else _code_cells(path)


def cells_as_script(cells: Sequence[str]) -> str:
    """Return a script of the Python statements in a notebook's cells."""
    statements = ast.parse("display = print").body
    statements += [statement for cell in cells for statement in _statements(cell)]
    statements.sort(key=lambda statement: getattr(statement, "module", None) != "__future__")
    return "".join(f"{ast.unparse(statement)}\n" for statement in statements)
