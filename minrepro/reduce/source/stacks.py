"""The way that a failure takes through the libraries that a script calls."""

from __future__ import annotations

import re

from minrepro.probe import layout
from minrepro.probe.locations import installed_package

_FRAME = re.compile(r'File "([^"\n]+)", line \d+, in (\S+)')
_BELOW_LIBRARIES = (None, "jaxlib", *layout.FRAMEWORKS)


def library_functions(output: str) -> frozenset[tuple[str, str]]:
    """Return the package and name of each function of a library, other than a framework, below the script's last frame.

    A check deep inside a library fails in the same words for any nonsense that is handed to it directly.
    """
    found: set[tuple[str, str]] = set()
    for file, function in _FRAME.findall(output):
        package = installed_package(file)
        if file.endswith(layout.SCRIPT_NAME):
            found.clear()
        elif package not in _BELOW_LIBRARIES:
            found.add((str(package), function))
    return frozenset(found)
