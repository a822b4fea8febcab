"""Times minrepro on the fixture cases, and optionally two general reducers, and writes the table in the docs."""

from __future__ import annotations

import argparse
import ast
import contextlib
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RESULTS, PAGE, CHART = (
    ROOT / "benchmarks" / "results.json",
    ROOT / "docs" / "benchmarks.md",
    ROOT / "docs" / "reducers.svg",
)
_TRIAL_LIMIT_S = 60
_MARKERS = {"minrepro": "o", "Shrink Ray": "s", "pysource-minimize": "x"}
_PYSOURCE = """
import pathlib, subprocess, sys, pysource_minimize
def fails(source):
    pathlib.Path("candidate.py").write_text(source)
    failed = subprocess.run([sys.argv[1], "candidate.py"]).returncode == 0
    if failed:
        pathlib.Path("train.py").write_text(source)
    return failed
pysource_minimize.minimize(pathlib.Path("train.py").read_text(), fails)
"""


def timed(command: list, folder: Path, case: dict, limit: float = 900) -> tuple[float, int, str]:
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        env = {**os.environ, **case.get("env", {})}
        child = subprocess.Popen(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(limit)
        seconds = time.monotonic() - started
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        log.seek(0)
        return seconds, child.wait(), log.read()


def fails_as(case: dict, status: int, output: str) -> bool:
    ended = (
        status == -getattr(signal, case["signal"]) if case["signal"] else (status == 0) == case.get("exits_zero", False)
    )
    return ended and re.search(case["expect"] or "", output) is not None


def lines_of(path: Path) -> int:
    tree = ast.parse(path.read_text())
    del tree.body[: ast.get_docstring(tree) is not None]
    return sum(bool(line.strip()) for line in ast.unparse(tree).splitlines())


def copy_of(folder: Path, scratch: str) -> Path:
    return shutil.copytree(folder, Path(scratch, "work"), ignore=shutil.ignore_patterns("best.py", "case.json"))


def measure(folder: Path, case: dict) -> dict | None:
    with tempfile.TemporaryDirectory() as scratch:
        work = copy_of(folder, scratch)
        for _ in range(3):  # A heap overrun does not end the same way each time.
            seconds, status, output = timed([sys.executable, "train.py", *case["args"]], work, case)
            if fails_as(case, status, output):
                break
        else:
            return None
        floor = seconds + timed([sys.executable, folder / "best.py"], work, case)[0]
        command = [sys.executable, "-m", "minrepro", "run", "--out", "out", *case.get("options", []), "train.py"]
        seconds = timed([*command, *case["args"]], work, case)[0]
        report = json.loads((work / "out" / "report.json").read_text())
        return {
            "verdict": report["verdict"],
            "seconds": round(seconds, 1),
            "floor": round(floor, 1),
            "lines": [lines_of(folder / "train.py"), report["reduced"]["lines"]],
            "elements": [report["original"]["elements"], report["reduced"]["elements"]],
            "trials": report["trials"],
            "hardware": report["environment"].get("gpu") or f"{os.cpu_count()} cores of {report['environment']['cpu']}",
        }


def rival(name: str, folder: Path, case: dict, budget: float) -> dict:
    """They reduce train.py alone. Its other modules stay on the path."""
    with tempfile.TemporaryDirectory() as scratch:
        work = copy_of(folder, scratch)
        test = work / "interesting.sh"
        test.write_text(
            f'#!/bin/sh\nPYTHONPATH="{work}" exec "{sys.executable}" "{__file__}" --judge "{folder}" "$1"\n'
        )
        test.chmod(0o755)
        command = {
            "Shrink Ray": [
                os.environ.get("SHRINKRAY", "shrinkray"),
                "--no-llm",
                "--ui=basic",
                "--input-type=arg",
                f"--timeout={_TRIAL_LIMIT_S}",
                test,
                "train.py",
            ],
            "pysource-minimize": [sys.executable, "-c", _PYSOURCE, test],
        }[name]
        seconds, _, output = timed(command, work, case, budget)
        if seconds < budget / 2:
            print(f"{name} ended early: {output[-500:]}")
        return {"seconds": round(seconds, 1), "lines": lines_of(work / "train.py")}


def table(results: dict, hardware: str) -> str:
    measured = {name: row for name, row in sorted(results.items()) if row["hardware"] == hardware}
    ratios = {name: row["seconds"] / row["floor"] for name, row in measured.items()}
    rows = [
        f"On {hardware}: median {statistics.median(ratios.values()):.2f}× floor, worst {max(ratios.values()):.2f}×.\n",
        "| Case | Lines | Elements | Trials | Seconds | × floor |",
        "|---|---|---|---|---|---|",
    ]
    for name, row in measured.items():
        lines, elements = (f"{row[key][0]:,} → {row[key][1]:,}" for key in ("lines", "elements"))
        verdict = "" if row["verdict"] == "reproduced" else f" ({row['verdict']})"
        rows.append(
            f"| `{name}`{verdict} | {lines} | {elements} | {row['trials']} | {row['seconds']} | {ratios[name]:.2f} |"
        )
    return "\n".join(rows)


def compared(results: dict) -> dict:
    """Seconds and lines left, by case and tool."""
    return {
        name: {tool: (other["seconds"], other["lines"]) for tool, other in row["rivals"].items()}
        for name, row in sorted(results.items())
        if "rivals" in row
    }


def rivals_table(results: dict) -> str:
    rows = [f"| Case | Lines | {' | '.join(_MARKERS)} |", "|---" * (2 + len(_MARKERS)) + "|"]
    for name, tools in compared(results).items():
        cells = (f"{lines} after {seconds:.0f} s" for seconds, lines in tools.values())
        rows.append(f"| `{name}` | {results[name]['lines'][0]} | {' | '.join(cells)} |")
    return "\n".join(rows)


def chart(results: dict) -> None:
    import matplotlib.pyplot as plt

    cases = compared(results)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "minrepro", "font.size": 9})
    figure, panels = plt.subplots(1, len(cases), figsize=(8, 2.6), sharey=True, squeeze=False, layout="constrained")
    for axes, (name, tools) in zip(panels[0], cases.items()):
        axes.axhline(results[name]["lines"][0], color="grey", linestyle=":", label="the script")
        for tool, point in tools.items():
            axes.scatter(*point, marker=_MARKERS[tool], label=tool, s=45)
        axes.set(title=name, xlabel="seconds", xlim=(0, 1.1 * max(seconds for seconds, _ in tools.values())))
    panels[0][0].set(ylabel="lines left", ylim=0)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


def write_page(results: dict) -> None:
    tables = [table(results, hardware) for hardware in sorted({row["hardware"] for row in results.values()})]
    page = PAGE.read_text()
    for mark, text in (("table", "\n\n".join(tables)), ("rivals", rivals_table(results))):
        before, rest = page.split(f"<!-- {mark} -->")
        page = f"{before}<!-- {mark} -->\n\n{text}\n\n{rest[rest.index('<!-- end -->') :]}"
    PAGE.write_text(page)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="names of cases (default: all that fail on this machine)")
    parser.add_argument(
        "--rivals", type=float, metavar="SECONDS", help="also run two general reducers, for this long each"
    )
    parser.add_argument("--judge", nargs=2, type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.judge:
        case = json.loads((options.judge[0] / "case.json").read_text())
        _, status, output = timed([sys.executable, options.judge[1], *case["args"]], Path.cwd(), case, _TRIAL_LIMIT_S)
        return int(not fails_as(case, status, output))
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for path in sorted(ROOT.glob("fixtures/cases/*/*/case.json")):
        folder, case = path.parent, json.loads(path.read_text())
        if (options.cases and folder.name not in options.cases) or (
            folder.parent.name == "gpu" and not shutil.which("nvidia-smi")
        ):
            continue
        row = measure(folder, case)
        if row is None:
            print(folder.name, "does not fail on this machine", flush=True)
            continue
        if options.rivals:
            # Times compare only on one machine, so minrepro's own is kept with theirs.
            row["rivals"] = {"minrepro": {"seconds": row["seconds"], "lines": row["lines"][1]}}
            for name in ("Shrink Ray", "pysource-minimize"):
                row["rivals"][name] = rival(name, folder, case, options.rivals)
        results[folder.name] = {**results.get(folder.name, {}), **row}
        print(folder.name, results[folder.name], flush=True)
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    write_page(results)
    if options.rivals:
        chart(results)
    return 0


if __name__ == "__main__":
    sys.exit(main())
