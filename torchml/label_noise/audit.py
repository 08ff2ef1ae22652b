"""Estimate label noise in two stages: on principal components, and then in a learned metric."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from scipy.special import expit
from torch import Tensor

from torchml import stats
from torchml.checks.copies import find_first_occurrences, originals
from torchml.label_noise.densities import ScorerSpace
from torchml.label_noise.em import MAX_UNCHECKED_CLASS_SIZE, CategoricalBaseline, EMResult, NoiseEM
from torchml.label_noise.predictor import ClassPredictor, project_features
from torchml.label_noise.scorers import ScorerEnsemble
from torchml.linalg import precise_matmul
from torchml.stats import LabeledSamples, WeightedClasses

# One principal component is kept per this many samples, within these bounds. More components
# describe a class better, but take quadratic time and need more samples.
_SAMPLES_PER_COMPONENT, _MIN_COMPONENTS, _MAX_COMPONENTS = 10, 20, 48
# Bounds the total size of the per-class scatters, so that very many classes fit in memory.
_MAX_SCATTER_NUMEL = 2**21
# The minimum size of a shard in the first stage's neighbor search, and in the whole audit. Larger
# shards give nearer neighbors, and take quadratic time.
_SEARCH_SHARD_SIZE, _AUDIT_SHARD_SIZE = 3000, 15_000
# A shard keeps at least this many samples of the median class.
_SHARD_CLASS_SIZE = 100
# Under overlap, predictions treat this fraction of even certain noise as irreducible error.
_IRREDUCIBLE_FRACTION = 0.15


class LabelAudit(NamedTuple):
    """The estimated label noise, and the metric and classifier fitted with it.

    Attributes:
        confidence: The probability that each label is correct, of shape (n,).
        suggestions: Each label, or the most probable other class if the confidence is under 0.5.
        is_conclusive: Whether the data can distinguish label noise from class overlap.
        components: L of the metric M = LᵀL, of shape (rank, n_features).
        predictor: The classifier.
    """

    confidence: Tensor
    suggestions: Tensor
    is_conclusive: bool
    components: Tensor
    predictor: ClassPredictor


def screen_labels(features: Tensor, labels: Tensor, seed: int) -> Tensor:
    """Estimate label confidence quickly, with only the first stage of `audit_labels`.

    Args:
        features: Centered samples of shape (n, n_features).
        labels: Contiguous class indices of shape (n,).
        seed: Seeds the sharding and the subspace iteration.

    Returns:
        Float64 sample weights in [0, 1] of shape (n,), which are 0 for a duplicate.
    """
    distinct_indices, _ = _find_distinct_samples(features, labels)
    weights = features.new_zeros(len(features), dtype=torch.float64)
    for shard, is_assigned in _iterate_shards(labels[distinct_indices], seed):
        indices, inlier_mask = distinct_indices[shard], torch.ones_like(is_assigned)
        shard_weights, _ = _run_first_stage(features[indices], labels[indices], inlier_mask, seed)
        weights[indices[is_assigned]] = shard_weights[is_assigned]
    return weights


def audit_labels(features: Tensor, labels: Tensor, seed: int) -> LabelAudit:
    """Screen the labels, fit a metric to those that pass, and estimate the noise in that metric.

    Args:
        features: Float64 samples of shape (n, n_features).
        labels: Contiguous class indices of shape (n,).
        seed: Seeds the sharding, the choice of shrinkage and the subspace iteration.
    """
    distinct_indices, inverse = _find_distinct_samples(features, labels)
    center = stats.estimate_median(features)
    features, labels = features[distinct_indices].sub_(center), labels[distinct_indices]
    # Gross outliers are zeroed, since they would distort the scatter even with a tiny weight.
    inlier_mask = ~stats.mask_minority_outliers(stats.find_outliers(features), labels)
    features[~inlier_mask] = 0
    (weights, p_wrong), suggestions = features.new_zeros(2, len(features)), labels.clone()
    metric, scorer_weights, backgrounds, is_conclusive = None, [], [], False
    for shard, is_assigned in _iterate_shards(labels, seed):
        x = features if len(shard) == len(features) else features[shard]
        y, is_inlier, indices = labels[shard], inlier_mask[shard], shard[is_assigned]
        first_weights, first_result = _run_first_stage(x, y, is_inlier, seed)
        metric = metric or _fit_metric(x, y, is_inlier, first_weights, seed)
        shrinkage, basis, space = metric
        em = NoiseEM(project_features(x, basis), y, is_inlier, space, CategoricalBaseline.fit(x, y))
        result = em.run(first_result)
        p_noise = float(expit(result.log_odds))
        posterior = p_noise * (1 - result.noisy.confidence) * em.checkable_mask
        weights[indices] = em.get_sample_weights(result.selected)[is_assigned]
        p_wrong[indices] = posterior[is_assigned]
        suggestions[indices] = result.noisy.alternatives.where(posterior > 0.5, y)[is_assigned]
        scorer_weights.append(result.selected.weights)
        backgrounds.append(_compute_background(result, p_noise, y))
        is_conclusive |= em.is_conclusive(result)

    del em, result, first_result, x  # This lowers the peak memory.
    features = project_features(features, basis)
    scorers = ScorerEnsemble.fit(features, WeightedClasses.from_labels(labels, weights), space)
    null_space_scale = (shrinkage.floor / 2) ** -0.5
    components = (basis @ scorers.pooled.whitening.double()).mT
    components = shrinkage.axes.complete_components(components, null_space_scale)
    scales = null_space_scale / shrinkage.axes.scales * (basis.shape[1] < len(basis))
    shard_means = (torch.stack(values).mean(0) for values in (scorer_weights, backgrounds))
    predictor = ClassPredictor(center, basis, scales, scorers, *shard_means)
    confidence = (1 - p_wrong)[inverse]
    return LabelAudit(confidence, suggestions[inverse], is_conclusive, components, predictor)


def _run_first_stage(
    features: Tensor, labels: Tensor, inlier_mask: Tensor, seed: int
) -> tuple[Tensor, EMResult | None]:
    """Run EM on the leading principal components, and return the sample weights and its result."""
    if labels.bincount().max() <= MAX_UNCHECKED_CLASS_SIZE:
        return inlier_mask.double(), None
    categorical = CategoricalBaseline.fit(features, labels)
    stds, n_components = stats.compute_feature_stds(features), _count_components(len(features))
    # Among many features, one with a tiny variance is more likely near-constant than small-scale.
    scales = stds if features.shape[1] <= n_components else stds.hypot(stds.median())
    features = (features / scales).float()
    basis = stats.estimate_principal_subspace(features, n_components, seed)
    features = precise_matmul(features, basis)
    inliers = WeightedClasses.from_labels(labels, inlier_mask)
    features /= max(float(inliers.compute_covariance(features).diag().mean()), 1e-12) ** 0.5
    identity = torch.eye(features.shape[1]).to(features)
    space = ScorerSpace(0.5, identity.diag().double() / 2, identity[:, : _get_subspace_dim(labels)])
    n_shards = _count_shards(labels, _SEARCH_SHARD_SIZE)
    em = NoiseEM(features, labels, inlier_mask, space, categorical, n_shards)
    result = em.run()
    return em.get_sample_weights(result.selected), result


def _fit_metric(
    features: Tensor, labels: Tensor, inlier_mask: Tensor, weights: Tensor, seed: int
) -> tuple[stats.Shrinkage, Tensor, ScorerSpace]:
    """Select the shrinkage on the confident samples, and derive the basis and the scorer space."""
    mask = inlier_mask & (weights >= min(0.5, float(weights[inlier_mask].median())))
    data = LabeledSamples.from_unsorted(features[mask], labels[mask].unique(return_inverse=True)[1])
    shrinkage = stats.select_shrinkage(data, "auto", seed, fast=True)
    del data
    if int(mask.sum()) < min(features.shape):
        # A sample outside the axes' span would look nearer to every class than the others do.
        shrinkage = shrinkage.refit_axes(LabeledSamples.from_unsorted(features, labels))
    # The shrinkage describes differences of pairs, which have twice the variance of samples.
    variances = shrinkage.compute_variances()
    basis, ridge = shrinkage.axes.get_basis(variances / 2).mT, shrinkage.floor / variances
    # Undoing the whitening first gives a subspace that does not depend on the labels.
    features = project_features(features, basis)[inlier_mask]
    scales = ridge.rsqrt().to(features)
    subspace = stats.estimate_principal_subspace(features * scales, _get_subspace_dim(labels), seed)
    subspace = torch.linalg.qr(subspace * scales.unsqueeze(1)).Q
    return shrinkage, basis, ScorerSpace(1 - shrinkage.amount, ridge, subspace)


def _iterate_shards(labels: Tensor, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Split a large dataset into stratified shards, so that time and memory stay linear.

    Yields:
        A shard's sample indices, and a mask of those that are assigned to it. The others are
        samples of rare classes, which every shard includes as context.
    """
    n_shards = _count_shards(labels, _AUDIT_SHARD_SIZE)
    indices = torch.arange(len(labels), device=labels.device)
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed)).to(labels)
    sorted_labels, order = labels[shuffled].sort(stable=True)
    class_ranks = torch.empty_like(labels)
    class_ranks[shuffled[order]] = indices - torch.searchsorted(sorted_labels, sorted_labels)
    is_rare = (labels.bincount() < n_shards * _SHARD_CLASS_SIZE)[labels]
    is_shared, assignments = is_rare & (class_ranks < _SHARD_CLASS_SIZE), class_ranks % n_shards
    for shard_index in range(n_shards):
        shard = indices[is_shared | (assignments == shard_index)]
        yield shard, assignments[shard] == shard_index


def _compute_background(result: EMResult, p_noise: float, labels: Tensor) -> Tensor:
    """Return, by class, the rate of labels that ignore the features but are not proven noise."""
    frequencies = labels.bincount().double() / len(labels)
    resampling_rate = result.selected.noise_rate / float(1 - frequencies.dot(frequencies))
    # The fraction of the estimated noise that predictions treat as irreducible error.
    fraction = max(1 - p_noise, _IRREDUCIBLE_FRACTION * result.overlap)
    # Laplace smoothing: n samples cannot show that exceptions are rarer than about 1 in n.
    smoothing = 2 / (len(labels) + 2)
    return (1 - smoothing) * resampling_rate * fraction * frequencies + smoothing / len(frequencies)


def _find_distinct_samples(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices of the distinct (features, label) pairs, and the inverse indices."""
    # A duplicate would leak its label into the leave-one-out score of its first occurrence.
    keys = originals(features) * len(features) + labels
    return find_first_occurrences(keys).unique(return_inverse=True)


def _count_shards(labels: Tensor, min_size: int) -> int:
    median_class_size = int(labels.bincount().median())
    return max(1, min(len(labels) // min_size, median_class_size // _SHARD_CLASS_SIZE))


def _count_components(n_samples: int) -> int:
    return min(max(n_samples // _SAMPLES_PER_COMPONENT, _MIN_COMPONENTS), _MAX_COMPONENTS)


def _get_subspace_dim(labels: Tensor) -> int:
    max_dim = int((_MAX_SCATTER_NUMEL / (int(labels.max()) + 1)) ** 0.5)
    return min(_count_components(len(labels)), max(max_dim, 1))
