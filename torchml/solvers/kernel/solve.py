"""The entry points of the NCA and MLKR solvers, which select the initial metric L₀.

Both minimize a loss plus α·‖L − L₀‖²/‖L₀‖², and return components of shape (rank, n_features).
`stop.tol` bounds the relative decrease of the objective per step.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from torchml.solvers import holdout
from torchml.solvers.initialization import compute_ridge_whitening, select_subspace
from torchml.solvers.kernel.losses import ClassificationLoss, KernelLoss, RegressionLoss
from torchml.solvers.kernel.objective import KernelObjective
from torchml.solvers.solution import Solution, SolverConfig, StoppingCriteria
from torchml.stats import LabeledSamples, RegressionSamples, compute_feature_stds, select_shrinkage

# The subsample sizes of a regularized fit. Its time is proportional to their product.
_MAX_QUERIES, _MAX_GALLERY_SIZE = 5000, 15_000
# α="auto" is this times rank/n_samples, for MLKR with targets of variance 1. A lower value reduces
# the bandwidth and overfits, and a higher one keeps L at L₀.
_NCA_PRIOR_STRENGTH, _MLKR_PRIOR_STRENGTH = 6, 1
# Added to the probability of a correct prediction before the logarithm.
# A lower floor gives mislabeled samples larger gradients, and a higher one ignores hard samples.
_PROBABILITY_FLOOR = 0.05
# The ridge of the initial whitening for α = 0. A lower one needs fewer steps, but amplifies noise.
# MLKR's local minima differ by several percent, so it restarts from each of its ridges.
_NCA_RIDGE, _MLKR_RIDGES = 0.4, (5, 0.5)
# With fewer samples, NCA's local minima differ more and a second run without warm-up is affordable.
_MAX_SAMPLES_FOR_RESTART = 1000
# The subsample size for selecting MLKR's L₀. More samples reduce the variance, and cost time.
_MAX_INITIALIZATION_SAMPLES = 1500


def solve_nca(data: LabeledSamples, config: SolverConfig, stop: StoppingCriteria) -> Solution:
    """Minimize `functional.nca_objective` on `data`, with a probability floor unless α is 0.

    L₀ and the norm are defined in the coordinates of the shrunk whitening.
    """
    if config.alpha == 0:
        return _fit_published_nca(data, config.rank, stop)
    data = data.sample(_MAX_GALLERY_SIZE, config.seed).drop_outliers()
    basis = select_shrinkage(data, "auto", config.seed).get_basis()
    fit, whitened = partial(fit_whitened, config), data.apply_components(basis)
    return holdout.fit_with_cross_validation(fit, whitened, config, stop).compose_with(basis)


def solve_mlkr(data: RegressionSamples, config: SolverConfig, stop: StoppingCriteria) -> Solution:
    """Minimize `functional.mlkr_objective` on `data`, from the standardized or raw features."""
    if config.alpha == 0:
        loss, solutions = RegressionLoss(data.labels.float(), data.weights), []
        for basis in (compute_ridge_whitening(data, config.rank, ridge) for ridge in _MLKR_RIDGES):
            objective = KernelObjective(loss, data.features @ basis.mT, config.rank)
            # Without the penalty, the error keeps decreasing slowly for hundreds of steps.
            solution = objective.minimize(replace(stop, tol=stop.tol / 30))
            solutions.append(solution.compose_with(basis))
        return min(solutions, key=lambda solution: solution.value)
    data = data.sample(_MAX_GALLERY_SIZE, config.seed).drop_outliers()
    basis = _select_feature_scaling(data, config.seed)
    fit, whitened = partial(fit_whitened, config), data.apply_components(basis)
    # A few extreme targets can distort the metric, so the default is the initial metric.
    indices = holdout.INITIAL_METRIC_INDEX, holdout.CONSERVATIVE_INDEX
    solution = holdout.fit_with_cross_validation(fit, whitened, config, stop, *indices)
    return solution.compose_with(basis)


def fit_whitened(
    config: SolverConfig,
    data: LabeledSamples | RegressionSamples,
    stop: StoppingCriteria,
    max_queries: int = _MAX_QUERIES,
) -> Solution:
    """Run the regularized NCA or MLKR fit on whitened `data`, with at most `max_queries`."""
    loss: KernelLoss
    if isinstance(data, LabeledSamples):
        loss = ClassificationLoss(data.class_indices, data.weights, _PROBABILITY_FLOOR, max_queries)
    else:
        loss = RegressionLoss(data.labels.float(), data.weights, max_queries)
    subspace, alpha = select_subspace(data, config.rank), config.alpha
    if alpha == "auto":
        strength = _NCA_PRIOR_STRENGTH if isinstance(data, LabeledSamples) else _MLKR_PRIOR_STRENGTH
        alpha = strength * len(subspace[: config.rank]) / min(len(data.features), max_queries)
    objective = KernelObjective(loss, data.features @ subspace.mT, config.rank, alpha)
    return objective.minimize(stop).compose_with(subspace)


def _fit_published_nca(data: LabeledSamples, rank: int | None, stop: StoppingCriteria) -> Solution:
    basis = compute_ridge_whitening(data, rank, _NCA_RIDGE)
    loss = ClassificationLoss(data.class_indices, data.weights, None)
    # The logarithmic loss has fewer local minima, so it serves as the warm-up.
    log_loss = ClassificationLoss(data.class_indices, data.weights, _PROBABILITY_FLOOR)
    # Near convergence, the loss decreases slowly, by one sample at a time.
    x, stop = data.features @ basis.mT, replace(stop, tol=5 * stop.tol)
    warmups = (log_loss, loss) if len(x) < _MAX_SAMPLES_FOR_RESTART else (log_loss,)
    objectives = (KernelObjective(warmup_loss, x, rank) for warmup_loss in warmups)
    runs = (objective.minimize_after_warmup(loss, stop) for objective in objectives)
    return min(runs, key=lambda solution: solution.value).compose_with(basis)


def _select_feature_scaling(data: RegressionSamples, seed: int) -> Tensor:
    """Return the map that standardizes the features, unless raw ones score significantly better."""
    subset = data.sample(_MAX_INITIALIZATION_SAMPLES, seed).drop_duplicates(per_class=False)
    scales, scores = [compute_feature_stds(data.features), torch.ones_like(data.features[0])], []
    for mask in holdout.iter_holdout_masks(subset.features, subset.class_indices):
        fold = [holdout.score_holdout(subset.features / s, subset.labels, mask) for s in scales]
        scores.append(torch.stack(fold))
    best = holdout.select_candidate(torch.cat(scores, 1), 0, min_z_score=1) if scores else 0
    if len(data.features) >= data.features.shape[1]:
        return scales[best].reciprocal().diag()
    return torch.linalg.qr((data.features / scales[best]).mT).Q.mT / scales[best]
