"""The metrics that have a closed form: the inverse sample covariance, and GMML."""

from dataclasses import replace

import torch
from torch import Tensor

from torchml import stats
from torchml.solvers.class_scaling import scale_between_classes
from torchml.stats import ClassMoments, LabeledSamples, PairedSamples, ShrinkageAmount


def solve_scm(data: Tensor | ClassMoments, weights: Tensor | None = None) -> Tensor:
    """Invert the sample covariance matrix within the span of the centered samples.

    Args:
        data: Features of shape (n_samples, n_features), or their running moments.
        weights: Sample weights of shape (n_samples,), if `data` is a tensor.

    Returns:
        L, with M = LᵀL, of shape (rank, n_features).

    Examples:
        >>> components = solve_scm(torch.tensor([[-2.0], [0.0], [2.0]], dtype=torch.float64))
        >>> round((components.mT @ components).item(), 6)
        0.25
    """
    if isinstance(data, ClassMoments):
        centered, n_samples = data.factor, float(data.size)
    elif weights is not None:
        centered, n_samples = stats.subtract_median_(data.clone()), float(weights.sum())
        centered.sub_(weights @ centered / n_samples).mul_(weights.sqrt()[:, None])
    else:
        centered, n_samples = stats.subtract_median_(data.clone()), len(data)
        centered -= centered.mean(0)
    scales = stats.replace_zero_scales(centered.norm(dim=0))
    (axes,) = stats.compute_principal_axes(centered, lambda x: x.mT @ x, [scales])
    return axes.get_basis(axes.get_nonzero_variances() / (n_samples - 1))


def solve_gmml(
    data: LabeledSamples | PairedSamples, t: float, shrinkage: ShrinkageAmount, seed: int
) -> tuple[Tensor, float]:
    """Compute `functional.gmml_metric`, S⁻¹ #ₜ D, from factors of S and D to preserve precision.

    Args:
        data: Labeled samples, or similar and dissimilar pairs.
        t: The position on the geodesic from S⁻¹ (0) to D (1).
        shrinkage: The shrinkage of both S and D. At 0, the mean is computed within the span of S,
            and otherwise in the units of the shrinkage target. "auto" selects the shrinkage, and
            also applies between-class scaling.
        seed: Seeds the subsampling for the shrinkage and the scaling.

    Returns:
        L, with M = LᵀL, of shape (rank, n_features), and the shrinkage used.
    """
    if shrinkage != 0 and isinstance(data, LabeledSamples):
        data = data.drop_outliers()
    shrunk_scatter = stats.select_shrinkage(data, shrinkage, seed)
    axes, amount = shrunk_scatter.axes, shrunk_scatter.amount
    variances = shrunk_scatter.compute_variances() if amount else axes.get_nonzero_variances()
    components = axes.get_basis(variances)
    null_space_eigval = shrunk_scatter.floor ** (t - 1) if amount else 0
    if t:
        rotated = replace(data, features=data.features @ axes.get_basis().mT)
        eigvecs, eigvals = stats.decompose_scatter(rotated.compute_dissimilar_scatter())
        ridge = amount * (float(eigvals.sum()) / len(axes.scales) or 1)
        factor = eigvecs * ((1 - amount) * eigvals + ridge).sqrt()[:, None]
        if not amount:
            factor = factor @ (axes.vectors * axes.scales.square()) @ axes.vectors.mT
        # With S = CCᵀ and D = BᵀB, the mean is C⁻ᵀ·(CᵀDC)ᵗ·C⁻¹. The SVD of BC avoids forming CᵀDC,
        # which would square the condition number.
        product = factor[:, : len(variances)] * variances.sqrt()
        _, singular_values, vh = torch.linalg.svd(product, full_matrices=False)
        components = (vh * singular_values[:, None] ** t) @ components
        null_space_eigval *= ridge**t
    if amount:
        components = axes.complete_components(components, null_space_eigval**0.5)
    if shrinkage == "auto":
        components, _ = scale_between_classes(data, components, seed)
    return components, amount
