"""`minrepro from-log`, as a user runs it."""

import pytest
from helpers import FIXTURES, minrepro, needs_gpu, skip_without

from minrepro.commands import from_log
from minrepro.commands.options import Options
from minrepro.machine.gpus import Gpu
from minrepro.model.budget import Budget
from minrepro.model.progress import Progress

LOGS = FIXTURES / "logs"


def test_no_run_marks_what_it_assumed(tmp_path):
    options = ("--no-run", "--install-from", "https://name:secret@code.example/minrepro")
    done = minrepro("from-log", *options, "-", cwd=tmp_path, input=(LOGS / "xla_4d_abort.log").read_text())
    assert (done.status, done.report["verdict"]) == (0, "unverified")
    assert done.report["operations"][0]["batch"] is None
    assert "assumed: batch" in done.code
    reply = (done.out / "reply.md").read_text()
    assert "pip install git+https://code.example/minrepro\n" in reply and "minrepro trace --text" in reply


def test_without_an_operation_the_reply_is_the_result(tmp_path):
    done = minrepro("from-log", LOGS / "jax_no_dnn_library.log", cwd=tmp_path)
    assert (done.status, done.report["verdict"]) == (1, "not-reproduced")
    assert (done.out / "reply.md").read_text().startswith("cuDNN did not start.")
    assert "cuDNN did not start" in done.notes() and not (done.out / "repro.py").exists()


@pytest.mark.parametrize(("content", "cause"), [(None, "No such"), (b" \n", "empty"), (bytes(range(256)), "binary")])
def test_bad_input_is_one_message(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "log").write_bytes(content)
    done = minrepro("from-log", "log", cwd=tmp_path)
    assert done.status == 2 and cause in done.stderr and len(done.stderr.splitlines()) == 1
    assert not done.out.exists()


@pytest.mark.slow
def test_a_log_without_an_error_takes_the_one_raised_here(tmp_path, monkeypatch):
    """This error is raised on the CPU too, so a card only has to be listed, and the script not to insist on it."""
    skip_without("jax")
    card = Gpu("0", "GPU-0", "Test card", "1", "9.0", 80_000, 0, False, ())
    monkeypatch.setattr(from_log, "all_gpus", lambda: [card])
    monkeypatch.setattr("minrepro.frameworks.jax.render.INSIST_ON_GPU", "")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    text = (
        "(f32[1,1,2]{2,1,0}, u8[0]{0}) custom-call(f32[1,3,2]{2,1,0}, f32[1,1,1]{2,1,0}), window={size=1}, "
        'dim_labels=bf0_oi0->bf0, feature_group_count=2, custom_call_target="__cudnn$convForward"'
    )
    report = from_log.from_log(text, Options(out=tmp_path / "out"), Progress(), Budget(300)).report
    assert report.verdict == "reproduced" and "feature_group_count" in report.failure.message
    assert any("names no error" in note.text for note in report.findings)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=needs_gpu) for name in ("xla_int8_unimplemented.log", "cudnn_api_int8.log")]
)
def test_reproduces_on_a_gpu(tmp_path, name):
    done = minrepro("from-log", LOGS / name, cwd=tmp_path)
    assert done.report["verdict"] == "reproduced" and done.rerun().returncode == 1


@pytest.mark.parametrize(
    ("name", "framework"),
    [
        pytest.param(name, framework, marks=needs_gpu)
        for name in ("cublaslt_matmul.log", "tf_rnn.log", "attention.log")
        for framework in ("torch", "jax")
    ],
)
def test_a_rebuilt_operation_runs_on_a_gpu(tmp_path, name, framework):
    text = (
        (FIXTURES / "reports" / name).read_text().replace("301", "304").replace("77", "80")
    )  # sizes that have kernels
    done = minrepro("from-log", "--no-run", "--framework", framework, "-", cwd=tmp_path, input=text)
    assert done.rerun().returncode == 0
