"""Estimate score thresholds that meet a target error rate on unseen classes."""

import numpy as np
import pandas as pd

# A few classes underestimate the upper tail of the scores, so the tail is assumed to hold this
# fraction of one more class. A higher value meets `rate` more often, and raises the threshold.
_UNSEEN_CLASS_WEIGHT = 0.65
# Beyond the highest score, the tail is an exponential fitted to this many of the highest scores.
_TAIL_SIZE = 10


def validate_rate(name: str, rate: float) -> float:
    """Return `rate`, or raise a `ValueError` about the parameter `name` unless 0 < `rate` < 1."""
    if isinstance(rate, str) or rate is None or not 0 < rate < 1:
        raise ValueError(f"{name} must be a fraction between 0 and 1, such as 0.01, not {rate!r}")
    return rate


def estimate_upper_threshold(scores: np.ndarray, clusters: np.ndarray, rate: float) -> float:
    """Estimate the value that a fraction `rate` of the scores of new clusters exceeds on average.

    Args:
        scores: Shape (n_scores,).
        clusters: Shape (n_scores,). Identifies each score's class or pair of classes, within
            which scores are correlated.
        rate: The target fraction of scores above the threshold, between 0 and 1.
    """
    clusters = pd.factorize(clusters)[0]
    sizes = np.bincount(clusters)
    effective_count = len(scores) ** 2 / np.square(sizes).sum()
    # The intraclass correlation is the fraction of the variance that is between clusters.
    correlation = 1.0
    if 1 < len(sizes) < len(scores) and (score_range := np.ptp(scores)):
        values = (scores - scores[0]) / score_range
        residuals = values - (np.bincount(clusters, values) / sizes)[clusters]
        correlation = max(0, 1 - residuals @ residuals / (len(scores) - len(sizes)) / values.var())
    rate /= 1 + _UNSEEN_CLASS_WEIGHT * correlation / (rate * effective_count)
    # A new score exceeds the i-th highest of n with probability i / (n + 1).
    descending, rank = np.sort(scores)[::-1], rate * (len(scores) + 1)
    if rank >= 1:
        bracket = descending[int(rank) - 1 : int(rank) + 1]
        return float(bracket[0] + rank % 1 * (bracket[-1] - bracket[0]))
    tail = descending[: _TAIL_SIZE + 1]
    return float(tail[0] - np.log(rank) * (tail - tail[-1]).sum() / max(1, len(tail) - 1))
