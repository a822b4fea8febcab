"""Runs a script under the probe, in the sandbox, and reads what the probe saw."""

from __future__ import annotations

import json
import tempfile
from dataclasses import replace
from pathlib import Path

from minrepro.capture.blame import find_blames, make_recording
from minrepro.capture.launch import Run
from minrepro.engine.trials import FULL_RUN_S, Trials
from minrepro.model.messages import matching_line
from minrepro.model.recording import Recording
from minrepro.model.script import Script
from minrepro.probe import layout
from minrepro.probe.protocol import ProbeOptions
from minrepro.reduce.source.text import with_preamble
from minrepro.trials.outcome import Isolation


def retraced(script: Script, options: ProbeOptions, trials: Trials, writable: Path) -> Recording | None:
    """Return the recording of the script's failure, if it has one with a framework behind it."""
    journal = Path(tempfile.mkdtemp(prefix="journal-", dir=writable))
    pattern = options.get("match")  # no one is there to answer the probe, so the output is searched afterwards
    (journal / layout.OPTIONS).write_text(json.dumps({**options, "match": None}))
    attach = [
        f"__import__('sys').path.append({layout.BOOT_FOLDER!r})",
        f"__import__('_minrepro_probe.attach', fromlist=['_']).attach({str(journal)!r})",
    ]
    traced = replace(script, source=with_preamble(script.source, attach), preload=None)
    outcome = trials.run(traced, Isolation.FORK, FULL_RUN_S)
    matched = matching_line(pattern, outcome.output) if pattern else None
    run = Run(outcome.status, outcome.output, outcome.seconds, journal, matched=matched)
    blames = [] if outcome.cut_off else find_blames(run, pattern)
    return make_recording(blames[0], run) if blames else None
