"""PyTorch's equivalent spellings, and its scripts that compare two ways of running the same calls."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.base import family_of, is_heavy
from minrepro.frameworks.checks import Checks
from minrepro.frameworks.spellings import Spelling, in_float32, respelled
from minrepro.frameworks.torch import regions
from minrepro.frameworks.torch.calls import RNN_MODULES
from minrepro.frameworks.torch.tensors import MEMORY_FORMATS
from minrepro.frameworks.writer import Body, Writer, indented
from minrepro.model.literals import Ref
from minrepro.model.program import Call, Program, Region
from minrepro.model.strides import dense_strides
from minrepro.model.tensor import Tensor

_ALIGNMENT = 8  # channels, of the kernels that use tensor cores
_ATTENTION_BACKENDS = ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH")
_TIMED = "min(timeit.repeat({}, number=1))"


def _made_contiguous(tensor: Tensor) -> str:
    """With an axis of size 1, a tensor can count as contiguous and still make an op choose channels-last."""
    axes = zip(tensor.shape, tensor.strides or (), dense_strides(tensor.shape))
    counts_as_contiguous = all(size == 1 or stride == dense for size, stride, dense in axes)
    return "{}.clone(memory_format=torch.contiguous_format)" if counts_as_contiguous else "{}.contiguous()"


def _layouts(program: Program, call: Call) -> Iterator[Spelling]:
    operands = {name: program.inputs[name] for name in call.operands if name in program.inputs}
    if strided := {name: _made_contiguous(t) for name, t in operands.items() if t.strides is not None}:
        yield Spelling("on contiguous operands", strided)
    images = {name: MEMORY_FORMATS[t.rank] for name, t in operands.items() if t.rank in MEMORY_FORMATS}
    is_new = not all(operands[name].is_channels_last for name in images)
    if is_new and (family_of(call) in ("conv", "batch_norm", "group_norm", "pool") or call.name == "interpolate"):
        templates = {name: f"{{}}.to(memory_format={layout})" for name, layout in images.items()}
        yield Spelling("in the channels-last layout", templates)


def _padded(program: Program, call: Call) -> Iterator[Spelling]:
    """Zeros along the axis that is summed over change no result."""
    refs = [arg.value.name for arg in call.args if isinstance(arg.value, Ref) and arg.value.name in program.inputs]
    if len(set(refs[:2])) < 2 or min(program.inputs[name].rank for name in refs[:2]) < 2:
        return
    x, w = (program.inputs[name] for name in refs[:2])
    if re.fullmatch(r"conv[123]d", call.name) and call.get("groups", 1) == 1 and x.rank == w.rank:
        axes = (1, 1)
    elif call.name == "linear" or call.name.strip("_") in ("matmul", "mm", "bmm"):
        axes = (x.rank - 1, w.rank - (1 if call.name == "linear" else 2))
    else:
        return
    if extra := -x.shape[axes[0]] % _ALIGNMENT:
        pads = ((0, 0) * (tensor.rank - 1 - axis) + (0, extra) for tensor, axis in zip((x, w), axes))
        yield Spelling("with the channels padded", {name: f"F.pad({{}}, {pad})" for name, pad in zip(refs, pads)})


def _other_kernels(program: Program, call: Call) -> Iterator[Spelling]:
    settings = program.settings
    if settings.get("deterministic"):
        yield Spelling("without determinism", statement="torch.use_deterministic_algorithms(False)", is_a_choice=True)
    if call.name == "scaled_dot_product_attention":
        for name in _ATTENTION_BACKENDS if program.on_gpu else _ATTENTION_BACKENDS[::3]:
            context = f"with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.{name})"
            yield Spelling(f"with the back end {name}", context=context)
    elif is_heavy(call):
        library, words = ("cudnn", "cuDNN") if program.on_gpu else ("mkldnn", "oneDNN")
        is_on = bool(settings.get(f"{library}.enabled", True))
        statement = f"torch.backends.{library}.enabled = {not is_on}"
        yield Spelling(f"with {words} {'off' if is_on else 'on'}", statement=statement, is_a_choice=not is_on)
    if program.on_gpu and family_of(call) == "conv":
        if settings.get("cudnn.deterministic"):
            statement = "torch.backends.cudnn.deterministic = False"
            yield Spelling("without cuDNN's determinism", statement=statement, is_a_choice=True)
        other = not settings.get("cudnn.benchmark")
        statement = f"torch.backends.cudnn.benchmark = {other}"
        yield Spelling(f"with cudnn.benchmark = {other}", statement=statement, needs_new_thread=True)


def _spelled(spelling: Spelling, lines: list[str]) -> list[str]:
    lines = [f"{spelling.context}:", *indented(lines)] if spelling.context else lines
    return [*filter(None, [spelling.statement]), *lines]


class TorchChecks(Checks):
    """Writes them as PyTorch does."""

    as_float64 = widened = "{}.double()"
    is_finite = "{}.isfinite()"
    times_one_thread = True
    least_seconds = 0.0005

    def spellings(self, program: Program) -> Iterator[Spelling]:
        call = program.calls[0]
        yield from _layouts(program, call)
        yield from in_float32(program, "{}.float()")
        yield from _other_kernels(program, call)
        yield from _padded(program, call)

    def timed_lines(self, writer: Writer, spelling: Spelling) -> list[str]:
        # On a busy machine, to wait for a second thread takes milliseconds, which would hide a cliff or feign one.
        one_thread = ["torch.set_num_threads(1)"] if not writer.program.on_gpu else []
        start = [*dict.fromkeys([*writer.setting_lines(), *one_thread]), *writer.seed_lines(), *writer.input_lines()]
        writer.makes_layers_once = True
        wait = ["torch.cuda.synchronize()"] if writer.program.on_gpu else []
        slow = writer.body_lines()  # first, so that the other spelling's layer gets another name
        fast = respelled(writer, spelling).body_lines()
        times = f"({_TIMED.format('f')} for f in (slow, fast))"
        if spelling.needs_new_thread:
            slow, fast = (
                ["with torch.autograd.set_multithreading_enabled(False):", *indented(each)] for each in (slow, fast)
            )
            times = f"(ThreadPoolExecutor(1).submit(lambda: {_TIMED.format('f')}).result() for f in (slow, fast))"
        return [
            *start,
            *writer.definitions,
            *("", "def slow():", *indented([*slow, *wait])),
            *("", "def fast():", *indented([*_spelled(spelling, fast), *wait])),
            *("", f"slow_s, fast_s = {times}"),
        ]

    def pasted_lines(self, writer: Writer, spelling: Spelling) -> list[str]:
        call, program = replace(writer.program.calls[0], regions=()), writer.program
        text = re.sub(r"\bF\.", "torch.nn.functional.", respelled(writer, spelling).call(call))
        if spelling.statement:
            return [spelling.statement]
        if spelling.rewrite(program) == program:
            return _spelled(spelling, [f"out = {text}"])
        if call.target in RNN_MODULES:
            return [f"out = rnn.float()({writer.text[call.operands[0]]}.float())  # rnn is the layer"]
        tensor = call.results[0].tensor
        return [f'with torch.autocast("{tensor.device}", enabled=False):', f"    out = {text}.to(torch.{tensor.dtype})"]

    def compiler(self, writer: Writer, region: Region) -> str | None:
        return f"torch.compile({{}}{regions.options_text(writer, region)})" if region.kind == "compile" else None

    def before_call(self, body: Body) -> list[str]:
        return regions.dynamic_marks(body)

    def results(self, writer: Writer, body: Body) -> list[str]:
        check = writer.program.check
        if check is None or not check.of_gradient:
            return ["return out"]
        inputs = [name for name, tensor in zip(body.parameters, body.operands) if tensor.requires_grad]
        # A plain sum has no gradient through a softmax or a norm.
        weight = "torch.randn(y.shape, device=y.device)" if writer.program.on_gpu else "torch.randn(y.shape)"
        unused = ", materialize_grads=True" if len(inputs) > 1 else ""
        return [f"return torch.autograd.grad(sum((y * {weight}).sum() for y in out), [{', '.join(inputs)}]{unused})"]
