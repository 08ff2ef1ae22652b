"""Plots of nearest neighbors and of label issues."""

from collections.abc import Callable, Mapping, Sequence
from math import ceil
from pathlib import PurePath
from textwrap import wrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from torch import Tensor

from torchml.search import Neighbors

ImageLoader = Callable[[Any], Image.Image]

# Limits that keep one page legible.
_MAX_QUERIES, _MAX_NEIGHBORS, _MAX_ISSUES, _GRID_COLUMNS = 8, 5, 48, 8
_MAX_SEARCH_QUERIES, _MAX_SEARCH_NEIGHBORS = 12, 10
# A thumbnail's side in pixels, its height in inches with the caption, and the caption's line width.
_THUMBNAIL_SIZE, _ROW_HEIGHT, _CAPTION_WIDTH = 128, 1.35, 20
_MATCH_COLOR, _MISMATCH_COLOR = "#0072b2", "#d55e00"


def nearest_images(
    embeddings: Mapping[str, Tensor],
    labels: np.ndarray,
    picture: ImageLoader,
    queries: np.ndarray | None = None,
    gallery: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> Figure:
    """Show evenly spaced queries, each with its nearest other images under each embedding.

    Args:
        embeddings: Tensors of shape (n_images, embedding_dim), by title.
        labels: Shape (n_images,).
        picture: Loads the image at an index.
        queries: A mask of the query images. The default is all.
        gallery: A mask of the searched images. The default is all.
        groups: Shape (n_images,). An image with a query's label and group is not shown for it.
    """
    labels, indices = np.asarray(labels), np.arange(len(labels))
    queries, gallery = (indices if mask is None else indices[mask] for mask in (queries, gallery))
    groups = indices if groups is None else groups
    queries = np.unique(queries[np.linspace(0, len(queries) - 1, _MAX_QUERIES).round().astype(int)])
    k, height = int(np.clip(len(gallery) - 1, 1, _MAX_NEIGHBORS)), _ROW_HEIGHT * len(queries)
    figure, axes = _create_canvas(1.3 + len(embeddings) * (k + 0.3), height + 0.7)
    axes.text(0.5, 0.3, "query", ha="center")
    axes.text(0.05, height + 0.6, "Orange: another class", color=_MISMATCH_COLOR)
    panel_lefts = {name: 1.3 + panel * (k + 0.3) for panel, name in enumerate(embeddings)}
    for name, left in panel_lefts.items():
        axes.text(left + k / 2, 0.3, name, ha="center")
    for row, query in enumerate(queries.tolist()):
        top, is_match = _ROW_HEIGHT * row + 0.4, labels == labels[query]
        _draw_thumbnail(axes, picture(query), 0, top, "white", labels[query])
        candidates = gallery[((groups != groups[query]) | ~is_match)[gallery]]
        for name, left in panel_lefts.items():
            order = (embeddings[name][candidates] - embeddings[name][query]).norm(dim=1).argsort()
            for rank, index in enumerate(candidates[order[:k].tolist()].tolist()):
                color = _MATCH_COLOR if is_match[index] else _MISMATCH_COLOR
                _draw_thumbnail(axes, picture(index), left + rank, top, color, labels[index])
    return figure


def doubtful_images(doubts: pd.DataFrame, picture: ImageLoader) -> Figure:
    """Show the images of the first 48 label issues (samples that are probably mislabeled).

    Args:
        doubts: A table with the columns `file`, `given` and `suggested`.
        picture: Loads the image for a value of the table's index.
    """
    issues = doubts.head(_MAX_ISSUES)
    n_rows, n_columns = ceil(len(issues) / _GRID_COLUMNS), min(len(issues), _GRID_COLUMNS)
    figure, axes = _create_canvas(1.4 * n_columns, 1.5 * n_rows)
    for position, issue in enumerate(issues.itertuples()):
        left, top = 1.4 * (position % _GRID_COLUMNS) + 0.2, 1.5 * (position // _GRID_COLUMNS)
        _draw_thumbnail(axes, picture(issue.Index), left, top, "white")
        lines = issue.file.rpartition("/")[2], f"given: {issue.given}", f"→ {issue.suggested}"
        caption = "\n".join(line if len(line) <= 24 else f"{line[:23]}…" for line in lines)
        axes.text(left + 0.5, top + 1, caption, ha="center", va="top", size=7, parse_math=False)
    return figure


def found_images(queries: Sequence[Any], found: Neighbors, picture: ImageLoader) -> Figure:
    """Show the first 12 queries, each beside its nearest images with their labels and distances.

    Args:
        queries: The queries' paths or ids.
        found: The `Neighbors` that `Gallery.search` returned for `queries`.
        picture: Loads the image for one of `queries`, or for one of the gallery's ids.
    """
    n_queries, k = found.ids[:_MAX_SEARCH_QUERIES, :_MAX_SEARCH_NEIGHBORS].shape
    figure, axes = _create_canvas(k + 1.5, (_ROW_HEIGHT + 0.1) * n_queries + 0.1)
    for row in range(n_queries):
        top, name = (_ROW_HEIGHT + 0.1) * row + 0.1, PurePath(str(queries[row])).name
        _draw_thumbnail(axes, picture(queries[row]), 0.1, top, "black", name)
        for rank in range(k):
            captions = _get_label(found, row, rank), f"{found.distances[row, rank]:.3g}"
            image = picture(found.ids[row, rank])
            _draw_thumbnail(axes, image, rank + 1.4, top, "white", *captions)
    return figure


def found_rows(queries: Sequence[Any], found: Neighbors) -> Figure:
    """Plot a bar chart of the distances to the nearest table rows, for the first 12 queries.

    Args:
        queries: The queries' row numbers.
        found: The `Neighbors` that `Gallery.search` returned for `queries`.
    """
    n_queries, k = found.ids[:_MAX_SEARCH_QUERIES, :_MAX_SEARCH_NEIGHBORS].shape
    n_rows, n_columns = ceil(n_queries / 3), min(n_queries, 3)
    figure = Figure(figsize=(4 * n_columns, (0.25 * k + 0.7) * n_rows), layout="constrained")
    palette: dict[str, str] = {}
    for index in range(n_queries):
        first_axes = figure.axes[0] if index else None
        axes = figure.add_subplot(n_rows, n_columns, index + 1, sharex=first_axes)
        labels = [_get_label(found, index, rank) for rank in range(k)]
        colors = [palette.setdefault(label, f"C{len(palette) % 10}") for label in labels]
        bars = axes.barh(-np.arange(k), found.distances[index, :k], color=colors)
        axes.bar_label(bars, fmt=" %.3g", size=8)
        ticks = [f"{label:.30} (row {found.ids[index, rank]})" for rank, label in enumerate(labels)]
        axes.set_yticks(-np.arange(k), ticks, size=8, parse_math=False)
        axes.set_title(f"distances from row {queries[index]}", size=9, parse_math=False)
        axes.margins(x=0.2)
    return figure


def _get_label(neighbors: Neighbors, query_index: int, rank: int) -> str:
    return "" if neighbors.labels is None else str(neighbors.labels[query_index, rank])


def _create_canvas(width: float, height: float) -> tuple[Figure, Axes]:
    """Create a figure whose axes are in inches from the top left."""
    axes = (figure := Figure(figsize=(width, height))).add_axes((0, 0, 1, 1))
    axes.set(xlim=(0, width), ylim=(height, 0), autoscale_on=False)
    axes.set_axis_off()
    return figure, axes


def _draw_thumbnail(
    axes: Axes, image: Image.Image, left: float, top: float, border_color: str, *captions: object
) -> None:
    """Draw `image` one inch wide on a canvas, above `captions` of up to two lines each."""
    text = "\n".join(line for caption in captions for line in _wrap_caption(str(caption)))
    axes.text(left + 0.5, top + 1, text, ha="center", va="top", size=6, parse_math=False)
    thumbnail = ImageOps.pad(image.convert("RGB"), (_THUMBNAIL_SIZE,) * 2, color="white")
    extent = left + 0.02, left + 0.98, top + 0.98, top + 0.02
    axes.imshow(ImageOps.expand(thumbnail, 6, border_color), extent=extent)


def _wrap_caption(text: str) -> list[str]:
    lines = wrap(text, _CAPTION_WIDTH)
    return lines if len(lines) <= 2 else [lines[0], f"…{text[1 - _CAPTION_WIDTH :]}"]
