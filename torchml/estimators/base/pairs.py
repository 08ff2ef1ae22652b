"""Learn from similar and dissimilar pairs, and classify new pairs by a distance threshold."""

from collections.abc import Callable
from numbers import Real
from typing import Any, Literal, Self, get_args

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.utils import check_scalar

from torchml.checks import IGNORE_INDEX
from torchml.checks.tensors import convert_tensor_to_numpy
from torchml.estimators.base.metric import MetricEstimator
from torchml.estimators.inputs import is_pair_array, validate_pair_labels, validate_tuples
from torchml.solvers.class_scaling import scale_between_classes
from torchml.stats import LabeledSamples, PairedSamples

ThresholdStrategy = Literal["accuracy", "f_beta", "max_tpr", "max_tnr"]

# Above this many samples per feature, a threshold set on the training pairs has little bias.
_MAX_HOLDOUT_SAMPLES_PER_DIM = 10
# With fewer pairs of one kind on either side, a held-out threshold has too much variance.
_MIN_HOLDOUT_PAIRS = 20


class _RequiresThreshold:
    """Descriptor for a method that `hasattr` finds only once `threshold_` is set."""

    def __init__(self, method: Callable[..., np.ndarray]) -> None:
        self._method = method

    def __get__(self, estimator: Any, owner: type) -> Callable[..., np.ndarray]:
        if estimator is not None and "threshold_" not in vars(estimator):
            raise NotFittedError(
                f"this {owner.__name__} has no threshold yet. Fit it on similar and dissimilar "
                "pairs, or call calibrate_threshold after fit"
            )
        return self._method.__get__(estimator, owner)


class PairEstimator(MetricEstimator):
    """An estimator whose `fit` also accepts pairs of shape (n_pairs, 2, n_features).

    y then marks each pair as similar (1 or True) or dissimilar (-1, 0 or False). Without y, all
    pairs are similar.

    Attributes:
        threshold_: After a fit on both kinds of pair, the maximum distance of a similar pair.
    """

    # The labels that `predict` returns for (dissimilar, similar) pairs.
    pair_labels_ = np.array([-1, 1])
    # Whether `fit` accepts pairs without any dissimilar pair.
    _accepts_all_similar = True

    @_RequiresThreshold
    def predict(self, pairs: Any) -> np.ndarray:
        """Classify pairs as similar or dissimilar by `threshold_`.

        Args:
            pairs: Shape (n_pairs, 2, n_features).

        Returns:
            Shape (n_pairs,), in the labels that the threshold was calibrated on.
        """
        return self.pair_labels_[(self.pair_distance(pairs) <= self.threshold_).astype(int)]

    @_RequiresThreshold
    def decision_function(self, pairs: Any) -> np.ndarray:
        """Return the `pair_score` of `pairs`, of shape (n_pairs,)."""
        return self.pair_score(pairs)

    def score(self, X: Any, y: Any) -> float:
        """Return the ROC AUC for pairs, or the leave-one-out 3-NN accuracy for samples.

        Args:
            X: Shape (n_pairs, 2, n_features) or (n_samples, n_features).
            y: One label for each pair or sample.
        """
        if not is_pair_array(X):
            return super().score(X, y)
        scores = self.pair_score(X)
        labeled_mask, is_similar, _ = validate_pair_labels(y, len(scores))
        return float(roc_auc_score(is_similar, scores[labeled_mask]))

    def calibrate_threshold(
        self,
        pairs: Any,
        y: Any,
        strategy: ThresholdStrategy = "accuracy",
        *,
        min_rate: float | None = None,
        beta: float = 1.0,
    ) -> Self:
        """Set `threshold_`, ideally from held-out pairs, and return the estimator.

        Args:
            pairs: Shape (n_pairs, 2, n_features).
            y: 1 or True for a similar pair, and -1, 0 or False for a dissimilar one.
            strategy: What to maximize: "accuracy", the F-score ("f_beta"), the true positive rate
                ("max_tpr") or the true negative rate ("max_tnr").
            min_rate: The minimum true negative rate for "max_tpr", or the reverse for "max_tnr".
            beta: The weight of recall for "f_beta".
        """
        distances = self.pair_distance(pairs)
        mask, is_similar, labels = validate_pair_labels(y, len(distances))
        self.threshold_ = _select_threshold(distances[mask], is_similar, strategy, min_rate, beta)
        self.pair_labels_ = labels
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any = None) -> None:
        if not is_pair_array(X):
            _reject_index_pairs(np.asarray(convert_tensor_to_numpy(X)), y)
            self._fit_classes(X, y, sample_weight)
            return
        if sample_weight is not None:
            raise ValueError("sample_weight does not apply to pairs. To weight a pair, repeat it")
        pairs = validate_tuples(X, [2], None, self._require_fit_memory)
        self.n_features_in_ = pairs.shape[2]
        mask, is_similar, labels = validate_pair_labels(y, len(pairs), self._accepts_all_similar)
        data = PairedSamples.from_pairs(self._to_tensor(pairs[mask]), self._to_tensor(is_similar))
        if is_similar.all():
            self._fit_data(data.add_random_negatives(self._get_seed()))
        else:
            self._fit_data(data)
            self.pair_labels_, self.threshold_ = labels, self._estimate_threshold(data)

    def _fit_classes(self: Any, X: Any, y: Any, sample_weight: Any) -> Any:
        """Fit on labeled samples, with duplicates merged, and return the classes."""
        mode = "close" if self.shrinkage else "exact"
        data, classes = self._prepare_class_data(X, y, sample_weight, mode)
        self._fit_data(data)
        return classes

    def _estimate_threshold(self, data: PairedSamples) -> float:
        """Return the threshold that is expected to be most accurate on new pairs."""
        # The period 5 differs from the period 4 of the holdout inside `_refit_data`.
        train, holdout = data.split(5)
        pair_sets = train.similar, train.dissimilar, holdout.similar, holdout.dissimilar
        has_many_samples = len(data.features) > _MAX_HOLDOUT_SAMPLES_PER_DIM * self.n_features_in_
        if has_many_samples or min(pairs.shape[1] for pairs in pair_sets) < _MIN_HOLDOUT_PAIRS:
            return self._select_pair_threshold(data)
        # With many features, the training pairs are better separated than new pairs will be.
        fold_model = clone(self)
        fold_model._refit_data(train, self)
        train_mean = fold_model._compute_distances(train)[1].mean()
        holdout_mean = fold_model._compute_distances(holdout)[1].mean()
        # Most held-out pairs contain one training sample. New pairs have none, and are farther.
        threshold = fold_model._select_pair_threshold(holdout) + (holdout_mean - train_mean) / 4
        return float(threshold * self._compute_distances(train)[1].mean() / (train_mean or 1))

    def _select_pair_threshold(self, data: PairedSamples) -> float:
        """Return the threshold with the highest accuracy on `data`."""
        positive, negative = self._compute_distances(data)
        is_similar = np.repeat([True, False], [len(positive), len(negative)])
        return _select_threshold(np.r_[positive, negative], is_similar)

    def _compute_distances(self, data: PairedSamples) -> list[np.ndarray]:
        """Return the distances of the similar pairs, and those of the dissimilar pairs."""
        embeddings = data.features.cpu().numpy() @ self.components_.T
        index_pairs = (pairs.cpu().numpy() for pairs in (data.similar, data.dissimilar))
        return [np.linalg.norm(embeddings[i] - embeddings[j], axis=1) for i, j in index_pairs]

    def _fit_data(self, data: LabeledSamples | PairedSamples) -> None:
        raise NotImplementedError

    def _refit_data(self, data: PairedSamples, fitted: Self) -> None:
        """Fit on other pairs, with the hyperparameters that `fitted` selected."""
        self.set_params(shrinkage=vars(fitted)["shrinkage_"])._fit_data(data)
        if fitted.get_params()["shrinkage"] == "auto":
            components = self._to_tensor(self.components_)
            self._set_components(scale_between_classes(data, components, self._get_seed())[0])


def _reject_index_pairs(X: np.ndarray, y: Any) -> None:
    """Raise for metric-learn's pairs of indices, which would be fitted as two features."""
    is_integer_pairs = X.dtype.kind in "iu" and X.shape[1:] == (2,)
    if is_integer_pairs and set(np.asarray(y).flat) - {IGNORE_INDEX} == {-1, 1}:
        raise ValueError("X looks like pairs of row numbers. Pass features[X], or X as floats")


def _select_threshold(
    distances: np.ndarray,
    is_similar: np.ndarray,
    strategy: ThresholdStrategy = "accuracy",
    min_rate: float | None = None,
    beta: float = 1.0,
) -> float:
    if strategy not in get_args(ThresholdStrategy):
        raise ValueError(f"strategy must be one of {get_args(ThresholdStrategy)}, not {strategy!r}")
    fpr, tpr, score_thresholds = roc_curve(is_similar, -distances, drop_intermediate=False)
    true_positives, false_positives = tpr * is_similar.sum(), fpr * (~is_similar).sum()
    if strategy == "accuracy":
        objective = true_positives - false_positives
    elif strategy == "f_beta":
        weight = check_scalar(beta, "beta", Real, min_val=0, include_boundaries="neither") ** 2
        objective = true_positives / (weight * is_similar.sum() + true_positives + false_positives)
    else:
        maximized, constrained = (tpr, 1 - fpr) if strategy == "max_tpr" else (1 - fpr, tpr)
        if min_rate is None or not 0 <= min_rate <= 1:
            raise ValueError(f"min_rate must be a number from 0 to 1, not {min_rate!r}")
        objective = np.where(constrained >= min_rate, maximized, -1)
    best, thresholds = int(objective.argmax()), -score_thresholds[1:]
    if best == 0:
        return float(np.nextafter(thresholds[0], -1))
    # The midpoint to the next distance maximizes the margin on both sides.
    return float(thresholds[best - 1 : best + 1].mean())
