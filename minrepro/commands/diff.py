"""`minrepro diff`: where do two fingerprinted runs part?"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from minrepro.explain.parting import Alignment, Kind, Parting
from minrepro.frameworks import framework_named
from minrepro.frameworks.vetting import vetted
from minrepro.frameworks.writer import Writer
from minrepro.model import archive
from minrepro.model.details import Samples
from minrepro.model.errors import UsageError
from minrepro.model.plurals import counted
from minrepro.model.recording import Recording
from minrepro.symptoms import sampled

_LEAST_SHARED = 1 / 3  # of the distinct calls
_MOST_LISTED = 20
_HEADER = '"""Run this on both machines. Where the digests differ, so do the results. The inputs are random."""\n'
_PRINTS_RESULTS = """\
for result in map(as_array, [{}]):
    digest = hashlib.sha256(result.tobytes()).hexdigest()[:16]
    print(digest, result.shape, "norm", np.linalg.norm(result), "first", result.flat[:3].tolist())"""


@dataclass(frozen=True)
class Diff:
    """What `--json` prints."""

    kind: Kind | None  # None if the runs do not part
    op: str | None
    location: str | None
    distance: float | None
    findings: tuple[str, ...]
    environment: tuple[str, ...]
    script: str | None = None  # the path of the one that was written


def _load(path: Path) -> tuple[Recording, Samples]:
    recording = archive.read(path, Recording)
    samples = sampled.samples_in(recording)
    if not samples.fingerprints:
        raise UsageError(f"{path} has no fingerprints. Record the run with `minrepro trace --fingerprints`.")
    if not all(0 <= each.call < len(samples.calls) for each in samples.fingerprints):
        raise UsageError(f"{path} is not a valid recording: a fingerprint is of no call.")
    return recording, samples


def _facts(recording: Recording) -> dict[str, Any]:
    settings = {name: value for event in recording.earlier for name, value in event.settings.items()}
    facts = {**recording.environment, **recording.env, **settings}
    packages = facts.pop("packages", None)
    return {**(packages if isinstance(packages, dict) else {}), **facts}


def _differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    names = [name for name in {**first, **second} if first.get(name) != second.get(name) and name != "gpu_index"]
    return [f"{name}: {first.get(name, 'not set')} in A, {second.get(name, 'not set')} in B" for name in names]


def _call_in_words(parting: Parting) -> str:
    call = parting.call
    place = f" at {call.location}" if call.location else ""
    phase = ", in the backward pass" if call.of_gradient else ""
    return f"{call.op}({call.form}){place}{phase}"


def _distance_in_words(parting: Parting) -> str:
    if parting.distance is None:
        return ""
    size = f"about {parting.distance:.1g} of their size" if parting.distance else "too little to measure"
    return f" The results are apart by {size}, which is {'' if parting.is_rounding else 'more than '}rounding."


def _in_words(parting: Parting) -> str:
    call = _call_in_words(parting)
    if parting.kind == "op":
        return f"The first op with equal inputs and a different output is {call}.{_distance_in_words(parting)}"
    if parting.kind == "arguments":
        advice = "Only a digest of those is recorded, so compare the settings that this line uses."
        return f"The runs part at {call}. It gets equal tensors, but other arguments. {advice}"
    if parting.kind == "random":
        return f"The random numbers already differ, and so do the initial weights or the data made of them: {call}."
    if parting.kind == "spelling":
        return f"The runs part at {call}, where B makes other calls on the same values.{_distance_in_words(parting)}"
    if parting.other_form is not None:
        return f"The dtypes already differ: A calls {call}, and B has {parting.other_form} there."
    if parting.operand is None:
        return f"The inputs or the initial weights already differ: {call} brings in other values."
    origin = "No recorded op has made it, so it is data, a loaded weight, or the result of code that is not traced."
    return f"The inputs already differ: tensor {parting.operand + 1} of {call}. {origin}"


def _findings(alignment: Alignment, parting: Parting | None, counts: list[int]) -> Iterator[str]:
    if parting is None:
        equal = counted(alignment.equal_results, "result")
        yield f"No op that both runs make differs. A has {counts[0]:,} ops and B {counts[1]:,}; {equal} are equal."
        return
    yield _in_words(parting)
    if parting.kind == "random":
        yield "Next, set the seeds. If they are set, load the same weights and data in both runs."
    if parting.kind in ("op", "spelling") and parting.is_rounding:
        later = alignment.first_beyond_rounding()
        if later is None:
            yield "No later result was seen to be further apart than rounding."
        else:
            size = f"about {later.distance:.1g} of its size"
            yield f"The first result that is further apart, by {size}, is of {_call_in_words(later)}."


def _script_for(parting: Parting, recording: Recording) -> str | None:
    """Return a script that prints a digest of the op's result, or None if the op cannot be rebuilt safely."""
    framework = framework_named(recording.framework)

    def lines(writer: Writer) -> list[str]:
        writer.draws_with_numpy = True
        writer.imports = (("", "import hashlib"), *writer.imports)
        work, values = writer.value_lines()
        return [*work, "", framework.checks.defines_as_array, "", _PRINTS_RESULTS.format(", ".join(values))]

    try:
        for program in sampled.programs_of(parting.call, replace(recording, values={}), framework)[:1]:
            safe, refused = vetted(framework, program)
            if safe.calls and not refused:
                return _HEADER + framework.render(safe, lines).source
    except Exception as error:  # a lift may trip over nonsense anywhere
        raise UsageError(f"The recording is damaged: {type(error).__name__}: {str(error)[:200]}") from error
    return None


def _write_new(path: Path, source: str) -> Path:
    """Write under this name, or with -2, -3 and so on if another file has it."""
    free, number = path, 1
    while free.exists() and not (free.is_file() and free.read_bytes() == source.encode()):
        number += 1
        free = path.with_stem(f"{path.stem}-{number}")
    try:
        free.write_bytes(source.encode())
    except OSError as error:
        raise UsageError(f"Cannot write {free}: {error.strerror}. Name another file with --out.") from error
    return free


def diff(first: Path, second: Path, out: Path) -> Diff:
    """Align two recordings, say where they part, and write a script for that op to `out`."""
    (ours, our_samples), (theirs, their_samples) = _load(first), _load(second)
    alignment = Alignment(our_samples, their_samples)
    if ours.framework != theirs.framework or alignment.shared_share < _LEAST_SHARED:
        share = f"{alignment.shared_share:.0%} of their calls"
        raise UsageError(f"{first} and {second} are of different programs, or sizes: they share {share}.")
    parting = alignment.first_parting()
    findings = tuple(_findings(alignment, parting, [len(each.fingerprints) for each in (our_samples, their_samples)]))
    environment = tuple(_differences(_facts(ours), _facts(theirs))[:_MOST_LISTED])
    if parting is None:
        return Diff(None, None, None, None, findings, environment)
    source = _script_for(parting, ours) if parting.kind == "op" else None
    script = source and str(_write_new(out, source))
    return Diff(parting.kind, parting.call.op, parting.call.location, parting.distance, findings, environment, script)
