"""Multi-task hyperparameter selection, from held-out samples and task similarity."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchml.search.voting import predict_knn_classes
from torchml.solvers import holdout
from torchml.solvers.solution import StoppingCriteria
from torchml.stats import MultiTaskSamples, TaskIndices

# The limits on held-out samples and on tasks per fold. More reduce the variance, and cost time.
_MAX_QUERIES, _MAX_FOLD_TASKS = 500, 16
# The coupling of the task weights increases with the tasks' similarity. A weak coupling lets
# identical tasks overfit separately, and a strong one prevents task-specific dimensions.
_MIN_COUPLING, _COUPLING_SCALE, _MAX_SIMILARITY = 10, 30, 0.95


def count_holdout_errors(data: MultiTaskSamples) -> tuple[int, int]:
    """Count held-out 3-NN errors in the span of the class means, and in all dimensions.

    If the first count is far lower, the other dimensions are noise. Target neighbors that were
    selected in them would make them appear informative, and no penalty would remove them.
    """
    errors = [0, 0]
    for task in data.drop_duplicates(per_class=False).gather_scoring_tasks():
        holdout_mask = torch.zeros_like(task.class_indices, dtype=torch.bool)
        holdout_mask[1 :: max(4, len(holdout_mask) // _MAX_QUERIES)] = True
        holdout_mask &= task.counts[task.class_indices] > 1
        if not holdout_mask.any():
            continue
        train = task.select_samples(~holdout_mask)
        class_mean_span = task.features @ train.compute_between_factor().mT
        for index, z in enumerate((class_mean_span, task.features)):
            queries, gallery, k = z[holdout_mask], z[~holdout_mask], min(3, len(train.features))
            predictions = predict_knn_classes(queries, gallery, train.class_indices, k)
            errors[index] += int((predictions != task.class_indices[holdout_mask]).sum())
    return errors[0], errors[1]


def select_weight(
    fit: Callable[..., Any], whitened: MultiTaskSamples, stop: StoppingCriteria, seed: int
) -> float:
    """Select the weight of the learned metrics against the initial one, by k-NN over all tasks.

    Args:
        fit: Maps samples and stopping criteria to a function from a blend weight to a solution.
        whitened: The whitened samples and their tasks.
        stop: The stopping criteria of the final fit.
        seed: Seeds the subsampling.

    Returns:
        One of `holdout.BLEND_WEIGHTS`.
    """
    data = whitened.drop_duplicates(per_class=False)
    order = torch.randperm(len(data.features), generator=torch.Generator().manual_seed(seed))
    data = data.select_samples(order.to(data.features.device) < holdout.MAX_FOLD_SAMPLES)
    single_class = torch.zeros_like(data.features[:, 0], dtype=torch.int64)
    masks = list(holdout.iter_holdout_masks(data.features, single_class))

    def is_trainable(task: TaskIndices) -> bool:
        fold_counts = (task.class_indices[~mask[task.indices]].bincount() for mask in masks)
        return all(counts.count_nonzero() > 1 and counts.max() > 1 for counts in fold_counts)

    tasks = list(filter(is_trainable, data.tasks))
    tasks = tasks[:: len(tasks) // _MAX_FOLD_TASKS + 1]
    source_tasks = tasks if len(whitened.source_tasks) > 1 else data.source_tasks
    data = MultiTaskSamples(data.features, tasks, source_tasks)

    def score_fold(holdout_mask: Tensor) -> Tensor:
        blend = fit(data.select_samples(~holdout_mask), holdout.relax_stopping(stop))
        # A sample's errors are correlated across tasks, so their mean is one observation.
        totals = data.features.new_zeros(len(holdout.BLEND_WEIGHTS), len(holdout_mask)).float()
        counts = torch.zeros_like(holdout_mask).int()
        for total, weight in zip(totals, holdout.BLEND_WEIGHTS, strict=True):
            factors = blend(weight).get_task_components()
            for (indices, classes), factor in zip(tasks, factors, strict=True):
                if (query_mask := holdout_mask[indices]).any():
                    z = data.features[indices] @ factor.mT
                    total[indices[query_mask]] += holdout.score_holdout(z, classes, query_mask)
                    counts[indices[query_mask]] += 1
        return (totals * len(totals) / counts)[:, counts > 0]

    folds, default_index = map(score_fold, masks if tasks else []), holdout.LEARNED_METRIC_INDEX
    return holdout.select_blend_weight(folds, default_index, no_fold_index=default_index)


def estimate_task_coupling(data: MultiTaskSamples, directions: Tensor) -> float:
    """Return the strength, in pseudo-samples, of the penalty on differences between task weights.

    It increases with the mean cosine similarity of the tasks' between-class covariance matrices,
    computed along `directions`, of shape (rank, n_features).
    """
    features, n_tasks = data.features @ directions.mT, len(data.tasks)
    between_factors = (
        task.gather_samples(features).compute_between_factor() for task in data.tasks
    )
    total = torch.stack([normalize((x.mT @ x).flatten(), dim=0) for x in between_factors]).sum(0)
    mean_cosine = (float(total.square().sum()) - n_tasks) / max(1, n_tasks * (n_tasks - 1))
    similarity = min(max(mean_cosine, 0), _MAX_SIMILARITY)
    return _MIN_COUPLING + _COUPLING_SCALE * (similarity / (1 - similarity)) ** 2
