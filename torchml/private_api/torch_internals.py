"""The torch functions that have no public equivalent."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

assert_async = torch._assert_async
multiply_int8 = torch._int_mm
has_cpu_bfloat16 = torch.cpu._is_avx512_bf16_supported
has_cpu_vnni = torch.cpu._is_vnni_supported
HAS_ONEDNN_LINEAR = hasattr(torch.ops.mkldnn, "_linear_pointwise")


class OperationTrace(TorchDispatchMode):
    """Records each dispatched operation, with its tensors' shapes and its scalars' values."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "profiler":
            leaves = tree_leaves((args, kwargs))
            self.operations += [func, *(x.shape if torch.is_tensor(x) else repr(x) for x in leaves)]
        return func(*args, **(kwargs or {}))


def apply_onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T` in oneDNN's kernel, which has no derivatives."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")


def prepare_int8_linear(weight: Tensor, zero_point: int) -> Callable[[Tensor], Tensor]:
    """Return a function of uint8 `inputs` that gives `(inputs - zero_point) @ weight.T` in float32.

    Unlike `multiply_int8`, it is vectorized without VNNI. There it is exact for inputs up to 128.
    """
    packed, scales = torch.ops.onednn.qlinear_prepack(weight, None), torch.ones(len(weight)).float()
    arguments = packed, scales, scales.long() * 0, None, 1.0, 0, torch.float32, "none", (), ""
    return lambda inputs: torch.ops.onednn.qlinear_pointwise(inputs, 1.0, zero_point, *arguments)


def is_func_transform_active() -> bool:
    """Whether `torch.func` or forward-mode autograd is active. They need plain operations."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def has_fused_optimizer(device: torch.device) -> bool:
    """Whether `torch.optim.AdamW(fused=True)` supports `device`."""
    return device.type in _get_fused_kernels_supported_devices()


def get_version(tensor: Tensor) -> int:
    """Return the number of in-place writes to `tensor` that autograd has seen."""
    return tensor._version


def watch_storage(tensor: Tensor) -> None:
    """Make `is_storage_unwritten(tensor)` true until the next write, if the storage allows that.

    The version counter misses writes through `.data`, fused kernels and collectives. The
    copy-on-write mark sees them all, and with no second owner, a write copies nothing.
    """
    storage = tensor.untyped_storage()
    # NumPy views and other processes write without torch's knowledge.
    if storage.resizable() and (tensor.is_cuda or (tensor.is_cpu and not storage.is_shared())):
        with suppress(RuntimeError):
            torch._lazy_clone(tensor.detach())


def is_storage_unwritten(tensor: Tensor) -> bool:
    """Whether no operation has written to the storage of `tensor` since `watch_storage`."""
    return torch._C._is_cow_tensor(tensor)


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `module` or a submodule went through `torch.compile` or `Module.compile`."""
    return any(hasattr(x, "_orig_mod") or x._compiled_call_impl for x in module.modules())


def has_hooks(module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> bool:
    """Return whether a training step of `module` and `optimizer` calls any registered hook."""
    owners = [torch.nn.modules.module, optimizer, *module.modules()]
    names = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
    suffixes = (*names, "step_pre_hooks", "step_post_hooks")
    if any(v for owner in owners for k, v in vars(owner).items() if k.endswith(suffixes)):
        return True
    return any(p._backward_hooks or p._post_accumulate_grad_hooks for p in module.parameters())
