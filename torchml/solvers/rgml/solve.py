"""The entry point of the RGML solver: whiten by the pooled scatter, solve, then apply shrinkage."""

from dataclasses import dataclass, replace
from functools import partial
from math import exp
from typing import Literal

import torch
from torch import Tensor

from torchml import stats
from torchml.linalg import cholesky, invert_triangular
from torchml.solvers.class_scaling import scale_between_classes
from torchml.solvers.rgml.batches import iter_class_batches, iter_moment_batches, iter_pair_batches
from torchml.solvers.rgml.gradient import solve_gradient
from torchml.solvers.rgml.problem import ObjectiveTerm, RGMLProblem, ScatterSolution
from torchml.solvers.rgml.profile import solve_profile
from torchml.solvers.solution import StoppingCriteria
from torchml.stats import ClassMoments, LabeledSamples, PairedSamples, Shrinkage, ShrinkageAmount

# ε of the term ε·tr(A⁻¹), for the Gaussian cost, the Tyler cost, and any fit with shrinkage.
# A higher barrier converges sooner on a degenerate problem, and biases the optimum of any other.
_GAUSSIAN_BARRIER, _TYLER_BARRIER, _SHRUNK_BARRIER = 1e-9, 1e-6, 1e-3


@dataclass(frozen=True)
class RGMLSolution(ScatterSolution):
    """The shrunk solution in the input features, with the scatter matrices in factored form.

    Attributes:
        scatter_factor: C, with A = CᵀC, of shape (rank, n_features).
        shrinkage_diagonal: The diagonal F added to A and to each Aₖ, of shape (n_features,).
        class_scatters: Aₖ = F + cₖ·(A − F) + WₖᵀWₖ. A class without pairs is omitted: Aₖ = A.
        shrinkage: The shrinkage used, from 0 to 1.
        scaling_correction: U, with M⁻¹ = A − AUᵀUA. It is empty without between-class scaling.
    """

    scatter_factor: Tensor
    shrinkage_diagonal: Tensor
    scaling_correction: Tensor
    shrinkage: float


def solve_rgml(
    data: LabeledSamples | PairedSamples | list[ClassMoments],
    *,
    tyler: bool,
    coupling: float,
    shrinkage: ShrinkageAmount,
    class_scaling: bool,
    solver: Literal["fast", "gradient"],
    seed: int,
    stop: StoppingCriteria,
) -> RGMLSolution:
    """Minimize `functional.rgml_objective` over all same-class pairs, within their span.

    Args:
        data: Labeled samples, pairs (the similar ones form one class), or each class's moments.
        tyler: Whether to use Tyler's cost instead of the Gaussian one.
        coupling: λ. With shrinkage, (q/(n − 1))² is added for a class of n samples in q
            dimensions, since few samples determine its Aₖ poorly.
        shrinkage: The weight of the diagonal shrinkage target in the result, or "auto".
        class_scaling: Whether to apply cross-validated between-class scaling.
        solver: "fast" for `solve_profile`, or "gradient" for `solve_gradient`.
        seed: Seeds the subsampling for the shrinkage and the scaling.
        stop: `tol` bounds the gradient norm per dimension. Shrinkage loosens it by up to 100 times.

    Returns:
        The solution. Its `value` is the objective before shrinkage.
    """
    if isinstance(data, list):
        shrunk = stats.select_streaming_shrinkage(data, shrinkage, seed)
        iter_batches = partial(iter_moment_batches, data)
    elif isinstance(data, PairedSamples):
        shrunk = stats.select_shrinkage(data, shrinkage, seed)
        iter_batches = partial(iter_pair_batches, data, is_tyler=tyler)
    else:
        inliers = data.drop_outliers() if tyler or shrinkage != 0 else data
        data = data if shrinkage == 0 else inliers
        shrunk = stats.select_shrinkage(inliers, shrinkage, seed)
        iter_batches = partial(iter_class_batches, data, is_tyler=tyler)
    variances = shrunk.axes.get_nonzero_variances()
    batches = list(iter_batches(shrunk.axes.get_basis(variances))) if len(variances) else []
    total_weight, terms = sum(float(batch.total_weights.sum()) for batch in batches), []
    for batch in batches:
        increment = (shrunk.amount > 0) * (len(variances) / (batch.sizes.double() - 1)).square()
        terms.append(ObjectiveTerm(batch, batch.total_weights / total_weight, coupling + increment))
    identity = torch.eye(len(variances)).to(variances)
    solve = solve_profile if solver == "fast" else solve_gradient
    barrier = _SHRUNK_BARRIER if shrunk.amount else _TYLER_BARRIER if tyler else _GAUSSIAN_BARRIER
    problem = RGMLProblem(terms, identity, tyler, barrier)
    if shrunk.amount:
        # The bias of shrinkage exceeds the error of a looser tolerance.
        stop = replace(stop, tol=(20 if tyler else 100) * stop.tol)
    optimum = solve(problem, stop) if terms else ScatterSolution(identity, 0, 0, True, [])
    solution = _shrink_and_unwhiten(optimum, shrunk, tyler)
    if not class_scaling:
        return solution
    components, correction = scale_between_classes(data, solution.components, seed)
    return replace(solution, components=components, scaling_correction=correction)


def _shrink_and_unwhiten(optimum: ScatterSolution, shrunk: Shrinkage, tyler: bool) -> RGMLSolution:
    """Shrink the scatter matrices, and map them from whitened coordinates to the input features."""
    axes, data_weight = shrunk.axes, 1 - shrunk.amount
    variances, dual_axes = axes.get_nonzero_variances(), replace(axes, scales=1 / axes.scales)
    # The coloring transform is the inverse of the whitening.
    coloring = dual_axes.get_basis(1 / variances)
    value, ridge = optimum.value + _compute_gram_log_det(coloring), 0.0
    root = torch.linalg.inv(optimum.components).mT
    if shrunk.amount:
        root = torch.nn.functional.pad(root * variances.sqrt(), (0, len(axes.vectors) - len(root)))
        ridge = shrunk.amount * (float(root.square().sum()) / len(axes.scales) or 1)
        root = cholesky(data_weight * root.mT @ root + ridge * torch.eye(root.shape[1]).to(root))
        whitening = invert_triangular(root).mT @ axes.get_basis()
        components = axes.complete_components(whitening, ridge**-0.5)
        # A is rootᵀ·root within the axes and `ridge` outside them, so det A is this product.
        pivots = torch.full_like(axes.scales, ridge)
        pivots[: len(root)] = root.diagonal().square()
        mean_log_variance = float((pivots * axes.scales.square()).log().mean())
        root = dual_axes.complete_components(root @ dual_axes.get_basis(), ridge**0.5)
    else:
        components, root = optimum.components @ axes.get_basis(variances), root @ coloring
        mean_log_variance = (value - optimum.value) / len(variances)
    # Tyler's cost is scale-invariant, and the paper fixes the scale by det A = 1.
    scale = exp(-mean_log_variance / 2) if tyler else 1.0
    coloring *= scale * data_weight**0.5
    scatters = [s._replace(factors=s.factors @ coloring) for s in optimum.class_scatters]
    optimum = replace(optimum, components=components / scale, value=value, class_scatters=scatters)
    return RGMLSolution(
        **vars(optimum),
        scatter_factor=root * scale,
        shrinkage_diagonal=ridge * (scale * axes.scales).square(),
        scaling_correction=root[:0],
        shrinkage=shrunk.amount,
    )


def _compute_gram_log_det(factor: Tensor) -> float:
    """Return log det CᵀC for C = `factor`, within the span of its row vectors."""
    # Sorting by descending norm preserves the precision of the small entries in a QR decomposition.
    ordered = factor.mT[factor.norm(dim=0).argsort(descending=True)]
    return 2 * float(torch.linalg.qr(ordered, mode="r").R.diagonal().abs().log().sum())
