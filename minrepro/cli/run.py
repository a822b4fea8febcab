"""`minrepro run`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from minrepro.cli.gist import Consent, public_option, share, with_source_option, yes_option
from minrepro.cli.options import ray_option, reduction_options, watch_options

if TYPE_CHECKING:
    from minrepro.capture.command import Command
    from minrepro.commands.options import Options


class WrapsCommand(click.Command):
    """Our options end at the script, at `-m MODULE` or at `--`. All that follows is the user's, untouched."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [param for param in self.params if isinstance(param, click.Option) and not param.is_flag]
        takes_value = {name for option in options for name in option.opts}
        end = 0
        while end < len(args) and args[end].startswith("-") and args[end] not in ("--", "-m"):
            end += 2 if args[end] in takes_value else 1
        ctx.meta["command"] = args[end:]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "(SCRIPT | -m MODULE | -- COMMAND)", "[ARGS]..."]


def wrapped_command(ctx: click.Context, options: Options) -> Command:
    from minrepro.capture.command import Command, find_python

    match ctx.meta["command"]:
        case ["--", *argv] if argv and not argv[0].endswith((".py", ".ipynb")):
            return Command.for_launcher(argv)
        case ["-m", module, *arguments]:
            return Command.for_module(module, arguments, options.local_python() or find_python(None))
        case ["--", script, *arguments] | [script, *arguments] if script not in ("--", "-m"):
            return Command.for_script(script, arguments, options.local_python() or find_python(None))
    raise click.UsageError("Name a script, -m MODULE, or -- COMMAND.", ctx)


@click.command(cls=WrapsCommand, epilog="Example: minrepro run --out bug train.py --batch-size 64")
@watch_options
@click.option("--rerun", is_flag=True, help="Allow further runs of the command, where they would help.")
@click.option("--source", is_flag=True, help="Go straight to your own code, and let all of it run again, sandboxed.")
@click.option("--no-source", is_flag=True, help="Never run a slice of your own code, or put any into the result.")
@ray_option
@reduction_options
@click.option("--gist", is_flag=True, help="Offer to publish the result as a gist.")
@public_option
@yes_option
@with_source_option
@click.pass_context
def run(ctx: click.Context, /, gist: bool, public: bool, yes: bool, with_source: bool, **values: Any) -> None:
    """Run a script once, and reduce its failure to a minimal script."""
    from minrepro.cli.terminal import report_on
    from minrepro.commands.run import run_command

    result = report_on(lambda options, *context: run_command(wrapped_command(ctx, options), options, *context), values)
    if gist and result.report.failure is not None and result.report.stopped != "interrupted":
        share(result.folder, public, Consent(yes, with_source), to_stderr=values["as_json"])
    ctx.exit(result.report.exit_code)
