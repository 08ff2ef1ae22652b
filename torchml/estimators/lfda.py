"""Local Fisher discriminant analysis."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from torchml.estimators.base.metric import Device, WeightedEstimator
from torchml.solvers.lfda import solve_lfda


@dataclass(eq=False, repr=False)
class LFDA(WeightedEstimator):
    """Local Fisher discriminant analysis (Sugiyama, JMLR 2007), in closed form.

    Maximizes tr((L·W·Lᵀ)⁻¹·L·B·Lᵀ), where W and B are the within-class and between-class scatter
    matrices. Same-class pairs are weighted by their affinity, so a class may have several clusters.

    Args:
        n_components: The output dimension. The default is the number of features.
        n_neighbors: A sample's local scale is the distance to this nearest same-class neighbor.
        shrinkage: The weight of a diagonal target in the scatter matrices, from 0 (as published)
            to 1. "auto" selects it on held-out samples.
        random_state: Seeds the subsample of a very large dataset.
        device: The device to compute on, which must support float64. The default is the CPU.

    Attributes:
        components_: L, of shape (n_components, n_features).
        shrinkage_: The shrinkage used.
        learned_share_: The weight of the learned metric in M, from 0 to 1, selected on held-out
            samples. The remainder is the initial metric.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> LFDA(n_components=2).fit_transform(X, y).shape
        (150, 2)
    """

    n_components: int | None = None
    _: KW_ONLY
    n_neighbors: int = 7
    shrinkage: float | Literal["auto"] = "auto"
    random_state: Any = 0
    device: Device = None

    def _fit(self, X: Any, y: Any, sample_weight: Any = None) -> None:
        data, _ = self._prepare_class_data(X, y, sample_weight, "close" if self.shrinkage else None)
        config = self._create_config(self.shrinkage, n_neighbors=self.n_neighbors)
        solution = solve_lfda(data, config)
        self._set_components(solution.components, self.n_components)
        self.shrinkage_, self.learned_share_ = solution.alpha, solution.blend_weight
