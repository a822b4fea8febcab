"""Asks the installed framework which values a function's flags and modes may have."""

from __future__ import annotations

import json
import re

from minrepro.engine.trials import Trials
from minrepro.explain.condition.choices import Word
from minrepro.frameworks.base import Framework
from minrepro.model.program import Call, Program
from minrepro.trials.outcome import Isolation

_PREFIX = "@parameters "
_ASK = """\
import inspect, json
found = inspect.signature({target}).parameters.values()
defaults = {{p.name: p.default for p in found if isinstance(p.default, (bool, str))}}
defaults.update({{p.name: False for p in found if p.default is None and "bool" in str(p.annotation)}})
print({prefix!r} + json.dumps([defaults, inspect.getdoc({target}) or ""]))"""
_QUOTED_WORD = re.compile(r"""['"]([a-z][a-z_-]{1,20})['"]""", re.IGNORECASE)
_MOST_WORDS = 6


def words_for(parameter: str, docstring: str) -> list[str]:
    """Return the words that stand in quotes in the docstring's paragraph on a parameter."""
    paragraph = re.search(rf"^( *){re.escape(parameter)}\b[^\n:]*:.*(?:\n\1 +\S.*)*", docstring, re.MULTILINE)
    return list(dict.fromkeys(_QUOTED_WORD.findall(paragraph[0])))[:_MOST_WORDS] if paragraph else []


def documented_values(call: Call, framework: Framework, trials: Trials) -> dict[str, list[Word]]:
    """Return the values of each flag and mode, the default first. A function without a signature has none."""
    script = framework.writer(Program({}, ())).script([_ASK.format(target=call.target, prefix=_PREFIX)])
    outcome = trials.run(script, Isolation.WARM)
    printed = [line for line in outcome.output.splitlines() if line.startswith(_PREFIX)]
    if not printed:
        return {}
    defaults, docstring = json.loads(printed[-1].removeprefix(_PREFIX))
    return {
        name: [default, not default] if isinstance(default, bool) else [default, *words_for(name, docstring)]
        for name, default in defaults.items()
    }
