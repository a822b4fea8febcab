"""Why memory ran out: the size of the request, the sizes behind it, what held the rest, and whether that had grown.

All of it is read from the recording, so it is told whether or not a script shows the failure.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from minrepro.frameworks.base import Framework
from minrepro.frameworks.earlier import last_passing, named_sizes
from minrepro.model.literals import Ref, leaves
from minrepro.model.memory import Memory, Request, in_words, request_in
from minrepro.model.plurals import counted
from minrepro.model.recording import Event, Recording
from minrepro.model.report import Cause, Note

_LARGE_SHARE = 1 / 8  # of the capacity. A smaller request is only the last straw.
_TELLING_SHARE = 1 / 50  # of what was in use
_MOST_SIZES, _MOST_FACTORS = 10, 5
_RECENT_GRAPHS = 8  # an error that surfaces late names none
_POWERS = {2: "quadratic", 3: "cubic"}
_FEWEST_SAMPLES = 4
_WARM_UP_STEPS = 2  # an optimiser makes its state in the first
_GROWTH, _STEADY = 1.25, 1.1


def _candidates(event: Event) -> list[int]:
    """A size may count twice although one axis has it, as in a diagonal matrix."""
    arguments = (leaf for arg in event.call.args for leaf in leaves(arg.value) if type(leaf) is int)
    sizes = [size for size in (*(n for o in event.operands for n in o.tensor.shape), *arguments) if size > 1]
    return sorted([*sizes, *sorted(sizes)[-1:]], reverse=True)[:_MOST_SIZES]


def _factors(request: Request, event: Event) -> tuple[Sequence[int], int] | None:
    """Return the fewest sizes of the call whose product is the request, and the bytes of an element."""
    sizes = _candidates(event)
    for item_bytes in dict.fromkeys((*(operand.tensor.item_bytes for operand in event.operands), 4, 2)):
        for count in range(1, _MOST_FACTORS + 1):
            for factors in itertools.combinations(sizes, count):
                if abs(math.prod(factors) * item_bytes - request.bytes) <= request.rounding:
                    return factors, item_bytes
    return None


def _growth_with(factors: Sequence[int]) -> tuple[int, str]:
    size, power = max(Counter(factors).items(), key=lambda item: item[0] ** item[1])
    return size, _POWERS.get(power, "linear" if power == 1 else f"of power {power}")


def _about_size(size: int, event: Event, recording: Recording, framework: Framework) -> str:
    places = ((i, axis) for i, o in enumerate(event.operands) for axis, n in enumerate(o.tensor.shape) if n == size)
    index, axis = next(places, (None, 0))
    if index is None:
        return f"the argument {size:,}"
    role = next((arg.name for arg in event.call.args if arg.value == Ref(str(index))), None)
    names = [name for name, value in named_sizes(event, recording, framework).items() if value == size]
    text = f"{size:,} ({' and '.join(names) or f'axis {axis} of {role or event.operands[index].tensor}'})"
    earlier = last_passing(event, recording)
    before = earlier.operands[index].tensor.shape[axis : axis + 1] if earlier else ()
    return f"{text}, which was {before[0]:,} when this line last passed" if before and before[0] != size else text


def _expression(request: Request, recording: Recording, framework: Framework) -> str | None:
    event = recording.event(recording.culprit)
    if event is not None and event.graph is None:
        if (found := _factors(request, event)) is None:
            return None
        size, growth = _growth_with(found[0])
        product = " × ".join(f"{factor:,}" for factor in (*found[0], found[1]))
        return f"The request is {product} bytes: {growth} in {_about_size(size, event, recording, framework)}."
    graphs = (
        [event]
        if event
        else list({each.graph: each for each in recording.events if each.graph}.values())[-_RECENT_GRAPHS:]
    )
    calls = [call for each in graphs for call in framework.calls_of(each, recording)]
    results = ((r.tensor, call) for call in reversed(calls) for r in call.results)
    tensor, call = max(results, key=lambda pair: pair[0].elements * pair[0].item_bytes, default=(None, None))
    if tensor is None or call is None or not 1 / 16 < tensor.elements * tensor.item_bytes / request.bytes < 2:
        return None
    size, growth = _growth_with(tensor.shape or (1,))
    made = f"{call.name} at {call.location}" if call.location else call.name
    amount = in_words(tensor.elements * tensor.item_bytes)
    return f"The largest value of the computation is {tensor} ({amount}), from {made}: {growth} in {size:,}."


def _holders(memory: Memory) -> Iterator[str]:
    for held in memory.held:
        if held.bytes >= _TELLING_SHARE * memory.in_use:
            what = " at ".join(filter(None, (held.what or "of unknown origin", held.location)))
            yield f"Alive then: {in_words(held.bytes)} in {counted(held.count, 'tensor')} ({what})."


def _history(memory: Memory) -> str | None:
    samples = [sample for sample in memory.by_step if sample[0] > _WARM_UP_STEPS]
    if len(samples) < _FEWEST_SAMPLES:
        return None
    (first_step, first), (last_step, last) = samples[0], samples[-1]
    uses, span = [use for _, use in samples], f"from step {first_step:,} to step {last_step:,}"
    rises = sum(after > before for before, after in itertools.pairwise(uses))
    if last > _GROWTH * first and rises >= 0.75 * (len(uses) - 1):
        rate = in_words((last - first) // max(last_step - first_step, 1))
        return f"Use grew {span}, from {in_words(first)} to {in_words(last)}: about {rate} a step, as in a leak."
    return f"Use was steady {span}, at {in_words(last)}." if max(uses) <= _STEADY * min(uses) else None


def cause_of(recording: Recording) -> Cause:
    request, memory = request_in(recording.failure.message), recording.scene.memory
    asked = f"The call asked for {in_words(request.bytes) if request else 'more memory than it could get'}."
    if memory is None:
        return Cause("resources", asked)
    owner = "The GPU has" if memory.on_gpu else "The process may have"
    has = f"{owner} {in_words(memory.capacity)}, and the job was using {in_words(memory.in_use)}."
    return Cause("resources", f"{asked} {has}")


def findings(recording: Recording, framework: Framework) -> tuple[Note, ...]:
    request, memory = request_in(recording.failure.message), recording.scene.memory
    texts: list[str | None] = []
    if request is not None and request.bytes >= max(_LARGE_SHARE * (memory.capacity if memory else 0), 1):
        texts.append(_expression(request, recording, framework))
    if memory is not None:
        texts += [*_holders(memory), _history(memory)]
    return tuple(Note(text, "memory") for text in texts if text)
