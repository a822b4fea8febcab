"""Reading NVML, for cards that are not here."""

from types import SimpleNamespace

import pynvml
import pytest

from minrepro.machine import gpus

ANSWERS = {
    "nvmlInit": None,
    "nvmlShutdown": None,
    "nvmlDeviceGetCount": 1,
    "nvmlDeviceGetHandleByIndex": "handle",
    "nvmlDeviceGetUUID": "GPU-1",
    "nvmlDeviceGetName": "NVIDIA H100",
    "nvmlSystemGetDriverVersion": "535.54",
    "nvmlDeviceGetCudaComputeCapability": (9, 0),
    "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=80 << 30, used=1 << 30),
    "nvmlDeviceGetPciInfo": SimpleNamespace(busId="00000000:3B:00.0"),
    "nvmlDeviceGetComputeMode": pynvml.NVML_COMPUTEMODE_DEFAULT,
    "nvmlDeviceGetTotalEccErrors": 0,
    "nvmlDeviceGetRemappedRows": (0, 0, 0, 0),
    "nvmlDeviceGetComputeRunningProcesses": [SimpleNamespace(pid=7, usedGpuMemory=5 << 20)],
}
UNSUPPORTED = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def cards(monkeypatch):
    def answering(answer):
        def function(*_):
            if isinstance(answer, Exception):
                raise answer
            return answer

        return function

    def cards(kernel_log="", **changed):
        for name, answer in {**ANSWERS, **changed}.items():
            monkeypatch.setattr(pynvml, name, answering(answer))
        monkeypatch.setattr(gpus, "_kernel_log", lambda: kernel_log)
        return gpus.all_gpus()

    return cards


def test_a_sound_card(cards):
    [card] = cards()
    assert card == gpus.Gpu("0", "GPU-1", "NVIDIA H100", "535.54", "9.0", 81920, 1024, False, (), "00000000:3B:00.0")
    assert gpus.memory_holders(card) == ["pid 7 with 5 MiB"]


def test_a_card_without_ecc_or_row_remapping(cards):
    assert cards(nvmlDeviceGetTotalEccErrors=UNSUPPORTED, nvmlDeviceGetRemappedRows=UNSUPPORTED)[0].faults == ()


def test_no_driver(cards):
    assert cards(nvmlInit=pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)) == []


def test_hardware_faults_are_told_from_faulty_kernels(cards):
    log = (
        "NVRM: Xid (PCI:0000:3b:00): 31, pid=1\nNVRM: Xid (PCI:0000:3b:00): 79, pid=1\nNVRM: Xid (PCI:0000:af:00): 48,"
    )
    assert cards(log, nvmlDeviceGetTotalEccErrors=2, nvmlDeviceGetRemappedRows=(1, 0, 1, 0))[0].faults == (
        "2 uncorrected ECC errors since the driver was loaded",
        "a row remapping that awaits a reset",
        "Xid 79 in the kernel log",
    )
