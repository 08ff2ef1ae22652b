"""The loss for a continuous target."""

import torch
from torch import Tensor, nn

from torchml.checks import IGNORE_INDEX
from torchml.checks.memory import require_memory
from torchml.checks.tensors import require_finite
from torchml.functional import mlkr_objective
from torchml.functional.distances import squared_distances
from torchml.linalg import disable_autocast, promote_to_float32
from torchml.nn.distributed import all_gather_samples, should_all_gather
from torchml.nn.losses.base import warn_if_always_zero


class MLKRLoss(nn.Module):
    """The leave-one-out squared error of kernel regression within the batch.

    This is metric learning for kernel regression (Weinberger and Tesauro, 2007):

        ŷᵢ = Σⱼ kᵢⱼ yⱼ / Σⱼ kᵢⱼ over j ≠ i, with kᵢⱼ = exp(−‖zᵢ − zⱼ‖² / temperature)
        loss = meanᵢ (ŷᵢ − yᵢ)² / var(y)

    The variance is that of the batch, so predicting the mean gives about 1, and the targets need
    no scaling. With several targets, the loss is their mean.

    Args:
        temperature: The squared distance at which a neighbor's weight falls to 1/e. Use about 0.1
            for L2-normalized embeddings.

    Examples:
        >>> embeddings = torch.randn(32, 4)
        >>> torchml.nn.MLKRLoss()(embeddings, embeddings[:, 0]).shape
        torch.Size([])
    """

    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__()
        if not 0 < temperature < float("inf"):
            raise ValueError(f"temperature must be a positive number, not {temperature}")
        self.temperature = temperature

    def forward(self, embeddings: Tensor, targets: Tensor, indices_tuple: None = None) -> Tensor:
        """Compute the scalar loss.

        Args:
            embeddings: Of shape (batch_size, embedding_dim).
            targets: Of shape (batch_size,) or (batch_size, n_targets). A sample with a target of
                NaN or -100 is ignored.
            indices_tuple: Must be None.
        """
        if not (isinstance(embeddings, Tensor) and isinstance(targets, Tensor)):
            raise TypeError("embeddings and targets must be tensors. Use torch.as_tensor")
        if len(shape := tuple(embeddings.shape)) != 2 or not embeddings.numel():
            raise ValueError(f"embeddings must have shape (batch_size, dim), not {shape}")
        if targets.ndim not in (1, 2) or len(targets) != len(embeddings):
            raise ValueError(f"targets has shape {tuple(targets.shape)}, but embeddings {shape}")
        if indices_tuple is not None:
            raise ValueError("MLKRLoss uses every pair, so indices_tuple must be None")
        require_finite(embeddings, "embeddings")
        embeddings, targets = promote_to_float32(embeddings), targets.reshape(len(targets), -1)
        targets = promote_to_float32(targets).to(embeddings)
        if should_all_gather(self):
            embeddings, targets = all_gather_samples(embeddings), all_gather_samples(targets)
        is_labeled = ~(targets.isnan() | (targets == IGNORE_INDEX)).any(1)
        value = self._compute_objective(embeddings[is_labeled], targets[is_labeled])
        warn_if_always_zero(self, value)
        return value

    def _compute_objective(self, embeddings: Tensor, targets: Tensor) -> Tensor:
        require_finite(targets, "targets")
        if len(embeddings) < 2:
            return 0 * embeddings.sum()
        # The estimate is 32 bytes per pair of samples.
        byte_count = 32 * len(embeddings) ** 2
        require_memory(byte_count, "a loss on this batch", "smaller batches", embeddings.device)
        with disable_autocast(embeddings):
            # Subtracting one sample first makes a constant target exactly 0.
            targets = targets - targets[0]
            targets = targets - targets.mean(0)
            std = targets.square().mean(0).sqrt().clamp_min(torch.finfo(embeddings.dtype).tiny)
            distances = squared_distances(embeddings) / self.temperature
            return mlkr_objective(distances, targets / std) / len(std)

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}"
