"""Lines to paste in the place of a PyTorch call."""

from __future__ import annotations

from minrepro.frameworks.pasting import Paste
from minrepro.frameworks.spelling import indented
from minrepro.frameworks.torch.calls import RNN_MODULES
from minrepro.frameworks.torch.render import TorchWriter
from minrepro.model.program import Call, Program
from minrepro.model.variant import Templates


class TorchPaste(Paste):
    """A recurrent layer is a variable of its own, since the user has such a layer already."""

    full_names = {"F": "torch.nn.functional"}  # noqa: RUF012

    def __init__(self, program: Program) -> None:
        super().__init__(TorchWriter, program)
        self._is_layer = self._call.target in RNN_MODULES
        if self._is_layer:
            self.input_lines.append(f"rnn = {self.writer.call(self._call).rpartition('(')[0]}")

    def expression(self, templates: Templates, call: Call | None = None) -> str:
        text = super().expression(templates, call)
        return f"rnn({self.writer.text[self._call.operands[0]]})" if self._is_layer else text

    @property
    def legend(self) -> str:
        return super().legend + (", rnn for the layer" if self._is_layer else "")

    def narrowed(self, expression: str, dtype: str | None) -> list[str]:
        if self._is_layer:
            line = f"out = {expression.replace('rnn(', 'rnn.float()(', 1)}"
        else:
            line = f"out = {expression}.to(torch.{dtype})" if dtype else f"out = {expression}"
        return [f'with torch.autocast("{"cuda" if self.program.on_gpu else "cpu"}", enabled=False):', *indented([line])]

    def reference(self, batched: list[str]) -> list[str] | None:
        # With the strides of an axis of size 1 left as they are, a CPU kernel may go wrong too.
        on_cpu = ".detach().cpu().clone(memory_format=torch.contiguous_format)"
        templates = {name: f"{{}}{'[:1]' if name in batched else ''}{on_cpu}" for name in self.names}
        return [f"out = {self.expression(templates)}"] if batched else None

    def harness(self) -> tuple[list[str], list[str]]:
        run = [
            "torch.manual_seed(0)",
            f"out = attempt({', '.join(self.names.values())})",
            "out = out[0] if isinstance(out, tuple) else out",
        ]
        if self.program.calls[-1].sink:
            run += ["if out.requires_grad:", *indented(["out.sum().backward()"])]
        wait = ["torch.cuda.synchronize()"] if self.program.on_gpu else []
        sample = [
            "first = (out[0] if out.dim() else out).detach().flatten()",
            "first = torch.view_as_real(first).flatten() if first.is_complex() else first",
            "return first[:: len(first) // 256 + 1].double().tolist()",
        ]
        after = [*wait, "def run():", *indented([*run, *wait, "return out"]), "def sample_of(out):", *indented(sample)]
        return ["torch.manual_seed(0)"], after
