"""Matrix products, on the fastest kernel that torch has for them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchml.linalg.precision import disable_autocast, is_autocasting
from torchml.private_api.torch_internals import (
    HAS_ONEDNN_LINEAR,
    apply_onednn_linear,
    is_func_transform_active,
)

# torch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors. Its oneDNN
# kernel uses it everywhere, and is twice as fast there for large products.
_HAS_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and HAS_ONEDNN_LINEAR
# Below this count, oneDNN's call overhead exceeds the time that it saves.
_MIN_ONEDNN_MULTIPLICATIONS = 2**22
# From this dimension on, column-major reads of a matrix miss the CPU cache.
_MIN_BLOCKED_TRANSPOSE_DIM = 256
# The rows per block (panel) in `multiply_triangular` and `triangular_gram`.
# Smaller panels skip more of a triangular matrix, but multiply less efficiently.
_PANEL_SIZE = 128


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Compute `a @ b`, with the same shapes, gradients and autocast behavior as `torch.matmul`."""
    if not _should_use_onednn(a, b):
        return a @ b
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        return _MatmulFunction.apply(a, b, matmul)
    return _multiply_with_onednn(a, b)


def precise_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Compute `a @ b` in full float32 precision, ignoring `torch.set_float32_matmul_precision`.

    TF32 has three significant digits, which would round a small update of a matrix to zero.
    """
    if a.dtype != torch.float32 or torch.compiler.is_compiling():
        return matmul(a, b)
    backend = (torch.backends.cuda if a.is_cuda else torch.backends.mkldnn).matmul
    if (user_precision := backend.fp32_precision) not in ("tf32", "bf16"):
        return matmul(a, b)
    needs_grad = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if needs_grad and min(a.ndim, b.ndim) > 1 and not is_func_transform_active():
        return _MatmulFunction.apply(a, b, precise_matmul)
    backend.fp32_precision = "ieee"
    try:
        return matmul(a, b)
    finally:
        backend.fp32_precision = user_precision


def multiply_triangular(upper: Tensor, other: Tensor, both_triangular: bool = False) -> Tensor:
    """`precise_matmul` of an upper triangular matrix, which on a CPU skips its zero blocks."""
    if not _should_use_panels(upper):
        return precise_matmul(upper, other)
    panels = []
    for start in range(0, upper.shape[-1], _PANEL_SIZE):
        panel, offset = upper[..., start : start + _PANEL_SIZE, start:], start * both_triangular
        product = precise_matmul(panel, other[..., start:, offset:])
        panels.append(pad(product, (offset, 0)) if offset else product)
    return torch.cat(panels, -2)


def triangular_gram(upper: Tensor) -> Tensor:
    """Compute LᵀL for an upper triangular L, skipping its zero blocks on a CPU."""
    size = _PANEL_SIZE if _should_use_panels(upper) else upper.shape[-1]
    gram = precise_matmul(upper[..., :size, :].mT, upper[..., :size, :])
    for start in range(size, upper.shape[-1], size):
        panel = upper[..., start : start + size, start:]
        gram[..., start:, start:].add_(precise_matmul(panel.mT, panel))
    return gram


def add_transpose(a: Tensor) -> Tensor:
    """Compute A + Aᵀ for the matrices `a`, of shape (..., p, p)."""
    if a.shape[-1] < _MIN_BLOCKED_TRANSPOSE_DIM or not a.is_cpu:
        return a + a.mT
    # Copying the transpose is cache-blocked; adding it directly is not.
    return a.mT.clone(memory_format=torch.contiguous_format).add_(a)


def symmetrize(a: Tensor) -> Tensor:
    """Compute (A + Aᵀ)/2 for the matrices `a`, of shape (..., p, p)."""
    return add_transpose(a).mul_(0.5)


def congruence(a: Tensor, transform: Tensor) -> Tensor:
    """Compute the congruence transform B·(A + Aᵀ)/2·Bᵀ.

    Args:
        a: A, of shape (..., p, p).
        transform: B, of shape (..., k, p).

    Returns:
        Exactly symmetric matrices of shape (..., k, k).
    """
    return symmetrize(precise_matmul(precise_matmul(transform, a), transform.mT))


def _should_use_panels(upper: Tensor) -> bool:
    return upper.is_cpu and upper.shape[-1] >= 2 * _PANEL_SIZE


def _should_use_onednn(a: Tensor, b: Tensor) -> bool:
    return (
        _HAS_ONEDNN
        and not torch.compiler.is_compiling()
        and a.ndim == b.ndim == 2
        and a.numel() * b.shape[1] >= _MIN_ONEDNN_MULTIPLICATIONS
        and a.is_cpu
        and b.is_cpu
        and a.dtype == b.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not torch.jit.is_tracing()
        and not is_autocasting(a)
        and not is_func_transform_active()
    )


def _multiply_with_onednn(a: Tensor, b: Tensor) -> Tensor:
    weight = b.mT if b.mT.is_contiguous() else b.contiguous().mT
    return apply_onednn_linear(a, weight)


class _MatmulFunction(torch.autograd.Function):
    """A matrix product whose backward pass uses the same `multiply` kernel as its forward pass."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, multiply: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.multiply = multiply
        return multiply(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        with disable_autocast(grad):
            return (
                ctx.multiply(grad, b.mT) if ctx.needs_input_grad[0] else None,
                ctx.multiply(a.mT, grad) if ctx.needs_input_grad[1] else None,
                None,
            )
