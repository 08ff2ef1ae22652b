"""Large-margin nearest neighbors (LMNN; Weinberger and Saul, JMLR 2009) on a batch."""

import torch
from torch import Tensor

from torchml.functional.distances import relative_distances, squared_distances
from torchml.functional.lmnn import lmnn_objective
from torchml.functional.pairs import Pairs, normalize_mask
from torchml.functional.reductions import negatives_logsumexp, saturating_hinge, spread_penalty

# A larger offset bounds the root's gradient more tightly, and blurs the smallest distances.
_ROOT_OFFSET = 0.02
# Keeps the scale u from vanishing when classes collapse to points. A larger one widens the margin.
_SCALE_FLOOR = 0.01


def lmnn_loss(
    embeddings: Tensor,
    pairs: Pairs,
    *,
    n_neighbors: int,
    margin: float,
    mu: float,
    references: Tensor | None = None,
) -> Tensor:
    """The published LMNN loss, the mean of (1 − μ)·dᵢⱼ + μ·Σₗ max(0, margin + dᵢⱼ − dᵢₗ).

    d is the squared distance from anchor i to a reference. j runs over the anchor's target
    neighbors, and l over its negatives (Weinberger and Saul, JMLR 2009).

    Args:
        embeddings: The anchors, of shape (n_anchors, embedding_dim).
        pairs: Each anchor's positives and negatives.
        n_neighbors: The number of nearest positives that are an anchor's target neighbors.
        margin: The margin, as a squared distance.
        mu: μ, the weight of the push term.
        references: What `pairs` indexes, of shape (n_references, embedding_dim). By default they
            are the anchors.

    Returns:
        The scalar loss.
    """
    distances = squared_distances(embeddings, references)
    target_indices, target_mask = _select_targets(distances, pairs, n_neighbors)
    to_targets = distances.gather(1, target_indices).where(target_mask, -torch.inf)
    to_negatives = pairs.keep_negatives_(distances.clone(), torch.inf)
    total = lmnn_objective(to_targets, to_negatives, mu=mu, margin=margin)
    return total / target_mask.sum().clamp_min(1)


def smooth_lmnn_loss(
    embeddings: Tensor,
    pairs: Pairs,
    *,
    n_neighbors: int,
    margin: float,
    temperature: float = 0.05,
    spread: Tensor | float = 1,
    references: Tensor | None = None,
) -> Tensor:
    """A smooth, scale-invariant LMNN loss: the mean of 4·log(1 + hᵢⱼ/4), plus a spread penalty.

    With d, i, j and l as in `lmnn_loss`, hᵢⱼ = log(1 + Σₗ exp((margin + rᵢⱼ − rᵢₗ)/temperature))
    and r = √(d/u + 0.02). The scale u is the mean of dᵢⱼ plus 1% of the mean of d over all pairs.
    The penalty is spread·48·max(0, 10s − 9)·log(mean rᵢₗ²/(mean rᵢₗ)²), where s is the mean
    fraction of negatives among an anchor's references: 1 − 1/K for K equal classes.

    Args:
        embeddings, pairs, n_neighbors, references: As in `lmnn_loss`.
        margin: The margin, as a fraction of the typical distance to a target neighbor.
        temperature: The temperature of the log-sum-exp over the negatives.
        spread: The weight of the spread penalty.

    Returns:
        The scalar loss.
    """
    squared = squared_distances(embeddings, references)
    target_indices, target_mask = _select_targets(squared, pairs, n_neighbors)
    target_weights = normalize_mask(target_mask, squared)
    scale_weights = pairs.mean_weights(squared, _SCALE_FLOOR)
    scale_weights = scale_weights.scatter_add_(1, target_indices, target_weights)
    distances = relative_distances(squared, scale_weights, _ROOT_OFFSET)
    logits = negatives_logsumexp(distances, pairs, -1 / temperature) + margin / temperature
    logits = logits.add(distances.gather(1, target_indices), alpha=1 / temperature)
    return saturating_hinge(logits, target_weights) + spread_penalty(distances, pairs, spread)


def _select_targets(distances: Tensor, pairs: Pairs, n_neighbors: int) -> tuple[Tensor, Tensor]:
    """Return the indices of each anchor's nearest positives, and a mask of the valid ones."""
    if pairs.classmates.shape[1] - 1 <= n_neighbors:
        return pairs.classmates, pairs.is_positive
    candidates = distances.detach().gather(1, pairs.classmates)
    candidates.masked_fill_(~pairs.is_positive, torch.inf)
    nearest = candidates.topk(n_neighbors, largest=False, sorted=False).indices
    return pairs.classmates.gather(1, nearest), pairs.is_positive.gather(1, nearest)
