"""The entry points of multi-task LMNN. The objective is a mean over all tasks' target neighbors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from torchml.solvers.holdout import blend_with_identity
from torchml.solvers.initialization import compute_class_directions
from torchml.solvers.lmnn.active_set import minimize_lmnn
from torchml.solvers.lmnn.preconditioning import Preconditioning
from torchml.solvers.lmnn.triplets import TargetNeighbors
from torchml.solvers.multi_task import selection
from torchml.solvers.multi_task.models import AdditiveModel, SubspaceModel
from torchml.solvers.solution import Solution, SolverConfig, StoppingCriteria
from torchml.stats import MultiTaskSamples, Shrinkage, select_shrinkage

# A higher rank preserves more directions, and costs time.
_DEFAULT_RANK = 100
# The pruned dimensions together add less than this, in units of the margin, to any task's mean
# squared distance. A higher value gives a lower rank and a less accurate metric.
_MAX_PRUNED_DISTANCE = 0.25
# The steps per block (L or the task weights), as published. Fewer steps need more impostor
# searches, and more over-optimize one block while the other is fixed.
_ALTERNATING_STEPS = 50


# Maps a blend weight, from 0 (the initial metric) to 1 (the learned one), to a solution.
type _Blend[Result] = Callable[[float], Result]


@dataclass(frozen=True)
class SubspaceSolution(Solution):
    """The metrics Mₜ = LᵀWₜL, with the dimensions in descending order of weighted variance.

    Attributes:
        weights: The diagonals of the Wₜ, of shape (n_tasks, rank). Each column has the mean 1.
        norms: The squared norms of L's row vectors in whitened coordinates, of shape (rank,).
    """

    weights: Tensor
    norms: Tensor

    def get_task_components(self) -> list[Tensor]:
        """Return √Wₜ·L for each task."""
        return list(self.weights.sqrt()[:, :, None] * self.components)


@dataclass(frozen=True)
class AdditiveSolution(Solution):
    """The metrics M₀ + Mₜ, where `components` is the factor of M₀.

    Attributes:
        task_factors: The factors of the Mₜ, of shape (n_tasks, rank, n_features).
        initial_scale: The factor from the whitening to L₀.
    """

    task_factors: Tensor
    initial_scale: float

    def get_task_components(self) -> list[Tensor]:
        """Return a factor of M₀ + Mₜ for each task."""
        return [torch.cat([self.components, factor]) for factor in self.task_factors]


def solve_shared_subspace(
    data: MultiTaskSamples,
    config: SolverConfig,
    stop: StoppingCriteria,
    alternate: bool,
    cross_validate: bool,
) -> SubspaceSolution:
    """Minimize `functional.subspace_objective`, from the leading class directions after whitening.

    Args:
        data: The samples and their tasks.
        config: `rank` is the maximum dimension of the subspace, and None means 100. At α = 0, the
            target neighbors are Euclidean and the task weights are not coupled.
        stop: `tol` bounds the relative decrease of the objective.
        alternate: Whether to alternate between L and the weights, or optimize them jointly.
        cross_validate: Whether to cross-validate a blend of the learned and the initial metrics.

    Returns:
        L and the task weights, without the negligible dimensions.
    """
    data, _, basis, whitened = _whiten_tasks(data, config)

    def fit(whitened: MultiTaskSamples, stop: StoppingCriteria) -> _Blend[SubspaceSolution]:
        directions = compute_class_directions(whitened)[0][: config.rank or _DEFAULT_RANK]
        if config.alpha == 0:
            targets, coupling = _find_targets(data, config.n_neighbors), 0.0
        else:
            coupling = selection.estimate_task_coupling(whitened, directions)
            # Class means that are estimated in many dimensions overfit, so require a margin.
            mean_errors, full_errors = selection.count_holdout_errors(whitened)
            targets = _find_targets(whitened, config.n_neighbors, 2 * mean_errors + 3 < full_errors)
        pairs = _get_sample_pairs(whitened, targets)
        setup = Preconditioning.from_pairs(whitened.features, pairs, directions, config.alpha)
        model = SubspaceModel(whitened, setup, config.trace_penalty, coupling)
        minimize = _minimize_alternating if alternate else minimize_lmnn
        solution = minimize(model, targets, config.mu, stop)
        components, roots = model.split_point(solution.components)
        solution = replace(solution, components=components @ setup.whitening, alpha=setup.alpha)
        return partial(_blend_and_prune, solution, roots.square(), directions, whitened.features)

    weight = selection.select_weight(fit, whitened, stop, config.seed) if cross_validate else 1.0
    return fit(whitened, stop)(weight).compose_with(basis)


def _blend_and_prune(
    solution: Solution, weights: Tensor, directions: Tensor, features: Tensor, blend_weight: float
) -> SubspaceSolution:
    """Interpolate from the initial metric (0) to `solution` (1), and prune unused dimensions."""
    weights = weights.clamp_min(1e-30)
    components = solution.components * weights.mean(0).sqrt()[:, None]
    weights = weights / weights.mean(0)
    if blend_weight < 1:
        u, _, vh = torch.linalg.svd(components @ directions.mT)
        initial = u @ vh @ directions
        ratio = (features @ components.mT).var(0).sum() / (features @ initial.mT).var(0).sum()
        components = (initial * float(ratio) ** 0.5).lerp(components, blend_weight)
        weights = 1 + blend_weight * (weights - 1)
    # Each dimension's contribution to each task's mean squared distance.
    contributions = 2 * weights * (features @ components.mT).var(0)
    order = contributions.mean(0).argsort()
    is_negligible = contributions[:, order].cumsum(1).amax(0) < _MAX_PRUNED_DISTANCE
    n_pruned = int(is_negligible.sum()) if blend_weight == 1 else 0
    keep_indices = order[min(n_pruned, len(order) - 1) :].flip(0)
    solution = replace(solution, components=components[keep_indices], blend_weight=blend_weight)
    norms = solution.components.square().sum(1)
    return SubspaceSolution(**vars(solution), weights=weights[:, keep_indices], norms=norms)


def solve_task_weights(
    data: MultiTaskSamples, config: SolverConfig, norms: Tensor, stop: StoppingCriteria
) -> Solution:
    """Learn the weights of new tasks in a fixed shared subspace.

    Args:
        data: The tasks, with samples that are already mapped by L.
        config: The LMNN hyperparameters.
        norms: `SubspaceSolution.norms`, of shape (rank,).
        stop: `tol` bounds the relative decrease of the objective.

    Returns:
        A solution whose `components` holds the weights, of shape (n_tasks, rank).
    """
    data = data.drop_duplicates(per_class=True).drop_outliers()
    identity = torch.eye(len(norms)).to(norms)
    # The subspace is low-dimensional, so the class means overfit little and a tie is enough.
    mean_errors, full_errors = selection.count_holdout_errors(data)
    targets = _find_targets(data, config.n_neighbors, mean_errors <= full_errors)
    setup = Preconditioning(identity, identity, norms, penalty_weights=None, scale=1, alpha=0)
    model = SubspaceModel(data, setup, config.trace_penalty)
    model.frozen_columns = slice(len(norms))
    solution = minimize_lmnn(model, targets, config.mu, stop)
    _, roots = model.split_point(solution.components)
    return replace(solution, components=roots.square().clamp_min(1e-30))


def solve_multi_task(
    data: MultiTaskSamples, config: SolverConfig, stop: StoppingCriteria
) -> AdditiveSolution:
    """Minimize `functional.multi_task_objective`, with M₀ regularized toward the pooled whitening.

    The arguments are those of `solve_shared_subspace`. With `alpha="auto"`, a blend of the learned
    and the initial metrics is cross-validated.

    Returns:
        The factors of M₀ and of the Mₜ.
    """
    data, shrunk, basis, whitened = _whiten_tasks(data, config)

    def fit(whitened: MultiTaskSamples, stop: StoppingCriteria) -> _Blend[AdditiveSolution]:
        targets = _find_targets(data if config.alpha == 0 else whitened, config.n_neighbors)
        pairs = _get_sample_pairs(whitened, targets)
        setup = Preconditioning.from_pairs(whitened.features, pairs, None, config.alpha)
        model = AdditiveModel(whitened, setup, config.trace_penalty)
        solution = replace(minimize_lmnn(model, targets, config.mu, stop), alpha=setup.alpha)
        common, factors = (x @ setup.whitening for x in model.split_point(solution.components))
        fields: dict[str, Any] = vars(solution) | {"initial_scale": setup.scale}

        def blend(weight: float) -> AdditiveSolution:
            blended = AdditiveSolution(**fields, task_factors=weight**0.5 * factors)
            components = blend_with_identity(common, whitened.features, weight)
            return replace(blended, components=components, blend_weight=weight)

        return blend

    cross_validate = config.alpha == "auto"
    weight = selection.select_weight(fit, whitened, stop, config.seed) if cross_validate else 1.0
    solution = fit(whitened, stop)(weight)
    null_space_scale = solution.initial_scale / shrunk.floor**0.5
    common = shrunk.axes.complete_components(solution.components @ basis, null_space_scale)
    return replace(solution, components=common, task_factors=solution.task_factors @ basis)


def _whiten_tasks(
    data: MultiTaskSamples, config: SolverConfig
) -> tuple[MultiTaskSamples, Shrinkage, Tensor, MultiTaskSamples]:
    """Return the training data, its shrunk scatter, the whitening map, and the whitened data."""
    data = data if config.alpha == 0 else data.drop_duplicates(per_class=True).drop_outliers()
    basis = (shrunk := select_shrinkage(data, "auto", config.seed)).get_basis()
    return data, shrunk, basis, replace(data, features=data.features @ basis.mT)


def _find_targets(data: MultiTaskSamples, k: int, use_class_means: bool = False) -> TargetNeighbors:
    """Find each task's target neighbors, in all dimensions or in the span of the class means."""
    x = data.features.float()
    factors = (task.gather_samples(x).compute_between_factor() for task in data.source_tasks)
    # One-vs-all tasks share the class means of their single source task.
    task_features = cycle((x @ factor.mT for factor in factors) if use_class_means else [x])
    datasets = (task.gather_samples(next(task_features)) for task in data.tasks)
    return TargetNeighbors.concatenate([TargetNeighbors.from_data(task, k) for task in datasets])


def _get_sample_pairs(data: MultiTaskSamples, targets: TargetNeighbors) -> Tensor:
    """Convert the target pairs from indices into the concatenated tasks to sample indices."""
    return torch.cat([task.indices for task in data.tasks])[targets.get_pairs()]


def _minimize_alternating(
    model: SubspaceModel, targets: TargetNeighbors, mu: float, stop: StoppingCriteria
) -> Solution:
    """Alternate between L and the weights, as published, until a cycle makes no progress."""
    iterations, last_value, n_features = 0, torch.inf, model.features.shape[1]
    while True:
        for frozen_columns in (slice(n_features, None), slice(n_features)):
            model.frozen_columns = frozen_columns
            block_stop = replace(stop, max_iter=min(_ALTERNATING_STEPS, stop.max_iter - iterations))
            solution = minimize_lmnn(model, targets, mu, block_stop)
            model.initial_point, iterations = solution.components, iterations + solution.iterations
        converged = solution.converged and last_value - solution.value < stop.tol * solution.value
        if converged or iterations >= stop.max_iter:
            return replace(solution, iterations=iterations, converged=converged)
        last_value = solution.value
