"""Objectives that predict each sample from the others, weighted by a softmax of the distances."""

import torch
from torch import Tensor


def _softmax_neighbors(distances: Tensor, weights: Tensor | None = None) -> Tensor:
    """Compute pᵢⱼ = wⱼ·exp(−dᵢⱼ) / Σₖ wₖ·exp(−dᵢₖ), with j ≠ i and k ≠ i."""
    is_self = torch.eye(len(distances), dtype=torch.bool, device=distances.device)
    logits = -distances if weights is None else weights.log() - distances
    return logits.masked_fill(is_self, -torch.inf).softmax(1)


def nca_objective(
    distances: Tensor, classes: Tensor, weights: Tensor | None = None, *, floor: float | None = None
) -> Tensor:
    """Compute the neighborhood components analysis objective (Goldberger et al., NeurIPS 2004).

    It is the mean of 1 − pᵢ. pᵢ = Σ pᵢⱼ over the samples j of the class of i, and
    pᵢⱼ = exp(−dᵢⱼ) / Σₖ exp(−dᵢₖ), with j ≠ i and k ≠ i.

    Args:
        distances: d, the pairwise squared distances, of shape (n, n).
        classes: The class indices, of shape (n,).
        weights: Sample weights of shape (n,), applied in the softmax and in the mean.
        floor: ε. If set, the objective is the mean of −log((pᵢ + ε)/(1 + ε)) instead.

    Returns:
        A scalar.

    Examples:
        >>> nca_objective(torch.ones(3, 3), torch.tensor([0, 0, 1]))
        tensor(0.6667)
    """
    p_correct = (_softmax_neighbors(distances, weights) * (classes[:, None] == classes)).sum(1)
    losses = 1 - p_correct if floor is None else -((p_correct + floor) / (1 + floor)).log()
    return _weighted_mean(losses, weights)


def mlkr_objective(distances: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """Compute the kernel regression objective of MLKR (Weinberger and Tesauro, AISTATS 2007).

    It is the mean of ‖Σⱼ pᵢⱼ·yⱼ − yᵢ‖², with pᵢⱼ as in `nca_objective`.

    Args:
        distances: The pairwise squared distances, of shape (n, n).
        targets: y, of shape (n,) or (n, n_targets).
        weights: Sample weights of shape (n,), applied in the softmax and in the mean.

    Returns:
        A scalar.
    """
    errors = _softmax_neighbors(distances, weights) @ targets - targets
    return _weighted_mean(errors.square().reshape(len(errors), -1).sum(1), weights)


def _weighted_mean(values: Tensor, weights: Tensor | None) -> Tensor:
    return values.mean() if weights is None else values @ weights / weights.sum()
