"""Changes to one call that may avoid its failure, as lines that the user can paste."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.base import family_of, is_heavy
from minrepro.frameworks.remedies import SAMPLE_PREFIX, Remedy
from minrepro.frameworks.torch.calls import RNN_MODULES
from minrepro.frameworks.torch.render import TorchWriter
from minrepro.frameworks.writer import indented
from minrepro.model.literals import Ref
from minrepro.model.program import Call, Program
from minrepro.model.script import Script
from minrepro.model.size_parameters import SizeParameters
from minrepro.model.tensor import Values

_PARTS = (2, 4, 16)
_MEASURE = f"""\
def timed():
    wait()
    start = time.perf_counter()
    out = attempt()
    out = out[0] if isinstance(out, tuple) else out
    if needs_gradient:
        out.sum().backward()
    wait()
    first = (out[0] if out.dim() else out).detach().flatten()
    return time.perf_counter() - start, first[:: len(first) // 256 + 1].double().tolist()
seconds, sample = timed()
again = [timed()[0] for _ in range(0 if seconds > 3 else 1 if seconds > 0.2 else 5)]
print({SAMPLE_PREFIX!r} + json.dumps([min([seconds, *again]), sample]))"""


class _Lines:
    """Writes the call with some of its operands spelled otherwise."""

    def __init__(self, program: Program) -> None:
        self.program = program.map_inputs(lambda t: replace(t, values=Values("normal")) if t.is_float else t)
        self.call = program.calls[0]
        self.writer = TorchWriter(replace(self.program, calls=(self.call,)).with_calls([self.call]))
        self.inputs = self.writer.input_lines()
        self.names = dict(self.writer.text)
        self._layer = ""
        if self.call.target in RNN_MODULES:  # the user has such a layer already
            self._layer = self.writer.call(self.call).rpartition("(")[0]
            self.inputs += ["torch.manual_seed(0)", f"rnn = {self._layer}"]

    @property
    def legend(self) -> str:
        roles = ((self.names[arg.value.name], arg.name) for arg in self.call.args if isinstance(arg.value, Ref))
        operands = ", ".join(f"{text} for its {role or 'operand'}" for text, role in roles)
        layer = "rnn for the layer, " if self._layer else ""
        return f"# in place of the call, with {layer}{operands}"

    def expression(self, call: Call | None = None, /, **spelled: str) -> str:
        self.writer.text = {name: spelled.get(text, text) for name, text in self.names.items()}
        text = self.writer.call(call or self.call)
        return text.replace(self._layer, "rnn") if self._layer else text

    def with_each(self, template: str, names: list[str], call: Call | None = None) -> str:
        return self.expression(call, **{self.names[name]: template.format(self.names[name]) for name in names})

    def script(self, code: list[str], needs_gradient: bool) -> Script:
        wait = "torch.cuda.synchronize" if self.program.on_gpu else "lambda: None"
        start = ["import json, time", *self.writer.setting_lines(), "torch.manual_seed(0)", *self.inputs]
        start += [f"wait, needs_gradient = {wait}, {needs_gradient}", "def attempt():", "    torch.manual_seed(0)"]
        return self.writer.script([*start, *indented([*code, "return out"]), _MEASURE])


def _batched(program: Program, parameters: SizeParameters | None) -> list[str]:
    """Return the operands whose first axis is the batch, if the op treats each of its items alone."""
    call = program.calls[0]
    if parameters is None or parameters.sizes.get("batch", 1) < 2 or "batch_norm" in call.name:
        return []
    single = parameters.build({**parameters.sizes, "batch": 1})
    moved = [name for name in dict.fromkeys(call.operands) if single and single.inputs[name] != program.inputs[name]]
    return moved if single and all(single.inputs[n].shape[1:] == program.inputs[n].shape[1:] for n in moved) else []


def _changes(lines: _Lines, batched: list[str]) -> Iterator[tuple[str, list[list[str]]]]:
    """Yield each change with its variants. Of those, the first that works counts."""
    program, call, names = lines.program, lines.call, lines.names
    operands = [name for name in dict.fromkeys(call.operands) if name in names]
    first, plain = program.inputs[operands[0]], lines.expression()
    if batched and call.target not in RNN_MODULES:
        parts = [f"{names[name]}_part" for name in batched]
        inner = lines.with_each("{}_part", batched)
        variants = []
        for size in dict.fromkeys(-(-first.shape[0] // count) for count in _PARTS):
            splits = [f"{names[name]}.split({size})" for name in batched]
            source = splits[0] if len(splits) == 1 else f"zip({', '.join(splits)})"
            variants.append([f"out = torch.cat([{inner} for {', '.join(parts)} in {source}])"])
        yield "split the batch", variants
    if family_of(call) == "attention":
        backends = ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH")
        choice = "with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.{}):"
        yield (
            "choose another back end for this call",
            [[choice.format(name), f"    out = {plain}"] for name in backends],
        )
    elif is_heavy(call):
        library, words = ("cudnn", "cuDNN") if program.on_gpu else ("mkldnn", "oneDNN")
        yield (
            f"turn {words} off for this call",
            [[f"with torch.backends.{library}.flags(enabled=False):", f"    out = {plain}"]],
        )
    if call.target in RNN_MODULES:
        return
    if odd := [name for name in operands if program.inputs[name].strides or program.inputs[name].offset]:
        yield (
            "copy the operands",
            [[f"out = {lines.with_each('{}.clone(memory_format=torch.contiguous_format)', odd)}"]],
        )
    elif family_of(call) in ("conv", "batch_norm") and first.rank == 4:
        spelled = lines.with_each("{}.contiguous(memory_format=torch.channels_last)", operands[:1])
        yield "use the channels-last layout for this call", [[f"out = {spelled}"]]
    if first.dtype in ("float16", "bfloat16"):
        halves = [name for name in operands if program.inputs[name].dtype == first.dtype]
        device = first.device
        cast = f"    out = {lines.with_each('{}.float()', halves)}.to(torch.{first.dtype})"
        yield "compute this call in float32", [[f'with torch.autocast("{device}", enabled=False):', cast]]
    is_convolution, groups = call.name in ("conv1d", "conv2d", "conv3d") and len(operands) > 1, call.get("groups", 1)
    if is_convolution and groups != 1:
        pieces = ", ".join(f"{names[name]}_part" for name in operands)
        chunks = ", ".join(f"{names[name]}.chunk({groups}, {int(name == operands[0])})" for name in operands)
        inner = lines.with_each("{}_part", operands, call.without("groups"))
        yield "convolve each group by itself", [[f"out = torch.cat([{inner} for {pieces} in zip({chunks})], 1)"]]
    elif is_convolution:
        extra = -first.shape[1] % 8 or 1
        padded = lines.with_each(f"F.pad({{}}, {(0, 0) * (first.rank - 2) + (0, extra)})", operands[:2])
        yield "pad the input channels with zeros", [[f"out = {padded}"]]


def remedies(program: Program, parameters: SizeParameters | None) -> Iterator[list[Remedy]]:
    if program.regions or not program.calls[0].results:
        return
    lines, needs_gradient = _Lines(program), program.calls[-1].sink
    control = lines.script([f"out = {lines.expression()}"], needs_gradient)
    for text, variants in _changes(lines, _batched(program, parameters)):
        # The user's file may not know the name F.
        pasted = (re.sub(r"\bF\.", "torch.nn.functional.", "\n".join([lines.legend, *code])) for code in variants)
        yield [
            Remedy(text, shown, lines.script(code, needs_gradient), control) for shown, code in zip(pasted, variants)
        ]


def reference(program: Program, parameters: SizeParameters | None) -> Script | None:
    """Return the call on the first item of the batch alone, on the CPU. Its sample is what a remedy's must be."""
    batched, lines = _batched(program, parameters), _Lines(program)
    if not batched or lines.call.target in RNN_MODULES:
        return None
    spelled = {text: f"{text}{'[:1]' if name in batched else ''}.detach().cpu()" for name, text in lines.names.items()}
    return lines.script([f"out = {lines.expression(**spelled)}"], needs_gradient=False)
