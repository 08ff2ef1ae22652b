"""The LFDA solver: a generalized eigenproblem that maximizes `functional.lfda_objective`."""

from dataclasses import replace
from math import log

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchml.devices.blocks import scale_block_numel
from torchml.linalg import precise_matmul
from torchml.search.selection import find_kth_largest_index
from torchml.solvers.holdout import CONSERVATIVE_INDEX, fit_with_cross_validation
from torchml.solvers.initialization import select_subspace
from torchml.solvers.solution import Solution, SolverConfig, StoppingCriteria
from torchml.stats import LabeledSamples, decompose_scatter, select_shrinkage

# A block of affinities should fit in the CPU cache, yet amortize the overhead of a matmul call.
_BLOCK_NUMEL, _MIN_BLOCK_SIZE = 2**18, 64
# Affinities are clamped to 2 to this power, because arithmetic on subnormal numbers is very slow.
_MIN_EXPONENT = -60
# The subsample size of a regularized fit. More samples cost O(n²) time for little accuracy.
_MAX_SAMPLES = 30_000
# Below this fraction of the mean, a local variance is float32 rounding error.
_MIN_RELATIVE_VARIANCE = 1e-7


def solve_lfda(data: LabeledSamples, config: SolverConfig) -> Solution:
    """Maximize `functional.lfda_objective`.

    Args:
        data: The labeled samples.
        config: A sample's local scale is its distance to its `n_neighbors`-th positive. `alpha` is
            the shrinkage. At 0, the affinities are Euclidean, as published. Otherwise they are
            computed after the shrunk whitening, and the local scatter has the same shrinkage.

    Returns:
        The components in descending order of eigenvalue, with the shrinkage used as `alpha`.
    """
    if config.alpha == 0:
        basis = (axes := select_shrinkage(data, 0, config.seed).axes).get_basis()
        std = ((data.features @ basis.mT).var(0) + axes.variances).sqrt()
        basis = (basis / std[:, None])[std > 1e-7 * std.max()]
        solution = _solve_eigenproblem(data.apply_components(basis), data.features, config, 0)
        return solution.compose_with(basis)

    data = data.sample(_MAX_SAMPLES, config.seed).drop_outliers()
    basis = (shrunk := select_shrinkage(data, config.alpha, config.seed)).get_basis()

    def fit(whitened: LabeledSamples, stop: StoppingCriteria) -> Solution:
        subspace = select_subspace(whitened, config.rank)
        projected = whitened.apply_components(subspace)
        solution = _solve_eigenproblem(projected, projected.features, config, shrunk.amount)
        return replace(solution, alpha=shrunk.amount).compose_with(subspace)

    whitened, stop = data.apply_components(basis), StoppingCriteria(0, 1)
    # No penalty keeps this solution near the whitening, so it overfits few samples unless blended.
    blend = fit_with_cross_validation(fit, whitened, config, stop, no_fold_index=CONSERVATIVE_INDEX)
    return blend.compose_with(basis)


def _solve_eigenproblem(
    data: LabeledSamples, affinity_features: Tensor, config: SolverConfig, shrinkage: float
) -> Solution:
    """Solve Sᴮφ = λSᵂφ with φᵀSᵂφ = 1. The components are √λ·φ."""
    (_, weights, masses), rank = data.statistics, config.rank
    if not data.features.any():
        return Solution(torch.eye(data.features.shape[1]).to(data.features)[:rank], 0.0, 1, True)
    residuals = data.features - data.compute_means()[data.class_indices]
    inputs = affinity_features, residuals.float(), weights.float()
    classes = zip(*(x.split(data.counts.tolist()) for x in inputs), strict=True)
    laplacian = torch.cat([_apply_laplacian(config.n_neighbors, *x) for x in classes]).double()
    within = (residuals / masses[data.class_indices, None]).mT @ laplacian
    dissimilar = data.compute_dissimilar_scatter() * (masses.sum() ** 2 - masses.dot(masses)) / 2
    between = (dissimilar + residuals.mT @ laplacian) / masses.sum() - within
    eigvecs, variances = decompose_scatter((within + within.mT) / 2)
    mean_var = float(variances.mean()) or float(between.diagonal().mean()) or 1.0
    variances = (1 - shrinkage) * variances + shrinkage * mean_var
    whitening = eigvecs * variances.clamp_min(_MIN_RELATIVE_VARIANCE * mean_var).rsqrt()[:, None]
    eigvecs, eigvals = decompose_scatter(whitening @ between @ whitening.mT)
    components = (eigvecs * eigvals.sqrt()[:, None])[:rank] @ whitening
    return Solution(components, float(eigvals[:rank].sum()), 1, True)


def _apply_laplacian(k: int, affinity_features: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    """Compute Σⱼ wᵢwⱼ·Aᵢⱼ·(xᵢ − xⱼ) for each sample i of one class.

    Aᵢⱼ = exp(−dᵢⱼ/σᵢσⱼ). d is the squared distance between `affinity_features`, and σ is the
    distance to the k-th nearest neighbor.
    """
    z = affinity_features - affinity_features.mean(0)
    z = (z / z.abs().max().clamp_min(1e-300)).float()
    sq_norms, ones = z.square().sum(1, True), torch.ones_like(z[:, :1])
    # left @ right.mT is the matrix of squared distances.
    left, right = torch.cat([z, sq_norms, ones], 1), torch.cat([-2 * z, ones, sq_norms], 1)
    block_size = max(_MIN_BLOCK_SIZE, scale_block_numel(_BLOCK_NUMEL, x) // len(x))
    similarities = (precise_matmul(-block, right.mT) for block in left.split(block_size))
    kth_indices = torch.cat([find_kth_largest_index(s, min(k + 1, len(x))) for s in similarities])
    scales = (z[kth_indices] - z).norm(dim=1, keepdim=True)
    # A sample with k duplicates has the local scale 0, so all its affinities are 0.
    weights, inverse_scales = weights[:, None] * (scales > 0), scales.clamp_min(1e-12).reciprocal()
    left, right = left * inverse_scales / -log(2), right * inverse_scales
    weighted, block_sums = pad(x, (0, 1), value=1) * weights, []
    for index, block in enumerate(left.split(block_size)):
        affinities = precise_matmul(block, right.mT).clamp_(_MIN_EXPONENT, 0).exp2_()
        affinities.diagonal(index * block_size).zero_()
        block_sums.append(precise_matmul(affinities, weighted))
    sums = torch.cat(block_sums)
    return (x * sums[:, -1:] - sums[:, :-1]) * weights
