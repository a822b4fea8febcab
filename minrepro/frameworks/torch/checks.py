"""PyTorch's scripts that compare two ways of running the same calls."""

from __future__ import annotations

from minrepro.frameworks.checks import Checks
from minrepro.frameworks.pasting import respelled, under_context
from minrepro.frameworks.spelling import indented
from minrepro.frameworks.torch import calls, regions
from minrepro.frameworks.writer import Body, Writer
from minrepro.model.program import Region
from minrepro.model.variant import Variant

_TIMED = "min(timeit.repeat({}, number=1))"


class TorchChecks(Checks):
    """Writes them as PyTorch does."""

    as_float64 = widened = "{}.double()"
    is_finite = "{}.isfinite()"
    arrays_in = "[x.detach().double().cpu().numpy() for x in torch.utils._pytree.tree_leaves({}) if torch.is_tensor(x)]"
    seeding = ("torch.manual_seed(0)",)
    uncompiled = ('with torch.compiler.set_stance("force_eager"):', "    want = run()")
    magnitude = "{}.nan_to_num().abs().max().item()"
    comparable = "{}"
    on_host = "{}.detach().cpu().double()"
    defines_as_array = (
        "def as_array(x):\n"
        "    x = x.detach().to_dense().cpu().resolve_conj()\n"
        "    return np.asarray(x if x.is_complex() else x.double() if x.is_floating_point() else x.long())"
    )
    times_one_thread = True
    least_seconds = 0.0005

    def timed_lines(self, writer: Writer, variant: Variant) -> list[str]:
        # On a busy machine, to wait for a second thread takes milliseconds, which would hide a cliff or feign one.
        one_thread = ["torch.set_num_threads(1)"] if not writer.program.on_gpu else []
        start = [*dict.fromkeys([*writer.setting_lines(), *one_thread]), *writer.seed_lines(), *writer.input_lines()]
        writer.makes_layers_once = True
        wait = ["torch.cuda.synchronize()"] if writer.program.on_gpu else []
        slow = writer.body_lines()  # first, so that the variant's layer gets another name
        fast = respelled(writer, variant).body_lines()
        fast = [variant.switch, *fast] if variant.switch else under_context(variant, fast)
        times = f"({_TIMED.format('f')} for f in (slow, fast))"
        if variant.needs_new_thread:
            slow, fast = (
                ["with torch.autograd.set_multithreading_enabled(False):", *indented(each)] for each in (slow, fast)
            )
            times = f"(ThreadPoolExecutor(1).submit(lambda: {_TIMED.format('f')}).result() for f in (slow, fast))"
        return [
            *start,
            *writer.definitions,
            *("", "def slow():", *indented([*slow, *wait])),
            *("", "def fast():", *indented([*fast, *wait])),
            *("", f"slow_s, fast_s = {times}"),
        ]

    def close(self, got: str, want: str, tolerance: str = "0") -> str:
        return f"torch.testing.assert_close({got}, {want}, rtol=0, atol={tolerance}, equal_nan=True)"

    def compiler(self, writer: Writer, region: Region) -> str | None:
        return f"torch.compile({{}}{writer.options_text(region)})" if region.kind == "compile" else None

    def written_inputs(self, writer: Writer) -> list[str]:
        program = writer.program
        if program.check is not None and program.check.of_gradient:
            return []
        # A write that returns its tensor is a result already. An assignment to items returns nothing.
        assignments = (call for call in program.calls if calls.writes_in_place(call) and not call.results)
        return [call.operands[0] for call in assignments if call.operands and call.operands[0] in program.inputs]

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
