"""The triplets of a dataset: the search for them, and `functional.lmnn_objective` over them.

A triplet is a sample i, a target neighbor j and an impostor l. z has the shape (n, embedding_dim).
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchml.functional import lmnn_objective
from torchml.search.neighbors import iterate_impostors, iterate_nearest_neighbors
from torchml.stats import LabeledSamples, PairGraph

# Replaces an infinite distance, whose product with a gradient of 0 would be NaN.
_LARGE_DISTANCE = 1e30


class TargetNeighbors(NamedTuple):
    """Each sample's k nearest positives: indices of shape (k, n), padded with the sample's."""

    indices: Tensor

    @classmethod
    def from_data(cls, data: LabeledSamples, k: int) -> Self:
        """Find the `k` nearest positives of each sample in `data`, by Euclidean distance."""
        x, k = data.features.float(), max(1, min(k, int(data.counts.max()) - 1))
        blocks = iterate_nearest_neighbors(x, None, k, within_classes=data.class_indices)
        return cls(torch.cat([block.mT for _, block in blocks], 1))

    @classmethod
    def concatenate(cls, tasks: list[Self]) -> Self:
        """Combine the target neighbors of `tasks` whose samples are concatenated in that order."""
        n_samples = sum(task.indices.shape[1] for task in tasks)
        anchors = torch.arange(n_samples, device=tasks[0].indices.device)
        combined, offset = anchors.repeat(max(len(task.indices) for task in tasks), 1), 0
        for (indices,) in tasks:
            combined[: len(indices), offset : offset + indices.shape[1]] = indices + offset
            offset += indices.shape[1]
        return cls(combined)

    def get_padded_pairs(self) -> Tensor:
        """Return the (sample, target neighbor) indices, of shape (2, k, n)."""
        anchors = torch.arange(self.indices.shape[1], device=self.indices.device)
        return torch.stack([anchors.expand_as(self.indices), self.indices])

    def get_pairs(self) -> Tensor:
        """Return the (sample, target neighbor) indices without padding, of shape (2, n_pairs)."""
        pairs = self.get_padded_pairs().flatten(1)
        return pairs[:, pairs[0] != pairs[1]]

    def compute_distances(self, z: Tensor) -> Tensor:
        """Return the squared distances to the target neighbors, (k, n), for embeddings (n, dim)."""
        return torch.stack([z.index_select(0, j).sub_(z).square_().sum(1) for j in self.indices])


class ActiveSet:
    """The triplets formed by the target neighbors and a sparse list of impostors.

    Args:
        targets: The target neighbors.
        impostors: The indices (i, l), of shape (2, n_impostors).
        stride: The subsampling stride of the impostors, which is also the weight of each.
        z: Embeddings, which give the sample count and the dtype.
    """

    def __init__(self, targets: TargetNeighbors, impostors: Tensor, stride: int, z: Tensor) -> None:
        pairs = torch.cat([targets.get_padded_pairs().flatten(1), impostors], 1)
        self._edges, self._shape = PairGraph(pairs, len(z), z.dtype), targets.indices.shape
        self._anchors, self.stride = impostors[0].expand(self._shape[0], -1), stride

    def compute_distances(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the squared distances dᵢⱼ, of shape (k, n), and dᵢₗ."""
        distances, n_targets = self._edges.compute_squared_distances(z), self._shape.numel()
        return distances[:n_targets].view(self._shape), distances[n_targets:]

    def compute_violations(self, thresholds: Tensor, to_impostors: Tensor) -> Tensor:
        """Return thresholdᵢⱼ − dᵢₗ for each triplet, given `thresholds` of shape (k, n)."""
        return thresholds.gather(1, self._anchors).sub_(to_impostors)

    def apply_laplacian(self, pull_weights: Tensor, hinge_grad: Tensor, z: Tensor) -> Tensor:
        """Return half the gradient of Σ pull_weights·dᵢⱼ + Σ hinge_grad·(dᵢⱼ − dᵢₗ) at `z`."""
        target_weights = pull_weights.scatter_add(1, self._anchors, hinge_grad).view(-1)
        return self._edges.apply_laplacian(torch.cat([target_weights, hinge_grad.sum(0).neg_()]), z)


class DenseTriplets:
    """All triplets, with the methods of `ActiveSet`. On small datasets this beats a search."""

    stride = 1

    def __init__(self, targets: TargetNeighbors, classes: Tensor, z: Tensor) -> None:
        self._targets = targets.indices
        self._same_class_offset = (classes == classes[:, None]).to(z).mul_(_LARGE_DISTANCE)

    def compute_distances(self, z: Tensor) -> tuple[Tensor, Tensor]:
        squared_norms = torch.linalg.vecdot(z, z)
        distances = (squared_norms + squared_norms[:, None]).addmm_(z, z.mT, alpha=-2)
        return distances.gather(0, self._targets), distances.add_(self._same_class_offset)

    def compute_violations(self, thresholds: Tensor, to_impostors: Tensor) -> Tensor:
        return thresholds.unsqueeze(1) - to_impostors

    def apply_laplacian(self, pull_weights: Tensor, hinge_grad: Tensor, z: Tensor) -> Tensor:
        target_weights = hinge_grad.sum(1).add_(pull_weights)
        weights = hinge_grad.sum(0).neg_().scatter_add_(0, self._targets, target_weights)
        weights = weights + weights.mT
        return (z * weights.sum(1, True)).addmm_(weights, z, alpha=-1)


class SmoothedHingeLoss:
    """The mean of the LMNN objective per target neighbor, with a Huber-smoothed hinge.

    The gradient is computed manually, since autograd's overhead would add over 50% to a small fit.

    Args:
        targets: The target neighbors.
        mu: μ, the weight of the hinge term.
        like: A tensor with the dtype and device of the embeddings.

    Attributes:
        triplets: The triplets to sum over. Set it before the first call.
        smoothing: The length of the interval in which the hinge is quadratic.
    """

    triplets: ActiveSet | DenseTriplets

    def __init__(self, targets: TargetNeighbors, mu: float, like: Tensor) -> None:
        self._valid_mask = (targets.indices != targets.get_padded_pairs()[0]).to(like)
        self._padding = (self._valid_mask - 1) * _LARGE_DISTANCE
        self._mu, self._n_targets, self.smoothing = mu, max(1, float(self._valid_mask.sum())), 1.0

    def __call__(self, embeddings: Tensor) -> Tensor:
        self.embeddings = embeddings
        positive, negative = self.triplets.compute_distances(embeddings)
        positive, margin, mu = positive.add_(self._padding), 1 + self.smoothing / 2, self._mu
        total = lmnn_objective(positive, negative, mu=mu, margin=margin, hinges=self._sum_hinges)
        return total / self._n_targets

    def compute_gradient(self) -> Tensor:
        """Return the gradient with respect to the embeddings of the last call."""
        push_weight = self._mu * self.triplets.stride / self.smoothing
        pull_weights = self._valid_mask * ((1 - self._mu) / push_weight)
        half_grad = self.triplets.apply_laplacian(pull_weights, self._hinge_grad, self.embeddings)
        del self._hinge_grad
        return half_grad.mul_(2 * push_weight / self._n_targets)

    def _sum_hinges(self, thresholds: Tensor, to_impostors: Tensor) -> Tensor:
        violations = self.triplets.compute_violations(thresholds, to_impostors)
        self._hinge_grad = violations.clamp(0, self.smoothing)  # The derivative, times `smoothing`.
        clamped = self._hinge_grad.view(-1)
        total = clamped.dot(violations.view(-1)).sub_(clamped.dot(clamped), alpha=0.5)
        return total.mul_(self.triplets.stride / self.smoothing)


def find_impostors(
    z: Tensor, task_classes: list[Tensor], radii: Tensor, budget: int, stride: int, offset: int
) -> tuple[Tensor, int]:
    """Find each sample's negatives that are in the same task and within its radius.

    Args:
        z: The concatenated embeddings of all tasks.
        task_classes: The class indices of each task, in the order of `z`.
        radii: The squared search radii, of shape (n,).
        budget: The maximum number of impostors. The stride is increased until they fit.
        stride: Only every `stride`-th negative is searched.
        offset: Selects which of the `stride` subsamples is searched.

    Returns:
        The indices (i, l), of shape (2, n_impostors), and the stride used.
    """

    def iter_blocks() -> Iterator[Tensor]:
        start = 0
        for classes in task_classes:
            task = slice(start, start + len(classes))
            task_pairs = iterate_impostors(
                z[task], classes, radii[task], stride=stride, offset=offset
            )
            yield from (pairs.add_(task.start) for pairs in task_pairs)
            start = task.stop

    while True:
        blocks, n_impostors = [], 0
        for pairs in iter_blocks():
            blocks.append(pairs)
            n_impostors += pairs.shape[1]
            if n_impostors > budget:
                break
        else:
            return torch.cat(blocks, 1), stride
        searched_fraction = (int(pairs[0, -1]) + 1) / len(z)
        stride = int(stride * 1.5 * n_impostors / budget / searched_fraction) + 1
