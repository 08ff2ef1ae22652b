"""Tyler's cost over all pairs within groups of samples.

Samples `x` have the shape (n_classes, n_groups, group_size, q). Distances and pair weights have
the shape (n_classes, n_groups, group_size, group_size).
"""

from collections.abc import Iterator

import torch
from torch import Tensor

# Replaces a squared distance of 0, whose logarithm is not finite.
TINY = 1 / 1e30
# Relative to the squared norms: below the first, a squared distance is float64 rounding error, and
# below the second it is too imprecise in float32.
_FLOAT64_RESOLUTION, _FLOAT32_RESOLUTION = 2e-12, 1e-4
# The pair count from which float32 amortizes its conversions, and the count that fits the cache.
_MIN_FLOAT32_PAIRS, _PAIRS_PER_BLOCK = 2**15, 2**18


def compute_squared_distances(x: Tensor, norms: Tensor | None = None) -> Tensor:
    """Return normsᵢ + normsⱼ − 2·xᵢ·xⱼ in each group. `norms` defaults to the squared norms."""
    norms = x.square().sum(-1, keepdim=True) if norms is None else norms
    ones = torch.ones_like(norms)
    return torch.cat([x, norms, ones], -1) @ torch.cat([-2 * x, ones, norms], -1).mT


def compute_pair_weights(x: Tensor, weights: Tensor, allow_float32: bool) -> Tensor:
    """Return pair weights that sum to 1 in each class, and are 0 for identical samples.

    Args:
        x: The samples.
        weights: The sample weights, of shape (n_classes, n_groups, group_size, 1), 0 for padding.
        allow_float32: Whether to return float32 if that is faster and resolves every distance.
    """
    blocks, use_float32 = [], allow_float32 and x[..., 0].numel() * x.shape[2] >= _MIN_FLOAT32_PAIRS
    if use_float32 and all(_is_float32_safe(*block) for block in _iter_blocks(x.float(), weights)):
        totals = (weights.sum(2, True).square() - weights.square().sum(2, True)).sum(1, True)
        pair_weights = (weights / totals).float() * weights.float().mT
        pair_weights.diagonal(dim1=2, dim2=3).zero_()
        return pair_weights
    for block, block_weights in _iter_blocks(x, weights):
        norms = block.square().sum(-1, keepdim=True)
        relative = compute_squared_distances(block).div_((norms + norms.mT).clamp_min_(TINY))
        pair_weights = (block_weights * block_weights.mT).mul_(relative > _FLOAT64_RESOLUTION)
        use_float32 = use_float32 and not pair_weights[relative < _FLOAT32_RESOLUTION].any()
        blocks.append(pair_weights.div_(pair_weights.sum((1, 2, 3), keepdim=True).clamp_min(TINY)))
    return torch.cat([block.float() if use_float32 else block for block in blocks])


def reweight_scatters(x: Tensor, pair_weights: Tensor, compute_cost: bool) -> tuple[Tensor, Tensor]:
    """Average δδᵀ/2d and log d over the pairs of whitened `x`, with differences δ and d = ‖δ‖².

    Returns:
        float64 tensors of shapes (n_classes, q, q) and (n_classes,). The second is 0 unless
        `compute_cost` is True.
    """
    laplacians, costs = [], []
    for block, block_weights in _iter_blocks(x, pair_weights):
        distances = compute_squared_distances(block).clamp_min_(1e-12)
        weights = block_weights / distances
        laplacians.append(block * weights.sum(3, keepdim=True) - weights @ block)
        costs.append(sum_log_distances_(distances, block_weights, compute_cost))
    scatters = x.flatten(1, 2).mT.double() @ torch.cat(laplacians).flatten(1, 2).double()
    return (scatters + scatters.mT) / 2, torch.cat(costs).double().sum((1, 2))


def sum_log_distances_(distances: Tensor, weights: Tensor, enabled: bool) -> Tensor:
    """Return Σⱼ weightsᵢⱼ·log dᵢⱼ per i, overwriting `distances`, or zeros unless `enabled`."""
    return distances.log_().mul_(weights).sum(3) if enabled else torch.zeros_like(distances[..., 0])


def _is_float32_safe(x: Tensor, weights: Tensor) -> bool:
    """Return whether float32 resolves every pairwise distance. Padding is at the origin."""
    norms = x.square().sum(-1, keepdim=True).mul_(1 - _FLOAT32_RESOLUTION).add_(weights == 0)
    margins = compute_squared_distances(x, norms)
    margins.diagonal(dim1=2, dim2=3).fill_(1)
    return bool(margins.amin() > 0)


def _iter_blocks(x: Tensor, weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    block_size = _PAIRS_PER_BLOCK // (x.shape[1] * x.shape[2] ** 2) + 1 if x.is_cpu else len(x)
    return zip(x.split(block_size), weights.split(block_size), strict=True)
