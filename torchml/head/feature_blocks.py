"""Find the blocks of concatenated features, learn their weights, and compare with the last one."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchml.head.metric_fit import MetricFit
from torchml.head.principal_axes import compute_principal_basis
from torchml.head.retrieval_task import RetrievalTask
from torchml.head.selection import compute_standard_error
from torchml.head.supervision import FOLD_COUNT, Supervision
from torchml.linalg import matmul

# A cumulative squared norm is constant if its deviation is below this fraction of the largest.
# A lower tolerance misses blocks stored in float16, and a higher one splits some blocks in two.
_TOLERANCE = 3e-3
# It must be constant in this fraction of the samples. The others may lack a block.
_MIN_SAMPLE_FRACTION = 0.9
# Smaller or more numerous blocks are one-hot encoded table columns, not separate embeddings.
_MIN_BLOCK_DIM, _MAX_BLOCK_COUNT = 8, 32
# A block is scored on this many of its principal axes. More are more accurate, and take longer.
_MAX_BLOCK_RANK = 192
# The L2 penalty on the log weights is this over the squared class count. A lower one overfits.
_PENALTY = 2
# A scale is its weight to this power. It is below 1/2 because blocks that are whitened jointly
# gain more from one another than blocks whitened separately.
_SCALE_EXPONENT = 0.45
# For the block weights: the Adam step count, initial learning rate and initial 1 / temperature.
_STEP_COUNT, _LEARNING_RATE, _LOGIT_SCALE = 25, 0.3, 30
# The holdout scores do not include the head's projection to `out_features`, whose axes generalize
# poorly from few classes. So the weighted blocks must gain this much average precision, and less
# beyond this class count. A lower margin is less accurate on objects, and a higher one on faces.
_MARGIN, _MARGIN_CLASS_COUNT = 0.04, 20
# The margin is at most this fraction of the last block's error, or a strong backbone could never
# reach it. A lower fraction is less accurate on images of objects.
_MAX_RELATIVE_MARGIN = 0.25
# From this many classes the few weights cannot overfit, so they are not cross-validated.
_MAX_CROSS_VALIDATED_CLASSES = 32


def validate_blocks(feature_blocks: Sequence[int], n_features: int) -> list[int]:
    """Return `feature_blocks` as a list, or raise unless it partitions `n_features`."""
    dims = np.asarray(feature_blocks)
    if dims.ndim != 1 or dims.dtype.kind not in "iu" or dims.min() < 1 or dims.sum() != n_features:
        expected = f"positive integers that sum to the {n_features} features"
        raise ValueError(f"feature_blocks must be {expected}, got {feature_blocks!r}")
    return dims.tolist()


def infer_feature_blocks(features: Tensor) -> list[int]:
    """Find the consecutive blocks whose norm is the same in nearly all samples.

    Args:
        features: L2-normalized, of shape (n_samples, n_features).

    Returns:
        The blocks' dimensions, which are [n_features] if there is no such structure.
    """
    n_features = features.shape[1]
    # A subsample of at most 256 samples bounds the cost.
    squared_norms = features[:: len(features) // 256 + 1].cpu().double().square().cumsum(1)
    deviations = (squared_norms - squared_norms.median(0).values).abs()
    deviations = deviations.quantile(_MIN_SAMPLE_FRACTION, 0)
    constant_mask = (deviations < _TOLERANCE * deviations.max()) & (deviations.max() > 1e-5)
    run_ends = constant_mask.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
    boundaries = [0]
    for start, stop in pairwise(run_ends[:-1]):
        end = start + int(deviations[start:stop].argmin()) + 1
        if constant_mask[start] and min(end - boundaries[-1], n_features - end) >= _MIN_BLOCK_DIM:
            boundaries.append(end)
    block_dims = np.diff([*boundaries, n_features]).tolist()
    return block_dims if len(block_dims) <= _MAX_BLOCK_COUNT else [n_features]


class _BlockProducts(NamedTuple):
    """The inner products of one task's samples, separately for each block.

    Attributes:
        products: Shape (n_blocks, n_queries, n_candidates).
        query_norms, candidate_norms: Squared, (n_blocks, n_queries) and (n_blocks, n_candidates).
    """

    task: RetrievalTask
    products: Tensor
    query_norms: Tensor
    candidate_norms: Tensor

    def compute_similarities(self, weights: Tensor, scale: Tensor | float = 1) -> Tensor:
        """Compute `scale` times the cosine similarities under block `weights` (n_blocks,)."""
        products, query_norms, candidate_norms = (torch.tensordot(weights, t, 1) for t in self[1:])
        query_scales = scale * (query_norms + 1e-12).rsqrt()
        return products * query_scales[:, None] * (candidate_norms + 1e-12).rsqrt()

    def select_queries(self, mask: Tensor) -> "_BlockProducts":
        """Return a copy whose loss counts only the queries in `mask` (n_queries,)."""
        weights = self.task.positive_weights * mask.to(self.products.device)[:, None]
        return self._replace(task=self.task._replace(positive_weights=weights / weights.sum()))


class BlockWeighting:
    """Fits the weights of the blocks' similarities by minimizing the contrastive loss.

    Each block is whitened on a fold's training split and compared on its holdout split. Without
    folds, the blocks are compared unwhitened on one batch.

    Args:
        features: Centered, of shape (n_samples, n_features).
        block_dims: The blocks' dimensions, which sum to n_features.
        supervision: Which samples match.

    Attributes:
        scales: The factor for each block, of shape (n_blocks,), at most 1.
        variances: Each scaled block's total variance, of shape (n_blocks,).
    """

    def __init__(self, features: Tensor, block_dims: list[int], supervision: Supervision) -> None:
        blocks = features.split(block_dims, 1)
        norms = torch.stack([block.norm() for block in blocks]).clamp_min(1e-3)
        variances = norms.square() / len(features)
        self._supervision, self._initial_logits = supervision, variances.log()
        self._products = _compute_block_products(list(blocks), supervision)
        self._offsets = self._fit_offsets(self._products)
        self.scales = (_SCALE_EXPONENT * self._offsets).exp()
        self.variances = variances * self.scales.square()

    def beats_last_block(self) -> bool:
        """Return whether the holdout gain over the last block alone is significant and large."""
        # The queries of one class are correlated, so the standard error is taken over classes.
        labels = torch.cat([products.task.label_queries() for products in self._products])
        classes, class_indices = labels.unique(return_inverse=True)
        if len(classes) < 2:
            return False
        precisions, class_count = self._score_offsets(self._offsets), self._supervision.class_count
        if class_count < _MAX_CROSS_VALIDATED_CLASSES:
            for fold_index in range(min(FOLD_COUNT, len(classes))):
                holdout_mask = class_indices % FOLD_COUNT == fold_index
                masks = (~holdout_mask).split([len(p.task.queries) for p in self._products])
                pairs = zip(self._products, masks, strict=True)
                offsets = self._fit_offsets([p.select_queries(m) for p, m in pairs if m.any()])
                precisions[holdout_mask] = self._score_offsets(offsets)[holdout_mask]
        last_block_offsets = pad(torch.full_like(self._offsets[1:], -torch.inf), (0, 1))
        baseline = self._score_offsets(last_block_offsets)
        gains = precisions - baseline
        class_gains = class_indices.bincount(gains) / class_indices.bincount()
        margin = min(_MARGIN, _MAX_RELATIVE_MARGIN * (1 - float(baseline.mean())))
        margin *= min(1, _MARGIN_CLASS_COUNT / class_count) ** 2
        return float(class_gains.mean()) - compute_standard_error(class_gains) > margin

    def _score_offsets(self, offsets: Tensor) -> Tensor:
        """Compute the average precision of every task's queries, on the CPU."""
        weights = (self._initial_logits + offsets).softmax(0)
        tasks = self._products
        scores = [p.task.score_similarities(p.compute_similarities(weights)) for p in tasks]
        return torch.cat(scores).cpu()

    @torch.enable_grad()
    def _fit_offsets(self, all_products: list[_BlockProducts]) -> Tensor:
        """Fit the offsets of the log weights from their initial values, with a maximum of 0.

        The temperature is learned too, or the block with the most dispersed similarities would
        get the highest weight.
        """
        offsets = torch.zeros_like(self._initial_logits, requires_grad=True)
        log_scale = offsets.new_zeros((), requires_grad=True)
        optimizer = torch.optim.Adam([offsets, log_scale], _LEARNING_RATE, betas=(0.7, 0.9))
        penalty = _PENALTY / max(self._supervision.effective_class_count, 1) ** 2
        for _ in range(_STEP_COUNT):
            weights = (self._initial_logits + offsets).softmax(0)
            loss = penalty * offsets.square().mean()
            for products in all_products:
                logits = products.compute_similarities(weights, _LOGIT_SCALE * log_scale.exp())
                loss = loss + products.task.compute_loss(logits) / len(all_products)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.95
        return offsets.detach() - offsets.detach().max()


def _compute_block_products(blocks: list[Tensor], supervision: Supervision) -> list[_BlockProducts]:
    """Compute the products of each fold's holdout task, with each block at the same mean norm."""
    folds = supervision.folds
    tasks = [fold.holdout for fold in folds] or [next(supervision.sample_batches())]
    task_products: list[list[list[Tensor]]] = [[] for _ in tasks]
    for block in map(Tensor.contiguous, blocks):
        if block.shape[1] > _MAX_BLOCK_RANK:
            block = matmul(block, compute_principal_basis(block, _MAX_BLOCK_RANK).mT)
        for index, task in enumerate(tasks):
            samples = [block[task.queries], block[task.candidates]]
            if folds:
                fit = MetricFit(block, folds[index].train, block.shape[1])
                whitening = fit.prepare_whitening()(0)
                samples = [matmul(x, whitening.mT) for x in samples]
            norms = [x.square().sum(1) for x in samples]
            scale = (norms[0].mean() + norms[1].mean()).clamp_min(1e-12)
            products = matmul(samples[0], samples[1].mT)
            task_products[index].append([tensor / scale for tensor in (products, *norms)])
    return [
        _BlockProducts(task.to(blocks[0].device), *map(torch.stack, zip(*products, strict=True)))
        for task, products in zip(tasks, task_products, strict=True)
    ]
