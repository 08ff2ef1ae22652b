"""The entry point of the LMNN solver, which selects the target neighbors and the initial metric."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from torchml import stats
from torchml.linalg import precise_matmul
from torchml.solvers.holdout import fit_with_cross_validation
from torchml.solvers.initialization import compute_class_directions, select_subspace
from torchml.solvers.kernel.solve import fit_whitened
from torchml.solvers.lmnn.active_set import minimize_lmnn
from torchml.solvers.lmnn.model import MarginModel
from torchml.solvers.lmnn.preconditioning import RIDGE, Preconditioning, compute_initial_scale
from torchml.solvers.lmnn.triplets import TargetNeighbors
from torchml.solvers.solution import Solution, SolverConfig, StoppingCriteria
from torchml.stats import LabeledSamples

# The subsample size of a regularized fit, in total or per feature, whichever is larger. More
# samples barely change the metric, and the impostor search costs O(n²).
_MAX_SAMPLES, _SAMPLES_PER_FEATURE = 30_000, 100
# The subsample size and the step limit of the NCA initialization. Higher values improve L₀, and
# cost time.
_NCA_SAMPLES, _NCA_SAMPLES_PER_DIM, _NCA_STOPPING = 2000, 8, StoppingCriteria(tol=1e-3, max_iter=12)
# In more dimensions, NCA overfits its subsample, and the whitening is the better initialization.
_MAX_NCA_DIM = 256


def solve_lmnn(data: LabeledSamples, config: SolverConfig, stop: StoppingCriteria) -> Solution:
    """Minimize the mean of `functional.lmnn_objective`, plus α·‖L − L₀‖² / ‖L₀‖².

    The target neighbors, L₀ and the norm are defined in the coordinates of the shrunk whitening,
    refined by a few NCA steps, and the hinge is smoothed. Duplicate samples are removed, since as
    target neighbors of each other they would give no gradient.

    Args:
        data: The labeled samples.
        config: The hyperparameters. At α = 0, the target neighbors are Euclidean, as published.
        stop: `tol` bounds the relative decrease of the objective.

    Returns:
        The solution, with components of shape (at most rank, n_features).
    """
    rank, seed = config.rank, config.seed
    if config.alpha == 0:
        return _fit_published(data, config, stop)
    data = data.sample(max(_MAX_SAMPLES, _SAMPLES_PER_FEATURE * data.features.shape[1]), seed)
    data = data.drop_duplicates(per_class=True).drop_outliers()
    basis = stats.select_shrinkage(data, "auto", seed).get_basis()

    def fit(whitened: LabeledSamples, stop: StoppingCriteria) -> Solution:
        nca_map = _fit_nca_initialization(whitened, rank, seed)
        if not nca_map.equal(torch.eye(*nca_map.shape).to(nca_map)):
            whitened = whitened.apply_components(nca_map)
        targets = TargetNeighbors.from_data(whitened, config.n_neighbors)
        is_low_rank = rank and rank < len(nca_map)
        directions = compute_class_directions(whitened)[0][:rank] if is_low_rank else None
        x, classes = whitened.features, [whitened.class_indices]
        setup = Preconditioning.from_pairs(x, targets.get_pairs(), directions, config.alpha)
        model = MarginModel(x @ setup.whitening.mT, classes, setup.initial, setup.penalty_weights)
        del whitened, x  # Frees the float64 copy of the features during the minimization.
        solution = replace(minimize_lmnn(model, targets, config.mu, stop), alpha=setup.alpha)
        return solution.compose_with(setup.whitening).compose_with(nca_map)

    data = data.apply_components(basis)
    return fit_with_cross_validation(fit, data, config, stop).compose_with(basis)


def _fit_nca_initialization(whitened: LabeledSamples, rank: int | None, seed: int) -> Tensor:
    """Return a linear map under which the nearest positives are better target neighbors."""
    dim, n_features = (subspace := select_subspace(whitened, rank)).shape
    if dim > _MAX_NCA_DIM:
        # A square basis is only a rotation, and applying it would copy the features.
        return subspace if dim < n_features else torch.eye(dim).to(subspace)
    n_samples = max(_NCA_SAMPLES, _NCA_SAMPLES_PER_DIM * dim)
    subset = whitened.sample(n_samples, seed).apply_components(subspace)
    nca = fit_whitened(SolverConfig(rank=dim), subset, _NCA_STOPPING, _NCA_SAMPLES).components
    # Rescale so that, as after whitening, the within-class scatter has a mean diagonal of 1.
    mean_variance = float(subset.apply_components(nca).compute_scatter().diagonal().mean())
    return nca @ subspace / (mean_variance or 1) ** 0.5


def _fit_published(data: LabeledSamples, config: SolverConfig, stop: StoppingCriteria) -> Solution:
    targets = TargetNeighbors.from_data(data, config.n_neighbors)
    compute_scatter = partial(stats.compute_pair_scatter, targets.get_pairs())
    stds = stats.compute_feature_stds(data.features)
    (axes,) = stats.compute_principal_axes(data.features, compute_scatter, [stds])
    basis = axes.get_basis()
    features = data.features @ basis.mT
    total_variances = 2 * features.var(0) if features.any() else torch.ones_like(axes.variances)
    is_used = total_variances > 1e-12 * total_variances.max()
    # Whiten the target pairs' differences. The ridge covers axes along which only classes differ.
    scales = (axes.variances + RIDGE * total_variances)[is_used].rsqrt()
    data = LabeledSamples(features[:, is_used].mul_(scales), data.class_indices)
    del features
    eigvecs, eigvals = compute_class_directions(data)
    initial = (eigvecs * eigvals[:, None] ** 0.25)[: config.rank]
    embeddings = precise_matmul(data.features.float(), initial.mT.float())
    initial *= compute_initial_scale(embeddings, initial, axes.variances[is_used] * scales.square())
    model = MarginModel(data.features, [data.class_indices], initial, None)
    del data, embeddings
    solution = minimize_lmnn(model, targets, config.mu, stop)
    return replace(solution, components=(solution.components * scales) @ basis[is_used])
