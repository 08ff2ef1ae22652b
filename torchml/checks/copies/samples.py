"""Distinguish duplicate samples from independent samples that happen to be equal."""

from math import log

import numpy as np
import torch
from torch import Tensor

from torchml.linalg import disable_autocast, precise_matmul

# Equal samples are independent if a sample is expected to have this many equals at random. A lower
# value lets duplicates inflate a score, and a higher one merges samples of a few categories.
_MAX_EXPECTED_COLLISIONS = 3
# The frequency of each feature value is estimated on about this many distinct samples.
_FREQUENCY_SUBSET_SIZE = 2000
# With this many distinct samples, a common divisor of their counts means a repeated dataset.
_MIN_COUNTS_FOR_DIVISOR = 12
# Samples this close, as a fraction of each feature's scale, differ only by rounding. The batch size
# moves a network's output by up to about 1e-5, and a different input by far more.
_RELATIVE_TOLERANCE = 1e-4
# The dimension of the random projection (the sketch), the samples per tensor that estimate the
# feature scales, and the samples per chunk. Raising the first two makes a false match rarer.
_SKETCH_DIM, _SCALE_SUBSET_SIZE, _CHUNK_SIZE = 8, 256, 4096


def originals(samples: Tensor) -> Tensor:
    """Return, for each sample, the index of the first sample of which it is a duplicate.

    Samples that are equal up to rounding are duplicates, whatever their labels and their number,
    unless the features have so few values that independent samples would often be equal too.

    Args:
        samples: Shape (n_samples, n_features).

    Returns:
        Indices of shape (n_samples,). A sample that duplicates no earlier one has its own index.

    Examples:
        >>> originals(torch.tensor([[0.3, 1.7], [2.1, 0.4], [0.3, 1.7]])).tolist()
        [0, 1, 0]
    """
    return drop_coincidental_matches(find_equal_samples([samples]), samples)


def find_equal_samples(tensors: list[Tensor], precision: float = 0) -> Tensor:
    """Find, for each sample, the first sample that equals it up to rounding.

    Args:
        tensors: Samples of shape (n_i, n_features), which are indexed as if concatenated.
        precision: The relative error of any tensor that has been cast to half precision.

    Returns:
        Indices of shape (sum of n_i,).
    """
    tensors = [tensor if tensor.is_floating_point() else tensor.float() for tensor in tensors]
    subset = torch.cat([tensor[:: len(tensor) // _SCALE_SUBSET_SIZE + 1] for tensor in tensors])
    subset, device = subset.cpu(), subset.device  # CUDA has no deterministic median along a dim.
    center = subset.median(0).values
    deviations = (subset - center).abs()
    scale = deviations.where(deviations > 0, torch.nan).nanmedian(0).values
    finfo = torch.finfo(subset.dtype)
    if precision or subset.dtype != torch.float64:
        # A network's rounding error is as large in a low-variance feature as in the others.
        scale = scale.fmax(scale.nanmedian())
    tolerance = max(_RELATIVE_TOLERANCE, precision) * scale
    tolerance += max(4 * finfo.eps, precision) * center.abs()
    tolerance = tolerance.nan_to_num(_RELATIVE_TOLERANCE).clamp_min(finfo.tiny)
    # A random projection roughly preserves distances, and sorting along it finds close samples.
    generator = torch.Generator().manual_seed(0)
    projection = torch.randn(len(center), _SKETCH_DIM, generator=generator, device="cpu")
    projection = projection.to(device, subset.dtype) / projection.numel() ** 0.5
    center, tolerance = center.to(device), tolerance.to(device)
    chunks = ((chunk - center) / tolerance for x in tensors for chunk in x.split(_CHUNK_SIZE))
    with disable_autocast(center):
        sketch = torch.cat([precise_matmul(chunk, projection) for chunk in chunks]).cpu().numpy()
    return torch.from_numpy(_find_first_neighbors(sketch)).to(device)


def drop_coincidental_matches(first_indices: Tensor, samples: Tensor) -> Tensor:
    """Reset a sample's index to its own where independent samples would be equal by coincidence.

    Args:
        first_indices: The result of `find_equal_samples`, of shape (n_samples,).
        samples: Shape (n_samples, n_features).

    Returns:
        Indices of shape (n_samples,).
    """
    identity = torch.arange(len(samples), device=samples.device)
    if first_indices.equal(identity):
        return identity
    distinct, counts = first_indices.unique(return_counts=True)
    divisor = np.gcd.reduce(counts.cpu().numpy()) if len(counts) >= _MIN_COUNTS_FOR_DIVISOR else 1
    repeated = distinct[counts > 1]
    subset = samples[distinct[:: len(distinct) // _FREQUENCY_SUBSET_SIZE + 1]]
    threshold = log(_MAX_EXPECTED_COLLISIONS * divisor / len(samples))
    is_improbable = _estimate_log_probability(samples[repeated], subset) < threshold
    return first_indices.where(torch.isin(first_indices, repeated[is_improbable]), identity)


def find_first_occurrences(keys: Tensor) -> Tensor:
    """Return the index of the first occurrence of each of `keys`. Both have shape (n,)."""
    sorted_keys, order = keys.sort(stable=True)
    return order[torch.searchsorted(sorted_keys, keys)]


def hash_samples(samples: Tensor) -> Tensor:
    """Hash `samples` of shape (n_samples, n_features) to int64 values of shape (n_samples,)."""
    if samples.is_mps:  # MPS has no float64.
        return hash_samples(samples.cpu()).to(samples.device)
    generator = torch.Generator().manual_seed(0)
    salts = torch.randint(2**62, samples.shape[1:], generator=generator).to(samples.device) * 2 + 1
    hashes = []
    for chunk in samples.split(2**18 // samples.shape[1] + 1):
        # Adding zero gives -0.0 the bits of 0.0.
        bits = (chunk.double() + 0.0).contiguous().view(torch.int64)
        hashes.append((bits >> 32).bitwise_xor_(bits).mul_(salts).sum(1))
    return torch.cat(hashes)


def _estimate_log_probability(samples: Tensor, subset: Tensor) -> Tensor:
    """Return each sample's log probability, with features drawn independently from `subset`."""
    columns, values = subset.mT.sort().values.contiguous(), samples.mT.contiguous()
    counts = torch.searchsorted(columns, values, right=True) - torch.searchsorted(columns, values)
    # A continuous value's occurrence in its own sample is no evidence that it could recur.
    is_continuous = (columns % 1 != 0).any(1, keepdim=True) & (columns[:, :1] != columns[:, -1:])
    return ((counts - is_continuous.long()).clamp_min(0) / len(subset)).log().sum(0)


def _find_first_neighbors(sketch: np.ndarray) -> np.ndarray:
    """Return, for each sample, the index of the first sample within a distance of about 1."""
    indices = np.arange(len(sketch))
    # A third sample may sort between two close ones along one axis, but rarely along three.
    for coordinates in sketch.T[:3]:
        order = coordinates.argsort()
        with np.errstate(over="ignore", invalid="ignore"):
            is_close = np.square(np.diff(sketch[order], axis=0)).sum(1) <= 1
        if is_close.any():
            run_indices = np.r_[0, np.cumsum(~is_close)]
            run_starts = np.flatnonzero(np.r_[True, ~is_close])
            indices[order] = np.minimum.reduceat(indices[order], run_starts)[run_indices]
        elif not (np.diff(coordinates[order]) <= 1).any():
            break
    # In dense one-dimensional data, close neighbors form chains whose ends are far apart.
    indices = indices[indices]
    with np.errstate(over="ignore", invalid="ignore"):
        chained = np.flatnonzero(np.square(sketch - sketch[indices]).sum(1) > 4)
    if len(chained):
        hashes = hash_samples(torch.from_numpy(sketch[chained]))
        indices[chained] = chained[find_first_occurrences(hashes).numpy()]
    return indices
