"""Plots of each task's embeddings and weights in a multi-task model."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from torchml.estimators import MultiTaskLMNN, SharedSubspaceLMNN

# Limits that keep one page legible.
_MAX_VIEWS, _MAX_COLORS, _MAX_NAMED_TASKS = 12, 10, 120
# Embeddings whose second standard deviation is under this fraction of the first are drawn in 1-D.
_MIN_STD_RATIO = 0.01
# Dollar signs in a name must not be parsed as math.
_PLAIN_TEXT: Any = {"text.parse_math": False}


@rc_context(_PLAIN_TEXT)
def task_views(
    model: SharedSubspaceLMNN | MultiTaskLMNN,
    train: Sequence[Any],
    test: Sequence[Any] | None = None,
    *,
    show: Sequence[Any] | None = None,
) -> Figure:
    """Plot each task's embeddings by classical MDS, with dots for training and crosses for test.

    Args:
        model: A fitted estimator.
        train: `(X, y)` or `(X, y, tasks)`, as passed to `fit`.
        test: Optional test samples in the same form.
        show: The tasks to draw. The default is the first 12. Tasks without labels are omitted.
    """
    splits = [train] if test is None else [train, test]
    if not all(isinstance(split, tuple | list) and len(split) in (2, 3) for split in splits):
        raise ValueError("train and test must each be (X, y) or (X, y, tasks)")
    show = model.tasks_[:_MAX_VIEWS] if show is None else [show] if isinstance(show, str) else show
    views = {task: [model.labelled_embeddings(*s, task=task) for s in splits] for task in show}
    names = [name for name, split_views in views.items() if len(split_views[0][0])]
    if not names:
        raise ValueError(f"train has no label for any of the tasks {list(show)}")
    n_columns = ceil(len(names) / ceil(len(names) / 3))
    n_rows = ceil(len(names) / n_columns)
    figure = Figure(figsize=(4.4 * n_columns, 3.4 * n_rows + 0.3), layout="constrained")
    for position, name in enumerate(names, 1):
        points, labels = (np.concatenate(arrays) for arrays in zip(*views[name], strict=True))
        # For Euclidean distances, classical MDS is the projection on the principal axes.
        points = np.pad(points - points.mean(0), ((0, 0), (0, 1)))
        points = points @ np.linalg.eigh(points.T @ points)[1][:, :-3:-1]
        class_indices, classes = pd.factorize(labels, sort=True)
        if len(classes) > _MAX_COLORS and name in classes.tolist():
            class_indices, classes = (labels == name).astype(int), np.array(["others", str(name)])
        palette = colormaps["tab10" if len(classes) <= _MAX_COLORS else "turbo"]
        colors = palette(np.arange(len(classes)) / max(len(classes) - 1, _MAX_COLORS - 0.5))

        axes = figure.add_subplot(n_rows, n_columns, position, title=f"task {name}")
        if points[:, 1].std() > _MIN_STD_RATIO * points[:, 0].std():
            axes.set_aspect("equal", adjustable="datalim")
        else:
            points[:, 1] = np.random.default_rng(0).random(len(points))
            axes.set(yticks=[], ylim=(-0.1, 1.5), ylabel="one dimension, with jitter")
        is_test = np.arange(len(points)) >= len(views[name][0][0])
        for mask, marker in (~is_test, "."), (is_test, "x"):
            x, y = points[mask].T
            axes.scatter(x, y, s=22, c=colors[class_indices[mask]], marker=marker, lw=0.8)
        if len(classes) <= _MAX_COLORS:
            handles = [Line2D([], [], color=color, marker="o", ls="") for color in colors]
            axes.legend(handles, map(str, classes), fontsize="small", framealpha=0.6)
    if test is not None:
        figure.supxlabel("dots: training samples, crosses: test samples", fontsize="medium")
    return figure


@rc_context(_PLAIN_TEXT)
def task_weights(model: SharedSubspaceLMNN) -> Figure:
    """Plot a heat map of each shared dimension's fraction of each task's tr Mₜ.

    Args:
        model: A fitted estimator.
    """
    if not isinstance(model, SharedSubspaceLMNN):
        raise TypeError(f"only SharedSubspaceLMNN has task weights, not {type(model).__name__}")
    n_tasks, rank = (fractions := model.task_use_).shape
    figure = Figure((min(4 + 0.25 * rank, 14), min(1.6 + 0.25 * n_tasks, 16)), layout="constrained")
    axes = figure.add_subplot(xlabel="shared dimension", ylabel="task")
    image = axes.imshow(100 * fractions, aspect="auto", vmin=0, interpolation="nearest")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if n_tasks <= _MAX_NAMED_TASKS:
        axes.set_yticks(range(n_tasks), map(str, model.tasks_), fontsize=10 if n_tasks < 60 else 7)
    figure.colorbar(image, label="% of the task's metric")
    return figure
