"""Metric learning for kernel regression."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from torchml.estimators.base.iterative import KernelEstimator
from torchml.estimators.inputs import validate_targets, validate_X
from torchml.search.voting import find_distinct_neighbors
from torchml.solvers.kernel.solve import solve_mlkr
from torchml.stats import RegressionSamples, merge_duplicates, subtract_median_


@dataclass(eq=False, repr=False)
class MLKR(KernelEstimator):
    """Metric learning for kernel regression (Weinberger and Tesauro, AISTATS 2007).

    Each sample's target is predicted by the mean of the other targets, weighted by exp(−d), where d
    is the squared distance. MLKR minimizes the mean squared error divided by the target's variance,
    plus α·‖L − L₀‖²/‖L₀‖², where the initial L₀ standardizes the features. y has shape (n_samples,)
    or (n_samples, n_targets). A sample with a target of -100 is ignored.

    Args:
        n_components: The output dimension. The default is the number of features.
        alpha: α, the regularization strength. At 0 the objective is the published one. "auto" sets
            it from the data.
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
        >>> X = np.random.default_rng(0).normal(size=(100, 4))
        >>> y = X[:, 0] ** 2
        >>> MLKR().fit(X, y).score(X, y) > 0.7
        True
    """

    def score(self, X: Any, y: Any) -> float:
        """Return the R² of leave-one-out 3-NN regression among the labeled samples.

        Args:
            X: Shape (n_samples, n_features).
            y: Shape (n_samples,) or (n_samples, n_targets).
        """
        embeddings = torch.tensor(np.asarray(self.transform(X)))
        labeled_mask, targets = validate_targets(y, len(embeddings))
        neighbor_indices = find_distinct_neighbors(embeddings[labeled_mask], 3).numpy()
        return float(r2_score(targets, targets[neighbor_indices].mean(1)))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _fit(self, X: Any, y: Any, sample_weight: Any = None) -> None:
        X = validate_X(self, X, reset=True, check_memory=self._require_fit_memory)
        labeled_mask, y = validate_targets(y, len(X))
        selection, weights = self._select_weighted_samples(sample_weight, labeled_mask)
        X, y = X[labeled_mask][selection], y[selection]
        for column in np.flatnonzero(np.ptp(y, axis=0) == 0)[:1]:
            name = f"column {column} of y" if y.shape[1] > 1 else "y"
            raise ValueError(f"{name} is constant, {y[0, column]:g} in every row, but must vary")
        features, targets = self._to_tensor(X), self._to_tensor(y)
        if self.alpha:
            # Merge near-duplicate samples with equal targets into one weighted sample.
            target_ids = self._to_tensor(np.unique(y, axis=0, return_inverse=True)[1].ravel())
            selection, weights = merge_duplicates(features, target_ids, weights, "close")
            features, targets = features[selection], targets[selection]
        data = RegressionSamples(subtract_median_(features), targets, weights).standardize_targets()
        self.learned_share_ = self._solve_regularized(solve_mlkr, data).blend_weight
