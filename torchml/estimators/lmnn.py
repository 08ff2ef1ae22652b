"""Large-margin nearest neighbors."""

from dataclasses import dataclass
from typing import Any, Literal

from torchml.estimators.base.iterative import IterativeEstimator
from torchml.solvers.lmnn.solve import solve_lmnn


@dataclass(eq=False, repr=False)
class LMNN(IterativeEstimator):
    """Large-margin nearest neighbors (Weinberger and Saul, JMLR 2009).

    Minimizes the mean, over each sample i and its target neighbors j, of
    (1 − μ)·dᵢⱼ + μ·Σₗ max(0, 1 + dᵢⱼ − dᵢₗ), plus α·‖L − L₀‖² / ‖L₀‖². d is the squared distance,
    and l runs over the samples of other classes. The initial L₀ is a whitening selected from the
    data and refined by a few steps of `NCA`.

    Args:
        n_neighbors: The number of same-class target neighbors of each sample.
        n_components: The output dimension. The default is the number of features.
        mu: μ, the weight of the hinge loss (push) term. The distance (pull) term has 1 − `mu`.
        alpha: α, the regularization strength. At 0 the objective is the published one, with target
            neighbors by Euclidean distance. "auto" sets it from the data.
        tol: Stop when the estimated suboptimality is this fraction of the objective.
        max_iter: The maximum number of iterations.
        verbose: Whether to show a progress bar once a fit has taken three seconds.
        random_state: Seeds the subsample of a very large dataset.
        device: The device to compute on, which must support float64. The default is the CPU.

    Attributes:
        components_: L, of shape (n_components, n_features).
        alpha_: The α used.
        learned_share_: The weight of the learned metric in M, from 0 to 1, selected on held-out
            samples. The remainder is the initial metric.
        objective_, n_iter_, converged_: The final objective, the number of iterations, and
            whether the solver met `tol`.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> lmnn = LMNN(n_components=2).fit(X, y)
        >>> lmnn.transform(X).shape, lmnn.score(X, y) > 0.9
        ((150, 2), True)
    """

    n_neighbors: int = 3
    n_components: int | None = None
    mu: float = 0.5
    alpha: float | Literal["auto"] = "auto"

    def _fit(self, X: Any, y: Any) -> None:
        data, _ = self._prepare_class_data(X, y)
        options = {"mu": self.mu, "n_neighbors": self.n_neighbors}
        self.learned_share_ = self._solve_regularized(solve_lmnn, data, **options).blend_weight
