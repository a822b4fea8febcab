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
from minrepro.model.tensor import Tensor

_LARGE_SHARE = 1 / 8  # of the capacity. A smaller request is only the last straw.
_TELLING_SHARE = 1 / 50  # of what was in use
_MOST_SIZES = 10
_MOST_FACTORS = 5
_RECENT_GRAPHS = 8  # an error that surfaces late names none
_POWERS = {1: "linear", 2: "quadratic", 3: "cubic"}
_FEWEST_SAMPLES = 4
_WARM_UP_STEPS = 2  # an optimiser makes its state in the first
_GROWTH = 1.25  # the last use over the first, above which it may be a leak
_RISING_SHARE = 0.75  # of the samples, that rise in a leak
_STEADY = 1.1  # the largest use over the smallest


def _candidates(event: Event) -> list[int]:
    """Return the sizes among the call's shapes and arguments, the largest first.

    The largest is listed once more: a size may count twice although one axis has it, as in a diagonal matrix.
    """
    numbers = [size for operand in event.operands for size in operand.tensor.shape]
    for arg in event.call.args:
        numbers += [leaf for leaf in leaves(arg.value) if type(leaf) is int]
    sizes = sorted((number for number in numbers if number > 1), reverse=True)
    return (sizes[:1] + sizes)[:_MOST_SIZES]


def _factors(request: Request, event: Event) -> tuple[Sequence[int], int] | None:
    """Return the fewest sizes of the call whose product is the request, and the bytes of an element."""
    sizes = _candidates(event)
    of_operands = [operand.tensor.item_bytes for operand in event.operands]
    for item_bytes in dict.fromkeys([*of_operands, 4, 2]):
        for count in range(1, _MOST_FACTORS + 1):
            for factors in itertools.combinations(sizes, count):
                if abs(math.prod(factors) * item_bytes - request.bytes) <= request.rounding:
                    return factors, item_bytes
    return None


def _growth_with(factors: Sequence[int]) -> tuple[int, str]:
    """Return the size that contributes most to the product, and a word for how the product grows with it."""
    powers = Counter(factors)
    size = max(powers, key=lambda size: size ** powers[size])
    power = powers[size]
    return size, _POWERS.get(power, f"of power {power}")


def _place_of(size: int, event: Event) -> tuple[int, int] | None:
    """Return the index of the first operand that has an axis of this size, and that axis."""
    for index, operand in enumerate(event.operands):
        if size in operand.tensor.shape:
            return index, operand.tensor.shape.index(size)
    return None


def _about_size(size: int, event: Event, recording: Recording, framework: Framework) -> str:
    """Say what a size is in the call, and what it was when the same line last passed."""
    place = _place_of(size, event)
    if place is None:
        return f"the argument {size:,}"
    index, axis = place
    names = [name for name, value in named_sizes(event, recording, framework).items() if value == size]
    label = " and ".join(names)
    if not label:
        role = next((arg.name for arg in event.call.args if arg.value == Ref(str(index))), None)
        label = f"axis {axis} of {role or event.operands[index].tensor}"
    text = f"{size:,} ({label})"
    earlier = last_passing(event, recording)
    shape_before = earlier.operands[index].tensor.shape if earlier else ()
    if axis < len(shape_before) and shape_before[axis] != size:
        text += f", which was {shape_before[axis]:,} when this line last passed"
    return text


def _as_product(request: Request, event: Event, recording: Recording, framework: Framework) -> str | None:
    """Describe the request as a product of the call's sizes, if it is one."""
    found = _factors(request, event)
    if found is None:
        return None
    factors, item_bytes = found
    size, growth = _growth_with(factors)
    product = " × ".join(f"{factor:,}" for factor in (*factors, item_bytes))
    return f"The request is {product} bytes: {growth} in {_about_size(size, event, recording, framework)}."


def _bytes_of(tensor: Tensor) -> int:
    return tensor.elements * tensor.item_bytes


def _largest_value(request: Request, graphs: Sequence[Event], recording: Recording, framework: Framework) -> str | None:
    """Describe the largest value that the graphs compute, if its size is near enough to explain the request."""
    calls = [call for graph in graphs for call in framework.calls_of(graph, recording)]
    results = [(result.tensor, call) for call in reversed(calls) for result in call.results]
    if not results:
        return None
    tensor, call = max(results, key=lambda pair: _bytes_of(pair[0]))
    share_of_request = _bytes_of(tensor) / request.bytes
    if not 1 / 16 < share_of_request < 2:
        return None
    size, growth = _growth_with(tensor.shape or (1,))
    made = f"{call.name} at {call.location}" if call.location else call.name
    amount = in_words(_bytes_of(tensor))
    return f"The largest value of the computation is {tensor} ({amount}), from {made}: {growth} in {size:,}."


def _recent_graphs(recording: Recording) -> list[Event]:
    """Return an event for each of the newest graphs."""
    by_graph = {event.graph: event for event in recording.events if event.graph}
    return list(by_graph.values())[-_RECENT_GRAPHS:]


def _about_request(request: Request, recording: Recording, framework: Framework) -> str | None:
    """Say which sizes are behind the request, if the recording tells."""
    culprit = recording.event(recording.culprit)
    if culprit is not None and culprit.graph is None:
        return _as_product(request, culprit, recording, framework)
    graphs = [culprit] if culprit else _recent_graphs(recording)
    return _largest_value(request, graphs, recording, framework)


def _holders(memory: Memory) -> Iterator[str]:
    """Yield a sentence for each group of tensors that held a telling share of the memory."""
    for held in memory.held:
        if held.bytes >= _TELLING_SHARE * memory.in_use:
            what = held.what or "of unknown origin"
            if held.location:
                what += f" at {held.location}"
            yield f"Alive then: {in_words(held.bytes)} in {counted(held.count, 'tensor')} ({what})."


def _history(memory: Memory) -> str | None:
    """Say that the use grew from step to step, or that it was steady, if either is clear."""
    samples = [(step, use) for step, use in memory.by_step if step > _WARM_UP_STEPS]
    if len(samples) < _FEWEST_SAMPLES:
        return None
    first_step, first = samples[0]
    last_step, last = samples[-1]
    span = f"from step {first_step:,} to step {last_step:,}"
    uses = [use for _, use in samples]
    rises = sum(after > before for before, after in itertools.pairwise(uses))
    mostly_rises = rises >= _RISING_SHARE * (len(uses) - 1)
    if last > _GROWTH * first and mostly_rises:
        rate = in_words((last - first) // max(last_step - first_step, 1))
        return f"Use grew {span}, from {in_words(first)} to {in_words(last)}: about {rate} a step, as in a leak."
    if max(uses) <= _STEADY * min(uses):
        return f"Use was steady {span}, at {in_words(last)}."
    return None


def cause_of(recording: Recording) -> Cause:
    """Say how much memory was asked for, and how much there was."""
    request = request_in(recording.failure.message)
    memory = recording.scene.memory
    amount = in_words(request.bytes) if request else "more memory than it could get"
    asked = f"The call asked for {amount}."
    if memory is None:
        return Cause("resources", asked)
    owner = "The process may have"
    if memory.on_gpu:  # JAX knows only the share of the card that it has taken
        owner = "JAX's own limit on the GPU is" if recording.framework == "jax" else "The GPU has"
    has = f"{owner} {in_words(memory.capacity)}, and the job was using {in_words(memory.in_use)}."
    return Cause("resources", f"{asked} {has}")


def findings(recording: Recording, framework: Framework) -> tuple[Note, ...]:
    """Return notes on the sizes behind a large request, on what held the memory, and on how its use developed."""
    request = request_in(recording.failure.message)
    memory = recording.scene.memory
    capacity = memory.capacity if memory else 0
    large_bytes = max(_LARGE_SHARE * capacity, 1)
    texts: list[str | None] = []
    if request is not None and request.bytes >= large_bytes:
        texts.append(_about_request(request, recording, framework))
    if memory is not None:
        texts += [*_holders(memory), _history(memory)]
    return tuple(Note(text, "memory") for text in texts if text)
