"""Robust centering, and the detection of gross outliers that would dominate a scatter matrix."""

import torch
from torch import Tensor

# Quantiles are estimated from about this many samples. More would be more accurate and slower.
_SUBSAMPLE_SIZE = 500
# A gross outlier's norm is this many times the 90th percentile. A lower factor would remove valid
# samples from heavy tails.
_OUTLIER_FACTOR = 10


def estimate_median(features: Tensor) -> Tensor:
    """Estimate each feature's median. Subtracting it makes a constant feature exactly zero."""
    return _take_subsample(features).median(0).values


def subtract_median_(features: Tensor) -> Tensor:
    """Subtract each feature's median in place, and return `features`."""
    return features.sub_(estimate_median(features))


def find_outliers(features: Tensor) -> Tensor:
    """Mask the gross outliers among centered `features` of shape (n, n_features)."""
    magnitudes = _take_subsample(features).abs().sort(0).values
    # The scale is the 90th percentile, or for a sparse feature the median of its nonzero values.
    size = len(magnitudes)
    median_indices = size - (magnitudes.count_nonzero(0) + 1) // 2
    scales = magnitudes.gather(0, median_indices.clamp(size * 9 // 10, size - 1)[None])
    scales = scales.where(scales > 0, torch.inf)
    sq_norms = torch.cat([(block / scales).square().mean(1) for block in features.split(4096)])
    return sq_norms > _OUTLIER_FACTOR**2 * max(1, float(_take_subsample(sq_norms).quantile(0.9)))


def mask_minority_outliers(outlier_mask: Tensor, class_indices: Tensor) -> Tensor:
    """Clear `outlier_mask` in the classes where it covers more than half of the samples."""
    class_sizes = class_indices.bincount()
    n_outliers = class_indices[outlier_mask].bincount(minlength=len(class_sizes))
    return outlier_mask & (2 * n_outliers <= class_sizes)[class_indices]


def _take_subsample(features: Tensor) -> Tensor:
    return features[:: len(features) // _SUBSAMPLE_SIZE + 1]
