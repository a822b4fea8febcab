"""Every message between the probe and the controller.

mypy checks the probe's side against these types, and `model.wire.received` checks what arrives. They are evaluated
only in the controller, so they may use syntax that the probe's oldest Python cannot run.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict


class ProbeOptions(TypedDict, total=False):
    """What the probe is to watch for, and how closely."""

    match: str
    nan: bool
    compare: str
    eager: bool  # compare compiled graphs with uncompiled ones
    slow: bool
    samples: str  # the kind of finding for which calls are collected
    hang: float  # seconds
    sync: bool
    is_on_each_node: bool  # a launcher has started minrepro itself, so the other nodes have their own
    light: bool  # record no public calls
    trail: bool  # save the user's source, and what their frames hold at the failure
    sources: Sources  # of functions that come to the process as a pickle
    values: bool  # save the operands of a call that fails
    save_before: list[str | None]  # the target and location of a call whose operands are saved before it runs


class DeviceUse(TypedDict, total=False):
    """The GPU of the call that failed, or else of the latest call that was new."""

    uuid: str
    peak_bytes: int  # the most that the framework's allocator has held on it


class HeldDescription(TypedDict):
    """Live tensors of one origin."""

    bytes: int
    count: int
    what: str | None
    location: str | None


class MemoryDescription(TypedDict):
    """The memory that has run out."""

    on_gpu: bool
    capacity: int
    in_use: int
    held: list[HeldDescription]
    by_step: list[list[int]]  # a step, and the use as its backward pass began


class TurnDescription(TypedDict):
    """Where a loop of the user's stands."""

    loop: str  # its line; or "epoch" or "batch", in Keras
    turn: int | None  # counted from 1; None if it has no counter


class MadeDescription(TypedDict):
    """A symbolic tensor, and the op that made it."""

    shape: list[int]  # -1 for a size that is left open
    dtype: str
    op: str | None
    location: str | None
    parents: list[int]  # by their places in the same list
    is_operand: bool  # of the call that failed


class SceneDescription(TypedDict, total=False):
    """What the stack of a failure shows."""

    packages: list[str]  # those that are installed and have a frame on it
    module: str | None  # the path of the layer that was running
    weights: dict[str, str]  # the path of each parameter and buffer, by the number of its storage
    step: int  # backward passes that had finished
    turns: list[TurnDescription]  # the training loop last, after those around it
    library_line: str | None  # the innermost line of a library that the user's code had called
    script_line: str | None  # the script's own, where the innermost line is in a module on PYTHONPATH
    memory: MemoryDescription
    has_uncounted_calls: bool  # some were skipped, so a call may have succeeded more often than the journal says


class ProcessDescription(TypedDict):
    """What a traced process knows about itself. It is rewritten as more becomes known."""

    pid: int
    parent: int
    python: str
    argv: list[str]  # of the script or module that it runs
    rank: int | None
    frameworks: list[str]  # in the order of their import
    libraries: list[str]
    env: dict[str, str]  # the variables that choose kernels
    own_env: dict[str, str]  # all that the process has set for itself, so that secrets among them are redacted
    device: DeviceUse
    scene: SceneDescription
    unexamined: list[str]  # what a check such as --compare has not looked at, and why
    device_env: dict[str, str]  # the variables that choose a device, as they are now
    environment: dict[str, Any]  # versions and hardware


class _Array(TypedDict):
    shape: list[int]
    dtype: str


class TensorDescription(_Array, total=False):
    """A tensor without its values. A missing key has the default of `model.tensor.Tensor`."""

    device: str
    strides: list[int] | None
    start: int
    offset: int
    requires_grad: bool
    leaf: bool
    form: str
    dynamic: list[int]
    levels: list[int]
    placements: list[Any]  # for each axis of a mesh: its size, the kind of placement, and the axis that is sharded
    path: list[int]  # for a result, its place in what the call returned


class _Argument(TypedDict):
    name: str | None
    value: Any


class ArgumentDescription(_Argument, total=False):
    """One argument of a call. It is optional if it has a `default`."""

    keyword: bool
    default: Any
    structural: bool  # it configures the op, so a script spells it as a literal


class _Region(TypedDict):
    kind: str
    options: dict[str, Any]


class RegionDescription(_Region, total=False):
    """A context that a call ran in, such as autocast."""

    number: int  # tells it from its neighbours of the same kind


class Invocation(TypedDict):
    """A function and its arguments."""

    target: str
    args: list[ArgumentDescription]


class CallDescription(Invocation, total=False):
    """A call, as a graph or the journal holds it."""

    regions: list[RegionDescription]
    location: str | None
    replayable: bool


class _Template(CallDescription):
    framework: str
    phase: str


class CallTemplate(_Template, total=False):
    """The part of a journal line that repeats from step to step."""

    operands: list[TensorDescription]
    settings: dict[str, Any]
    graph: str


class CollectiveRecord(TypedDict):
    """A collective that a rank is about to make."""

    rank: int
    world_size: int
    backend: str
    group: str
    members: list[int] | None  # None for the group of all ranks
    number: int | None  # of the collectives that the group has made before
    call: CallDescription
    operands: list[TensorDescription]


class RaisedRecord(TypedDict):
    """The error of a call, written by the innermost call that it passes through."""

    type: str
    message: str
    time: float
    details: dict[str, Any]


class ValuesHeader(_Array):
    """The first line of a file of raw values."""


class ErrorLink(TypedDict):
    """One exception of a chain."""

    type: str
    module: str
    message: str
    serial: int | None  # of the call that raised it
    location: str | None
    raised_in: str | None  # the installed package of the innermost frame
    is_over_framework: bool  # that package is built on a framework
    was_handled: bool  # the script would have gone on after it, but for the link before


# Why an error is taken for the process's failure, from the weakest evidence to the strongest.
Evidence = Literal["printed", "exited", "uncaught", "failed a test"]


class ErrorEnding(TypedDict):
    """An error that may have ended the process, outermost first."""

    evidence: Evidence
    chain: list[ErrorLink]
    time: float


class Finding(TypedDict):
    """What the user asked to watch for has happened, and the probe has stopped the run."""

    kind: str
    serial: int
    message: str
    details: dict[str, Any]
    time: float


class Sources(TypedDict):
    """The user's code as the job ran it."""

    texts: dict[str, str]  # by file name
    cells: list[str]  # the names of a notebook's cells, in the order in which they ran


class Fact(TypedDict):
    """Source that can stand for the value of an expression."""

    plain: str  # with ones or zeros in its tensors
    alike: str  # with values in the range of the real ones
    is_faithful: bool  # False where more than the numbers is lost, such as a tensor's history or its sharding


class TrailFrame(TypedDict):
    """One frame of the user's code."""

    file: str
    line: int
    function: str
    via: list[str]  # the modules of the frames between the previous one and this
    facts: dict[str, Fact]  # by an expression: a local variable, an attribute of one, or its length


class Trail(TypedDict):
    """The user's frames at a failure, from the outermost in."""

    frames: list[TrailFrame]
    globals: dict[str, Fact]  # of the outermost frame
    models: list[str]  # expressions for the models that the frames hold
    model_call: str | None  # the call that a library, such as a trainer, was making of one of those


class _Spread(TypedDict, total=False):
    spreads: dict[str, int]  # for each operand of indices, by position: how many equally likely values collide as often


class TimedCall(_Spread):
    """The seconds in a step of all the calls that are like the event `serial`."""

    op: str
    serial: int
    forward: float
    backward: float


class Difference(TypedDict, total=False):
    """How far the results of a repeated call are apart."""

    difference: float  # as a share of the largest value
    is_rounding: bool


class _Remarks(Difference, total=False):
    is_random: bool
    of_gradient: bool


class SampleDescription(_Remarks):
    """A call that is to be looked at after the run. The event `serial` describes it in full."""

    serial: int
    op: str
    location: str | None
    form: str  # the dtypes and shapes of its first operands


class ServerOptions(TypedDict):
    """How a fork server starts."""

    control: int  # the descriptor of the socket on which it is asked for workers
    controller: int | None  # the process to die with, unless a sandbox stands between them
    framework: str | None  # with one, workers can be used again
    preload: list[str]


class Confinement(TypedDict):
    """The sandbox that a worker enters before it runs its one script."""

    kind: str
    writable: list[str]
    is_sealed: bool  # a guard keeps its sockets and signals inside


class TrialRequest(TypedDict):
    """Asks a worker to run the script in a folder."""

    folder: str
    log: str
    in_thread: bool
    ranks_env: dict[str, str] | None  # for a script that starts processes of its own
    gpu_fraction: float | None  # of the GPU's memory, which the framework's allocator must keep within
    most_kept_bytes: int  # of the GPU's memory; a worker that cannot give back the rest ends after the trial
    confinement: Confinement | None


class WorkerMessage(TypedDict):
    """A worker has started, has finished a trial, or has died."""

    pid: int
    status: int | None  # None in the first message
    usable: bool


class Observed(TypedDict):
    """The results of one call of a script that was rendered for observation."""

    call: int
    results: list[TensorDescription]
