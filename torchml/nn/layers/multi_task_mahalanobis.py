"""The layer with a common metric plus one for each task."""

from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchml.checks.tensors import require_matrix_memory
from torchml.linalg import cholesky, matmul, symmetrize
from torchml.manifolds import SPD
from torchml.nn.layers.linear_metric import Device, DType
from torchml.nn.layers.mahalanobis import Mahalanobis
from torchml.nn.layers.task_metric import TaskMetric
from torchml.nn.manifold_module import require_on_manifold

# Each Mₜ is initialized to this multiple of the identity, and M₀ to the remainder.
# Steps are relative to a matrix's norm, so equal fractions let M₀ and Mₜ learn equally fast.
_TASK_FRACTION = 0.5


class MultiTaskMahalanobis(TaskMetric):
    """Learns SPD matrices M₀ and Mₜ, and maps x by the Cholesky factor of M₀ + Mₜ.

    Each starts as half the identity. Train it with `RiemannianAdamW` or one of geoopt's optimizers.

    Args:
        in_features: The dimension of the input, and of the output.
        num_tasks: The number of tasks.
        device: The device of the parameters.
        dtype: Their dtype.

    Attributes:
        weight: M₀, a `geoopt.ManifoldParameter` of shape (in_features, in_features).
        task_metrics: The Mₜ, a `geoopt.ManifoldParameter` of shape
            (num_tasks, in_features, in_features).

    Shape:
        Input (..., in_features). Output (..., num_tasks, in_features), or with `task`
        (..., in_features).

    Examples:
        >>> torchml.nn.MultiTaskMahalanobis(8, num_tasks=3)(torch.randn(2, 8), task=1).shape
        torch.Size([2, 8])
    """

    task_metrics: nn.Parameter

    def __init__(
        self, in_features: int, num_tasks: int, *, device: Device = None, dtype: DType = None
    ) -> None:
        super().__init__(in_features, in_features, num_tasks)
        names = "MultiTaskMahalanobis", "SharedSubspace"
        require_matrix_memory(num_tasks + 1, in_features, *names, device)
        common = torch.empty(in_features, in_features, device=device, dtype=dtype)
        manifold = SPD()  # Sharing it tells `RiemannianAdamW` to step their scales together.
        self._register_manifold_parameter("weight", common, manifold)
        self._register_manifold_parameter("task_metrics", common.repeat(num_tasks, 1, 1), manifold)
        self.reset_parameters()

    @classmethod
    def from_metrics(
        cls, common: ArrayLike, task_metrics: ArrayLike, *, dtype: DType = None
    ) -> Self:
        """Create a layer from copies of the SPD matrices M₀ and Mₜ.

        Args:
            common: M₀, of shape (in_features, in_features).
            task_metrics: The Mₜ, of shape (num_tasks, in_features, in_features).
            dtype: By default, that of `common`, and at least float32.
        """
        weight = Mahalanobis.from_metric(common, dtype=dtype).weight
        matrices = torch.as_tensor(task_metrics).detach().to(weight)
        if matrices.shape[1:] != weight.shape:
            shape = f"(num_tasks, {len(weight)}, {len(weight)})"
            raise ValueError(f"task_metrics must have shape {shape}, not {tuple(matrices.shape)}")
        require_on_manifold(SPD(), matrices, "task_metrics")
        layer = cls(len(weight), len(matrices), device="meta")
        layer.weight, layer.task_metrics = weight, nn.Parameter(symmetrize(matrices).contiguous())
        return layer

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.zero_().diagonal().fill_(1 - _TASK_FRACTION)
        self.task_metrics.zero_().diagonal(dim1=1, dim2=2).fill_(_TASK_FRACTION)

    def penalty(self) -> Tensor:
        """Return the mean of ‖Mₜ‖²/‖M₀ + Mₜ‖² in the Frobenius norm, the task-specific fraction."""
        total_norms = (self.weight + self.task_metrics).norm(dim=(1, 2))
        return (self.task_metrics.norm(dim=(1, 2)) / total_norms).square().mean()

    def extra_repr(self) -> str:
        return f"{self.in_features}, num_tasks={self.num_tasks}"

    def _compute_components(self, task: int) -> Tensor:
        return cholesky(self.weight + self.task_metrics[task])

    def _embed_all_tasks(self, features: Tensor) -> Tensor:
        factors = cholesky(self.weight + self.task_metrics)
        return matmul(features, factors.flatten(0, 1).mT).unflatten(-1, (self.num_tasks, -1))

    def _embed_per_sample(self, features: Tensor, tasks: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not tasks.numel():
            embeddings = self._embed_all_tasks(features)
            return embeddings.take_along_dim(tasks[..., None, None], -2).squeeze(-2)
        sorted_tasks, order = tasks.flatten().sort()
        batch_tasks, counts = sorted_tasks.unique_consecutive(return_counts=True)
        factors = cholesky(self.weight + self.task_metrics[batch_tasks]).unbind()
        groups = features.reshape(-1, self.in_features)[order].split(counts.tolist())
        outputs = [matmul(group, factor.mT) for group, factor in zip(groups, factors, strict=True)]
        return torch.cat(outputs)[order.argsort()].view(features.shape)
