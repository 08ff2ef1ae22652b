"""The Cholesky factor L of M = LᵀL, which is upper triangular throughout torchml."""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from torchml.devices import deferred_checks
from torchml.linalg.precision import disable_autocast
from torchml.linalg.products import congruence, multiply_triangular, precise_matmul, symmetrize
from torchml.private_api.torch_internals import is_func_transform_active

_NOT_SPD_MESSAGE = (
    "a matrix that must be symmetric positive definite (SPD) is not. Train a metric with "
    "torchml.optim.RiemannianAdamW or a geoopt optimizer, not a Euclidean one such as Adam. If a "
    "weight initializer overwrote it, call reset_parameters()"
)
# A smaller block moves more of an inversion into fast matrix products, but needs more calls.
_INVERSE_BLOCK_SIZE = 64
# Up to this dimension, two triangular solves on a CPU take about as long as an inverse and two
# matrix products, with 30 times fewer calls.
_MAX_SOLVE_DIM = 512


def require_positive(values: Tensor) -> None:
    """Check that the pivots or eigenvalues of a matrix are positive and finite.

    Args:
        values: A tensor of any shape.

    Raises:
        ValueError: If a value is not positive and finite.
    """
    deferred_checks.require_all(values.detach().log().sum().abs() < torch.inf, _NOT_SPD_MESSAGE)


def cholesky(matrix: Tensor, cached_factor: Tensor | None = None) -> Tensor:
    """Compute the upper triangular L with LᵀL = (M + Mᵀ)/2.

    Args:
        matrix: M, of shape (..., p, p).
        cached_factor: A cached L. The factorization is then skipped, but gradients still reach M.

    Returns:
        L, of shape (..., p, p).

    Raises:
        ValueError: If a matrix is not positive definite.

    Examples:
        >>> cholesky(torch.tensor([[4.0, 2.0], [2.0, 10.0]])).tolist()
        [[2.0, 1.0], [0.0, 3.0]]
    """
    if is_func_transform_active():
        return _compute_factor(matrix)
    return _Cholesky.apply(matrix, cached_factor)


def triangularize_factor(components: Tensor) -> Tensor:
    """Compute the Cholesky factor of LᵀL by a QR decomposition of L, so LᵀL may be singular.

    Args:
        components: L, of shape (k, p).

    Returns:
        An upper triangular R of shape (min(k, p), p), with RᵀR = LᵀL and a non-negative diagonal.
    """
    upper = torch.linalg.qr(components, mode="r").R
    return upper * torch.where(upper.diagonal() < 0, -1, 1)[:, None]


def invert_triangular(upper: Tensor) -> Tensor:
    """Invert the upper triangular matrices `upper`, of shape (..., p, p)."""
    dim = upper.shape[-1]
    if dim <= _INVERSE_BLOCK_SIZE or not upper.is_cpu:
        identity = torch.eye(dim, dtype=upper.dtype, device=upper.device)
        return solve_triangular(upper, identity, upper=True)
    # Block recursion uses matrix products, which are several times faster than solves.
    half = dim // 2
    top_left = invert_triangular(upper[..., :half, :half])
    bottom_right = invert_triangular(upper[..., half:, half:])
    inverse = torch.zeros_like(upper)
    inverse[..., :half, :half] = top_left
    inverse[..., half:, half:] = bottom_right
    top_right = precise_matmul(top_left, upper[..., :half, half:])
    inverse[..., :half, half:] = -precise_matmul(top_right, bottom_right)
    return inverse


def _compute_factor(matrix: Tensor) -> Tensor:
    lower, info = torch.linalg.cholesky_ex(symmetrize(matrix).mT)
    with deferred_checks.defer_checks():
        deferred_checks.require_all(info == 0, _NOT_SPD_MESSAGE)
        pivots = lower.detach().diagonal(dim1=-2, dim2=-1)
        deferred_checks.require_all(pivots.sum() < torch.inf, _NOT_SPD_MESSAGE)
    return lower.mT


class _Cholesky(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, cached_factor: Tensor | None) -> Tensor:
        upper = _compute_factor(matrix) if cached_factor is None else cached_factor.detach()
        ctx.save_for_backward(upper)
        return upper

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # ∂M = sym(L⁻¹ Φ(∂L·Lᵀ) L⁻ᵀ), where Φ keeps the upper triangle and halves the diagonal.
        (upper,) = ctx.saved_tensors
        with disable_autocast(grad):
            projected_grad = multiply_triangular(upper, grad.mT).mT.triu()
            projected_grad.diagonal(dim1=-2, dim2=-1).mul_(0.5)
            if upper.is_cpu and upper.shape[-1] > _MAX_SOLVE_DIM:
                return congruence(projected_grad, invert_triangular(upper)), None
            projected_grad = solve_triangular(upper, projected_grad, upper=True)
            grad = solve_triangular(upper.mT, projected_grad, upper=False, left=False)
            return symmetrize(grad), None
