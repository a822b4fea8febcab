"""The state of the GPUs, from NVML. It is only ever read."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pynvml

# Xids 13, 31 and 43 are left out: a faulty kernel causes those.
_HARDWARE_XIDS = {"48", "63", "64", "74", "79", "92", "94", "95"}


@dataclass(frozen=True)
class Gpu:
    """One card, as it was when NVML was asked."""

    index: str
    uuid: str
    name: str
    driver: str
    capability: str
    total_mib: int
    used_mib: int
    is_exclusive: bool
    faults: tuple[str, ...]
    bus: str = ""


@contextlib.contextmanager
def _nvml() -> Iterator[bool]:
    """Yield whether there is a driver to ask."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield False
        return
    try:
        yield True
    finally:
        _asked(pynvml.nvmlShutdown)


def _asked(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return NVML's answer, or None: many cards lack ECC and row remapping, and old drivers lack newer functions."""
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def _kernel_log() -> str:
    try:
        return subprocess.run(["dmesg"], capture_output=True, text=True, errors="replace", timeout=20).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _faults(handle: Any, bus: str, kernel_log: str) -> Iterator[str]:
    counter = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    if errors := _asked(pynvml.nvmlDeviceGetTotalEccErrors, handle, *counter):
        yield f"{errors} uncorrected ECC errors since the driver was loaded"
    _, _, is_pending, has_failed = _asked(pynvml.nvmlDeviceGetRemappedRows, handle) or (0, 0, False, False)
    if is_pending:
        yield "a row remapping that awaits a reset"
    if has_failed:
        yield "a failed row remapping"
    if bus:
        xids = set(re.findall(rf"NVRM: Xid \(PCI:\w+:{re.escape(bus.lower()[-7:-2])}[^)]*\): (\d+)", kernel_log))
        yield from (f"Xid {xid} in the kernel log" for xid in sorted(xids & _HARDWARE_XIDS))


def _describe(index: int, handle: Any, kernel_log: str) -> Gpu:
    memory, pci = _asked(pynvml.nvmlDeviceGetMemoryInfo, handle), _asked(pynvml.nvmlDeviceGetPciInfo, handle)
    bus = str(pci.busId) if pci else ""
    return Gpu(
        str(index),
        _asked(pynvml.nvmlDeviceGetUUID, handle) or "",
        _asked(pynvml.nvmlDeviceGetName, handle) or "",
        _asked(pynvml.nvmlSystemGetDriverVersion) or "",
        ".".join(map(str, _asked(pynvml.nvmlDeviceGetCudaComputeCapability, handle) or ())),
        memory.total >> 20 if memory else 0,
        memory.used >> 20 if memory else 0,
        _asked(pynvml.nvmlDeviceGetComputeMode, handle) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        tuple(_faults(handle, bus, kernel_log)),
        bus,
    )


def all_gpus() -> list[Gpu]:
    with _nvml() as has_driver:
        count = _asked(pynvml.nvmlDeviceGetCount) if has_driver else 0
        handles = [_asked(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count or 0)]
        kernel_log = _kernel_log() if handles else ""
        return [_describe(index, handle, kernel_log) for index, handle in enumerate(handles) if handle is not None]


def visible(gpus: list[Gpu]) -> list[Gpu]:
    """Return the GPUs that CUDA sees, in the order in which it numbers them."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if names is None:
        return gpus
    wanted = [name.strip() for name in names.split(",") if name.strip()]
    return [
        gpu for name in wanted for gpu in gpus if name == gpu.index or (len(name) > 4 and gpu.uuid.startswith(name))
    ]


def memory_holders(gpu: Gpu) -> list[str]:
    with _nvml() as has_driver:
        handle = _asked(pynvml.nvmlDeviceGetHandleByIndex, int(gpu.index)) if has_driver else None
        holders = None if handle is None else _asked(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    return [f"pid {held.pid} with {held.usedGpuMemory >> 20} MiB" for held in holders or () if held.usedGpuMemory]
