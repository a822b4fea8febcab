"""Times minrepro on the fixture cases, and optionally two general reducers, and writes the tables in the docs."""

from __future__ import annotations

import argparse
import json
import shutil
import statistics
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rivals
from running import case_in, measure

ROOT = Path(__file__).resolve().parent.parent
RESULTS, PAGE, CHART = ROOT / "benchmarks/results.json", ROOT / "docs/benchmarks.md", ROOT / "docs/reducers.svg"


def _summary(rows: list[dict], hardware: str) -> str:
    done = [row for row in rows if row["verdict"] == "reproduced"]
    text = f"**{hardware}**: {len(done)} of {len(rows)} reproduced."
    if not done:
        return text
    ratios = [row["seconds"] / row["floor"] for row in done]
    in_all = statistics.median(row["in_all"] / row["floor"] for row in done)
    return textwrap.fill(
        f"{text} The script takes a median of {statistics.median(ratios):.2f} floors, and at most 4 in"
        f" {sum(ratio <= 4 for ratio in ratios)} cases. With the explanation, the median is {in_all:.2f}.",
        120,
    )


def table(results: dict, hardware: str) -> str:
    measured = {name: row for name, row in sorted(results.items()) if row["hardware"] == hardware}
    rows = [
        _summary(list(measured.values()), hardware) + "\n",
        "| Case | Lines | Elements | Trials | Seconds to the script | Floors | Seconds in all |",
        "|---|---|---|---|---|---|---|",
    ]
    for name, row in measured.items():
        lines, elements = (f"{row[key][0]:,} → {row[key][1]:,}" for key in ("lines", "elements"))
        remarks = [] if row["verdict"] == "reproduced" else [row["verdict"]]
        if row.get("at_once", 1) > 1:
            remarks.append("shared")
        case = f"`{name}` ({', '.join(remarks)})" if remarks else f"`{name}`"
        cells = (case, lines, elements, row["trials"], row["seconds"], f"{row['seconds'] / row['floor']:.2f}")
        rows.append(f"| {' | '.join(map(str, (*cells, row['in_all'])))} |")
    return "\n".join(rows)


def write_page(results: dict) -> None:
    tables = [table(results, hardware) for hardware in sorted({row["hardware"] for row in results.values()})]
    page = PAGE.read_text()
    for mark, text in (("table", "\n\n".join(tables)), ("rivals", rivals.rivals_table(results))):
        before, rest = page.split(f"<!-- {mark} -->")
        page = f"{before}<!-- {mark} -->\n\n{text}\n\n{rest[rest.index('<!-- end -->') :]}"
    PAGE.write_text(page)


def _row(folder: Path, options: argparse.Namespace) -> dict | None:
    row = measure(folder)
    if row is None:
        print(folder.name, "does not fail on this machine", flush=True)
        return None
    row["at_once"] = 1 if _runs_alone(folder) else options.at_once
    if options.rivals:
        # Times compare only on one machine, so minrepro's own is kept with theirs.
        row["rivals"] = {"minrepro": {"seconds": row["seconds"], "lines": row["lines"][1]}}
        row["rivals"] |= {name: rivals.rival(name, folder, options.rivals) for name in rivals.NAMES}
    print(folder.name, row, flush=True)
    return row


def _runs_alone(folder: Path) -> bool:
    case = case_in(folder)
    return "--slow" in case.get("options", []) or case.get("report", {}).get("cause.kind") == "resources"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="names of cases (default: all that fail on this machine)")
    parser.add_argument("--at-once", type=int, default=1, metavar="N", help="cases side by side, where they can be")
    parser.add_argument("--rivals", type=float, metavar="SECONDS", help="also run two general reducers, so long each")
    options = parser.parse_args()
    folders = [path.parent for path in sorted(ROOT.glob("fixtures/cases/*/*/case.json"))]
    folders = [folder for folder in folders if folder.parent.name == "cpu" or shutil.which("nvidia-smi")]
    folders = [folder for folder in folders if folder.name in options.cases or not options.cases]
    rows = {folder: _row(folder, options) for folder in folders if _runs_alone(folder)}
    others = [folder for folder in folders if folder not in rows]
    with ThreadPoolExecutor(options.at_once) as threads:
        rows.update(zip(others, threads.map(lambda folder: _row(folder, options), others)))

    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    results |= {folder.name: {**results.get(folder.name, {}), **row} for folder, row in rows.items() if row}
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    write_page(results)
    if options.rivals:
        rivals.chart(results, CHART)


if __name__ == "__main__":
    main()
