"""Robust geometric metric learning."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchml import stats
from torchml.checks.labels import encode_labels, require_classes
from torchml.checks.memory import require_memory
from torchml.estimators.base.iterative import IterativeEstimator
from torchml.estimators.base.metric import WeightedEstimator
from torchml.estimators.base.pairs import PairEstimator
from torchml.estimators.base.streaming import LazyFittedAttribute, StreamingEstimator
from torchml.estimators.inputs import group_indices_by_label, is_pair_array, validate_y
from torchml.solvers.rgml.solve import solve_rgml
from torchml.stats import ClassMoments, LabeledSamples, PairedSamples
from torchml.storage.pickles import migrate_attributes


@migrate_attributes(
    _root_="_scatter_factor_",
    _floor_="_shrinkage_diagonal_",
    _matrices_="_class_factors_",
    _stretch_="_scaling_factor_",
    _stretches_="_stream_uses_scaling_",
)
@dataclass(eq=False, repr=False)
class RGML(WeightedEstimator, StreamingEstimator, PairEstimator, IterativeEstimator):
    """Robust geometric metric learning (Collas et al., EUSIPCO 2022).

    Minimizes Σ πₖ·[Lₖ(Aₖ) + λ·d²(A, Aₖ)], and sets M = A⁻¹. Lₖ is the negative log-likelihood of
    the differences between samples of class k, πₖ is the class's fraction of the samples, and d is
    the affine-invariant distance.

    `fit` accepts labeled samples, or pairs of shape (n_pairs, 2, n_features) with y = 1 or True
    for a similar pair and -1, 0 or False for a dissimilar one. Without y, all pairs are similar.
    The similar pairs are treated as the differences of one class.

    Args:
        likelihood: "gaussian", or "tyler", which is more robust to outliers and label noise.
        coupling: λ, which ties each class's matrix to the shared one.
        shrinkage: The weight of a diagonal target in the matrices, from 0 (as published) to 1.
            "auto" selects it on held-out samples, together with a between-class scaling of M.
        solver: "fast", or "gradient" for the published Riemannian gradient descent.
        tol: Stop at this gradient norm per dimension. Shrinkage relaxes it by up to 100 times.
        max_iter: The maximum number of iterations.
        verbose: Whether to show a progress bar once a fit has taken three seconds.
        random_state: Seeds the subsample on which the shrinkage is selected.
        device: The device to compute on, which must support float64. The default is the CPU.

    Attributes:
        components_: L, of shape (n_features, n_features), where M = LᵀL.
        classes_: The sorted labels, in the order of `class_scatter_`.
        shrinkage_: The shrinkage used.
        threshold_: After a fit on both kinds of pair, the maximum distance of a similar pair.
        objective_, n_iter_, converged_: The final objective, the number of iterations, and
            whether the solver met `tol`.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> rgml = RGML().fit(X, y)
        >>> rgml.class_scatter_.shape, rgml.score(X, y) > 0.9
        ((3, 4, 4), True)
    """

    likelihood: Literal["gaussian", "tyler"] = "gaussian"
    coupling: float = 0.05
    shrinkage: float | Literal["auto"] = "auto"
    _: KW_ONLY
    solver: Literal["fast", "gradient"] = "fast"
    tol: float = 1e-5

    # The valid values of `solver`.
    _solvers = "fast", "gradient"
    classes_, shrinkage_, _class_factors_ = (LazyFittedAttribute() for _ in range(3))
    objective_, n_iter_, converged_ = (LazyFittedAttribute() for _ in range(3))
    _scatter_factor_, _shrinkage_diagonal_ = LazyFittedAttribute(), LazyFittedAttribute()
    # A `partial_fit` state of file format 1 has no between-class scaling until the next batch.
    _stream_uses_scaling_ = False

    @property
    def scatter_(self) -> np.ndarray:
        """M⁻¹, of shape (n_features, n_features), which is A without between-class scaling."""
        shared = self._compute_shared_scatter()
        correction = vars(self).get("_scaling_factor_", shared[:0]) @ shared
        return shared - correction.T @ correction

    @property
    def class_scatter_(self) -> np.ndarray:
        """The Aₖ, of shape (n_classes, n_features, n_features), computed on each access.

        Aₖ describes differences of samples, so a Gaussian class's covariance is Aₖ / 2. A class
        without two distinct samples has Aₖ = A.
        """
        shared, n_classes = self._compute_shared_scatter(), len(self.classes_)
        require_memory(n_classes * shared.nbytes, "class_scatter_", "scatter_ or a PCA")
        diagonal, matrices = np.diag(self._shrinkage_diagonal_), np.tile(shared, (n_classes, 1, 1))
        for batch in self._class_factors_:
            for index, shared_weight, factor in zip(*batch, strict=True):
                matrices[index] = diagonal + shared_weight * (shared - diagonal) + factor.T @ factor
        return matrices

    def _compute_shared_scatter(self) -> np.ndarray:
        check_is_fitted(self)
        require_memory(8 * self.n_features_in_**2, "scatter_", "components_")
        return self._scatter_factor_.T @ self._scatter_factor_

    def _fit(self, X: Any, y: Any, sample_weight: Any = None) -> None:
        if is_pair_array(X):
            self.classes_ = np.array([1])
            super()._fit(X, y, sample_weight)
        else:
            self.classes_ = self._fit_classes(X, y, sample_weight)

    def _check_can_stream(self) -> bool:
        if self.likelihood == "tyler":
            raise AttributeError("Tyler's likelihood reweights every pair, so it needs fit")
        return super()._check_can_stream()

    def _split_batch(self, batch: Tensor, y: Any) -> list[tuple[Any, Tensor]]:
        class_indices, classes = encode_labels(validate_y(y), len(batch))
        labeled_mask = class_indices >= 0
        batch, class_indices = batch[torch.from_numpy(labeled_mask)], class_indices[labeled_mask]
        if not len(batch):
            return []
        self._stream_uses_scaling_, is_outlier = True, np.zeros(len(batch), dtype=bool)
        if self.shrinkage != 0:
            outliers = stats.find_outliers(batch - stats.estimate_median(batch))
            is_outlier = stats.mask_minority_outliers(outliers, torch.tensor(class_indices)).numpy()
        groups = group_indices_by_label(classes[class_indices], len(batch))
        return [(label, batch[indices[~is_outlier[indices]]]) for label, indices in groups]

    def _fit_moments(self, moments: list[ClassMoments]) -> None:
        ranks, classes = pd.factorize(pd.Series(self._stream_labels_).to_numpy(), sort=True)
        require_classes(classes, sum(class_moments.size for class_moments in moments), "y")
        self._fit_data([moments[index] for index in ranks.argsort()])
        self.classes_ = classes

    def _fit_data(self, data: LabeledSamples | PairedSamples | list[ClassMoments]) -> None:
        can_scale = self._stream_uses_scaling_ or not isinstance(data, list)
        solver = partial(
            solve_rgml,
            data,
            tyler=self.likelihood == "tyler",
            coupling=self.coupling,
            shrinkage=self.shrinkage,
            class_scaling=self.shrinkage == "auto" and can_scale,
            solver=self.solver,
            seed=self._get_seed(),
        )
        solution = self._solve(solver)
        self._set_components(solution.components)
        self.shrinkage_ = solution.shrinkage
        self._scatter_factor_ = solution.scatter_factor.cpu().numpy()
        self._shrinkage_diagonal_ = solution.shrinkage_diagonal.cpu().numpy()
        self._scaling_factor_ = solution.scaling_correction.cpu().numpy()
        self._class_factors_ = [[t.cpu().numpy() for t in s] for s in solution.class_scatters]
