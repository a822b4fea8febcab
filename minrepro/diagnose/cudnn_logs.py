"""A run of the result with cuDNN's own logs turned on, which its maintainers ask for."""

from __future__ import annotations

from dataclasses import replace

from minrepro.model.script import Script

_API_LOG, _FRONTEND_LOG = "cudnn_api.log", "cudnn_frontend.log"
# cuDNN reads these at its first use in a process, so only a cold run will do.
LOG_VARIABLES = {
    "CUDNN_LOGLEVEL_DBG": "3",
    "CUDNN_LOGINFO_DBG": "1",
    "CUDNN_LOGDEST_DBG": _API_LOG,
    "CUDNN_FRONTEND_LOG_INFO": "1",
    "CUDNN_FRONTEND_LOG_FILE": _FRONTEND_LOG,
}


def with_logging(script: Script) -> Script:
    source = f"import os\nos.environ.update({LOG_VARIABLES!r})\n{script.source}"
    return replace(script, source=source, env={**LOG_VARIABLES, **script.env}, writes=(_API_LOG, _FRONTEND_LOG))
