"""The part of rendering that all frameworks share: names, literals, nesting and inlining."""

from __future__ import annotations

import abc
import itertools
import keyword
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from minrepro.frameworks.spelling import indented, list_text, number_text, numpy_values, quoted, tuple_text
from minrepro.model.expressions import as_call
from minrepro.model.literals import ELLIPSIS, Apply, Lambda, Parameter, Ref, Slice, Symbol, Value, leaves
from minrepro.model.program import Arg, Call, CallResult, Program, Region
from minrepro.model.script import OBSERVE, Script
from minrepro.model.tensor import Data, Tensor

MAX_LITERAL_ELEMENTS = 16
BATCH_SIZE = "batch_size"  # an option of a vmap region. Without it, the batch has one item.
_INLINE_WIDTH = 64
_UNSPOKEN_DTYPES = ("float32", "int64")  # a script leaves these out, so its data must bring them
_LAMBDA_WIDTH = 72
_SHORT_NAMES = {
    "x": ("input", "self", "lhs", "operand", "a", "x", "value_", "tensor", "tensors", "features", "images", "data"),
    "w": ("weight", "weights", "filter", "filters", "kernel", "params", "scale"),
    "b": ("bias",),
    "q": ("query",),
    "k": ("key",),
    "v": ("value",),
    "mask": ("attn_mask", "mask"),
    "grad": ("gradient", "grad_output", "grad_out", "out_backprop", "grad"),
    "mean": ("running_mean", "mean"),
    "var": ("running_var", "variance"),
    "index": ("index", "indices"),
    **{name: (name,) for name in ("grid", "target", "labels", "logits", "src", "lengths", "h", "c")},
}
_SHORT_NAME_OF = {long: short for short, longs in _SHORT_NAMES.items() for long in longs}


@dataclass
class Body:
    """The calls of a region, as a function."""

    parameters: list[str]
    operands: list[Tensor]
    lines: list[str]
    returns: list[str]
    results: list[Tensor]
    others: list[Body] = field(default_factory=list)  # the region's further functions

    @property
    def returned(self) -> str:
        return tuple_text(self.returns) if len(self.returns) > 1 else "".join(self.returns) or "None"

    @property
    def statements(self) -> list[str]:
        return self.lines if self.lines and not self.returns else [*self.lines, f"return {self.bare_returned}"]

    @property
    def bare_returned(self) -> str:
        return _unbracketed(self.returned)


class Writer(abc.ABC):
    """Renders one Program, once. A framework says how to spell a tensor, a call and a region."""

    framework: str
    imports: tuple[tuple[str, str], ...]  # (pattern, statement): the statement is written if the body has the pattern
    # Expressions about the tensor in the braces.
    all_finite: str
    any_nan: str

    def __init__(self, program: Program, observe: bool = False) -> None:
        self.program = program
        self.observe = observe
        self.text: dict[str, str] = {}  # tensor -> the variable or expression that stands for it
        self.files: dict[str, Data] = {}
        self.keep: set[str] = set()  # results that the lines after the calls need
        self.definitions: list[str] = []  # lines that come once, after the inputs and before all calls
        self.sources: list[str] = []  # the user's own code, which comes after the imports
        self.makes_layers_once = False  # among the definitions, and not where they are called
        self.draws_with_numpy = False  # whose random numbers are the same in every release of the framework
        self.nudge = 0.0  # the share by which each float of the inputs is then moved at random
        # Is asked before `apply_region`, and may write the region in its place.
        self.intercept: Callable[[Region, Body, list[str]], str | None] = lambda *_: None
        self._next_number: Counter[str] = Counter()
        self._first_users = {name: call for call in reversed(program.calls) for name in call.operands}
        self._uses = Counter(name for call in program.calls for name in call.needs)
        self._taken: set[str] = set()
        self._position = {id(call): index for index, call in enumerate(program.calls)}
        self._followed = {tensor.like for tensor in program.inputs.values()}

    @abc.abstractmethod
    def tensor(self, tensor: Tensor, name: str) -> str:
        """Return an expression that makes an input."""

    @abc.abstractmethod
    def call(self, call: Call) -> str:
        """Return an expression, in parentheses if it is an operator; or a statement, if the call has no result."""

    @abc.abstractmethod
    def apply_region(self, region: Region, body: Body, lines: list[str]) -> str:
        """Return an expression that runs `body` under the region and yields what it returns.

        This may add to `lines`.
        """

    @abc.abstractmethod
    def plain_lines(self) -> list[str]:
        """Return everything after the imports. It is built from `input_lines` and `call_lines`."""

    @abc.abstractmethod
    def checked_lines(self, assertion: Callable[[str], str]) -> list[str]:
        """Return the same, and then an assertion on each value that the program ends with, given its expression."""

    @abc.abstractmethod
    def value_lines(self) -> tuple[list[str], list[str]]:
        """Return the same without any assertion, and the expressions of all the values that no call goes on to use."""

    def keep_unused_results(self) -> list[str]:
        """Give a variable to each result that no call uses, and return the names of those."""
        names = [result.name for call in self.program.calls for result in call.results if not self._uses[result.name]]
        self.keep.update(names)
        return names

    @property
    def has_random_inputs(self) -> bool:
        """Whether the framework draws any."""
        return not self.draws_with_numpy and any(tensor.values.is_random for tensor in self.program.inputs.values())

    @abc.abstractmethod
    def compared_lines(self, assertion: str) -> list[str]:
        """Return the same, run on the GPU and on the CPU, and then an assertion on their values, `got` and `want`."""

    @abc.abstractmethod
    def setting_lines(self) -> list[str]:
        """Return the lines that come first, and set the framework's flags."""

    def seed_lines(self) -> list[str]:
        return []

    def beside(self, program: Program, text: dict[str, str]) -> Writer:
        """Return a writer of other calls for the same script. `text` has the expressions of their inputs."""
        other = type(self)(program)
        other.text, other._taken = text, set(self._taken)
        other.definitions, other.makes_layers_once = self.definitions, self.makes_layers_once
        return other

    def defined(self, wanted: str, expression: str) -> str:
        """Return the name under which the definitions hold an expression."""
        names = {line.partition(" = ")[2]: line.partition(" = ")[0] for line in self.definitions}
        if expression not in names:
            names[expression] = self.new_name(wanted)
            self.definitions.append(f"{names[expression]} = {expression}")
        return names[expression]

    def context(self, region: Region) -> str | None:
        """Return the first line, without its colon, of a region that is a block and not a function."""
        return None

    def literal(self, value: Value) -> str:
        if isinstance(value, Ref):
            return self.text[value.name]
        if isinstance(value, Symbol):
            return "..." if value == ELLIPSIS else value.name
        if isinstance(value, Parameter):
            return value.name
        if isinstance(value, Lambda):
            body = tuple_text(map(self.literal, value.body)) if isinstance(value.body, tuple) else None
            return self._lambda(value.parameters, body or self.literal(value.body))
        if isinstance(value, Apply):
            return self.call(as_call(value))
        if isinstance(value, Slice):
            return "slice" + tuple_text(map(self.literal, value.parts))
        if isinstance(value, tuple):
            items = [self.literal(item) for item in value]
            return f"[{', '.join(items)}]" if any(isinstance(item, Ref) for item in value) else tuple_text(items)
        if isinstance(value, str):
            return quoted(value)
        return "None" if value is None else number_text(value)

    def arguments(self, args: Sequence[Arg]) -> str:
        positional = [_bare(self.literal(arg.value), arg.value) for arg in args if not (arg.keyword and arg.name)]
        named = [self._keyword_argument(arg.name, arg.value) for arg in args if arg.keyword and arg.name]
        return ", ".join(positional + named)

    def options_text(self, region: Region, *own: str) -> str:
        """Return a region's options as further arguments, without those named in `own`."""
        given = [option for option in region.options if option.name not in own]
        return f", {self.arguments(given)}" if given else ""

    def options_of(self, region: Region, body: Body) -> str:
        """Return the further arguments of a transform."""
        return self.options_text(region, BATCH_SIZE)

    def _keyword_argument(self, name: str, value: Value) -> str:
        """A parameter may have a name that Python reserves, as `from` of PyTorch's `uniform_` does."""
        if keyword.iskeyword(name):
            return f'**{{"{name}": {self.literal(value)}}}'
        return f"{name}={self.literal(value)}"

    def data(self, tensor: Tensor, name: str) -> str | None:
        """Return the values as a list or as numpy's array, unless the framework is to make them."""
        text = self._recorded(tensor, name)
        is_drawn = self.draws_with_numpy and tensor.values.is_random
        is_nudged = self.nudge > 0 and tensor.is_float
        if not is_drawn and not is_nudged:
            return text
        text = text or numpy_values(tensor)
        if is_nudged:
            noise = f"np.random.RandomState({len(self.text)}).standard_normal({tensor.shape})"
            text = f"np.array({text}) * (1 + {self.nudge} * {noise})"
        return f"np.float32({text})" if tensor.dtype == "float32" else text

    def _recorded(self, tensor: Tensor, name: str) -> str | None:
        """Return recorded values as a short list, or as an array from a file beside the script."""
        if (data := tensor.values.data) is None:
            return None
        if tensor.dtype in _UNSPOKEN_DTYPES and data.array.dtype != tensor.dtype:
            data = Data(data.array.real.astype(tensor.dtype))
        if data.array.size <= MAX_LITERAL_ELEMENTS and data.array.size:
            return list_text(data.array.tolist(), str(data.array.dtype))
        self.files[f"{name}.npy"] = data
        return f'np.load(Path(__file__).with_name("{name}.npy"))'

    def new_name(self, *wanted: str) -> str:
        name = next((name for name in wanted if name not in self._taken), wanted[0])
        while name in self._taken:
            self._next_number[wanted[0]] += 1
            name = f"{wanted[0]}{self._next_number[wanted[0]] + 1}"
        self._taken.add(name)
        return name

    @staticmethod
    def _lambda(parameters: Sequence[str], returned: str) -> str:
        return f"lambda{' ' if parameters else ''}{', '.join(parameters)}: {_unbracketed(returned)}"

    def function(self, parameters: Sequence[str], inner: Sequence[str], returned: str, lines: list[str]) -> str:
        """Return a lambda if it is short, or else a `def` added to `lines`."""
        if not inner and len(returned) <= _LAMBDA_WIDTH:
            return self._lambda(parameters, returned)
        name = self.new_name("f")
        lines += [
            "",
            f"def {name}({', '.join(parameters)}):",
            *indented(inner if inner and returned == "None" else [*inner, f"return {_unbracketed(returned)}"]),
            "",
        ]
        return name

    def named_function(self, parameters: Sequence[str], body: Body, lines: list[str]) -> str:
        """Return a name for the body as a function, for a script that mentions it twice."""
        function = self.function(parameters, body.lines, body.returned, lines)
        if function.isidentifier():
            return function
        name = self.new_name("step")
        lines.append(f"{name} = {function}")
        return name

    def role(self, call: Call, arg: Arg) -> str | None:
        """Return the short name for an input that is this argument."""
        return _SHORT_NAME_OF.get(arg.name or "")

    def _declare(self, name: str) -> str:
        user = self._first_users.get(name)
        roles = (self.role(user, arg) for arg in user.args if Ref(name) in leaves(arg.value)) if user else iter(())
        role = next(roles, None) or "x"
        self.text[name] = self.new_name(*(("x", "y", "z") if role == "x" else (role,)))
        return f"{self.text[name]} = {self.tensor(self.program.inputs[name], self.text[name])}"

    def input_lines(self) -> list[str]:
        inputs = self.program.inputs
        is_seeded = self.draws_with_numpy and any(tensor.values.is_random for tensor in inputs.values())
        declared = [self._declare(name) for name, tensor in inputs.items() if tensor.like is None]
        return ["np.random.seed(0)", *declared] if is_seeded else declared

    def body_lines(self) -> list[str]:
        return self._block(self.program.calls, 0, set())

    def call_lines(self) -> list[str]:
        lines = self.body_lines()
        return [*self.definitions, *lines]

    def _block(self, calls: Sequence[Call], depth: int, returned: set[str]) -> list[str]:
        lines: list[str] = []
        for region, group in itertools.groupby(calls, lambda call: _region_at(call, depth)):
            members = list(group)
            if region is None:
                for call, following in itertools.zip_longest(members, members[1:]):
                    self._statement(call, following, lines, returned, is_last=call is calls[-1])
            elif context := self.context(region):
                self.keep |= returned
                lines += [f"{context}:", *indented(self._block(members, depth + 1, set()))]
            else:
                self._region(region, members, depth, lines, returned, is_last=members[-1] is calls[-1])
        return lines

    def _region(
        self, region: Region, calls: list[Call], depth: int, lines: list[str], returned: set[str], is_last: bool
    ) -> None:
        first, *others = (list(body) for _, body in itertools.groupby(calls, lambda call: call.regions[depth].body))
        body, leaving = self._body(first, depth, lines, returned)
        body.others = [self._body(other, depth, lines, returned)[0] for other in others]
        expression = self.intercept(region, body, lines) or self.apply_region(region, body, lines)
        inside, tensors = Counter(name for call in calls for name in call.needs), self.program.tensors
        results = [CallResult(name, tensors[name], (i,) if len(leaving) > 1 else ()) for i, name in enumerate(leaving)]
        wanted = [r for r in results if self._uses[r.name] > inside[r.name] or r.name in self.keep | returned]
        self._bind(expression, wanted, lines, inline=is_last and self._can_return(wanted, returned))

    def _body(self, calls: list[Call], depth: int, lines: list[str], returned: set[str]) -> tuple[Body, list[str]]:
        """Return the calls as a function, and the results that it returns."""
        inside = Counter(name for call in calls for name in call.needs)
        made = [result.name for call in calls for result in call.results]
        is_made = set(made).__contains__
        free = [name for name in _read_below(calls, depth) if not is_made(name)]
        lines += [self._declare(name) for name in free if name not in self.text]
        # What nothing uses is returned too, or a compiler would remove the call.
        unused = {r.name for call in calls if not any(self._uses[r.name] for r in call.results) for r in call.results}
        leaving = [n for n in made if self._uses[n] > inside[n] or n in unused or n in self.keep or n in returned]
        for name in free:
            if not (text := self.text[name]).isidentifier():
                self.text[name] = self.new_name("x")
                lines.append(f"{self.text[name]} = {text}")
        kept, self.keep = self.keep, set()
        inner = self._block(calls, depth + 1, set(leaving))
        self.keep = kept
        tensors = self.program.tensors
        parameters, returns = [self.text[name] for name in free], [self.text[name] for name in leaving]
        return Body(parameters, [tensors[n] for n in free], inner, returns, [tensors[n] for n in leaving]), leaving

    def _can_return(self, wanted: list[CallResult], returned: set[str]) -> bool:
        return len(wanted) == 1 and wanted[0].name in returned and not self.observe

    def _statement(
        self, call: Call, following: Call | None, lines: list[str], returned: set[str], is_last: bool
    ) -> None:
        lines += [self._declare(name) for name in dict.fromkeys(call.operands) if name not in self.text]
        expression = self.call(call)
        needed = {r.name for r in call.results if r.name in self.keep or r.name in returned or r.name in self._followed}
        wanted = [result for result in call.results if self._uses[result.name] or result.name in needed]
        if self.observe:
            name = self.new_name("result")
            lines += [f"{name} = {expression}"] if call.results else [expression, f"{name} = None"]
            lines.append(f"{OBSERVE}({self._position[id(call)]}, {name})")
            self.text.update({result.name: name + _indices(result) for result in call.results})
            return
        feeds_next = (
            len(wanted) == 1
            and following is not None
            and following.operands[:1] == (wanted[0].name,)
            and self._uses[wanted[0].name] == 1
            and wanted[0].name not in needed
            and len(expression) <= _INLINE_WIDTH
        )
        self._bind(expression, wanted, lines, inline=feeds_next or (is_last and self._can_return(wanted, returned)))

    def _bind(self, expression: str, wanted: list[CallResult], lines: list[str], inline: bool) -> None:
        if not wanted:
            lines.append(_unbracketed(expression))
        elif inline:
            self.text[wanted[0].name] = expression + _indices(wanted[0])
        elif len(wanted) == 1:
            self.text[wanted[0].name] = self.new_name("y", "z", "out")
            lines.append(f"{self.text[wanted[0].name]} = {_unbracketed(expression + _indices(wanted[0]))}")
        else:
            name = self.new_name("outs")
            lines.append(f"{name} = {expression}")
            self.text.update({result.name: name + _indices(result) for result in wanted})

    def script(self, lines: list[str]) -> Script:
        body = "\n".join(lines)
        env = self.program.env
        first = [*(["import os"] if env else []), *(["from pathlib import Path"] if self.files else [])]
        variables = [f"os.environ[{quoted(name)}] = {quoted(value)}" for name, value in env.items()]
        imports = ((r"timeit\.", "import timeit"), *self.imports)
        needed = [statement for pattern, statement in imports if re.search(rf"(?<![\w.])(?:{pattern})", body)]
        sections = ("\n".join(first), "\n".join(variables), "\n".join(_merged(needed)), *self.sources, body)
        source = re.sub(r"\n{3,}", "\n\n", "\n\n".join(filter(None, sections))).strip() + "\n"
        program = self.program
        has_ballast = program.free_bytes is not None and not program.is_limited
        script = Script(self.framework, source, env, self.files, on_gpu=program.on_gpu)
        return replace(script, exclusive=has_ballast, fills_gpu=has_ballast, device_bytes=program.device_bytes)


def _merged(imports: Iterable[str]) -> list[str]:
    """Return the statements with one line for all the names from a module."""
    names: dict[str, list[str]] = {}
    for statement in dict.fromkeys(imports):
        source, _, name = statement.partition(" import ")
        names.setdefault(source, []).append(name)
    return [f"{source} import {', '.join(each)}" if each[0] else source for source, each in names.items()]


def _region_at(call: Call, depth: int) -> Region | None:
    return call.regions[depth].whole if depth < len(call.regions) else None


def _read_below(calls: Sequence[Call], depth: int) -> list[str]:
    """Return the tensors that the calls read, and those that their regions inside `depth` take."""
    of_regions = (name for call in calls for region in call.regions[depth + 1 :] for name in region.operands)
    return list(dict.fromkeys((*(name for call in calls for name in call.operands), *of_regions)))


def _indices(result: CallResult) -> str:
    return "".join(f"[{index}]" for index in result.path)


def _bare(text: str, value: Value) -> str:
    return _unbracketed(text) if isinstance(value, Ref) else text


def _unbracketed(expression: str) -> str:
    """Remove the parentheses that an operator was given in case it became an operand."""
    if not expression.startswith("(") or not expression.endswith(")") or '"' in expression or "'" in expression:
        return expression
    depth = 0
    for character in expression[:-1]:
        depth += (character in "([") - (character in ")]")
        if depth == 0 or (depth == 1 and character == ","):
            return expression
    return expression[1:-1] or expression
