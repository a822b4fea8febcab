"""Writes a Program as a PyTorch script."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from minrepro.frameworks.spelling import indented
from minrepro.frameworks.torch import dtensors, export, kernels, optimizers, ranks, regions, tensors
from minrepro.frameworks.torch.calls import (
    BACKWARD,
    FLEX,
    GRAD,
    OPERATORS,
    PROPERTIES,
    PYTHON_USES,
    RNN_MODULES,
    library_modules,
)
from minrepro.frameworks.torch.settings import default_dtype, setting_lines
from minrepro.frameworks.writer import Body, Writer
from minrepro.model.literals import Apply, Parameter, Ref, Slice, Value, leaves
from minrepro.model.program import Arg, Call, Region
from minrepro.model.tensor import Tensor

_SAME_ON_EACH_AXIS = ("stride", "padding", "dilation", "output_padding", "kernel_size")
_OF_CHECKPOINTS = ("checkpoint", "create_selective_checkpoint_contexts")
_RANDOM_CALL = re.compile(r"rand|dropout|normal|bernoulli|multinomial|uniform|rrelu|gumbel|poisson|exponential_")


def _draws(call: Call) -> bool:
    return bool(_RANDOM_CALL.search(call.name) or call.get("dropout_p"))


class TorchWriter(Writer):
    """Spells tensors, calls and regions as PyTorch does."""

    framework = "torch"
    imports: tuple[tuple[str, str], ...] = (
        (r"tempfile\.", "import tempfile"),
        (r"ThreadPoolExecutor\(", "from concurrent.futures import ThreadPoolExecutor"),
        (r"timedelta\(", "from datetime import timedelta"),
        (r"np\.", "import numpy as np"),
        ("", "import torch"),
        (r"dist\.", "import torch.distributed as dist"),
        (r"F\.", "import torch.nn.functional as F"),
        *((rf"{name}\(", f"from {FLEX} import {name}") for name in ("create_block_mask", "flex_attention")),
        *((rf"{name}\(", f"from torch.utils.checkpoint import {name}") for name in _OF_CHECKPOINTS),
        *dtensors.IMPORTS,
    )
    all_finite = "{}.isfinite().all()"
    any_nan = "{}.isnan().any()"
    _device_variable: str | None = None  # set where the calls are a function of the device

    def role(self, call: Call, arg: Arg) -> str | None:
        return (optimizers.short_name(arg) if optimizers.is_step(call) else None) or super().role(call, arg)

    def tensor(self, tensor: Tensor, name: str) -> str:
        if tensor.like is not None and tensor.like in self.text:
            if self.draws_with_numpy and tensor.values.is_random:
                return f"torch.tensor(np.random.randn(*{self.text[tensor.like]}.shape)).to({self.text[tensor.like]})"
            return tensors.following(tensor, self.text[tensor.like], self._device_variable, default_dtype(self.program))
        data = self.data(tensor, name)
        local = tensors.standalone(tensor, data, self._device_variable, default_dtype(self.program))
        return dtensors.distributed(local, tensor, self.program) if tensor.placements else local

    def call(self, call: Call) -> str:
        if call.target == BACKWARD:
            return f"{self._differentiated(call, 'gradient')}.backward({self.arguments(call.args[1:])})"
        if call.target == GRAD and call.sink:
            return f"{GRAD}({self._differentiated(call, 'grad_outputs')}, {self.arguments(call.args[1:])})"
        if call.target in RNN_MODULES:
            return self._rnn(call)
        if optimizers.is_step(call):
            return optimizers.step_text(self, call)
        if ranks.is_collective(call):
            return ranks.call_text(self, call)
        if kernels.is_launch(call):
            return kernels.launch_text(self, call)
        if call.target in PYTHON_USES and call.args:
            return PYTHON_USES[call.target].format(self.literal(call.args[0].value))
        if call.target.startswith(FLEX):
            return f"{call.name}({self.arguments(call.args)})"
        if (
            call.target.startswith("torch.Tensor.")
            and call.args
            and isinstance(call.args[0].value, Ref | Parameter | Apply)
        ):
            return self._method(call)
        if not call.target.startswith("torch.nn.functional."):
            return f"{call.target}({self.arguments(call.args)})"
        return f"F.{call.name}({self.arguments([_collapsed(arg) for arg in call.args])})"

    def _differentiated(self, sink: Call, gradient: str) -> str:
        source = sink.operands[0]
        needs_sum = sink.get(gradient) is None and self.program.tensors[source].rank > 0
        return self.text[source] + (".sum()" if needs_sum else "")

    def _rnn(self, call: Call) -> str:
        x = call.operands[0]
        device = self.program.tensors[x].device
        move = {"cpu": "", "cuda": ".cuda()"}.get(device, f".to({self.literal(device)})")
        move = f".to({self._device_variable})" if self._device_variable else move
        mode = "" if call.get("training", True) else ".eval()"
        options = self.arguments(call.without("input", "training", "hx").args)
        if call.get("dtype") is None and default_dtype(self.program) != "float32":
            options += f", dtype=torch.{self.program.tensors[x].dtype}"
        module = f"{call.target}({options}){move}{mode}"
        module = self.defined("rnn", module) if self.makes_layers_once else module
        return f"{module}({', '.join(self.literal(arg.value) for arg in call.args if arg.name in ('input', 'hx'))})"

    def _method(self, call: Call) -> str:
        receiver, rest, name = self.literal(call.args[0].value), call.args[1:], call.name
        if name in PROPERTIES:
            return f"{receiver}.{name}"
        if name == "__getitem__" and len(rest) == 1:
            return f"{receiver}[{self._index(rest[0].value)}]"
        if name == "__setitem__" and len(rest) == 2:
            return f"{receiver}[{self._index(rest[0].value)}] = {self.literal(rest[1].value)}"
        plain = name[2:-2] if name.startswith("__") else name
        if name.startswith("__i") and plain[1:] in ("add", "sub", "mul", "truediv"):
            return f"{receiver}.{plain[1:].removeprefix('true')}_({self.arguments(rest)})"
        if len(rest) == 1 and plain in OPERATORS:
            return f"({receiver} {OPERATORS[plain]} {self.literal(rest[0].value)})"
        if len(rest) == 1 and name.startswith("__r") and plain[1:] in OPERATORS:
            return f"(({self.literal(rest[0].value)}) {OPERATORS[plain[1:]]} {receiver})"
        if name in ("view", "reshape", "permute", "expand", "repeat") and len(rest) == 1:
            sizes = rest[0].value
            rest = tuple(Arg(None, size) for size in sizes) if isinstance(sizes, tuple) and sizes else rest
        return f"{receiver}.{name}({self.arguments(rest)})"

    def _index(self, index: Value) -> str:
        def item(value: Value) -> str:
            if isinstance(value, Slice):
                parts = ["" if part is None else self.literal(part) for part in value.parts]
                return ":".join(parts if parts[2] else parts[:2])
            return f"[{', '.join(map(item, value))}]" if isinstance(value, tuple) else self.literal(value)

        return ", ".join(map(item, index)) or "()" if isinstance(index, tuple) else item(index)

    def context(self, region: Region) -> str | None:
        if region.kind == "autocast":
            device = self._device_variable or self.literal(region.get("device"))
            dtype = region.get("dtype")
            return (
                f"with torch.autocast({device}, {self.literal(dtype)})" if dtype else f"with torch.autocast({device})"
            )
        return ranks.header(self, region) if region.kind == ranks.ONLY else regions.HEADERS.get(region.kind)

    def apply_region(self, region: Region, body: Body, lines: list[str]) -> str:
        return regions.applied(self, region, body, lines)

    def _checked(self) -> list[str]:
        """Return what a check looks at: the last result, or after a backward pass the gradients that it wrote."""
        program, last = self.program, self.program.calls[-1]
        if not last.sink:
            return [self.text[result.name] for result in last.results if result.name in self.keep]
        reached = {
            name for index in program.ancestors(len(program.calls) - 1) for name in program.calls[index].operands
        }
        return [
            f"{self.text[n]}.grad" for n, t in program.inputs.items() if n in reached and t.requires_grad and t.leaf
        ]

    def seed_lines(self) -> list[str]:
        program = self.program
        is_compared = program.check is not None or self.draws_with_numpy
        draws_weights = is_compared and any(call.target in RNN_MODULES for call in program.calls)
        is_random = self.has_random_inputs or draws_weights or any(map(_draws, program.calls))
        return ["torch.manual_seed(0)"] if is_random or (program.check and program.check.of_gradient) else []

    def setting_lines(self) -> list[str]:
        return [*setting_lines(self.program, self.literal), *dtensors.setup_lines(self.program)]

    def _work(self, keeps_result: bool) -> list[str]:
        program = self.program
        is_traced = regions.transforms_in(program) or export.is_exported(program)
        self.makes_layers_once |= bool(is_traced)  # their weights cannot be drawn there
        self.imports = (*self.imports, *(("", f"import {module}") for module in library_modules(program)))
        if keeps_result:
            self.keep |= {result.name for result in program.calls[-1].results[:1]}
        work = [*self.seed_lines(), *self.input_lines()]
        if program.free_bytes is not None and program.is_limited:
            allowed = f"torch.cuda.memory_reserved() + {program.free_bytes >> 20} * 2**20"
            work.append(f"torch.cuda.set_per_process_memory_fraction(({allowed}) / torch.cuda.mem_get_info()[1])")
        elif program.free_bytes is not None:
            free = f"torch.cuda.mem_get_info()[0] - {program.free_bytes >> 20} * 2**20"
            work.append(f'ballast = torch.empty({free}, dtype=torch.uint8, device="cuda")')
        work += self.call_lines()
        if program.settings.get("synchronize") and program.on_gpu:
            work.append("torch.cuda.synchronize()")
        return work

    def plain_lines(self) -> list[str]:
        work = [*self.setting_lines(), *self._work(keeps_result=False)]
        return ranks.launched(self.program, work) if self.program.world_size else work

    def checked_lines(self, assertion: Callable[[str], str]) -> list[str]:
        return [*self.setting_lines(), *self._work(keeps_result=True), *map(assertion, self._checked())]

    def value_lines(self) -> tuple[list[str], list[str]]:
        last = self.program.calls[-1]
        unused = [] if last.sink else self.keep_unused_results()
        work = [*self.setting_lines(), *self._work(keeps_result=False)]
        if last.sink:
            return work, self._checked()
        written = [leaf.name for arg in last.args[:1] for leaf in leaves(arg.value) if isinstance(leaf, Ref)]
        return work, [self.text[name] for name in unused or written]

    def compared_lines(self, assertion: str) -> list[str]:
        self._device_variable = "device"
        work = self._work(keeps_result=True)
        return [
            *self.setting_lines(),
            "",
            "def run(device):",
            *indented([*work, f"return [{', '.join(f'{text}.double().cpu()' for text in self._checked())}]"]),
            "",
            f'for got, want in zip(run("{"cuda" if self.program.on_gpu else "cpu"}"), run("cpu")):',
            *indented([assertion]),
        ]


def _collapsed(arg: Arg) -> Arg:
    value = arg.value
    if arg.name in _SAME_ON_EACH_AXIS and isinstance(value, tuple) and len(set(value)) == 1:
        return replace(arg, value=value[0])
    return arg
