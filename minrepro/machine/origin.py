"""Where someone else could install this copy of minrepro from. It is on no package index."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import re
import shlex
import subprocess
from urllib.parse import unquote, urlsplit

from minrepro.model.errors import UsageError

_ADDRESS = re.compile(r"(git\+)?https://[\w.-]+(:\d+)?/[\w.~%+@/-]+", re.ASCII)


def _without_login(url: str) -> str:
    """Return an address that a stranger can use: over HTTPS, and with no name or token in it."""
    url = re.sub(r"^[\w.-]+@([\w.-]+):(?!//)", r"ssh://\1/", url)
    url = re.sub(r"^ssh://(?:[^/@]*@)?([\w.-]+)(?::\d+)?/", r"https://\1/", url)
    return re.sub(r"(?<=//)[^/]*@", "", url)


def _recorded() -> str:
    """Read what the installer has noted (PEP 610). A folder stands for the repository that it is a clone of."""
    with contextlib.suppress(ImportError, OSError, ValueError, LookupError, subprocess.SubprocessError):
        noted = json.loads(importlib.metadata.distribution("minrepro").read_text("direct_url.json") or "")
        if not noted["url"].startswith("file:"):
            return ("git+" if "vcs_info" in noted else "") + _without_login(noted["url"])
        command = ["git", "-C", unquote(urlsplit(noted["url"]).path), "remote", "get-url", "origin"]
        if "archive_info" not in noted:
            return "git+" + _without_login(
                subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
            )
    return ""


def install_source(given: str | None) -> str | None:
    """Return the argument for pip, quoted for a shell, or None if there is none that works elsewhere."""
    if given is None:
        return shlex.quote(source) if _ADDRESS.fullmatch(source := _recorded()) else None
    source = _without_login(given)
    if not _ADDRESS.fullmatch(source):
        raise UsageError("--install-from takes the https:// address of a git repository or of a wheel.")
    is_repository = not source.startswith("git+") and not source.endswith((".whl", ".tar.gz", ".zip"))
    return shlex.quote(("git+" if is_repository else "") + source)
