"""The same-class pairs of a dataset, batched across classes for the RGML solvers.

b is the number of classes in a batch, m their maximum size, and q the dimension after whitening.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import batched

import torch
from torch import Tensor
from torch.linalg import eigh
from torch.nn.utils.rnn import pad_sequence

from torchml.solvers.rgml import tyler
from torchml.stats import ClassMoments, LabeledSamples, PairedSamples

# Larger batches need fewer kernel launches and more memory.
_MAX_BATCH_NUMEL = 2**23
# Tyler's cost pairs each sample with at most this many positives. More reduce the variance, and
# cost time.
_MAX_POSITIVES = 256
# Below this fraction of the largest, an eigenvalue is rounding error.
_MIN_RELATIVE_EIGENVALUE = 1e-15


class ClassBatch:
    """Classes of similar size, with the scatter matrix Sₖ of each class's pairwise differences.

    Args:
        classes: The class indices, of shape (b,).
        sizes: The sample counts, of shape (b,).
        x: Each class's centered samples, zero-padded to shape (b, m, q).
        weights: The sample weights, zero-padded to shape (b, m), or None for equal weights.
        is_tyler: Whether to prepare for `reweight_pairs`, which requires `weights`.

    Attributes:
        total_weights: Each class's sum of sample weights, of shape (b,).
        is_low_rank: Whether m < q.
        scatter_or_factor: Sₖ, of shape (b, q, q), or if `is_low_rank` a factor of shape (b, m, q).
    """

    def __init__(
        self, classes: Tensor, sizes: Tensor, x: Tensor, weights: Tensor | None, is_tyler: bool
    ) -> None:
        self.classes, self.sizes = classes, sizes
        self.total_weights = totals = sizes.to(x) if weights is None else weights.sum(1)
        self.is_low_rank = x.shape[1] < x.shape[2]
        # The mean of δδᵀ over all pairs is twice the covariance.
        scales = 2 / (totals - (totals / sizes).clamp_max(1))[:, None]
        factor = x * (scales if weights is None else scales * weights).sqrt().unsqueeze(2)
        self.scatter_or_factor = factor if self.is_low_rank else factor.mT @ factor
        if is_tyler:
            assert weights is not None
            self.features = x
            x, weights = self._split_groups(x), self._split_groups(weights.unsqueeze(2))
            self._pair_weights = tyler.compute_pair_weights(x, weights, not self.is_low_rank)

    def get_scatters(self) -> Tensor:
        """Return Sₖ, of shape (b, q, q)."""
        stored = self.scatter_or_factor
        return stored.mT @ stored if self.is_low_rank else stored

    def decompose_scatters(self, whitening: Tensor) -> tuple[Tensor, Tensor]:
        """Return the top r = min(m, q) eigenvalues (b, r) and eigenvectors (b, q, r) of G·Sₖ·Gᵀ."""
        half_whitened = self.scatter_or_factor @ whitening.mT
        eigvals, eigvecs = eigh(
            half_whitened @ half_whitened.mT if self.is_low_rank else whitening @ half_whitened
        )
        eigvals.masked_fill_(eigvals <= _MIN_RELATIVE_EIGENVALUE * eigvals[:, -1:], 0)
        if self.is_low_rank:
            eigvecs = half_whitened.mT @ (
                eigvecs * eigvals.rsqrt().nan_to_num_(posinf=0).unsqueeze(1)
            )
        return eigvals, eigvecs

    def reweight_pairs(self, whitening: Tensor, compute_cost: bool = True) -> Tensor:
        """Set Sₖ to the mean of q·δδᵀ/d, whose Gaussian cost majorizes Tyler's cost at `whitening`.

        Args:
            whitening: Shape (b, q, q). d is the squared distance in `features @ whitening`.
            compute_cost: If False, the logarithms are skipped and the result is meaningless.

        Returns:
            Each class's mean of log d, of shape (b,).
        """
        z, scale = self._split_groups(self.features @ whitening), 2 * self.features.shape[2]
        if self._pair_weights.dtype == torch.float32:
            # float32 resolves all directions of a class only in that class's whitened coordinates.
            scatters, costs = tyler.reweight_scatters(z.float(), self._pair_weights, compute_cost)
            coloring = torch.linalg.inv(whitening)
            self.scatter_or_factor = coloring.mT @ (scale * scatters) @ coloring
            return costs
        distances = tyler.compute_squared_distances(z).clamp_min_(tyler.TINY)
        laplacian = self._pair_weights / distances  # With the sign reversed.
        diagonal = laplacian.diagonal(dim1=2, dim2=3)
        diagonal -= laplacian.sum(3)
        if self.is_low_rank:
            # The Laplacian is singular, so its Cholesky factorization needs diagonal jitter.
            diagonal.mul_(1 + 1e-12).sub_(tyler.TINY)
            factor = torch.linalg.cholesky(laplacian[:, 0] * -scale)
            self.scatter_or_factor = factor.mT @ self.features
        else:
            x = self._split_groups(self.features)
            self.scatter_or_factor = -scale * (x.flatten(1, 2).mT @ (laplacian @ x).flatten(1, 2))
        return tyler.sum_log_distances_(distances, self._pair_weights, compute_cost).sum((1, 2))

    def use_float64(self) -> bool:
        """Switch `reweight_pairs` to float64, and return whether it used float32 before."""
        was_float32 = self._pair_weights.dtype == torch.float32
        self._pair_weights = self._pair_weights.double()
        return was_float32

    def _split_groups(self, x: Tensor) -> Tensor:
        """Split each class round-robin, from shape (b, m, ·) to (b, n_groups, group_size, ·)."""
        n_groups = 1 if self.is_low_rank else -(-x.shape[1] // _MAX_POSITIVES)
        x = torch.nn.functional.pad(x, (0, 0, 0, -x.shape[1] % n_groups))
        return x.unflatten(1, (-1, n_groups)).transpose(1, 2)


class _PairBatch(ClassBatch):
    """A single class whose `features` are the differences of similar pairs."""

    def __init__(self, differences: Tensor) -> None:
        self.features, self.is_low_rank = differences[None], False
        self.total_weights = differences.new_tensor([len(differences) + 1])
        self.sizes = self.total_weights.long()
        self.classes = torch.zeros_like(self.sizes)
        self.scatter_or_factor = self.features.mT @ self.features / len(differences)

    def reweight_pairs(self, whitening: Tensor, compute_cost: bool = True) -> Tensor:
        distances = (self.features @ whitening).square().sum(2, keepdim=True).clamp_min_(tyler.TINY)
        n_pairs, dim = self.features.shape[1:]
        self.scatter_or_factor = (self.features / distances).mT @ self.features * (dim / n_pairs)
        return distances.log().mean((1, 2))

    def use_float64(self) -> bool:
        return False


def iter_class_batches(data: LabeledSamples, basis: Tensor, is_tyler: bool) -> Iterator[ClassBatch]:
    """Batch the classes with at least 2 distinct samples, mapped by `basis` (q, n_features)."""
    class_starts, (dim, n_features) = data.counts.cumsum(0) - data.counts, basis.shape
    sorted_sizes, order = data.counts.sort(descending=True, stable=True)
    while len(order) and (max_size := int(sorted_sizes[0])) > 1:
        # Low-rank classes get less padding, since their eigendecomposition costs O(m³).
        min_size = max(2, 0.75 * max_size if max_size < dim else max(dim, 0.5 * max_size))
        max_classes = _MAX_BATCH_NUMEL // (max_size * n_features) + 1
        n_classes = min(int((sorted_sizes >= min_size).sum()), max_classes)
        classes, sizes = order[:n_classes], sorted_sizes[:n_classes]
        order, sorted_sizes = order[n_classes:], sorted_sizes[n_classes:]

        positions = torch.arange(max_size, device=sizes.device)
        valid_mask = positions < sizes[:, None]
        indices = class_starts[classes, None] + positions * valid_mask
        x = data.features[indices]
        x -= x[:, :1].clone()
        x = x @ basis.mT
        has_variance = x.flatten(1).any(1)
        weights = data.statistics.weights[indices] * valid_mask
        means = (weights / weights.sum(1, keepdim=True)).unsqueeze(1) @ x
        x.sub_(means).mul_(valid_mask.unsqueeze(2))
        if not has_variance.all():
            classes, sizes, x, weights = (t[has_variance] for t in (classes, sizes, x, weights))
        if len(classes):
            yield ClassBatch(classes, sizes, x, weights, is_tyler)


def iter_pair_batches(data: PairedSamples, basis: Tensor, is_tyler: bool) -> Iterator[ClassBatch]:
    """Yield one batch that treats the similar pairs as a single class, mapped by `basis`."""
    differences = data.compute_differences()[0]
    yield _PairBatch(differences[differences.any(1) | (not is_tyler)] @ basis.mT)


def iter_moment_batches(moments: list[ClassMoments], basis: Tensor) -> Iterator[ClassBatch]:
    """Batch Gaussian classes from their running `moments`, mapped by `basis`."""
    buckets = defaultdict(list)
    for index, class_moments in enumerate(moments):
        if class_moments.factor.any():
            buckets[min(len(class_moments.factor), len(basis)).bit_length()].append(index)
    for log2_rank, bucket in buckets.items():
        batch_size = _MAX_BATCH_NUMEL // (basis.shape[1] << log2_rank) + 1
        for classes in batched(bucket, batch_size):
            x = pad_sequence([moments[k].factor for k in classes], batch_first=True)
            sizes = torch.tensor([moments[k].size for k in classes], device=basis.device)
            yield ClassBatch(sizes.new_tensor(classes), sizes, x @ basis.mT, None, is_tyler=False)
