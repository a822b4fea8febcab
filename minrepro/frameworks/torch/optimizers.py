"""The step of an optimizer as one call. Its lists hold the weights, their gradients and their state side by side."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.call_view import CallView
from minrepro.frameworks.domains import Departure
from minrepro.frameworks.spelling import quoted
from minrepro.frameworks.writer import Writer
from minrepro.model.literals import Ref, leaves
from minrepro.model.program import Arg, Call
from minrepro.probe.layout import OPTIMIZER_STATE, OPTIMIZERS

_NAMES = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD SparseAdam"
STEPS = frozenset(OPTIMIZERS + name for name in _NAMES.split())


def is_step(call: Call) -> bool:
    return call.target in STEPS


def _is_state(arg: Arg) -> bool:
    return (arg.name or "").startswith(OPTIMIZER_STATE)


def _is_list(arg: Arg) -> bool:
    return arg.name in ("params", "grads") or _is_state(arg)


def _lists(call: Call) -> dict[str, list[Ref]]:
    lists = filter(_is_list, call.args)
    return {arg.name or "": [leaf for leaf in leaves(arg.value) if isinstance(leaf, Ref)] for arg in lists}


def as_recorded(call: Call) -> Call:
    """Return the call with its lists as arguments that cannot be left out."""
    return replace(call, args=tuple(replace(arg, optional=False) if _is_list(arg) else arg for arg in call.args))


def with_new_state(call: Call) -> Call:
    return replace(call, args=tuple(arg for arg in call.args if not _is_state(arg)))


def short_name(arg: Arg) -> str | None:
    if arg.name == f"{OPTIMIZER_STATE}step":
        return "step"
    return "state" if _is_state(arg) else {"grads": "grad"}.get(arg.name or "")


def step_text(writer: Writer, call: Call) -> str:
    """Return the step. What sets the optimizer up goes among the script's definitions."""
    lists = {name: list(map(writer.literal, items)) for name, items in _lists(call).items()}
    weights, grads = lists.pop("params"), lists.pop("grads")
    writer.definitions += [f"{weight}.grad = {grad}" for weight, grad in zip(weights, grads)]
    args = [Arg(None, call.get("params")), *(arg for arg in call.args if not _is_list(arg))]
    optimizer = writer.defined("optimizer", f"{call.target}({writer.arguments(args)})")
    for weight, *state in zip(weights, *lists.values()) if lists else ():
        items = (f"{quoted(name.removeprefix(OPTIMIZER_STATE))}: {text}" for name, text in zip(lists, state))
        writer.definitions.append(f"{optimizer}.state[{weight}] = {{{', '.join(items)}}}")
    return f"{optimizer}.step()"


def departures(view: CallView) -> Iterator[Departure]:
    """One message covers all the ways in which the tensors of a weight may differ, so each way is told apart here."""
    tensors = {name: [view.program.tensors[ref.name] for ref in refs] for name, refs in _lists(view.call).items()}
    weights = tensors.pop("params")
    counts = _lists(view.call).get(f"{OPTIMIZER_STATE}step", ())
    if any(view.call.operands.count(count.name) > 1 for count in counts):
        yield Departure("a count of steps serves as something else too")
    for name, others in tensors.items():
        what = "a gradient" if name == "grads" else "the state"
        for weight, other in zip(weights, others):
            if name == f"{OPTIMIZER_STATE}step":
                yield from [Departure("a count of steps is not one number")] if other.rank else ()
            elif other.shape != weight.shape and other.rank:
                is_factored = view.call.name == "Adafactor"
                yield Departure(f"{what} has another shape than its weight", is_misuse=not is_factored)
            elif other.shape == weight.shape and other.strides != weight.strides:
                yield Departure(f"{what} has other strides than its weight", is_misuse=False)
            if other.rank and other.dtype != weight.dtype:
                yield Departure(f"{what} has another dtype than its weight", is_misuse=False)
