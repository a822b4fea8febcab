"""--slow: times each public call, and gives it the time of the backward nodes that it made."""

from __future__ import annotations

import bisect
import time
from typing import Any, Callable

import torch

from ..journal import Template
from ..profile import MANY_INDICES, Profile, spread_of
from .recorder import Callee, Record, Recorder, next_sequence
from .tensors import tensors_in


def _spreads(arguments: list[Any]) -> dict[str, int]:
    tensors = enumerate(tensors_in(arguments))
    plain = ((at, each) for at, each in tensors if type(each) is torch.Tensor and each.layout is torch.strided)
    indices = ((at, each) for at, each in plain if each.dtype in (torch.int32, torch.int64) and not each.is_meta)
    many = ((at, each) for at, each in indices if each.numel() >= MANY_INDICES)
    return {str(at): spread_of(each.unique(return_counts=True)[1].tolist()) for at, each in many}


class Timer:
    """The device is waited for around each call, so that its kernels count where they were launched."""

    def __init__(self, recorder: Recorder) -> None:
        self._gpu = recorder.gpu
        self._profile = Profile(recorder.journal)
        self._sequences: list[int] = []  # of the first node of each call that made any
        self._makers: list[tuple[int, Template, str, int]] = []

    def now(self) -> float:
        self._gpu.wait()
        return time.perf_counter()

    def timed(self, work: Callable[[], Any], record: Record, callee: Callee, arguments: list[Any]) -> Any:
        if record.template not in self._profile.spreads:
            self._profile.spreads[record.template] = _spreads(arguments)
        first, started = next_sequence(), self.now()
        result = work()
        if callee.is_backward:
            self._profile.end_step()
            return result
        seconds, op = self.now() - started, callee.target.rpartition(".")[2].strip("_")
        if next_sequence() > first:
            self._sequences.append(first)
            self._makers.append((next_sequence(), record.template, op, record.serial))
        self._profile.add(record.template, op, record.serial, seconds)
        return result

    def node_ran(self, sequence: int, started: float) -> None:
        seconds, index = self.now() - started, bisect.bisect_right(self._sequences, sequence) - 1
        if index >= 0 and sequence < self._makers[index][0]:
            self._profile.add(*self._makers[index][1:], seconds, is_backward=True)
