"""Write figures, and CSV files that are safe to open in a spreadsheet."""

import re
import warnings
from itertools import chain, count
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from torchml.storage.files import write_atomically

# Text that a spreadsheet would evaluate as a formula. A signed number is not one.
_FORMULA_PATTERN = re.compile(r"(?![-+][\d.]+\Z)\s*[=+\-@＝＋－＠]|[\t\r]")


def find_unused_path(path: Path) -> Path:
    """Return `path` if it does not exist, or else the first such path with a number appended."""
    paths = chain([path], (path.with_stem(f"{path.stem}-{number}") for number in count(2)))
    return next(candidate for candidate in paths if not candidate.exists())


def write_figure(figure: Figure, path: Path) -> None:
    """Save `figure` atomically, in the format of the path's suffix."""
    with write_atomically(path) as temporary_path, warnings.catch_warnings():
        # Characters that the font lacks are drawn as boxes. The CSV files have the full names.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(temporary_path, dpi=120)


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Save `frame` atomically. A cell or header that looks like a formula gets a leading `'`."""
    escaped = frame.rename(columns=_escape_formula)
    for index, (_, column) in enumerate(frame.items()):  # Column names may be repeated.
        if not pd.api.types.is_numeric_dtype(column):
            escaped.isetitem(index, column.map(_escape_formula))
    with write_atomically(path) as temporary_path:
        escaped.to_csv(temporary_path, index=False, encoding="utf-8-sig", errors="replace")


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell
