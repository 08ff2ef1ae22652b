"""Dtype and autocast control. Half precision has no Cholesky kernel and too few digits."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def promote_to_float32(x: Tensor) -> Tensor:
    """Promote an integer or half-precision `x` to float32. Return float32 and float64 unchanged."""
    if x.dtype in (torch.float32, torch.float64):
        return x
    return x.to(torch.promote_types(x.dtype, torch.float32))


def is_autocasting(x: Tensor) -> bool:
    """Return whether autocast is enabled for the device of `x`."""
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def disable_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Return a context manager that disables autocast for the device of `x`."""
    return torch.autocast(x.device.type, enabled=False) if is_autocasting(x) else nullcontext()
