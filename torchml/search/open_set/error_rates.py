"""Measure and describe the two error rates of an open-set threshold."""

from typing import NamedTuple

import numpy as np

from torchml.search.open_set.calibration import DEFAULT_RATE, FalseAccept, ThresholdSelector

# The number of cross-validation folds over the held-out queries.
_FOLD_COUNT = 5


class ErrorRates(NamedTuple):
    """The result of `Gallery.measure_error_rates`. A rate without held-out queries is None.

    Attributes:
        false_accept: The fraction of held-out unknown-class queries that were accepted.
        false_reject: The fraction of held-out known-class queries that were rejected.
        unknown_count: The number of unknown-class queries.
        known_count: The number of known-class queries.
        has_held_out_classes: Whether the unknown-class queries came from classes outside the
            gallery. If not, they are the known-class queries, each with its class excluded.
        bounds_false_rejects: Whether the threshold bounds false rejects, not false accepts.
        target_rate: The bound on that rate.
    """

    false_accept: float | None
    false_reject: float | None
    unknown_count: int
    known_count: int
    has_held_out_classes: bool
    bounds_false_rejects: bool
    target_rate: float


def cross_validate_threshold(selector: ThresholdSelector, rate: FalseAccept) -> ErrorRates:
    """Apply to each fold of the held-out queries the threshold that the other folds give."""
    bounds_false_rejects = rate == "auto" and selector.needs_false_reject_bound()
    calibration, rate = selector.calibration, DEFAULT_RATE if rate == "auto" else float(rate)
    known = calibration.get("known", np.empty(0))
    unknown, classes = calibration.get("class_excluded") or (np.empty(0), np.empty(0))
    if has_held_out_classes := "strangers" in calibration:
        unknown, classes = selector.align_unknown_scores()
    known_folds = np.arange(len(known)) % _FOLD_COUNT
    unknown_folds = np.unique(classes, return_inverse=True)[1] % _FOLD_COUNT
    thresholds = np.empty(_FOLD_COUNT)
    for fold in np.union1d(known_folds, unknown_folds):
        training = selector._replace(calibration=calibration.copy())
        if (mask := known_folds != fold).any():
            training.calibration["known"] = known[mask]
        if has_held_out_classes and (mask := unknown_folds != fold).any():
            training.calibration["strangers"] = calibration["strangers"][0][mask], classes[mask]
        if bounds_false_rejects:
            thresholds[fold] = training.bound_false_rejects()
        else:
            thresholds[fold] = training.bound_false_accepts(rate)
    false_accept = float(np.mean(unknown > thresholds[unknown_folds])) if len(unknown) else None
    false_reject = float(np.mean(known <= thresholds[known_folds])) if len(known) else None
    measurements = false_accept, false_reject, len(unknown), len(known)
    return ErrorRates(*measurements, has_held_out_classes, bounds_false_rejects, rate)


def format_error_rates(rates: ErrorRates) -> str:
    """Describe which rate a threshold bounds, and both measured rates.

    Args:
        rates: The result of `Gallery.measure_error_rates`.

    Returns:
        Up to three lines of text.
    """
    target = f"{100 * rates.target_rate:g}%"
    text = f'The threshold for "unknown" is set for {target} false accepts'
    if rates.bounds_false_rejects:
        text = "The classes are too few or overlap too much to support a false-accept rate, so the "
        text += f'threshold for "unknown" bounds false rejects at {target} instead'
    source = "of new classes" if rates.has_held_out_classes else "with their class excluded"
    for name, rate, count, samples in [
        ("rejects", rates.false_reject, rates.known_count, "of known classes"),
        ("accepts", rates.false_accept, rates.unknown_count, source),
    ]:
        if rate is not None:
            text += f"\n  False {name}: {rate:.1%} of {count:,} held-out samples {samples}"
    return text
