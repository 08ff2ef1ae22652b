"""Fit the noise model by expectation-maximization, and test it against class overlap.

A noise model can be fitted to any data. Where classes overlap, it draws a sharp boundary through
one cluster and treats the labels on the far side as wrong. It then predicts the labels hardly
better than a noiseless model, and many samples lie close to its boundary.
"""

from dataclasses import dataclass
from math import log
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchml.label_noise import model as noise_model
from torchml.label_noise.densities import ScorerSpace
from torchml.label_noise.model import NoiseEstimate, NoiseModel
from torchml.label_noise.scorers import Neighborhood, ScorerEnsemble
from torchml.stats import WeightedClasses

# The log-likelihood gain required of the noise model under full class overlap: a constant, and a
# term per mislabeled sample. Lower gains report hard samples as label issues, and higher ones miss
# noise in small datasets.
_MIN_GAIN, _MIN_GAIN_PER_LABEL = 11, 0.1
# A prior against high noise rates, in correct labels. Small datasets fit such rates by chance.
_PRIOR_CORRECT_COUNT = 10
# A feature with at most this many distinct values in a subsample of this size is categorical.
_MAX_CATEGORIES, _SUBSAMPLE_SIZE = 5, 1000
# The maximum number of EM iterations. More detect more label flips between similar classes.
_MAX_ROUNDS = 3
# EM stops when the mean change in confidence, or the noise rate, is under this.
_TOL = 0.01
# In a class of this size or less, rejecting one label would leave the others without support.
MAX_UNCHECKED_CLASS_SIZE = 3
# With separated classes, down-weighting a few samples costs little and keeping wrong labels costs
# much. So the fit down-weights above `_PLAUSIBLE_LOG_ODDS`, before it reports any label issue.
# Above `_CERTAIN_LOG_ODDS`, the noise is treated as certain.
_PLAUSIBLE_LOG_ODDS, _CERTAIN_LOG_ODDS = -4, 20
# A wrong label is detectable if the scorers leave at most this fraction of the labels' entropy.
_MAX_ENTROPY_FRACTION = 0.5


def score_evidence(fit: NoiseEstimate, baseline: float, min_overlap: float) -> tuple[float, float]:
    """Compare the noisy `fit` with `baseline`, the best log-likelihood of a noiseless model.

    Returns:
        The `log_odds` and the `overlap` of an `EMResult`. The overlap is at least `min_overlap`.
    """
    labels, p_wrong = fit.scores.candidates[:, 0], 1 - fit.confidence
    separations, predictions = noise_model.compute_class_separations(fit.scores, fit.weights)
    # A cluster in which most samples have another label is not that class.
    n_correct = predictions[predictions == labels].bincount(minlength=len(separations))
    is_valid = (n_correct > 2) & (2 * n_correct > predictions.bincount(minlength=len(separations)))
    separations = separations.where(is_valid, 0)
    separations = separations[labels].minimum(separations[predictions])
    separation = float(p_wrong @ separations / p_wrong.sum().clamp_min(1e-300))
    overlap = max(noise_model.convert_to_overlap(separation), min_overlap)
    # Classes are weighted equally, or noise could absorb a rare class at little cost.
    n_wrong = float((labels.bincount(p_wrong) / labels.bincount()).mean()) * len(labels)
    min_gain = overlap * (_MIN_GAIN + _MIN_GAIN_PER_LABEL * n_wrong)
    log_prior = _PRIOR_CORRECT_COUNT * log(1 - fit.noise_rate)
    return fit.log_likelihood - baseline + log_prior - min_gain, overlap


class CategoricalBaseline(NamedTuple):
    """A noiseless baseline for categorical features, which cluster even where classes overlap.

    Attributes:
        fraction: The fraction of the non-constant features that are categorical.
        log_likelihood: The labels' best log-likelihood given only whether one feature equals its
            mode, which covers zero-inflated features.
    """

    fraction: float
    log_likelihood: float

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor) -> Self:
        """Fit to `features` of shape (n, n_features) and class indices of shape (n,)."""
        subsample = features[:: len(features) // _SUBSAMPLE_SIZE + 1]
        n_values = subsample.sort(0).values.diff(dim=0).count_nonzero(0) + 1
        is_varying = n_values > 1
        fraction = (n_values[is_varying] <= _MAX_CATEGORIES).sum() / is_varying.sum().clamp_min(1)
        class_sizes, modes = labels.bincount()[:, None].double(), subsample.mode(0).values
        mode_counts = class_sizes.new_zeros(len(class_sizes), len(modes))
        blocks = zip(features.split(_SUBSAMPLE_SIZE), labels.split(_SUBSAMPLE_SIZE), strict=True)
        for block, block_labels in blocks:
            mode_counts.index_add_(0, block_labels, (block == modes).double())
        counts = torch.stack([mode_counts, class_sizes - mode_counts])
        # Each sample is left out of its own count.
        probabilities = (counts - 1 + class_sizes / len(features)) / counts.sum(1, keepdim=True)
        log_likelihoods = counts.xlogy(probabilities.where(counts > 0, 1)).sum((0, 1))
        return cls(float(fraction), float(log_likelihoods.max()))


class EMResult(NamedTuple):
    """The best estimates with and without label noise, and the evidence for the first.

    Attributes:
        log_odds: The log-odds that the label noise in `noisy` is real.
        overlap: From 0, if the affected classes are well separated, to 1, if they are one cluster.
    """

    noisy: NoiseEstimate
    noiseless: NoiseEstimate
    log_odds: float
    overlap: float

    @property
    def has_noise(self) -> bool:
        """Whether the evidence suffices to weight the samples by `noisy`."""
        threshold = _PLAUSIBLE_LOG_ODDS * (1 - self.overlap) ** 2
        is_better = self.noisy.log_likelihood > self.noiseless.log_likelihood
        return self.log_odds > (threshold if is_better else _CERTAIN_LOG_ODDS)

    @property
    def selected(self) -> NoiseEstimate:
        """The estimate that weights the samples."""
        return self.noisy if self.has_noise else self.noiseless


@dataclass
class NoiseEM:
    """Alternates between the scorers and the noise model, in one feature space.

    Args:
        features: Roughly whitened samples of shape (n, dim).
        labels: Class indices of shape (n,).
        inlier_mask: False for gross outliers, which get no weight. Shape (n,).
        space: The scorers' regularization and subspace.
        categorical: The baseline from the original features.
        n_shards: Each sample's neighbors are searched in one of this many random shards.

    Attributes:
        checkable_mask: The samples whose class is large enough to check their labels.
    """

    features: Tensor
    labels: Tensor
    inlier_mask: Tensor
    space: ScorerSpace
    categorical: CategoricalBaseline
    n_shards: int = 1

    def __post_init__(self) -> None:
        class_sizes = self.labels.bincount()[self.labels]
        self._scored_mask = self.inlier_mask & (class_sizes > 1)
        self.checkable_mask = class_sizes > MAX_UNCHECKED_CLASS_SIZE
        frequencies = class_sizes[self._scored_mask] / len(self.labels)
        self._base_rate_log_likelihood = float(frequencies.log().sum())
        self._min_weights = (MAX_UNCHECKED_CLASS_SIZE / class_sizes.double()).clamp_max(1) ** 3
        self._neighbors: Neighborhood | None = None
        self._support: Tensor | None = None

    def get_sample_weights(self, estimate: NoiseEstimate | None) -> Tensor:
        """Return the weights of shape (n,) under `estimate`, or without noise if it is None."""
        if estimate is None or not estimate.noise_rate:
            return self.inlier_mask.double()
        return estimate.confidence.maximum(self._min_weights) * self.inlier_mask

    def is_conclusive(self, result: EMResult) -> bool:
        """Return whether `result` shows noise, or predicts well enough that it would have."""
        threshold = _MAX_ENTROPY_FRACTION * self._base_rate_log_likelihood
        is_accurate = result.selected.log_likelihood > threshold
        return bool(self.checkable_mask.any()) and (result.log_odds > 0 or is_accurate)

    def run(self, previous: EMResult | None = None) -> EMResult:
        """Run EM from the noise in `previous`, a result in another space, or from equal weights.

        Scorers fitted with equal weights learn flips between similar classes as if they were
        correct. So EM also starts from sharpened scores, and the more likely estimate is kept.
        """
        if previous and previous.has_noise:
            noisy = self._run_rounds(previous.noisy)
            if previous.log_odds > _CERTAIN_LOG_ODDS:
                return previous._replace(noisy=noisy)
            noiseless = self._create_model(None).fit_noiseless()
        else:
            model = self._create_model(None)
            noiseless = model.fit_noiseless()
            if not self.checkable_mask.any():
                return EMResult(noiseless, noiseless, -torch.inf, 1)
            options = model.fit_noisy(noiseless), self._run_rounds(model.fit_sharpened(noiseless))
            noisy = max(options, key=lambda estimate: estimate.log_likelihood)
        baselines = noiseless, self.categorical, previous.noiseless if previous else noiseless
        baseline = max(self._base_rate_log_likelihood, *(fit.log_likelihood for fit in baselines))
        min_overlap = self.categorical.fraction
        if previous and len(self.features) <= self.features.shape[1]:
            # With as many dimensions as samples, a few close samples can look like a cluster.
            min_overlap = max(min_overlap, previous.overlap)
        log_odds, overlap = score_evidence(noisy, baseline, min_overlap)
        if previous and previous.has_noise:
            log_odds = (log_odds + previous.log_odds) / 2  # The mean has less variance.
        return EMResult(noisy, noiseless, log_odds, overlap)

    def _run_rounds(self, estimate: NoiseEstimate) -> NoiseEstimate:
        for _ in range(_MAX_ROUNDS):
            previous, estimate = estimate, self._create_model(estimate).fit_noisy(estimate)
            change = float((estimate.confidence - previous.confidence).abs().mean())
            if min(estimate.noise_rate, change) < _TOL:
                break
        return estimate

    def _create_model(self, estimate: NoiseEstimate | None) -> NoiseModel:
        """Refit the scorers with the weights of `estimate`, and reuse the earlier neighbors."""
        weights, neighbors = self.get_sample_weights(estimate), self._neighbors
        labels = WeightedClasses.from_labels(self.labels, weights)
        scorers = ScorerEnsemble.fit(self.features, labels, self.space)
        if estimate and neighbors and self._support is not None:
            # `support` is each neighbor's contribution to the log-odds of the sample's label.
            support = self._support @ estimate.weights[-self._support.shape[2] :]
            support *= (self._scored_mask & (estimate.confidence > self._min_weights)).unsqueeze(1)
            neighbors = neighbors.update_confidence(weights, support)
        elif neighbors:
            neighbors = neighbors._replace(confidence=weights[neighbors.indices])
        outputs = scorers.score_leave_one_out(self.features, neighbors, self.n_shards)
        scores, self._neighbors, self._support = outputs
        return NoiseModel(scores, scorers.get_prior_weights(), self._scored_mask)
