"""The interface that ties one family of ops to one framework's calls."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import ClassVar, Generic, NamedTuple

from minrepro.frameworks.building import Usage, laid_out
from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.domains import Departure
from minrepro.model.literals import Ref, Value
from minrepro.model.program import Call, Program
from minrepro.model.size_parameters import Cost, SizeParameters, Sizes
from minrepro.model.strides import Shape
from minrepro.ops.base import Dials, O
from minrepro.ops.windows import NO_ROOM


class Slot(NamedTuple):
    """What one argument of a call is to its op."""

    role: str
    order: Shape | None = None  # which of the role's axes the argument has, if not all and in that order


class Binding(abc.ABC, Generic[O]):
    """Reads, changes and writes one family's calls. A file in a framework's `ops/` folder holds one, as `BINDING`.

    A call that is not of the form which a method expects makes it raise NoRule. That call is reduced generically.
    """

    op_type: type[O]
    targets: ClassVar[frozenset[str]]  # the exact names of the functions that `read` understands
    relatives: ClassVar[frozenset[str]] = frozenset()  # of the family's other functions, kernels and gradients
    tolerated: ClassVar[frozenset[str]] = frozenset()  # the violations to which this framework gives a meaning

    @abc.abstractmethod
    def read(self, view: CallView) -> O:
        """Return the op of a call. Where its operands disagree, the first decides."""

    @abc.abstractmethod
    def slots(self, view: CallView) -> dict[str, Slot]:
        """Return what each tensor argument would be, by its name. Those that the call lacks are ignored."""

    @abc.abstractmethod
    def build(self, op: O, usage: Usage) -> Program:
        """Return the op on new inputs, spelt as a recorded call would be."""

    def update(self, view: CallView, op: O) -> Program | None:
        """Return the program with the sizes of another op. Strides, values and other arguments stay."""
        return self.resized(view, op)

    def can_build(self, op: O, usage: Usage) -> bool:
        return True

    def not_rebuilt(self, op: O, usage: Usage) -> list[str]:
        """Return in words what `build` leaves out."""
        return []

    def spellings(self, op: O, usage: Usage) -> list[Program]:
        """Return the programs that may reach the kernel of a log, the plainest first."""
        return [self.build(op, usage)]

    def unusual_forms(self, view: CallView) -> Iterator[Departure]:
        """Yield what is odd about a call that the op's fields do not show, such as a missing batch axis."""
        yield from ()

    def rewrites(self, view: CallView) -> Iterator[Program | None]:
        """Yield simpler spellings of a call."""
        yield from ()

    def switches(self, view: CallView) -> dict[str, bool]:
        """Return what `switched` can turn on and off about a call, by its public name."""
        return {}

    def switched(self, view: CallView, name: str, is_on: bool) -> Program | None:
        """Return the program with one of the `switches` the other way."""
        return None

    def with_plain_values(self, view: CallView) -> Program:
        """Return the program with valid values in place of zeros that the op forbids."""
        return view.program

    def hidden_elements(self, call: Call) -> int:
        """Count the weights that a call makes for itself."""
        return 0

    def shapes(self, view: CallView, op: O) -> Iterator[tuple[str, Shape]]:
        """Yield the role of each operand, and its shape in the family's order. An axis that it lacks has size 1."""
        for name, (role, order) in self.slots(view).items():
            stored = view.sizes(name)
            if stored is None:
                continue
            if order is None:
                yield role, stored
            elif len(order) == len(stored):
                sizes = dict(zip(order, stored))
                yield role, tuple(sizes.get(axis, 1) for axis in range(len(op.axes()[role])))
            else:
                raise NoRule

    def resized(self, view: CallView, op: O, /, **arguments: Value) -> Program | None:
        """Return the program with the op's shape for each slot, and with these other arguments."""
        old = self.read(view)
        for name, (role, order) in self.slots(view).items():
            if (stored := view.sizes(name)) is None:
                continue
            axes, order = op.axes()[role], order or tuple(range(len(stored)))
            if any(axis.size != 1 and not axis.may_broadcast for i, axis in enumerate(axes) if i not in order):
                return None
            was, now = laid_out(old.shape(role), order), laid_out(op.shape(role), order)
            arguments[name] = tuple(new if size == full else size for size, full, new in zip(stored, was, now))
        return view.changed(**arguments)

    def violations(self, view: CallView) -> list[str]:
        op = self.read(view)
        found = list(op.violations())
        if not found:  # several arguments may have one role
            found = [text for role, shape in self.shapes(view, op) for text in op.violations({role: shape})]
        return [text for text in dict.fromkeys(found) if text not in self.tolerated]

    def misfits(self, view: CallView) -> dict[str, int]:
        """Return, by argument, the sizes that the operands give to the first axis about which they disagree."""
        op, slots = self.read(view), self.slots(view)
        names = [name for name in slots if view.sizes(name) is not None]
        by_axis: dict[str, dict[str, int]] = defaultdict(dict)
        wrong = []
        for name, (role, shape) in zip(names, self.shapes(view, op)):
            for axis, size in zip(op.axes()[role], shape):
                by_axis[axis.name][name] = size
                if size != axis.size and not (axis.may_broadcast and size == 1):
                    wrong.append(axis.name)
        return by_axis[wrong[0]] if wrong else {}

    def departures(self, view: CallView) -> Iterator[Departure]:
        with contextlib.suppress(NoRule):
            yield from self.unusual_forms(view)
        yield from map(Departure, self.violations(view))

    def _moves_all_operands(self, view: CallView) -> bool:
        """Return whether `update` keeps every tensor in step. A result of another call cannot be resized."""
        slots = self.slots(view)
        for arg in view.call.args:
            if isinstance(arg.value, Ref):
                tensor = view.program.inputs.get(arg.value.name)
                if tensor is None or (arg.name not in slots and tensor.elements > 1):
                    return False
        return True

    def has_a_dial_for_each_axis(self, view: CallView) -> bool:
        """Return False where one size of the op stands for several axes of an operand."""
        return True

    def size_parameters(self, view: CallView) -> Iterator[SizeParameters]:
        """Yield the op's dials, as ways to rebuild the program. Operands that disagree get none: they would agree."""
        op = self.read(view)
        if not self._moves_all_operands(view) or set(self.violations(view)) - {NO_ROOM}:
            raise NoRule
        for dials in op.dials():
            yield self._parameters(view, op, dials)

    def _parameters(self, view: CallView, op: O, dials: Dials[O]) -> SizeParameters:
        def op_at(sizes: Sizes) -> O:
            return dials.turned({**dials.sizes, **sizes})

        def build(sizes: Sizes) -> Program | None:
            return self.update(view, op_at(sizes))

        def can_turn(name: str) -> bool:
            """A call may be unable to spell a size, as `mm` is a batch."""
            size = dials.sizes[name]
            return size > dials.floors.get(name, 1) or build({name: size + 1}) is not None

        sizes = {name: size for name, size in dials.sizes.items() if can_turn(name)}

        @functools.cache
        def echoes() -> set[str]:
            """Return the quantities that always equal an earlier one, as `kv_heads` may `heads`."""
            samples = [op.quantities(), *(op_at({name: size + 1}).quantities() for name, size in sizes.items())]
            columns = {name: [sample[name] for sample in samples] for name in samples[0]}
            varied = [name for name, column in columns.items() if len(set(column)) > 1]
            plain = [name for name in varied if not name.endswith("_elements") and "[" not in name]
            return {name for i, name in enumerate(plain) if any(columns[name] == columns[other] for other in plain[:i])}

        def quantities(new: Sizes) -> dict[str, int] | None:
            other = op_at(new)
            if not set(other.violations()) <= set(op.violations()):
                return None
            return {name: size for name, size in other.quantities().items() if name not in echoes()}

        def cost(new: Sizes) -> Cost:
            other = op_at(new)
            return Cost(other.elements, other.work)

        return SizeParameters(sizes, build, dials.floors, quantities, cost, self.has_a_dial_for_each_axis(view))
