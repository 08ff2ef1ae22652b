"""Multi-task LMNN in one shared low-rank subspace."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted

from torchml.checks.labels import to_label_array
from torchml.estimators.base.multi_task import MultiTaskEstimator
from torchml.estimators.base.tasks import TaskLabels
from torchml.estimators.inputs import validate_y
from torchml.nn import SharedSubspace
from torchml.solvers.multi_task.solve import solve_shared_subspace, solve_task_weights
from torchml.solvers.solution import SolverConfig
from torchml.stats import MultiTaskSamples
from torchml.storage.pickles import migrate_attributes


@migrate_attributes(_norms_="_component_norms_")
@dataclass(eq=False, repr=False)
class SharedSubspaceLMNN(MultiTaskEstimator):
    """LMNN with the metric Mₜ = LᵀWₜL for task t, where Wₜ is diagonal and non-negative.

    Minimizes `LMNN`'s objective over all tasks' target neighbors, plus λ times the mean of tr Mₜ,
    which is the nuclear norm. Dimensions that no task uses are dropped.

    Args:
        n_components: The maximum output dimension. The default is min(100, n_features).
        n_neighbors: The number of same-class target neighbors of each sample, and the k of k-NN.
        mu: The weight of the hinge loss (push) term. The distance (pull) term has 1 − `mu`.
        alpha: The regularization strength of L, as in `LMNN`. At 0 the target neighbors are
            selected by Euclidean distance.
        rank_penalty: λ. The trace is taken in whitened coordinates, so it is scale-invariant.
        solver: "joint" optimizes L and the Wₜ together, and "alternating" one after the other.
        tol: Stop when the estimated suboptimality is this fraction of the objective.
        max_iter: The maximum number of iterations.
        verbose: Whether to show a progress bar once a fit has taken three seconds.
        random_state: Seeds the subsample on which the initial whitening is selected.
        device: The device to compute on, which must support float64. The default is the CPU.

    Attributes:
        components_: L, of shape (rank_, n_features), with the most used dimension first.
        task_weights_: The diagonals of the Wₜ, of shape (n_tasks, rank_). Each column has the mean
            1 over the tasks of `fit`.
        rank_: The number of remaining dimensions.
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
        >>> model = SharedSubspaceLMNN().fit(X[::3], np.c_[y, X[:, 0] > 6][::3])
        >>> model.tasks_, model.predict(X[:1], task=0).tolist()
        ([0, 1], [0])
    """

    n_components: int | None = None
    _: KW_ONLY
    n_neighbors: int = 3
    mu: float = 0.5
    alpha: float | Literal["auto"] = "auto"
    rank_penalty: float = 0.5
    solver: Literal["joint", "alternating"] = "joint"

    _solvers = "joint", "alternating"

    @property
    def task_use_(self) -> np.ndarray:
        """Each dimension's fraction of each task's whitened tr Mₜ, of shape (n_tasks, rank_)."""
        check_is_fitted(self)
        traces = self.task_weights_ * self._component_norms_
        return traces / traces.sum(1, keepdims=True)

    def add_task(self, X: Any, y: Any, task: Any) -> Self:
        """Learn the weights of one more task, with L and the other tasks frozen.

        Args:
            X: Shape (n_samples, n_features).
            y: Labels of shape (n_samples,). NaN, None or -100 marks a missing label.
            task: The new task's name.
        """
        gallery = self._project_queries(X)
        if task is None or self._find_task(task) is not None:
            raise ValueError(f"a new task needs a new name, not {task!r}")
        y = to_label_array(validate_y(y), len(gallery))
        labels = TaskLabels.from_labels(task, y, np.arange(len(gallery)), gallery)
        data = self._prepare_task_data(gallery, [labels], None)
        config = SolverConfig(**self._get_solver_options(self.rank_penalty))
        solver = partial(solve_task_weights, data, config, self._to_tensor(self._component_norms_))
        with self._inference_context():
            weights = self._run_solver(solver).components
        self._galleries_ = [*self._galleries_, (gallery, *labels)]
        self.tasks_ = [*self.tasks_, task]
        self.task_weights_: np.ndarray = np.vstack([self.task_weights_, weights.cpu().numpy()])
        return self

    def to_module(self, dtype: torch.dtype | None = None) -> SharedSubspace:
        """Return a trainable layer in `dtype` on the CPU, whose task i is `tasks_[i]`."""
        check_is_fitted(self)
        dtype = dtype or torch.get_default_dtype()
        return SharedSubspace.from_components(self.components_, self.task_weights_, dtype=dtype)

    def _fit_data(self, data: MultiTaskSamples) -> None:
        config = self._create_config(self.alpha, **self._get_solver_options(self.rank_penalty))
        # Interpolating toward the initial metric would undo a penalty that the user has set.
        is_default = self.alpha == "auto" and self.rank_penalty == SharedSubspaceLMNN.rank_penalty
        solver = partial(solve_shared_subspace, data, config, alternate=self.solver != "joint")
        solution = self._solve(partial(solver, cross_validate=is_default))
        self.components_ = solution.components.cpu().numpy()
        self.task_weights_ = solution.weights.cpu().numpy()
        self._component_norms_: np.ndarray = solution.norms.cpu().numpy()
        self.rank_, self.alpha_ = len(self.components_), solution.alpha
        self.learned_share_ = solution.blend_weight

    def _get_task_components(self, task_index: int) -> np.ndarray:
        return self._apply_task_map(self.components_.T, task_index).T

    def _apply_shared_map(self, features: np.ndarray) -> np.ndarray:
        return features @ self.components_.T

    def _apply_task_map(self, projected: np.ndarray, task_index: int) -> np.ndarray:
        return projected * np.sqrt(self.task_weights_[task_index])
