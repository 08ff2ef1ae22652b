"""The two multi-task models for `minimize_lmnn`, which concatenate the tasks' embeddings."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchml.functional import multi_task_objective, subspace_objective
from torchml.functional.subspace import embed_in_subspace, embed_multi_task
from torchml.linalg import precise_matmul
from torchml.solvers.lmnn.model import MarginModel
from torchml.solvers.lmnn.preconditioning import Preconditioning
from torchml.solvers.lmnn.triplets import SmoothedHingeLoss
from torchml.stats import MultiTaskSamples

# Each task-specific factor is initialized to this multiple of L₀. At 0 its gradient would be 0.
_TASK_FACTOR_SCALE = 0.3


class _MultiTaskModel(MarginModel):
    def __init__(self, data: MultiTaskSamples, setup: Preconditioning, penalty: float) -> None:
        x, classes = data.features @ setup.whitening.mT, [task.class_indices for task in data.tasks]
        super().__init__(x, classes, setup.initial, setup.penalty_weights)
        self._tasks = [task.indices for task in data.tasks]
        self._task_sizes = [len(indices) for indices in self._tasks]
        self._trace_penalty = (penalty * setup.squared_norms).to(self.features)
        self.is_penalized |= penalty > 0

    def prune_rank(self, point: Tensor) -> Tensor:
        return point


class SubspaceModel(_MultiTaskModel):
    """The model of `functional.subspace_objective`, with a point of shape (rank, p + n_tasks).

    The point concatenates L and the square roots of the task weights, which are unconstrained. L is
    penalized by its distance to the nearest rotation of L₀, so the tasks can rotate the dimensions.

    Args:
        data: The whitened samples and their tasks.
        setup: L₀, its penalty and the preconditioner.
        penalty: λ, the weight of the mean of tr Mₜ.
        coupling: The strength, in pseudo-samples, of the penalty on the variance of the square
            roots across tasks.

    Attributes:
        frozen_columns: The columns of the point whose gradient is set to 0.
    """

    frozen_columns = slice(0)

    def __init__(
        self, data: MultiTaskSamples, setup: Preconditioning, penalty: float, coupling: float = 0
    ) -> None:
        super().__init__(data, setup, penalty)
        n_tasks, (rank, self._n_features) = len(data.tasks), setup.initial.shape
        self._coupling = coupling * setup.scale**2 / sum(self._task_sizes)
        # With this scale, the objective has similar curvature in the square roots and in L.
        self._scale = (n_tasks * rank) ** 0.5
        self.initial_point = pad(self.initial_point, (0, n_tasks), value=1 / self._scale)

    def split_point(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """Return L, of shape (rank, p), and the weights' square roots, of shape (n_tasks, rank)."""
        sqrt_weights = (point[:, self._n_features :].mT * self._scale).contiguous()
        return point[:, : self._n_features], sqrt_weights

    def embed(self, point: Tensor) -> Tensor:
        return embed_in_subspace(*self.split_point(point), self.features, self._tasks)

    def evaluate(self, point: Tensor, loss: SmoothedHingeLoss) -> tuple[float, Tensor]:
        components, roots = self.split_point(point)
        value = subspace_objective(
            components, roots, self.features, self._tasks, lmnn=loss, penalty=self._trace_penalty
        ).item()
        shared_grad, log_root_grads = roots.new_zeros(len(self.features), len(components)), []
        splits = (x.split(self._task_sizes) for x in (loss.embeddings, loss.compute_gradient()))
        for indices, root, embeddings, grad in zip(self._tasks, roots, *splits, strict=True):
            log_root_grads.append(torch.linalg.vecdot(embeddings, grad, dim=0))
            shared_grad.index_add_(0, indices, grad.mul_(root))
        factor_grad = precise_matmul(shared_grad.mT, self.features)
        factor_grad.addcmul_(components, roots.square().mean(0).outer(self._trace_penalty), value=2)
        roots_grad = torch.stack(log_root_grads).div_(roots).nan_to_num_(0)
        roots_grad.addcmul_(roots, components.square() @ self._trace_penalty, value=2 / len(roots))

        centered_roots = roots - roots.mean(0)
        value += self._coupling * centered_roots.norm().item() ** 2
        roots_grad.add_(centered_roots, alpha=2 * self._coupling)
        if self._penalty_weights is not None:
            # The nearest rotation of L₀ solves an orthogonal Procrustes problem.
            cross_gram = (components * self._penalty_weights) @ self._prior.mT
            u, _, vh = torch.linalg.svd(cross_gram.double())
            value += self._apply_penalty(components, (u @ vh).to(point) @ self._prior, factor_grad)
        gradient = torch.cat([factor_grad, roots_grad.mT * self._scale], 1)
        gradient[:, self.frozen_columns] = 0
        return value, gradient


class AdditiveModel(_MultiTaskModel):
    """The model of `functional.multi_task_objective`, with a point of shape (1 + n_tasks, p, p).

    The point stacks the factors of M₀ and of the Mₜ. The arguments are those of `SubspaceModel`.
    """

    def __init__(self, data: MultiTaskSamples, setup: Preconditioning, penalty: float) -> None:
        super().__init__(data, setup, penalty)
        # Each task contributes 1/n_tasks of the curvature, which this scale compensates.
        self._scale = len(data.tasks) ** 0.5
        task_factor = _TASK_FACTOR_SCALE / self._scale * self.initial_point
        self.initial_point = torch.stack([self.initial_point, *[task_factor] * len(data.tasks)])

    def split_point(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """Return the factor of M₀, of shape (p, p), and those of the Mₜ, (n_tasks, p, p)."""
        return point[0], point[1:] * self._scale

    def embed(self, point: Tensor) -> Tensor:
        return embed_multi_task(*self.split_point(point), self.features, self._tasks)

    def evaluate(self, point: Tensor, loss: SmoothedHingeLoss) -> tuple[float, Tensor]:
        x, tasks, penalty, dim = self.features, self._tasks, self._trace_penalty, point.shape[1]
        value = multi_task_objective(*self.split_point(point), x, tasks, lmnn=loss, penalty=penalty)
        gradient, shared_grad = point * (2 * penalty), point.new_zeros(len(x), dim)
        embedding_grads = loss.compute_gradient().split(self._task_sizes)
        for indices, grad, task_grad in zip(tasks, embedding_grads, gradient[1:], strict=True):
            shared_grad.index_add_(0, indices, grad[:, :dim])
            task_grad.add_(precise_matmul(grad[:, dim:].mT, x[indices]), alpha=self._scale)
        gradient[0] = precise_matmul(shared_grad.mT, x)
        return value.item() + self._apply_penalty(point[0], self._prior, gradient[0]), gradient
