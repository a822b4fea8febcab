"""The fixture cases, end to end: the result fails alone, the same way, and is about as small as the best known."""

import ast
import functools
import json
import re
import shutil
import signal
from dataclasses import replace
from importlib.metadata import version

import pytest
from helpers import FIXTURES, minrepro, needs_gpu, python, skip_without

from minrepro.model import archive
from minrepro.model.messages import is_from_cudnn
from minrepro.model.recording import Recording
from minrepro.report.issue import escaped

STATEMENTS = {
    "torch_speech_lstm": ["length ≥ 65536 (65535 passes)", "torch.backends.cudnn.enabled = False"],
    "torch_oom_nonlocal": ["quadratic in 3,145,728 (rows and columns), which was 1,024 when"],
    "torch_pyg_contrastive_oom": ["quadratic in 11,701", "which was 256 when"],
    "jax_oom_diag": ["float32[3000000, 3000000]", "at train.py:35: quadratic in 3,000,000"],
    "torch_slow_codebook": ["the same call in float32", "matmul at train.py:17 takes about"],
    "torch_video_depthwise_slow": ["the same call on contiguous operands"],
    "jax_nowcast": ['"location": "train.py:39"'],
    "jax_slow_scanned_blocks": ["with the loop unrolled"],
    "torch_ranks_ragged_gather": ["rank 1: all_gather(2 × float32[9, 24], float32[9, 24]) at train.py:27"],
    "torch_hang_uneven_shards": ["all_reduce of the gradients at train.py:43; rank 1: barrier() at train.py:49"],
    "torch_codec": ["batch ≥ 2 (1 ", "It fails with oneDNN off too, with another error", '"workarounds": []'],
    "tensorflow_textlines": ["TF_ENABLE_ONEDNN_OPTS=1"],
    "tensorflow_wavenet": ["TF_ENABLE_ONEDNN_OPTS=1"],
}
QUICK = ("torch_gan", "jax_nowcast")  # run by default. TensorFlow's take over a minute each
WITH_A_CONDITION = (
    *QUICK,
    "torch_last_batch",
    "torch_streetseg",
    "tensorflow_autoencoder",
)  # it takes hundreds of trials
# Two test processes fill two cores, so a costly trial that is started ahead only takes time from the other. With four
# jobs the passes are rehearsed, and the inquiries run side by side.
JOBS = {
    "torch_gan": 4,
    "torch_compile_area": 1,
    "torch_compile_flex": 1,
    "torch_compile_inplace": 1,
    "torch_wrong_slots": 1,
    "jax_wrong_colour_flow": 1,
}


# The gaps that docs/frameworks.md lists: there, only a slice of the code fails, and that takes minutes.
GAPS = {"torch_compile_inplace": ("torch", "2.4."), "jax_nowcast": ("jax", "0.4.30")}


def marks_of(path):
    is_unreliable = "unreliable" in json.loads(path.read_text())["kind"]
    if path.parts[-3] == "gpu":
        return needs_gpu
    return [pytest.mark.unreliable] if is_unreliable else [] if path.parent.name in QUICK else [pytest.mark.slow]


# What pytest prints of the regression test that the case gets.
WITH_A_TEST = {"torch_compile_area": "cannot determine truth value", "jax_wrong_colour_flow": "Not equal to tolerance"}
CASES = [
    pytest.param(path.parent, id=path.parent.name, marks=marks_of(path))
    for path in sorted(FIXTURES.glob("cases/*/*/case.json"))
]


def ends_as(done, case):
    return (
        (case["signal"] is None or done.returncode == -getattr(signal, case["signal"]))
        and (done.returncode == 0) == case.get("exits_zero", False)
        and re.search(case["expect"] or "", done.stdout + done.stderr) is not None
    )


def shows_here(folder, work, case):
    if "repro_expect" in case:
        return python(folder / "best.py", cwd=work, env=case.get("env")).returncode != 0
    return "hangs" in case or ends_as(python("train.py", *case["args"], cwd=work, env=case.get("env")), case)


def field_text(report, path):
    value = functools.reduce(lambda parent, key: (parent or {}).get(key), path.split("."), report)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def without_the_bug(done, case):
    source = ast.unparse(ast.parse(done.code))  # the replacements are written for its quotes
    for old, new in case["sound"].get("replace", {}).items():
        source = source.replace(old, new)
    (done.out / "sound.py").write_text(source)
    return python("sound.py", cwd=done.out, env={**case.get("env", {}), **case["sound"].get("env", {})})


def node_count(source):
    return sum(1 for _ in ast.walk(ast.parse(source)))


@pytest.mark.parametrize("folder", CASES)
def test_case(folder, tmp_path):
    case = json.loads((folder / "case.json").read_text())
    skip_without(case["framework"])
    if folder.name in GAPS and version(GAPS[folder.name][0]).startswith(GAPS[folder.name][1]):
        pytest.xfail("a known gap of this release")
    work = shutil.copytree(folder, tmp_path / "work", ignore=shutil.ignore_patterns("best.py", "case.json"))
    jobs = ("--jobs", JOBS[folder.name]) if folder.name in JOBS else ()
    arguments = *case.get("options", []), *jobs, "train.py", *case["args"]
    wants_condition = folder.name in WITH_A_CONDITION or folder.parent.name == "gpu"
    done = minrepro("run", *arguments, cwd=work, env=case.get("env"), condition=wants_condition)
    has_the_cases_error = re.search(case["expect"] or "", done.stdout + done.stderr)
    if not (done.status == 0 and has_the_cases_error) and not shows_here(folder, work, case):
        pytest.skip("this machine does not show the bug")

    assert done.status == 0, done.stdout
    report = done.report
    assert report["verdict"] == "reproduced"
    assert report["verified"]["failed"] == report["verified"]["runs"] >= 3
    assert case.get("any_size") or report["reduced"]["elements"] <= case.get("slack", 1.05) * case["best_elements"] + 16
    assert report["failure"]["op"]
    for path, pattern in case.get("report", {}).items():
        assert re.search(pattern, field_text(report, path)), path
    assert re.search(case["must_call"], done.code, re.IGNORECASE)
    assert node_count(done.code) <= 2 * node_count((folder / "best.py").read_text()) + 40
    issue = (done.out / "issue.md").read_text()
    assert done.code.strip() in issue and "cpu_feature_guard" not in issue
    assert all(text in json.dumps(report, ensure_ascii=False) for text in STATEMENTS.get(folder.name, ()))
    assert all(escaped(need["text"]) in issue and need["text"] in done.stdout for need in report["needs"][:1])
    if folder.parent.name == "gpu" and is_from_cudnn(report["failure"]["message"]):
        assert "cudnn" in (done.out / "cudnn_api.log").read_text().lower()
    if folder.name in WITH_A_TEST:
        tested = python("-m", "pytest", "-v", "-p", "no:cacheprovider", "test_repro.py", cwd=done.out)
        assert "_neighbour PASSED" in tested.stdout and "_regression FAILED" in tested.stdout
        assert re.search(WITH_A_TEST[folder.name], tested.stdout)
    wanted = {**case, "expect": case["repro_expect"], "exits_zero": False} if "repro_expect" in case else case
    if "heap overrun" in case["kind"]:  # which signal it gives is chance, in the user's run too
        assert -done.rerun().returncode in (signal.SIGSEGV, signal.SIGABRT)
    elif "hangs" in case:
        assert python("-m", "minrepro", "check", "repro.py", cwd=done.out).returncode == 1
    else:
        assert ends_as(done.rerun(), wanted)
    if "sound" in case:
        assert without_the_bug(done, case).returncode == 0


@pytest.mark.unreliable
def test_an_overrun_that_ended_with_its_rarer_signal_gets_a_steady_script(tmp_path):
    pytest.importorskip("torch")
    folder = FIXTURES / "cases/cpu/torch_landcover"
    env = json.loads((folder / "case.json").read_text())["env"]
    work = shutil.copytree(folder, tmp_path / "work")
    traced = minrepro("trace", "train.py", cwd=work, out="crash.minrepro", env=env)
    if traced.status == 0:
        pytest.skip("this machine does not show the bug")
    recording = archive.read(traced.out, Recording)
    archive.write(work / "rare.minrepro", replace(recording, failure=replace(recording.failure, type="SIGABRT")))

    done = minrepro("reduce", "rare.minrepro", cwd=work, env=env)

    verified = done.report["verified"]
    assert done.report["verdict"] == "reproduced"
    assert verified["failed"] == verified["runs"] == 10
    assert ("The original run ended with SIGABRT" in done.notes()) == (verified["error"] != "SIGABRT")
    assert done.rerun().returncode < 0
