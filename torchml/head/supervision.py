"""Class labels and matching pairs, behind the one interface that the head's solver uses.

Both classes hold sample indices on the CPU, and no features. They have these members:

- `class_count`, `median_class_size`: The number and the size of the groups of matching samples.
- `effective_class_count`: How many large classes would estimate the covariance equally well.
- `folds`: The cross-validation splits. There are none if the dataset is too small.
- `compute_center(features)`: The weighted mean of `features` (n_samples, n_features).
- `compute_scatters(features)`: For centered features, the within-class covariance, a factor B
  (n_classes, n_features) of the between-class covariance BᵀB, and the mean query − match offset.
- `sample_batches()`: An infinite, deterministic sequence of training batches.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchml.checks.copies import find_first_occurrences
from torchml.head.principal_axes import create_generator
from torchml.head.retrieval_task import RetrievalTask
from torchml.linalg import precise_matmul
from torchml.stats.samples import reindex_classes

# More folds give a less noisy validation score, and each costs another fit.
FOLD_COUNT = 3
# With fewer classes or distinct queries, a fold holds out too few to rank hyperparameter values.
_MIN_VALIDATION_CLASSES, _MIN_VALIDATION_QUERIES = 12, 30
# From this many classes, one fold with twice the holdout samples is enough.
_SINGLE_FOLD_CLASSES = 150
# More samples give a less noisy score or gradient, at a quadratic cost.
_HOLDOUT_SIZE, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 600, 320, 640
# Fewer samples per class allow more classes, and give each query fewer positives.
_HOLDOUT_SAMPLES_PER_CLASS, _BATCH_SAMPLES_PER_CLASS = 8, 5
# The most samples or pairs that a fold trains on, which bounds the time on large datasets.
_MAX_FOLD_SIZE = 20_000
# More queries give a less noisy score or gradient, and more candidates give harder negatives.
_HOLDOUT_QUERIES, _BATCH_QUERIES, _HOLDOUT_CANDIDATES, _BATCH_CANDIDATES = 600, 256, 4000, 1024
# Many pairs may come from a few latent classes. A higher cap gives less shrinkage, and overfits.
_MAX_EFFECTIVE_CLASSES = 16


class ValidationFold(NamedTuple):
    """One cross-validation split.

    Attributes:
        train: The supervision to fit on.
        holdout: The task to score on.
        unseen_mask: The holdout queries that have no positive in `train`, of shape (n_queries,).
    """

    train: "Supervision"
    holdout: RetrievalTask
    unseen_mask: Tensor


def compute_weighted_mean(features: Tensor, weights: Tensor) -> Tensor:
    """Average `features` (n_samples, n_features) under `weights` (n_samples,).

    Chunks avoid a copy of `features`. Subtracting one sample keeps precision under a large offset.
    """
    weights = (weights / weights.sum()).to(features)[:, None]
    chunk_size = 2**20 // features.shape[1] + 1
    chunks = zip(features.split(chunk_size), weights.split(chunk_size), strict=True)
    return features[0] + sum((chunk - features[0]).mul_(weight).sum(0) for chunk, weight in chunks)


@dataclass
class ClassSupervision:
    """Labeled samples, sorted by class.

    Attributes:
        sample_indices: Shape (n_samples,).
        class_indices: Ascending and consecutive from 0, of shape (n_samples,).
        weights: Positive sample weights, of shape (n_samples,).
    """

    sample_indices: Tensor
    class_indices: Tensor
    weights: Tensor

    @classmethod
    def from_labels(cls, sample_indices: Tensor, labels: Tensor, weights: Tensor) -> Self:
        """Shuffle the classes and their samples, in an order independent of the label values."""
        shuffle = torch.randperm(len(labels), generator=create_generator())
        sort_keys = torch.randperm(len(labels), generator=create_generator(1))
        sort_keys, order = sort_keys[find_first_occurrences(labels)][shuffle].sort(stable=True)
        order, class_indices = shuffle[order], reindex_classes(sort_keys)
        return cls(sample_indices[order], class_indices, (weights[order] / weights.max()).float())

    def __post_init__(self) -> None:
        self.class_sizes = sizes = self.class_indices.bincount()
        self.class_count, self.median_class_size = len(sizes), float(sizes.median())
        self._class_starts = sizes.cumsum(0) - sizes
        # Kish's effective sample size over classes, where a class of size n counts (1 − 1/n)².
        counts = (1 - 1 / sizes).square()
        weights = self.class_indices.bincount(self.weights) / sizes
        sum_of_squares = counts.dot(weights.square()).clamp_min(1e-30)
        self.effective_class_count = float(counts.dot(weights).square() / sum_of_squares)

    @cached_property
    def folds(self) -> list[ValidationFold]:
        classes, folds = (self.class_sizes > 1).nonzero()[:, 0], []
        if len(classes) < _MIN_VALIDATION_CLASSES:
            return []
        is_single = len(classes) >= _SINGLE_FOLD_CLASSES
        positions = torch.arange(len(self.weights)) - self._class_starts[self.class_indices]
        subsample_mask = positions < max(_MAX_FOLD_SIZE // len(self.class_sizes), 20)
        for fold_index in range(1 if is_single else FOLD_COUNT):
            selected, size = classes[fold_index::FOLD_COUNT], _HOLDOUT_SIZE * (1 + is_single)
            holdout = self._create_task(selected, 0 * selected, size, _HOLDOUT_SAMPLES_PER_CLASS)
            holdout_classes = self.class_indices[torch.isin(self.sample_indices, holdout.queries)]
            mask = ~torch.isin(self.class_indices, holdout_classes) & subsample_mask
            mask &= mask.cumsum(0) <= _MAX_FOLD_SIZE
            class_indices = reindex_classes(self.class_indices[mask])
            train = type(self)(self.sample_indices[mask], class_indices, self.weights[mask])
            folds.append(ValidationFold(train, holdout, torch.ones_like(holdout.queries).bool()))
        return folds

    def compute_center(self, features: Tensor) -> Tensor:
        weights = torch.zeros(len(features)).index_copy_(0, self.sample_indices, self.weights)
        return compute_weighted_mean(features, weights)

    def compute_scatters(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        samples, classes = features[self.sample_indices], self.class_indices.to(features.device)
        weights = self.weights.to(features)[:, None]
        class_weights = self.class_indices.bincount(self.weights).to(features)[:, None]
        means = samples.new_zeros(len(class_weights), samples.shape[1])
        means.index_add_(0, classes, samples * weights).div_(class_weights)
        residuals = samples.sub_(means[classes]).mul_((weights / class_weights.sum()).sqrt())
        means *= (class_weights / class_weights.sum()).sqrt()
        return precise_matmul(residuals.mT, residuals), means, torch.zeros_like(means[0])

    def sample_batches(self) -> Iterator[RetrievalTask]:
        classes, generator = (self.class_sizes > 1).nonzero()[:, 0], create_generator()
        size = min(max(_BATCH_SAMPLES_PER_CLASS * len(classes), _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
        while True:
            selected = classes[torch.randperm(len(classes), generator=generator)[:size]]
            offsets = torch.randint(2**31, selected.shape, generator=generator)
            yield self._create_task(selected, offsets, size, _BATCH_SAMPLES_PER_CLASS)

    def _create_task(
        self, classes: Tensor, offsets: Tensor, max_samples: int, samples_per_class: int
    ) -> RetrievalTask:
        """Take consecutive samples of each of `classes`, from its offset, up to `max_samples`."""
        sizes = self.class_sizes[classes, None]
        positions = torch.arange(max(samples_per_class, max_samples // len(classes)))
        mask = (positions < sizes) & (sizes.clamp_max(len(positions)).cumsum(0) <= max_samples)
        indices = (self._class_starts[classes, None] + (offsets[:, None] + positions) % sizes)[mask]
        negative_mask = self.class_indices[indices, None] != self.class_indices[indices]
        weights, samples = self.weights[indices], self.sample_indices[indices]
        relevance = weights.where(~negative_mask, 0).fill_diagonal_(0)
        relevance *= (weights / relevance.sum(1))[:, None]
        return RetrievalTask.from_relevance(samples, samples, relevance, negative_mask)


@dataclass
class PairSupervision:
    """Distinct (query, match) pairs.

    Attributes:
        queries, matches: Sample indices, of shape (n_pairs,).
        weights: Positive pair weights, of shape (n_pairs,).
        candidates: The indices of all samples that a query may retrieve.
    """

    queries: Tensor
    matches: Tensor
    weights: Tensor
    candidates: Tensor

    @classmethod
    def from_pairs(cls, pairs: Tensor, weights: Tensor, n_samples: int) -> Self:
        """Read `pairs` (n_pairs, 2). Every sample is a candidate unless it is only a query."""
        candidate_mask = torch.ones(n_samples, dtype=torch.bool)
        candidate_mask[pairs[:, 0]] = False
        candidate_mask[pairs[:, 1]] = True
        # Duplicate pairs are merged, so that none is in both the train and the holdout split.
        keys, inverse = (pairs[:, 0] * n_samples + pairs[:, 1]).unique(return_inverse=True)
        weights = weights.new_zeros(len(keys)).scatter_reduce_(0, inverse, weights, "amax")
        weights = (weights / weights.max()).float()
        return cls(keys // n_samples, keys % n_samples, weights, candidate_mask.nonzero()[:, 0])

    def __post_init__(self) -> None:
        # Pairs with the same match form a group, which is treated as a class.
        _, self._group_indices, sizes = self.matches.unique(return_inverse=True, return_counts=True)
        self.class_count, self.median_class_size = len(sizes), float(sizes.median()) + 1
        self.effective_class_count = min(len(self.queries) / 4, len(sizes), _MAX_EFFECTIVE_CLASSES)

    @cached_property
    def folds(self) -> list[ValidationFold]:
        generator, folds = create_generator(), []
        queries = _sample_values(self.queries.unique(), FOLD_COUNT * _HOLDOUT_QUERIES, generator)
        for fold_index in range(FOLD_COUNT if len(queries) >= _MIN_VALIDATION_QUERIES else 0):
            distractors = _sample_values(self.candidates, _HOLDOUT_CANDIDATES, generator)
            holdout = self._create_task(queries[fold_index::FOLD_COUNT], distractors)
            holdout_mask = torch.isin(self.queries, holdout.queries)
            # A held-out pair (a, b) may also be listed as (b, a).
            reverse_mask = torch.isin(self.queries, self.matches[holdout_mask])
            holdout_mask |= reverse_mask & torch.isin(self.matches, holdout.queries)
            indices = _sample_values((~holdout_mask).nonzero()[:, 0], _MAX_FOLD_SIZE, generator)
            if not len(indices):
                return []
            columns = self.queries[indices], self.matches[indices], self.weights[indices]
            train = type(self)(*columns, self.candidates)
            seen_queries = self.queries[torch.isin(self.matches, train.matches)]
            folds.append(ValidationFold(train, holdout, ~torch.isin(holdout.queries, seen_queries)))
        return folds

    def compute_center(self, features: Tensor) -> Tensor:
        """Compute the midpoint of the queries' mean and the candidates' mean."""
        weights = self.queries.bincount(self.weights / self.weights.sum(), len(features))
        weights[self.candidates] += 1 / len(self.candidates)
        return compute_weighted_mean(features, weights)

    def compute_scatters(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weights = (self.weights / self.weights.sum()).to(features)[:, None]
        queries, matches = features[self.queries], features[self.matches]
        groups, n_groups = self._group_indices.to(features.device), self.class_count
        group_weights = weights.new_zeros(n_groups, 1).index_add_(0, groups, weights)
        group_sums = features.new_zeros(n_groups, features.shape[1])
        group_sums.index_add_(0, groups, (queries + matches).mul_(weights / 2))
        differences = queries.sub_(matches)
        query_offset = (weights * differences).sum(0)
        differences.sub_(query_offset).mul_((weights / 2).sqrt())
        within = precise_matmul(differences.mT, differences)
        return within, group_sums / group_weights.sqrt(), query_offset

    def sample_batches(self) -> Iterator[RetrievalTask]:
        unique_queries, generator = self.queries.unique(), create_generator()
        while True:
            queries = _sample_values(unique_queries, _BATCH_QUERIES, generator)
            distractors = _sample_values(self.candidates, _BATCH_CANDIDATES, generator)
            yield self._create_task(queries, distractors)

    def _create_task(self, queries: Tensor, distractors: Tensor) -> RetrievalTask:
        """The candidates are all matches of `queries`, and `distractors`."""
        queries = queries.sort().values
        pair_mask = torch.isin(self.queries, queries)
        candidates = torch.cat([self.matches[pair_mask], distractors]).unique()
        query_indices = torch.searchsorted(queries, self.queries[pair_mask])
        match_indices = torch.searchsorted(candidates, self.matches[pair_mask])
        relevance = torch.zeros(len(queries), len(candidates))
        relevance[query_indices, match_indices] = self.weights[pair_mask]
        negative_mask = (relevance == 0) & (queries[:, None] != candidates)
        return RetrievalTask.from_relevance(queries, candidates, relevance, negative_mask)


Supervision = ClassSupervision | PairSupervision


def _sample_values(values: Tensor, max_count: int, generator: torch.Generator) -> Tensor:
    return values[torch.randperm(len(values), generator=generator)[:max_count]]
