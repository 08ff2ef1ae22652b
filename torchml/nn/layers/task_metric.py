"""Base class of the layers with a metric for each task."""

import torch
from torch import Tensor

from torchml.checks.tensors import require_positive_int, require_task_index
from torchml.linalg import matmul
from torchml.nn.layers.linear_metric import MetricLayer, compute_gram, create_linear
from torchml.nn.manifold_module import ManifoldModule


class TaskMetric(MetricLayer, ManifoldModule):
    """A layer whose outputs for task t have the distance √((x − y)ᵀMₜ(x − y)). t starts at 0."""

    weight: torch.nn.Parameter

    def __init__(self, in_features: int, out_features: int, num_tasks: int) -> None:
        super().__init__(in_features, out_features)
        require_positive_int("num_tasks", num_tasks)
        self.num_tasks = num_tasks

    def components(self, task: int) -> Tensor:
        """Return Lₜ, of shape (out_features, in_features), with Mₜ = LₜᵀLₜ."""
        require_task_index(task, self.num_tasks)
        return self._compute_components(int(task))

    def metric(self, task: int) -> Tensor:
        """Return Mₜ, of shape (in_features, in_features)."""
        return compute_gram(self.components(task))

    def to_linear(self, task: int) -> torch.nn.Linear:
        """Return an independent `nn.Linear` with the task's outputs, for serving and export."""
        return create_linear(self.components(task))

    def penalty(self) -> Tensor:
        """Return the unweighted, scale-invariant regularizer to add to the loss."""
        raise NotImplementedError

    def forward(self, x: Tensor, task: int | Tensor | None = None) -> Tensor:
        """Embed features of shape (..., in_features).

        Args:
            x: The features.
            task: The task index of all samples, or a tensor of shape (...) with that of each.

        Returns:
            Embeddings of shape (..., out_features), or without `task` of shape
            (..., num_tasks, out_features).
        """
        if task is not None:
            require_task_index(task, self.num_tasks, getattr(x, "shape", ())[:-1])
        with self._defer_checks():
            features = self._prepare_input(x, self.weight.dtype)
            if task is None:
                output = self._embed_all_tasks(features)
            elif isinstance(task, Tensor):
                tasks = task.to(features.device, torch.int64).expand(x.shape[:-1])
                output = self._embed_per_sample(features, tasks)
            else:
                output = matmul(features, self._compute_components(task).mT)
        return self._cast_output(output, x)

    def _compute_components(self, task: int) -> Tensor:
        raise NotImplementedError

    def _embed_all_tasks(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def _embed_per_sample(self, features: Tensor, tasks: Tensor) -> Tensor:
        raise NotImplementedError
