"""Read a table that lists images: a column of paths, and optionally labels, splits and groups."""

import re
from collections.abc import Collection
from pathlib import Path
from unicodedata import normalize

import pandas as pd

from torchml.checks.labels import is_unlabeled
from torchml.datasets.images.decoding import IMAGE_SUFFIXES
from torchml.datasets.images.layout import parse_split
from torchml.datasets.images.scanning import is_image
from torchml.datasets.tables.columns import ReportFunction, find_column, format_list
from torchml.datasets.tables.formats import Table
from torchml.datasets.tables.labels import detect_label_column, merge_label_spellings, read_table

# The conventional names of each manifest column, in order of priority.
_COLUMN_NAMES = {
    "split": ("split", "subset", "set", "partition", "evaluation_status"),
    "group": ("group", "sequence"),
    "is_query": ("is_query", "query"),
    "is_gallery": ("is_gallery", "gallery"),
}
# Bounding box coordinates, which are recognized but not used.
_BOX_COLUMNS = {"x_1", "x_2", "y_1", "y_2"}
# The names of numeric columns that do not count as features.
_METADATA_PATTERN = re.compile(r"(?i)(.*[\W_])?(id|label|class|category|width|height)|unnamed: 0")
# With this many other numeric columns, a table holds features, and its paths are only identifiers.
_MIN_FEATURE_COUNT = 3
_BOOLEANS = dict.fromkeys(("true", "yes", "y", "1", "1.0", "1,0", "x"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "n", "0", "0.0", "0,0", "none", "-"), False)
_SUFFIX_PATTERN = re.compile("|".join(map(re.escape, IMAGE_SUFFIXES)).encode(), re.IGNORECASE)


def is_image_table(path: Path, ignore: Collection[str] = ()) -> bool:
    """Return whether `path`, without the columns `ignore`, is a table of images, not features."""
    if not path.is_file() or path.suffix.lower() == ".npz":
        return False
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        # This saves parsing a large table of features twice. Without zeros, UTF-16 reads as ASCII.
        with path.open("rb") as file:
            if not _SUFFIX_PATTERN.search(file.read(2**16).replace(b"\0", b"")):
                return False
    frame = _drop_columns(Table.read(path, default_decimal=".").frame, ignore)
    if (column := _find_path_column(frame)) is None:
        return False
    reserved_names = {name for names in _COLUMN_NAMES.values() for name in names} | _BOX_COLUMNS
    numeric = [name.casefold() for name in frame.select_dtypes("number")]
    count = sum(
        name not in reserved_names and not _METADATA_PATTERN.fullmatch(name) for name in numeric
    )
    files = (path.parent / file for file in _resolve_paths(frame[column], path.parent))
    return not count or (count < _MIN_FEATURE_COUNT and any(map(Path.is_file, files)))


def read_image_table(
    path: Path,
    label: str | None,
    group: str | None,
    ignore: Collection[str],
    report: ReportFunction,
    *,
    role: str = "",
) -> pd.DataFrame:
    """Read the manifest columns that a table has.

    Args:
        path: The table.
        label: The label column, or None to detect it.
        group: The group column, or None to detect it.
        ignore: Columns to drop.
        report: Called with a message for each detected column and for dropped rows.
        role: "queries" need no labels. A "test" set or a "gallery" need not have `group`.

    Returns:
        The columns `path`, relative to the table's directory, and `label`, and any of `split`,
        `group`, `is_query` and `is_gallery`.
    """
    table = read_table(path, report, ".", text=Table.read(path, ".").frame.columns)
    frame = _drop_columns(table.frame, ignore)
    if (column := _find_path_column(frame)) is None:
        raise ValueError(f"{path} has no column of image paths, only {format_list(frame)}")
    if is_image(column):
        raise ValueError(f"{path} starts with the image {column}. Add a header that names columns")
    if len(row_numbers := frame.index[frame[column].isna()]):
        report(f"Left out the rows that have no image path: {format_list(row_numbers)}")
    frame = frame.drop(index=row_numbers)
    manifest = pd.DataFrame({"path": (files := _resolve_paths(frame.pop(column), path.parent))})
    missing = [f"{f} (row {row})" for row, f in files.items() if not (path.parent / f).is_file()]
    if count := len(missing):
        raise FileNotFoundError(f"{path} lists {count:,} missing files: {format_list(missing)}")
    if role == "queries":
        return manifest
    labels = frame.pop(find_column(frame, label)) if label else None
    if group and (not role or group.casefold() in frame.columns.str.casefold()):
        manifest["group"] = frame.pop(find_column(frame, group))
    columns = {name.casefold(): name for name in frame}
    for key, names in _COLUMN_NAMES.items():
        if key not in manifest and (name := next(filter(None, map(columns.get, names)), None)):
            manifest[key] = frame.pop(name) if key == "group" else _parse_role(key, frame.pop(name))
            report(f"Read column {name!r} as the images' {key.removeprefix('is_')}")
    if columns.keys() >= _BOX_COLUMNS:
        report("The boxes in x_1, x_2, y_1 and y_2 are not used: each image is read uncropped")
    if labels is None:
        labels = frame[frame.columns[0] if frame.shape[1] == 1 else detect_label_column(frame)]
    if (is_missing := labels.isin(["?"]) | is_unlabeled(labels)).all():
        raise ValueError(f"{path} has no labeled images: column {labels.name!r} is empty or -100")
    if len(row_numbers := labels.index[is_missing]):
        report(f"Left out the rows whose label is empty, NA, ? or -100: {format_list(row_numbers)}")
    return manifest[~is_missing].assign(label=merge_label_spellings(labels[~is_missing], report))


def _drop_columns(frame: pd.DataFrame, names: Collection[str]) -> pd.DataFrame:
    # A test set need not have every column that the training set ignores.
    return frame.loc[:, ~frame.columns.str.casefold().isin([name.casefold() for name in names])]


def _find_path_column(frame: pd.DataFrame) -> str | None:
    heads = (cells.dropna().head(100) for _, cells in frame.select_dtypes(exclude="number").items())
    return next((cells.name for cells in heads if cells.map(is_image).mean() > 0.5), None)


def _resolve_paths(cells: pd.Series, root: Path) -> pd.Series:
    """Resolve paths from the table's directory `root`, images/ in it, or the working directory."""

    def match_form(file: str) -> str:
        # macOS writes file names in Unicode NFD, and most other software writes text in NFC.
        forms = [] if file.isascii() else [file, normalize("NFC", file), normalize("NFD", file)]
        return next((form for form in forms if (root / form).is_file()), file)

    paths = cells.dropna().str.replace("\\", "/")
    candidates = [prefix + paths for prefix in ("", "images/", f"{Path.cwd().as_posix()}/")]
    candidates.insert(1, paths.str.lstrip("/"))
    counts = [sum((root / match_form(f)).is_file() for f in files[:100]) for files in candidates]
    return candidates[counts.index(max(counts))].map(match_form)


def _parse_role(key: str, cells: pd.Series) -> pd.Series:
    """Parse the `cells` of the manifest column `key`: `split`, `is_query` or `is_gallery`."""
    words = cells.dropna().astype(str).str.casefold()
    values = words.map(parse_split if key == "split" else _BOOLEANS).reindex(cells.index)
    expected = "train, val, test, query or gallery" if key == "split" else "true or false"
    for row in cells.index[values.isna() & (cells.notna() | (key == "split"))][:1]:
        problem = f"column {cells.name!r} must be {expected}, but row {row} has {cells[row]!r}"
        raise ValueError(f"{problem}. Fix it, or drop the column with `ignore`")
    return values if key == "split" else values.eq(True)
