"""`minrepro from-log`."""

from __future__ import annotations

from typing import Any

import click

from minrepro.cli.common import BadInput
from minrepro.cli.options import reduction_options
from minrepro.model.errors import UsageError
from minrepro.model.messages import printable


def _read(file: str) -> str:
    """Read the log before signals are taken over, so that Ctrl-C ends a wait for standard input."""
    from minrepro.logs.paste import read_text

    name = "Standard input" if file == "-" else printable(file)
    try:
        with click.open_file(file, "rb") as stream:
            return read_text(stream, name)
    except OSError as error:
        raise BadInput(f"Cannot read {name}: {error.strerror}.") from error
    except UsageError as error:
        raise BadInput(str(error)) from error
    except KeyboardInterrupt as error:
        raise click.exceptions.Exit(130) from error


@click.command("from-log", epilog="Example: gh issue view 1234 | minrepro from-log --no-run -")
@click.argument("file", metavar="FILE|-", type=click.Path(allow_dash=True, readable=False))
@click.option("--no-run", is_flag=True, help="Only write the script and the report. Needs no framework or GPU.")
@reduction_options
@click.pass_context
def from_log(ctx: click.Context, /, file: str, no_run: bool, **values: Any) -> None:
    """Rebuild the failing convolutions from a pasted log, and reduce them if there is a GPU.

    Reads XLA, TensorFlow, PyTorch and cuDNN logs. Also writes reply.md, which asks the reporter for what is missing.
    """
    from minrepro.cli.terminal import report_on
    from minrepro.commands.from_log import from_log as rebuild

    text = _read(file)
    if values["ray"] is not None:
        raise BadInput("--ray works with run and reduce. A log is rebuilt on this machine.")
    result = report_on(
        lambda options, progress, budget: rebuild(text, options, progress, budget, run=not no_run), values
    )
    ctx.exit(result.report.exit_code)
