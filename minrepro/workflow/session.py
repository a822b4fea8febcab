"""What the steps of one command share, and what has to be cleaned up after them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from minrepro.diagnose.gpus import Gpu
from minrepro.model.budget import Budget
from minrepro.model.errors import UsageError
from minrepro.model.redaction import Redactor
from minrepro.model.report import Report
from minrepro.report.folder import OutputFolder
from minrepro.report.issue import escaped, fenced
from minrepro.trials.limits import usable_cpus
from minrepro.trials.local import LocalRunner, default_jobs
from minrepro.trials.outcome import Runner
from minrepro.trials.spread import SpreadRunner
from minrepro.workflow.options import Options
from minrepro.workflow.progress import Progress
from minrepro.workflow.scratch import locked, scratch_folder

_MIB_PER_JOB = 2048


@dataclass(frozen=True)
class Result:
    report: Report
    folder: Path
    source: str | None = None  # the text of repro.py

    @property
    def verdict(self) -> str:
        return self.report.verdict

    def _repr_markdown_(self) -> str:
        notes = (*self.report.needs, *self.report.workarounds, *self.report.findings)
        code = fenced(self.source, "python") if self.source else ""
        listed = "\n".join(f"- {escaped(note.text)}" for note in notes)
        return "\n\n".join(filter(None, (f"**{self.verdict}**: {escaped(str(self.folder))}", code, listed)))


def _jobs_on(gpu: Gpu, wanted: int) -> int:
    """Each trial and each idle worker needs a context of its own. In exclusive-process mode only one may exist."""
    return 1 if gpu.is_exclusive else min(wanted, max((gpu.total_mib - gpu.used_mib) // _MIB_PER_JOB, 1))


@dataclass
class Session:
    options: Options
    progress: Progress
    budget: Budget
    scratch: Path
    folder: OutputFolder
    started: float = field(default_factory=time.monotonic)
    _runners: dict[tuple[str, str | None], LocalRunner] = field(default_factory=dict)
    _cluster: Runner | None = None

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self.started, 2)

    def runner(self, python: str, device: str | None = None, jobs: int | None = None) -> LocalRunner:
        """On this machine. `device` is a value for CUDA_VISIBLE_DEVICES."""
        key = (python, device)
        if key not in self._runners:
            self._runners[key] = LocalRunner(python, self.scratch, self.budget, self.options.jobs, device)
        if jobs is not None and jobs != self._runners[key].jobs:
            self._runners[key].set_jobs(jobs)
        return self._runners[key]

    def runner_for(self, python: str, gpus: list[Gpu], gpu: Gpu | None, model: str | None) -> Runner:
        """Where the user wants trials to run. By default that is here, on the `gpu` that failed."""
        options = self.options
        if options.ray is not None:
            from minrepro.trials.cluster import connect  # Ray is an extra

            self._cluster = connect(options.ray, options.python, model, options.jobs, self.budget)
            return self._cluster
        if any(number >= len(gpus) for number in options.devices):
            raise UsageError(f"--devices: {len(gpus)} GPUs are visible here, numbered from 0.")
        chosen = [gpus[number] for number in options.devices] or ([gpu] if gpu else [])
        if not chosen:
            return self.runner(python)
        each = max((options.jobs or default_jobs() * len(chosen)) // len(chosen), 1)
        each = min(each, max(usable_cpus() // len(chosen), 1)) if options.jobs is None else each
        # The first GPU needs no variable, so the fork parent that was started beside the script serves it.
        is_first = [g.uuid for g in chosen] == [g.uuid for g in gpus[:1]]
        runners = [self.runner(python, None if is_first else g.uuid, _jobs_on(g, each)) for g in chosen]
        return runners[0] if len(runners) == 1 else SpreadRunner(runners, self.budget)

    def open_device_for_cold_runs(self) -> None:
        for runner in self._runners.values():
            runner.open_device_for_cold_runs()

    def close(self) -> None:
        self.budget.interrupt()  # ends trials that were started on speculation
        for runner in (*self._runners.values(), *filter(None, [self._cluster])):
            runner.close()
        self.folder.close()


@contextlib.contextmanager
def open_session(
    options: Options,
    progress: Progress,
    budget: Budget,
    label: str,
    argv: Sequence[str] = (),
    resumed: Path | None = None,
) -> Iterator[Session]:
    with scratch_folder() as scratch, contextlib.ExitStack() as stack:
        redactor = Redactor(argv)
        folder = OutputFolder(resumed, [], redactor) if resumed else OutputFolder.claim(options.out, label, redactor)
        try:
            stack.enter_context(locked(folder.path))
        except BlockingIOError as error:
            raise UsageError(f"Another minrepro is writing to {folder.path}.") from error
        yield stack.enter_context(contextlib.closing(Session(options, progress, budget, scratch, folder)))
