"""Validate an estimator's inputs, and convert them to arrays."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.validation import validate_data

from torchml.checks.labels import IGNORE_INDEX, encode_labels, factorize_labels, normalize_label
from torchml.checks.memory import require_memory
from torchml.checks.tensors import convert_tensor_to_numpy

# The values, and a metric that inverts their scale, must be representable in float32.
_MAX_MAGNITUDE = 1e30

# Whether the normalized label of a pair or tuple means "similar" or "in the correct order".
_IS_POSITIVE: dict[Any, bool] = {1: True, "True": True, -1: False, 0: False, "False": False}

# Called with (n_samples, n_features) before the values are read. It raises if they are too many.
MemoryCheck = Callable[[int, int], None]


def validate_X(
    estimator: BaseEstimator,
    X: Any,
    *,
    reset: bool,
    min_samples: int | None = None,
    check_memory: MemoryCheck | None = None,
    densify: bool = True,
) -> np.ndarray:
    """Return `X` as a finite array of shape (n_samples, n_features).

    Args:
        estimator: Holds the number and names of the features.
        X: An array, DataFrame, tensor or sparse matrix.
        reset: Whether to record the features on `estimator`, or to compare them with it.
        min_samples: The default is 2 with `reset`, and otherwise 1.
        check_memory: Called with the shape.
        densify: Whether to convert a sparse matrix to an array.
    """
    options = {"reset": reset, "accept_sparse": "csr", "ensure_all_finite": False}
    X, min_samples = convert_tensor_to_numpy(X), min_samples or (2 if reset else 1)
    features = validate_data(estimator, X, ensure_min_samples=min_samples, **options)
    if check_memory:
        check_memory(*features.shape)
    if issparse(features):
        if not densify and (np.abs(features.data) < _MAX_MAGNITUDE).all():
            return features
        remedy = "fewer samples, or a TruncatedSVD"
        # 8 bytes per float64 element.
        require_memory(8 * prod(features.shape), "X as a dense array", remedy)
        features = features.toarray()
    if reset and 0 < max(float(features.max()), -float(features.min())) < 1 / _MAX_MAGNITUDE:
        raise ValueError(f"all of X is under {1 / _MAX_MAGNITUDE:g} in magnitude, so rescale it")
    return _validate_range(features, "X", getattr(estimator, "feature_names_in_", None))


def validate_y(y: Any) -> Any:
    """Require `y`, and flatten a column vector with a warning, as scikit-learn does."""
    if y is None:
        raise ValueError("this estimator requires y to be passed, but the target y is None")
    shape = np.shape(y) if type(y) is list and y and type(y[0]) is list else getattr(y, "shape", ())
    return column_or_1d(convert_tensor_to_numpy(y), warn=True) if shape[1:] == (1,) else y


def validate_targets(y: Any, n_samples: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of samples without a -100, and their targets of shape (n, n_targets)."""
    y = validate_y(y) if y is None else convert_tensor_to_numpy(y)
    try:
        targets = np.asarray(y, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"y must hold numbers ({error}). For classes, use NCA") from None
    if targets.ndim not in (1, 2) or len(targets) != n_samples or not targets.size:
        raise ValueError(f"y has shape {targets.shape}, but X has {n_samples} rows")
    targets = _validate_range(targets.reshape(n_samples, -1), "y")
    labeled_mask = (targets != IGNORE_INDEX).all(1)
    if not labeled_mask.any():
        raise ValueError(f"y has no labeled sample. The target {IGNORE_INDEX} means unlabeled")
    return labeled_mask, targets[labeled_mask]


def validate_weights(sample_weight: Any, labeled_mask: np.ndarray) -> np.ndarray:
    """Return the labeled samples' weights, scaled up if the positive ones average under 1."""
    n_samples = len(labeled_mask)
    weights = np.array(convert_tensor_to_numpy(sample_weight), dtype=float)
    weights = np.full(n_samples, weights) if weights.ndim == 0 else weights
    if weights.shape != (n_samples,):
        raise ValueError(f"sample_weight must have shape ({n_samples},), not {weights.shape}")
    for index in np.flatnonzero(~((weights >= 0) & (weights < _MAX_MAGNITUDE)))[:1]:
        raise ValueError(f"sample_weight is {weights[index]} in row {index}, but must be 0 or more")
    if np.count_nonzero(weights := weights[labeled_mask]) < 2:
        raise ValueError("sample_weight is zero for all labeled samples, or all but one")
    return weights / min(1, weights[weights > 0].mean())


def is_pair_array(X: Any) -> bool:
    """Return whether `X` has three dimensions, without converting a whole list."""
    return (X.ndim if hasattr(X, "ndim") else np.asarray(X[:1] if type(X) is list else X).ndim) == 3


def validate_tuples(
    tuples: Any, sizes: list[int], n_features: int | None, check_memory: MemoryCheck | None = None
) -> np.ndarray:
    """Return `tuples` as a finite array of shape (n_tuples, size, n_features).

    Args:
        tuples: Pairs, triplets or quadruplets of samples.
        sizes: The accepted tuple sizes.
        n_features: The required number of features, or None to accept any.
        check_memory: Called with an upper bound on the number of samples, and n_features.
    """
    name, tuples = "pairs" if max(sizes) == 2 else "tuples", convert_tensor_to_numpy(tuples)
    array = check_array(tuples, allow_nd=True, ensure_2d=False, ensure_all_finite=False)
    if array.shape[1:] not in [(size, n_features or array.shape[-1] or 1) for size in sizes]:
        shapes = " or ".join(f"({name}, {size}, {n_features or 'columns'})" for size in sizes)
        raise ValueError(
            f"{name} must have shape {shapes}, not {array.shape}. For row indices, pass X[{name}]"
        )
    if check_memory:
        check_memory(max(sizes) * len(array), array.shape[2])
    return _validate_range(array, name)


def validate_pair_labels(
    y: Any, n_pairs: int, allow_all_similar: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mask of labeled pairs, whether each of those is similar, and the labels.

    The label of dissimilar pairs comes first. With `allow_all_similar`, dissimilar pairs are
    optional, and `y=None` marks every pair similar.
    """
    y = np.ones(n_pairs) if y is None and allow_all_similar else validate_y(y)
    indices, labels = encode_labels(y, n_pairs, "y", "pairs")
    is_similar = np.array([_IS_POSITIVE.get(normalize_label(label)) for label in labels])
    if is_similar.tolist() not in ([0, 1], [1, 0], [1] if allow_all_similar else None):
        raise ValueError(
            "y must have both similar pairs (1 or True) and dissimilar ones (-1, 0 or False), "
            f"but its labels are {labels[:5].tolist()}"
        )
    sorted_labels = np.array(labels[is_similar.argsort()].tolist())
    return indices >= 0, is_similar[indices[indices >= 0]], sorted_labels


def validate_tuple_labels(y: Any, n_tuples: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of labeled tuples, and whether each of those is in the correct order."""
    y = np.ones(n_tuples) if y is None else validate_y(y)
    indices, labels = encode_labels(y, n_tuples, "y", "tuples")
    is_ordered = np.array([_IS_POSITIVE.get(normalize_label(label)) for label in labels])
    if not len(labels) or None in is_ordered:
        raise ValueError(
            "y must be 1 or True for a tuple in the correct order, and -1, 0 or False for a "
            f"reversed one, but its labels are {labels[:5].tolist()}"
        )
    return indices >= 0, is_ordered[indices[indices >= 0]]


def group_indices_by_label(y: Any, n_samples: int, name: str = "y") -> list[tuple[Any, np.ndarray]]:
    """Return each distinct value of `y` with the indices of its samples, sorted by value."""
    indices, labels = factorize_labels(validate_y(y), n_samples, name)
    groups = np.split(indices.argsort(kind="stable"), np.bincount(indices).cumsum()[:-1])
    return list(zip(pd.Series(labels), groups, strict=True))


def _validate_range(values: np.ndarray, name: str, column_names: Any = None) -> np.ndarray:
    if not -_MAX_MAGNITUDE < float(values.min()) <= float(values.max()) < _MAX_MAGNITUDE:
        row, *_, column = index = np.argwhere(~(np.abs(values.astype(float)) < _MAX_MAGNITUDE))[0]
        value = float(values[tuple(index)])
        problem = "NaN" if np.isnan(value) else f"{value:g}, past the limit of {_MAX_MAGNITUDE:g},"
        raise ValueError(
            f"{name} contains {problem} in row {row}, column "
            f"{column if column_names is None else repr(column_names[column])}. "
            "Drop or replace such values, for example with sklearn.impute.SimpleImputer"
        )
    return values
