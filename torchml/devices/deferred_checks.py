"""Checks on a tensor's values that avoid host-device synchronization.

Reading a value makes the host wait until an accelerator has finished its queued work. Within
`defer_checks`, checks are queued, and the next `read_tensors` transfers their results with its own
data. In a static step nothing is read: a check sets an optimizer's `ErrorFlags`, or asserts on the
device. A static step is one that is compiled, or whose optimizer has `capturable=True`.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from torchml.devices.error_flags import find_error_flags
from torchml.private_api.torch_internals import assert_async, is_func_transform_active

CheckRecorder = Callable[[Tensor, str], None]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.pending_checks: list[tuple[Tensor, Callable[[], object]]] = []
        self.recorder: CheckRecorder | None = None


_state = _ThreadState()


def is_static() -> bool:
    """Return whether the running code must not read a value on the host."""
    return torch.compiler.is_compiling() or _state.recorder is not None


def is_capturing(tensor: Tensor) -> bool:
    """Return whether operations on `tensor` are being captured in a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def queue_check(passed: Tensor, on_failure: Callable[[], object]) -> None:
    """Call `on_failure` unless all of `passed` is true, at the latest when `defer_checks` exits.

    `on_failure` may read values to build its message, and need not raise.
    """
    if not passed.is_meta:
        _state.pending_checks.append((passed, on_failure))
        if not _state.depth:
            read_tensors()


def require_all(passed: Tensor, message: str) -> None:
    """Raise `ValueError(message)` unless all of `passed` is true. A static step may call this."""

    def raise_error() -> None:
        raise ValueError(message)

    passed = passed.all() if passed.numel() != 1 else passed
    if torch.compiler.is_compiling() or (not _state.recorder and is_capturing(passed)):
        assert_async(passed, message)
    elif _state.recorder:
        _state.recorder(passed, message)
    else:
        queue_check(passed, raise_error)


def defer_checks(source: Tensor | None = None) -> AbstractContextManager[None]:
    """Return a context that defers its checks until it exits, or until something is read.

    Args:
        source: If the gradient of this tensor reaches a capturable optimizer, the context is
            static.
    """
    if torch.compiler.is_compiling():
        return nullcontext()
    if source is not None and not _state.recorder and (flags := find_error_flags(source)):
        return record_checks(flags.record_check)
    return _queue_checks()


@contextmanager
def record_checks(recorder: CheckRecorder) -> Iterator[None]:
    """Enter a static context in which `require_all` calls `recorder(passed, message)`."""
    previous, _state.recorder = _state.recorder, recorder
    try:
        yield
    finally:
        _state.recorder = previous


@contextmanager
def _queue_checks() -> Iterator[None]:
    _state.depth += 1
    try:
        yield
    finally:
        _state.depth -= 1
        # Also after an exception, since a failed check is its likely cause.
        if not _state.depth:
            read_tensors()


def read_tensors(*tensors: Tensor) -> list[np.ndarray]:
    """Copy integer or boolean tensors to flat host arrays, in one transfer from each device.

    The pending checks on those devices are evaluated first. With no tensors, all of them are.
    """
    pending = _state.pending_checks
    devices = {tensor.device for tensor in tensors or [passed for passed, _ in pending]}
    checks = [check for check in pending if check[0].device in devices]
    _state.pending_checks = [check for check in pending if check[0].device not in devices]
    sources = [*tensors, *(passed for passed, _ in checks)]
    if any(map(is_capturing, sources)):
        raise RuntimeError(
            "this call reads a value on the host, so a CUDA graph cannot capture it. Pass "
            "num_classes to the loss, capturable=True to RiemannianAdamW, and integer labels"
        )
    arrays: dict[int, np.ndarray] = {}
    for device in devices:
        chunks = {i: x.reshape(-1) for i, x in enumerate(sources) if x.device == device}
        first, *others = chunks.values()
        packed = torch.cat([first, *others]) if others else first
        # Under `torch.func`, a tensor has no memory for NumPy to share.
        is_wrapped = is_func_transform_active()
        flat = np.array(packed.tolist(), np.int64) if is_wrapped else packed.cpu().numpy()
        for index, chunk in chunks.items():
            arrays[index], flat = flat[: chunk.numel()], flat[chunk.numel() :]
    for index, (_, on_failure) in enumerate(checks, len(tensors)):
        if not arrays[index].all():
            _state.pending_checks = []
            on_failure()
    return [arrays[index] for index in range(len(tensors))]


def copy_to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Return `values` as a tensor on `device`. A blocking copy to a GPU would synchronize."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    return tensor.to(device, non_blocking=can_copy_asynchronously(device))


def can_copy_asynchronously(device: torch.device) -> bool:
    """Return whether a copy to `device` may continue while the host frees or changes the source."""
    return device.type not in ("cpu", "mps")
