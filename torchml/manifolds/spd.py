"""Symmetric positive definite matrices."""

import torch
from geoopt import SymmetricPositiveDefinite
from torch import Tensor
from torch.linalg import cholesky_ex, matrix_norm, solve_triangular, svdvals, vecdot, vector_norm

from torchml.linalg import (
    absm,
    cholesky,
    congruence,
    disable_autocast,
    expm,
    invert_triangular,
    logm,
    precise_matmul,
    sqrtm,
    symmetrize,
)
from torchml.linalg.products import multiply_triangular, triangular_gram
from torchml.manifolds.framed import FramedManifold, StepRule, clamp_scale


class SPD(SymmetricPositiveDefinite, FramedManifold):
    """SPD matrices of shape (..., p, p), with the metric ⟨U, V⟩_X = tr(X⁻¹ U X⁻¹ V).

    This is geoopt's `SymmetricPositiveDefinite`, computed through the Cholesky factor X = LᵀL.
    Gradients are finite at repeated eigenvalues. A retraction from X to Y keeps the eigenvalues of
    X⁻¹Y between 1/e and e, and Y is positive definite by a margin larger than the rounding error.
    Below, "margin" is the relative increase of the diagonal that `_get_margin` returns.

    Examples:
        >>> x = torch.eye(2)
        >>> y = torch.tensor([3.0, -4.0]).exp().diag()
        >>> round(SPD().dist(x, y).item(), 4)
        5.0
    """

    name = "SPD"

    def __init__(self) -> None:
        super().__init__()

    def extra_repr(self) -> str:
        return ""

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, keepdim: bool = False) -> Tensor:
        with disable_autocast(x):
            whitening = invert_triangular(cholesky(x)).mT
            u = congruence(u, whitening)
            v = u if v is None else congruence(v, whitening)
            return (u * v).sum((-2, -1), keepdim=keepdim)

    def dist2(self, x: Tensor, y: Tensor, keepdim: bool = False) -> Tensor:
        """Compute the squared geodesic distance ‖log(X^(-1/2) Y X^(-1/2))‖²_F, of shape (...)."""
        return _log_generalized_eigenvalues(x, y).square().sum((-2, -1), keepdim=keepdim)

    def dist(self, x: Tensor, y: Tensor, keepdim: bool = False) -> Tensor:
        return vector_norm(_log_generalized_eigenvalues(x, y), dim=(-2, -1), keepdim=keepdim)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        with disable_autocast(x):
            return congruence(u, x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return symmetrize(u)

    def projx(self, x: Tensor) -> Tensor:
        x = symmetrize(x)
        is_spd = (cholesky_ex(x.detach()).info == 0)[..., None, None]
        if is_spd.all():
            return x
        reflected = absm(x)
        norm = matrix_norm(reflected, keepdim=True)
        ridge = _get_margin(x) ** 0.5 * torch.where(norm > 0, norm, 1)
        return torch.where(is_spd, x, reflected + ridge * torch.eye(x.shape[-1]).to(x))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        with disable_autocast(x):
            factor = cholesky(x)
            return congruence(expm(_whiten_tangent(u, factor)), factor.mT)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        with disable_autocast(x):
            factor = cholesky(x)
            return congruence(logm(_whiten_tangent(y, factor)), factor.mT)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Parallel-transport `v` from `x` to `y`: E V Eᵀ, with E = (Y X⁻¹)^(1/2)."""
        with disable_autocast(x):
            factor = cholesky(x)
            whitened_sqrt = sqrtm(_whiten_tangent(y, factor))
            return congruence(_whiten_tangent(v, factor), precise_matmul(factor.mT, whitened_sqrt))

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """Compute X + U + U X⁻¹ U / 2, with U clipped to the range where this is monotonic."""
        with disable_autocast(x):
            factor, failed = _factorize_without_margin(x := symmetrize(x))
            factor = cholesky(x).where(failed, factor) if failed.any() else factor
            step = _whiten_tangent(u, factor)
            square = precise_matmul(step, step)
            # √‖W²‖_F is a tight upper bound on the largest eigenvalue of W.
            squared_length = matrix_norm(square, keepdim=True).clamp_min(1)
            whitened_point = step * squared_length.rsqrt() + square / (2 * squared_length)
            whitened_point.diagonal(dim1=-2, dim2=-1).add_(1)
            factor = precise_matmul(cholesky(whitened_point), factor)
            return self._add_margin(precise_matmul(factor.mT, factor))

    def frame_step(self, x: Tensor, grad: Tensor, rule: StepRule) -> Tensor:
        """Replace L by T·L, where T is upper triangular and TᵀT = I + W to first order.

        W is the step that `rule` returns. T·L is the Cholesky factor of the new point, so the next
        step uses the same frame. A point whose margin is too small takes no step and has the margin
        added instead, which avoids a host-device synchronization.
        """
        factor, failed = _factorize_without_margin(x)
        factor = self._move_factor(factor.masked_fill_(failed, 0), grad, rule)
        return self._add_margin(x.where(failed, triangular_gram(factor)))

    def factorize_point(self, x: Tensor) -> Tensor:
        """Return the Cholesky factor that `step_factor` takes, or raise if `x` is not SPD."""
        factor, failed = _factorize_without_margin(x)
        return cholesky(x).where(failed, factor)

    def step_factor(self, factor: Tensor, grad: Tensor, rule: StepRule) -> tuple[Tensor, Tensor]:
        """Take `frame_step` from a known factor, and return the new factor and the new point."""
        factor = self._move_factor(factor, grad, rule)
        return factor, self._add_margin(triangular_gram(factor))

    def rescale_factor(self, factor: Tensor, x: Tensor) -> Tensor:
        """Scale the columns of `factor` to match `x`, whose diagonal was scaled after the step."""
        diagonal = x.diagonal(dim1=-2, dim2=-1) * (1 - _get_margin(x))
        return factor * (diagonal / vecdot(factor, factor, dim=-2)).sqrt_().unsqueeze(-2)

    def trace(self, x: Tensor) -> Tensor:
        return x.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True).unsqueeze(-1)

    def fault(self, x: Tensor) -> str | None:
        if not x.isfinite().all():
            return "it contains NaN or infinite values"
        scale = x.diagonal(dim1=-2, dim2=-1).abs().sqrt()
        # The symmetry tolerance is 1e-3, relative to √(xᵢᵢ·xⱼⱼ).
        if ((x - x.mT).abs() > 1e-3 * scale.unsqueeze(-1) * scale.unsqueeze(-2)).any():
            return "it is not symmetric"
        if cholesky_ex(symmetrize(x)).info.any():
            return f"it is not positive definite in {x.dtype}"
        return None

    def _move_factor(self, factor: Tensor, grad: Tensor, rule: StepRule) -> Tensor:
        whitened_grad = symmetrize(
            multiply_triangular(factor, multiply_triangular(factor, grad).mT)
        )
        step = self._project_tangent_at_identity(
            rule(self._project_tangent_at_identity(whitened_grad))
        )
        step = step.div_(matrix_norm(step, keepdim=True).clamp_min_(1)).triu_()
        step.diagonal(dim1=-2, dim2=-1).mul_(0.5).exp_()
        return multiply_triangular(step, factor, both_triangular=True)

    def _project_tangent_at_identity(self, symmetric: Tensor) -> Tensor:
        return symmetric

    def _add_margin(self, x: Tensor) -> Tensor:
        """Add to the diagonal of `x` the margin that `_factorize_without_margin` subtracts."""
        x = symmetrize(x)
        diagonal = x.diagonal(dim1=-2, dim2=-1).div_(1 - _get_margin(x))
        scale = (clamp_scale(diagonal) / diagonal).sqrt()
        return x * (scale.unsqueeze(-1) * scale.unsqueeze(-2))


def _get_margin(x: Tensor) -> float:
    """Return the minimum eigenvalue allowed after the diagonal is scaled to 1.

    When one eigenvalue dominates, forming LᵀL perturbs the others by about p rounding errors.
    """
    return 4 * x.shape[-1] * torch.finfo(x.dtype).eps


def _factorize_without_margin(x: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the Cholesky factor of X after subtracting the margin from its diagonal.

    Stepping from this factor and adding the margin back keeps X factorizable even if an objective
    drives it toward the boundary of the SPD cone. Unlike a ridge, the margin does not accumulate.

    Returns:
        The factor, of shape (..., p, p), and a mask of failures, of shape (..., 1, 1).
    """
    reduced = x.clone()
    reduced.diagonal(dim1=-2, dim2=-1).mul_(1 - _get_margin(x))
    lower, failed = cholesky_ex(reduced)
    return lower.mT, (failed > 0)[..., None, None]


def _whiten_tangent(u: Tensor, factor: Tensor) -> Tensor:
    """Compute L⁻ᵀ U L⁻¹, which maps U from the tangent space at LᵀL to that at the identity."""
    return congruence(u, invert_triangular(factor).mT)


def _log_generalized_eigenvalues(x: Tensor, y: Tensor) -> Tensor:
    """The logarithms of the eigenvalues of X⁻¹Y, of shape (..., 1, p)."""
    with disable_autocast(x):
        # Singular values keep the gradient finite where eigenvalues repeat.
        ratio = solve_triangular(cholesky(x), cholesky(y), upper=True, left=False)
        return 2 * svdvals(ratio).log().unsqueeze(-2)
