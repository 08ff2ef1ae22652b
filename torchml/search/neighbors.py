"""Exact nearest-neighbor search, in blocks of queries.

Searches rank by the score q·g − ‖g‖²/2 = (‖q‖² − ‖q − g‖²)/2, which is one matrix product.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from torchml.devices.blocks import scale_block_numel
from torchml.linalg import disable_autocast, precise_matmul
from torchml.search.exclusions import NO_EXCLUSIONS, Exclusions
from torchml.search.selection import select_top_k

# Slices of the queries, each with its gallery indices of shape (block_size, k), nearest first.
NeighborBlocks = Iterator[tuple[slice, Tensor]]

# A block of scores should fit in the CPU cache, and still have enough queries for a fast product.
_BLOCK_NUMEL, _MIN_BLOCK_SIZE, _CLASS_BLOCK_SIZE = 2**22, 64, 256
# Up to this dimension, the product costs less than the passes over its result.
_MAX_MEMORY_BOUND_DIM = 32
# Any point among the embeddings serves as their center, so a subsample determines it.
_CENTER_SAMPLE_SIZE = 255
# Gathered embeddings are read twice, so they should fit in the cache.
_GATHER_NUMEL = 2**19
# `iterate_impostors` first thresholds the maximum of each group of this many scores.
_GROUP_SIZE = 8
# Below this fraction of a query's squared norm, a float32 squared distance has under three digits.
_FLOAT32_RESOLUTION = 2e-4


class ExactSearch:
    """A gallery that is prepared once for any number of searches by Euclidean distance.

    Args:
        embeddings: The gallery, of shape (n_gallery, embedding_dim). It is not copied.

    Attributes:
        center: Is subtracted first, since ‖q‖² − 2q·g + ‖g‖² cancels far from the origin.
        scale: Divides centered embeddings so that their squares do not overflow. It is a power of
            two, which rounds nothing.
    """

    def __init__(self, embeddings: Tensor) -> None:
        self.embeddings = embeddings
        subsample = embeddings[:: max(1, len(embeddings) // _CENTER_SAMPLE_SIZE)]
        # Unlike the mean, the median is robust to outliers.
        self.center = center = subsample.cpu().median(0).values.to(embeddings.device)
        extent = torch.maximum(embeddings.amax(0) - center, center - embeddings.amin(0)).amax()
        # Identical embeddings have no extent, and a tiny scale would make distances overflow.
        self.scale = float(extent.where(extent > 0, 1).clamp_min(1e-30).log2().ceil().exp2())
        self._augmented_galleries: dict[torch.dtype, Tensor] = {}

    def create_like(self, embeddings: Tensor) -> "ExactSearch":
        """Return a search of the same type and settings over other `embeddings`."""
        return type(self)(embeddings)

    def iterate_neighbors(
        self,
        queries: Tensor,
        k: int,
        *,
        excluded: Exclusions = NO_EXCLUSIONS,
        within_classes: Tensor | None = None,
        scaling_vectors: Tensor | None = None,
        shuffle_ties: bool = False,
    ) -> NeighborBlocks:
        """Find each query's k nearest neighbors, without an (n_queries, n_gallery) matrix.

        Args:
            queries: Shape (n_queries, embedding_dim).
            k: The number of neighbors, at most n_gallery.
            excluded: Gallery embeddings that rank after all others.
            within_classes: If the queries are the gallery, their sorted class indices, to search
                only each query's class. The query's own index pads the result of a small class.
            scaling_vectors: One vector s per query, which adds (s·(q − g))² to squared distances.
            shuffle_ties: Rank equidistant embeddings in a seeded random order, new for each query.

        Yields:
            A slice of the queries, and gallery indices of shape (block_size, k), nearest first.
        """
        device, (gallery_size, embedding_dim) = self.embeddings.device, self.embeddings.shape
        generator = torch.Generator(device).manual_seed(0) if shuffle_ties else None

        def search_block(block: Tensor, selection: Tensor | slice) -> tuple[Tensor, Tensor]:
            gallery, span = self._get_augmented_gallery(block), slice(0, None)
            if within_classes is not None:
                span = _find_class_span(within_classes, within_classes[selection])
            padding = 0, gallery.shape[1] - embedding_dim
            with disable_autocast(block):
                scores = precise_matmul(pad(block, padding, value=1), gallery[span].mT)
                if scaling_vectors is not None:
                    vectors = scaling_vectors[selection].to(block)
                    projections = precise_matmul(pad(vectors, padding), gallery[span].mT)
                    projections -= (vectors * block).sum(1, keepdim=True)
                    scores.addcmul_(projections, projections, value=-0.5)
            if block.device != device:
                # A score needs more digits than float32 has until ‖q‖²/2 is subtracted.
                scores = scores.sub_(block.square().sum(1, keepdim=True) / 2).float()
            scores = excluded.select_queries(selection).mask_scores_(scores.to(device), span.start)
            if within_classes is None:
                return select_top_k(scores, k, generator)
            scores.masked_fill_(within_classes[selection, None] != within_classes[span], -torch.inf)
            if scores.shape[1] < k:
                scores = pad(scores, (0, k), value=-torch.inf)
            scores, neighbors = scores.topk(k)
            self_indices = torch.arange(gallery_size, device=device)[selection, None]
            return scores, self_indices.where(scores.isinf(), neighbors + span.start)

        divisor = 4 if embedding_dim <= _MAX_MEMORY_BOUND_DIM else 1
        block_size = _get_block_size(divisor * gallery_size, queries)
        if within_classes is not None:
            block_size = _CLASS_BLOCK_SIZE
        elif not queries.is_cpu:
            # Up to 1 GiB, in whole tiles of the product. A neighbor takes about 16 temporaries.
            block_size = _get_block_size(gallery_size // 4 + 4 * k, queries)
            block_size -= block_size % _MIN_BLOCK_SIZE
        for query_slice in iterate_slices(len(queries), block_size):
            block = self.standardize(queries[query_slice])
            scores, neighbors = search_block(block, query_slice)
            # Scores also cancel in a tight cluster far from the center. Redo those in float64.
            is_imprecise = scores[:, 0] > (1 - _FLOAT32_RESOLUTION) / 2 * block.square().sum(1)
            if block.dtype != torch.float64 and is_imprecise.any():
                indices = is_imprecise.nonzero()[:, 0]
                block = (block[indices].cpu() if block.is_mps else block[indices]).double()
                neighbors[indices] = search_block(block, indices + query_slice.start)[1]
            yield query_slice, neighbors

    def find_neighbors(self, queries: Tensor, k: int, **options: Any) -> Tensor:
        """Return all indices that `iterate_neighbors` yields, of shape (n_queries, k)."""
        # Small results allocated between the large blocks would fragment the heap.
        neighbors = queries.new_empty(len(queries), k, dtype=torch.int64)
        for query_slice, indices in self.iterate_neighbors(queries, k, **options):
            neighbors[query_slice] = indices
        return neighbors

    def search(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return ascending distances and their indices, both of shape (n_queries, k)."""
        neighbors = self.find_neighbors(cast := queries.to(self.embeddings), k)
        is_rounded = queries.itemsize > cast.itemsize and not cast.is_mps
        queries = queries.to(cast.device) if is_rounded else cast  # Measure without that rounding.
        distances, order = self.compute_distances(queries, neighbors).sort(stable=True)
        return distances, neighbors.gather(1, order)

    def compute_distances(self, queries: Tensor, neighbors: Tensor) -> Tensor:
        """Compute ‖q − g‖ by subtraction, for gallery indices of shape (n_queries, k)."""
        numel_per_query = neighbors.shape[1] * self.embeddings.shape[1]
        block_size = scale_block_numel(_GATHER_NUMEL, queries) // numel_per_query + 1
        # At an extreme `scale`, the squares inside `norm` could overflow or underflow.
        distances, must_rescale = queries.new_empty(neighbors.shape), not 1e-9 < self.scale < 1e9
        for block in iterate_slices(len(queries), block_size):
            offsets = embedding(neighbors[block], self.embeddings).sub_(queries[block, None])
            distances[block] = (offsets.div_(self.scale) if must_rescale else offsets).norm(dim=2)
        return distances * self.scale if must_rescale else distances

    def standardize(self, embeddings: Tensor) -> Tensor:
        """Return (`embeddings` − `center`) / `scale`."""
        return (embeddings - self.center).div_(self.scale)

    def _get_augmented_gallery(self, queries: Tensor) -> Tensor:
        """Return the standardized gallery with the extra column −‖g‖²/2, typed like `queries`."""
        if queries.dtype not in self._augmented_galleries:
            count, dim = self.embeddings.shape
            # Zeros pad the dimension to a multiple of 4, which the fastest CUDA kernels need.
            gallery = queries.new_zeros(count, dim + 4 - dim % 4)
            for block in iterate_slices(count, _get_block_size(dim, queries)):
                gallery[block, :dim] = self.standardize(self.embeddings[block]).to(queries.device)
                gallery[block, dim] = gallery[block].square().sum(1) / -2
            self._augmented_galleries[queries.dtype] = gallery
        return self._augmented_galleries[queries.dtype]


def iterate_nearest_neighbors(
    queries: Tensor, gallery: Tensor | None, k: int, **options: Any
) -> NeighborBlocks:
    """Run `ExactSearch.iterate_neighbors`. If `gallery` is None, each query searches the others."""
    if gallery is None:
        gallery, options["excluded"] = queries, Exclusions.from_diagonal(queries)
    return ExactSearch(gallery).iterate_neighbors(queries, k, **options)


def find_nearest_neighbors(
    queries: Tensor, gallery: Tensor | None, k: int, scaling_vectors: Tensor | None = None
) -> Tensor:
    """Run `ExactSearch.find_neighbors`. If `gallery` is None, each query searches the others."""
    excluded = Exclusions.from_diagonal(queries) if gallery is None else NO_EXCLUSIONS
    search = ExactSearch(queries if gallery is None else gallery)
    return search.find_neighbors(queries, k, excluded=excluded, scaling_vectors=scaling_vectors)


def iterate_impostors(
    embeddings: Tensor, classes: Tensor, squared_radii: Tensor, *, stride: int = 1, offset: int = 0
) -> Iterator[Tensor]:
    """Find the impostors of each anchor: the samples of other classes within its radius.

    Args:
        embeddings: Centered embeddings of shape (n_samples, embedding_dim).
        classes: Their sorted class indices, of shape (n_samples,).
        squared_radii: Shape (n_samples,).
        stride: Test only every `stride`-th negative, starting one later for each block of anchors.
        offset: The first negative that the first block tests.

    Yields:
        Index pairs (anchor, impostor) of shape (2, n_pairs), sorted by anchor.
    """
    count, half_norms = len(embeddings), embeddings.square().sum(1, keepdim=True).div_(2)
    queries, thresholds = pad(embeddings, (0, 1), value=-1), half_norms - squared_radii[:, None] / 2
    # A sentinel outside every radius pads the negatives to a multiple of the group size.
    gallery = pad(torch.cat([embeddings, half_norms], 1), (0, 0, 0, 1))
    gallery[-1, -1] = torch.finfo(embeddings.dtype).max
    block_size = _get_block_size(count // stride, embeddings)
    if stride > 1:
        block_size = min(block_size, _CLASS_BLOCK_SIZE)
    indices = torch.arange(count, device=embeddings.device)
    for block_index, block in enumerate(iterate_slices(count, block_size), offset):
        anchor_classes, negatives = classes[block], indices[block_index % stride :: stride]
        if anchor_classes[0] == anchor_classes[-1]:
            negatives = negatives[classes[negatives] != anchor_classes[0]]
        negative_classes = classes[negatives]
        negatives = pad(negatives, (0, _GROUP_SIZE - len(negatives) % _GROUP_SIZE), value=count)
        scores = precise_matmul(queries[block], gallery.index_select(0, negatives).mT)
        span = _find_class_span(negative_classes, anchor_classes)
        scores[:, span].masked_fill_(anchor_classes[:, None] == negative_classes[span], -torch.inf)
        # Impostors are rare, and a maximum rules entries out far faster than `nonzero`.
        grouped = scores.view(len(scores), _GROUP_SIZE, -1)
        anchors, groups = (grouped.amax(1) > thresholds[block]).nonzero().unbind(1)
        hits, members = (grouped[anchors, :, groups] > thresholds[block][anchors]).nonzero().T
        impostors = negatives.view(_GROUP_SIZE, -1)[members, groups[hits]]
        yield torch.stack([anchors[hits].add_(block.start), impostors])


def iterate_slices(count: int, block_size: int) -> Iterator[slice]:
    """Yield consecutive slices of at most `block_size` that cover `range(count)`."""
    return (slice(start, min(start + block_size, count)) for start in range(0, count, block_size))


def _get_block_size(column_count: int, reference: Tensor) -> int:
    return max(_MIN_BLOCK_SIZE, scale_block_numel(_BLOCK_NUMEL, reference) // max(column_count, 1))


def _find_class_span(classes: Tensor, query_classes: Tensor) -> slice:
    """Return the slice of `classes` from the first to the last query class. Both are sorted."""
    start = torch.searchsorted(classes, query_classes[0])
    return slice(int(start), int(torch.searchsorted(classes, query_classes[-1], right=True)))
