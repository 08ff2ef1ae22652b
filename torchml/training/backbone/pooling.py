"""Pool a feature map into several feature blocks, which a head then weights."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from torchml.linalg import disable_autocast, promote_to_float32

# More cells keep more spatial information, and are less invariant to translation.
_STRIPE_COUNT, _GRID_SIZE = 4, 3
# A cell sums adjacent channels to keep at most this many. More raise the feature dimension.
_MAX_CELL_CHANNELS = 128
# Keeps the gradient of the cube root finite, and lets an all-zero block be normalized.
_EPSILON = 1e-6
# The cube of a larger activation would overflow float32.
_MAX_ACTIVATION = 1e11


def pool_feature_map(feature_map: Tensor) -> list[Tensor]:
    """Compute average pooling, GeM pooling with p = 3, horizontal stripes and a grid.

    Args:
        feature_map: Shape (batch_size, height, width, channels).

    Returns:
        Those four L2-normalized blocks, each of shape (batch_size, block_dim).
    """
    _, height, width, channels = feature_map.shape
    with disable_autocast(feature_map):
        pixels = promote_to_float32(feature_map).flatten(1, 2)
        gem = pixels.clamp(_EPSILON, _MAX_ACTIVATION).pow(3).mean(1).pow(1 / 3)
        # A matrix product, since adaptive pooling fails on MPS for sizes that do not divide.
        cell_weights = [
            torch.kron(_compute_overlaps(m, height, pixels), _compute_overlaps(n, width, pixels))
            for m, n in [(_STRIPE_COUNT, 1), (_GRID_SIZE, _GRID_SIZE)]
        ]
        cells = torch.cat(cell_weights) @ pixels
        average = cells[:, :_STRIPE_COUNT].mean(1)
        group_size = -(-channels // _MAX_CELL_CHANNELS)
        cells = pad(cells, (0, -channels % group_size)).unflatten(2, (-1, group_size)).sum(3)
        blocks = average, gem, cells[:, :_STRIPE_COUNT], cells[:, _STRIPE_COUNT:]
        return [normalize_block(block.flatten(1)) for block in blocks]


def normalize_block(block: Tensor) -> Tensor:
    """L2-normalize `block` of shape (batch_size, block_dim), in at least float32."""
    return normalize(promote_to_float32(block) + _EPSILON)


def _compute_overlaps(cell_count: int, pixel_count: int, like: Tensor) -> Tensor:
    """Return the fraction of each cell that each pixel covers, as (cell_count, pixel_count)."""
    pixel_size = cell_count / pixel_count
    starts = torch.arange(pixel_count, device=like.device, dtype=like.dtype) * pixel_size
    offsets = starts - torch.arange(cell_count, device=like.device, dtype=like.dtype)[:, None]
    return (offsets + pixel_size).clamp(0, 1) - offsets.clamp(0, 1)
