"""Symmetric positive definite matrices of determinant 1."""

from typing import Any

import torch
from torch import Tensor

from torchml.linalg import cholesky, disable_autocast, invert_triangular, symmetrize
from torchml.manifolds.spd import SPD


class UnitDetSPD(SPD):
    """SPD matrices of shape (..., p, p) with det X = 1. Tangent vectors U have tr(X⁻¹U) = 0.

    The submanifold is totally geodesic, so distances, maps and transport are those of `SPD`.

    Examples:
        >>> UnitDetSPD().projx(torch.tensor([1.0, 16.0]).diag()).diagonal()
        tensor([0.2500, 4.0000])
    """

    name = "UnitDetSPD"

    def projx(self, x: Tensor) -> Tensor:
        return _normalize_determinant(super().projx(x))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return symmetrize(u) - _mean_eigenvalue(x, u) * x

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        normal_component = (x * u).sum((-2, -1), keepdim=True) / x.shape[-1]
        return super().egrad2rgrad(x, u) - normal_component * x

    def random(self, *size: int, **options: Any) -> Tensor:
        return _normalize_determinant(super().random(*size, **options))

    def admit(self, x: Tensor) -> Tensor:
        # For a nearly singular matrix, rounding alone changes the determinant by several percent.
        return _normalize_determinant(x) if (_mean_log_eigenvalue(x).abs() > 0.1).any() else x

    def _project_tangent_at_identity(self, symmetric: Tensor) -> Tensor:
        diagonal = symmetric.diagonal(dim1=-2, dim2=-1)
        diagonal.sub_(diagonal.mean(-1, keepdim=True))
        return symmetric

    def _add_margin(self, x: Tensor) -> Tensor:
        return _normalize_determinant(super()._add_margin(x))

    def _check_point_on_manifold(
        self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> tuple[bool, str | None]:
        reason = self.fault(x)
        if reason is None and (_mean_log_eigenvalue(x).abs() > atol + rtol).any():
            reason = "its determinant is not 1"
        return reason is None, reason

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> tuple[bool, str | None]:
        if torch.allclose(u, self.proju(x, u), atol=atol, rtol=rtol):
            return True, None
        return False, "`u` is not symmetric with tr(x⁻¹u) = 0"


def _mean_log_eigenvalue(x: Tensor) -> Tensor:
    """log det(X) / p, of shape (..., 1, 1)."""
    return 2 * cholesky(x).diagonal(dim1=-2, dim2=-1).log().mean(-1)[..., None, None]


def _normalize_determinant(x: Tensor) -> Tensor:
    return x / _mean_log_eigenvalue(x).exp()


def _mean_eigenvalue(x: Tensor, u: Tensor) -> Tensor:
    """tr(X⁻¹U) / p, of shape (..., 1, 1)."""
    with disable_autocast(x):
        inverse = invert_triangular(cholesky(x))
        return ((u @ inverse) * inverse).sum((-2, -1), keepdim=True) / x.shape[-1]
