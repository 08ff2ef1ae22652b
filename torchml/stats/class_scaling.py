"""Between-class scaling: enlarge a whitened metric along the directions that separate classes.

Whitening gives every direction the same within-class variance, whether or not the classes differ
along it. Where most directions are noise, they dominate the few informative ones.
"""

import torch
from torch import Tensor

from torchml.stats.axes import decompose_scatter

# The gains that held-out samples select from. Squared distances grow by up to 1 + gain.
SCALING_GAINS = (0.0, 2.0, 6.0, 20.0)
# Held-out samples favor a gain that suits the training classes. Pairs, and datasets with many
# classes, are often used to match unseen classes, whose accuracy drops at larger gains.
CONSERVATIVE_GAINS = (0.0, 1.0)
# An axis gets half the gain at this fraction of the largest between-class variance. A lower
# fraction scales noise, and a higher one only the first few axes.
_HALF_GAIN_FRACTION = 0.1
# Added to a similar pair's false positive rate. A lower value depends on too few dissimilar pairs.
_RATE_SMOOTHING = 0.003


def compute_class_axes(between_factor: Tensor) -> tuple[Tensor, Tensor]:
    """Decompose the between-class covariance BᵀB, given the whitened `between_factor` B.

    Returns:
        Orthonormal axes of shape (rank, dim), and each one's fraction of the gain.
    """
    if len(between_factor) > between_factor.shape[1]:
        vectors, variances = decompose_scatter(between_factor.mT @ between_factor)
    else:
        _, singular_values, vectors = torch.linalg.svd(between_factor, full_matrices=False)
        variances = singular_values.square()
    return vectors, variances / (variances + _HALF_GAIN_FRACTION * variances[0]).clamp_min(1e-300)


def apply_class_scaling(
    components: Tensor, between_factor: Tensor, gain: float
) -> tuple[Tensor, Tensor]:
    """Scale a metric along the between-class axes.

    Args:
        components: The whitening L, of shape (rank, n_features).
        between_factor: B with BᵀB the between-class covariance, before L is applied.
        gain: Squared distances grow by up to 1 + gain.

    Returns:
        The new L, and U such that the new M⁻¹ is A − AUᵀUA, where A is the old M⁻¹.
    """
    vectors, fractions = compute_class_axes(between_factor @ components.mT)
    projections, factors = vectors @ components, 1 + gain * fractions[:, None]
    scaled = torch.addmm(components, vectors.mT, projections * (factors.sqrt() - 1))
    return scaled, projections * (1 - 1 / factors).sqrt()


def score_pair_ranking(between_factor: Tensor, similar: Tensor, dissimilar: Tensor) -> Tensor:
    """Score each similar pair by minus the log of the fraction of closer dissimilar pairs.

    Args:
        between_factor: The whitened B, where BᵀB is the between-class covariance.
        similar: Whitened differences of shape (n_similar, dim).
        dissimilar: Whitened differences of shape (n_dissimilar, dim).

    Returns:
        Scores of shape (n_gains, n_similar), for each of `CONSERVATIVE_GAINS`.
    """
    vectors, fractions = compute_class_axes(between_factor)
    gains = similar.new_tensor(CONSERVATIVE_GAINS)[:, None]
    similar_dists, dissimilar_dists = (
        torch.linalg.vecdot(deltas, deltas) + gains * ((deltas @ vectors.mT).square() @ fractions)
        for deltas in (similar, dissimilar)
    )
    n_closer = torch.searchsorted(dissimilar_dists.sort().values, similar_dists, right=True)
    return -(n_closer / max(1, len(dissimilar)) + _RATE_SMOOTHING).log()
