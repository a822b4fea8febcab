"""Publishing an output folder as a GitHub gist. The only code in minrepro that sends anything off the machine."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from minrepro import __version__
from minrepro.model.errors import UsageError
from minrepro.report.folder import DEFAULT_PARENT, ISSUE, REPORT, SCRIPT

_SHARED = (SCRIPT, ISSUE, "repro.hlo.txt", "cudnn_api.log", "cudnn_frontend.log")
_RECEIPT = "gist.txt"
_MAX_FILE_BYTES = 1 << 20  # GitHub's API serves no more of a file than this
_TIMEOUT_S = 30


@dataclass(frozen=True)
class Draft:
    """What would be published."""

    folder: Path
    title: str
    files: dict[str, str]
    left_out: tuple[str, ...]


def newest_folder() -> Path:
    reports = sorted(DEFAULT_PARENT.glob(f"*/{REPORT}"), key=lambda path: path.stat().st_mtime)
    if not reports:
        raise UsageError(f"There is no result in {DEFAULT_PARENT}/. Name the output folder.")
    return reports[-1].parent


def draft_of(folder: Path) -> Draft:
    present = [path for name in _SHARED if (path := folder / name).is_file() and not path.is_symlink()]
    files = {p.name: p.read_text("utf-8", "replace") for p in present if 0 < p.stat().st_size <= _MAX_FILE_BYTES}
    if ISSUE not in files:
        raise UsageError(f"{folder} holds no result to publish.")
    left_out = [path.name for path in (*present, *sorted(folder.glob("*.npy"))) if path.name not in files]
    title = files[ISSUE].partition("\n")[0].lstrip("# ").replace("\\", "")
    return Draft(folder, title, files, tuple(left_out))


def earlier_url(folder: Path) -> str | None:
    """The receipt is written empty before the request, so that a lost answer never leads to a second gist."""
    receipt = folder / _RECEIPT
    if receipt.exists() and not receipt.read_text().strip():
        raise UsageError(
            f"An earlier attempt may have gone through. Look at your gists, and delete {receipt} to retry."
        )
    return receipt.read_text().strip() if receipt.exists() else None


def _api() -> str:
    url = os.environ.get("GITHUB_API_URL", "https://api.github.com").rstrip("/")
    parts = urlsplit(url)
    if parts.scheme != "https" and not (parts.scheme == "http" and parts.hostname in ("127.0.0.1", "::1", "localhost")):
        raise UsageError("GITHUB_API_URL must start with https://, or the token would travel in the clear.")
    return url


def _token(api: str) -> str:
    token = os.environ.get("GH_TOKEN") or os.environ.get("GITHUB_TOKEN") or ""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["gh", "auth", "token", "--hostname", (urlsplit(api).hostname or "").removeprefix("api.")]
        token = token or subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout
    if not token.strip():
        raise UsageError("No GitHub login. Set GH_TOKEN to a token with the gist scope, or run `gh auth login`.")
    if not (token.strip().isascii() and token.strip().isprintable()):
        raise UsageError("The GitHub token holds characters that no token has.")
    return token.strip()


def _refusal(error: urllib.error.HTTPError) -> str:
    body: Any = {}
    with contextlib.suppress(ValueError, OSError):
        body = json.load(error)
    said = str(body.get("message", ""))[:200] if isinstance(body, dict) else ""
    wait, reset = error.headers.get("retry-after", ""), error.headers.get("x-ratelimit-reset", "")
    is_spent = error.headers.get("x-ratelimit-remaining") == "0"
    if error.code == 429 or (error.code == 403 and (wait or is_spent or "rate limit" in said.lower())):
        seconds = int(wait) if wait.isdigit() else int(reset) - int(time.time()) if is_spent and reset.isdigit() else 60
        return f"GitHub's rate limit is reached. Try again in {max(seconds, 1)} seconds."
    if error.code == 401:
        return "GitHub rejected the token (401). It may have expired."
    if error.code in (403, 404):  # a classic token without the scope gets 404
        return f"The token may not create gists ({error.code}). It needs the gist scope: gh auth refresh -s gist"
    return f"GitHub refused the gist ({error.code}): {said}"


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        """The token is for this host alone."""


def publish(draft: Draft, public: bool) -> str:
    api, receipt = _api(), draft.folder / _RECEIPT
    headers = {
        "Authorization": f"Bearer {_token(api)}",
        "Accept": "application/vnd.github+json",
        "Content-Type": "application/json",
        "X-GitHub-Api-Version": "2022-11-28",
        "User-Agent": f"minrepro/{__version__}",
    }
    files = {name: {"content": text} for name, text in draft.files.items()}
    body = json.dumps({"description": draft.title, "public": public, "files": files}).encode()
    unknown = f"The gist may or may not exist. Look at your gists, and delete {receipt} to retry."
    try:
        receipt.touch(exist_ok=False)
    except OSError as error:
        raise UsageError(f"Cannot write {receipt}: {error.strerror}.") from error
    try:
        request = urllib.request.Request(f"{api}/gists", body, headers)
        with urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_S) as response:
            url = str(json.load(response)["html_url"])
    except urllib.error.HTTPError as error:
        if error.code >= 500:
            raise UsageError(f"GitHub answered {error.code}. {unknown}") from error
        receipt.unlink()
        raise UsageError(_refusal(error)) from error
    except (OSError, ValueError, LookupError, TypeError) as error:
        if isinstance(error, urllib.error.URLError) and isinstance(error.reason, OSError):
            receipt.unlink()  # urllib wraps only what goes wrong before the request is out
            raise UsageError(f"Cannot reach {api}: {error.reason}. Nothing was published.") from error
        raise UsageError(f"No answer from GitHub. {unknown}") from error
    receipt.write_text(url + "\n")
    return url


def comment(draft: Draft, url: str) -> str:
    return f"{'Minimal reproducer' if SCRIPT in draft.files else 'Details'}, with versions and the full error: {url}"
