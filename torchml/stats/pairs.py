"""Samples with pairwise supervision: pairs that are known to be similar or dissimilar."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Self

import torch
from torch import Tensor

from torchml.linalg import symmetrize
from torchml.stats.axes import compute_feature_stds, decompose_scatter, estimate_principal_subspace
from torchml.stats.outliers import subtract_median_
from torchml.stats.pair_graph import compute_pair_scatter
from torchml.stats.samples import LabeledSamples

# More random negative pairs score a metric more accurately and more slowly.
_MIN_RANDOM_PAIRS = 4000
# The rank of the between-class covariance estimated from pairs. Further axes are mostly noise.
_MAX_BETWEEN_RANK = 64


@dataclass(frozen=True)
class PairedSamples:
    """Roughly centered, distinct samples, and pairs of them.

    Attributes:
        features: Shape (n, n_features).
        similar: Sample indices of shape (2, n_similar).
        dissimilar: Sample indices of shape (2, n_dissimilar).
    """

    features: Tensor
    similar: Tensor
    dissimilar: Tensor

    @classmethod
    def from_pairs(cls, pairs: Tensor, is_similar: Tensor) -> Self:
        """Deduplicate `pairs` of shape (n_pairs, 2, n_features), and split them by `is_similar`."""
        features, indices = pairs.flatten(0, 1).unique(dim=0, return_inverse=True)
        features, indices = subtract_median_(features.double()), indices.view(-1, 2).mT
        return cls(features, indices[:, is_similar], indices[:, ~is_similar])

    @classmethod
    def sample_pairs(cls, data: LabeledSamples, n_pairs: int, seed: int) -> Self:
        """Draw `n_pairs` anchors with a positive, and `n_pairs` anchors with a negative."""
        n_samples, generator = len(data.features), torch.Generator().manual_seed(seed)
        sizes = data.counts[data.class_indices]
        starts = (data.counts.cumsum(0) - data.counts)[data.class_indices]
        uniform = torch.rand(4, n_pairs, generator=generator, dtype=torch.float64).to(sizes.device)
        eligible = (sizes > 1).nonzero()[:, 0]
        anchors = eligible[(uniform[0] * len(eligible)).long()]
        offsets = 1 + (uniform[1] * (sizes[anchors] - 1)).long()
        positives = starts[anchors] + (anchors - starts[anchors] + offsets) % sizes[anchors]
        similar = anchors, positives
        anchors = (uniform[2] * n_samples).long()
        offsets = sizes[anchors] + (uniform[3] * (n_samples - sizes[anchors])).long()
        negatives = (starts[anchors] + offsets) % n_samples
        indices, pairs = torch.stack([*similar, anchors, negatives]).unique(return_inverse=True)
        features = data.features if len(indices) == n_samples else data.features[indices]
        return cls(features, pairs[:2], pairs[2:])

    def add_random_negatives(self, seed: int) -> Self:
        """Create the dissimilar pairs by giving the similar pairs' anchors random partners."""
        (anchors, positives), generator = self.similar, torch.Generator().manual_seed(seed)
        n_partners = ceil(_MIN_RANDOM_PAIRS / len(anchors))
        indices = torch.randint(len(anchors), (n_partners * len(anchors),), generator=generator)
        pairs = torch.stack([anchors.repeat(n_partners), positives[indices.to(anchors.device)]])
        is_negative = (pairs[0] != pairs[1]) & (pairs[1] != positives.repeat(n_partners))
        return replace(self, dissimilar=pairs[:, is_negative])

    def drop_duplicates(self, *, per_class: bool) -> Self:
        """Return `self`, whose samples are distinct already."""
        return self

    def split(self, stride: int = 4) -> tuple[Self, Self]:
        """Hold out one sample in `stride`, and return the pairs without and with those samples."""
        masked = [(p, (p % stride == 0).any(0)) for p in (self.similar, self.dissimilar)]
        train = type(self)(self.features, *(pairs[:, ~is_holdout] for pairs, is_holdout in masked))
        return train, type(self)(self.features, *(pairs[:, mask] for pairs, mask in masked))

    def compute_differences(self, max_pairs: int | None = None) -> list[Tensor]:
        """Return the similar and the dissimilar pairs' differences, up to `max_pairs` of each."""
        groups = [self.similar, self.dissimilar]
        if max_pairs:
            groups = [pairs[:, :: pairs.shape[1] // max_pairs + 1] for pairs in groups]
        return [self.features[first] - self.features[second] for first, second in groups]

    def compute_scatter(self) -> Tensor:
        """Return the mean of δδᵀ over the similar pairs' differences δ."""
        return compute_pair_scatter(self.similar, self.features)

    def compute_dissimilar_scatter(self) -> Tensor:
        """Return the mean of δδᵀ over the dissimilar pairs' differences δ."""
        return compute_pair_scatter(self.dissimilar, self.features)

    def compute_between_factor(self) -> Tensor:
        """Return B, where BᵀB estimates the between-class covariance of the unknown classes.

        That equals the cross-covariance between the two samples of a similar pair.
        """
        first, second = (side - side.mean(0) for side in self.features[self.similar])
        stds = compute_feature_stds(self.features)
        basis = estimate_principal_subspace((first + second) / stds, _MAX_BETWEEN_RANK, seed=0)
        cross_covariance = (first / stds @ basis).mT @ (second / stds @ basis) / max(1, len(first))
        vectors, variances = decompose_scatter(symmetrize(cross_covariance))
        return (vectors * variances.sqrt()[:, None]) @ basis.mT * stds
