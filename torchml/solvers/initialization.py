"""The subspace and the initial components of an iterative fit."""

from dataclasses import replace

import torch
from torch import Tensor

from torchml import stats
from torchml.stats import LabeledSamples, MultiTaskSamples, RegressionSamples

_Samples = LabeledSamples | RegressionSamples

# The weight of the total covariance, relative to the between-class covariance. It only needs to
# order the directions in which the class means are equal.
_TOTAL_COVARIANCE_WEIGHT = 0.03
# The subspace has at least this many dimensions, or one per this many samples. More dimensions
# cost time, and the samples are too few to learn them.
_MIN_SUBSPACE_DIM, _SAMPLES_PER_DIM = 128, 20
# An unregularized fit reaches its minimum training loss within this many dimensions.
_MIN_UNREGULARIZED_DIM = 48


def compute_class_directions(data: _Samples | MultiTaskSamples) -> tuple[Tensor, Tensor]:
    """Order directions by the between-class variance of `data`, and then by its total variance.

    Returns:
        Orthonormal row vectors of shape (p, p), and their descending eigenvalues, of shape (p,).
    """
    between_factor, total = data.compute_between_factor(), stats.compute_covariance(data.features)
    return stats.decompose_scatter(
        total.addmm(between_factor.mT, between_factor, beta=_TOTAL_COVARIANCE_WEIGHT)
    )


def select_subspace(data: _Samples, rank: int | None) -> Tensor:
    """Select the subspace of the whitened `data` in which to learn `rank` components.

    Returns:
        An orthonormal basis of shape (dim, n_features), whose leading vectors initialize L.
    """
    (n_samples, n_features), n_classes = data.features.shape, int(data.class_indices[-1]) + 1
    dim = max(_MIN_SUBSPACE_DIM, n_samples // _SAMPLES_PER_DIM, 2 * n_classes, rank or 0)
    if min(dim, rank or dim) >= n_features:
        return torch.eye(n_features).to(data.features)
    return compute_class_directions(data)[0][:dim]


def compute_ridge_whitening(data: _Samples, rank: int | None, ridge: float) -> Tensor:
    """Compute a partial whitening whose leading outputs separate the classes best.

    Args:
        data: Labeled samples, or samples with regression targets.
        rank: The minimum output dimension, if the features are reduced.
        ridge: Added to the variances, as a multiple of their mean.

    Returns:
        A matrix of shape (dim, n_features).
    """
    std, n_classes = stats.compute_feature_stds(data.features), int(data.class_indices[-1]) + 1
    dim = max(_MIN_UNREGULARIZED_DIM, len(data.features) // (2 * _SAMPLES_PER_DIM), rank or 0)
    data, basis = replace(data, features=data.features / std), None
    if len(std) > dim + n_classes:
        leading = stats.estimate_principal_subspace(data.features.float(), dim, seed=0)
        basis = torch.linalg.qr(torch.cat([data.compute_between_factor().mT, leading], 1)).Q.mT
        data = data.apply_components(basis)
    eigvecs, variances = stats.decompose_scatter(stats.compute_covariance(data.features))
    whitening = eigvecs * (variances + ridge * (float(variances.mean()) or 1)).rsqrt()[:, None]
    whitening = compute_class_directions(data.apply_components(whitening))[0] @ whitening
    return (whitening if basis is None else whitening @ basis) / std
