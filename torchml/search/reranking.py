"""Re-rank by diffusion over the gallery's nearest-neighbor graph, without labels.

Each embedding g diffuses over its nearest neighbors n, by repeating g ← (g₀ + Σ wₙ·n) / (1 + Σ wₙ).
A query takes one such step toward the diffused embeddings, so it depends on no other query. The
weights decrease with rank, to zero at the last neighbor. They are lower for a hub, which is among
the nearest neighbors of many samples and says little about any.
"""

from math import isqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchml.search.exclusions import NO_EXCLUSIONS, Exclusions
from torchml.search.incremental import GrowableArray, IncrementalSearch
from torchml.search.neighbors import ExactSearch, NeighborBlocks, iterate_slices

# More neighbors, more steps and higher weights help classes of dozens of samples, and blur classes
# of two. The lower weight for queries keeps more of their first few results correct.
_NEIGHBOR_COUNT, _STEP_COUNT, _GALLERY_WEIGHT, _QUERY_WEIGHT = 30, 6, 4.5, 2.0
# The weight of the original embedding in the result. It lowers accuracy slightly, and
# limits the loss on low-quality features.
_RESIDUAL_WEIGHT = 0.12
# Dimensions diffuse independently, so processing them in blocks bounds the memory.
_BLOCK_DIMENSIONS, _BLOCK_SAMPLES = 32, 1024


class Reranking:
    """A search among diffused embeddings. The nearest original embedding always ranks first.

    Args:
        search: A prepared search over the original embeddings.
    """

    def __init__(self, search: ExactSearch) -> None:
        self._search, embeddings = search, search.embeddings
        # In a small gallery, `_NEIGHBOR_COUNT` neighbors would span several classes.
        sample_count = len(embeddings)
        self._k = min(_NEIGHBOR_COUNT + 1, isqrt(sample_count) + 1, max(1, sample_count - 1))
        # Samples are often sorted by label, so their order must not break ties.
        excluded = Exclusions.from_diagonal(embeddings)
        neighbors, weights = self._build_graph(embeddings, excluded=excluded, shuffle_ties=True)
        # The discount is 1 at the mean rank-weighted in-degree, and less above it.
        rank_weights = 1 / torch.arange(1, self._k + 1)
        degrees = neighbors.cpu().view(-1).bincount(rank_weights.repeat(sample_count), sample_count)
        self._discounts = (2 / (1 + degrees / rank_weights.sum())).square().to(embeddings)
        weights *= _GALLERY_WEIGHT * self._discounts[neighbors]
        self._center, diffused = embeddings.mean(0), torch.empty_like(embeddings)
        for block in iterate_slices(embeddings.shape[1], _BLOCK_DIMENSIONS):
            diffused[:, block] = _diffuse_values(embeddings[:, block], neighbors, weights)
        self._radii = _diffuse_values(self._compute_radii(embeddings), neighbors, weights)
        self._diffused = GrowableArray(self._restore_radii(diffused, self._radii, embeddings))
        self._diffused_search = search.create_like(diffused)

    def update(self, search: ExactSearch, is_removed: np.ndarray) -> None:
        """Apply the appended and removed samples of `search`. New ones diffuse as queries do."""
        self._search, start = search, len(self._radii)
        if len(embeddings := search.embeddings[start:]):
            self._diffused.append(embeddings)
            self._radii = torch.cat([self._radii, self._compute_radii(embeddings)])
            self._discounts = torch.cat([self._discounts, embeddings.new_ones(len(embeddings))])
            self._diffused.values[start:] = self._diffuse_queries(embeddings)[0]
        diffused = self._diffused.values
        self._diffused_search = IncrementalSearch(self._diffused_search, diffused, is_removed)

    def iterate_neighbors(self, queries: Tensor, k: int, **options: Any) -> NeighborBlocks:
        """Yield re-ranked indices, with the options and format of `ExactSearch`."""
        diffused, nearest = self._diffuse_queries(queries, **options)
        for block, indices in self._diffused_search.iterate_neighbors(diffused, k, **options):
            yield block, _move_to_front(nearest[block], indices)

    def search(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return ascending re-ranked distances and their indices, both of shape (n_queries, k)."""
        diffused, nearest = self._diffuse_queries(queries.to(self._center))
        indices = self._diffused_search.find_neighbors(diffused, k)
        ranking = _move_to_front(nearest, indices)
        # The first result gets the smallest distance, which keeps the distances ascending.
        measured_indices = torch.cat([indices[:, :1], ranking[:, 1:]], 1)
        return self._diffused_search.compute_distances(diffused, measured_indices), ranking

    def _diffuse_queries(self, queries: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        """Return the queries after one step, and the index of each one's nearest original."""
        neighbors, weights = self._build_graph(queries, **options)
        weights *= _QUERY_WEIGHT * self._discounts[neighbors]
        radii = _average_neighbors(self._compute_radii(queries), self._radii, neighbors, weights)
        diffused = _average_neighbors(queries, self._diffused.values, neighbors, weights)
        return self._restore_radii(diffused, radii, queries), neighbors[:, :1]

    def _build_graph(self, queries: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        neighbors = self._search.find_neighbors(queries, self._k, **options)
        distances = self._search.compute_distances(queries, neighbors)
        margins = 1 - (distances / distances.amax(1, keepdim=True)).square()
        margins.masked_fill_(options.get("excluded", NO_EXCLUSIONS).is_excluded(neighbors), 0)
        ranks = torch.arange(1, self._k + 1, device=neighbors.device)
        return neighbors, (margins / ranks).nan_to_num_(0)

    def _compute_radii(self, embeddings: Tensor) -> Tensor:
        radii = embeddings.new_empty(len(embeddings), 1)
        for block in iterate_slices(len(embeddings), _BLOCK_SAMPLES):
            radii[block, 0] = ((embeddings[block] - self._center) / self._search.scale).norm(dim=1)
        return radii

    def _restore_radii(self, diffused: Tensor, radii: Tensor, originals: Tensor) -> Tensor:
        """Rescale in place, since averaging makes hubs near the center, and add the residual."""
        scales = (radii / self._compute_radii(diffused)).nan_to_num_(1, 1)
        diffused.sub_(self._center).mul_(scales).add_(self._center)
        return diffused.lerp_(originals, _RESIDUAL_WEIGHT)


def _diffuse_values(initial: Tensor, neighbors: Tensor, weights: Tensor) -> Tensor:
    values = initial = initial.contiguous()
    for _ in range(_STEP_COUNT):
        values = _average_neighbors(initial, values, neighbors, weights)
    return values


def _average_neighbors(initial: Tensor, values: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    sums = embedding_bag(indices, values, per_sample_weights=weights, mode="sum")
    return sums.add_(initial).div_(1 + weights.sum(1, keepdim=True))


def _move_to_front(first: Tensor, ranking: Tensor) -> Tensor:
    """Move index `first` to the front of each ranking, or insert it there and drop the last."""
    shifted = torch.cat([first, ranking[:, :-1]], 1)
    is_first = (ranking == first).long()
    return shifted.where(is_first.cumsum(1) == is_first, ranking)
