"""The ITML solver: L-BFGS, with the slack variables eliminated."""

from dataclasses import replace
from math import ceil, inf

import torch
from torch import Tensor

from torchml import stats
from torchml.functional import itml_slack
from torchml.solvers.lbfgs import LBFGS
from torchml.solvers.solution import Solution, StoppingCriteria
from torchml.stats import LabeledSamples, PairedSamples, PairGraph

# The upper bound on similar and the lower bound on dissimilar squared distances.
Bounds = tuple[float, float]

# The published distance quantiles, and the subsample size for them. More samples cost O(n²) time.
_BOUND_QUANTILES, _MAX_BOUND_SAMPLES = (0.05, 0.95), 300
# Convergence is measured over this many values. With fewer, one short step would stop a fit early.
_WINDOW_SIZE = 6


def solve_itml(
    data: PairedSamples, prior: Tensor | None, gamma: float, bounds: Bounds, stop: StoppingCriteria
) -> Solution:
    """Minimize `functional.itml_objective` over a triangular factor of M.

    Args:
        data: The similar and dissimilar pairs.
        prior: L₀ with M₀ = L₀ᵀL₀, of shape (rank, n_features), or None for the identity.
        gamma: γ, the weight of the constraint violations.
        bounds: The upper bound on similar and the lower bound on dissimilar squared distances.
        stop: `tol` bounds the relative decrease of the objective over five iterations.

    Returns:
        The solution, with components of shape (rank, n_features).
    """
    if prior is not None:
        data = replace(data, features=data.features @ prior.mT)
    # No metric can separate two identical samples.
    chunks = data.dissimilar.split(1024, 1)
    is_distinct = torch.cat([(data.features[i] != data.features[j]).any(1) for i, j in chunks])
    data = replace(data, dissimilar=data.dissimilar[:, is_distinct])
    counts = n_similar, n_dissimilar = data.similar.shape[1], data.dissimilar.shape[1]

    # Precondition: whiten the terms that contract M (the prior and the similar pairs), and
    # diagonalize the term that expands it (the dissimilar pairs).
    unit_scales = torch.ones_like(data.features[0])
    (axes,) = stats.compute_principal_axes(
        data.features, lambda x: replace(data, features=x).compute_scatter(), [unit_scales]
    )
    contraction = 1 / (1 + gamma * n_similar / bounds[0] * axes.variances)
    basis = axes.get_basis(1 / contraction)
    scatter = replace(data, features=data.features @ basis.mT).compute_dissimilar_scatter()
    expansion = gamma * (scatter * (n_dissimilar / bounds[1]))
    eigvecs, eigvals = stats.decompose_scatter(expansion + contraction.diag())
    basis, inverse_prior = eigvecs @ basis, (eigvecs * contraction) @ eigvecs.mT
    features = data.features @ basis.mT

    pair_graph = PairGraph(
        torch.cat([data.similar, data.dissimilar], 1), len(features), features.dtype
    )
    # Per pair type (similar, dissimilar): 1/bound, and the min and max of distance/bound.
    limits = features.new_tensor([[1 / bounds[0], 1, inf], [1 / bounds[1], 1e-300, 1]]).mT
    inverse_bounds, *ratio_range = limits.repeat_interleave(limits.new_tensor(counts).long(), 1)
    constant = -float(contraction.log().sum()) - len(basis)

    def evaluate_objective(factor: Tensor) -> tuple[float, Tensor]:
        # Every M has a triangular factor, whose determinant is the product of its diagonal.
        embeddings, gradient = features @ factor.mT, factor @ inverse_prior
        ratios = pair_graph.compute_squared_distances(embeddings).mul_(inverse_bounds)
        slack, ratio_grad = itml_slack(ratios, *ratio_range)
        divergence = gradient.view(-1).dot(factor.view(-1)) - 2 * factor.diagonal().log().sum()
        half_grad = pair_graph.apply_laplacian(ratio_grad.mul_(inverse_bounds), embeddings)
        gradient.addmm_(half_grad.mT, features, alpha=gamma).diagonal().sub_(1 / factor.diagonal())
        return divergence.item() + constant + gamma * slack.item(), gradient.mul_(2).triu_()

    # Initially, the dissimilar pairs are near their bound along the directions that separate them.
    initial = (eigvals * (gamma * n_dissimilar / eigvals.square().sum())).clamp_min(1).sqrt()
    optimizer = LBFGS(evaluate_objective, initial.diag())
    values, converged = [optimizer.value], False
    while not converged and len(values) <= stop.max_iter:
        stop.on_iteration()
        stalled = not optimizer.step()
        values.append(optimizer.value)
        decrease = values[max(0, len(values) - _WINDOW_SIZE)] - optimizer.value
        converged = stalled or decrease < stop.tol * max(optimizer.value, 1)
    components = axes.complete_components(optimizer.point @ basis, 1)
    components = components if prior is None else components @ prior
    return Solution(components, optimizer.value, len(values) - 1, converged)


def estimate_bounds(
    data: LabeledSamples | PairedSamples, prior: Tensor | None, seed: int
) -> Bounds:
    """Estimate `solve_itml`'s bounds from the 5th and 95th percentiles of distance under the prior.

    Each percentile is multiplied by the geometric mean of the two. High-variance features dominate
    the percentiles, so if standardization improves k-NN precision, the bounds are scaled down to
    the geometric mean of the feature variances.

    Args:
        data: Labeled samples or pairs.
        prior: As in `solve_itml`.
        seed: Seeds the subsampling for the standardization check.

    Returns:
        The bounds on similar and on dissimilar squared distances.
    """
    if prior is not None:
        data = replace(data, features=data.features @ prior.mT)
    distances = torch.pdist(data.features[:: len(data.features) // _MAX_BOUND_SAMPLES + 1])
    variances = data.features.var(0)
    distances, variances = distances[distances > 0], variances[variances > 0]
    if not len(distances):
        return 1.0, 1.0
    low, high = (distances.kthvalue(ceil(q * len(distances))).values for q in _BOUND_QUANTILES)
    scale, variance_ratio = (low * high).sqrt(), variances.log().mean().exp() / variances.mean()
    if variance_ratio < 0.5 and (stats.select_shrinkage(data, 1, seed).axes.scales != 1).any():
        scale *= variance_ratio
    return float(low * scale), float(high * scale)
