"""The variables that hold XLA's flags, which JAX and TensorFlow share. Flags come and go between releases."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from minrepro.model.program import Program
from minrepro.model.script import Script

_UNKNOWN = re.compile(r"Unknown flags? in (?:TF_)?XLA_FLAGS:((?: +--\S+)+)")


def has_any(env: Mapping[str, str]) -> bool:
    return any(name.endswith("XLA_FLAGS") for name in env)


def unknown_in(output: str) -> list[str]:
    """Return the flags that XLA has complained of."""
    return [flag for listed in _UNKNOWN.findall(output) for flag in listed.split()]


def adding(flag: str) -> Callable[[Program], Program]:
    """Return the rewrite that gives a Program one more flag."""

    def rewrite(program: Program) -> Program:
        flags = dict.fromkeys([*program.env.get("XLA_FLAGS", "").split(), flag])
        return replace(program, env={**program.env, "XLA_FLAGS": " ".join(flags)})

    return rewrite


def for_a_fork(script: Script) -> Script:
    """Return a script that sets its own XLA_FLAGS as one that a new fork can run, whatever those flags are.

    XLA reads them at its first use, and not at the import. A spare worker has used it already.
    """
    env = {name: value for name, value in script.env.items() if name != "XLA_FLAGS"}
    return replace(script, env=env, suits_spare_worker=False)


def without(env: Mapping[str, str], flags: Collection[str]) -> dict[str, str]:
    kept = {}
    for name, value in env.items():
        if name.endswith("XLA_FLAGS"):
            value = " ".join(flag for flag in value.split() if flag not in flags)
        if value:
            kept[name] = value
    return kept
