"""The validated and deduplicated queries and gallery that the scoring functions take."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchml.checks import IGNORE_INDEX
from torchml.checks.class_indices import align_class_indices, get_classes
from torchml.checks.copies import hash_samples
from torchml.checks.copies.embeddings import find_duplicate_embeddings
from torchml.checks.copies.self_matches import find_self_matches
from torchml.checks.features import Array, validate_features
from torchml.checks.labels import encode_groups, encode_labels, factorize_labels, match_labels
from torchml.search.exclusions import Exclusions
from torchml.search.neighbors import NeighborBlocks
from torchml.search.quantized import QuantizedSearch
from torchml.search.reranking import Reranking


class RetrievalSet:
    """The labeled, distinct samples among the arguments of `retrieval_scores`.

    Attributes:
        queries: Shape (n_queries, embedding_dim).
        gallery: Shape (n_gallery, embedding_dim). It is `queries` if those search each other.
        query_classes: Indices into `labels`, or larger ones for classes that the gallery lacks.
        gallery_classes: Indices into `labels`.
        self_indices: Each query's duplicate in the gallery, or -1.
        group_keys: With groups, an id of the (class, group) of each query and each gallery sample.
        input_indices: Each query's index in the caller's `embeddings`.
        labels: The label of each gallery class.
    """

    def __init__(
        self,
        embeddings: Array,
        labels: Array,
        gallery: Array | None = None,
        gallery_labels: Array | None = None,
        groups: Array | None = None,
        gallery_groups: Array | None = None,
    ) -> None:
        if (gallery is None) != (gallery_labels is None):
            raise ValueError("gallery and gallery_labels must be passed together")
        if (gallery_groups is not None) != (gallery is not None and groups is not None):
            raise ValueError("pass groups alone, or with a gallery, both groups and gallery_groups")
        # Lists have one entry for the queries and one for any gallery. Tensors concatenate them.
        splits = [queries := validate_features(embeddings, "embeddings")]
        if gallery is not None:
            gallery = validate_features(gallery, "gallery")
            if (actual := gallery.shape[1]) != (dim := queries.shape[1]):
                raise ValueError(f"gallery has dimension {actual} but embeddings has {dim}")
            queries = queries.to(torch.promote_types(queries.dtype, gallery.dtype))
            splits = [queries, gallery.to(queries)]
        sizes, device = [len(split) for split in splits], queries.device
        classes, self.labels = _encode_classes(labels, gallery_labels, sizes)
        keys = classes if groups is None else _encode_keys(classes, groups, gallery_groups, sizes)
        labeled = [mask.nonzero()[:, 0] for mask in (classes != IGNORE_INDEX).split(sizes)]
        splits, sizes = list(map(_select_samples, splits, labeled)), list(map(len, labeled))
        classes, keys = classes[classes != IGNORE_INDEX], keys[classes != IGNORE_INDEX]
        # Duplicates of each other have the same index in `originals`.
        originals = find_duplicate_embeddings(splits, classes)
        distinct = list(map(_select_distinct, splits, classes.split(sizes), originals.split(sizes)))

        def split_distinct(values: Tensor) -> tuple[Tensor, Tensor]:
            chunks = values.split(sizes)
            return chunks[0][distinct[0]].to(device), chunks[-1][distinct[-1]].to(device)

        splits = list(map(_select_samples, splits, distinct))
        self.queries, self.gallery = splits[0], splits[-1]
        self.query_classes, self.gallery_classes = split_distinct(classes)
        self.group_keys = None if groups is None else split_distinct(keys)
        self.input_indices = labeled[0][distinct[0]]
        query_originals, gallery_originals = split_distinct(originals)
        gallery_indices = torch.full_like(originals, -1)
        gallery_indices[gallery_originals.cpu()] = torch.arange(len(gallery_originals))
        self.self_indices = gallery_indices.to(device)[query_originals]
        if (mask := self.self_indices < 0).any():
            data = self.queries[mask], self.query_classes[mask], self.gallery, self.gallery_classes
            self.self_indices[mask] = find_self_matches(*data)

    def count_positives(self) -> Tensor:
        """Return the number of gallery samples that are relevant to each query."""
        counts = _count_occurrences(self.query_classes, self.gallery_classes)
        includes_self = self.self_indices >= 0
        if self.group_keys is not None:
            counts -= _count_occurrences(*self.group_keys)
            includes_self &= self.group_keys[0] != self.group_keys[1][self.self_indices]
        return counts - includes_self.long()

    def iterate_neighbor_classes(self, k: int, rerank: bool) -> NeighborBlocks:
        """Yield a slice of the queries, and the classes of their neighbors, of shape (n, k).

        Excluded samples rank last, and get distinct negative classes.
        """
        search = QuantizedSearch(self.gallery)
        excluded = Exclusions(self.self_indices, self.group_keys)
        placeholders = -1 - torch.arange(k, device=self.gallery.device)
        for block, neighbors in (Reranking(search) if rerank else search).iterate_neighbors(
            self.queries, k, excluded=excluded, shuffle_ties=True
        ):
            is_excluded = excluded.select_queries(block).is_excluded(neighbors)
            yield block, placeholders.where(is_excluded, self.gallery_classes[neighbors])


def _encode_classes(labels: Any, gallery_labels: Any, sizes: list[int]) -> tuple[Tensor, Any]:
    """Return the class indices of the queries and then the gallery, and the gallery's labels."""
    indices, classes = encode_labels(labels, sizes[0], "labels", "embeddings")
    if not len(classes):
        raise ValueError(f"labels is {IGNORE_INDEX} for every sample, which means unlabeled")
    if gallery_labels is None:
        return torch.from_numpy(indices), classes
    aligned = align_class_indices(gallery_labels, get_classes(labels))
    gallery_indices, gallery_classes = encode_labels(aligned, sizes[1], "gallery_labels", "gallery")
    if not len(gallery_classes):
        raise ValueError(f"gallery_labels is {IGNORE_INDEX} for every sample, meaning unlabeled")
    matches = match_labels(classes, gallery_classes)
    if matches.max() < 0 and isinstance(classes[-1], str) != isinstance(gallery_classes[-1], str):
        raise ValueError("labels and gallery_labels must both be text or both be numbers")
    matches = np.where(matches < 0, len(gallery_classes) + np.arange(len(classes)), matches)
    indices = np.where(indices == IGNORE_INDEX, IGNORE_INDEX, matches[indices.clip(0)])
    return torch.from_numpy(np.r_[indices, gallery_indices]), gallery_classes


def _encode_keys(classes: Tensor, groups: Any, gallery_groups: Any, sizes: list[int]) -> Tensor:
    """Return an id of the (class, group) of the queries and then the gallery."""
    splits = [factorize_labels(groups, sizes[0], "groups", "embeddings")]
    if gallery_groups is not None:
        splits.append(factorize_labels(gallery_groups, sizes[1], "gallery_groups", "gallery"))
    merged = np.concatenate([values.astype(object)[indices] for indices, values in splits])
    keys = classes * len(merged) + torch.from_numpy(encode_groups(merged))
    return keys.unique(return_inverse=True)[1]


def _select_samples(embeddings: Tensor, indices: Tensor) -> Tensor:
    """Return `embeddings[indices]`, without a copy if that is all of them in order."""
    return embeddings if indices.equal(torch.arange(len(embeddings))) else embeddings[indices]


def _select_distinct(embeddings: Tensor, classes: Tensor, originals: Tensor) -> Tensor:
    """Return the index of one sample for each value in `originals`."""
    indices = torch.from_numpy(np.sort(np.unique(originals.numpy(), return_index=True)[1]))
    if len(indices) < len(embeddings) or len(embeddings[:, 0].unique()) < 0.9 * len(embeddings):
        # Ties are likely. Sorting by content makes their seeded order independent of input order.
        indices = indices[(hash_samples(embeddings.cpu()) + classes)[indices].argsort()]
    return indices


def _count_occurrences(values: Tensor, population: Tensor) -> Tensor:
    return population.bincount(minlength=int(values.max()) + 1)[values]
