"""Ranking metrics, computed from which of the retrieved samples are positives."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchml.checks.features import Array, validate_features
from torchml.checks.pairs import validate_index_pairs
from torchml.search.exclusions import Exclusions
from torchml.search.quantized import QuantizedSearch

DEFAULT_SCORES = "precision_at_1", "r_precision", "map_at_r"
_NAME_PATTERN = re.compile(r"(precision|recall|ndcg)_at_([1-9]\d*)|r_precision|map_at_r|map|mrr")


def compute_ranking_score(name: str, hits: Tensor, positive_counts: Tensor) -> Tensor:
    """Compute one score per query, of shape (n_queries,).

    Args:
        name: One of the `scores` of `retrieval_scores`.
        hits: Whether the i-th nearest sample is a positive, of shape (n_queries, max_rank).
        positive_counts: R, each query's number of positives in the gallery, of shape (n_queries,).
    """
    metric, k = _parse_score_name(name)
    hits = hits[:, :k]
    ranks = torch.arange(1, hits.shape[1] + 1, device=hits.device)
    if metric in ("r_precision", "map_at_r"):
        hits = hits & (ranks <= positive_counts[:, None])
    if metric == "recall":
        return hits.any(1).float()
    if metric == "mrr":
        return (hits / ranks).amax(1)
    if metric == "ndcg":
        discounts, ideal_hits = 1 / (ranks + 1).log2(), ranks <= positive_counts[:, None]
        return (hits * discounts).sum(1) / (ideal_hits * discounts).sum(1)
    gains = hits * hits.cumsum(1) / ranks if metric in ("map", "map_at_r") else hits
    return gains.sum(1) / (k or positive_counts)


def get_max_rank(names: Sequence[str], max_positive_count: int, gallery_size: int) -> int:
    """Return the number of neighbors that the scores with these `names` need."""
    if not names:
        raise ValueError("scores is empty. Name at least one, such as 'map_at_r'")
    max_rank = max(_parse_score_name(name)[1] or max_positive_count for name in names)
    return gallery_size if {"map", "mrr"} & set(names) else min(max_rank, gallery_size)


def pair_scores(embeddings: Array, pairs: Array, candidates: Array) -> dict[str, float]:
    """Score how well each query retrieves its positives among the candidates other than itself.

    Args:
        embeddings: Shape (n_samples, embedding_dim).
        pairs: The indices of a query and of one of its positives, of shape (n_pairs, 2).
        candidates: The indices of the samples to search, of shape (n_candidates,).

    Returns:
        `"recall_at_1"`, `"recall_at_5"` and `"ndcg_at_10"`, each in [0, 1].
    """
    embeddings = validate_features(embeddings, "embeddings")
    positives = validate_index_pairs(pairs, len(embeddings)).unique(dim=0).to(embeddings.device)
    queries, counts = positives[:, 0].unique(return_counts=True)
    gallery = torch.tensor(np.asarray(candidates)).to(queries)
    search, excluded = QuantizedSearch(embeddings[gallery]), Exclusions(keys=(queries, gallery))
    neighbors = search.find_neighbors(embeddings[queries], min(10, len(gallery)), excluded=excluded)
    pair_ids = positives[:, 0] * len(embeddings) + positives[:, 1]
    hits = torch.isin(queries[:, None] * len(embeddings) + gallery[neighbors], pair_ids)
    names = "recall_at_1", "recall_at_5", "ndcg_at_10"
    return {n: float(compute_ranking_score(n, hits, counts).cpu().double().mean()) for n in names}


def _parse_score_name(name: str) -> tuple[str, int | None]:
    if not (match := _NAME_PATTERN.fullmatch(str(name))):
        raise ValueError(
            f"there is no score {name!r}. Use 'r_precision', 'map_at_r', 'map', 'mrr', or with a "
            "number for K, 'precision_at_K', 'recall_at_K' or 'ndcg_at_K'"
        )
    return (match[1], int(match[2])) if match[1] else (name, None)
