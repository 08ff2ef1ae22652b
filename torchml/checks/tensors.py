"""Validation of the sizes, task indices and tensors that modules receive."""

from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from torchml.checks.memory import require_memory
from torchml.devices import deferred_checks


def convert_tensor_to_numpy(values: Any) -> Any:
    """Convert a tensor to a NumPy array of at least float32, and return other `values` as is."""
    if not isinstance(values, Tensor):
        return values
    is_low_precision = values.is_floating_point() and values.itemsize < 4
    return (values.float() if is_low_precision else values).numpy(force=True)


def require_positive_int(name: str, value: int) -> None:
    """Raise a `ValueError` unless `value`, the argument called `name`, is a positive integer."""
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")


def require_matrix_memory(
    n_matrices: int, dim: int, module_name: str, remedy: str, device: torch.device | str | None
) -> None:
    """Raise a `MemoryError` unless square float32 parameters fit with their AdamW state.

    Args:
        n_matrices: The number of matrices.
        dim: Each matrix has shape (dim, dim).
        module_name: The name of their module, for the error message.
        remedy: The alternative that the error message suggests.
        device: Their device, or None for the default.
    """
    operation = f"{module_name} with {n_matrices:,} × {dim:,} × {dim:,} weights"
    # 16 bytes per weight: the float32 value, its gradient and two AdamW moments.
    require_memory(16 * n_matrices * dim**2, operation, remedy, device)


def require_task_index(task: object, num_tasks: int, batch_shape: tuple[int, ...] = ()) -> None:
    """Raise unless `task` is an index below `num_tasks`, or a tensor of them of `batch_shape`."""
    if not isinstance(task, (Tensor, Integral)):
        raise TypeError(f"task must be a task index or a tensor of them, not {type(task).__name__}")
    if isinstance(task, Tensor):
        if task.is_floating_point() or (task.ndim and task.shape != batch_shape):
            problem = f"task must be an integer tensor of the batch shape {tuple(batch_shape)}"
            raise ValueError(f"{problem}, but it is {task.dtype} of shape {tuple(task.shape)}")
        if torch.compiler.is_compiling() or task.is_meta or not task.numel():
            return
    for index in [int(task.min()), int(task.max())] if isinstance(task, Tensor) else [int(task)]:
        if not 0 <= index < num_tasks:
            problem = f"task {index} is out of range for num_tasks={num_tasks}"
            raise ValueError(f"{problem}. Index the tasks from 0, or pass a larger num_tasks")


def require_last_dim(x: Tensor, dim: int, name: str, dim_name: str) -> None:
    """Raise unless `x` is a tensor of shape (..., dim).

    Args:
        x: A module's input.
        dim: The required size of its last dimension.
        name: The name of `x`, for the error message.
        dim_name: The constructor argument that set `dim`, for the error message.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}. Use torch.as_tensor")
    if x.ndim == 0 or x.shape[-1] != dim:
        problem = f"{name} has shape {tuple(x.shape)}, but its last dimension must equal"
        raise ValueError(f"{problem} {dim_name}={dim}. Flatten each sample, or change {dim_name}")


def require_finite(x: Tensor, name: str) -> None:
    """Check, possibly deferred, that `x` is finite, unless it may be a float16 overflow."""
    if not (torch.compiler.is_compiling() or may_overflow(x)):
        is_finite = x.detach().sum().abs() < torch.inf
        deferred_checks.queue_check(is_finite, partial(raise_if_not_finite, x.detach(), name))


def may_overflow(x: Tensor) -> bool:
    """Return whether `x` is in float16 or under float16 autocast.

    `GradScaler` expects an overflow to reach the gradients, and then skips the step. Without a
    scaler, `RiemannianAdamW` raises on those gradients.
    """
    device_type = x.device.type
    is_autocast = not x.is_meta and torch.is_autocast_enabled(device_type)
    return torch.float16 in (x.dtype, is_autocast and torch.get_autocast_dtype(device_type))


def raise_if_not_finite(x: Tensor, name: str) -> None:
    """Raise a `ValueError` that mentions `name` if `x` of shape (..., dim) is not finite."""
    if (is_invalid := ~x.isfinite().all(-1)).any():
        raise ValueError(
            f"{name} contains NaN or infinite values in {int(is_invalid.sum())} of "
            f"{is_invalid.numel()} rows. Remove or impute them in the data; if the data is finite, "
            "the preceding network has diverged, so lower the learning rate"
        )
