"""Find the queries that are gallery inputs, embedded again at another precision."""

import torch
from scipy.special import bdtrc
from torch import Tensor

# Larger subsets detect a smaller overlap between the queries and the gallery, and take longer.
_QUERY_SUBSET_SIZE, _CONTROL_SUBSET_SIZE = 256, 1024
# A close match's maximum distance, relative to the second-nearest positive and to the gallery's
# standard deviation. bfloat16 moves a deep network's output by a few percent of the latter.
# Higher ratios would take different shots of one scene for the same input.
_MAX_NEIGHBOR_RATIO, _MAX_STD_RATIO = 0.2, 0.06
# The p-value threshold of the binomial test in `find_self_matches`.
_SIGNIFICANCE_LEVEL = 1e-3
# The rounding error of one input is at most this multiple of the median error.
_MAX_ERROR_RATIO = 6
# The approximate number of entries in each `cdist` result, which bounds the memory.
_DISTANCES_PER_CHUNK = 2**22


def find_self_matches(
    queries: Tensor, labels: Tensor, gallery: Tensor, gallery_labels: Tensor
) -> Tensor:
    """Find each query's own input in the gallery, where the two differ by more than rounding.

    Autocast moves an embedding too far for a fixed tolerance. Such queries are recognized
    together: significantly more of them have an unusually close positive than the gallery's own
    samples have among themselves, by a binomial test. Gallery classes of one sample are tested
    with the roles reversed. If the queries have one per class too, only half-precision values on
    one side distinguish rounding from very tight classes.

    Args:
        queries: Embeddings of shape (n_queries, embedding_dim).
        labels: Their class indices, of shape (n_queries,).
        gallery: Embeddings of shape (n_gallery, embedding_dim), without duplicates.
        gallery_labels: Their class indices, of shape (n_gallery,).

    Returns:
        Indices of shape (n_queries,) into `gallery`, with -1 for a query that is not in it.
    """
    std = gallery[:: len(gallery) // _QUERY_SUBSET_SIZE + 1].std(0, correction=0).norm().item()
    error = _estimate_rounding_error(queries, labels, gallery, gallery_labels, std)
    if error is None and (mask := gallery_labels.bincount()[gallery_labels] == 1).any():
        error = _estimate_rounding_error(gallery[mask], gallery_labels[mask], queries, labels, std)
    if error is None:
        return torch.full_like(labels, -1)
    distances, indices = _search_positives(queries, labels, gallery, gallery_labels, k=1)
    return indices[:, 0].where(distances[:, 0] <= _MAX_ERROR_RATIO * error, -1).to(labels)


def _estimate_rounding_error(
    queries: Tensor, labels: Tensor, gallery: Tensor, gallery_labels: Tensor, std: float
) -> float | None:
    """Return the median distance of the close matches, or None unless they are significant."""
    has_only_singletons = max(labels.bincount().max(), gallery_labels.bincount().max()) == 1
    has_mixed_precision = _is_half_precision(queries) != _is_half_precision(gallery)
    required_column = 0 if has_only_singletons and has_mixed_precision else 1

    def search_subset(samples: Tensor, classes: Tensor, size: int, skip: int) -> tuple[Tensor, int]:
        subset = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))[:size]
        arguments = samples[subset], classes[subset], gallery, gallery_labels
        distances = _search_positives(*arguments, k=skip + 2)[0][:, skip:]
        first, second = distances[distances[:, required_column].isfinite()].unbind(1)
        is_close = first < (_MAX_NEIGHBOR_RATIO * second).clamp_max(_MAX_STD_RATIO * std)
        return first[is_close], len(first)

    errors, count = search_subset(queries, labels, _QUERY_SUBSET_SIZE, skip=0)
    if not len(errors):
        return None
    control, control_count = search_subset(gallery, gallery_labels, _CONTROL_SUBSET_SIZE, skip=1)
    p_value = bdtrc(len(errors) - 1, count, (len(control) + 1) / (control_count + 2))
    return float(errors.median()) if p_value <= _SIGNIFICANCE_LEVEL else None


def _is_half_precision(embeddings: Tensor) -> bool:
    """Return whether the first 8 `embeddings` fit a float16 mantissa and are not all integers."""
    values = embeddings[:8].cpu().frexp().mantissa
    return values.half().to(values).equal(values) and bool(embeddings[:8].frac().any())


def _search_positives(
    queries: Tensor, labels: Tensor, gallery: Tensor, gallery_labels: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """Return the distances and indices of each query's `k` nearest gallery samples of its class.

    Both have shape (n_queries, k) and are on the CPU. A missing neighbor has infinite distance.
    """
    distances = torch.full((len(queries), k), torch.inf, dtype=queries.dtype, device="cpu")
    indices = torch.zeros_like(distances, dtype=torch.long)
    query_order, gallery_order = labels.cpu().argsort(), gallery_labels.cpu().argsort()
    classes, query_counts = labels.cpu().unique(return_counts=True)
    sorted_labels = gallery_labels.cpu()[gallery_order]
    starts, stops = (torch.searchsorted(sorted_labels, classes + n).tolist() for n in (0, 1))
    for members, start, stop in zip(
        query_order.split(query_counts.tolist()), starts, stops, strict=True
    ):
        if not len(positives := gallery_order[start:stop]):
            continue
        # Centering and float64 on the CPU keep small distances exact under autocast and TF32.
        candidates = gallery[positives].cpu().double()
        center, count = candidates[0].clone(), min(k, len(positives))
        candidates -= center
        for chunk in members.split(_DISTANCES_PER_CHUNK // len(positives) + 1):
            nearest = torch.cdist(queries[chunk].cpu() - center, candidates).topk(count, 1, False)
            distances[chunk, :count] = nearest.values.to(distances)
            indices[chunk, :count] = positives[nearest.indices]
    return distances, indices
