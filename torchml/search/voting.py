"""k-nearest-neighbor classification."""

import torch
from torch import Tensor

from torchml.checks.copies import originals
from torchml.search.exclusions import Exclusions
from torchml.search.neighbors import ExactSearch, find_nearest_neighbors


def predict_knn_classes(queries: Tensor, gallery: Tensor | None, classes: Tensor, k: int) -> Tensor:
    """Predict classes by majority vote. A tie goes to the class of the nearest neighbor.

    Args:
        queries: Shape (n_queries, embedding_dim).
        gallery: Shape (n_gallery, embedding_dim), or None for leave-one-out among the queries.
        classes: The gallery's class indices, of shape (n_gallery,).
        k: The number of neighbors.

    Returns:
        Class indices of shape (n_queries,).
    """
    return take_majority_vote(classes[find_nearest_neighbors(queries, gallery, k)])


def count_knn_votes(queries: Tensor, gallery: Tensor, classes: Tensor, k: int) -> Tensor:
    """Count votes, of shape (n_queries, n_classes). The majority gets 1e-6 more, to break ties."""
    votes = classes[ExactSearch(gallery).find_neighbors(queries, k)]
    counts = queries.new_zeros(len(queries), int(classes.max()) + 1)
    counts.scatter_add_(1, votes, torch.ones_like(votes, dtype=counts.dtype))
    return counts.scatter_add_(1, take_majority_vote(votes)[:, None], torch.full_like(counts, 1e-6))


def votes_to_probabilities(votes: Tensor) -> Tensor:
    """Normalize `votes` of shape (n, n_classes), after additive smoothing by half a vote in all."""
    votes = votes + 0.5 / votes.shape[1]
    return votes / votes.sum(1, keepdim=True)


def find_distinct_neighbors(embeddings: Tensor, k: int) -> Tensor:
    """Return the indices, of shape (n, at most k), of each sample's nearest distinct samples."""
    distinct, self_indices = originals(embeddings).unique(return_inverse=True)
    search, k = ExactSearch(embeddings[distinct]), max(1, min(k, len(distinct) - 1))
    options = {"excluded": Exclusions(self_indices), "shuffle_ties": True}
    return distinct[search.find_neighbors(embeddings, k, **options)]


def take_majority_vote(votes: Tensor) -> Tensor:
    """Return the mode of `votes`, of shape (n, k), along k. A tie goes to the earliest vote."""
    ascending = votes.sort().values
    counts = torch.searchsorted(ascending, votes, right=True) - torch.searchsorted(ascending, votes)
    return votes.gather(1, counts.argmax(1, keepdim=True)).squeeze(1)


def score_class_membership(queries: Tensor, gallery: Tensor, is_member: Tensor, k: int) -> Tensor:
    """Compute a one-vs-rest score that is comparable across classes with different metrics.

    Args:
        queries: Shape (n_queries, embedding_dim).
        gallery: Shape (n_gallery, embedding_dim).
        is_member: A mask of shape (n_gallery,) of the class's samples.
        k: The number of neighbors.

    Returns:
        Scores of shape (n_queries,). The integer part counts the members among the k nearest
        neighbors. The fraction breaks ties, and grows as members are closer than non-members.
    """
    subsets = gallery[is_member], gallery[~is_member]
    positive, negative = (ExactSearch(x).search(queries, min(k, len(x)))[0] for x in subsets)
    nearest = torch.cat([positive, negative], 1).argsort(stable=True)[:, :k]
    tie_breaker = negative.mean(1) / (positive.mean(1) + negative.mean(1))
    return (nearest < positive.shape[1]).sum(1) + tie_breaker.nan_to_num(0.5)
