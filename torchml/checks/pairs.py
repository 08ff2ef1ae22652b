"""Validation of index pairs, and of the weights of samples or pairs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchml.checks.tensors import convert_tensor_to_numpy


def validate_index_pairs(values: Any, n_samples: int) -> Tensor:
    """Return `values` as an int64 tensor of shape (n_pairs, 2), with indices below `n_samples`."""
    pairs = np.asarray(convert_tensor_to_numpy(values))
    if pairs.ndim != 2 or pairs.shape[1] != 2 or not len(pairs):
        raise ValueError(f"pairs must have shape (pairs, 2), with at least one, not {pairs.shape}")
    if pairs.dtype.kind not in "iu":
        raise ValueError(f"pairs must hold row numbers, as integers, not {pairs.dtype} values")
    for index in np.flatnonzero(((pairs < 0) | (pairs >= n_samples)).any(1))[:1]:
        problem = f"pair {index} is {pairs[index].tolist()}, which points outside the {n_samples}"
        raise ValueError(f"{problem} rows of features. Both columns must index that array from 0")
    return torch.from_numpy(pairs.astype(np.int64))


def validate_sample_weight(values: Any, count: int, element_name: str) -> Tensor:
    """Return `sample_weight` as a float32 tensor of shape (count,), scaled to a maximum of 1.

    Args:
        values: Non-negative weights, or None for equal ones.
        count: The number of weighted elements.
        element_name: Their plural name, such as "pairs", for the error message.
    """
    if values is None:
        return torch.ones(count)
    weights = np.array(convert_tensor_to_numpy(values), dtype=float)
    if weights.shape != (count,):
        problem = f"sample_weight must have one entry for each of the {count} {element_name}"
        raise ValueError(f"{problem}, not shape {weights.shape}")
    for index in np.flatnonzero(~np.isfinite(weights) | (weights < 0))[:1]:
        problem = f"entry {index} is {weights[index]}"
        raise ValueError(f"sample_weight must be finite and not negative, but {problem}")
    if not weights.any():
        raise ValueError("sample_weight is 0 everywhere, but needs a positive entry")
    return torch.from_numpy(weights / weights.max()).float()
