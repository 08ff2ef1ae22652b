"""Information-theoretic metric learning."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
from torch import Tensor

from torchml.checks.memory import require_memory
from torchml.checks.tensors import convert_tensor_to_numpy
from torchml.estimators.base.iterative import IterativeEstimator
from torchml.estimators.base.pairs import PairEstimator
from torchml.linalg import cholesky
from torchml.manifolds import SPD
from torchml.solvers.closed_form import solve_scm
from torchml.solvers.holdout import LEARNED_METRIC_INDEX, fit_with_cross_validation
from torchml.solvers.itml import estimate_bounds, solve_itml
from torchml.solvers.solution import Solution, SolverConfig, StoppingCriteria
from torchml.stats import MAX_SQUARE_FEATURES, LabeledSamples, PairedSamples

# More pairs take longer, and no longer change the metric.
_MAX_DEFAULT_PAIRS = 100_000


@dataclass(eq=False, repr=False)
class ITML(PairEstimator, IterativeEstimator):
    """Information-theoretic metric learning (Davis et al., ICML 2007).

    Minimizes tr(M·M₀⁻¹) − log det(M·M₀⁻¹) − n_features + γ·Σ (r − log r − 1). The sum is over the
    similar pairs that exceed their bound and the dissimilar pairs that fall below theirs, and r is
    a pair's squared distance divided by its bound.

    `fit` accepts labeled samples, or pairs of shape (n_pairs, 2, n_features) with y = 1 or True
    for a similar pair and -1, 0 or False for a dissimilar one.

    Args:
        prior: M₀: "identity", "covariance" for the inverse covariance, or an SPD matrix of shape
            (n_features, n_features).
        gamma: γ, the weight of violated constraints. At 0 the result is the prior.
        bounds: The bounds on the squared distances of (similar, dissimilar) pairs. By default they
            follow from the 5th and 95th percentiles of distance under the prior, and gross
            outliers among labeled samples are excluded.
        n_constraints: The number of pairs of each kind to draw from labeled samples. The default
            is 20 · n_classes², up to 100,000.
        tol: Stop when five iterations lower the objective by less than this fraction.
        max_iter: The maximum number of iterations.
        verbose: Whether to show a progress bar once a fit has taken three seconds.
        random_state: Seeds the sampling of pairs.
        device: The device to compute on, which must support float64. The default is the CPU.

    Attributes:
        components_: L, of shape (n_features, n_features), where M = LᵀL.
        bounds_: The bounds used, of shape (2,).
        learned_share_: The weight of the learned metric in M, from 0 to 1. With labeled samples
            and the default `prior` and `bounds`, it is selected on held-out samples, and the
            remainder is the Euclidean metric.
        threshold_: After a fit on both kinds of pair, the maximum distance of a similar pair.
        objective_, n_iter_, converged_: The final objective, the number of iterations, and
            whether the solver met `tol`.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> pairs = X[[[0, 1], [50, 51], [0, 50], [1, 100]]]
        >>> ITML().fit(pairs, [1, 1, -1, -1]).predict(X[[[2, 3], [2, 102]]]).tolist()
        [1, -1]
    """

    prior: Any = "identity"
    _: KW_ONLY
    gamma: float = 1.0
    bounds: tuple[float, float] | None = None
    n_constraints: int | None = None
    tol: float = 1e-8

    # `fit` on pairs requires both similar and dissimilar pairs.
    _accepts_all_similar = False

    def _fit_data(self, data: LabeledSamples | PairedSamples) -> None:
        seed, bounds = self._get_seed(), None if self.bounds is None else self._validate_bounds()
        if not bounds and isinstance(data, LabeledSamples):
            data = data.drop_outliers()
        prior = self._compute_prior_components(data.features)
        is_default = not bounds and prior is None and self.n_features_in_ <= MAX_SQUARE_FEATURES
        bounds = bounds or estimate_bounds(data, prior, seed)
        if isinstance(data, PairedSamples):
            solve = partial(solve_itml, data, prior, self.gamma, bounds)
        else:
            n_pairs = self.n_constraints or min(20 * len(data.counts) ** 2, _MAX_DEFAULT_PAIRS)
            operation = f"ITML on {n_pairs:,} constraints"
            # The estimated peak memory is 400 bytes per pair.
            require_memory(400 * n_pairs, operation, "a lower n_constraints")

            def fit(samples: LabeledSamples, stop: StoppingCriteria) -> Solution:
                pairs = PairedSamples.sample_pairs(samples, n_pairs, seed)
                return solve_itml(pairs, prior, self.gamma, bounds, stop)

            cross_validate = partial(fit_with_cross_validation, default_index=LEARNED_METRIC_INDEX)
            config = SolverConfig(seed=seed)
            solve = partial(cross_validate, fit, data, config) if is_default else partial(fit, data)
        solution = self._solve(solve)
        self._set_components(solution.components)
        self.bounds_, self.learned_share_ = np.array(bounds), solution.blend_weight

    def _fit_classes(self, X: Any, y: Any, sample_weight: Any) -> None:
        self._fit_data(self._prepare_class_data(X, y)[0])

    def _refit_data(self, data: PairedSamples, fitted: Self) -> None:
        self.set_params(bounds=fitted.bounds_)._fit_data(data)

    def _validate_bounds(self) -> tuple[float, float]:
        values = np.ravel(np.array(self.bounds, dtype=object))
        bounds = [float(value) if isinstance(value, Real) else np.nan for value in values]
        if len(bounds) != 2 or not 0 < bounds[0] <= bounds[1] < np.inf:
            raise ValueError(f"bounds must be two ascending squared distances, not {self.bounds!r}")
        return bounds[0], bounds[1]

    def _compute_prior_components(self, features: Tensor) -> Tensor | None:
        """Return a factor of M₀, or None for the identity."""
        if isinstance(self.prior, str):
            return solve_scm(features) if self.prior == "covariance" and features.any() else None
        prior, shape = np.asarray(convert_tensor_to_numpy(self.prior)), (features.shape[1],) * 2
        if prior.shape != shape:
            raise ValueError(f"prior must have shape {shape} to match X, not {prior.shape}")
        matrix = self._to_tensor(prior)
        if violation := SPD().fault(matrix):
            raise ValueError(f"prior must be symmetric positive definite, but {violation}")
        return cholesky(matrix)
