"""Cross-validation inside a fit, which selects how much of the learned metric to use.

The result is the blend s·M + (1 − s)·M₀ of the learned metric M and the initial metric M₀.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from torchml.linalg import cholesky
from torchml.search.exclusions import Exclusions
from torchml.search.neighbors import ExactSearch
from torchml.solvers.solution import Solution, SolverConfig, StoppingCriteria
from torchml.stats import LabeledSamples, RegressionSamples, compute_feature_stds

# More folds train on more samples, and more held-out samples reduce the variance. Both cost time.
_N_FOLDS, _TARGET_HOLDOUT_SIZE = 3, 500
# With fewer samples, differences in score are mostly noise.
_MIN_SAMPLES = 60
# More neighbors reduce the variance of a score, but smooth out structure that 3-NN depends on.
_CLASSIFICATION_NEIGHBORS, _REGRESSION_NEIGHBORS = 5, 8
# The candidates for s, and the indices of the three that can be the default.
BLEND_WEIGHTS = (1.0, 0.7, 0.35, 0.0)
LEARNED_METRIC_INDEX, CONSERVATIVE_INDEX, INITIAL_METRIC_INDEX = 0, 2, 3
# In standard errors: the gain needed to replace the default s, and the gain of s = 1 that skips the
# remaining folds. A lower minimum selects on noise, and a higher one misses gains on small data.
_MIN_Z_SCORE, _EARLY_STOP_Z_SCORE = 0.7, 2.0
# Above this score, M₀ makes too few errors for any gain to be significant.
_SATURATED_SCORE = 0.97
# The limits of a fit on a fold. Higher limits are more accurate and slower.
MAX_FOLD_SAMPLES, _MAX_FOLD_ITERATIONS = 1500, 10


def iter_holdout_masks(features: Tensor, classes: Tensor) -> Iterator[Tensor]:
    """Yield stratified folds until about `_TARGET_HOLDOUT_SIZE` samples have been held out.

    Samples are assigned round-robin by standardized distance from the mean, so the folds depend on
    neither the sample order nor the feature scales. Classes of under 3 samples are never held out.

    Args:
        features: Deduplicated samples, of shape (n_samples, n_features).
        classes: The class indices, of shape (n_samples,).

    Yields:
        Boolean masks of shape (n_samples,).
    """
    standardized = (features - features.mean(0)) / compute_feature_stds(features)
    order = standardized.norm(dim=1).argsort(stable=True)
    sorted_classes, class_order = classes[order].sort(stable=True)
    class_starts = torch.searchsorted(sorted_classes, sorted_classes)
    rank_in_class = torch.empty_like(classes)
    rank_in_class[order[class_order]] = torch.arange(len(features)).to(classes) - class_starts
    is_eligible = classes.bincount()[classes] > 2
    for fold in range(min(_N_FOLDS, -(-_N_FOLDS * _TARGET_HOLDOUT_SIZE // len(features)))):
        holdout_mask = (rank_in_class % _N_FOLDS == fold) & is_eligible
        if holdout_mask.any() and len(features) >= _MIN_SAMPLES:
            yield holdout_mask


def score_holdout(embeddings: Tensor, labels: Tensor, holdout_mask: Tensor) -> Tensor:
    """Score the leave-one-out k-NN prediction of each held-out sample.

    The other held-out samples are in the gallery too. In a smaller gallery the neighbors would be
    more distant than at inference, which favors a coarser metric.

    Args:
        embeddings: Shape (n_samples, embedding_dim).
        labels: Class indices (n_samples,), or float regression targets (n_samples, n_targets).
        holdout_mask: Shape (n_samples,).

    Returns:
        Scores of shape (n_holdout,): the approximate probability of a correct 3-NN vote for
        classes, or the negative squared error for float targets.
    """
    k = _REGRESSION_NEIGHBORS if labels.is_floating_point() else _CLASSIFICATION_NEIGHBORS
    embeddings, excluded = embeddings.float(), Exclusions(holdout_mask.nonzero()[:, 0])
    queries, k = embeddings[holdout_mask], min(k, len(labels) - 1)
    neighbor_labels = labels[ExactSearch(embeddings).find_neighbors(queries, k, excluded=excluded)]
    weights = 1 / torch.arange(2, neighbor_labels.shape[1] + 2).to(embeddings)
    weights /= weights.sum()
    if labels.is_floating_point():
        return -(weights.to(labels) @ neighbor_labels - labels[holdout_mask]).square().sum(1)
    precision = (neighbor_labels == labels[holdout_mask, None]).to(weights) @ weights
    # p²·(3 − 2p) is the probability that at least 2 of 3 votes are correct, for p = `precision`.
    return precision.square() * (3 - 2 * precision)


def select_candidate(scores: Tensor, default_index: int, min_z_score: float) -> int:
    """Return the index of the best candidate that beats the default significantly, or the default.

    Args:
        scores: Shape (n_candidates, n_holdout). Higher is better.
        default_index: The index of the default candidate.
        min_z_score: The required mean gain over the default, in standard errors.
    """
    gains = (scores - scores[default_index]).double()
    totals = gains.sum(1)
    is_significant = totals > min_z_score * gains.norm(dim=1)
    return int(totals.where(is_significant, 0).argmax()) if is_significant.any() else default_index


def fit_with_cross_validation[Data: (LabeledSamples, RegressionSamples)](
    fit: Callable[[Data, StoppingCriteria], Solution],
    whitened: Data,
    config: SolverConfig,
    stop: StoppingCriteria,
    default_index: int = CONSERVATIVE_INDEX,
    no_fold_index: int = LEARNED_METRIC_INDEX,
) -> Solution:
    """Fit on all samples, and blend the result with M₀ by a cross-validated weight s.

    Args:
        fit: The solver, which runs on each fold and then on all samples.
        whitened: The samples, in coordinates where M₀ is the identity.
        config: Cross-validation runs only if `alpha` is "auto" and `rank` permits a blend, which
            has full rank. Otherwise s is 1.
        stop: The stopping criteria of the final fit.
        default_index: The index of the default s in `BLEND_WEIGHTS`.
        no_fold_index: The index of s if there are too few samples for a fold.

    Returns:
        The solution of the final fit, with blended components.
    """
    if config.alpha != "auto" or (config.rank and config.rank < whitened.features.shape[1]):
        return fit(whitened, stop)
    subsample = whitened.sample(MAX_FOLD_SAMPLES, config.seed).drop_duplicates(per_class=False)

    def score_fold(holdout_mask: Tensor) -> Tensor:
        components = fit(subsample.select_samples(~holdout_mask), relax_stopping(stop)).components
        return _score_blends(subsample.features, components, subsample.labels, holdout_mask)

    # Deduplication or subsampling may have left a single class.
    can_fit = subsample.labels.ne(subsample.labels[0]).any()
    masks = iter_holdout_masks(subsample.features, subsample.class_indices) if can_fit else []
    weight = select_blend_weight(map(score_fold, masks), default_index, no_fold_index)
    solution = fit(whitened, stop)
    components = blend_with_identity(solution.components, subsample.features, weight)
    return replace(solution, components=components, blend_weight=weight)


def relax_stopping(stop: StoppingCriteria) -> StoppingCriteria:
    """Return the looser stopping criteria for a fit on a fold, without the progress callback."""
    return StoppingCriteria(max(stop.tol, 1e-3), min(stop.max_iter, _MAX_FOLD_ITERATIONS))


def select_blend_weight(folds: Iterator[Tensor], default_index: int, no_fold_index: int) -> float:
    """Select s from `BLEND_WEIGHTS`, consuming only as many folds as needed.

    Args:
        folds: For each fold, scores of shape (len(BLEND_WEIGHTS), n_holdout).
        default_index: The index of the default s.
        no_fold_index: The index of s if `folds` is empty.
    """
    history, best = [], no_fold_index
    for scores in folds:
        history.append(scores)
        pooled = torch.cat(history, 1)
        default = LEARNED_METRIC_INDEX if pooled[-1].mean() > _SATURATED_SCORE else default_index
        best = select_candidate(pooled, default, _MIN_Z_SCORE)
        min_z_score = 0 if default == LEARNED_METRIC_INDEX else _EARLY_STOP_Z_SCORE
        if select_candidate(pooled, default, min_z_score) == LEARNED_METRIC_INDEX:
            break
    return BLEND_WEIGHTS[best]


def blend_with_identity(components: Tensor, features: Tensor, weight: float) -> Tensor:
    """Return a factor of s·LᵀL + (1 − s)·c·I, for s = `weight` and L = `components`.

    c is such that `features` have the same total variance under LᵀL and under c·I.
    """
    if weight == 1:
        return components
    metric = weight * components.mT @ components
    metric.diagonal().add_((1 - weight) * _compute_identity_scale(components, features) ** 2)
    return cholesky(metric)


def _score_blends(features: Tensor, components: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    learned = (features @ components.mT).float()
    initial = features.float() * _compute_identity_scale(components, features)
    blended = (
        torch.cat([s**0.5 * learned, (1 - s) ** 0.5 * initial], 1) for s in BLEND_WEIGHTS[1:-1]
    )
    return torch.stack([score_holdout(z, labels, mask) for z in (learned, *blended, initial)])


def _compute_identity_scale(components: Tensor, features: Tensor) -> float:
    centered = features - features.mean(0)
    return float((centered @ components.mT).norm() / centered.norm().clamp_min(1e-300)) or 1.0
