"""`DataLoader` options that keep an accelerator busy."""

import os
import sys
from typing import Any

import torch

from torchml.devices.selection import resolve_device

# More workers read faster, and each holds two batches and a copy of the dataset's index.
_MAX_WORKERS = 16
# With fewer batches each, starting a worker takes longer than it saves.
_BATCHES_PER_WORKER = 2


def get_loader_options(data: Any, batch_size: int, device: torch.device | None) -> dict[str, Any]:
    """Return `DataLoader`'s worker and `pin_memory` options for batches that go to `device`.

    Workers are forked, because other start methods rerun the user's script, which then needs a
    `__main__` guard. So they are used only on Linux, and only if `data.reads_files` is true, since
    another dataset may not be fork-safe. A CPU gets no workers, which would compete for its cores.
    """
    device = device or resolve_device()
    if device.type == "cpu" or not getattr(data, "reads_files", False):
        return {}
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    core_count //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    num_workers = min(_MAX_WORKERS, core_count - 1, len(data) // batch_size // _BATCHES_PER_WORKER)
    options = {"num_workers": num_workers, "multiprocessing_context": "fork"}
    return (options if num_workers > 0 else {}) | {"pin_memory": device.type == "cuda"}
