"""Robust geometric metric learning (RGML; Collas et al., EUSIPCO 2022) on a batch.

Among the embeddings z = Lx, the scatter matrix that the classes share is I.
"""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from torchml.functional.distances import class_distances, relative_distances, squared_distances
from torchml.functional.pairs import MASKED_LOGIT, Pairs, normalize_mask
from torchml.functional.reductions import negatives_logsumexp, saturating_hinge, spread_penalty
from torchml.functional.rgml import (
    coupling_cost,
    gaussian_cost,
    log_det,
    rgml_objective,
    tyler_cost,
)
from torchml.linalg import cholesky, expm, logm, symmetrize
from torchml.private_api.torch_internals import tree_map_only

Likelihood = Literal["student", "gaussian", "tyler"]

# The exponent of the power mean over an anchor's positives. Near 0 it pulls all of them, which
# suits seen classes; near 1 only the nearest, which suits unseen classes and label noise.
_POWER = 1 / 8
# The log-likelihood ratio of positives to negatives. A larger one suits seen classes.
_MARGIN = 3
# Below this fraction of a typical squared distance, rounding dominates and Tyler's cost diverges.
_RESOLUTION = 1e-6


def contrastive_rgml_loss(
    embeddings: Tensor,
    pairs: Pairs,
    classes: Tensor,
    scatter: Tensor,
    *,
    likelihood: Likelihood,
    coupling: float,
    references: Tensor | None = None,
    margin: float = _MARGIN,
    offset: float | None = None,
    spread: Tensor | float = 1,
) -> Tensor:
    """A contrastive RGML loss: how well an anchor's class model separates positives and negatives.

    Let r = √(q/mean q + offset), where q = δᵀBₖ⁻¹δ over all pairs. A pair's likelihood ℓ is r⁻¹⁶,
    or exp(−12r²) for the Gaussian, and h = log(1 + e^margin·Σ ℓ(negative)/(mean ℓ(positive)^⅛)⁸).
    The loss is the mean over the anchors of 4·log(1 + h/4) + λ·d²(I, Bₖ), plus the spread penalty
    of `smooth_lmnn_loss` on r.

    Args:
        embeddings, pairs, classes, scatter, likelihood, coupling, references: As in `rgml_loss`.
        margin: The logarithm of how much likelier a positive should be than the negatives.
        offset: The offset under the root: 0.05 by default, or 0.0001 for Tyler's likelihood.
        spread: The weight of the spread penalty.

    Returns:
        The scalar loss.
    """
    squared = class_distances(embeddings, references, classes, scatter)
    offset = offset or (1e-4 if likelihood == "tyler" else 0.05)
    distances = relative_distances(squared, pairs.mean_weights(squared), offset)
    is_gaussian = likelihood == "gaussian"
    energy, scale = (distances.square(), -12) if is_gaussian else (distances.log(), -16)
    positive_logits = scale * _POWER * energy.gather(1, pairs.classmates)
    positive_sum = positive_logits.masked_fill_(~pairs.is_positive, MASKED_LOGIT).logsumexp(1, True)
    positive_counts = pairs.is_positive.sum(1, keepdim=True, dtype=squared.dtype)
    positive_mean = (positive_sum - positive_counts.clamp_min(1).log()) / _POWER
    anchor_weights = normalize_mask(positive_counts.sign(), squared)
    logits = margin + negatives_logsumexp(energy, pairs, scale) - positive_mean
    costs = coupling_cost(None, _add_ridge(scatter)).index_select(0, classes)
    value = saturating_hinge(logits, anchor_weights) + coupling * (costs @ anchor_weights[:, 0])
    return value + spread_penalty(distances, pairs, spread)


def rgml_loss(
    embeddings: Tensor,
    pairs: Pairs,
    classes: Tensor,
    scatter: Tensor,
    *,
    likelihood: Likelihood,
    coupling: float,
    references: Tensor | None = None,
) -> Tensor:
    """The published RGML loss, Σₖ πₖ·[Lₖ(Bₖ) + λ·d²(I, Bₖ)] − log det Cov(z).

    Lₖ(B) is log det B plus the mean of ρ(δᵀB⁻¹δ) over the differences δ between class k's anchors
    and their positives, and πₖ is the class's fraction of the anchors (Collas et al., 2022).
    For a square layer on fixed features with more samples than dimensions, log det Cov(z) is
    log det M plus a constant, so this is the paper's objective in A = M⁻¹.

    Three changes keep a backbone from collapsing, and do not move that minimizer:

    - The embeddings are first multiplied by exp(Σ πₖ·log Bₖ/2), which is I at the minimum.
    - With s = mean q/p, ρ takes q/s, and p·log s is added; except for Tyler, so is s − 1 − log s.
    - Except for the Gaussian, the mean of ρ(w + mean w) − ρ(w) over the positives is added, minus
      3 times the mean of ρ(w) over all pairs, where w = δᵀCov(z)⁻¹δ/2.

    Args:
        embeddings: The anchors z, of shape (n_anchors, p).
        pairs: Each anchor's positives and negatives.
        classes: Each anchor's index into `scatter`, of shape (n_anchors,).
        scatter: The Bₖ, of shape (n_classes, p, p), or their diagonals of shape (n_classes, p).
        likelihood: ρ(q) is q (`"gaussian"`), p·log q (`"tyler"`) or (4 + p)·log(1 + q/4)
            (`"student"`).
        coupling: λ, the weight that ties each Bₖ to I.
        references: What `pairs` indexes, of shape (n_references, p). By default the anchors.

    Returns:
        The scalar loss.
    """
    if embeddings.is_mps:  # MPS has no float64.
        move_to_cpu = partial(tree_map_only, Tensor, Tensor.cpu)
        options: Any = {"likelihood": likelihood, "coupling": coupling, "references": references}
        arguments = move_to_cpu((embeddings, pairs, classes, scatter))
        return rgml_loss(*arguments, **move_to_cpu(options)).to(embeddings.device)
    # Raw features, and the class matrices that fit them, are too ill-conditioned for float32.
    samples = (embeddings if references is None else torch.cat([embeddings, references])).double()
    scatter = symmetrize(scatter.double()) if scatter.ndim == 3 else scatter.double()
    first_reference = 0 if references is None else len(embeddings)
    pair_weights = normalize_mask(normalize_mask(pairs.is_positive, samples, dim=1), samples)
    class_weights = pair_weights.new_zeros(len(scatter)).index_add(0, classes, pair_weights.sum(1))
    samples = _remove_common_scatter(samples, scatter, class_weights)
    anchors = samples[: len(embeddings)]
    distances = class_distances(anchors, samples[first_reference:], classes, scatter)
    if not pair_weights.any() or distances.mean() < torch.finfo(embeddings.dtype).tiny ** 0.8:
        return (0 * distances.sum()).to(embeddings.dtype)
    to_positives = distances.gather(1, pairs.classmates).clamp_min(_RESOLUTION * distances.mean())
    cost = partial(_compute_rescaled_cost, likelihood)
    value = rgml_objective(
        None, scatter, to_positives, pair_weights, class_weights, cost=cost, coupling=coupling
    )
    positive_indices = first_reference + pairs.classmates
    value = value + _compute_collapse_cost(likelihood, samples, positive_indices, pair_weights)
    return value.to(embeddings.dtype)


def _add_ridge(scatter: Tensor) -> Tensor:
    """Add eps·max(diagonal)·I to full matrices, so that rounding leaves no negative eigenvalue."""
    if scatter.ndim == 2:
        return scatter
    max_diagonal = scatter.detach().diagonal(dim1=1, dim2=2).amax(1, keepdim=True)
    ridge = torch.finfo(scatter.dtype).eps * max_diagonal
    return scatter + ridge.expand(scatter.shape[:2]).diag_embed()


def _remove_common_scatter(samples: Tensor, scatter: Tensor, class_weights: Tensor) -> Tensor:
    """Multiply `samples` by exp(Σ πₖ·log Bₖ/2), for π = `class_weights` and B = `scatter`.

    Otherwise the Bₖ fit their common component, which the weak coupling transfers only slowly.
    """
    samples = samples - samples[0].detach()
    if scatter.ndim == 2:
        return samples * (class_weights @ scatter.log() / 2).exp()
    cholesky(scatter)  # Raises a clear error if a matrix has no logarithm.
    return samples @ expm(torch.tensordot(class_weights, logm(scatter), dims=1) / 2)


def _compute_cost(likelihood: Likelihood, scatter: Tensor, q: Tensor, weights: Tensor) -> Tensor:
    """Return Σ w·ρ(q) + log det Bₖ. The classes can pool their pairs, since the πₖ sum to 1."""
    q, weights = q.reshape(1, -1), weights.reshape(1, -1)
    if likelihood == "student":
        return (4 + scatter.shape[1]) * (weights * (q / 4).log1p()).sum(1) + log_det(scatter)
    return (gaussian_cost if likelihood == "gaussian" else tyler_cost)(scatter, q, weights)


def _compute_rescaled_cost(
    likelihood: Likelihood, scatter: Tensor, q: Tensor, weights: Tensor
) -> Tensor:
    """Evaluate `_compute_cost` on q/s, where s = Σ weights·q/p, and add the cost of s.

    If the model cannot rescale, as in `MetricHead`, a fixed scale would disable the pull term.
    """
    scale = (weights * q).sum() / scatter.shape[1]
    value = _compute_cost(likelihood, scatter, q / scale, weights) + scatter.shape[1] * scale.log()
    return value if likelihood == "tyler" else value + scale - 1 - scale.log()


def _compute_collapse_cost(
    likelihood: Likelihood, samples: Tensor, positive_indices: Tensor, weights: Tensor
) -> Tensor:
    """Return −log det Cov(z), and under heavy tails a cost for inflating Cov(z) with outliers."""
    (n_samples, dim), centered = samples.shape, samples - samples.mean(0)
    covariance = centered.mT @ centered / n_samples
    # With no more samples than dimensions the covariance is singular, and needs a larger ridge.
    ridge = (1e-12 if n_samples > dim else 1e-2) * covariance.diagonal().mean()
    factor = cholesky(covariance + ridge * torch.eye(dim).to(samples))
    log_volume = 2 * factor.diagonal().log().sum()
    if likelihood == "gaussian":
        return -log_volume
    # No linear layer can change whitened distances, so these terms act only on a backbone.
    whitened = torch.linalg.solve_triangular(factor, centered, upper=True, left=False)
    q = (squared_distances(whitened) / 2).clamp_min(_RESOLUTION * dim)
    cost = partial(_compute_cost, likelihood, samples.new_ones(1, dim))
    to_positives = q.gather(1, positive_indices)
    shifted = to_positives + (weights * to_positives).sum()
    pair_cost = cost(q, normalize_mask(torch.ones_like(q).triu(1), q))
    return (cost(shifted, weights) - cost(to_positives, weights) - 3 * pair_cost)[0] - log_volume
