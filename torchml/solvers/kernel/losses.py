"""`functional.nca_objective` and `mlkr_objective` with their gradients, in blocks of queries.

Autograd would save every block for the backward pass, which takes O(n²) memory.
"""

from math import log

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchml.devices.blocks import scale_block_numel
from torchml.linalg import precise_matmul

# A block of logits should fit in the CPU cache, yet amortize the overhead of a matmul call.
_BLOCK_NUMEL, _MIN_BLOCK_SIZE = 2**19, 64
# Kernel weights are clamped to 2 to this power, because arithmetic on subnormals is very slow.
_MIN_EXPONENT = -40


class KernelLoss:
    """The base class of mean leave-one-out losses under a softmax kernel.

    Args:
        labels: The prediction targets, of shape (n_samples, ...).
        weights: Sample weights of shape (n_samples,), or None for equal weights.
        max_queries: The loss is averaged over at most this many samples. 0 means all. All
            samples are used as neighbors in either case.
    """

    def __init__(self, labels: Tensor, weights: Tensor | None, max_queries: int = 0) -> None:
        n, device = len(labels), labels.device
        weights = torch.ones(n, device=device) if weights is None else weights.float()
        queries = torch.arange(0, n, -(-n // (max_queries or n)), device=device)
        block_size = max(_MIN_BLOCK_SIZE, scale_block_numel(_BLOCK_NUMEL, labels) // n)
        self._queries, self._blocks = queries, queries[:, None].split(block_size)
        self._labels, self._log_weights = labels, weights.log()[:, None]
        self._query_weights = weights / weights[queries].sum()

    def __call__(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss and its gradient, for centered embeddings `z` (n_samples, dim)."""
        # Up to a constant for each query i, padded @ keys.mT is log₂(wⱼ·exp(−dᵢⱼ)).
        keys = torch.cat([2 * z, self._log_weights - z.square().sum(1, True)], 1).div_(log(2))
        padded, value = pad(z, (0, 1), value=1), z.new_zeros(())
        z_transposed, key_grad, query_grads = z.mT.contiguous(), z.new_zeros(padded.mT.shape), []
        for index, block in enumerate(padded[self._queries].split(len(self._blocks[0]))):
            logits = precise_matmul(block, keys.mT).scatter_(1, self._blocks[index], -torch.inf)
            kernel = logits.sub_(logits.amax(1, True)).clamp_min_(_MIN_EXPONENT).exp2_()
            loss, logit_grad = self._evaluate_block(kernel, index)
            value += loss
            key_grad += precise_matmul(block.mT, logit_grad)
            query_grads.append(precise_matmul(z_transposed, logit_grad.mT))
        # Each row of G = `logit_grad` sums to 0, so the gradient is 2·(Gz + Gᵀz − Gᵀ1·z).
        gradient = key_grad[:-1].addcmul_(key_grad[-1], z_transposed, value=-1)
        return value, gradient.index_add_(1, self._queries, torch.cat(query_grads, 1)).mul_(2).mT

    def _evaluate_block(self, kernel: Tensor, index: int) -> tuple[Tensor, Tensor]:
        """Return block `index`'s loss and logit gradient, overwriting its unnormalized `kernel`."""
        raise NotImplementedError


class ClassificationLoss(KernelLoss):
    """The NCA loss, for sorted class indices. `floor` is as in `functional.nca_objective`."""

    def __init__(
        self, classes: Tensor, weights: Tensor | None, floor: float | None, max_queries: int = 0
    ) -> None:
        super().__init__(classes, weights, max_queries)
        class_ranges = torch.stack([classes[queries[[0, -1], 0]] for queries in self._blocks])
        class_ranges[:, 1] += 1
        # For each block, the slice of the samples that are in the classes of its queries.
        self._spans = [slice(*span) for span in torch.searchsorted(classes, class_ranges).tolist()]
        # A single-class block needs no mask, so the masks take the memory of at most two blocks.
        counts = class_ranges.diff()[:, 0].tolist()
        self._positive_masks = [
            (classes[queries] == classes[span]).float() if n_classes > 1 else None
            for queries, span, n_classes in zip(self._blocks, self._spans, counts, strict=True)
        ]
        self._floor = floor

    def _evaluate_block(self, kernel: Tensor, index: int) -> tuple[Tensor, Tensor]:
        span, mask, totals = self._spans[index], self._positive_masks[index], kernel.sum(1, True)
        positives = kernel[:, span].clone() if mask is None else kernel[:, span] * mask
        p_correct = positives.sum(1, True) / totals
        weights = self._query_weights[self._blocks[index]]
        if self._floor is None:
            loss, grad_scale = 1 - p_correct, weights / totals
        else:
            loss = -((p_correct + self._floor) / (1 + self._floor)).log()
            grad_scale = weights / totals / (p_correct + self._floor)
        kernel.mul_(p_correct * grad_scale)[:, span].addcmul_(positives, grad_scale, value=-1)
        return (weights * loss).sum(), kernel


class RegressionLoss(KernelLoss):
    """The MLKR loss, for float32 targets of shape (n_samples, n_targets)."""

    def _evaluate_block(self, kernel: Tensor, index: int) -> tuple[Tensor, Tensor]:
        queries, targets, totals = self._blocks[index], self._labels, kernel.sum(1, True)
        predictions = kernel @ targets / totals
        errors, weights = predictions - targets[queries[:, 0]], self._query_weights[queries]
        grad = errors * (2 * weights / totals)
        kernel_grad = torch.addmm((grad * predictions).sum(1, True), grad, targets.mT, beta=-1)
        return (weights * errors.square()).sum(), kernel.mul_(kernel_grad)
