"""Samples that are labeled for several tasks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchml.checks.copies import originals
from torchml.stats.outliers import find_outliers, mask_minority_outliers
from torchml.stats.samples import LabeledSamples, mask_first_occurrences, reindex_classes

# Hyperparameters are scored on at most this many tasks. More would be more reliable and slower.
_MAX_SCORED_TASKS = 8


class TaskIndices(NamedTuple):
    """One task's labels.

    Attributes:
        indices: The labeled samples, sorted by class, of shape (n_labeled,).
        class_indices: Their contiguous class indices from 0.
    """

    indices: Tensor
    class_indices: Tensor

    @classmethod
    def from_unsorted(cls, indices: Tensor, class_indices: Tensor) -> Self:
        """Sort the labeled samples by class."""
        class_indices, order = class_indices.sort(stable=True)
        return cls(indices[order], class_indices)

    def gather_samples(self, features: Tensor) -> LabeledSamples:
        """Gather the task's samples from `features` of shape (n, n_features)."""
        return LabeledSamples(features.index_select(0, self.indices), self.class_indices)


@dataclass(frozen=True)
class MultiTaskSamples:
    """Roughly centered samples and their tasks, with the interface of `LabeledSamples`.

    Attributes:
        features: Shape (n, n_features).
        tasks: The tasks to fit.
        source_tasks: The tasks that the scatters and the initialization come from. They equal
            `tasks`, except that one-vs-all tasks are replaced by their multiclass source.
    """

    features: Tensor
    tasks: list[TaskIndices]
    source_tasks: list[TaskIndices]

    @property
    def dof(self) -> float:
        """The effective degrees of freedom of the pooled scatter, which is at least 1."""
        n_labels = sum(len(task.indices) for task in self.source_tasks)
        n_classes = sum(int(task.class_indices[-1]) + 1 for task in self.source_tasks)
        return max(1, (1 - n_classes / n_labels) * len(self.features))

    def drop_outliers(self) -> Self:
        """Drop the gross outliers, unless they are the majority of a class."""
        outlier_mask = find_outliers(self.features)
        for indices, class_indices in self.source_tasks if outlier_mask.any() else []:
            outlier_mask[indices] = mask_minority_outliers(outlier_mask[indices], class_indices)
        return self.select_samples(~outlier_mask)

    def select_samples(self, mask: Tensor) -> Self:
        """Keep the samples in the boolean `mask`, in every task."""
        indices, inverse = mask.nonzero()[:, 0], mask.cumsum(0) - 1
        return self._reindex_samples(indices, inverse, lambda task: mask[task.indices])

    def drop_duplicates(self, *, per_class: bool) -> Self:
        """Merge duplicates into one sample that keeps their labels for every task."""
        indices, inverse = originals(self.features).unique(return_inverse=True)

        def mask_labels(task: TaskIndices) -> Tensor:
            return mask_first_occurrences(inverse[task.indices], task.class_indices, per_class)

        return self._reindex_samples(indices, inverse, mask_labels)

    def gather_scoring_tasks(self) -> list[LabeledSamples]:
        """Gather the samples of a few evenly spaced tasks, to score hyperparameters on."""
        step = len(self.source_tasks) // _MAX_SCORED_TASKS + 1
        return [task.gather_samples(self.features) for task in self.source_tasks[::step]]

    def compute_scatter(self) -> Tensor:
        """Pool the scatter of same-class differences over the tasks, with one Gram product."""
        indices = torch.cat([task.indices for task in self.source_tasks])
        tasks = (task.gather_samples(self.features) for task in self.source_tasks)
        means = torch.cat([t.compute_means() * t.statistics.masses.sqrt()[:, None] for t in tasks])
        gram = (self.features.mT * indices.bincount(minlength=len(self.features))) @ self.features
        return (gram - means.mT @ means) * (2 / max(1, len(indices) - len(means)))

    def compute_between_factor(self) -> Tensor:
        """Return B, where BᵀB is the between-class covariance averaged over the tasks."""
        tasks = (task.gather_samples(self.features) for task in self.source_tasks)
        factors = [task.compute_between_factor() for task in tasks]
        return torch.cat(factors) / len(factors) ** 0.5

    def _reindex_samples(
        self, indices: Tensor, inverse: Tensor, get_label_mask: Callable[[TaskIndices], Tensor]
    ) -> Self:
        """Keep the samples at `indices`. `inverse` maps each old index to its new one."""
        if len(indices) == len(self.features):
            return self

        def reindex_task(task: TaskIndices) -> TaskIndices:
            mask = get_label_mask(task)
            class_indices = reindex_classes(task.class_indices[mask])
            return TaskIndices(inverse[task.indices[mask]], class_indices)

        tasks = (list(map(reindex_task, group)) for group in (self.tasks, self.source_tasks))
        return type(self)(self.features[indices], *tasks)
