"""Set up Accelerate for a device and a precision."""

import os

import torch
from accelerate import Accelerator
from accelerate.utils import patch_environment

from torchml.devices.selection import resolve_device


def create_accelerator(
    mixed_precision: str | None = None, device: torch.device | str | None = None
) -> Accelerator:
    """Return an `Accelerator` that splits each batch across processes, keeping the global size.

    Args:
        mixed_precision: "bf16", "fp16" or None.
        device: By default, the available accelerator. With several processes, it has no index.
    """
    resolved, is_distributed = resolve_device(device), int(os.environ.get("WORLD_SIZE", 1)) > 1
    is_exclusive = resolved.index is not None or resolved.type == "mps"
    if is_distributed and device is not None and is_exclusive:
        raise ValueError(f"several processes cannot share the device {resolved}. Omit device")
    # Accelerate forms a process group on CPUs only with `cpu=True`, and never on MPS.
    cpu = resolved.type == "cpu" or (is_distributed and resolved.type == "mps")
    is_pinned = device is not None and not is_distributed
    with patch_environment(**{"accelerate_torch_device": str(resolved)} if is_pinned else {}):
        accelerator = Accelerator(mixed_precision=mixed_precision, cpu=cpu)
    # Splitting requires a loader with a `batch_size`, which a single process does not need.
    accelerator.dataloader_config.split_batches = accelerator.num_processes > 1
    return accelerator
