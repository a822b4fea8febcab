"""Judges minrepro on failures that it was not written against.

    python benchmarks/unseen FIRST_SEED COUNT [--keep DIR] [--jobs N] [--family NAME]

Each seed draws one sample: a failing call from PyTorch's own op tests, or a fault planted in a kernel under a model.
The result is judged from outside, by `judge.py`, which knows nothing of minrepro.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).parent
# Shares of the samples. The slower a framework is to import, the fewer it gets.
FAMILIES = {"error_inputs": 60, "transformers": 22, "flax": 12, "keras": 6}
BLAMES_LIBRARY, BLAMES_USER = ("library",), ("usage", "arithmetic")
TIME_LIMIT_S = 900


@dataclass
class Judged:
    """What became of one sample. `faults` holds words such as "invalid"."""

    seed: int
    family: str
    about: str
    reaches_op: bool = True
    faults: list[str] = field(default_factory=list)
    cause: str | None = None
    detail: str = ""


def run(command: list[str], folder: Path, **env: str) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", **env}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=TIME_LIMIT_S)


def faulty_python(folder: Path, fault: dict[str, object]) -> str:
    """Return an interpreter with this one's packages, and the fault below the framework's Python layer."""
    venv.create(folder, symlinks=True)
    site = next(folder.glob("lib/python*/site-packages"))
    shutil.copy(HERE / "kernel_library.py", site)
    (site / "kernel_library.json").write_text(json.dumps(fault))
    (site / "kernel_library.pth").write_text(f"{sysconfig.get_path('purelib')}\nimport kernel_library\n")
    return str(folder / "bin/python")


def judge(seed: int, family: str, folder: Path) -> Judged:
    sample = json.loads((folder / "sample.json").read_text())
    result, fault = Judged(seed, family, sample["about"]), sample.get("fault")
    python = faulty_python(folder / "faulty", fault) if fault else sys.executable
    tool = run([sys.executable, "-m", "minrepro", "run", "--python", python, "--out", "out", "train.py"], folder)
    (folder / "terminal.txt").write_text(tool.stderr + tool.stdout)
    report = json.loads((folder / "out/report.json").read_text())
    if report["verdict"] != "reproduced":
        result.reaches_op = report["verdict"] != "no-failure" and sample["reaches_op"]
        result.faults, result.detail = ["not reproduced"], report["findings"][0]["text"][:120]
        return result
    found = json.loads(run([python, str(HERE / "judge.py"), "out/repro.py", "sample.json"], folder).stdout)
    result.cause = (report.get("cause") or {}).get("kind")
    checks = {
        "invalid": not found["same_error"] or (fault and not found["passes_when_sound"]),
        "not minimal": found["removable"],
        "wrong cause": result.cause in (BLAMES_USER if fault else BLAMES_LIBRARY),
    }
    result.faults = [name for name, is_found in checks.items() if is_found]
    result.detail = found["removable"] or ("" if found["same_error"] else found["error"][:120])
    return result


def draw(seeds: dict[int, str], scratch: Path) -> None:
    """Write each sample into a folder named by its seed. One process serves a family, since importing takes long."""
    for family in dict.fromkeys(seeds.values()):
        chosen = [str(seed) for seed, other in seeds.items() if other == family]
        done = run([sys.executable, str(HERE / "samples.py"), family, *chosen], scratch)
        if done.returncode:
            sys.exit(done.stderr)


def summarize(results: list[Judged]) -> bool:
    print("\n| Samples | Drawn | Reach an op | Reproduced | Invalid | Not minimal | Wrong cause | Unknown cause |")
    print("|---" * 8 + "|")
    for name in (*FAMILIES, "all"):
        drawn = [result for result in results if name in (result.family, "all")]
        counted = [result for result in drawn if result.reaches_op]
        faults = Counter(fault for result in counted for fault in result.faults)
        figures = [len(drawn), len(counted), len(counted) - faults["not reproduced"]]
        figures += [faults["invalid"], faults["not minimal"], faults["wrong cause"]]
        figures.append(sum(result.cause == "unknown" for result in counted))
        print(f"| {name} | {' | '.join(map(str, figures))} |")
    return figures[2] >= 0.95 * figures[1] and not figures[3]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first_seed", type=int, nargs="?", default=int(time.time()) % 10**6 * 1000)
    parser.add_argument("count", type=int, nargs="?", default=150)
    parser.add_argument("--keep", type=Path, help="work in this folder, and leave each sample in it")
    parser.add_argument("--jobs", type=int, default=max((os.cpu_count() or 1) // 4, 2))
    parser.add_argument("--family", choices=FAMILIES)
    options = parser.parse_args()
    seeds = {
        seed: options.family or random.Random(seed).choices(list(FAMILIES), list(FAMILIES.values()))[0]
        for seed in range(options.first_seed, options.first_seed + options.count)
    }
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(options.jobs) as pool:
        scratch = (options.keep or Path(name)).resolve()
        scratch.mkdir(exist_ok=True)
        draw(seeds, scratch)
        results = []
        for result in pool.map(lambda seed: judge(seed, seeds[seed], scratch / str(seed)), seeds):
            verdict = (", ".join(result.faults) or "ok") if result.reaches_op else "reaches no op"
            print(f"{result.seed} {verdict}: {result.about} [{result.cause}] {result.detail}", flush=True)
            results.append(result)
    return 0 if summarize(results) else 1


if __name__ == "__main__":
    sys.exit(main())
