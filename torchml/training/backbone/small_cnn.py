"""A small convolutional network to train from scratch."""

from itertools import pairwise

import torch
from torch import Tensor, nn

# A finer grid keeps more spatial information, and gives the linear layer more weights to fit.
_GRID_SIZE = 3


class SmallCNN(nn.Module):
    """Three convolution blocks and a linear layer, for images from 8 × 8 to about 32 × 32 pixels.

    Args:
        out_features: The output dimension. None omits the linear layer, so that a metric layer can
            replace it. `SmallCNN.features(height, width)` then gives the output dimension.
        in_channels: The number of image channels.

    Shape:
        - Input: (batch_size, in_channels, height, width).
        - Output: (batch_size, out_features).

    Examples:
        >>> SmallCNN(16)(torch.rand(2, 1, 28, 28)).shape
        torch.Size([2, 16])
    """

    def __init__(self, out_features: int | None = 64, in_channels: int = 1) -> None:
        super().__init__()
        self.out_features, self.in_channels = out_features, in_channels
        self.blocks = nn.Sequential()
        for channels in pairwise([in_channels, 32, 64, 64]):
            conv = nn.Conv2d(*channels, kernel_size=3, padding=1, bias=False)
            self.blocks.extend([conv, nn.BatchNorm2d(channels[1]), nn.MaxPool2d(2), nn.ReLU()])
        if out_features is not None:
            self.linear = nn.Linear(64 * _GRID_SIZE**2, out_features)

    @staticmethod
    def features(height: int, width: int) -> int:
        """Return the output dimension of `SmallCNN(None)` for images of `height` × `width`."""
        return 64 * (height // 8) * (width // 8)

    def forward(self, images: Tensor) -> Tensor:
        feature_map = self.blocks(images)
        if self.out_features is None:
            return feature_map.flatten(1)
        return self.linear(_pool_dimension(_pool_dimension(feature_map, 2), 3).flatten(1))


def _pool_dimension(feature_map: Tensor, dim: int) -> Tensor:
    """Equal to `AdaptiveAvgPool2d` along `dim`, which fails on MPS and in deterministic mode."""
    size = feature_map.shape[dim]
    bounds = ((i * size // _GRID_SIZE, -(-(i + 1) * size // _GRID_SIZE)) for i in range(_GRID_SIZE))
    cells = [feature_map.narrow(dim, start, end - start).mean(dim) for start, end in bounds]
    return torch.stack(cells, dim)
