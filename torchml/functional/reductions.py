"""The reductions that the losses are built from."""

from math import log, log2
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from torchml.functional.pairs import MASKED_LOGIT, Pairs
from torchml.linalg.custom_backward import OutputWithBackward, custom_backward

# The constant c of `saturating_hinge`, c·log(1 + h/c).
# A lower value withstands more label noise, and learns less from correctly labeled hard pairs.
_SATURATION = 4
# Terms are clamped to this, so that no slow subnormal numbers reach the backward pass.
_MIN_TERM = 1e-12
# A larger spread penalty helps on unseen classes, and competes with the margin.
_SPREAD_WEIGHT = 48
# Up to this class count `spread_penalty` is 0, since it lowers accuracy on tabular data.
_MIN_SPREAD_CLASSES = 10


@custom_backward
def masked_logsumexp(x: Tensor, pairs: Pairs, scale: float) -> OutputWithBackward:
    """Return log Σ exp(scale·x) over each anchor's negatives, of shape (n_anchors, 1)."""
    # Powers of 2 are four times as fast as powers of e on a CPU.
    logits = pairs.keep_negatives_(scale / log(2) * x, MASKED_LOGIT)
    max_logits = logits.detach().amax(1, keepdim=True)
    terms = logits.sub_(max_logits).clamp_min_(log2(_MIN_TERM)).exp2_()
    total = terms.sum(1, keepdim=True)
    return total.log().add_(max_logits, alpha=log(2)), lambda grad: terms * (scale * grad / total)


@custom_backward
def masked_dispersion(x: Tensor, pairs: Pairs, negative_counts: Tensor) -> OutputWithBackward:
    """Return log(mean(x²)/mean(x)²) over all negatives, or 0 if there are none."""
    has_negatives = negative_counts.sign()
    values = pairs.keep_negatives_(x * has_negatives, 0).reshape(-1)
    moments = torch.stack([negative_counts.sum(), values.sum(), values.dot(values)])
    count, total, square_total = moments.clamp_min(_MIN_TERM).unbind()

    def backward(grad: Tensor) -> Tensor:
        scale = has_negatives * (grad + grad)
        return pairs.keep_negatives_((x * (scale / square_total)).sub_(scale / total), 0)

    return (count / total * square_total / total).log(), backward


@custom_backward
def saturating_hinge(x: Tensor, weights: Tensor) -> OutputWithBackward:
    """Return Σ w·4·log(1 + h/4), where h = log(1 + eˣ). The logarithm discounts outliers."""
    hinge = softplus(x) / _SATURATION
    value = (weights * hinge.log1p()).sum() * _SATURATION
    return value, lambda grad: grad * weights * x.sigmoid().hardshrink(_MIN_TERM) / (1 + hinge)


def negatives_logsumexp(x: Tensor, pairs: Pairs, scale: float) -> Tensor:
    """`masked_logsumexp`. With `pairs.pools`, an anchor without negatives gets the others' mean."""
    values = masked_logsumexp(x, pairs, scale)
    if not pairs.pools or pairs.not_negative is None:
        return values
    has_negatives = ~pairs.not_negative.all(1, keepdim=True)
    count = has_negatives.sum(dtype=x.dtype).clamp_min(1)
    pooled = values.where(has_negatives, MASKED_LOGIT).logsumexp((0, 1)) - count.log()
    return values.where(has_negatives, pooled)


def spread_penalty(distances: Tensor, pairs: Pairs, weight: Tensor | float = 1) -> Tensor | float:
    """Return weight·48·max(0, 10s − 9)·log(mean r²/(mean r)²) over the distances r to negatives.

    This penalizes the variance of r, which favors the high-rank embeddings that unseen classes
    need. s is the fraction of an anchor's references that are negatives: 1 − 1/K for K equal
    classes, and less under a miner.
    """
    fraction: Any = pairs.negative_share
    min_fraction = 1 - 1 / _MIN_SPREAD_CLASSES
    is_disabled = not isinstance(weight, Tensor) and weight == 0
    if is_disabled or (fraction is not None and fraction <= min_fraction):
        return 0.0
    counts = pairs.count_negatives(distances.dtype)
    if fraction is None:
        n_references = distances.shape[1] if pairs.present is None else pairs.present.any(0).sum()
        fraction = counts.sum() / (counts.sign().sum() * n_references).clamp_min(1)
        fraction = fraction.clamp_min(min_fraction)
    weight = weight * (_SPREAD_WEIGHT * _MIN_SPREAD_CLASSES * (fraction - min_fraction))
    return weight * masked_dispersion(distances, pairs, counts)
