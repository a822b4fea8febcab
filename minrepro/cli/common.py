"""What the commands share: how bad input and interruptions end them."""

from __future__ import annotations

import contextlib
import math
import signal
import sys
from collections.abc import Iterator

import click

from minrepro.model.budget import Budget
from minrepro.model.errors import Stopped, UsageError
from minrepro.model.messages import printable

python_option = click.option("--python", metavar="EXE", help="The interpreter that has the framework [the active one].")
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


class BadInput(click.ClickException):
    """Ends the command with one message and exit status 2."""

    exit_code = 2


def confirm(question: str, otherwise: str, yes: bool) -> None:
    if not yes and not sys.stdin.isatty():
        raise UsageError(f"{otherwise} Without a terminal to ask on, add --yes.")
    if not yes:
        click.confirm(printable(question), abort=True, err=True)


@contextlib.contextmanager
def reporting_bad_input() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise BadInput(printable(str(error))) from error


@contextlib.contextmanager
def interruptible(seconds: float = math.inf) -> Iterator[Budget]:
    """Ctrl-C and SIGTERM end the budget, so that the command can still write what it has."""
    from minrepro.capture.signals import STOPS, ignored_at_start

    budget = Budget(seconds)
    under_nohup = ignored_at_start() & {signal.SIGHUP}
    numbers = [number for number in STOPS if number not in under_nohup]
    previous = [signal.signal(number, lambda *_: budget.interrupt()) for number in numbers]
    try:
        with reporting_bad_input():
            yield budget
    except Stopped as error:
        raise click.exceptions.Exit(130) from error
    finally:
        for number, handler in zip(numbers, previous):
            signal.signal(number, handler)
