"""The contrastive loss that `fit_head` minimizes."""

import torch
from torch import Tensor
from torch.nn.functional import softplus


def contrastive_loss(
    logits: Tensor, positives: Tensor, weights: Tensor, negatives: Tensor
) -> Tensor:
    """Compute Σᵢⱼ wᵢⱼ·log(1 + Σₗ exp(sᵢₗ − sᵢⱼ)), over queries i, positives j and negatives l.

    This is the N-pair loss (Sohn, NeurIPS 2016) with several positives per query. Positives are not
    in each other's denominator, so samples of one class never repel each other.

    Args:
        logits: s, the similarities divided by a temperature, of shape (n_queries, n_candidates).
        positives: The candidate indices j, padded to shape (n_queries, max_positives).
        weights: w, with the shape of `positives`. They sum to 1, and are 0 for padding.
        negatives: A boolean mask of the negatives, with the shape of `logits`.

    Returns:
        A scalar.
    """
    negative_logits = logits.where(negatives, torch.finfo(logits.dtype).min)
    margins = negative_logits.logsumexp(1, True) - logits.gather(1, positives)
    return (weights * softplus(margins)).sum()
