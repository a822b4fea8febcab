"""Progress on standard error, and the result on standard output."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import click
from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from minrepro.cli.blocks import closing_blocks, main_blocks
from minrepro.cli.common import interruptible
from minrepro.commands.options import Options
from minrepro.commands.result import Result
from minrepro.model.budget import Budget
from minrepro.model.messages import printable
from minrepro.model.plurals import counted
from minrepro.model.progress import Progress
from minrepro.model.report import Report, Size
from minrepro.report.folder import REPORT

_PLAIN_INTERVAL_S = 15.0


class Terminal(Progress):
    """One line that updates on a terminal, and plain lines elsewhere. Silent while the user's script runs."""

    def __init__(self, verbose: bool = False, quiet: bool = False, shows_result: bool = True) -> None:
        self._verbose = self._shows_passes = verbose
        self._shows_result = shows_result
        self._shown: set[str] = set()
        self._output = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._console = Console(stderr=True, quiet=quiet, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._live: Live | None = None
        self._started = self._printed_at = time.monotonic()
        self._phase = self._size = ""
        self._trials = 0

    def __enter__(self) -> Terminal:
        return self

    def __exit__(self, *_: object) -> None:
        self._verbose, self._phase = False, ""
        self._stop_live()

    def _stop_live(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None

    def _status(self) -> Text:
        facts = filter(None, (self._size, counted(self._trials, "trial"), f"{time.monotonic() - self._started:.0f} s"))
        return Text.assemble((f"minrepro: {self._phase}", "bold"), f" ({', '.join(facts)})")

    def _print_status(self) -> None:
        self._printed_at = time.monotonic()
        self._console.print(self._status())

    def phase(self, name: str) -> None:
        changed, self._phase = name != self._phase, name
        if not name:
            self._stop_live()
        elif not sys.stderr.isatty():
            if changed:
                self._print_status()
        elif self._live is None:
            self._live = Live(console=self._console, get_renderable=self._status, transient=True, redirect_stdout=False)
            self._live.start()

    def size(self, size: Size) -> None:
        calls = f"{counted(size.ops, 'call')}, {counted(size.elements, 'element')}"
        self._size = calls if size.lines is None else counted(size.lines, "line")

    def trial(self, summary: str) -> None:
        self._trials += 1
        if self._verbose:
            self.notice(f"trial {self._trials}: {summary[:160]}")
        if self._phase and self._live is None and time.monotonic() > self._printed_at + _PLAIN_INTERVAL_S:
            self._print_status()

    def _show(self, blocks: Iterable[str]) -> None:
        """Print those blocks of the result that have not been printed yet."""
        for block in blocks:
            if block not in self._shown:
                self._shown.add(block)
                self._stop_live()
                self._output.print(printable(block))

    def established(self, source: str, report: Report) -> None:
        if self._shows_result:
            self._show([f"\n{source}", *main_blocks(report)])
            self.phase(self._phase)

    def notice(self, text: str) -> None:
        self._console.print(f"minrepro: {printable(text)}")

    def confirm(self, question: str) -> bool:
        self._stop_live()
        return sys.stdin.isatty() and sys.stderr.isatty() and click.confirm(question, err=True)

    def passes(self, report: Report) -> None:
        if self._shows_passes and report.passes:
            table = Table(
                "Pass", *(Column(name, justify="right") for name in ("Trials", "Successes", "Seconds")), box=None
            )
            for count in report.passes:
                table.add_row(count.name, str(count.trials), str(count.successes), f"{count.seconds:.2f}")
            self._console.print(table)

    def summary(self, result: Result) -> None:
        report = result.report
        if result.source is not None:
            self._show([f"\n{result.source}"])
        self._show(main_blocks(report))
        self._show(closing_blocks(report, with_details=self._shows_passes))
        before, after = report.original, report.reduced
        sizes = f"{before.ops:,} -> {counted(after.ops, 'call')}, "
        sizes += f"{before.elements:,} -> {counted(after.elements, 'element')}, "
        sizes = f"{before.lines:,} -> {after.lines:,} lines, " if before.lines else sizes
        effort = f"{sizes if result.source else ''}{counted(report.trials, 'trial')}, {report.seconds:.1f} s"
        style = "bold green" if report.exit_code == 0 else "bold yellow"
        self._output.print(Text.assemble((report.verdict, style), f" ({effort}): {printable(str(result.folder))}"))


def report_on(work: Callable[[Options, Progress, Budget], Result], values: Mapping[str, Any]) -> Result:
    """Run a reduction with the command line's options, show its progress and print its result."""
    chosen = {name: value for name, value in values.items() if name not in ("verbose", "quiet", "as_json")}
    terminal = Terminal(values["verbose"], values["quiet"], shows_result=not values["as_json"])
    with interruptible(chosen["budget"]) as budget, terminal:
        result = work(Options(**chosen, stdout_is_ours=values["as_json"]), terminal, budget)
    terminal.passes(result.report)
    if values["as_json"]:
        click.echo((result.folder / REPORT).read_text(), nl=False)
    else:
        terminal.summary(result)
    return result
