"""The layer whose tasks weight the dimensions of one low-rank space."""

from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchml.linalg import matmul, promote_to_float32, require_positive
from torchml.manifolds import PositiveDiagonal
from torchml.nn.layers.linear_metric import Device, DType
from torchml.nn.layers.low_rank import LowRankMahalanobis
from torchml.nn.layers.task_metric import TaskMetric
from torchml.nn.manifold_module import require_on_manifold


class SharedSubspace(TaskMetric):
    """Learns Mₜ = LᵀWₜL with Wₜ = diag(wₜ), and maps x to √wₜ ⊙ Lx.

    L starts as a random orthogonal projection, and every weight at 1. Train it with
    `RiemannianAdamW` or one of geoopt's optimizers.

    Args:
        in_features: The dimension of the input.
        out_features: The dimension of the shared subspace, at most `in_features`.
        num_tasks: The number of tasks.
        device: The device of the parameters.
        dtype: Their dtype.

    Attributes:
        weight: L, of shape (out_features, in_features).
        task_weights: The wₜ, a `geoopt.ManifoldParameter` of shape (num_tasks, out_features).

    Shape:
        Input (..., in_features). Output (..., num_tasks, out_features), or with `task`
        (..., out_features).

    Examples:
        >>> torchml.nn.SharedSubspace(8, 4, num_tasks=3)(torch.randn(2, 8)).shape
        torch.Size([2, 3, 4])
    """

    task_weights: nn.Parameter

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_tasks: int,
        *,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(in_features, out_features, num_tasks)
        weight = LowRankMahalanobis(in_features, out_features, device=device, dtype=dtype).weight
        self.weight = nn.Parameter(promote_to_float32(weight.detach()))
        ones = torch.ones(num_tasks, out_features, device=device, dtype=dtype)
        self._register_manifold_parameter("task_weights", ones, PositiveDiagonal())

    @classmethod
    def from_components(
        cls, components: ArrayLike, task_weights: ArrayLike, *, dtype: DType = None
    ) -> Self:
        """Create a layer from copies of L and the task weights.

        Args:
            components: L, of shape (out_features, in_features).
            task_weights: The positive wₜ, of shape (num_tasks, out_features).
            dtype: By default, that of `components`, and at least float32.
        """
        weight = LowRankMahalanobis.from_components(components, dtype=dtype).weight
        weights = torch.as_tensor(task_weights).detach().to(weight, copy=True).contiguous()
        if weights.ndim != 2 or weights.shape[1] != len(weight):
            shape = f"(num_tasks, {len(weight)})"
            raise ValueError(f"task_weights must have shape {shape}, not {tuple(weights.shape)}")
        require_on_manifold(PositiveDiagonal(), weights, "task_weights")
        layer = cls(weight.shape[1], len(weight), len(weights), device="meta")
        layer.weight, layer.task_weights = weight, nn.Parameter(PositiveDiagonal().projx(weights))
        return layer

    def reset_parameters(self) -> None:
        nn.init.orthogonal_(self.weight)
        nn.init.ones_(self.task_weights)

    def penalty(self) -> Tensor:
        """Return the effective rank (Σ√eᵢ)² / Σeᵢ, where eᵢ = meanₜ(wₜᵢ)·‖Lᵢ‖²."""
        energies = self.task_weights.mean(0) * self.weight.square().sum(1)
        return (energies / energies.sum().clamp_min(1e-30)).clamp_min(1e-20).sqrt().sum().square()

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, num_tasks={self.num_tasks}"

    def _compute_scales(self) -> Tensor:
        require_positive(self.task_weights)
        return self.task_weights.sqrt()

    def _compute_components(self, task: int) -> Tensor:
        return self._compute_scales()[task].unsqueeze(1) * self.weight

    def _embed_all_tasks(self, features: Tensor) -> Tensor:
        shared = matmul(features, self.weight.mT)
        return shared.unsqueeze(-2) * self._compute_scales().to(shared.dtype)

    def _embed_per_sample(self, features: Tensor, tasks: Tensor) -> Tensor:
        shared = matmul(features, self.weight.mT)
        return shared * self._compute_scales()[tasks].to(shared.dtype)
