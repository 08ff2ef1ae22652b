"""Multi-task LMNN with a shared metric plus one metric per task."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np
import torch

from torchml.checks.memory import require_memory
from torchml.estimators.base.multi_task import MultiTaskEstimator
from torchml.linalg import triangularize_factor
from torchml.manifolds import SPD
from torchml.nn import MultiTaskMahalanobis
from torchml.solvers.multi_task.solve import solve_multi_task
from torchml.stats import MultiTaskSamples
from torchml.storage.pickles import migrate_attributes

# `to_module` moves this fraction of M₀ into each Mₜ, which must be positive definite in a layer.
_TRANSFERRED_FRACTION = 0.01


@migrate_attributes(_factors_="_task_components_")
@dataclass(eq=False, repr=False)
class MultiTaskLMNN(MultiTaskEstimator):
    """LMNN with the metric M₀ + Mₜ for task t (Parameswaran and Weinberger, NeurIPS 2010).

    Minimizes `LMNN`'s objective over all tasks' target neighbors, plus γ times the mean of tr Mₜ.
    It stores a full matrix per task, so prefer `SharedSubspaceLMNN` for many tasks and features.

    Args:
        n_neighbors: The number of same-class target neighbors of each sample, and the k of k-NN.
        mu: The weight of the hinge loss (push) term. The distance (pull) term has 1 − `mu`.
        alpha: The regularization strength of M₀'s factor, as in `LMNN`. At 0 the target neighbors
            are selected by Euclidean distance.
        task_penalty: γ. The trace is taken in whitened coordinates, so it is scale-invariant.
        tol: Stop when the estimated suboptimality is this fraction of the objective.
        max_iter: The maximum number of iterations.
        verbose: Whether to show a progress bar once a fit has taken three seconds.
        random_state: Seeds the subsample on which the initial whitening is selected.
        device: The device to compute on, which must support float64. The default is the CPU.

    Attributes:
        components_: The factor of M₀, of shape (n_features, n_features).
        tasks_: The names of the tasks, in order.
        classes_: The sorted labels, over all tasks if there are several label columns.
        alpha_: The α used.
        learned_share_: The weight of the learned metric in M, from 0 to 1, selected on held-out
            samples. The remainder is the initial metric.
        objective_, n_iter_, converged_: The final objective, the number of iterations, and
            whether the solver met `tol`.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> labels = np.c_[y, X[:, 0] > 6]
        >>> MultiTaskLMNN().fit(X[::3], labels[::3]).predict(X[:1]).tolist()
        [[0, 0]]
    """

    n_neighbors: int = 3
    _: KW_ONLY
    mu: float = 0.5
    alpha: float | Literal["auto"] = "auto"
    task_penalty: float = 2.0

    def to_module(self, dtype: torch.dtype | None = None) -> MultiTaskMahalanobis:
        """Return a trainable layer in `dtype` on the CPU, whose task i is `tasks_[i]`."""
        shared = (1 - _TRANSFERRED_FRACTION) * self.get_mahalanobis_matrix()
        per_task = np.stack([self.get_mahalanobis_matrix(task) - shared for task in self.tasks_])
        dtype = dtype or torch.get_default_dtype()
        metrics = (SPD().projx(torch.tensor(metric, dtype=dtype)) for metric in (shared, per_task))
        return MultiTaskMahalanobis.from_metrics(*metrics)

    def _fit_data(self, data: MultiTaskSamples) -> None:
        n_features, rank = self.n_features_in_, min(data.features.shape)
        # The L-BFGS history stores about a dozen copies of each task's matrix.
        n_bytes = len(data.tasks) * (64 * n_features + 80 * rank) * rank
        operation = f"MultiTaskLMNN with {len(data.tasks):,} tasks of {n_features:,} features"
        require_memory(n_bytes, operation, "SharedSubspaceLMNN, or a PCA", data.features.device)
        options = self._get_solver_options(self.task_penalty)
        solution = self._solve_regularized(solve_multi_task, data, **options)
        self.learned_share_ = solution.blend_weight
        stacks = (torch.cat([solution.components, factor]) for factor in solution.task_factors)
        self._task_components_ = list(map(self._compress_factor, stacks))

    def _compress_factor(self, stacked: torch.Tensor) -> np.ndarray:
        """Reduce the stacked factors of M₀ and Mₜ to a factor with the shape of `components_`."""
        if len(self.components_) == self.n_features_in_:
            return triangularize_factor(stacked).cpu().numpy()
        _, values, vectors = torch.linalg.svd(stacked, full_matrices=False)
        return (vectors * values[:, None])[: len(self.components_)].cpu().numpy()

    def _get_task_components(self, task_index: int) -> np.ndarray:
        return self._task_components_[task_index]

    def _apply_shared_map(self, features: np.ndarray) -> np.ndarray:
        return features.astype(float)

    def _apply_task_map(self, projected: np.ndarray, task_index: int) -> np.ndarray:
        return projected @ self._task_components_[task_index].T
