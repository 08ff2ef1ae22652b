"""Parse the three input formats of multi-task labels."""

from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from torchml.checks import labels as label_checks
from torchml.checks.labels import factorize_labels, is_unlabeled, to_label_array, to_native_array
from torchml.checks.tensors import convert_tensor_to_numpy
from torchml.estimators.inputs import group_indices_by_label, validate_y

# "one_vs_all": a task per class. "columns": a task per column of y. "rows": a task id per sample.
TaskLayout = Literal["one_vs_all", "columns", "rows"]


class TaskLabels(NamedTuple):
    """The labels of one task.

    Attributes:
        sample_indices: The samples that the task labels, of shape (n_labeled,).
        class_indices: Their indices into `classes`, of shape (n_labeled,).
        classes: The sorted distinct labels.
    """

    sample_indices: np.ndarray
    class_indices: np.ndarray
    classes: np.ndarray

    @classmethod
    def from_labels(
        cls, task: Any, labels: np.ndarray, sample_indices: np.ndarray, features: np.ndarray
    ) -> Self:
        """Validate the `labels` of `features[sample_indices]`, and drop NaN, None and -100."""
        labeled_mask = ~is_unlabeled(labels)
        if not labeled_mask.any():
            raise ValueError(f"task {task!r} has no labeled sample. Drop it, or label some samples")
        indices = sample_indices[labeled_mask]
        class_indices, classes = factorize_labels(labels[labeled_mask])
        name = f"task {task!r}"
        label_checks.require_classes(classes, len(indices), name, features[indices], class_indices)
        # A missing label gives integer labels the dtype object.
        return cls(indices, class_indices, pd.Series(classes).infer_objects().to_numpy())


def parse_tasks(
    y: Any, tasks: Any, features: np.ndarray
) -> tuple[TaskLayout, dict[Any, TaskLabels], TaskLabels | None]:
    """Parse the arguments `y` and `tasks` of a multi-task `fit` on `features`.

    Returns:
        The layout, each task's labels by name, and the multiclass labels if the tasks are
        one-vs-all.
    """
    all_indices = np.arange(n_samples := len(features))
    if is_label_matrix(y):
        shape = _get_shape(y)
        if tasks is not None or len(shape) != 2 or shape[0] != n_samples or not shape[1]:
            detail = f" for tasks {list(y.columns)}" if isinstance(y, pd.DataFrame) else ""
            expected = f"({n_samples}, tasks)" if tasks is None else f"({n_samples},) with tasks="
            raise ValueError(f"y has shape {shape}{detail}, but to match X it must be {expected}")
        frame = pd.DataFrame(convert_tensor_to_numpy(y))
        if any(name is None for name in frame.columns):
            raise ValueError("a task cannot be named None, which selects the shared metric")
        if frame.columns.has_duplicates:
            raise ValueError(f"task {frame.columns[frame.columns.duplicated()][0]!r} is in y twice")
        labels_by_task = {
            name: TaskLabels.from_labels(name, to_native_array(frame[name]), all_indices, features)
            for name in frame
        }
        return "columns", labels_by_task, None

    labels = to_label_array(validate_y(y), n_samples)
    if tasks is not None:
        labels_by_task = {
            name: TaskLabels.from_labels(name, labels[indices], indices, features)
            for name, indices in group_indices_by_label(tasks, n_samples, "tasks")
        }
        return "rows", labels_by_task, None
    multiclass = TaskLabels.from_labels("y", labels, all_indices, features)
    indices, class_indices, classes = multiclass
    labels_by_task = {
        name: TaskLabels(indices, (class_indices == index).astype(int), np.array([False, True]))
        for index, name in enumerate(pd.Series(classes))
    }
    return "one_vs_all", labels_by_task, multiclass


def split_columns(y: Any, n_samples: int, tasks: list[Any]) -> dict[Any, np.ndarray]:
    """Map `tasks` to the columns of `y`, by name for a DataFrame and otherwise by position.

    `y` may omit tasks, such as those that were added after the fit.
    """
    frame, detail = pd.DataFrame(convert_tensor_to_numpy(y)), f"tasks are {tasks}"
    if len(frame) != n_samples or frame.shape[1] > len(tasks):
        raise ValueError(f"y has shape {frame.shape}, but X has {n_samples} rows and the {detail}")
    names = list(frame.columns) if isinstance(y, pd.DataFrame) else tasks
    if unknown := [name for name in names if name not in tasks]:
        raise ValueError(f"y has a column for the unknown task {unknown[0]!r}. The {detail}")
    return {names[index]: to_native_array(frame.iloc[:, index]) for index in range(frame.shape[1])}


def is_label_matrix(y: Any) -> bool:
    """Return whether `y` has any shape but that of a vector or a column vector."""
    return _get_shape(y)[1:] not in ((), (1,))


def _get_shape(y: Any) -> tuple[int, ...]:
    return tuple(y.shape) if hasattr(y, "shape") else np.array(y, dtype=object).shape
