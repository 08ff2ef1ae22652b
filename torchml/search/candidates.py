"""Two-stage search: select candidates cheaply, then rank them by their exact distances."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchml.search.exclusions import NO_EXCLUSIONS, Exclusions
from torchml.search.neighbors import ExactSearch, NeighborBlocks, iterate_slices
from torchml.search.selection import select_top_k

# More queries per block make a product faster, but its tiles should fit in the cache.
_BLOCK_SIZE = 512
# Distances are computed for chunks of candidates, and skipped for those that hold only padding.
_CHUNK_SIZE = 8


class CandidateSearch(ExactSearch):
    """Ranks candidates, and falls back to the full search for queries that have fewer than k."""

    def should_use_candidates(self, query_count: int, k: int) -> bool:
        """Return whether selecting candidates is faster than the full search."""
        raise NotImplementedError

    def find_candidates(self, queries: Tensor, k: int, excluded: Exclusions) -> Tensor:
        """Return gallery indices of shape (n_queries, at least k), padded with -1."""
        raise NotImplementedError

    def iterate_neighbors(self, queries: Tensor, k: int, **options: Any) -> NeighborBlocks:
        """As for `ExactSearch`, with only the options `excluded` and `shuffle_ties`."""
        if not self.should_use_candidates(len(queries), k):
            yield from super().iterate_neighbors(queries, k, **options)
            return
        all_excluded, generator = options.get("excluded", NO_EXCLUSIONS), None
        if options.get("shuffle_ties"):
            generator = torch.Generator(queries.device).manual_seed(0)
        for query_slice in iterate_slices(len(queries), _BLOCK_SIZE):
            block, excluded = queries[query_slice], all_excluded.select_queries(query_slice)
            candidates = self.find_candidates(block, k, excluded)
            scores = self._score_candidates(block, candidates)
            scores, columns = select_top_k(scores, k, generator)
            neighbors = candidates.gather(1, columns)
            if len(unresolved := (~scores[:, -1].isfinite()).nonzero()[:, 0]):
                options["excluded"] = excluded.select_queries(unresolved)
                for subset, indices in super().iterate_neighbors(block[unresolved], k, **options):
                    neighbors[unresolved[subset]] = indices
            yield query_slice, neighbors

    def _score_candidates(self, queries: Tensor, candidates: Tensor) -> Tensor:
        """Return the negated distances to `candidates`, and −∞ for the padding."""
        padding = 0, -candidates.shape[1] % _CHUNK_SIZE
        chunks = pad(candidates, padding, value=-1).unflatten(1, (-1, _CHUNK_SIZE))
        nonempty = (chunks.amax(2) >= 0).nonzero(as_tuple=True)
        distances, indices = queries.new_empty(chunks.shape), chunks[nonempty].clamp_min_(0)
        distances[nonempty] = self.compute_distances(queries.index_select(0, nonempty[0]), indices)
        scores = distances.flatten(1)[:, : candidates.shape[1]]
        return scores.neg().masked_fill_(candidates < 0, -torch.inf)
