"""Runs two general reducers on a fixture case, and tables and draws what they leave beside minrepro's result."""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

from running import case_in, copy_of, lines_of, timed

NAMES = ("Shrink Ray", "pysource-minimize")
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


def rival(name: str, folder: Path, budget: float) -> dict:
    """They reduce train.py alone. Its other modules stay on the path."""
    with tempfile.TemporaryDirectory() as scratch:
        work = copy_of(folder, scratch)
        test = work / "interesting.sh"
        test.write_text(f'#!/bin/sh\nPYTHONPATH="{work}" exec "{sys.executable}" "{__file__}" "{folder}" "$1"\n')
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
        run = timed(command, work, case_in(folder), budget)
        if run.seconds < budget / 2:
            print(f"{name} ended early: {run.output[-500:]}")
        return {"seconds": round(run.seconds, 1), "lines": lines_of(work / "train.py")}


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


def chart(results: dict, path: Path) -> None:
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
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":  # the reducers' test of a candidate
    case = case_in(Path(sys.argv[1]))
    sys.exit(not timed([sys.executable, sys.argv[2], *case["args"]], Path.cwd(), case, _TRIAL_LIMIT_S).fails_as(case))
