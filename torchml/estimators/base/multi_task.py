"""The input handling, k-NN prediction and scoring of the multi-task estimators."""

from collections.abc import Callable
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from torchml.checks import labels as label_checks
from torchml.checks.labels import compare_labels, is_unlabeled, match_labels, to_label_array
from torchml.checks.tensors import convert_tensor_to_numpy
from torchml.estimators.base.iterative import IterativeEstimator
from torchml.estimators.base.metric import MetricEstimator, SampleDependentAttribute
from torchml.estimators.base.tasks import TaskLabels, is_label_matrix, parse_tasks, split_columns
from torchml.estimators.inputs import group_indices_by_label, validate_X, validate_y
from torchml.search import voting
from torchml.stats import MultiTaskSamples, TaskIndices, subtract_median_
from torchml.storage.pickles import migrate_attributes

_TASK_REQUIRED = "each training sample had one task, so pass task= or tasks= to predict"


@migrate_attributes(_voters_="_galleries_")
class MultiTaskEstimator(ClassifierMixin, IterativeEstimator):
    """Learns a metric for each task, and predicts by k-NN under it.

    Methods take `task`, one name for all samples, or `tasks`, one name per sample. With neither,
    they use the metric that the tasks share.

    Attributes:
        tasks_: The names of the tasks, in order.
        classes_: The sorted labels, over all tasks if there are several label columns.
    """

    n_neighbors: int
    mu: float
    alpha: float | Literal["auto"]
    # For each task, the projected training samples followed by the fields of its `TaskLabels`.
    _galleries_: Any = SampleDependentAttribute()

    def fit(self, X: Any, y: Any = None, tasks: Any = None) -> Self:
        """Learn the tasks' metrics, and return the estimator.

        Args:
            X: Shape (n_samples, n_features).
            y: Shape (n_samples, n_tasks), or (n_samples,), which without `tasks` gives one-vs-all
                tasks. NaN, None or -100 marks a missing label.
            tasks: The task of each sample, of shape (n_samples,).
        """
        return self._fit_atomically(X, y, tasks)

    def fit_transform(self, X: Any, y: Any = None, tasks: Any = None) -> np.ndarray:
        """Call `fit(X, y, tasks)`, and return the embeddings of `X` under the shared metric."""
        return self.fit(X, y, tasks).transform(X)

    def transform(self, X: Any, task: Any = None, *, tasks: Any = None) -> np.ndarray:
        """Map samples to embeddings whose Euclidean distances are a task's learned distances.

        Args:
            X: Shape (n_samples, n_features).
            task: One task for all samples. The default is the shared metric.
            tasks: Alternatively, the task of each sample, of shape (n_samples,).

        Returns:
            Shape (n_samples, n_components).
        """
        if task is None and tasks is None:
            return super().transform(X)
        queries = self._project_queries(X)
        embeddings = np.empty((len(queries), len(self.components_)))
        for task_index, indices in self._group_by_task(task, tasks, len(queries)):
            embeddings[indices] = self._apply_task_map(queries[indices], task_index)
        return embeddings

    def predict(self, X: Any, task: Any = None, *, tasks: Any = None) -> np.ndarray:
        """Predict labels by a vote of the `n_neighbors` nearest training samples.

        Args:
            X: Shape (n_samples, n_features).
            task: One task for all samples.
            tasks: Alternatively, the task of each sample, of shape (n_samples,).

        Returns:
            Shape (n_samples,). Without a task, one-vs-all tasks give the class with the most
            votes, and label columns give shape (n_samples, n_tasks).
        """
        queries = self._project_queries(X)
        if task is not None or tasks is not None:
            groups = dict(self._group_by_task(task, tasks, len(queries)))
            labels = [self._predict_task(queries[indices], i) for i, indices in groups.items()]
            order = np.concatenate(list(groups.values())).argsort()
            return np.concatenate(_unify_dtypes(labels))[order]
        if self._layout_ == "rows":
            raise ValueError(_TASK_REQUIRED)
        if self._layout_ == "columns":
            labels = [self._predict_task(queries, index) for index in range(len(self.tasks_))]
            return np.stack(_unify_dtypes(labels), 1)
        return self.classes_[self._score_one_vs_all(queries).argmax(1).numpy()]

    def predict_proba(self, X: Any, task: Any = None, *, tasks: Any = None) -> Any:
        """Return each class's smoothed fraction of the k-NN votes.

        Args:
            X: Shape (n_samples, n_features).
            task: One task for all samples.
            tasks: Alternatively, the task of each sample, of shape (n_samples,).

        Returns:
            Shape (n_samples, n_classes), ordered as `task`'s sorted labels or else as `classes_`.
            Without a task, label columns give a list of one such array per task.
        """
        queries = self._project_queries(X)
        if tasks is None and task is not None:
            return self._predict_task_proba(queries, self._get_task_index(task))
        if tasks is not None:
            probabilities = np.zeros((len(queries), len(self.classes_)))
            for task_index, indices in self._group_by_task(task, tasks, len(queries)):
                columns = match_labels(self._galleries_[task_index][-1], self.classes_)
                if (columns < 0).any():
                    name = self.tasks_[task_index]
                    raise ValueError(f"task {name!r} has labels outside classes_. Pass it as task=")
                task_probabilities = self._predict_task_proba(queries[indices], task_index)
                probabilities[indices[:, None], columns] = task_probabilities
            return probabilities
        if self._layout_ == "rows":
            raise ValueError(_TASK_REQUIRED)
        if self._layout_ == "columns":
            return [self._predict_task_proba(queries, index) for index in range(len(self.tasks_))]
        # Cubing keeps the fractional votes, which only break ties, from summing over many classes.
        votes = self._score_one_vs_all(queries) ** 3 / self.n_neighbors**2
        return voting.votes_to_probabilities(votes).numpy()

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, *, task: Any = None, tasks: Any = None
    ) -> float:
        """Return the accuracy of `predict` over the labels that are not missing.

        Args:
            X: Shape (n_samples, n_features).
            y: Labels as in `fit`. For a one-vs-all task, they may be classes or booleans.
            sample_weight: Shape (n_samples,).
            task: One task for all samples.
            tasks: Alternatively, the task of each sample, of shape (n_samples,).
        """
        predictions = _to_object_array(self.predict(X, task, tasks=tasks))
        names = self.tasks_ if task is None else [self.tasks_[self._get_task_index(task)]]
        missing = np.full(n_samples := len(predictions), None)
        task_indices: np.ndarray
        if predictions.ndim == 2 or (task is not None and is_label_matrix(y)):
            columns = split_columns(y, n_samples, self.tasks_)
            labels = np.stack([_to_object_array(columns.get(name, missing)) for name in names], 1)
            task_indices = np.tile(list(map(self.tasks_.index, names)), (n_samples, 1))
        else:
            labels = _to_object_array(to_label_array(validate_y(y), n_samples))
            task_indices = np.full(n_samples, -1)
            if task is not None or tasks is not None:
                for task_index, indices in self._group_by_task(task, tasks, n_samples):
                    labels[indices] = self._binarize_labels(labels[indices], task_index)
                    task_indices[indices] = task_index
        if not (labeled_mask := ~is_unlabeled(labels.ravel()).reshape(labels.shape)).any():
            raise ValueError(f"y has no label for the tasks {names}")
        # Labels are matched per task, since 1 may mean True in one task and "1" in another.
        is_correct, predictions = np.zeros(labels.shape), predictions.reshape(labels.shape)
        for index in np.unique(task_indices):
            mask, classes = task_indices == index, self._galleries_[index][-1]
            classes = _to_object_array(self.classes_ if index < 0 else classes)
            is_correct[mask] = compare_labels(predictions[mask], labels[mask], classes)
        weights = np.ones(n_samples) if sample_weight is None else sample_weight
        weights = to_label_array(weights, n_samples, "sample_weight")[labeled_mask.nonzero()[0]]
        return float(np.average(is_correct[labeled_mask], weights=weights))

    def labelled_embeddings(
        self, X: Any, y: Any, tasks: Any = None, *, task: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Embed the samples that have a label for one task.

        Args:
            X: Shape (n_samples, n_features).
            y: Labels as in `fit`.
            tasks: The task of each sample, as in `fit`.
            task: The task to select and to embed under.

        Returns:
            Embeddings of shape (n_labeled, n_components), and labels of shape (n_labeled,).
        """
        embeddings, task_index = np.asarray(self.transform(X, task)), self._get_task_index(task)
        labels = np.full(n_samples := len(embeddings), None)
        if is_label_matrix(y) or (self._layout_ == "columns" and isinstance(y, pd.DataFrame)):
            labels = split_columns(y, n_samples, self.tasks_).get(self.tasks_[task_index], labels)
        elif tasks is not None:
            indices = dict(self._group_by_task(None, tasks, n_samples)).get(task_index, [])
            labels[indices] = to_label_array(validate_y(y), n_samples)[indices]
        elif self._layout_ != "one_vs_all":
            raise ValueError("one label column does not say its task. Pass a matrix, or tasks too")
        elif task_index < len(self.classes_):
            labels = to_label_array(validate_y(y), n_samples)
        labeled_mask = ~is_unlabeled(labels)
        return embeddings[labeled_mask], labels[labeled_mask]

    def get_mahalanobis_matrix(self, task: Any = None) -> np.ndarray:
        """Return the M of `task`, or the shared M, of shape (n_features, n_features)."""
        return self._get_task_estimator(task).get_mahalanobis_matrix()

    def get_metric(self, task: Any = None) -> Callable[..., float]:
        """Return the distance of `task`, or the shared one, as `f(u, v, squared=False)`."""
        return self._get_task_estimator(task).get_metric()

    def pair_distance(self, pairs: Any, task: Any = None) -> np.ndarray:
        """Return the distances under `task` of `pairs` of shape (n_pairs, 2, n_features)."""
        return self._get_task_estimator(task).pair_distance(pairs)

    def pair_score(self, pairs: Any, task: Any = None) -> np.ndarray:
        """Return the negated `pair_distance` of `pairs` under `task`."""
        return -self.pair_distance(pairs, task)

    def _get_solver_options(self, trace_penalty: float) -> dict[str, Any]:
        return {"mu": self.mu, "n_neighbors": self.n_neighbors, "trace_penalty": trace_penalty}

    def _fit_data(self, data: MultiTaskSamples) -> None:
        raise NotImplementedError

    def _get_task_components(self, task_index: int) -> np.ndarray:
        raise NotImplementedError

    def _apply_shared_map(self, features: np.ndarray) -> np.ndarray:
        """Apply the first factor of the linear map, which is common to all tasks."""
        raise NotImplementedError

    def _apply_task_map(self, projected: np.ndarray, task_index: int) -> np.ndarray:
        """Apply the task's factor of the linear map to the output of `_apply_shared_map`."""
        raise NotImplementedError

    def _fit(self, X: Any, y: Any, tasks: Any = None) -> None:
        features = validate_X(self, X, reset=True, check_memory=self._require_fit_memory)
        self._layout_, labels_by_task, multiclass = parse_tasks(y, tasks, features)
        self.tasks_, task_labels = list(labels_by_task), list(labels_by_task.values())
        all_classes = np.concatenate(_unify_dtypes([labels.classes for labels in task_labels]))
        _, classes = label_checks.factorize_labels(all_classes)
        self.classes_ = multiclass.classes if multiclass else classes
        self._fit_data(self._prepare_task_data(features, task_labels, multiclass))
        gallery = self._apply_shared_map(features)
        self._galleries_ = [(gallery, *labels) for labels in task_labels]

    def _prepare_task_data(
        self, features: np.ndarray, task_labels: list[TaskLabels], multiclass: TaskLabels | None
    ) -> MultiTaskSamples:
        """Return a solver's input, without the samples that no task labels."""
        labeled_mask = np.zeros(len(features), dtype=bool)
        for labels in task_labels:
            labeled_mask[labels.sample_indices] = True
        new_indices = labeled_mask.cumsum() - 1

        def build_task(labels: TaskLabels) -> TaskIndices:
            indices = self._to_tensor(new_indices[labels.sample_indices])
            return TaskIndices.from_unsorted(indices, self._to_tensor(labels.class_indices))

        tasks = list(map(build_task, task_labels))
        centered = subtract_median_(self._to_tensor(features[labeled_mask]))
        return MultiTaskSamples(centered, tasks, [build_task(multiclass)] if multiclass else tasks)

    def _binarize_labels(self, labels: np.ndarray, task_index: int) -> np.ndarray:
        """Convert class labels to booleans if the task is one-vs-all."""
        if self._layout_ != "one_vs_all" or task_index >= len(self.classes_):
            return labels
        label_type = pd.api.types.infer_dtype(labels[~is_unlabeled(labels)])
        if self.classes_.dtype != bool and label_type == "boolean":
            return labels
        is_positive = match_labels(labels, _to_object_array(self.classes_)) == task_index
        return np.where(is_unlabeled(labels), np.array(None), is_positive)

    def _project_queries(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._apply_shared_map(validate_X(self, X, reset=False))

    def _find_task(self, task: Any) -> int | None:
        """Return the index of `task`, which is compared like a label, or None if it is unknown."""
        if task in self.tasks_:
            return self.tasks_.index(task)
        key, *keys = map(label_checks.normalize_label, [task, *self.tasks_])
        return keys.index(key) if key in keys else None

    def _get_task_index(self, task: Any) -> int:
        task = convert_tensor_to_numpy(task)
        if np.ndim(task) and not isinstance(task, tuple):
            raise ValueError("task must be one name. For one task per sample, pass tasks=")
        if (index := self._find_task(task)) is None:
            names = ", ".join(map(repr, self.tasks_[:10])) + ", …" * (len(self.tasks_) > 10)
            raise ValueError(f"unknown task {task!r}. The tasks are {names}")
        return index

    def _group_by_task(self, task: Any, tasks: Any, n_samples: int) -> list[tuple[int, Any]]:
        """Return each requested task's index, with the indices of its samples."""
        if tasks is None:
            return [(self._get_task_index(task), np.arange(n_samples))]
        if task is not None:
            raise ValueError("pass task or tasks, and not both")
        groups = group_indices_by_label(tasks, n_samples, "tasks")
        return [(self._get_task_index(name), indices) for name, indices in groups]

    def _get_knn_inputs(self, queries: np.ndarray, task_index: int) -> tuple[Any, Any, Any, int]:
        """Return the task's query and gallery embeddings, the gallery's class indices, and k."""
        gallery, indices, class_indices, _ = self._galleries_[task_index]
        z, gallery = (self._apply_task_map(x, task_index) for x in (queries, gallery[indices]))
        k = min(self.n_neighbors, len(indices))
        return torch.tensor(z), torch.tensor(gallery), torch.tensor(class_indices), k

    def _predict_task(self, queries: np.ndarray, task_index: int) -> np.ndarray:
        class_indices = voting.predict_knn_classes(*self._get_knn_inputs(queries, task_index))
        return self._galleries_[task_index][-1][class_indices.numpy()]

    def _predict_task_proba(self, queries: np.ndarray, task_index: int) -> np.ndarray:
        votes = voting.count_knn_votes(*self._get_knn_inputs(queries, task_index))
        return voting.votes_to_probabilities(votes).numpy()

    def _score_one_vs_all(self, queries: np.ndarray) -> torch.Tensor:
        """Return each class's votes under its task's metric, of shape (n_queries, n_classes)."""
        inputs = (self._get_knn_inputs(queries, index) for index in range(len(self.classes_)))
        votes = [voting.score_class_membership(z, x, y == 1, k) for z, x, y, k in inputs]
        return torch.stack(votes, 1)

    def _get_task_estimator(self, task: Any) -> MetricEstimator:
        """Return a single-task estimator with the metric of `task`, or the shared one for None."""
        check_is_fitted(self)
        estimator = MetricEstimator()
        estimator.n_features_in_, estimator.components_ = self.n_features_in_, self.components_
        if task is not None:
            estimator.components_ = self._get_task_components(self._get_task_index(task))
        return estimator


def _to_object_array(labels: np.ndarray) -> np.ndarray:
    """Cast through pandas, as NumPy casts datetime64 to a type that depends on its unit."""
    return np.array(pd.Series(labels.ravel()).astype(object)).reshape(labels.shape)


def _unify_dtypes(columns: list[np.ndarray]) -> list[np.ndarray]:
    """Cast mixed dtypes to object, or concatenation would convert numbers to text."""
    is_uniform = len({column.dtype.kind for column in columns}) == 1
    return columns if is_uniform else [column.astype(object) for column in columns]
