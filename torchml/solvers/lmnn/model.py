"""The model that `minimize_lmnn` optimizes: a map from one parameter tensor to embeddings."""

from torch import Tensor

from torchml.linalg import precise_matmul
from torchml.solvers.lmnn.triplets import SmoothedHingeLoss
from torchml.stats import decompose_scatter

# Above this squared norm, in units of the margin, float32 distances are too imprecise.
_MAX_FLOAT32_NORM = 3e3
# The directions that together have less than this fraction of the trace are pruned. A higher value
# saves time, but may remove a direction that the optimum needs.
_PRUNED_TRACE_FRACTION = 1e-3


class MarginModel:
    """The embeddings Lx of one task, whose point (parameter tensor) is L.

    Args:
        x: Preconditioned samples of shape (n_samples, n_features). They are converted to float32,
            unless an embedding's norm is too large for that.
        classes: The class indices of each task, in the order of the embeddings.
        initial: L₀, of shape (rank, n_features).
        penalty: The weights w of the penalty Σ wⱼ·(L − L₀)ᵢⱼ², of shape (n_features,), or None.
    """

    def __init__(
        self, x: Tensor, classes: list[Tensor], initial: Tensor, penalty: Tensor | None
    ) -> None:
        features32, self.task_classes = x.float(), classes
        max_norm = precise_matmul(features32, initial.mT.float()).square_().sum(1).max()
        self.features = features32 if max_norm < _MAX_FLOAT32_NORM else x
        self.initial_point = self._prior = initial.to(self.features)
        self._penalty_weights = None if penalty is None else penalty.to(self.features)
        self.is_penalized = penalty is not None

    def embed(self, point: Tensor) -> Tensor:
        """Return the embeddings under the parameters `point`, of shape (n_samples, rank)."""
        return precise_matmul(self.features, point.mT)

    def evaluate(self, point: Tensor, loss: SmoothedHingeLoss) -> tuple[float, Tensor]:
        """Return the `loss` of the embeddings plus the penalty, and its gradient at `point`."""
        value = loss(self.embed(point)).item()
        gradient = precise_matmul(loss.compute_gradient().mT, self.features)
        return value + self._apply_penalty(point, self._prior, gradient), gradient

    def prune_rank(self, point: Tensor) -> Tensor:
        """Return a lower-rank L with nearly the same LᵀL, or `point` if that saves too little."""
        min_pruned = max(16, len(point) // 5)  # Pruning discards the L-BFGS history.
        if self.is_penalized or len(point) <= 2 * min_pruned:
            return point
        eigvecs, eigvals = decompose_scatter(precise_matmul(point, point.mT))
        n_pruned = int((eigvals.flip(0).cumsum(0) < _PRUNED_TRACE_FRACTION * eigvals.sum()).sum())
        if n_pruned <= min_pruned:
            return point
        return precise_matmul(eigvecs[:-n_pruned].to(point), point)

    def _apply_penalty(self, components: Tensor, prior: Tensor, gradient: Tensor) -> float:
        """Return the penalty, and add its gradient to `gradient` in place."""
        if self._penalty_weights is None:
            return 0
        offset = components - prior
        weighted_offset = offset * self._penalty_weights
        gradient.add_(weighted_offset, alpha=2)
        return weighted_offset.flatten().dot(offset.flatten()).item()
