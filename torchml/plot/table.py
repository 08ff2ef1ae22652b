"""Plots of a table's feature importances and embeddings."""

import numpy as np
import pandas as pd
from matplotlib import colormaps, rc_context
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from sklearn.decomposition import PCA

# Limits that keep one page legible.
_MAX_COLUMNS, _MAX_POINTS, _MAX_NAME_LENGTH = 25, 4000, 40
# The saturated colors, and then the pale ones. Gray is reserved for the remaining classes.
_COLORS = [to_hex(colormaps["tab20"](index)) for index in (*range(0, 20, 2), *range(1, 20, 2))]
del _COLORS[7::10]


def column_shares(shares: pd.Series) -> Figure:
    """Plot a bar chart of the first 25 feature importances.

    Args:
        shares: Fractions by column name, as `TableModel.column_shares` returns them.
    """
    importances = shares.head(_MAX_COLUMNS)
    axes = (figure := Figure((6, 0.25 * len(importances) + 1), layout="constrained")).subplots()
    positions = -np.arange(len(importances))
    axes.barh(positions, importances.to_numpy())
    axes.set_yticks(positions, list(map(_truncate_name, importances.index)), parse_math=False)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.locator_params("x", nbins=5, steps=[1, 2, 5, 10])
    axes.set_xlabel("contribution to distances")
    return figure


@rc_context({"text.parse_math": False})
def embedding_map(embeddings: np.ndarray, labels: pd.Series, *, continuous: bool = False) -> Figure:
    """Plot up to 4,000 embeddings on their first two principal components, colored by label.

    Args:
        embeddings: Shape (n_samples, embedding_dim).
        labels: Shape (n_samples,). Its name is the legend's title.
        continuous: Whether `labels` are regression targets, which get a color bar.
    """
    indices = np.random.default_rng(0).permutation(len(labels))[:_MAX_POINTS]
    padded, labels = np.pad(embeddings[indices], ((0, 0), (0, 1))), labels.iloc[indices]
    with np.errstate(invalid="ignore"):
        x, y = (pca := PCA(2, random_state=0)).fit_transform(padded).T
    axes = (figure := Figure((8, 5), layout="constrained")).subplots()
    if continuous:
        figure.colorbar(axes.scatter(x, y, 10, labels.to_numpy(float)), label=str(labels.name))
    else:
        largest = labels.value_counts().index[: len(_COLORS)]
        classes = sorted(largest, key=str)
        classes.sort(key=lambda name: len(str(name)) * str(name).isdigit())  # Integers by value.
        for name, color in zip(classes, _COLORS, strict=False):
            mask = labels.eq(name)
            # The leading space keeps matplotlib from hiding a name that starts with an underscore.
            axes.scatter(x[mask], y[mask], 10, color=color, label=f" {_truncate_name(name)}")
        if (mask := ~labels.isin(classes)).any():
            axes.scatter(x[mask], y[mask], 10, color="lightgray", zorder=0, label=" others")
        figure.legend(loc="outside right upper", title=labels.name, frameon=False)
    fraction = np.nan_to_num(pca.explained_variance_ratio_.sum())
    axes.set(xticks=[], yticks=[], title=f"Training embeddings ({fraction:.0%} of their variance)")
    axes.set_aspect("equal", "datalim")
    return figure


def _truncate_name(name: object) -> str:
    text = str(name)
    return text if len(text) <= _MAX_NAME_LENGTH else f"{text[: _MAX_NAME_LENGTH - 1]}…"
