"""One call as an op rule sees it: its arguments by name, and a way to change them together."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from minrepro.frameworks.building import options
from minrepro.model.literals import Ref, Value
from minrepro.model.program import Call, Program
from minrepro.model.size_parameters import SizeParameters, Sizes
from minrepro.model.strides import Shape
from minrepro.model.tensor import Tensor


class NoRule(Exception):
    """The call is not of the form that the rule expects. It is then reduced generically."""


class CallView:
    """Reads and changes call `index` of a Program."""

    def __init__(self, program: Program, index: int) -> None:
        self.program = program
        self.index = index
        self.call = program.calls[index]

    def has(self, name: str) -> bool:
        return isinstance(self.call.get(name), Ref)

    def tensor(self, name: str) -> Tensor | None:
        """Return an argument that is an input of the Program. What is known of a call's result may be out of date."""
        value = self.call.get(name)
        return self.program.inputs.get(value.name) if isinstance(value, Ref) else None

    def shape(self, name: str) -> Shape:
        """Only inputs can be resized, so an operand that another call produces rules the rule out."""
        if (tensor := self.tensor(name)) is None:
            raise NoRule
        return tensor.shape

    def sizes(self, name: str) -> Shape | None:
        """Return the shape of an argument that is an input, or the sizes that it lists in place of a tensor."""
        value = self.call.get(name)
        if isinstance(value, tuple):
            return self.integers(name, len(value))
        tensor = self.tensor(name)
        return None if tensor is None else tensor.shape

    def dtype(self, name: str) -> str:
        value = self.call.get(name)
        if not isinstance(value, Ref):
            raise NoRule
        return self.program.tensors[value.name].dtype

    def named(self, *names: str) -> str:
        """Return the first of these names under which the call has an argument."""
        found = next((name for name in names if self.call.get(name) is not None), None)
        if found is None:
            raise NoRule
        return found

    def with_call(self, call: Call) -> CallView:
        return CallView(self.program.with_call(self.index, call), self.index)

    def with_options(self, /, **given: tuple[Value, Value]) -> CallView:
        """Set arguments, each given as (value, default). One that the call lacks is added unless it has its default."""
        present = {name: value for name, (value, _) in given.items() if self.call.get(name) is not None}
        added = options(**{name: pair for name, pair in given.items() if name not in present})
        call = self.call.with_values(**present).without(*(arg.name or "" for arg in added))
        return self.with_call(replace(call, args=(*call.args, *added)))

    def added_input(self, adders: Collection[str]) -> str | None:
        """Return the input that the next call adds to this one's result, as a bias is. `adders` name such calls."""
        following = self.program.calls[self.index + 1 : self.index + 2]
        if not following or following[0].name not in adders or not self.call.results:
            return None
        operands = following[0].operands
        is_of_result = len(operands) == 2 and operands[0] == self.call.results[0].name
        return operands[1] if is_of_result and operands[1] in self.program.inputs else None

    def with_tensors(self, /, **tensors: Tensor) -> Program:
        """Give the named arguments these inputs. One that served as several arguments is parted."""
        names = {}
        for name in tensors:
            old = self.call.get(name)
            is_its_own = isinstance(old, Ref) and self.call.operands.count(old.name) == 1
            names[name] = old.name if isinstance(old, Ref) and is_its_own else f"{self.index}/{name}"
        program = self.program.with_inputs({names[name]: tensor for name, tensor in tensors.items()})
        return program.with_call(self.index, self.call.with_values(**{name: Ref(names[name]) for name in tensors}))

    def integer(self, name: str, default: int | None = None) -> int:
        value = self.call.get(name, default)
        if type(value) is not int:
            raise NoRule
        return value

    def integers(self, name: str, count: int, default: int | None = None) -> Shape:
        """Return an argument that is one integer, or one for each of `count` axes."""
        value = self.call.get(name, default)
        items = value if isinstance(value, tuple) else (value,)
        numbers = tuple(item for item in items if type(item) is int)
        if len(numbers) != len(items) or len(numbers) not in (1, count):
            raise NoRule
        return numbers * count if len(numbers) == 1 else numbers

    def changed(self, /, **new: Value) -> Program | None:
        """A tensor argument takes its new value as a shape. Absent arguments are skipped."""
        shapes: dict[str, Shape] = {}
        literals: dict[str, Value] = {}
        for name, value in new.items():
            old = self.call.get(name)
            if not isinstance(old, Ref):
                literals.update({} if old is None else {name: value})
                continue
            shape = tuple(size for size in value if isinstance(size, int)) if isinstance(value, tuple) else ()
            if old.name not in self.program.inputs or shapes.setdefault(old.name, shape) != shape:
                return None
        if any(size < 0 for shape in shapes.values() for size in shape):
            return None
        resized = self.program.with_inputs({name: self.program.inputs[name].resized(s) for name, s in shapes.items()})
        return resized.with_call(self.index, self.call.with_values(**literals))

    def labelled(self, labels: Mapping[str, Sequence[str]]) -> SizeParameters:
        """Return parameters, given a name for each axis. Axes of one name move together, unless broadcast."""
        present = {name: (self.shape(name), names) for name, names in labels.items() if self.has(name)}
        if any(len(shape) != len(names) for shape, names in present.values()):
            raise NoRule
        axes = [(label, size) for shape, names in present.values() for label, size in zip(names, shape)]
        sizes = {label: max(size for other, size in axes if other == label) for label, _ in axes}
        if any(size not in (1, sizes[label]) for label, size in axes):
            raise NoRule

        def build(new: Sizes) -> Program | None:
            shapes = {
                name: tuple(new[label] if size == sizes[label] else size for label, size in zip(names, shape))
                for name, (shape, names) in present.items()
            }
            return self.changed(**shapes)

        return SizeParameters(sizes, build)
