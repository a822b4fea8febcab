"""Failures that belong to what stands around ops, very long steps, and errors with no op at all."""

import shutil
import textwrap

import pytest
from helpers import FIXTURES, assert_that_every_guess_compiles, minrepro, needs_gpu, python, recording_of, run_source

from minrepro.commands.reduce import safe_guesses
from minrepro.commands.sharing import shareable
from minrepro.frameworks import framework_named
from minrepro.frameworks.vetting import KERNELS, vetted
from minrepro.model import archive
from minrepro.model.failure import Failure
from minrepro.model.literals import Apply, Lambda, Ref, from_json
from minrepro.model.messages import core_sentence
from minrepro.model.program import Arg, Call, Program
from minrepro.model.recording import Event, Operand, Recording
from minrepro.model.tensor import Tensor
from minrepro.probe.layout import KERNEL_LAUNCH

REACH, COMPILE = FIXTURES / "scripts" / "reach", FIXTURES / "scripts" / "compile"
slow = pytest.mark.slow
KERNEL = """\
import triton
import triton.language as tl
@triton.jit
def scale(x, out, stride, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * stride + tl.arange(0, BLOCK)
    factor = tl.exp(2.0)
    tl.store(out + offsets, tl.load(x + offsets) * factor)
"""


@slow
@pytest.mark.parametrize("name", ["far_apart", "long_step", "long_jaxpr"])
def test_a_long_step_is_sliced(name, reduce_op):
    assert reduce_op(REACH / f"{name}.py").size.ops <= 8


@slow
@pytest.mark.parametrize("script", sorted(COMPILE.glob("*.py"))[:-1], ids=lambda path: path.stem)
def test_a_compilers_failure_from_a_public_report(script, reduce_op):
    assert reduce_op(script).size.ops <= 3


@slow
def test_a_compilers_failure_is_explained_by_its_stage(tmp_path):
    done = minrepro("run", max(COMPILE.glob("*.py")), cwd=tmp_path)
    if done.status == 3:
        pytest.skip("this version does not show the bug")
    assert done.report["verdict"] == "reproduced" and done.report["reduced"]["ops"] <= 3
    assert done.report["cause"]["kind"] in ("library", "unsupported")
    assert "It first fails with the back end" in done.notes()
    assert "### Error logs" in (done.out / "issue.md").read_text()


@slow
def test_a_check_in_the_compilers_own_code_is_not_the_users_error(tmp_path):
    source = """
        import torch
        def f(x, w):
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (torch.conv2d(x, w),))
        torch.compile(f)(torch.ones(1, 2, 2, 1), torch.ones(2, 2, 1, 1))
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    recording = recording_of("train.py", cwd=tmp_path)
    assert recording.failure.location.startswith("train.py:")
    assert recording.event(recording.culprit).graph in recording.graphs


@slow
def test_the_arguments_and_the_functions_of_a_compiled_graph_are_kept(tmp_path):
    source = """
        import torch
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention
        torch._dynamo.config.capture_scalar_outputs = True
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 8, 8, device="cpu")
        def f(q, slopes):
            y = flex_attention(q, q, q, score_mod=lambda s, b, h, i, j: s + slopes[h], block_mask=mask)
            return torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (y,)).view(7)
        torch.compile(f, mode="reduce-overhead", fullgraph=True, dynamic=False)(torch.ones(1, 2, 8, 16), torch.ones(2))
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    guesses, refused = safe_guesses(recording_of("train.py", cwd=tmp_path), ())
    code = framework_named("torch").render(guesses[0].program).source
    assert refused == set()
    for part in ('mode="reduce-overhead"', "dynamic=False", "fullgraph=True", "capture_scalar_outputs = True"):
        assert part in code
    for part in ("score_mod=lambda score, batch, head, row, column: score + ", "row >= column", "torch.cond("):
        assert part in code
    assert "is invalid for input" in python("-c", code, cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "body = lambda s: {'i': s['i'] + 1, 'seq': jnp.concatenate([s['seq'], s['seq']])}\n"
            "jax.lax.while_loop(lambda s: s['i'] < 5, body, {'i': 0, 'seq': jnp.ones(3)})",
            "lax.while_loop(lambda carry: False, lambda carry: lax.concatenate(",
        ),
        (
            "jax.config.update('jax_num_cpu_devices', 4)\nmesh = jax.make_mesh((4,), ('data',), axis_types=(jax.sharding.AxisType.Auto,))\n"
            "def local(x): return jax.lax.psum(x.sum(), 'data')\n"
            "jax.shard_map(local, mesh=mesh, in_specs=jax.P('data'), out_specs=jax.P())(jnp.ones((10, 3)))",
            "jax.make_mesh((2,)",
        ),
    ],
    ids=["while_loop", "shard_map"],
)
def test_jaxs_loops_and_meshes(source, expected, reduce_op):
    assert expected in reduce_op(f"import jax, jax.numpy as jnp\n{source}").code


def test_two_errors_under_one_heading_of_a_compiler_are_told_apart():
    def sentence(inner):
        return core_sentence(
            f"RuntimeError when making fake tensor call\n  Explanation: f(*(T(2)), **{{}}): got {inner}"
        )

    assert sentence("RuntimeError('sizes 2 and 3 differ')") == sentence("RuntimeError('sizes 8 and 9 differ')")
    assert sentence("RuntimeError('sizes 2 and 3 differ')") != sentence("RuntimeError('expected the same dtype')")


def test_dynamos_refusals_of_two_builtins_are_told_apart():
    refusal = "Failed to trace builtin operator\n  Explanation: Dynamo does not know how to trace builtin operator `{}`"
    assert core_sentence(refusal.format("print")) != core_sentence(refusal.format("range"))


def test_the_kernels_of_one_lookup_report_one_bug():
    small = "CUDA error: device-side assert triggered: Assertion `srcIndex < srcSelectDimSize` failed"
    large = small.replace("srcIndex < srcSelectDimSize", 'ind >=0 && ind < size && "gather index out of bounds"')
    other = small.replace("srcIndex < srcSelectDimSize", "input_val >= zero && input_val <= one")
    assert core_sentence(small) == core_sentence(large) != core_sentence(other)


@slow
def test_a_tree_of_arrays_that_does_not_fit_its_sharding(reduce_op):
    source = """
        import jax, numpy as np
        jax.config.update("jax_num_cpu_devices", 4)
        sharding = jax.sharding.NamedSharding(jax.make_mesh((4,), ("data",)), jax.sharding.PartitionSpec("data"))
        jax.device_put({"images": np.ones((8, 5)), "labels": np.ones(6)}, sharding)
    """
    assert "jax.device_put(" in reduce_op(textwrap.dedent(source)).code


def test_a_function_in_a_strangers_recording_may_call_only_tensor_operations():
    def is_run(body):
        call = Call("torch.cond", (Arg("pred", Ref("x")), Arg("true_fn", Lambda((), body))))
        return bool(vetted(framework_named("torch"), Program({"x": Tensor(())}, (call,)))[0].calls)

    assert is_run(Apply("torch.sin", (Ref("x"),)))
    assert not is_run(Apply("torch.sin", (Apply("torch.load", ("file",)),)))
    with pytest.raises(ValueError, match="parameter"):
        from_json({"parameter": "exec"})


def launch_recording():
    values = {
        "source": KERNEL,
        "grid": (4,),
        "x_": Ref("0"),
        "out_": Ref("1"),
        "stride_": 8,
        "BLOCK_": 8,
        "num_warps_": 2,
    }
    call = Call(KERNEL_LAUNCH, tuple(Arg(name, value, keyword=True) for name, value in values.items()))
    operands = tuple(Operand(number, 0, Tensor((4, 8), device="cuda")) for number in (1, 2))
    return Recording(
        "torch", Failure("exception", "CompilationError", "no"), 1, (Event(1, call, operands, finished=False),)
    )


def test_a_kernel_is_recorded_and_run_only_on_request(tmp_path):
    recording = launch_recording()
    archive.write(tmp_path / "plain", shareable(recording, with_values=True, with_kernels=False))
    assert "tl.store" not in repr(archive.read(tmp_path / "plain", Recording))
    with_kernel = shareable(recording, with_values=False, with_kernels=True)
    assert safe_guesses(with_kernel, ["triton"]) == ([], {KERNEL_LAUNCH})
    guesses, _ = safe_guesses(with_kernel, [KERNELS])
    assert "scale[(4,)](x, y, 8, 8, num_warps=2)" in framework_named("torch").render(guesses[0].program).source


def test_a_kernel_is_cut_down_to_one_access_and_its_sizes_move_together():
    torch = framework_named("torch")
    program = next(torch.error_guesses(launch_recording(), True)).program
    smaller = [torch.render(each).source for each in torch.smaller_code(program, 0)]
    assert any(
        "volatile=True" in code and "factor" not in code and "scale(x, stride, BLOCK" in code for code in smaller
    )
    [parameters] = torch.size_parameters(program, 0)
    assert sorted(parameters.sizes.values()) == [2, 4, 8]
    odd = program.with_call(0, program.calls[0].with_values(grid=(3,)))
    assert next(torch.size_parameters(odd, 0)).sizes == {}


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_a_kernel_that_does_not_compile(device, tmp_path):
    launch = f"import torch\nx = torch.ones(4, 8, device={device!r})\nscale[lambda meta: (len(x),)](x, x, 8, BLOCK=6)"
    done = run_source(tmp_path, KERNEL + launch)
    assert done.report["verdict"] == "reproduced" and "tl.arange" in done.code and "your own code" in done.notes()


@slow
@pytest.mark.parametrize(("name", "line"), [("tracer_in_if", 7), ("keras_loss_rank", 6)])
def test_an_error_with_no_op_gets_its_line_and_a_slice(name, line, tmp_path):
    shutil.copy(REACH / f"{name}.py", tmp_path / "my job.py")
    done = minrepro("run", "my job.py", cwd=tmp_path)
    assert (done.report["verdict"], done.report["route"]) == ("reproduced", "source")
    assert done.report["incident"]["location"] == f"my job.py:{line}"
    assert done.report["reduced"]["lines"] <= 12


@slow
@pytest.mark.parametrize(
    "launcher", [["-m"], ["--", "torchrun", "--standalone", "--nproc-per-node", "2", "-m"]], ids=["-m", "torchrun"]
)
def test_the_source_behind_a_module_or_a_launcher_is_reduced(launcher, tmp_path):
    (package := tmp_path / "job").mkdir()
    (package / "__init__.py").touch()
    (package / "sizes.py").write_text("WIDTHS = {'small': 2}\nDEPTH = 3")
    group = "import torch.distributed as dist\ndist.init_process_group('gloo')\n" if len(launcher) > 1 else ""
    (package / "train.py").write_text(
        f"import sys\nfrom job.sizes import WIDTHS\n{group}unused = 1\nWIDTHS[sys.argv[1]]"
    )
    done = minrepro("run", "--source", *launcher, "job.train", "large", cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.report["verdict"] == "reproduced" and "unused" not in done.code and "job" not in done.code


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("recordings/*.minrepro")), ids=lambda path: path.stem)
def test_every_guess_of_a_stored_recording_compiles(path):
    assert_that_every_guess_compiles(archive.read(path, Recording))


def test_a_temporary_folder_is_not_taken_for_a_compilers_variable():
    assert core_sentence("No such file: '/tmp/tmp31t359ne'") == core_sentence("No such file: '/tmp/a/tmp126x5ps7'")
