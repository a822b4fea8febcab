"""Functions and objects as arguments: a `score_mod`, the body of a loop, a sharding. They are trees, never text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from msgspec.structs import replace as changed

from minrepro.model.literals import Apply, Lambda, Ref, Value, children, map_leaves
from minrepro.model.program import Arg, Call

MAX_NODES = 200  # a value that is used twice is written twice, so a tree can be far larger than its graph


def nodes(value: Value) -> Iterator[Value]:
    yield value
    for child in children(value):
        yield from nodes(child)


def applications(call: Call) -> Iterator[Call]:
    """Yield the calls inside the arguments of a call, and inside the options of its regions."""
    args = (*call.args, *(option for region in call.regions for option in region.options))
    return (as_call(node) for arg in args for node in nodes(arg.value) if isinstance(node, Apply))


def as_call(application: Apply) -> Call:
    named = (Arg.option(name, value) for name, value in application.keywords)
    return Call(application.target, (*(Arg(None, value) for value in application.args), *named))


def inlined(calls: Sequence[Call], result: Value, known: Mapping[str, Value]) -> Value | None:
    """Return a result of the calls as one expression, or None if that is too large. `known` replaces references."""
    values = dict(known)

    def resolved(value: Value) -> Value:
        return map_leaves(value, lambda leaf: values.get(leaf.name, leaf) if isinstance(leaf, Ref) else leaf)

    for call in calls:
        args = [replace(arg, value=resolved(arg.value)) for arg in call.args]
        positional = tuple(arg.value for arg in args if not (arg.keyword and arg.name))
        made = Apply(call.target, positional, tuple((arg.name, arg.value) for arg in args if arg.keyword and arg.name))
        if sum(1 for _ in nodes(made)) > MAX_NODES or any(each.path for each in call.results):
            return None
        values.update(dict.fromkeys((each.name for each in call.results), made))
    return resolved(result)


def simpler(value: Value) -> Iterator[Value]:
    """Yield the value with one application replaced by an argument of it, or without one of its keywords."""
    if isinstance(value, Lambda):
        yield from (changed(value, body=body) for body in simpler(value.body))
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from ((*value[:index], new, *value[index + 1 :]) for new in simpler(item))
    elif isinstance(value, Apply):
        yield from (arg for arg in value.args if not isinstance(arg, tuple | Lambda | str | None))
        for index in range(len(value.keywords)):
            yield changed(value, keywords=value.keywords[:index] + value.keywords[index + 1 :])
        yield from (changed(value, args=args) for args in simpler(value.args))
