"""Geometric mean metric learning."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from torchml.estimators.base.metric import Device, WeightedEstimator
from torchml.estimators.base.pairs import PairEstimator
from torchml.solvers.closed_form import solve_gmml
from torchml.stats import LabeledSamples, PairedSamples


@dataclass(eq=False, repr=False)
class GMML(WeightedEstimator, PairEstimator):
    """Geometric mean metric learning (Zadeh et al., ICML 2016): M = S⁻¹ #ₜ D, in closed form.

    S and D are the scatter matrices of the similar and the dissimilar pairs' differences, and #ₜ is
    the geodesic between SPD matrices. From class labels, S is twice the pooled covariance and D is
    over all pairs of different classes. From similar pairs alone, D is over random pairs.

    `fit` accepts labeled samples, or pairs of shape (n_pairs, 2, n_features) with y = 1 or True
    for a similar pair and -1, 0 or False for a dissimilar one. Without y, all pairs are similar.

    Args:
        t: The position on the geodesic, from 0 (S⁻¹) to 1 (D).
        shrinkage: The weight of a diagonal target in S and D, from 0 (as published) to 1. "auto"
            selects it on held-out samples, together with a between-class scaling of M.
        random_state: Seeds the subsample on which the shrinkage is selected.
        device: The device to compute on, which must support float64. The default is the CPU.

    Attributes:
        components_: L, of shape (n_features, n_features), where M = LᵀL.
        shrinkage_: The shrinkage used.
        threshold_: After a fit on both kinds of pair, the maximum distance of a similar pair.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> GMML().fit(X, y).score(X, y) > 0.9
        True
    """

    t: float = 0.0
    _: KW_ONLY
    shrinkage: float | Literal["auto"] = "auto"
    random_state: Any = 0
    device: Device = None

    def _fit_data(self, data: LabeledSamples | PairedSamples) -> None:
        components, self.shrinkage_ = solve_gmml(data, self.t, self.shrinkage, self._get_seed())
        self._set_components(components)
