"""Diagonal SPD matrices, stored as vectors."""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from torchml.manifolds.framed import FramedManifold, StepRule, clamp_scale


class PositiveDiagonal(FramedManifold):
    """Positive vectors of shape (..., p), with the metric of `SPD`: ⟨u, v⟩_x = Σ u·v / x².

    Examples:
        >>> x, u = torch.tensor([1.0, 4.0]), torch.tensor([3.0, 16.0])
        >>> PositiveDiagonal().norm(x, u)
        tensor(5.)
    """

    name = "PositiveDiagonal"
    ndim = 1
    reversible = False

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, keepdim: bool = False) -> Tensor:
        return (u / x * ((u if v is None else v) / x)).sum(-1, keepdim=keepdim)

    def dist2(self, x: Tensor, y: Tensor, keepdim: bool = False) -> Tensor:
        return (y / x).log().square().sum(-1, keepdim=keepdim)

    def dist(self, x: Tensor, y: Tensor, keepdim: bool = False) -> Tensor:
        return vector_norm((y / x).log(), dim=-1, keepdim=keepdim)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return x * u * x

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u.expand(torch.broadcast_shapes(x.shape, u.shape))

    def projx(self, x: Tensor) -> Tensor:
        return clamp_scale(x.abs())

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return x * (u / x).exp()

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return x * (y / x).log()

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return v * (y / x)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """Apply the exponential map at `x` to `u`, changing each entry by at most a factor of e."""
        return _apply_step(x, u / x)

    def frame_step(self, x: Tensor, grad: Tensor, rule: StepRule) -> Tensor:
        return _apply_step(x, rule(x * grad))

    def trace(self, x: Tensor) -> Tensor:
        return x.sum(-1, keepdim=True)

    def fault(self, x: Tensor) -> str | None:
        return None if x.log().isfinite().all() else "it has entries that are not positive numbers"

    def random(self, *size: int, **options: Any) -> Tensor:
        return (0.5 * torch.randn(*size, **options)).exp()

    def origin(self, *size: int, seed: int | None = None, **options: Any) -> Tensor:
        return torch.ones(*size, **options)

    def _check_point_on_manifold(self, x: Tensor, **tolerances: float) -> tuple[bool, str | None]:
        reason = self.fault(x)
        return reason is None, reason

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, **tolerances: float
    ) -> tuple[bool, str | None]:
        return True, None


def _apply_step(x: Tensor, step: Tensor) -> Tensor:
    return clamp_scale(x * step.clamp(-1, 1).exp())
