"""Find mislabeled samples and cross-class duplicates, which would distort a threshold.

With its labeled class excluded, such a sample still matches its true class, and so looks like an
unknown-class query with a very high score.
"""

import torch
from torch import Tensor

from torchml.search.class_votes import ClassVotes, compute_class_means
from torchml.search.exclusions import Exclusions
from torchml.search.neighbors import ExactSearch

# Two samples are near-duplicates below this fraction of the median nearest-neighbor distance. A
# higher fraction also treats similar classes as duplicates, and raises the false-accept rate.
_DUPLICATE_DISTANCE_FRACTION = 0.25
# Tukey's fence: an outlier lies this many interquartile ranges above the upper quartile.
_FENCE = 1.5
# Above this fraction of the samples, duplicates or singleton classes do not count as label noise.
_MAX_RARE_FRACTION = 0.2


def resolve_label_conflicts(
    search: ExactSearch, classes: Tensor, query_indices: Tensor, votes: ClassVotes
) -> tuple[Tensor, Tensor]:
    """Relabel the samples that clearly belong to another class.

    Args:
        search: A search over n_samples embeddings.
        classes: Their class indices, of shape (n_samples,). No class is empty.
        query_indices: The samples whose duplicates are looked for.
        votes: The gallery's classifier, whose `neighbor_distance` scales the duplicate test.

    Returns:
        The corrected classes and a mask of the samples in a conflict, both of shape (n_samples,).
    """
    sizes = classes.bincount()
    corrected = _relabel_outliers(search.embeddings, classes, sizes)
    has_conflict, queries = corrected != classes, search.embeddings[query_indices]
    excluded = Exclusions(keys=(corrected[query_indices], corrected))
    neighbors = search.find_neighbors(queries, 1, excluded=excluded)
    max_distance = _DUPLICATE_DISTANCE_FRACTION * votes.neighbor_distance
    is_close = search.compute_distances(queries, neighbors) < max_distance
    pairs = torch.cat([query_indices[:, None], neighbors], 1)[is_close[:, 0]].sort(1).values
    if len(pairs) <= _MAX_RARE_FRACTION * len(queries):
        # A duplicate joins the larger of the two classes, or else that of the earlier sample.
        is_reversed = sizes[corrected[pairs[:, :1]]] < sizes[corrected[pairs[:, 1:]]]
        originals, duplicates = pairs.flip(1).where(is_reversed, pairs).unbind(1)
        corrected[duplicates] = corrected[originals]
        has_conflict[pairs] = True
    return corrected, has_conflict


def _relabel_outliers(embeddings: Tensor, classes: Tensor, sizes: Tensor) -> Tensor:
    """Move each outlier of its class to the class with the nearest mean, if it is typical there."""
    has_positives, corrected = sizes[classes] > 1, classes.clone()
    if not has_positives.any():
        return corrected
    mean_search = ExactSearch(compute_class_means(embeddings, classes))
    # Leave-one-out: without the sample, the mean of its class of n is n / (n − 1) times as far.
    corrections = sizes[classes] / (sizes[classes] - 1).clamp_min(1)
    distances = mean_search.compute_distances(embeddings, classes[:, None])[:, 0] * corrections
    ascending = distances[has_positives].sort().values
    lower_quartile, upper_quartile = (ascending[i * len(ascending) // 4] for i in (1, 3))
    fence = upper_quartile + _FENCE * (upper_quartile - lower_quartile)
    is_outlier = distances > fence
    if (~has_positives).sum() <= _MAX_RARE_FRACTION * len(classes):
        is_outlier |= ~has_positives
    outliers = is_outlier.nonzero()[:, 0]
    queries, excluded = embeddings[outliers], Exclusions(classes[outliers])
    nearest = mean_search.find_neighbors(queries, 1, excluded=excluded)
    is_typical = mean_search.compute_distances(queries, nearest)[:, 0] <= fence
    corrected[outliers[is_typical]] = nearest[is_typical, 0]
    return corrected
