"""Samples with class labels or continuous targets, and their means and scatters."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from torchml.checks.copies import find_first_occurrences, hash_samples, originals
from torchml.linalg import precise_matmul
from torchml.stats.axes import replace_zero_scales
from torchml.stats.outliers import (
    estimate_median,
    find_outliers,
    mask_minority_outliers,
    subtract_median_,
)

# A lower bound on weights, so that a class whose labels are all rejected still has a mean.
_MIN_WEIGHT = 1e-6
# A subsample keeps this many samples per class. A higher value keeps fewer classes.
_MIN_CLASS_SUBSAMPLE = 15

DeduplicationMode = Literal["exact", "close"]


class WeightedClasses(NamedTuple):
    """The classes and weights of samples in any order.

    Attributes:
        class_indices: Contiguous class indices from 0, of shape (n,).
        weights: Positive float64 weights of shape (n,).
        masses: Each class's total weight, of shape (n_classes,).
    """

    class_indices: Tensor
    weights: Tensor
    masses: Tensor

    @classmethod
    def from_labels(cls, class_indices: Tensor, weights: Tensor | None = None) -> Self:
        """Sum the `weights`, which default to 1, by class."""
        weights = (torch.ones_like(class_indices) if weights is None else weights).double()
        weights = weights.clamp_min(_MIN_WEIGHT)
        masses = weights.new_zeros(int(class_indices.max()) + 1)
        return cls(class_indices, weights, masses.index_add_(0, class_indices, weights))

    @property
    def dof(self) -> float:
        """The within-class degrees of freedom for reliability weights, which is at least 1."""
        fractions = self.weights / self.masses.index_select(0, self.class_indices)
        return max(1, float(self.masses.sum() - self.weights.dot(fractions)))

    def compute_remaining_masses(self) -> Tensor:
        """Return the total weight of the other samples in each sample's class, of shape (n,)."""
        return (self.masses[self.class_indices] - self.weights).clamp_min(_MIN_WEIGHT)

    def compute_means(self, features: Tensor) -> Tensor:
        """Map `features` of shape (n, dim) to class means of shape (n_classes, dim)."""
        sums = features.new_zeros(len(self.masses), features.shape[1])
        sums.index_add_(0, self.class_indices, features * self.weights.to(features.dtype)[:, None])
        return sums.div_(self.masses[:, None])

    def compute_covariance(self, features: Tensor) -> Tensor:
        """Return the pooled within-class covariance, of shape (dim, dim), in float64."""
        residuals = self.compute_means(features).index_select(0, self.class_indices).sub_(features)
        residuals *= self.weights.sqrt().to(features.dtype)[:, None]
        return precise_matmul(residuals.mT, residuals).double() / self.dof

    def compute_between_factor(self, features: Tensor) -> Tensor:
        """Return B of shape (n_classes, dim), where BᵀB is the covariance of the class means."""
        means = self.compute_means(features)
        fractions = (self.masses / self.masses.sum()).to(features.dtype)
        return (means - fractions @ means) * fractions.sqrt()[:, None]


@dataclass(frozen=True)
class LabeledSamples:
    """Roughly centered samples, sorted by class.

    Attributes:
        features: Shape (n, n_features).
        class_indices: Ascending, contiguous class indices from 0, of shape (n,).
        weights: Frequency weights of shape (n,), or None if all are 1.
    """

    features: Tensor
    class_indices: Tensor
    weights: Tensor | None = None

    @classmethod
    def from_unsorted(
        cls, features: Tensor, class_indices: Tensor, weights: Tensor | None = None
    ) -> Self:
        """Make a sorted, centered float64 copy of samples in any order."""
        class_indices, order = class_indices.sort(stable=True)
        weights = None if weights is None else weights[order]
        return cls(subtract_median_(features[order].double()), class_indices, weights)

    @property
    def labels(self) -> Tensor:
        """The class indices, under the name that regression samples have for their targets."""
        return self.class_indices

    @cached_property
    def counts(self) -> Tensor:
        """The number of samples in each class."""
        return self.class_indices.bincount()

    @cached_property
    def statistics(self) -> WeightedClasses:
        """The class indices, the sample weights, and each class's total weight."""
        return WeightedClasses.from_labels(self.class_indices, self.weights)

    @property
    def dof(self) -> float:
        """The within-class degrees of freedom for frequency weights, or 1 if there are none."""
        masses = self.statistics.masses
        return float(masses.sum() - (masses / self.counts).clamp_max(1).sum()) or 1.0

    def drop_outliers(self) -> Self:
        """Drop the gross outliers, unless they are the majority of their class."""
        outlier_mask = mask_minority_outliers(find_outliers(self.features), self.class_indices)
        return self.select_samples(~outlier_mask)

    def drop_duplicates(self, *, per_class: bool) -> Self:
        """Keep each distinct sample once, or once per class that has it, and drop the weights."""
        mask = mask_first_occurrences(originals(self.features), self.class_indices, per_class)
        return (self if self.weights is None else replace(self, weights=None)).select_samples(mask)

    def select_samples(self, mask: Tensor) -> Self:
        """Keep the samples in the boolean `mask`, and reindex the remaining classes."""
        if mask.all():
            return self
        weights = None if self.weights is None else self.weights[mask]
        return type(self)(self.features[mask], reindex_classes(self.class_indices[mask]), weights)

    def apply_components(self, components: Tensor) -> Self:
        """Map each sample x to Lx, for `components` L of shape (rank, n_features)."""
        return replace(self, features=self.features @ components.mT)

    def sample(self, size: int, seed: int) -> Self:
        """Draw about `size` samples, from fewer classes if the classes would become too small."""
        if len(self.features) <= size:
            return self
        generator = torch.Generator().manual_seed(seed)
        sample_keys = torch.rand(len(self.features), generator=generator).to(self.counts.device)
        order = torch.rand(len(self.counts), generator=generator).to(self.counts.device).argsort()
        min_class_size = min(_MIN_CLASS_SUBSAMPLE, size // 10)
        keep_probs = (min_class_size / self.counts).clamp(size / len(self.features), 1)
        class_sizes = (keep_probs * self.counts)[order]
        # Rare classes add samples, and whole classes are dropped only if they add over 25%.
        keep_probs[order[class_sizes.cumsum(0) - class_sizes > 1.25 * size]] = 0
        return self.select_samples(sample_keys < keep_probs[self.class_indices])

    def compute_means(self) -> Tensor:
        """Return the class means, of shape (n_classes, n_features)."""
        return self.statistics.compute_means(self.features)

    def compute_scatter(self) -> Tensor:
        """Return the scatter of same-class differences, which is twice the pooled covariance."""
        scale = 2 * self.statistics.dof / self.dof
        return self.statistics.compute_covariance(self.features) * scale

    def compute_between_factor(self) -> Tensor:
        """Return B of shape (n_classes, n_features), where BᵀB is the between-class covariance."""
        return self.statistics.compute_between_factor(self.features)

    def compute_dissimilar_scatter(self) -> Tensor:
        """Return the mean of δδᵀ over the differences δ between samples of different classes."""
        _, weights, masses = self.statistics
        pair_counts = (weights * (masses.sum() - masses)[self.class_indices])[:, None]
        within = self.compute_means()[self.class_indices].sub_(self.features)
        within *= pair_counts.sqrt()
        between = masses.sum() * self.compute_between_factor()
        return (within.mT @ within + between.mT @ between) * (2 / pair_counts.sum().clamp_min(1))


def merge_duplicates(
    features: Tensor, labels: Tensor, weights: Tensor | None, mode: DeduplicationMode
) -> tuple[Tensor, Tensor]:
    """Merge the duplicates that share a label into one weighted sample.

    The result's order depends only on the values, so a duplicate and a weight of 2 are identical.

    Args:
        features: Shape (n, n_features).
        labels: Class indices from 0, of shape (n,).
        weights: Shape (n,), or None if all are 1.
        mode: "close" also merges samples that differ by rounding, and is several times slower.

    Returns:
        The indices of the distinct samples with a positive weight, and their total weights.
    """
    hashes = hash_samples(features)
    sources = originals(features) if mode == "close" else find_first_occurrences(hashes)
    sources = find_first_occurrences(sources * len(features) + labels)
    weights = torch.ones_like(sources).double() if weights is None else weights
    totals = torch.zeros_like(weights).index_add_(0, sources, weights)
    order = hashes.argsort(stable=True)
    indices = order[totals[order] > 0]
    return indices, totals[indices]


def mask_first_occurrences(sources: Tensor, class_indices: Tensor, per_class: bool) -> Tensor:
    """Mask the first sample with each value of `sources`, overall or within each class."""
    keys = sources * len(class_indices) + class_indices if per_class else sources
    return find_first_occurrences(keys) == torch.arange(len(keys), device=keys.device)


def reindex_classes(class_indices: Tensor) -> Tensor:
    """Make ascending `class_indices` contiguous from 0."""
    return class_indices.unique_consecutive(return_inverse=True)[1]


@dataclass(frozen=True)
class RegressionSamples:
    """Roughly centered regression samples, with the interface of `LabeledSamples` for one class.

    Attributes:
        features: Shape (n, n_features).
        labels: The targets, of shape (n, n_targets).
        weights: Frequency weights of shape (n,), or None if all are 1.
    """

    features: Tensor
    labels: Tensor
    weights: Tensor | None = None

    @property
    def class_indices(self) -> Tensor:
        """Zeros of shape (n,)."""
        return torch.zeros(len(self.features), dtype=torch.int64, device=self.features.device)

    def drop_outliers(self) -> Self:
        """Drop the samples with grossly outlying features or targets, and standardize the rest."""
        target_mask = find_outliers(self.labels - estimate_median(self.labels))
        outlier_mask = find_outliers(self.features) | target_mask
        return self.select_samples(~outlier_mask).standardize_targets()

    def standardize_targets(self) -> Self:
        """Center the targets, and scale them to equal variances that sum to 1."""
        targets = self.labels - self.labels.mean(0)
        # The squares of tiny targets would underflow.
        targets /= replace_zero_scales(targets.abs().amax(0))
        norms = replace_zero_scales(targets.norm(dim=0))
        return replace(self, labels=targets / (norms * (targets.shape[1] / len(targets)) ** 0.5))

    def drop_duplicates(self, *, per_class: bool) -> Self:
        """Keep the first occurrence of each distinct sample."""
        mask = mask_first_occurrences(originals(self.features), self.class_indices, per_class)
        return self.select_samples(mask)

    def select_samples(self, mask: Tensor) -> Self:
        """Keep the samples in the boolean `mask`."""
        weights = None if self.weights is None else self.weights[mask]
        return type(self)(self.features[mask], self.labels[mask], weights)

    def apply_components(self, components: Tensor) -> Self:
        """Map each sample x to Lx, for `components` L of shape (rank, n_features)."""
        return replace(self, features=self.features @ components.mT)

    def sample(self, size: int, seed: int) -> Self:
        """Draw at most `size` samples, in their original order."""
        if len(self.features) <= size:
            return self
        ranks = torch.randperm(len(self.features), generator=torch.Generator().manual_seed(seed))
        return self.select_samples((ranks < size).to(self.features.device))

    def compute_between_factor(self) -> Tensor:
        """Return the targets' covariances with the features, of shape (n_targets, n_features)."""
        return (self.labels - self.labels.mean(0)).mT @ self.features / len(self.features)
