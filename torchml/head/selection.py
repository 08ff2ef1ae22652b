"""Fit a head's linear map phase by phase, selecting each phase's level by cross-validation.

A level is the integer hyperparameter of one phase of `MetricFit`.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import log2

import torch
from torch import Tensor

from torchml.head.metric_fit import MetricFit, Phase
from torchml.head.retrieval_task import RetrievalTask
from torchml.head.supervision import ClassSupervision, Supervision
from torchml.linalg import matmul, precise_matmul

# To replace the default, a level must gain this much average precision plus this many standard
# errors. Lower values select noise, and higher ones keep a default that does not suit the data.
_MIN_GAIN, _STANDARD_ERRORS = 0.002, 2
# Fewer holdout queries give too noisy a comparison with cosine similarity.
_MIN_COMPARISON_QUERIES = 30
# From this many classes, SGD usually improves unseen classes too.
_SGD_CLASS_COUNT = 64
# If validation selects more SGD than the default, the full fit uses at least this level, which is
# 16 steps.
_MIN_USEFUL_SGD_LEVEL = 3


def fit_components(
    features: Tensor, supervision: Supervision, ambient_dim: float
) -> tuple[Tensor, Tensor]:
    """Run the four phases of `MetricFit`, which takes the same arguments.

    Returns:
        The linear map L of shape (n_features, n_features), with its outputs ordered by variance,
        and the average precision of each holdout query of `supervision.folds`.
    """
    full_fit, folds = MetricFit(features, supervision, ambient_dim), supervision.folds
    fold_fits = [MetricFit(features, fold.train, ambient_dim) for fold in folds]
    tasks = [fold.holdout.to(features.device) for fold in folds]

    def score_fold(task: RetrievalTask, components: Tensor) -> Tensor:
        return task.score_embeddings(lambda indices: matmul(features[indices], components.mT))

    def score_level(phases: Sequence[Phase], level: int) -> Tensor:
        return torch.cat(list(map(score_fold, tasks, (phase(level) for phase in phases))))

    if folds:
        unseen_mask = torch.cat([fold.unseen_mask for fold in folds])
        baseline = torch.cat([task.score_embeddings(features.__getitem__) for task in tasks])
    # The default SGD level is 1 at `_SGD_CLASS_COUNT` classes, and 1 higher for each doubling.
    sgd_level = int(log2(2 * supervision.effective_class_count / _SGD_CLASS_COUNT + 1e-3))
    precisions = torch.empty(0)
    for prepare_phase, levels, default_level in [
        (MetricFit.prepare_whitening, range(-4, 3), 0),
        (MetricFit.prepare_between_class_scaling, range(-2, 2), 0),
        (MetricFit.prepare_sgd, range(6), min(max(sgd_level, 0), 4)),
        (MetricFit.prepare_rank_reduction, range(5), 0),
    ]:
        level = default_level
        if folds:
            phases = [cache(prepare_phase(fit)) for fit in fold_fits]
            score = cache(partial(score_level, phases))
            level = _select_level(score, levels, default_level, baseline, unseen_mask)
            precisions = score(level)
            for fit, phase in zip(fold_fits, phases, strict=True):
                fit.components = phase(level)
        # The full fit has more classes than a fold, so it takes more steps before it overfits.
        is_sgd = prepare_phase is MetricFit.prepare_sgd
        if is_sgd and isinstance(supervision, ClassSupervision) and level > default_level:
            level = max(level + 1, _MIN_USEFUL_SGD_LEVEL)
        full_fit.components = prepare_phase(full_fit)(level)
    axes = full_fit.compute_output_axes(features.shape[1])
    return precise_matmul(axes, full_fit.components), precisions


def estimate_max_gain(differences: Tensor) -> float:
    """Return the mean of per-query score `differences` plus one standard error.

    It is negative only for a loss that sampling noise does not explain, and 0 for too few queries.
    """
    is_reliable = len(differences) >= _MIN_COMPARISON_QUERIES
    return float(differences.mean()) + compute_standard_error(differences) if is_reliable else 0


def compute_standard_error(values: Tensor) -> float:
    """Compute the standard error of the mean of `values`, of shape (n,)."""
    return float(values.std()) / len(values) ** 0.5


def _select_level(
    score: Callable[[int], Tensor], levels: range, default: int, cosine: Tensor, unseen_mask: Tensor
) -> int:
    """Hill-climb from the `default` level, and select the best lower confidence bound of the gain.

    `score(level)` and `cosine` are the holdout queries' average precisions. No gain on seen matches
    may put the queries in `unseen_mask` below cosine similarity.
    """

    def compare_with_cosine(level: int) -> float:
        return estimate_max_gain((score(level) - cosine)[unseen_mask])

    while compare_with_cosine(default) < 0 and default - 1 in levels:
        default -= 1
    gain_bounds, min_unseen_gain = {default: _MIN_GAIN}, min(0, compare_with_cosine(default))
    for direction in (1, -1):
        level, previous_gain = default + direction, 0.0
        while level in levels:
            differences = score(level) - score(default)
            gain = float(differences.mean())
            if gain <= previous_gain or compare_with_cosine(level) < min_unseen_gain:
                break
            gain_bounds[level] = gain - _STANDARD_ERRORS * compute_standard_error(differences)
            level, previous_gain = level + direction, gain
        if previous_gain:
            break
    return max(gain_bounds, key=gain_bounds.__getitem__)
