"""Neighborhood components analysis."""

from dataclasses import dataclass
from typing import Any

from torchml.estimators.base.iterative import KernelEstimator
from torchml.solvers.kernel.solve import solve_nca


@dataclass(eq=False, repr=False)
class NCA(KernelEstimator):
    """Neighborhood components analysis (Goldberger et al., NeurIPS 2004).

    Sample i selects the neighbor j with a probability proportional to exp(−dᵢⱼ), where d is the
    squared distance, and pᵢ is the probability that j has the class of i. NCA minimizes the mean of
    −log((pᵢ + 0.05)/1.05), plus α·‖L − L₀‖²/‖L₀‖², where the initial L₀ is a whitening selected
    from the data.

    Args:
        n_components: The output dimension. The default is the number of features.
        alpha: α, the regularization strength. At 0 the objective is the published one, the mean of
            1 − pᵢ. "auto" sets it from the data.
        tol: Stop when a step decreases the objective by less than this fraction.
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
        >>> NCA(n_components=2).fit_transform(X, y).shape
        (150, 2)
    """

    def _fit(self, X: Any, y: Any, sample_weight: Any = None) -> None:
        data, _ = self._prepare_class_data(X, y, sample_weight, "close" if self.alpha else None)
        self.learned_share_ = self._solve_regularized(solve_nca, data).blend_weight
