"""Local Fisher discriminant analysis (LFDA; Sugiyama, JMLR 2007)."""

import torch
from torch import Tensor


def lfda_objective(components: Tensor, rows: Tensor, classes: Tensor, affinities: Tensor) -> Tensor:
    """Compute tr((L·Sᵂ·Lᵀ)⁻¹·L·Sᴮ·Lᵀ), which LFDA maximizes (Sugiyama, JMLR 2007).

    Each S is ½·Σ Wᵢⱼ·(xᵢ − xⱼ)(xᵢ − xⱼ)ᵀ. Within a class of nₖ of the n samples, Wᵂ = A/nₖ and
    Wᴮ = A·(1/n − 1/nₖ). Between classes, Wᵂ = 0 and Wᴮ = 1/n.

    Args:
        components: L, of shape (rank, p).
        rows: The samples x, of shape (n, p).
        classes: The class indices, of shape (n,).
        affinities: A, a symmetric matrix of shape (n, n).

    Returns:
        A scalar.
    """
    same_class = classes[:, None] == classes
    within_weights = affinities * same_class / same_class.sum(1)
    between_weights = affinities.where(same_class, 1) / len(rows) - within_weights
    z = rows @ components.mT
    within, between = (z.mT @ (w.sum(1).diag() - w) @ z for w in (within_weights, between_weights))
    return torch.linalg.solve(within, between).trace()
