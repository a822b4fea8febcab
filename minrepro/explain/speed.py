"""Where a step's time goes, and how much less the user's own call takes in each other spelling."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from minrepro.engine.oracle import Oracle
from minrepro.frameworks.base import Framework
from minrepro.frameworks.spellings import forward_only, legend, timed_events
from minrepro.model.program import Check, Program
from minrepro.model.recording import Recording
from minrepro.model.report import Avoidance, Cause, Note
from minrepro.symptoms.slow import RATIO, Slow

_MOST_LISTED = 4
_LEAST_LISTED = 0.05  # of a step, for each call but the costliest


def _in_words(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def findings(recording: Recording, framework: Framework) -> tuple[Note, ...]:
    step, whole = recording.details.get("step_seconds"), "a step" if recording.details.get("is_step") else "the run"
    if not isinstance(step, float) or not step > 0:
        return ()
    timed = sorted(timed_events(recording), key=lambda pair: -pair[1]["forward"] - pair[1]["backward"])
    notes: list[Note] = []
    for event, times in timed[:_MOST_LISTED]:
        seconds = times["forward"] + times["backward"]
        if notes and seconds < _LEAST_LISTED * step:
            break
        place = next((f" at {call.location}" for call in framework.calls_of(event, recording) if call.location), "")
        parts = f"{_in_words(seconds)} of {_in_words(step)}"
        parts += f", {times['backward'] / seconds:.0%} of it in the backward pass" if times["backward"] else ""
        notes.append(
            Note(f"{times['op']}{place} takes about {min(seconds / step, 1):.0%} of {whole} ({parts}).", "share")
        )
    return tuple(notes) or (Note(f"No op takes a tenth of {whole} ({_in_words(step)}).", "share"),)


def none_faster(tried: Mapping[str, str]) -> tuple[Note, ...]:
    timed = [description for description, ending in tried.items() if ending == "passes"]
    text = f"No equivalent spelling is {RATIO} times faster. Timed: {'; '.join(timed)}."
    failed = (Note(f"Could not time {each}: {ending}", "tried") for each, ending in tried.items() if each not in timed)
    return (Note(text if timed else "No other spelling of these calls was timed."), *failed)


def faster_spellings(
    first: Program, framework: Framework, oracle: Oracle[Program]
) -> tuple[Cause, tuple[Avoidance, ...]]:
    """Time each spelling at the user's own size, one after another."""
    symptom, found = oracle.symptom, []
    assert isinstance(symptom, Slow)
    for spelling in framework.checks.spellings(first):
        script = oracle.subject.render(replace(first, check=Check("slow", spelling=spelling.name)))
        if times := symptom.times_in(oracle.trials.recall(script, oracle.evidence.isolation)):
            found.append((times, spelling))
    found.sort(key=lambda pair: pair[0][1])
    ways = []
    how = ", on one thread" if framework.checks.times_one_thread and not first.on_gpu else ""
    for (slow, fast), spelling in found:
        writer = framework.writer(forward_only(first))
        writer.input_lines()
        lines = framework.checks.pasted_lines(writer, spelling)
        replaces_call = any("out = " in line for line in lines)
        code = "\n".join([legend(writer), *lines] if replaces_call else lines)
        text = f"the same call {spelling.name} ({_in_words(fast)} in place of {_in_words(slow)}{how})"
        ways.append(Avoidance(text, "workaround", code, round(fast / found[0][0][1], 2)))
    if not found:
        return Cause("unknown", "At your own size, the call was not as much slower when it was timed again."), ()
    (slow, fast), best = found[0]
    text = f"The same computation is {slow / fast:,.0f} times as fast {best.name}."
    return Cause("environment" if best.is_a_choice else "library", text), tuple(ways)
