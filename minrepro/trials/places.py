"""Where a trial runs: in an empty folder, or in the sandbox with a mirror of the user's working folder."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

from minrepro.model.script import Script
from minrepro.probe import layout
from minrepro.probe.protocol import Confinement
from minrepro.trials.mirror import Mirror
from minrepro.trials.sandbox import Sandbox

_CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "MPLCONFIGDIR", "NUMBA_CACHE_DIR")


class Place:
    """The place for generated scripts, which touch no file of the user's and so need no sandbox."""

    runs_generated_scripts = True

    def __init__(self, scratch: Path) -> None:
        self.root = scratch
        self.env: dict[str, str] = {}

    def interpreter(self, python: str) -> list[str]:
        return [python]

    def folder_for(self, script: Script, trial: Path) -> Path:
        """Make the working folder of a trial, inside the folder that is removed after it."""
        return trial

    def confinement(self, trial: Path) -> Confinement | None:
        return None

    def fresh_command(self, python: str, trial: Path) -> list[str]:
        return [python, layout.SCRIPT_NAME]

    def script_status(self, status: int) -> int:
        """Return the script's exit status, given that of `fresh_command`."""
        return status


class SandboxedPlace(Place):
    """The place for changed copies of the user's own source."""

    runs_generated_scripts = False

    def __init__(self, scratch: Path, sandbox: Sandbox, mirror: Mirror) -> None:
        super().__init__(Path(tempfile.mkdtemp(prefix="source-", dir=scratch)).resolve())
        self.shared = self.root / "shared"  # every trial may write here
        self.shared.mkdir()
        self._sandbox = sandbox
        self._mirror = mirror
        self.env = {
            "OMP_WAIT_POLICY": "passive",  # spinning threads starve the trials beside them
            **{name: str(self.shared / name.lower()) for name in _CACHE_VARIABLES},
            "TMPDIR": str(self.shared),
            "GLOO_SOCKET_IFNAME": "lo",  # ranks reach each other only there
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_RAS_ENABLE": "0",  # it would ask for a port with a known number
            "NCCL_IB_DISABLE": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
        }

    def interpreter(self, python: str) -> list[str]:
        return [*self._sandbox.launcher(self.root), python]

    def folder_for(self, script: Script, trial: Path) -> Path:
        return (self._mirror if script.reads_working_folder else Mirror()).build(trial / "files")

    def confinement(self, trial: Path) -> Confinement:
        writable = [str(trial), str(self.shared)]
        return {"kind": self._sandbox.kind, "writable": writable, "is_sealed": self._sandbox.is_sealed}

    def fresh_command(self, python: str, trial: Path) -> list[str]:
        return [*self.interpreter(python), layout.MAIN, "sandbox", json.dumps(self.confinement(trial))]

    def script_status(self, status: int) -> int:
        return self._sandbox.script_status(status)
