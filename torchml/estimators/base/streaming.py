"""`partial_fit`, for estimators that depend on the samples only through means and scatters."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.exceptions import NotFittedError
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if

from torchml.checks.labels import normalize_label
from torchml.checks.memory import require_memory
from torchml.estimators.base.metric import MetricEstimator, SampleDependentAttribute, require_loaded
from torchml.estimators.inputs import validate_X
from torchml.stats import ClassMoments, get_buffer_capacity
from torchml.storage.pickles import migrate_attributes


class LazyFittedAttribute(SampleDependentAttribute):
    """Descriptor for an attribute that `partial_fit` clears, and that the next read recomputes."""

    def __get__(self, estimator: Any, owner: type) -> Any:
        if estimator is not None and "_moments_" in vars(estimator):
            estimator._solve_stream()
            return vars(estimator)[self.name]
        return super().__get__(estimator, owner)


@migrate_attributes(_labels_="_stream_labels_")
class StreamingEstimator(MetricEstimator):
    """An estimator that can also learn from one batch at a time."""

    components_: Any = LazyFittedAttribute()
    _stream_labels_: list[Any]
    _moments_: list[tuple[Any, ...]]

    def _check_can_stream(self) -> bool:
        state = vars(self)
        if "components_" in state and not state.keys() & {"_moments_", "_unloaded_attributes_"}:
            raise AttributeError("fit keeps no running sums, so use partial_fit for every batch")
        return True

    @available_if(lambda estimator: estimator._check_can_stream())
    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add a batch to the running statistics, and return the estimator.

        Each class stores at most 2 · n_features vectors. The metric is computed on its next use.
        This method is unavailable after `fit`, which keeps no running statistics.

        Args:
            X: Shape (n_samples, n_features).
            y: Labels of shape (n_samples,), of old or new classes. -100 marks a sample to ignore.
        """
        self._validate_params()
        require_loaded(self, "_moments_")
        state, is_first = vars(self), "_moments_" not in vars(self)
        X = validate_X(self, X, reset=is_first, min_samples=1, check_memory=_require_batch_memory)
        batch = torch.from_numpy(np.array(X, dtype=float))
        groups = self._split_batch(batch, y)
        labels, moments = list(state.get("_stream_labels_", [])), list(state.get("_moments_", []))
        index_by_key = {normalize_label(label): index for index, label in enumerate(labels)}
        index_by_label = {label: index for index, label in enumerate(labels)}
        for label, _ in groups:
            index = index_by_key.get(normalize_label(label), len(labels))
            if index_by_label.setdefault(label, index) == len(labels):
                labels.append(label)
                moments.append(ClassMoments.create_empty(batch))
        is_supervised = get_tags(self).target_tags.required
        for label, samples in groups:
            index = index_by_label[label]
            capacity = get_buffer_capacity(index, len(labels)) if is_supervised else 0
            moments[index] = tuple(ClassMoments(*moments[index]).add_batch(samples, capacity))
        for name in list(state):
            if isinstance(getattr(type(self), name, None), LazyFittedAttribute):
                delattr(self, name)
        self._stream_labels_, self._moments_ = labels, moments
        return self

    def _solve_stream(self) -> None:
        device, stored = self._get_device(), self._moments_
        moments = [ClassMoments(n, *(t.to(device) for t in tensors)) for n, *tensors in stored]
        try:
            with self._inference_context():
                self._fit_moments(moments)
        except ValueError as error:
            raise NotFittedError(f"the batches so far give no metric: {error}") from None

    def _split_batch(self, batch: torch.Tensor, y: Any) -> list[tuple[Any, torch.Tensor]]:
        """Return each class label in a batch, with its samples."""
        raise NotImplementedError

    def _fit_moments(self, moments: list[ClassMoments]) -> None:
        raise NotImplementedError


def _require_batch_memory(n_samples: int, n_features: int) -> None:
    operation = f"a batch of {n_samples:,} samples"
    require_memory(32 * n_samples * n_features, operation, "smaller batches")
