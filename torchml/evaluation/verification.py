"""Verification: decide whether two samples have the same class by thresholding their distance."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from torchml.checks.features import Array
from torchml.evaluation.retrieval_set import RetrievalSet
from torchml.search.thresholds import estimate_upper_threshold, validate_rate

# The threshold is lowered by this fraction, so that `<=` rejects negative pairs that tie at it.
_TIE_MARGIN = 1e-6
# All pairs of about 4,000 samples. More would measure lower false match rates, with more memory.
_MAX_PAIR_COUNT = 2**23
# The number of samples whose pairs one `torch.cdist` call computes.
_BLOCK_SIZE = 256


def match_threshold(embeddings: Array, labels: Array, false_match: float = 0.01) -> float:
    """Estimate the distance below which two samples are accepted as the same class.

    Pass classes that the model was not fitted on, since training classes are further apart than
    unseen ones. Duplicates count once.

    Args:
        embeddings: Shape (n_samples, embedding_dim).
        labels: Their labels, as numbers or text.
        false_match: The fraction of pairs from two different unseen classes that may be accepted.

    Returns:
        A Euclidean distance.
    """
    validate_rate("false_match", false_match)
    distances, class_pair_ids = _compute_negative_distances(RetrievalSet(embeddings, labels))
    threshold = -estimate_upper_threshold(-distances, class_pair_ids, false_match)
    return max(0.0, threshold * (1 - _TIE_MARGIN))


def verification_scores(
    embeddings: Array,
    labels: Array,
    *,
    false_match: Sequence[float] = (0.1, 0.01, 0.001),
    groups: Array | None = None,
) -> dict[str, float]:
    """Score how well distance separates positive pairs (same label) from negative pairs.

    Duplicates count once, and never pair with each other.

    Args:
        embeddings: Shape (n_samples, embedding_dim).
        labels: Their labels, as numbers or text.
        false_match: The false match rates at which to report the false non-match rate.
        groups: Each sample's camera, video or similar source. Positive pairs from one group are
            excluded.

    Returns:
        `"auroc"`, the probability that a positive pair is closer than a negative one; `"eer"`, the
        equal error rate; and for each false match rate, such as 0.01, `"fnmr_at_fmr_0.01"`.

    Examples:
        >>> verification_scores([[0.0], [1.0], [5.0], [6.5]], [0, 0, 1, 1], false_match=[0.1])
        {'auroc': 1.0, 'eer': 0.0, 'fnmr_at_fmr_0.1': 0.0}
    """
    rates = [validate_rate("false_match", rate) for rate in np.atleast_1d(false_match).tolist()]
    data = RetrievalSet(embeddings, labels, groups=groups)
    negative, positive = _compute_negative_distances(data)[0], _compute_positive_distances(data)
    if not len(positive):
        raise ValueError("no two distinct samples share a label, so there are no positive pairs")
    # The ROC curve has vertices only at the distances of positive pairs.
    thresholds = np.unique(positive)
    # The false match rates and the true match rates.
    fmr, tmr = (_compute_match_rates(distances, thresholds) for distances in (negative, positive))
    auroc, eer = float(np.trapezoid(tmr, fmr)), float(np.interp(1, fmr + tmr, fmr))
    fnmr = {f"fnmr_at_fmr_{rate:g}": float(1 - tmr[fmr <= rate].max()) for rate in rates}
    return {"auroc": auroc, "eer": eer, **fnmr}


def _compute_match_rates(distances: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return 0, the fractions of `distances` that are < and ≤ each threshold in turn, and 1."""
    distances = np.sort(distances)
    counts = [distances.searchsorted(thresholds), distances.searchsorted(thresholds, "right")]
    return np.r_[0, np.stack(counts, 1).ravel() / len(distances), 1]


def _compute_negative_distances(data: RetrievalSet) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances of pairs from two classes, and an id of each one's pair of classes."""
    if len(data.labels) < 2:
        raise ValueError("labels has only one class, so there are no negative pairs")
    classes, negative_distances, class_pair_ids = data.query_classes.cpu(), [], []
    for a, b, distances in _iterate_pairs(data.queries, torch.zeros_like(classes)):
        a, b = classes[a], classes[b]
        negative_distances.append(distances[a != b])
        class_pair_ids.append((a.minimum(b) * len(data.labels) + a.maximum(b))[a != b])
    return torch.cat(negative_distances).numpy(), torch.cat(class_pair_ids).numpy()


def _compute_positive_distances(data: RetrievalSet) -> np.ndarray:
    """Return the distances of pairs from one class, except those from one group."""
    keys = torch.arange(len(data.queries)) if data.group_keys is None else data.group_keys[0].cpu()
    pairs = _iterate_pairs(data.queries, data.query_classes.cpu())
    return torch.cat([distances[keys[a] != keys[b]] for a, b, distances in pairs]).numpy()


def _iterate_pairs(embeddings: Tensor, subsets: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Pair the samples with the same index in `subsets`, or a seeded sample of too many pairs.

    Yields:
        The indices of the first and of the second samples, and their distances.
    """
    order = torch.randperm(len(subsets), generator=torch.Generator().manual_seed(0))
    order = order[subsets[order].argsort(stable=True)]
    embeddings, positions = embeddings.cpu(), torch.arange(len(order))
    partner_counts = subsets.bincount().cumsum(0)[subsets[order]] - positions - 1
    if (fraction := _MAX_PAIR_COUNT / max(int(partner_counts.sum()), 1)) < 1:
        dither = torch.rand(len(order), generator=torch.Generator().manual_seed(0))
        partner_counts = (partner_counts * fraction + dither).long().minimum(partner_counts)
    last_partners = positions + partner_counts
    for block in positions.split(_BLOCK_SIZE):
        partners = positions[block[0] : last_partners[block].max() + 1]
        is_pair = (block[:, None] < partners) & (partners <= last_partners[block, None])
        (i, j), a, b = is_pair.nonzero(as_tuple=True), order[block], order[partners]
        # In float64 and centered on one of the samples, ‖a‖² − 2a·b + ‖b‖² does not cancel.
        center = embeddings[a[0]].double()
        distances = torch.cdist(embeddings[a] - center, embeddings[b] - center)
        yield a[i], b[j], distances[i, j].to(embeddings.dtype)
