"""`minrepro gist`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from minrepro.cli.common import confirm, reporting_bad_input
from minrepro.model.errors import UsageError
from minrepro.model.messages import printable

if TYPE_CHECKING:
    from minrepro.github.gists import Draft
    from minrepro.github.issues import Issue


class Consent(NamedTuple):
    """What the command line allows to be published without a question."""

    yes: bool
    with_source: bool = False


def _published(draft: Draft, public: bool, consent: Consent) -> str:
    from minrepro.github.client import GitHub

    if url := draft.receipt.earlier_url():
        return url
    for name, text in draft.files.items():
        shown = text if name.endswith((".py", ".md")) else f"({len(text):,} characters)\n"
        click.echo(printable(f"--- {name}\n{shown}"), err=True)
    if draft.remark:
        click.echo(printable(draft.remark), err=True)
    is_unread_code = draft.holds_users_code and not consent.with_source
    if is_unread_code and not sys.stdin.isatty():
        raise UsageError("Nothing was sent: this holds your own code. Read it, and then add --yes --with-source.")
    question = f"Publish this as a {'public' if public else 'secret'} gist?"
    confirm(question, "Nothing was sent.", consent.yes and not is_unread_code)
    github = GitHub()
    github.require_login()
    return draft.publish(github, public)


def _commented(draft: Draft, url: str, issue: Issue, yes: bool) -> str:
    from minrepro.github.client import GitHub

    github, receipt = GitHub(issue.host), issue.receipt_in(draft.receipt.path.parent)
    github.require_login()
    # The folder may be a copy, or the answer to an earlier post may have been lost.
    if earlier := issue.comment_with(url, github) or receipt.earlier_url():
        return earlier
    click.echo(printable(f"--- a comment on {issue}\n{draft.comment(url)}\n"), err=True)
    confirm(f"Post this on {issue}, at {issue.host}?", "No comment was posted.", yes)
    return receipt.once(lambda: issue.post(draft.comment(url), github))


def share(
    path: Path | None, public: bool, consent: Consent, to_stderr: bool = False, comment: str | None = None
) -> None:
    from minrepro.github import gists
    from minrepro.github.issues import Issue

    with reporting_bad_input():
        issue = None if comment is None else Issue.required(comment)
        draft = gists.draft_of(path or gists.newest_folder())
        url = _published(draft, public, consent)
        click.echo(printable(url), err=to_stderr)
        ending = (
            f"The comment: {_commented(draft, url, issue, consent.yes)}"
            if issue
            else f"A comment to paste:\n\n{draft.comment(url)}"
        )
    click.echo(printable(f"\n{ending}"), err=to_stderr)


public_option = click.option("--public", is_flag=True, help="Make the gist public. By default, only its link finds it.")
yes_option = click.option("--yes", is_flag=True, help="Publish without asking.")
with_source_option = click.option("--with-source", is_flag=True, help="Let --yes publish your own code too.")


@click.command(epilog="Example: minrepro gist --comment pytorch/pytorch#123 minrepro-out/train-20260101-120000")
@click.argument("path", metavar="[DIR | RECORDING]", required=False, type=click.Path(exists=True, path_type=Path))
@click.option("--comment", metavar="ISSUE", help="Also link to it on this issue: its address, or owner/repo#123.")
@public_option
@yes_option
@with_source_option
def gist(path: Path | None, comment: str | None, public: bool, yes: bool, with_source: bool) -> None:
    """Publish a result (by default the newest) or a recording as a GitHub gist. Logs in as gh does."""
    share(path, public, Consent(yes, with_source), comment=comment)
