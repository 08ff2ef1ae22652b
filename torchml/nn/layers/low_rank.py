"""The metric layer that also reduces the dimension."""

from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchml.checks.memory import require_memory
from torchml.linalg import promote_to_float32
from torchml.nn.layers.linear_metric import Device, DType, LinearMetric


class LowRankMahalanobis(LinearMetric):
    """Learns the metric M = LᵀL of rank `out_features` and maps x to Lx.

    It starts as a random orthogonal projection. Every L gives a valid metric, so L is a
    Euclidean parameter and any optimizer trains it.

    Args:
        in_features: The dimension of the input.
        out_features: The dimension of the output, at most `in_features`.
        device: The device of the parameters.
        dtype: Their dtype.

    Attributes:
        weight: L, of shape (out_features, in_features).

    Shape:
        Input (..., in_features), output (..., out_features).

    Examples:
        >>> torchml.nn.LowRankMahalanobis(16, 4)(torch.randn(2, 16)).shape
        torch.Size([2, 4])
    """

    def __init__(
        self, in_features: int, out_features: int, *, device: Device = None, dtype: DType = None
    ) -> None:
        super().__init__(in_features, out_features)
        if out_features > in_features:
            raise ValueError(f"{out_features=} exceeds {in_features=}. Are the two swapped?")
        require_memory(16 * in_features * out_features, "the layer", "a lower out_features", device)
        weight = torch.empty(out_features, in_features, device=device, dtype=dtype)
        self.weight = nn.Parameter(weight)
        self.reset_parameters()

    @classmethod
    def from_components(cls, components: ArrayLike, *, dtype: DType = None) -> Self:
        """Create a layer from a copy of L, on its device.

        Args:
            components: L, of shape (out_features, in_features).
            dtype: By default, that of `components`, and at least float32.
        """
        matrix = promote_to_float32(torch.as_tensor(components, dtype=dtype).detach())
        if matrix.ndim != 2:
            raise ValueError(f"components must be a matrix, not of shape {tuple(matrix.shape)}")
        if not matrix.isfinite().all():
            raise ValueError("components contains NaN or infinite values")
        layer = cls(matrix.shape[1], matrix.shape[0], device="meta")
        layer.weight = nn.Parameter(matrix.clone(memory_format=torch.contiguous_format))
        return layer

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.copy_(nn.init.orthogonal_(promote_to_float32(torch.empty_like(self.weight))))

    def components(self) -> Tensor:
        return self.weight

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}"
