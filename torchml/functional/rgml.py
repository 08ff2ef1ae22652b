"""Robust geometric metric learning (RGML; Collas et al., EUSIPCO 2022).

The differences δ between samples of class k have the scatter matrix Aₖ. The metric is M = A⁻¹,
where A is the shared scatter matrix.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchml.linalg import logm


def rgml_objective(
    shared: Tensor | None,
    scatters: Tensor,
    distances: Tensor,
    weights: Tensor,
    shares: Tensor,
    *,
    cost: Callable[[Tensor, Tensor, Tensor], Tensor],
    coupling: float | Tensor,
) -> Tensor:
    """Compute the RGML objective Σₖ πₖ·[Lₖ(Aₖ) + λ·d²(A, Aₖ)] (Collas et al., EUSIPCO 2022).

    Args:
        shared: A, of shape (p, p), or (p,) for diagonal `scatters`. None means the identity.
        scatters: The Aₖ, of shape (n_classes, p, p), or their diagonals, of shape (n_classes, p).
        distances: δᵀAₖ⁻¹δ for the differences δ of the nₖ pairs in each class, padded with 1 to
            shape (n_classes, max_pairs).
        weights: 1/nₖ for each pair and 0 for padding, with the shape of `distances`.
        shares: π, the class proportions, of shape (n_classes,).
        cost: The negative log-likelihood L: `gaussian_cost` or `tyler_cost`.
        coupling: λ, the weight of `coupling_cost`: a number, or a tensor of shape (n_classes,).

    Returns:
        A scalar.
    """
    class_costs = cost(scatters, distances, weights)
    return shares @ (class_costs + coupling * coupling_cost(shared, scatters))


def gaussian_cost(scatters: Tensor, distances: Tensor, weights: Tensor) -> Tensor:
    """Compute Lₖ(Aₖ) = (1/nₖ)·Σ δᵀAₖ⁻¹δ + log det Aₖ (Collas et al., EUSIPCO 2022).

    Args:
        scatters, distances, weights: As in `rgml_objective`.

    Returns:
        A tensor of shape (n_classes,).
    """
    return (weights * distances).sum(1) + log_det(scatters)


def tyler_cost(scatters: Tensor, distances: Tensor, weights: Tensor) -> Tensor:
    """Compute Lₖ(Aₖ) = (p/nₖ)·Σ log(δᵀAₖ⁻¹δ) + log det Aₖ (Collas et al., EUSIPCO 2022).

    Args:
        scatters, distances, weights: As in `rgml_objective`.

    Returns:
        A tensor of shape (n_classes,).
    """
    return scatters.shape[1] * (weights * distances.log()).sum(1) + log_det(scatters)


def coupling_cost(shared: Tensor | None, scatters: Tensor) -> Tensor:
    """Compute the squared affine-invariant distance d²(A, Aₖ) = ‖log(A^(−1/2)·Aₖ·A^(−1/2))‖²_F.

    Args:
        shared, scatters: As in `rgml_objective`.

    Returns:
        A tensor of shape (n_classes,).
    """
    if scatters.ndim == 2:
        return (scatters if shared is None else scatters / shared).log().square().sum(1)
    if shared is not None:
        whitening = torch.linalg.cholesky(shared).inverse()
        scatters = whitening @ scatters @ whitening.mT
    return logm(scatters).square().sum((1, 2))


def log_det(scatters: Tensor) -> Tensor:
    """Compute log det Aₖ, of shape (n_classes,), for `scatters` as in `rgml_objective`."""
    return scatters.log().sum(1) if scatters.ndim == 2 else scatters.logdet()
