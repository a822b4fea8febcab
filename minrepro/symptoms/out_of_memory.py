"""An exception that says that memory ran out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from minrepro.frameworks.base import Framework
from minrepro.model.failure import Failure
from minrepro.model.memory import request_in
from minrepro.model.messages import is_out_of_memory
from minrepro.model.program import Program
from minrepro.model.recording import Recording
from minrepro.model.report import Report
from minrepro.model.script import Script
from minrepro.model.variant import Variant
from minrepro.reduce.program import SIZE_KEEPING_PASSES
from minrepro.symptoms import memory_account
from minrepro.symptoms.base import NextRun, Preparation
from minrepro.symptoms.exception import Raised
from minrepro.trials.outcome import Outcome

_NEW_INPUT_SHARE = 1 / 64  # of the request


class OutOfMemory(Raised):
    """It is recognised as any exception is, but what else holds memory decides whether it shows."""

    passes = SIZE_KEEPING_PASSES  # a smaller size would only find this machine's limit
    has_plain_call = False
    repeated_guesses = 0  # a guess that fits into memory once will do so again
    source_route = "on request"  # the account of the memory is the answer

    @classmethod
    def covers(cls, failure: Failure) -> bool:
        return super().covers(failure) and is_out_of_memory(failure.message)

    def presented(self, program: Program, framework: Framework) -> Program:
        return framework.with_memory_limits(program)

    def scheduled(self, script: Script, program: Program) -> Script:
        """To find where memory runs out is to take all of it, unless the program sets itself a limit."""
        if program.free_bytes is not None:
            return script
        return replace(script, exclusive=True, fills_gpu=program.on_gpu)

    def source_jobs(self, wanted: int | None) -> int | None:
        return 1

    def device_bytes(self, recording: Recording, first_guess: Callable[[], Program | None]) -> int:
        """The call that failed could never have returned."""
        return recording.peak_bytes

    def preparation(self, framework: Framework) -> Preparation:
        return Preparation(spare_workers=0, shares_with_job=False)

    def shown_by_machine(self, outcome: Outcome) -> Failure | None:
        """Accept any wording: whichever library is first to find the card full words the error."""
        return next((found for found in outcome.failures if is_out_of_memory(found.message)), None)

    def admits(self, first: Program, case: Program) -> bool:
        """Refuse a huge result that has become an input. It would run out of memory by itself, before any call."""
        request = request_in(self.failure.message)
        requested = request.bytes if request else 0
        return case.largest_input_bytes <= max(first.largest_input_bytes, _NEW_INPUT_SHARE * requested)

    def twins(self, variants: Sequence[Variant]) -> Sequence[Variant]:
        """Any other way of computing it needs another amount of memory."""
        return ()

    def with_account(self, report: Report, recording: Recording, framework: Framework) -> Report:
        report = report.with_findings(*memory_account.findings(recording, framework))
        return report.with_cause(memory_account.cause_of(recording))

    def next_step(self, recording: Recording, has_rerun: bool) -> NextRun | str:
        request, memory = request_in(self.failure.message), recording.scene.memory
        if request is not None and memory is not None and request.bytes > memory.capacity:
            return "Next, make that one result smaller, as with a smaller batch. To free other tensors cannot help."
        return "Next, free the largest of the tensors that are kept alive, or use a smaller batch."
