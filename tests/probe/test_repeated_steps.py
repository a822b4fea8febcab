"""On a GPU, steps that repeat are not recorded. A failure in one must still be found."""

import textwrap

import pytest
from helpers import FIXTURES, minrepro, needs_gpu, python, run_source

from minrepro.model import archive
from minrepro.model.recording import Recording

# Without a GPU the tracer is told that there is one, so that it skips steps as it would there.
START = """
import torch
import torch.nn.functional as F
device = {device!r}
for mode in torch.overrides._get_current_function_mode_stack():
    if device == "cpu":
        mode.tracer.recorder.gpu.ordinal = 0
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Conv1d(2, 4, 3), torch.nn.BatchNorm1d(4), torch.nn.Sigmoid()).to(device)
optimizer, data = torch.optim.Adam(net.parameters()), torch.randn(400, 2, 8, device=device)
for step in range(40):
    optimizer.zero_grad()
    y = net(data[4 * step : 4 * step + 4])
{body}
    loss.backward()
    optimizer.step()
"""
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def training(device, body):
    return START.format(device=device, body=textwrap.indent(textwrap.dedent(body), "    "))


@on_each_device
def test_a_repeated_call_that_fails_on_its_values(device, tmp_path):
    body = """
        loss = y.repeat_interleave(torch.full((4,), 1 - 2 * (step == 30), device=device), 0, output_size=4).sum()
        loss.item()  # or the script may end before a GPU reports the error
    """
    done = run_source(tmp_path, training(device, body))
    assert done.report["verdict"] == "reproduced"
    assert "repeat_interleave" in done.code
    assert done.report["original"]["ops"] > 5  # the calls before it in that step


@on_each_device
@pytest.mark.slow
def test_a_new_call_keeps_its_link_to_a_skipped_one(device, reduce_op):
    body = """
        if step == 30:
            y.mul_(2)
        loss = y.sum()
    """
    code = reduce_op(training(device, body)).code
    assert "sigmoid" in code and "mul_" in code


@on_each_device
@pytest.mark.slow
def test_the_node_at_which_an_unwatched_backward_pass_stopped_is_named(device, tmp_path):
    body = """
        z = F.max_pool1d(y, 2)
        loss = z.square().sum()
        if step == 30:
            torch.autograd.graph.increment_version(z)
    """
    (tmp_path / "train.py").write_text(training(device, body))
    minrepro("trace", "train.py", cwd=tmp_path, out="crash.minrepro")
    show = "import pathlib\nfrom minrepro.model import archive, recording"
    show += "\nr = archive.read(pathlib.Path('crash.minrepro'), recording.Recording)"
    show += "\nprint(r.event(r.culprit).call.target, r.failure.phase)"
    target, phase = python("-c", show, cwd=tmp_path).stdout.split()
    assert (target, phase) == ("pow_backward", "backward")


@on_each_device
def test_a_repeated_step_is_not_written(device, tmp_path):
    body = """
        loss = F.scaled_dot_product_attention(y, y, y).square().mean() * (1 + step / 100)
        print(torch.overrides._get_current_function_mode().tracer.journal._ring._written)
    """
    (tmp_path / "train.py").write_text(training(device, body))
    written = [int(line) for line in minrepro("trace", "train.py", cwd=tmp_path).stdout.split()]
    assert written[-1] - written[-10] < 100 < written[5] - written[4]


@pytest.mark.slow
@on_each_device
def test_skipping_changes_no_loss(device, tmp_path):
    script = FIXTURES / "healthy" / "torch_long_loops.py"
    plain, traced = python(script, device, cwd=tmp_path), minrepro("trace", script, device, cwd=tmp_path)
    assert plain.returncode == 0, plain.stderr
    assert (traced.status, traced.stdout) == (0, plain.stdout), traced.stderr
    assert "tracer met a problem" not in traced.stderr


@on_each_device
@pytest.mark.slow
def test_a_new_result_is_not_taken_for_a_skipped_one_whose_memory_it_got(device, tmp_path):
    body = """
        wide = y.repeat(64, 64, 1)
        loss = sum(wide.cos().sum().detach() for _ in range(8)) + y.sum()
        if step == 30:
            torch.dot(wide.exp(), wide.tanh())
    """
    origins = run_source(tmp_path, training(device, body)).report["incident"]["origins"]
    assert [origin.split()[3] for origin in origins] == ["exp", "tanh"]


def test_with_changing_lengths_only_a_new_extreme_has_its_backward_pass_written(tmp_path):
    (tmp_path / "train.py").write_text(
        textwrap.dedent("""
        import torch
        weight = torch.ones(4, 4, requires_grad=True)
        journal = torch.overrides._get_current_function_mode().tracer.journal
        for length in [2, 50, *range(3, 30), 70, 31]:
            loss = (torch.ones(length, 4) @ weight).tanh().sum()
            before = next(journal._serials)
            loss.backward()
            print(next(journal._serials) - before - 1)
        """)
    )
    *_, usual, longest, next_one = map(int, minrepro("trace", "train.py", cwd=tmp_path).stdout.split())
    assert usual == next_one == 1  # the call of backward, and none of its nodes
    assert longest > 3


@pytest.mark.slow
def test_the_node_that_fails_at_a_length_between_earlier_ones_is_named(tmp_path):
    source = """
        import torch
        weight = torch.ones(4, 4, requires_grad=True)
        for length in [2, 50, *range(3, 30)]:
            y = (torch.ones(length, 4) @ weight).tanh()
            if length == 29:
                torch.autograd.graph.increment_version(y)
            y.sum().backward()
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    done = minrepro("trace", "train.py", cwd=tmp_path, out="crash.minrepro")
    recording = archive.read(done.out, Recording)
    assert recording.event(recording.culprit).call.target == "tanh_backward"


CHANGING_LENGTHS = """
import torch
import torch.nn.functional as F
mode = torch.overrides._get_current_function_mode()
mode.tracer.recorder.gpu.ordinal = {ordinal}
embedding, head = torch.nn.Embedding(9, 8), torch.nn.Linear(4, 9)
for length in [20] * 18 + [2, 50, *range(3, 38)]:
    tokens = torch.tensor([[7] * length, [3] * length])
    keys, values = embedding(tokens).view(2, length, 2, 4).transpose(1, 2).chunk(2, dim=1)
    mixed = F.scaled_dot_product_attention(keys, keys, values)[:, 0, : length - 1, [0, 1, 3, 2]]
    labels = tokens[:, 1:].flatten() + 9 * (length == 37)
    F.cross_entropy(head(mixed).reshape(-1, 9), labels).backward()
    print(mode.tracer.journal._ring._written)
"""


def test_steps_of_other_lengths_are_skipped_and_written_with_their_own_sizes(tmp_path):
    def last_steps(ordinal):
        (tmp_path / "train.py").write_text(CHANGING_LENGTHS.format(ordinal=ordinal))
        done = minrepro("trace", "train.py", cwd=tmp_path, out=f"{ordinal}.minrepro")
        recording = archive.read(done.out, Recording)
        written = [int(line) for line in done.stdout.split()]
        calls = [
            (event.call.target, event.call.args, [each.tensor for each in (*event.operands, *event.outputs)])
            for event in recording.events
        ]
        return calls[-35:], written[-1] - written[-10], recording.scene.has_uncounted_calls

    (skipped, few_bytes, is_uncounted), (recorded, many_bytes, is_also_uncounted) = last_steps(0), last_steps(None)
    assert skipped == recorded
    assert few_bytes < 100 < many_bytes
    assert is_uncounted and not is_also_uncounted
