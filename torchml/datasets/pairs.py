"""Read and split a file of matching pairs."""

import csv
from collections.abc import Sequence
from contextlib import suppress
from os import PathLike
from os.path import abspath
from pathlib import Path

import numpy as np

from torchml.datasets.tables.formats import read_text_file


def read_pairs(
    path: str | PathLike[str], items: Sequence[object], root: Path | None = None
) -> np.ndarray:
    """Read a query and its match from each line of a file. A header is optional.

    Args:
        path: Delimited text with two columns.
        items: The values that a cell may refer to, such as row numbers or image paths.
        root: The directory to which the paths in `items` are relative. Those in the file may also
            be absolute, or relative to the file's directory.

    Returns:
        Indices into `items`, of shape (n_pairs, 2).
    """
    if not (path := Path(path)).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    lines = read_text_file(path).splitlines()
    keys = (abspath(root / str(item)) if root else str(item) for item in items)
    index_by_key = {key: index for index, key in enumerate(keys)}

    def find_item(cell: str) -> int:
        name = cell.strip().replace("\\", "/")
        candidates = [abspath(base / name) for base in (root, path.parent)] if root else [name]
        with suppress(ValueError):  # NumPy and pandas may write an integer as 2.0 or 2.000e+00.
            candidates.append(str(float(name)).removesuffix(".0"))
        return next((index_by_key[key] for key in candidates if key in index_by_key), -1)

    pairs, first_line = [], next(filter(str.strip, lines), "")
    delimiter = max(",;\t", key=first_line.count)
    rows = csv.reader(lines, delimiter=delimiter)
    for line_number, cells in enumerate(
        rows if delimiter in first_line else map(str.split, lines), 1
    ):
        if not "".join(cells).strip():
            continue
        if len(cells) != 2:
            problem = f"line {line_number} of {path} has {len(cells)} cells"
            raise ValueError(f"{problem}, but must have a query and its match. List only matches")
        if min(pair := [find_item(cell) for cell in cells]) >= 0:
            pairs.append(pair)
        elif line_number > 1 or max(pair) >= 0:
            expected = f"image in {root}" if root else f"row number from 0 to {len(items) - 1}"
            cell = cells[pair.index(-1)]
            raise ValueError(f"line {line_number} of {path} names {cell!r}, which is no {expected}")
    if not pairs:
        raise ValueError(f"{path} lists no pairs")
    return np.array(pairs)


def hold_out_pairs(
    pairs: np.ndarray, share: float = 0.2, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Split pairs by query, so that no training pair contains a test query.

    Args:
        pairs: (query, match) indices of shape (n_pairs, 2).
        share: The fraction of the distinct queries to hold out.
        seed: Seeds the selection.

    Returns:
        The training pairs and the test pairs, of shapes (n_train, 2) and (n_test, 2).
    """
    queries = np.random.default_rng(seed).permutation(np.unique(pairs[:, 0]))
    is_test_query = np.isin(pairs, queries[: round(share * len(queries))])
    return pairs[~is_test_query.any(1)], pairs[is_test_query[:, 0]]
