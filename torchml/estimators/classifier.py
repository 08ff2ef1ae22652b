"""A classifier that estimates label noise and learns despite it."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchml.checks.labels import compare_labels, is_unlabeled, to_label_array
from torchml.checks.memory import require_memory
from torchml.estimators.base.metric import Device, MetricEstimator, SampleDependentAttribute
from torchml.estimators.inputs import validate_X, validate_y
from torchml.label_noise import ClassPredictor, audit_labels
from torchml.storage.migrations import migrate_v1_predictor
from torchml.storage.pickles import migrate_attributes

# The maximum samples, and probabilities, per prediction block. Larger blocks only use more memory.
_BLOCK_SIZE, _BLOCK_NUMEL = 4096, 2**24


@migrate_attributes(_suggested_="_suggested_indices_")
@dataclass(eq=False, repr=False)
class RGMLClassifier(ClassifierMixin, MetricEstimator):
    """A classifier and metric learner that is robust to an unknown rate of label noise.

    Each training sample is scored leave-one-out by a pooled scatter, by per-class scatters that
    are regularized toward it as in `RGML`, and by its nearest neighbors. EM then weights each
    sample by the probability that its label is correct. Samples labeled -100 are ignored.

    Args:
        random_state: Seeds the subsample that selects the shrinkage, and the subspace iteration.
        device: The device to compute on. The default is the CPU.

    Attributes:
        classes_: The labels, in the order of the columns of `predict_proba`.
        label_confidence_: The probability that each training label is correct, of shape
            (n_samples,). It is NaN for an unlabeled sample.
        suggested_labels_: Each training label, or the most probable other class if its confidence
            is under 0.5. An unlabeled sample gets its predicted class.
        noise_rate_: The estimated fraction of wrong labels.
        conclusive_: Whether the data can distinguish label noise from class overlap. If it cannot,
            no label is reported as wrong.

    Examples:
        >>> from sklearn.datasets import load_wine
        >>> X, y = load_wine(return_X_y=True)
        >>> y[[5, 170]] = 2, 0
        >>> RGMLClassifier().fit(X, y).doubtful_labels(y).sort_index()["suggested"].to_dict()
        {5: 0, 170: 2}
    """

    _: KW_ONLY
    random_state: Any = 0
    device: Device = None

    label_confidence_ = SampleDependentAttribute()
    _suggested_indices_ = SampleDependentAttribute()
    _predictor_ = SampleDependentAttribute()

    @property
    def suggested_labels_(self) -> np.ndarray:
        check_is_fitted(self)
        return self.classes_[self._suggested_indices_]

    def doubtful_labels(self, y: Any) -> pd.DataFrame:
        """List the label issues (`label_confidence_` < 0.5), by ascending confidence.

        Args:
            y: The labels that were passed to `fit`, in the same order.

        Returns:
            A table with the columns `given` (the label in `y`), `suggested` and `confidence`. Its
            index is that of `y` for a Series, and otherwise the sample's position.
        """
        suggestions, confidence = self.suggested_labels_, self.label_confidence_
        labels = to_label_array(validate_y(y), len(suggestions), "y", "the training data")
        is_changed = ~compare_labels(suggestions, labels, self.classes_) & ~is_unlabeled(labels)
        if (is_changed != (confidence < 0.5)).any():
            raise ValueError("y must be the labels that were passed to fit, in the same order")
        columns = {"given": labels, "suggested": suggestions, "confidence": confidence}
        table = pd.DataFrame(columns, y.index if isinstance(y, pd.Series) else None)
        return table[is_changed].sort_values("confidence", kind="stable")

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable true class of each sample of `X`, of shape (n_samples,)."""
        features = self._validate_queries(X)
        return self.classes_[self._predict_indices(features)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each true class's probability for `X`, of shape (n_samples, n_classes)."""
        features = self._validate_queries(X)
        # Two float64 copies of the result: the blocks and their concatenation.
        n_bytes = 16 * len(self.classes_) * len(features)
        require_memory(n_bytes, "predict_proba", "predict, or fewer samples at a time")
        return torch.cat(list(self._iterate_probabilities(features))).numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of `predict(X)` on the labeled samples, with optional weights."""
        predictions = self.predict(X)
        labels = to_label_array(validate_y(y), len(predictions))
        if not (labeled_mask := ~is_unlabeled(labels)).any():
            raise ValueError("y has no labeled sample to score")
        weights = None if sample_weight is None else np.asarray(sample_weight)[labeled_mask]
        is_correct = compare_labels(predictions, labels, self.classes_)
        return float(np.average(is_correct[labeled_mask], weights=weights))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_centre_" in state:  # A pickle of format 1 has the predictor's fields as attributes.
            state["_predictor_"] = ClassPredictor.from_state_dict(migrate_v1_predictor(state))
            state["conclusive_"] = state["noise_rate_"] > 0
        super().__setstate__(state)

    def _fit(self, X: Any, y: Any) -> None:
        features, class_indices, self.classes_, labeled_mask = self._validate_labeled_data(X, y)
        if self.classes_.dtype.kind == "f" and (self.classes_ % 1).any():
            raise ValueError("Unknown label type: y is continuous, but it must hold classes")
        audit = audit_labels(features, class_indices, self._get_seed())
        self._set_components(audit.components)
        self._predictor_ = audit.predictor.to("cpu")
        self.noise_rate_, self.conclusive_ = float(1 - audit.confidence.mean()), audit.is_conclusive
        confidence, indices = np.full(len(labeled_mask), np.nan), labeled_mask.astype(np.int64)
        confidence[labeled_mask] = audit.confidence.cpu().numpy()
        indices[labeled_mask] = audit.suggestions.cpu().numpy()
        if not labeled_mask.all():
            indices[~labeled_mask] = self._predict_indices(self._validate_queries(X)[~labeled_mask])
        self.label_confidence_, self._suggested_indices_ = confidence, indices

    def _validate_queries(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_X(self, X, reset=False)

    def _predict_indices(self, features: np.ndarray) -> list[int]:
        blocks = self._iterate_probabilities(features)
        return [index for block in blocks for index in block.argmax(1).tolist()]

    def _iterate_probabilities(self, features: np.ndarray) -> Iterator[Tensor]:
        predictor = self._predictor_.to(self._get_device())
        size = min(_BLOCK_SIZE, _BLOCK_NUMEL // len(self.classes_) + 1)
        for start in range(0, len(features), size):
            with self._inference_context():
                block = predictor.predict_proba(self._to_tensor(features[start : start + size]))
            yield block.cpu()
