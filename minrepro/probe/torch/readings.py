"""Reads a number from a GPU without draining its queue."""

from __future__ import annotations

from typing import Any

import torch


class Reading:
    """The value of a tensor of one element, as it is at this point of its device's queue.

    `item()` would wait for all that has been queued by the time it is called, and leave the device with nothing to do.
    """

    def __init__(self, tensor: Any) -> None:
        self._copied = None
        with torch._C.DisableTorchFunction():
            self._copy = tensor.detach().to("cpu", non_blocking=tensor.is_cuda, copy=True)
            if tensor.is_cuda:
                self._copied = torch.cuda.current_stream(tensor.device).record_event()

    def value(self) -> float:
        if self._copied is not None:
            self._copied.synchronize()
        with torch._C.DisableTorchFunction():
            return float(self._copy)
