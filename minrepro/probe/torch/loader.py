"""Which sample of a DataLoader's batch a call has failed on. The loader's own frames hold that."""

from __future__ import annotations

import sys
import traceback
from collections import Counter
from typing import Any, Mapping

import torch

_COLLATE = "torch/utils/data/_utils/collate.py"
_FETCH = "torch/utils/data/_utils/fetch.py"


def _odd_sample(batch: Any, indices: Any) -> dict[str, Any]:
    """Return the first sample whose shape is not the commonest. An iterable data set has no indices."""
    if not isinstance(batch, (list, tuple)) or not all(isinstance(item, torch.Tensor) for item in batch):
        return {}
    shapes = [tuple(item.shape) for item in batch]
    usual = max(Counter(shapes).items(), key=lambda pair: pair[1], default=((), 0))[0]
    position = next((position for position, shape in enumerate(shapes) if shape != usual), None)
    if position is None:
        return {}
    index = indices[position] if isinstance(indices, list) and len(indices) == len(batch) else None
    return {"index": index if type(index) is int else None, "shape": shapes[position], "usual": usual}


def _own_indices(fetching: Mapping[str, Any]) -> Any:
    """Return the batch's indices in the user's own data set, which `random_split` has put behind others."""
    indices = fetching.get("possibly_batched_index")
    samples: Any = getattr(fetching.get("self"), "dataset", None)
    while type(samples) is torch.utils.data.Subset and isinstance(indices, list):
        indices, samples = [int(samples.indices[index]) for index in indices], samples.dataset
    return indices


def details_of_error() -> dict[str, Any]:
    """Return what the stack of a failing call says about a loader, as fields of the error's details."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    collating = next((frame for frame in frames if frame.f_code.co_filename.endswith(_COLLATE)), None)
    fetching = [frame.f_locals for frame in frames if frame.f_code.co_filename.endswith(_FETCH)]
    if collating is not None:
        indices = _own_indices(fetching[-1]) if fetching else None
        with torch._C.DisableTorchFunction():
            return {"is_batching": True, "sample": _odd_sample(collating.f_locals.get("batch"), indices) or None}
    index = fetching[0].get("idx") if fetching else None
    return {"sample": {"index": index}} if type(index) is int else {}
