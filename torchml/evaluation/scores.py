"""k-NN accuracy and retrieval scores under Euclidean distance."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchml.checks.features import Array
from torchml.evaluation.ranking import DEFAULT_SCORES, compute_ranking_score, get_max_rank
from torchml.evaluation.retrieval_set import RetrievalSet
from torchml.search.voting import take_majority_vote


def knn_accuracy(
    embeddings: Array,
    labels: Array,
    gallery: Array | None = None,
    gallery_labels: Array | None = None,
    *,
    k: int = 3,
    groups: Array | None = None,
    gallery_groups: Array | None = None,
) -> float:
    """Compute the fraction of queries whose k nearest neighbors vote for their label.

    Duplicates count once, and never vote on each other. Equidistant samples are ranked at random,
    and a tied vote goes to the class with the nearest sample.

    Args:
        embeddings: Queries of shape (n_queries, embedding_dim).
        labels: Their labels, as numbers or text.
        gallery: The samples that vote, of shape (n_gallery, embedding_dim). By default, the other
            queries.
        gallery_labels: The gallery's labels.
        k: The number of neighbors that vote.
        groups: As for `retrieval_scores`.
        gallery_groups: The gallery's groups.

    Returns:
        The accuracy, in [0, 1].

    Examples:
        >>> knn_accuracy([[0.0], [1.0], [2.5], [9.0]], ["a", "a", "b", "b"], k=1)
        0.75
    """
    data = RetrievalSet(embeddings, labels, gallery, gallery_labels, groups, gallery_groups)
    max_k = np.shape(embeddings if gallery is None else gallery)[0] - (gallery is None)
    if not 1 <= k <= max_k:
        raise ValueError(f"k must be between 1 and the {max_k} samples that can vote, not {k}")
    if not (k := min(k, len(data.gallery) - int((data.self_indices >= 0).any()))):
        raise ValueError("the only sample that could vote is a duplicate of a query")
    blocks = data.iterate_neighbor_classes(k, rerank=False)
    hits = (take_majority_vote(votes) == data.query_classes[block] for block, votes in blocks)
    return int(sum(mask.sum() for mask in hits)) / len(data.queries)


def retrieval_scores(
    embeddings: Array,
    labels: Array,
    gallery: Array | None = None,
    gallery_labels: Array | None = None,
    *,
    scores: Sequence[str] = DEFAULT_SCORES,
    groups: Array | None = None,
    gallery_groups: Array | None = None,
    rerank: bool = False,
) -> dict[str, float]:
    """Compute ranking metrics, averaged over queries. A positive is a sample with a query's label.

    Queries without a positive are skipped, and a warning counts them. Duplicates count once, and a
    query never retrieves itself, even if it is in the gallery. Equidistant samples are ranked at
    random. Samples with the label -100 are unlabeled, and are ignored.

    Args:
        embeddings: Queries of shape (n_queries, embedding_dim).
        labels: Their labels, as numbers or text.
        gallery: The samples to search, of shape (n_gallery, embedding_dim). By default, the other
            queries.
        gallery_labels: The gallery's labels.
        scores: Any of "r_precision", "map_at_r", "map", "mrr", and with a number for K,
            "precision_at_K", "recall_at_K" and "ndcg_at_K".
        groups: Each query's camera, video or similar source. A sample with both the label and the
            group of a query is excluded from that query's ranking.
        gallery_groups: The gallery's groups.
        rerank: Also score the ranking of `Gallery.search(rerank=True)`, under names that begin
            with "reranked_".

    Returns:
        Each score by name, in [0, 1].

    Examples:
        >>> embeddings, labels = [[0.0], [1.0], [2.5], [9.0]], ["a", "a", "b", "b"]
        >>> retrieval_scores(embeddings, labels, scores=["precision_at_1", "recall_at_3"])
        {'precision_at_1': 0.75, 'recall_at_3': 1.0}
    """
    data = RetrievalSet(embeddings, labels, gallery, gallery_labels, groups, gallery_groups)
    table = _score_queries(data, scores, rerank).drop(columns=["label", "nearest_label"])
    return {name: float(column.mean()) for name, column in table.items()}


def query_scores(
    embeddings: Array,
    labels: Array,
    gallery: Array | None = None,
    gallery_labels: Array | None = None,
    *,
    scores: Sequence[str] = DEFAULT_SCORES,
    groups: Array | None = None,
    gallery_groups: Array | None = None,
    rerank: bool = False,
) -> pd.DataFrame:
    """Compute the `retrieval_scores` of each query. The arguments are the same.

    Returns:
        A table with the columns "label", "nearest_label" and one for each score, indexed by the
        query's position in `embeddings`. It omits duplicates, and queries without a positive.
    """
    data = RetrievalSet(embeddings, labels, gallery, gallery_labels, groups, gallery_groups)
    return _score_queries(data, scores, rerank)


def class_scores(
    embeddings: Array,
    labels: Array,
    gallery: Array | None = None,
    gallery_labels: Array | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Compute the `retrieval_scores` of each class. The arguments are the same.

    Returns:
        A table with a row for each label, and a column for each score. "queries" counts the
        class's scored queries, "confused_with" is the most frequent other label of their nearest
        neighbors, or None, and "confusions" is its count.
    """
    queries = query_scores(embeddings, labels, gallery, gallery_labels, **options)
    by_class = queries.drop(columns="nearest_label").groupby("label")
    table = by_class.mean().assign(queries=by_class.size())
    errors = queries.loc[queries["label"] != queries["nearest_label"], ["label", "nearest_label"]]
    confusions = {label: (other, n) for (label, other), n in errors.value_counts()[::-1].items()}
    others, counts = zip(*(confusions.get(label, (None, 0)) for label in table.index), strict=True)
    return table.assign(confused_with=pd.Series(others, table.index, object), confusions=counts)


def _score_queries(data: RetrievalSet, scores: Sequence[str], rerank: bool) -> pd.DataFrame:
    names = [scores] if isinstance(scores, str) else list(dict.fromkeys(scores))
    is_scored = ((positive_counts := data.count_positives()) > 0).cpu()
    max_rank = get_max_rank(names, int(positive_counts.max()), len(data.gallery))
    if not is_scored.any():
        other = "another sample" if data.group_keys is None else "another sample in another group"
        raise ValueError(f"no query shares its label with {other}, so none can be scored")
    if unscored_count := int((~is_scored).sum()):
        warnings.warn(
            f"{unscored_count:,} of the {len(is_scored):,} queries cannot be scored, as no other "
            "sample has their label. They are excluded from the retrieval scores",
            stacklevel=3,
        )
    table = pd.DataFrame(index=pd.Index(data.input_indices.numpy(), name="query"))
    values = torch.empty(len(is_scored), len(names), device=positive_counts.device)
    nearest_classes = torch.empty_like(positive_counts)
    for prefix in ["", "reranked_"][: 1 + rerank]:
        for block, classes in data.iterate_neighbor_classes(max_rank, rerank=bool(prefix)):
            hits, counts = classes == data.query_classes[block, None], positive_counts[block]
            values[block] = torch.stack([compute_ranking_score(n, hits, counts) for n in names], 1)
            if not prefix:
                nearest_classes[block] = classes[:, 0]
        table[[prefix + name for name in names]] = values.cpu().double().numpy()
    table = table[is_scored.numpy()]
    for name, classes in [("nearest_label", nearest_classes), ("label", data.query_classes)]:
        table.insert(0, name, data.labels[classes.cpu()[is_scored].numpy()])
    return table.sort_index()
