"""What the probe saw of one failing process."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from minrepro.model.details import Details, ErrorDetails, WrongValue
from minrepro.model.failure import Failure
from minrepro.model.literals import Value
from minrepro.model.masking import Mask
from minrepro.model.memory import Memory
from minrepro.model.messages import is_from_runtime
from minrepro.model.program import Call, Program
from minrepro.model.ranks import Rank
from minrepro.model.report import Turn
from minrepro.model.tensor import Data, Tensor

_LONG_STEP = 1000  # calls
_NAMING_FIELDS = ("name", "primitive", "target", "function")  # of a graph


def _graph_fields(data: Any, key: str) -> Iterator[Any]:
    """Yield the plain values of all the fields of this name, at any depth of a graph's JSON."""
    if isinstance(data, dict) and isinstance(data.get(key), str | list):
        yield data[key]
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _graph_fields(item, key)


@dataclass(frozen=True)
class Operand:
    """A tensor as one call saw it. Two operands are the same tensor if their `identity` is equal."""

    storage: int  # 0 where the tensor has none
    start: int  # its true offset in that storage
    tensor: Tensor

    @property
    def place(self) -> tuple[object, ...]:
        """Return what is equal for two operands that are the same memory."""
        return (self.storage, self.start, self.tensor.shape, self.tensor.strides, self.tensor.dtype)

    @property
    def identity(self) -> tuple[object, ...]:
        return (*self.place, self.tensor.requires_grad)


@dataclass(frozen=True)
class Event:
    """One call, written before it ran. In `call`, `Ref("2")` is `operands[2]`."""

    serial: int
    call: Call
    operands: tuple[Operand, ...] = ()
    outputs: tuple[Operand, ...] = ()  # one for each of `call.results`
    finished: bool = True
    replayable: bool = True  # False if an argument was no literal
    parent: int = 0  # the serial of the call that this one ran inside
    sequence: int = -1  # autograd's number for the first node that this call made
    node: int = -1  # in a backward pass, the number of the node that was running
    successes: int = 0  # how often the same call had already returned
    settings: dict[str, Value] = field(default_factory=dict)
    graph: str | None = None  # a key of `Recording.graphs`, where this event compiles or runs one
    phase: str = "forward"


@dataclass(frozen=True)
class Scene:
    """What the stack of the failure showed."""

    packages: tuple[str, ...] = ()  # by the names under which they are imported
    module: str | None = None  # the path of the layer that was running
    step: int | None = None  # backward passes that had finished
    weights: dict[str, str] = field(default_factory=dict)  # the path of a parameter or buffer, by its storage
    memory: Memory | None = None  # if that ran out
    turns: tuple[Turn, ...] = ()  # the training loop last, after those around it
    library_line: str | None = None
    script_line: str | None = None
    has_uncounted_calls: bool = False  # then a call may have succeeded more often than its event says


@dataclass(frozen=True)
class Recording:
    """A failure and the calls that led to it. Format version 1 stores it under these field names."""

    framework: str
    failure: Failure
    culprit: int | None = None  # the serial of the event that failed, where that is known
    events: tuple[Event, ...] = ()  # the most recent, oldest first
    earlier: tuple[Event, ...] = ()  # the first of each distinct call, since the start of the run
    graphs: dict[str, Any] = field(default_factory=dict)  # JSON that only the framework's own lift reads
    values: dict[str, Data] = field(default_factory=dict)  # by "serial.operand"
    env: dict[str, str] = field(default_factory=dict)
    device_env: dict[str, str] = field(default_factory=dict)  # the command's own choice of device; never sent
    environment: dict[str, Any] = field(default_factory=dict)  # versions and hardware
    free_bytes: tuple[int, ...] = ()  # free device memory over the run, the last at the failure
    peak_bytes: int = 0  # the most device memory that the framework had held, or 0 if that is not known
    gpu_uuid: str | None = None  # of the failing operand's device; never in a file that is sent
    details: Details = field(default_factory=ErrorDetails)
    imported: tuple[str, ...] = ()  # the frameworks of the process, in the order of their import
    libraries: tuple[str, ...] = ()  # the CUDA files that it had loaded; never in a file that is sent
    rank: int | None = None
    total_ops: int = 0
    seconds: float = 0.0
    time: float = 0.0  # of the failure, since the epoch
    scene: Scene = field(default_factory=Scene)
    ranks: tuple[Rank, ...] = ()  # of a job that hung or has made collectives, as far as they ran on this machine

    @property
    def is_outside_ops(self) -> bool:
        """Say whether the error came from the framework's own checks, and is not the late word of a device."""
        failure = self.failure
        is_checked = failure.kind == "exception" and not failure.type.startswith("Exit status")
        return self.culprit is None and is_checked and not is_from_runtime(f"{failure.type}: {failure.message}")

    @property
    def has_lost_its_step(self) -> bool:
        """Say whether the ring has overflowed within the step that failed."""
        ends = [event for event in self.events if event.phase == "backward" and event.node < 0 and event.finished]
        return len(self.events) > _LONG_STEP and self.events[0].serial > 1 and not ends

    @property
    def error_details(self) -> ErrorDetails:
        """The details of an error. They are empty for a failure of another kind."""
        return self.details if isinstance(self.details, ErrorDetails) else ErrorDetails()

    @property
    def formula(self) -> str | None:
        """The framework's own function that has made the call with the wrong value, if the user has not."""
        return self.details.formula if isinstance(self.details, WrongValue) else None

    @property
    def has_no_op(self) -> bool:
        """Whether the error came from the framework's own checks, from batching, or from a call that reads data."""
        culprit = self.event(self.culprit)
        is_unspellable = culprit is not None and not culprit.replayable and culprit.node < 0 and culprit.graph is None
        return self.is_outside_ops or is_unspellable or self.error_details.is_batching

    @property
    def has_waiting_ranks(self) -> bool:
        return any(rank.waits_in for rank in self.ranks)

    @cached_property
    def mask(self) -> Mask:
        """The mask for messages about this run. It admits the sizes and the names that the recording holds."""
        events = (*self.earlier, *self.events)
        tensors = {operand.tensor for event in events for operand in (*event.operands, *event.outputs)}
        mask = Mask.of(tensors, (event.call for event in events))
        sizes = {size for shape in _graph_fields(self.graphs, "shape") for size in shape or () if type(size) is int}
        names = [name for key in _NAMING_FIELDS for name in _graph_fields(self.graphs, key)]
        names += [self.scene.module, *self.scene.weights.values(), *self.environment.values()]
        return replace(mask, sizes=mask.sizes | sizes).with_names(name for name in names if isinstance(name, str))

    def could_have_held(self, program: Program) -> bool:
        """Say whether its inputs fit the memory that ran out. A graph describes values that were never made."""
        return self.scene.memory is None or program.largest_input_bytes <= self.scene.memory.capacity

    @cached_property
    def _by_serial(self) -> dict[int, Event]:
        return {event.serial: event for event in (*self.earlier, *self.events)}

    def any_event(self, serial: int) -> Event | None:
        """Return a recent event, or the first of a distinct call."""
        return self._by_serial.get(serial)

    def event(self, serial: int | None) -> Event | None:
        return next((event for event in reversed(self.events) if event.serial == serial), None)
