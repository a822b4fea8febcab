"""What the steps of one command share, and what has to be cleaned up after them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from minrepro.commands.options import Options
from minrepro.commands.result import Result
from minrepro.commands.scratch import locked, scratch_folder
from minrepro.machine.gpus import Gpu
from minrepro.model.budget import Budget
from minrepro.model.errors import UsageError
from minrepro.model.progress import Progress
from minrepro.model.recording import Recording
from minrepro.model.redaction import Redactor
from minrepro.model.report import Report
from minrepro.model.script import Script
from minrepro.model.threads import Threads
from minrepro.report.folder import OutputFolder
from minrepro.trials.limits import default_jobs, usable_cpus
from minrepro.trials.local import LocalRunner
from minrepro.trials.outcome import Runner
from minrepro.trials.places import Place
from minrepro.trials.spread import SpreadRunner

_MIB_PER_JOB = 2048


def _jobs_on(gpu: Gpu, wanted: int) -> int:
    """Each trial and each idle worker needs a context of its own. In exclusive-process mode only one may exist."""
    return 1 if gpu.is_exclusive else min(wanted, max((gpu.total_mib - gpu.used_mib) // _MIB_PER_JOB, 1))


@dataclass
class Session:
    """Owns the threads, the runners and the two folders of one command."""

    options: Options
    progress: Progress
    budget: Budget
    scratch: Path
    folder: OutputFolder
    threads: Threads = field(default_factory=Threads)
    started: float = field(default_factory=time.monotonic)
    _runners: dict[tuple[str, str | None], LocalRunner] = field(default_factory=dict)
    _cluster: Runner | None = None

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self.started, 2)

    def runner(self, python: str, device: str | None = None, jobs: int | None = None) -> LocalRunner:
        """Return a runner on this machine. `device` is a value for CUDA_VISIBLE_DEVICES."""
        key = (python, device)
        if key not in self._runners:
            self._runners[key] = LocalRunner(python, Place(self.scratch), self.options.jobs, device)
        if jobs is not None and jobs != self._runners[key].jobs:
            self._runners[key].set_jobs(jobs)
        return self._runners[key]

    def runner_for(self, python: str, gpus: list[Gpu], gpu: Gpu | None, model: str | None) -> Runner:
        """Return the runner where the user wants trials. By default that is here, on the `gpu` that failed."""
        options = self.options
        if options.ray is not None:
            from minrepro.trials.cluster import connect  # Ray is an extra

            self._cluster = self._cluster or connect(options.ray, options.python, model, options.jobs)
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
        return runners[0] if len(runners) == 1 else SpreadRunner(runners)

    def publish(self, report: Report, script: Script | None = None, recording: Recording | None = None) -> Result:
        """Write the result as it stands. More may follow."""
        report = self.folder.write_result(replace(report, seconds=self.seconds), script, recording)
        return Result(report, self.folder.path, script.source if script else None)

    def finish(self, report: Report, script: Script | None = None, recording: Recording | None = None) -> Result:
        result = self.publish(report, script, recording)
        if not report.stopped:
            self.folder.forget_how_to_resume()
        return result

    def close(self) -> None:
        self.budget.interrupt()  # ends trials that were started on speculation
        self.threads.close()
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
