"""Choose the threshold on the open-set score, from a gallery's samples and held-out queries."""

from typing import Literal, NamedTuple, TypedDict

import numpy as np

from torchml.search.thresholds import estimate_upper_threshold

FalseAccept = float | Literal["auto"]
# Open-set scores of shape (n,), and the class index of each query.
ClassScores = tuple[np.ndarray, np.ndarray]

# The false-accept rate of "auto", or else its bound on the false-reject rate.
DEFAULT_RATE = 0.05
# "auto" bounds false rejects instead if the default rate would reject more than this fraction of
# the known-class queries.
_MAX_FALSE_REJECT = 0.5
# The false-reject bound holds with about 90% confidence: this is that quantile of the normal.
_BOUND_STANDARD_ERRORS = 1.28
# Held-out scores this many standard errors below the gallery's come from another domain, such as
# shop photos beside a catalog. Fewer would mistake noise for that, and accept too many.
_DOMAIN_SHIFT_STANDARD_ERRORS = 3


class Calibration(TypedDict, total=False):
    """Statistics of held-out queries. The keys are those of a saved gallery.

    Attributes:
        strangers: The scores and class indices of unknown-class queries.
        own_level: `ThresholdSelector.compute_unknown_level` of the gallery that they searched.
        confidence: The weights for `compute_confidence`, fitted to known-class queries.
        known: The scores of those known-class queries.
        class_excluded: Their scores with their own class excluded from the gallery.
    """

    strangers: ClassScores
    own_level: float | None
    confidence: np.ndarray
    known: np.ndarray
    class_excluded: ClassScores | None


class ThresholdSelector(NamedTuple):
    """The open-set scores of a gallery's samples used as queries, and of held-out queries.

    Attributes:
        known: Scores with the sample itself excluded. Empty if all classes are singletons.
        unknown: Scores with its whole class excluded, or None if there is one class.
        simulated: Scores of random new classes, or None if the gallery has enough classes.
        class_count: The number of classes in the gallery.
        calibration: The held-out statistics.
    """

    known: np.ndarray
    unknown: ClassScores | None
    simulated: np.ndarray | None
    class_count: int
    calibration: Calibration

    def select_threshold(self, rate: FalseAccept) -> float:
        """Return the score that a known query must exceed, for `Gallery.identify`'s `rate`."""
        if rate == "auto" and self.needs_false_reject_bound():
            return self.bound_false_rejects()
        return self.bound_false_accepts(DEFAULT_RATE if rate == "auto" else rate)

    def needs_false_reject_bound(self) -> bool:
        """Whether the classes are too few or overlap too much to support the default rate."""
        known_scores = self.calibration.get("known", self.known)
        if not len(known_scores) or not (self.unknown or "strangers" in self.calibration):
            return len(known_scores) > 0
        threshold = self.bound_false_accepts(DEFAULT_RATE)
        if self._compute_resolution() <= DEFAULT_RATE:
            return bool(np.mean(known_scores <= threshold) > _MAX_FALSE_REJECT)
        return bool(threshold > self.bound_false_rejects())

    def bound_false_rejects(self) -> float:
        """Return a score that at most `DEFAULT_RATE` of known-class queries fall below."""
        thresholds = []
        # Leave-one-out scores are optimistic under a fitted model, and held-out scores are few.
        for scores in filter(len, (self.known, self.calibration.get("known", self.known))):
            rate = DEFAULT_RATE / (1 + _BOUND_STANDARD_ERRORS / (DEFAULT_RATE * len(scores)) ** 0.5)
            thresholds.append(-estimate_upper_threshold(-scores, np.arange(len(scores)), rate))
        return float(np.nextafter(min(thresholds), -np.inf))  # Queries that tie are accepted.

    def compute_unknown_level(self) -> float | None:
        """Return the mean of the upper half of `unknown`, which varies less than a quantile."""
        return None if self.unknown is None else _average_upper_half(self.unknown[0])

    def align_unknown_scores(self) -> ClassScores:
        """Shift the held-out unknown-class scores by the change in `compute_unknown_level`."""
        (scores, classes), level = self.calibration["strangers"], self.calibration["own_level"]
        if self.unknown is None or level is None:
            return scores, classes
        scale = min(1, scores.std() / (self.unknown[0].std() or 1))
        return scores + scale * (_average_upper_half(self.unknown[0]) - level), classes

    def bound_false_accepts(self, rate: float) -> float:
        """Return a score that a fraction `rate` of unknown-class queries exceeds on average."""
        if rate == 1:
            return -np.inf
        sources, simulated = [self.unknown] if self.unknown else [], self.simulated
        if "strangers" in self.calibration:
            (scores, classes), level = self.calibration["strangers"], self.calibration["own_level"]
            margin = _DOMAIN_SHIFT_STANDARD_ERRORS * scores.std() / len(np.unique(classes)) ** 0.5
            # Within one domain, the gallery may show similar classes that the held-out ones lack.
            has_domain_shift = level is not None and _average_upper_half(scores) < level - margin
            sources = [self.align_unknown_scores(), *([] if has_domain_shift else sources)]
            simulated = None  # Real unknown classes replace the simulated ones.
        if not sources:
            raise ValueError(
                f"false_accept={rate} needs at least 2 gallery classes, got 1. Add another class, "
                'calibrate on unknown classes, or pass 1, or "auto" with two or more samples'
            )
        threshold = max(estimate_upper_threshold(*source, rate) for source in sources)
        # With probability 1 / (n + 1), a new class scores above the n observed ones. It is assumed
        # to cover a fraction of the way to the maximum score, 1, that is distributed as a spacing
        # of uniform order statistics, Beta(1, n + 1).
        resolution = self._compute_resolution()
        fraction = 1 - min(1, rate / resolution) ** resolution
        threshold += fraction * max(0, 1 - threshold)
        if len(known_scores := np.r_[self.known, self.calibration.get("known", [])]):
            # Below `known_floor` a lower threshold adds no true accepts, so raise it toward that.
            known_floor = 2 * known_scores.min() - np.median(known_scores)
            threshold += min(1, 2 * fraction) * max(0, known_floor - threshold)
        if simulated is None or rate >= resolution:
            return threshold
        return max(threshold, estimate_upper_threshold(simulated, np.arange(len(simulated)), rate))

    def _compute_resolution(self) -> float:
        """Return the probability that a new class scores higher than all the observed classes."""
        held_out_classes = np.unique(self.calibration.get("strangers", ([], []))[1])
        return 1 / (1 + max(self.class_count, len(held_out_classes)))


def _average_upper_half(scores: np.ndarray) -> float:
    return float(np.sort(scores)[len(scores) // 2 :].mean())
