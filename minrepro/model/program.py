"""The one description of a computation that all frameworks share.

A Program is a flat list of calls. Nesting (autocast, jit, grad, scan) is a tag on each call, so that dropping a
call or unwrapping a region is the same edit at any depth. Renderers group neighbours that carry the same tag.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from minrepro.model.literals import Ref, Value, leaves, map_leaves, require_dotted_name
from minrepro.model.tensor import Tensor

MAX_WORLD_SIZE = 8  # each rank is a process
FILLS_NEW_MEMORY = "fills_new_memory"  # a setting, with which output that an op leaves unwritten is always NaN


@dataclass(frozen=True)
class Arg:
    """One argument of a call, or one option of a region."""

    name: str | None  # None where the signature is unknown
    value: Value
    keyword: bool = False
    optional: bool = False  # the call is well-formed without it

    def __post_init__(self) -> None:
        if self.name is not None and not (self.name.isascii() and self.name.isidentifier()):
            raise ValueError(f"not an argument name: {self.name[:80]!r}")

    @staticmethod
    def option(name: str, value: Value) -> Arg:
        return Arg(name, value, keyword=True, optional=True)


def _operands_of(args: Iterable[Arg]) -> tuple[str, ...]:
    return tuple(leaf.name for arg in args for leaf in leaves(arg.value) if isinstance(leaf, Ref))


def _mapped(args: Iterable[Arg], change: Callable[[Value], Value]) -> tuple[Arg, ...]:
    return tuple(replace(arg, value=map_leaves(arg.value, change)) for arg in args)


@dataclass(frozen=True)
class CallResult:
    """A tensor that a call returns. `tensor` is as last observed, and lags behind shrinking."""

    name: str
    tensor: Tensor
    path: tuple[int, ...] = ()  # indices into a returned tuple


@dataclass(frozen=True)
class Region:
    """A context or transform around neighbouring calls, such as autocast or jit.

    Its options are its arguments that are not functions. They may be tensors, as the predicate of a branch is.
    """

    kind: str
    options: tuple[Arg, ...] = ()
    number: int = 0  # tells two neighbouring regions of one kind apart
    body: int = 0  # which of its functions the call stands in, where it takes several

    @property
    def whole(self) -> Region:
        """Return what the tags of all its bodies have in common."""
        return replace(self, body=0)

    @property
    def operands(self) -> tuple[str, ...]:
        return _operands_of(self.options)

    def get(self, name: str, default: Value = None) -> Value:
        return next((option.value for option in self.options if option.name == name), default)


@dataclass(frozen=True)
class Call:
    """One use of a framework's function."""

    target: str
    args: tuple[Arg, ...] = ()
    results: tuple[CallResult, ...] = ()
    regions: tuple[Region, ...] = ()  # outermost first
    # A sink differentiates its first argument, which follows whatever was computed last when calls are dropped. One
    # that returns gradients lists in `inputs` the tensors that they are taken for.
    sink: bool = False
    location: str | None = None  # "file:line" in the user's code
    is_stand_in: bool = False  # the user has made no such call: it fills a region whose body does not matter

    def __post_init__(self) -> None:
        require_dotted_name(self.target)

    @property
    def name(self) -> str:
        return self.target.rpartition(".")[2]

    @cached_property
    def operands(self) -> tuple[str, ...]:
        return _operands_of(self.args)

    @cached_property
    def needs(self) -> tuple[str, ...]:
        """Return its operands, and then those of its regions."""
        return (*self.operands, *(name for region in self.regions for name in region.operands))

    def get(self, name: str, default: Value = None) -> Value:
        return next((arg.value for arg in self.args if arg.name == name), default)

    def with_values(self, /, **values: Value) -> Call:
        """Change the named arguments that are present."""
        args = (replace(arg, value=values[arg.name]) if arg.name in values else arg for arg in self.args)
        return replace(self, args=tuple(args))

    def without(self, *names: str) -> Call:
        return replace(self, args=tuple(arg for arg in self.args if arg.name not in names))

    def map_leaves(self, change: Callable[[Value], Value]) -> Call:
        return replace(self, args=_mapped(self.args, change))

    def substituted(self, values: Mapping[str, Value]) -> Call:
        def change(leaf: Value) -> Value:
            return values.get(leaf.name, leaf) if isinstance(leaf, Ref) else leaf

        if not any(name in values for name in self.needs):
            return self
        regions = tuple(replace(region, options=_mapped(region.options, change)) for region in self.regions)
        return replace(self.map_leaves(change), regions=regions)


@dataclass(frozen=True)
class Check:
    """The assertion on the last call's values that ends a script whose failure raises nothing."""

    kind: str  # only the symptom reads this
    tolerance: float = 0.0
    of_gradient: bool = False  # where no call of the Program takes it
    spelling: str = ""  # the name of the one that the calls are timed against


@dataclass(frozen=True)
class Program:
    """Input tensors, the calls on them, and the settings that they run under."""

    inputs: dict[str, Tensor]
    calls: tuple[Call, ...]
    settings: dict[str, Value] = field(default_factory=dict)  # only those that differ from the default
    env: dict[str, str] = field(default_factory=dict)
    check: Check | None = None
    free_bytes: int | None = None  # the calls have only this much device memory
    is_limited: bool = False  # that is by a limit on the allocator, and not by a ballast that takes the rest
    world_size: int = 0  # the ranks that its script starts, if its calls are collectives

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Return inputs and results by name."""
        return {**self.inputs, **{result.name: result.tensor for call in self.calls for result in call.results}}

    @property
    def regions(self) -> tuple[Region, ...]:
        return tuple(dict.fromkeys(region for call in self.calls for region in call.regions))

    @property
    def ends_in_gradient(self) -> bool:
        is_checked = self.check is not None and self.check.of_gradient
        return is_checked or self.calls[-1].sink or any(region.kind == "grad" for region in self.calls[-1].regions)

    @property
    def on_gpu(self) -> bool:
        return any(tensor.device != "cpu" for tensor in self.tensors.values())

    @property
    def largest_input_bytes(self) -> int:
        return max((tensor.storage_elements * tensor.item_bytes for tensor in self.inputs.values()), default=0)

    @property
    def device_bytes(self) -> int:
        """Return the least device memory that a run takes: that of the inputs, and of the largest result."""
        sizes = {n: t.storage_elements * t.item_bytes for n, t in self.tensors.items() if t.device == "cuda"}
        inputs = sum(size for name, size in sizes.items() if name in self.inputs)
        if self.is_limited and self.free_bytes is not None:
            return inputs + self.free_bytes
        return inputs + max((size for name, size in sizes.items() if name not in self.inputs), default=0)

    def with_calls(self, calls: Iterable[Call]) -> Program:
        """Return the Program with other calls.

        A result that lost its producer becomes an input, and unused inputs go.
        """
        kept = tuple(calls)
        produced = {result.name for call in kept for result in call.results}
        needed = (name for call in kept for name in call.needs if name not in produced)
        inputs = {name: self.tensors[name] for name in needed}
        for name, tensor in inputs.items():
            if tensor.like is not None and tensor.like not in produced:
                inputs[name] = replace(tensor, like=None)
        return replace(self, inputs=inputs, calls=kept)

    def with_call(self, index: int, call: Call) -> Program:
        return self.with_calls((*self.calls[:index], call, *self.calls[index + 1 :]))

    def with_inputs(self, changed: Mapping[str, Tensor]) -> Program:
        return replace(self, inputs={**self.inputs, **changed})

    def map_inputs(self, change: Callable[[Tensor], Tensor]) -> Program:
        return self.with_inputs({name: change(tensor) for name, tensor in self.inputs.items()})

    def substituted(self, values: Mapping[str, Value]) -> Program:
        return self.with_calls(call.substituted(values) for call in self.calls)

    def without_regions(self, *regions: Region) -> Program:
        calls = (replace(call, regions=tuple(r for r in call.regions if r not in regions)) for call in self.calls)
        unwrapped = replace(self, calls=tuple(calls))
        return unwrapped.with_calls(unwrapped.calls) if any(region.operands for region in regions) else unwrapped

    def within(self, *regions: Region) -> Program:
        """Return the Program with all its calls inside these regions, outermost first."""
        return replace(self, calls=tuple(replace(call, regions=(*regions, *call.regions)) for call in self.calls))

    def ancestors(self, index: int) -> list[int]:
        """Return indices of the calls that feed call `index`, and `index` itself."""
        needed, found = set(self.calls[index].operands), [index]
        for earlier in range(index - 1, -1, -1):
            if any(result.name in needed for result in self.calls[earlier].results):
                needed.update(self.calls[earlier].operands)
                found.append(earlier)
        return found[::-1]
