"""The inverse of the sample covariance matrix, as an unsupervised baseline."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from sklearn.utils import Tags
from torch import Tensor

from torchml.estimators.base.metric import Device, WeightedEstimator
from torchml.estimators.base.streaming import StreamingEstimator
from torchml.estimators.inputs import validate_X
from torchml.solvers.closed_form import solve_scm
from torchml.stats import ClassMoments


@dataclass(eq=False, repr=False)
class SCM(WeightedEstimator, StreamingEstimator):
    """M is the inverse of the sample covariance matrix, within the samples' span.

    y is unused, so samples labeled -100 count like any other.

    Args:
        device: The device to compute on, which must support float64. The default is the CPU.

    Attributes:
        components_: L, of shape (n_features, n_features), where M = LᵀL.

    Examples:
        >>> X = np.random.default_rng(0).normal(size=(50, 2)) * [1, 100]
        >>> np.allclose(np.cov(SCM().fit_transform(X).T), np.eye(2))
        True
    """

    _: KW_ONLY
    device: Device = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = False
        return tags

    def _fit(self, X: Any, y: Any, sample_weight: Any = None) -> None:
        X = validate_X(self, X, reset=True, check_memory=self._require_fit_memory)
        selection, weights = self._select_weighted_samples(sample_weight, np.ones(len(X), bool))
        self._set_components(solve_scm(self._to_tensor(X[selection]), weights))

    def _split_batch(self, batch: Tensor, y: Any) -> list[tuple[Any, Tensor]]:
        return [(0, batch)]

    def _fit_moments(self, moments: list[ClassMoments]) -> None:
        if moments[0].size < 2:
            raise ValueError("a covariance needs at least 2 samples, got 1")
        self._set_components(solve_scm(moments[0]))
