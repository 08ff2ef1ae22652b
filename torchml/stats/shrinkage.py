"""Select the target and the amount of shrinkage for a within-class scatter matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchml.devices.blocks import scale_block_numel
from torchml.linalg import precise_matmul
from torchml.stats.axes import PrincipalAxes, compute_feature_stds, compute_principal_axes
from torchml.stats.class_scaling import score_pair_ranking
from torchml.stats.pairs import PairedSamples
from torchml.stats.samples import LabeledSamples
from torchml.stats.tasks import MultiTaskSamples

ShrinkageAmount = float | Literal["auto"]
Samples = LabeledSamples | PairedSamples | MultiTaskSamples

# More amounts, and more samples to score them on, make the selection finer and slower.
_AMOUNTS = (0.001, 0.01, 0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 1.0)
_FAST_AMOUNTS = (0.01, 0.1, 0.4, 0.75, 0.95)
_MIN_QUERIES, _GALLERY_SIZE = 600, 3000
# Held-out pairs are scored under the scatter of a subset, which favors too much shrinkage.
_PAIR_AMOUNTS = _AMOUNTS[:-2]
# A block of scores should stay in the cache, and still amortize the cost of a matrix product.
_BLOCK_NUMEL, _MIN_BLOCK_SIZE = 2**18, 400
# More neighbors make the score less noisy, and less like that of a k-NN classifier.
_N_NEIGHBORS = 5
# Features whose standard deviations are within this ratio probably share a unit, as pixels do. A
# lower ratio would standardize pixels, and a higher one would leave mixed units unscaled.
_MAX_STD_RATIO = 5


@dataclass(frozen=True)
class Shrinkage:
    """(1 − amount)·S + amount·T, where T is the multiple of the identity with the trace of S.

    Attributes:
        axes: The eigendecomposition of the scatter S of the scaled features.
        amount: The shrinkage coefficient, in [0, 1].
    """

    axes: PrincipalAxes
    amount: float

    @property
    def target_variance(self) -> float:
        """The eigenvalue of T."""
        return float(self.axes.variances.sum()) / len(self.axes.scales) or 1.0

    @property
    def floor(self) -> float:
        """The shrunk variance in the null space of S."""
        return self.amount * self.target_variance

    def compute_variances(self) -> Tensor:
        """Return the shrunk eigenvalues, of shape (rank,)."""
        return (1 - self.amount) * self.axes.variances + self.floor

    def refit_axes(self, data: Samples) -> Self:
        """Return the same shrinkage, applied to the scatter of `data`."""
        return replace(self, axes=_compute_axes(data, [self.axes.scales])[0])

    def get_basis(self) -> Tensor:
        """Return the whitening by the shrunk scatter, of shape (rank, n_features)."""
        return self.axes.get_basis(self.compute_variances())


def select_shrinkage(
    data: Samples, amount: ShrinkageAmount, seed: int, *, fast: bool = False
) -> Shrinkage:
    """Select the shrinkage whose whitening best separates positives from negatives.

    The target is the identity or the diagonal of the features' variances. Each sample is scored
    under a scatter that excludes it and its duplicates, so high-dimensional data cannot overfit a
    small amount. With classes, that takes one rank-one update per sample and no refit.

    Args:
        data: The samples and their supervision.
        amount: The shrinkage coefficient, or "auto" to select that too.
        seed: Seeds the subsample that is scored.
        fast: Try fewer amounts on fewer samples.
    """
    distinct = data if amount == 0 else data.drop_duplicates(per_class=False)
    stds = compute_feature_stds(distinct.features, getattr(distinct, "weights", None))
    scalings = [stds] if amount == 0 else [torch.ones_like(stds), stds]
    target_axes = _compute_axes(distinct, scalings)
    grid = _PAIR_AMOUNTS if isinstance(data, PairedSamples) else _FAST_AMOUNTS if fast else _AMOUNTS
    amounts = grid if amount == "auto" else (amount,)
    # If positives never differ, there is nothing to learn, and the metric is the target.
    shrinkage = Shrinkage(target_axes[0], 0.0 if target_axes[0].variances.any() else 1.0)
    if amount != 0 and target_axes[0].variances.any():
        if isinstance(distinct, PairedSamples):
            scores = _score_on_pairs(distinct, scalings, amounts)
        else:
            scores = _score_on_classes(distinct, target_axes, amounts, seed, fast)
        # The scores are noisy and their expectation is smooth in the amount.
        scores = pad(scores.double(), (1, 1), mode="replicate")
        # Smooth along the amounts with the kernel (1, 2, 1).
        smoothed = scores[:, :-2] + 2 * scores[:, 1:-1] + scores[:, 2:]
        target_index, amount_index = divmod(int(smoothed.argmax()), len(amounts))
        shrinkage = Shrinkage(target_axes[target_index], amounts[amount_index])
    return shrinkage if distinct is data else shrinkage.refit_axes(data)


def _compute_axes(data: Samples, scalings: list[Tensor]) -> list[PrincipalAxes]:
    return compute_principal_axes(
        data.features, lambda x: replace(data, features=x).compute_scatter(), scalings
    )


def _score_on_pairs(data: PairedSamples, scalings: list[Tensor], grid: Sequence[float]) -> Tensor:
    """Score each target and amount on held-out pairs, at its best between-class scaling."""
    train, holdout = data.split()
    scores = data.features.new_zeros(len(scalings), len(grid))
    if train.similar.numel():
        vectors = train.compute_between_factor(), *holdout.compute_differences(_GALLERY_SIZE)
        for target_scores, axes in zip(scores, _compute_axes(train, scalings), strict=True):
            projected = [x @ axes.get_basis().mT for x in vectors]
            for index, amount in enumerate(grid):
                scales = Shrinkage(axes, amount).compute_variances().rsqrt()
                pair_scores = score_pair_ranking(*(x * scales for x in projected))
                target_scores[index] = pair_scores.sum(1).max()
    return scores


def _score_on_classes(
    data: LabeledSamples | MultiTaskSamples,
    target_axes: list[PrincipalAxes],
    amounts: Sequence[float],
    seed: int,
    fast: bool,
) -> Tensor:
    """Score each target and amount by leave-one-out neighbor hits, summed over the tasks."""
    tasks = [data] if isinstance(data, LabeledSamples) else data.gather_scoring_tasks()
    gallery_size, n_samples = _GALLERY_SIZE, max(len(task.features) for task in tasks)
    n_queries = int(max(_MIN_QUERIES, min(n_samples, _GALLERY_SIZE) // 3) / len(tasks) ** 0.5)
    if fast:
        gallery_size = _GALLERY_SIZE * 2 if data.features.shape[1] < 50 else _GALLERY_SIZE // 2
        n_queries = _MIN_QUERIES
    # One regularization path per shrinkage target: a `Shrinkage` for each of `amounts`.
    paths = [[Shrinkage(axes, amount) for amount in amounts] for axes in target_axes]
    generator = torch.Generator().manual_seed(seed)
    scores = data.features.new_zeros(len(target_axes), len(amounts))
    for task in tasks:
        indices = torch.randperm(len(task.features), generator=generator)[:gallery_size]
        indices = indices.to(task.class_indices)
        for target_scores, path in zip(scores, paths, strict=True):
            target_scores += _count_neighbor_hits(task, path, indices, n_queries, data.dof)
    # The default target gets a bonus of one standard error. It is the one that is clearly better
    # at the largest amount, or else the one that the features' standard deviations suggest.
    max_hits = _N_NEIGHBORS * sum(min(n_queries, len(task.features)) for task in tasks)
    difference, n_misses = scores[1, -1] - scores[0, -1], max_hits - scores[:, -1].max()
    has_mixed_units = target_axes[1].scales.max() > _MAX_STD_RATIO * target_axes[1].scales.median()
    default_index = int(difference > 0 if difference.square() > 4 * n_misses else has_mixed_units)
    scores[default_index] += (max_hits - scores[default_index].max()).sqrt()
    return scores


def _count_neighbor_hits(
    data: LabeledSamples, path: list[Shrinkage], indices: Tensor, n_queries: int, dof: float
) -> Tensor:
    """For each shrinkage in `path`, count the queries' nearest neighbors that share their class.

    The gallery is `indices`, and its first `n_queries` are the queries. Each query is left out of
    the scatter by the Sherman-Morrison formula.
    """
    labels, variance = data.class_indices[indices], path[0].target_variance
    basis, gallery = path[0].axes.get_basis().mT / variance**0.5, data.features[indices]
    # Leaving a query out subtracts the outer product of its row of `downdates` from the scatter.
    sizes = data.counts[labels[:n_queries], None]
    downdates = (gallery[:n_queries] - data.compute_means()[labels[:n_queries]]) @ basis
    downdates *= (2 / dof * sizes / (sizes - 1).clamp_min(1)).sqrt()
    scatter_weights = downdates.new_tensor([[1 - shrinkage.amount] for shrinkage in path])
    precisions = variance / torch.stack([shrinkage.compute_variances() for shrinkage in path])
    det_ratios = (1 - scatter_weights * precisions @ downdates.square().mT).clamp_min(1e-12)
    gains = (scatter_weights / det_ratios).sqrt().float().unsqueeze(2)

    gallery, downdates = (gallery @ basis).float(), downdates.float()
    precisions, shape = precisions.float().unsqueeze(1), (len(path), -1, len(gallery))
    half_sq_norms = precisions @ gallery.square().mT / 2
    hits = labels.new_zeros(len(path))
    block_size = max(_MIN_BLOCK_SIZE, scale_block_numel(_BLOCK_NUMEL, gallery) // len(gallery))
    block_size = block_size // len(path) + 1
    for start in range(0, len(downdates), block_size):
        block = slice(start, min(start + block_size, len(downdates)))
        updates = (precisions * downdates[block]).mul_(gains[:, block]).flatten(0, 1)
        projections = precise_matmul(updates, gallery.mT).view(shape)
        projections -= projections.diagonal(start, 1, 2).clone().unsqueeze(2)
        scores = precise_matmul((precisions * gallery[block]).flatten(0, 1), gallery.mT).view(shape)
        scores.sub_(half_sq_norms).addcmul_(projections, projections, value=-0.5)
        scores.diagonal(start, 1, 2).fill_(-torch.inf)
        if len(gallery) < 64 * _N_NEIGHBORS:
            # torch's topk is twice as fast on a dimension of at least 64·k entries.
            scores = pad(scores, (0, 64 * _N_NEIGHBORS - len(gallery)), value=-torch.inf)
        neighbors = scores.topk(min(_N_NEIGHBORS, len(gallery) - 1), sorted=False).indices
        hits += (labels[neighbors] == labels[block, None]).sum((1, 2))
    return hits
