"""Large-margin nearest neighbors (LMNN; Weinberger and Saul, JMLR 2009)."""

from collections.abc import Callable

from torch import Tensor


def hinge_sum(thresholds: Tensor, distances: Tensor) -> Tensor:
    """Compute Σᵢⱼₗ max(0, tᵢⱼ − dᵢₗ), for thresholds t of shape (n, k) and d of shape (n, m)."""
    return (thresholds.unsqueeze(-1) - distances.unsqueeze(-2)).relu().sum()


def lmnn_objective(
    to_targets: Tensor,
    to_impostors: Tensor,
    *,
    mu: float,
    margin: float = 1.0,
    hinges: Callable[[Tensor, Tensor], Tensor] = hinge_sum,
) -> Tensor:
    """Compute (1 − μ)·Σᵢⱼ dᵢⱼ + μ·Σᵢⱼₗ max(0, margin + dᵢⱼ − dᵢₗ) (Weinberger and Saul, JMLR 2009).

    Args:
        to_targets: dᵢⱼ, the squared distances from each sample i to its target neighbors j (its
            nearest positives), of shape (n, k), padded with −∞.
        to_impostors: dᵢₗ, the squared distances to negatives l, of shape (n, m), padded with +∞.
        mu: μ, the weight of the hinge (push) term. The pull term has the weight 1 − μ.
        margin: The required difference between dᵢₗ and dᵢⱼ.
        hinges: Computes the hinge term from `margin + to_targets` and `to_impostors`. Override it
            for a smoothed hinge or another layout of `to_impostors`.

    Returns:
        A scalar.

    Examples:
        >>> import torch
        >>> lmnn_objective(torch.tensor([[1.0]]), torch.tensor([[1.5, 4.0]]), mu=0.5)
        tensor(0.7500)
    """
    pull = to_targets.clamp_min(0).sum()
    push = hinges(margin + to_targets, to_impostors)
    return (1 - mu) * pull + mu * push
