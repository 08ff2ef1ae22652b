"""The gallery embeddings that a search must not return."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class Exclusions(NamedTuple):
    """Gallery embeddings to exclude from a search: the union of the fields that are not None.

    Attributes:
        indices: One excluded gallery index per query, or -1 for none, of shape (n_queries,).
        keys: Keys of shapes (n_queries,) and (n_gallery,). A query excludes those with its key.
        mask: Shape (n_gallery,), true for the embeddings that every query excludes.
    """

    indices: Tensor | None = None
    keys: tuple[Tensor, Tensor] | None = None
    mask: Tensor | None = None

    @classmethod
    def from_diagonal(cls, embeddings: Tensor) -> Self:
        """Exclude each query's own index, for `embeddings` that are both queries and gallery."""
        return cls(torch.arange(len(embeddings), device=embeddings.device))

    def select_queries(self, query_indices: Tensor | slice) -> Self:
        """Return the exclusions of a subset of the queries."""
        indices = None if self.indices is None else self.indices[query_indices]
        keys = self.keys and (self.keys[0][query_indices], self.keys[1])
        return self._replace(indices=indices, keys=keys)

    def permute_gallery(self, order: Tensor, inverse_order: Tensor) -> Self:
        """Return the same exclusions for `gallery[order]`."""
        indices, keys, mask = self
        indices = None if indices is None else inverse_order[indices].where(indices >= 0, -1)
        keys = keys and (keys[0], keys[1][order])
        return type(self)(indices, keys, None if mask is None else mask[order])

    def mask_scores_(self, scores: Tensor, start: int = 0) -> Tensor:
        """Set the excluded entries of `scores` to −∞ in place, and return it.

        Args:
            scores: Shape (n_queries, n_columns), for a contiguous range of the gallery.
            start: The gallery index of the first column.
        """
        span = slice(start, start + scores.shape[1])
        if self.indices is not None:
            offsets = self.indices.unsqueeze(1) - start
            columns = offsets.clamp(0, scores.shape[1] - 1)
            values = scores.gather(1, columns).masked_fill_(columns == offsets, -torch.inf)
            scores.scatter_(1, columns, values)
        if self.keys is not None:
            mask = torch.empty_like(scores, dtype=torch.bool)  # One memory layout vectorizes.
            torch.eq(self.keys[0].unsqueeze(1), self.keys[1][span], out=mask)
            scores.masked_fill_(mask, -torch.inf)
        if self.mask is not None:
            scores.index_fill_(1, self.mask[span].nonzero()[:, 0], -torch.inf)
        return scores

    def is_excluded(self, neighbors: Tensor) -> Tensor:
        """Return a mask of the excluded gallery indices in `neighbors`, of shape (n_queries, k)."""
        is_excluded = torch.zeros_like(neighbors, dtype=torch.bool)
        if self.indices is not None:
            is_excluded |= neighbors == self.indices.unsqueeze(1)
        if self.keys is not None:
            is_excluded |= self.keys[1][neighbors] == self.keys[0].unsqueeze(1)
        if self.mask is not None:
            is_excluded |= self.mask[neighbors]
        return is_excluded


NO_EXCLUSIONS = Exclusions()
