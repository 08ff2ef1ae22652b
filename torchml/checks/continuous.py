"""Distinguish a continuous target from numbered classes."""

from typing import Any

import numpy as np

from torchml.checks.tensors import convert_tensor_to_numpy

# Up to this many distinct numbers, such as ratings, are always classes.
MAX_DISCRETE_VALUES = 20
# The maximum squared distance between the feature means of adjacent labels, relative to sampling
# noise. A continuous target gives about 1, and a higher limit would reject overlapping classes.
_MAX_STEP_TO_NOISE_RATIO = 1.25
# The z-score above which a trend of a feature over the sorted labels is significant.
_MIN_TREND_Z_SCORE = 5
# More features would detect a weaker trend, and take longer.
_MAX_SAMPLED_FEATURES = 64


def is_continuous_target(
    values: np.ndarray, n_samples: int, features: Any, value_indices: np.ndarray | None
) -> bool:
    """Return whether labels are measurements and not class identifiers.

    They are if most are distinct fractions, or if the features vary smoothly with them.

    Args:
        values: The sorted distinct labels, of shape (n_values,).
        n_samples: The number of labeled samples.
        features: An array or tensor of shape (n_samples, n_features), or None if unknown.
        value_indices: Each sample's index into `values`, or None if unknown.
    """
    if values.dtype.kind not in "iuf" or len(values) <= MAX_DISCRETE_VALUES:
        return False
    is_integer = not (values % 1).any()
    if not is_integer and len(values) > n_samples / 2:
        return True
    if features is None or value_indices is None:
        return False
    requires_trend = is_integer and not _has_smooth_density(values, value_indices)
    return _has_smooth_features(features, value_indices, requires_trend)


def _has_smooth_density(values: np.ndarray, value_indices: np.ndarray) -> bool:
    """Return whether the log density of the labels is significantly autocorrelated."""
    log_density = np.log(np.bincount(value_indices) / np.gradient(values.astype(float)).clip(1))
    log_density -= log_density.mean()
    standard_error = log_density @ log_density / len(values) ** 0.5
    # Adjacent values share a spacing in `np.gradient`, so the lag is 2.
    return log_density[2:] @ log_density[:-2] > (_MIN_TREND_Z_SCORE - 1) * standard_error


def _has_smooth_features(features: Any, value_indices: np.ndarray, requires_trend: bool) -> bool:
    """Return whether samples with adjacent labels are as similar as samples with equal labels."""
    counts = np.bincount(value_indices)
    if np.ptp(counts) <= 1 < counts.min():
        return False  # Only classes are collected in equal numbers.
    stride = features.shape[1] // _MAX_SAMPLED_FEATURES + 1
    x = np.array(convert_tensor_to_numpy(features[:, ::stride]), dtype=float)
    x -= x.mean(0)
    std = np.sqrt(np.einsum("ij,ij->j", x, x) / len(x))
    means = np.stack([np.bincount(value_indices, column) for column in x.T], 1) / counts[:, None]
    means /= np.where(std > 0, std, 1)
    between_scatter = counts @ np.square(means).sum(1)
    within_variance = (len(x) * np.count_nonzero(std) - between_scatter) / (len(x) - len(counts))
    steps = np.square(np.diff(means, axis=0)).sum(1) / (1 / counts[1:] + 1 / counts[:-1])
    if not steps.mean() <= _MAX_STEP_TO_NOISE_RATIO * within_variance:
        return False
    # Features that are independent of the labels also pass that test, but have no trend.
    means -= means.mean(0)
    ranks = np.linspace(-1, 1, len(counts))
    standard_errors = ranks.std() * means.std(0).clip(1e-12) * len(counts) ** 0.5
    return not requires_trend or (abs(ranks @ means) / standard_errors).max() > _MIN_TREND_Z_SCORE
