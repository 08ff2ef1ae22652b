"""The large-margin nearest neighbor loss."""

from typing import Any

from torch import Tensor

from torchml.checks.memory import require_memory
from torchml.checks.tensors import require_positive_int
from torchml.devices import deferred_checks
from torchml.functional import lmnn_loss, smooth_lmnn_loss
from torchml.nn.losses.base import BatchLoss
from torchml.nn.losses.supervision import PairedBatch

# Used when the references are class means, which are nearer than positives and far more numerous
# than a batch's negatives. A wider margin helps with clean labels, and hurts under label noise.
_MEMORY_MARGIN_FACTOR, _MEMORY_TEMPERATURE = 1.5, 0.1


class LMNNLoss(BatchLoss):
    """Keeps each anchor's negatives a margin farther away than its nearest positives.

    This is large-margin nearest neighbors (Weinberger and Saul, JMLR 2009). For an anchor i, its
    target neighbors j and its negatives l, the default form is the mean of 4·log(1 + hᵢⱼ/4), where
    hᵢⱼ = log(1 + Σₗ exp((margin + rᵢⱼ − rᵢₗ)/0.05)) and r is the distance relative to the typical
    distance to a target. `functional.smooth_lmnn_loss` has the details.

    Args:
        n_neighbors: The number of nearest positives that are an anchor's target neighbors.
        smooth: Use `functional.smooth_lmnn_loss`, which is scale-invariant and trains backbones
            best. False gives the published pull and hinge terms, `functional.lmnn_loss`.
        margin: If `smooth`, a fraction of the typical distance to a target, 0.3 by default.
            Otherwise a squared distance, 1 by default.
        mu: The published form's weight of the push, against 1 − mu for the pull. 0.5 by default.
        memory: Keep each class's running mean, as the target of an anchor that has no positive in
            its batch. The published form has no memory.
        num_classes: If given, labels run from 0 to `num_classes` − 1, and the loss can be captured
            or compiled as one graph. By default labels are any integers.

    Shape:
        Embeddings of shape (batch_size, embedding_dim) and labels of shape (batch_size,) give a
        scalar.

    Examples:
        >>> embeddings = torch.randn(32, 16, requires_grad=True)
        >>> LMNNLoss()(embeddings, torch.arange(32) // 4).backward()
        >>> embeddings.grad.shape
        torch.Size([32, 16])
    """

    def __init__(
        self,
        n_neighbors: int = 3,
        *,
        smooth: bool = True,
        margin: float | None = None,
        mu: float | None = None,
        memory: bool = True,
        num_classes: int | None = None,
    ) -> None:
        super().__init__()
        require_positive_int("n_neighbors", n_neighbors)
        self.n_neighbors, self.smooth = n_neighbors, smooth
        self.margin = (0.3 if smooth else 1.0) if margin is None else margin
        self.mu = 0.5 if mu is None else mu
        if not 0 <= self.margin < float("inf"):
            raise ValueError(f"margin must be a non-negative number, not {margin}")
        if not 0 <= self.mu <= 1:
            raise ValueError(f"mu must be between 0 and 1, not {mu}")
        if smooth and mu is not None:
            raise ValueError("mu weights the published form only, so pass smooth=False with it")
        self._set_classes(num_classes, memory and smooth)

    def _compute_objective(self, batch: PairedBatch, spread: Tensor | float = 1) -> Tensor:
        anchors, references, pairs, *_ = batch
        options: dict[str, Any] = {"n_neighbors": self.n_neighbors, "margin": self.margin}
        if batch.has_class_means:
            options["margin"] *= _MEMORY_MARGIN_FACTOR
            options["temperature"] = _MEMORY_TEMPERATURE
        if self.smooth:
            return smooth_lmnn_loss(anchors, pairs, references=references, spread=spread, **options)
        if not deferred_checks.is_static():
            n_targets = len(anchors) * min(self.n_neighbors, pairs.classmates.shape[1])
            n_bytes = 16 * n_targets * len(anchors if references is None else references)
            require_memory(n_bytes, "the published loss", "fewer n_neighbors", anchors.device)
        return lmnn_loss(anchors, pairs, mu=self.mu, references=references, **options)

    def extra_repr(self) -> str:
        published = "" if self.smooth else f", smooth=False, mu={self.mu}"
        return f"{self.n_neighbors}, margin={self.margin}{published}"
