"""Large-margin metric learning from triplets or quadruplets."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from torchml.estimators.base.iterative import IterativeEstimator
from torchml.estimators.inputs import validate_tuple_labels, validate_tuples
from torchml.solvers.tuples import solve_tuples
from torchml.stats import PairedSamples


@dataclass(eq=False, repr=False)
class TripletLMNN(IterativeEstimator):
    """The objective of LMNN (Weinberger and Saul, JMLR 2009) on relative comparisons.

    A triplet (a, b, c) states that a is closer to b than to c, and a quadruplet (a, b, c, d) that a
    and b are closer than c and d. With the squared distances d₊ of the near pair and d₋ of the far
    pair, it minimizes the mean of (1 − μ)·d₊ + μ·max(0, 1 + d₊ − d₋), plus α·‖L − L₀‖²/‖L₀‖², where
    the initial L₀ is a whitening selected from the data.

    Args:
        n_components: The output dimension. The default is the number of features.
        mu: μ, the weight of the hinge loss (push) term. The distance (pull) term has 1 − `mu`.
        alpha: α, the regularization strength. "auto" selects it on held-out tuples.
        tol: Stop when a step lowers the objective by less than this fraction.
        max_iter: The maximum number of iterations.
        verbose: Whether to show a progress bar once a fit has taken three seconds.
        random_state: Seeds the solver's subsampling.
        device: The device to compute on, which must support float64. The default is the CPU.

    Attributes:
        components_: L, of shape (n_components, n_features).
        alpha_: The α used.
        objective_, n_iter_, converged_: The final objective, the number of iterations, and
            whether the solver met `tol`.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> triplets = X[[[i, i + 1, i + 50] for i in range(40)]]
        >>> TripletLMNN().fit(triplets[:30]).score(triplets[30:])
        1.0
    """

    n_components: int | None = None
    _: KW_ONLY
    mu: float = 0.9
    alpha: float | Literal["auto"] = "auto"
    tol: float = 1e-4

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn the metric from tuples, and return the estimator.

        Args:
            X: Shape (n_tuples, 3, n_features) or (n_tuples, 4, n_features).
            y: Shape (n_tuples,): 1 for a tuple in the correct order, which is the default, -1 or 0
                for a reversed one, and -100 for one to ignore.
            sample_weight: Shape (n_tuples,).
        """
        return self._fit_atomically(X, y, sample_weight)

    def decision_function(self, tuples: Any) -> np.ndarray:
        """Return, for each of `tuples`, the second pair's distance minus the first pair's."""
        check_is_fitted(self)
        near_pairs, far_pairs = _split_pairs(validate_tuples(tuples, [3, 4], self.n_features_in_))
        return self.pair_distance(far_pairs) - self.pair_distance(near_pairs)

    def predict(self, tuples: Any) -> np.ndarray:
        """Return 1 for each of `tuples` that is in the correct order, and otherwise -1."""
        return np.where(self.decision_function(tuples) > 0, 1, -1)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the fraction of the tuples `X` whose order agrees with `y`, given as in `fit`."""
        margins = self.decision_function(X)
        labeled_mask, is_ordered = validate_tuple_labels(y, len(margins))
        return float(np.mean(np.where(is_ordered, 1, -1) * margins[labeled_mask] > 0))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        return tags

    def _fit(self, X: Any, y: Any, sample_weight: Any = None) -> None:
        pairs = _split_pairs(validate_tuples(X, [3, 4], None, self._require_fit_memory))
        _, n_tuples, _, self.n_features_in_ = pairs.shape
        labeled_mask, is_ordered = validate_tuple_labels(y, n_tuples)
        pairs = pairs[:, labeled_mask]
        pairs = np.where(is_ordered[:, None, None], pairs, pairs[::-1])
        selection, weights = self._select_weighted_samples(sample_weight, labeled_mask)
        selected_pairs = self._to_tensor(pairs[:, selection])
        is_near = self._to_tensor(np.repeat([True, False], selected_pairs.shape[1]))
        data = PairedSamples.from_pairs(selected_pairs.flatten(0, 1), is_near)
        weights = selected_pairs.new_ones(len(is_ordered)) if weights is None else weights
        self._solve_regularized(solve_tuples, data, weights, mu=self.mu)


def _split_pairs(tuples: np.ndarray) -> np.ndarray:
    """Return the near pairs and the far pairs, of shape (2, n_tuples, 2, n_features)."""
    return tuples[:, [[0, 1], [0, 2] if tuples.shape[1] == 3 else [2, 3]]].swapaxes(0, 1)
