"""The interface that every estimator of a Mahalanobis metric provides."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchml.checks.labels import encode_labels, require_classes
from torchml.checks.memory import require_memory
from torchml.checks.tensors import convert_tensor_to_numpy
from torchml.estimators.inputs import validate_tuples, validate_weights, validate_X, validate_y
from torchml.evaluation import knn_accuracy
from torchml.linalg import disable_autocast, triangularize_factor
from torchml.nn import LowRankMahalanobis, Mahalanobis
from torchml.private_api import sklearn_internals
from torchml.private_api.sklearn_internals import Interval, StrOptions
from torchml.solvers.solution import SolverConfig
from torchml.stats import MAX_SQUARE_FEATURES, DeduplicationMode, LabeledSamples, merge_duplicates
from torchml.storage.pickles import migrate_attributes

# The number of float64 copies of X, and of a square matrix, at a fit's peak memory use.
_PEAK_X_COPIES, _PEAK_SQUARE_COPIES = 4, 12

_POSITIVE_INT = Interval(Integral, 1, None, closed="left")
_NON_NEGATIVE = Interval(Real, 0, None, closed="left")
_FRACTION = Interval(Real, 0, 1, closed="both")
_AUTO = StrOptions({"auto"})

_PARAMETER_CONSTRAINTS: dict[str, list[Any]] = {
    **{name: [_POSITIVE_INT] for name in ("max_iter", "n_neighbors")},
    **{name: [_POSITIVE_INT, None] for name in ("n_components", "n_constraints")},
    **{name: [_NON_NEGATIVE] for name in ("gamma", "rank_penalty", "task_penalty", "tol")},
    "alpha": [_NON_NEGATIVE, _AUTO],
    "coupling": [Interval(Real, 0, None, closed="neither")],
    "likelihood": [StrOptions({"gaussian", "tyler"})],
    "mu": [Interval(Real, 0, 1, closed="right")],
    "prior": [StrOptions({"identity", "covariance"}), "array-like"],
    "shrinkage": [_FRACTION, _AUTO],
    "t": [_FRACTION],
}

Device = torch.device | str | None


@migrate_attributes(_absent_rows_="_unloaded_attributes_")
class MetricEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Learns the distance √((x − y)ᵀM(x − y)), where M = LᵀL.

    Attributes:
        components_: L, of shape (n_components, n_features).
    """

    _parameter_constraints = _PARAMETER_CONSTRAINTS
    _solvers: tuple[str, ...] = ()  # The valid values of a `solver` parameter.
    device: Device
    random_state: Any
    components_: np.ndarray
    n_features_in_: int

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the metric, and return the estimator.

        Args:
            X: An array, DataFrame, tensor or sparse matrix of shape (n_samples, n_features).
            y: Labels of any type, of shape (n_samples,). Samples labeled -100 are ignored.
        """
        return self._fit_atomically(X, y)

    def transform(self, X: Any) -> np.ndarray:
        """Map each sample x to Lx, whose Euclidean distances are the learned distances.

        Args:
            X: Shape (n_samples, n_features).

        Returns:
            Embeddings in float64, of shape (n_samples, n_components).
        """
        check_is_fitted(self)
        return validate_X(self, X, reset=False, densify=False) @ self.components_.T

    def score(self, X: Any, y: Any) -> float:
        """Return the leave-one-out 3-NN accuracy among the labeled samples.

        Args:
            X: Shape (n_samples, n_features).
            y: Labels of shape (n_samples,).
        """
        embeddings = np.asarray(self.transform(X))
        class_indices, _ = encode_labels(validate_y(y), len(embeddings))
        k = max(1, min(3, int((class_indices >= 0).sum()) - 1))
        return knn_accuracy(embeddings, class_indices, k=k)

    def get_mahalanobis_matrix(self) -> np.ndarray:
        """Return M, of shape (n_features, n_features)."""
        check_is_fitted(self)
        require_memory(8 * self.n_features_in_**2, "M", "components_, which is its factor")
        return self.components_.T @ self.components_

    def get_metric(self) -> Callable[..., float]:
        """Return the distance as a function `f(u, v, squared=False)`, unaffected by later fits."""
        check_is_fitted(self)
        return partial(_compute_distance, self.components_.copy())

    def pair_distance(self, pairs: Any) -> np.ndarray:
        """Return the distance within each of `pairs`, which has shape (n_pairs, 2, n_features)."""
        check_is_fitted(self)
        pairs = validate_tuples(pairs, [2], self.n_features_in_)
        differences = np.subtract(pairs[:, 0], pairs[:, 1], dtype=float)
        return np.linalg.norm(differences @ self.components_.T, axis=1)

    def pair_score(self, pairs: Any) -> np.ndarray:
        """Return the negated `pair_distance` of `pairs`, so that similar pairs score higher."""
        return -self.pair_distance(pairs)

    def to_module(self, dtype: torch.dtype | None = None) -> torch.nn.Module:
        """Return a trainable layer on the CPU, with the outputs of `transform`.

        Args:
            dtype: The layer's dtype. The default is torch's.

        Returns:
            A `Mahalanobis` if M is numerically positive definite in `dtype`, and otherwise a
            `LowRankMahalanobis`.
        """
        check_is_fitted(self)
        components, dtype = torch.tensor(self.components_), dtype or torch.get_default_dtype()
        if len(components) == self.n_features_in_:
            metric = components.mT @ components
            # `error_code` is nonzero if `metric` is not positive definite in `dtype`.
            factor, error_code = torch.linalg.cholesky_ex(metric.to(dtype), upper=True)
            relative_error = (factor - components).norm(dim=0) / components.norm(dim=0)
            if not error_code and relative_error.max() < 100 * torch.finfo(dtype).eps:
                return Mahalanobis.from_metric(metric, dtype=dtype)
        return LowRankMahalanobis.from_components(components, dtype=dtype)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.sparse = True
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _fit_atomically(self, *data: Any) -> Self:
        """Fit a copy, so that no stale attribute survives and a failed fit changes nothing."""
        self._validate_params()
        unfitted = copy(self)
        unfitted.__dict__ = {name: value for name, value in vars(self).items() if name[-1] != "_"}
        with self._inference_context():
            unfitted._fit(*data)
        self.__dict__ = unfitted.__dict__
        return self

    def _fit(self, X: Any, y: Any) -> None:
        raise NotImplementedError

    def _require_fit_memory(self, n_samples: int, n_features: int) -> None:
        rank = n_features if n_features <= MAX_SQUARE_FEATURES else min(n_samples, n_features)
        n_bytes = 8 * n_features * (_PEAK_X_COPIES * n_samples + _PEAK_SQUARE_COPIES * rank)
        remedy = "partial_fit, " * hasattr(type(self), "partial_fit") + "fewer samples, or a PCA"
        operation = f"{type(self).__name__} on {n_samples:,} samples of {n_features:,} features"
        require_memory(n_bytes, operation, remedy, self._get_device())

    @contextmanager
    def _inference_context(self) -> Iterator[None]:
        with torch.inference_mode(), disable_autocast(self._to_tensor(np.empty(0))):
            yield

    def _validate_params(self) -> None:
        """Validate the dataclass fields, whatever a subclass's constructor adds or hides."""
        params = {name: getattr(self, name) for name in getattr(self, "__dataclass_fields__", ())}
        constraints = self._parameter_constraints | {"solver": [StrOptions(set(self._solvers))]}
        sklearn_internals.validate_parameter_constraints(constraints, params, type(self).__name__)

    def _get_seed(self) -> int:
        """Return a seed for torch from any of scikit-learn's forms of `random_state`."""
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _create_config(self, alpha: float | Literal["auto"], **options: Any) -> SolverConfig:
        """Return a solver's hyperparameters, with the rank `n_components` if there is one."""
        if (rank := getattr(self, "n_components", None)) and rank > self.n_features_in_:
            raise ValueError(f"n_components={rank} exceeds the {self.n_features_in_} columns of X")
        return SolverConfig(rank, alpha, self._get_seed(), **options)

    def _get_device(self) -> torch.device:
        try:
            return torch.empty(0, device=self.device or "cpu").device
        except (AssertionError, RuntimeError, TypeError) as error:
            raise ValueError(f"device={self.device!r} cannot be used: {error}") from None

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        """Copy `array` to the device. A vector keeps its dtype, and a matrix becomes float64."""
        dtype = float if array.ndim > 1 else None
        return torch.from_numpy(np.array(array, dtype=dtype, order="C")).to(self._get_device())

    def _select_weighted_samples(
        self, sample_weight: Any, labeled_mask: np.ndarray
    ) -> tuple[Any, Tensor | None]:
        """Return an index of the labeled samples with a positive weight, and their weights."""
        if sample_weight is None:
            return slice(None), None
        weights = validate_weights(sample_weight, labeled_mask)
        return weights > 0, self._to_tensor(weights[weights > 0])

    def _validate_labeled_data(
        self, X: Any, y: Any
    ) -> tuple[Tensor, Tensor, np.ndarray, np.ndarray]:
        """Return the labeled samples, their class indices, the classes, and their mask in `X`."""
        features = validate_X(self, X, reset=True, check_memory=self._require_fit_memory)
        class_indices, classes = encode_labels(validate_y(y), len(features))
        if not (labeled_mask := class_indices >= 0).all():
            features, class_indices = features[labeled_mask], class_indices[labeled_mask]
        require_classes(classes, len(features), "y", features, class_indices)
        return self._to_tensor(features), self._to_tensor(class_indices), classes, labeled_mask

    def _prepare_class_data(
        self, X: Any, y: Any, sample_weight: Any = None, mode: DeduplicationMode | None = None
    ) -> tuple[LabeledSamples, np.ndarray]:
        """Return a solver's input, without unlabeled or zero-weight samples, and the classes.

        `mode` selects which duplicates merge into one weighted sample, to be held out together.
        """
        features, class_indices, classes, labeled_mask = self._validate_labeled_data(X, y)
        selection, weights = self._select_weighted_samples(sample_weight, labeled_mask)
        if weights is not None:
            present_indices, class_indices = class_indices[selection].unique(return_inverse=True)
            features, classes = features[selection], classes[present_indices.cpu().numpy()]
            n_samples = int(weights.sum().ceil())
            require_classes(classes.astype(str), n_samples, "y, where it has weight,")
        if mode:
            selection, weights = merge_duplicates(features, class_indices, weights, mode)
            features, class_indices = features[selection], class_indices[selection]
            weights = weights if weights.ne(1).any() else None
        return LabeledSamples.from_unsorted(features, class_indices, weights), classes

    def _set_components(self, components: Tensor, rank: int | None = None) -> None:
        """Store L, zero-padded to `rank` rows, or else to a square unless that would be huge."""
        n_components, n_features = components.shape
        if n_components == n_features:
            # `Mahalanobis` applies the triangular factor, so `to_module` gives the same outputs.
            components = triangularize_factor(components)
        elif n_components:
            # The sign of an eigenvector depends on rounding, so make its largest entry positive.
            components = components * components.gather(1, components.abs().argmax(1, True)).sign()
        rank = rank or (n_features if n_features <= MAX_SQUARE_FEATURES else n_components or 1)
        self.components_ = np.zeros((rank, n_features))
        self.components_[:n_components] = components.numpy(force=True)


class WeightedEstimator(MetricEstimator):
    """An estimator whose `fit` accepts sample weights."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn the metric, and return the estimator.

        Args:
            X: An array, DataFrame, tensor or sparse matrix of shape (n_samples, n_features).
            y: Labels of any type, of shape (n_samples,). Samples labeled -100 are ignored.
            sample_weight: Shape (n_samples,). A weight of 2 is equivalent to a duplicate.
        """
        return self._fit_atomically(X, y, sample_weight)


class SampleDependentAttribute:
    """Descriptor for a fitted attribute that is saved in the separate file of training samples.

    If the model was loaded without that file, reading the attribute raises an error that names it.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, estimator: Any, owner: type) -> Any:
        if estimator is None:
            return self
        require_loaded(estimator, self.name)
        raise AttributeError(f"{owner.__name__!r} object has no attribute {self.name!r}")


def require_loaded(estimator: Any, name: str) -> None:
    """Raise a `NotFittedError` if `torchml.load` could not restore the attribute `name`."""
    if path := vars(estimator).get("_unloaded_attributes_", {}).get(name):
        raise NotFittedError(
            f"this needs the training rows, but the model was loaded without {path}"
        )


def _compute_distance(components: np.ndarray, u: Any, v: Any, squared: bool = False) -> float:
    u, v = (np.ravel(convert_tensor_to_numpy(sample)).astype(float) for sample in (u, v))
    if not len(u) == len(v) == components.shape[1]:
        raise ValueError(f"u and v need {components.shape[1]} columns, not {len(u)} and {len(v)}")
    difference = components @ (u - v)
    return float(difference @ difference) ** (1 if squared else 0.5)
