"""The calls of one training step, kept so that they can be made again without the user's code.

Only the step's inputs are kept alive. Each result is remembered as a number, and is computed anew in a replay.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import torch

from ..frames import as_if_at
from ..protocol import SceneDescription
from . import contexts
from .nonfinite import WRITES_IN_PLACE
from .recorder import Callee
from .tensors import tensors_in

_MOST_CALLS = 20_000
_MOST_BYTES = 1 << 30  # of the inputs, which a loop without an optimizer would pile up
_LARGE_BYTES = 64 << 20  # a larger input is a data set or a weight, which the script holds anyway


class _Result(NamedTuple):
    """Stands for a tensor that an earlier call has returned."""

    number: int


class Entry(NamedTuple):
    """One call."""

    function: Any
    callee: Callee
    args: Any
    kwargs: dict[str, Any]
    flags: contexts.Flags
    line: tuple[str, int] | None
    results: range


@contextlib.contextmanager
def _under(flags: contexts.Flags, with_gradients: bool) -> Iterator[None]:
    is_grad_enabled, _, *casts = flags
    dtypes = dict(casts)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(is_grad_enabled and with_gradients))
        for device in ("cpu", "cuda") if torch.cuda.is_initialized() else ("cpu",):
            stack.enter_context(torch.autocast(device, dtypes.get(device), enabled=device in dtypes))
        yield


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_mapped(item, change) for item in value])
    return change(value)


def _identity(tensor: Any) -> tuple[int, int]:
    """Python gives a dead tensor's id to another, and the allocator its memory. Both at once are rare."""
    return id(tensor), tensor.data_ptr()


class Tape:
    """Grows call by call, from the end of one optimizer's step to the end of the next."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._moments: dict[int, SceneDescription] = {}  # of each backward pass, by the number of its entry
        self._numbers: dict[tuple[int, int], _Result] = {}
        self._count = 0
        self._bytes = 0
        self._cpu_random = torch.get_rng_state()
        self._gpu_random = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    @property
    def is_full(self) -> bool:
        return len(self.entries) > _MOST_CALLS or self._bytes > _MOST_BYTES

    def _kept(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or type(value) is torch.nn.Parameter:
            return value
        known = self._numbers.get(_identity(value))
        if known is None:
            self._bytes += value.nbytes if value.nbytes < _LARGE_BYTES else 0
        return known or value

    def arguments(self, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Return a call's arguments as the tape keeps them. This comes before the call, which may write to them."""
        kept = [_mapped(value, self._kept) for value in args]
        is_an_input = bool(kept) and type(kept[0]) is torch.Tensor and kept[0].is_floating_point()
        if is_an_input and WRITES_IN_PLACE.search(callee.target) and kept[0].nbytes < _LARGE_BYTES:
            kept[0] = kept[0].detach().clone()
        return kept, {name: _mapped(value, self._kept) for name, value in kwargs.items()}

    def add(self, function: Any, callee: Callee, arguments: Any, line: tuple[str, int] | None, result: Any) -> None:
        first = self._count
        for tensor in tensors_in(result):
            self._numbers[_identity(tensor)] = _Result(self._count)
            self._count += 1
        args, kwargs = arguments
        self.entries.append(Entry(function, callee, args, kwargs, contexts.flags(), line, range(first, self._count)))

    def note_moment(self, moment: SceneDescription) -> None:
        """Say when the next call is made, which is a backward pass. The calls since the last one count as its own."""
        self._moments[len(self.entries)] = moment

    def replay(
        self,
        copy_of: Callable[[Any], Any],
        weights: Mapping[int, Any],
        with_gradients: bool,
        go_to: Callable[[SceneDescription | None], None],
        wanted: Any = None,
    ) -> Any:
        """Make the calls again, each as if from its own line, and return the new counterpart of the tensor `wanted`.

        `weights` holds older values, by the ids of the parameters. No tensor of the script's is written to.
        `go_to` is told before each call when that was first made, or None if no backward pass has followed it.
        """
        results: dict[int, Any] = {}
        inputs: dict[int, Any] = {}

        def value_of(kept: Any) -> Any:
            if isinstance(kept, _Result):
                return results[kept.number]
            if isinstance(kept, torch.Tensor) and id(kept) not in inputs:
                with torch._C.DisableTorchFunction(), torch.no_grad():
                    source = weights.get(id(kept), kept).detach()
                    is_shared = kept.nbytes > _LARGE_BYTES or id(kept) in weights
                    inputs[id(kept)] = (source if is_shared else copy_of(source)).requires_grad_(kept.requires_grad)
            return inputs[id(kept)] if isinstance(kept, torch.Tensor) else kept

        with torch.random.fork_rng([] if self._gpu_random is None else [torch.cuda.current_device()]):
            torch.set_rng_state(self._cpu_random)
            if self._gpu_random is not None:
                torch.cuda.set_rng_state(self._gpu_random)
            for number, entry in enumerate(self.entries):
                go_to(next((moment for end, moment in self._moments.items() if end >= number), None))
                if self._is_replayed(entry, with_gradients):
                    # A call fails here whose graph a custom function had tied together, and then all that need it.
                    with contextlib.suppress(RuntimeError, KeyError), _under(entry.flags, with_gradients):
                        args = _mapped(entry.args, value_of)
                        kwargs = {name: _mapped(value, value_of) for name, value in entry.kwargs.items()}
                        result = as_if_at(entry.line, entry.function, args, kwargs)
                        results.update(zip(entry.results, tensors_in(result)))
        kept = None if wanted is None else self._kept(wanted)
        return results.get(kept.number) if isinstance(kept, _Result) else None

    @staticmethod
    def _is_replayed(entry: Entry, with_gradients: bool) -> bool:
        """A write to a large input is left out, since that input is not copied."""
        written = entry.args[0] if entry.args and WRITES_IN_PLACE.search(entry.callee.target) else None
        is_harmless = not isinstance(written, torch.Tensor) or written.nbytes <= _LARGE_BYTES
        return is_harmless and (with_gradients or not entry.callee.is_backward)
