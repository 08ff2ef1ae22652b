"""Find a table's label columns, and read their labels."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchml.checks.labels import factorize_labels, is_unlabeled, match_labels, normalize_label
from torchml.datasets.tables.cells import convert_cells, fold_case
from torchml.datasets.tables.columns import ReportFunction, find_column, format_list
from torchml.datasets.tables.formats import Table

# Conventional names of the label column, in order of priority.
_LABEL_NAMES = (("label", "labels"), ("class", "target", "species"), ("category", "y"))


def read_table(path: Path, report: ReportFunction, *args: Any, **options: Any) -> Table:
    """Call `Table.read(path, *args, **options)`, and pass the skipped rows to `report`."""
    table = Table.read(path, *args, **options)
    if table.notes:
        report(f"Skipped these rows, which are too short to be data: {format_list(table.notes)}")
    return table


def read_labeled_table(
    path: Path, label: str | None, report: ReportFunction, *args: Any, **options: Any
) -> tuple[Table, pd.Series]:
    """Call `read_label_columns` for a table that must have exactly one label column."""
    table, labels = read_label_columns(path, label, report, *args, **options)
    if labels.shape[1] > 1:
        raise ValueError(f"{path} has {labels.shape[1]} label columns, but must have one")
    return table, labels.iloc[:, 0]


def read_matching_table(
    path: Path, names: list[str], report: ReportFunction, decimal: str, **options: Any
) -> tuple[Table, pd.DataFrame]:
    """Call `read_label_columns` for a table that must have the label columns `names`."""
    label = None if path.suffix.lower() == ".npz" else names  # Its columns match by position.
    table, labels = read_label_columns(path, label, report, decimal, **options)
    if labels.shape[1] != len(names):
        raise ValueError(f"{path} has {labels.shape[1]} label columns, but must have {len(names)}")
    return table, labels.set_axis(names, axis=1)


def read_label_columns(
    path: Path,
    label: str | list[str] | None,
    report: ReportFunction,
    decimal: str = "auto",
    ignore: Collection[str] = (),
    **options: Any,
) -> tuple[Table, pd.DataFrame]:
    """Read a table, and separate its label columns from the others.

    Args:
        path: The file.
        label: The label column or columns, or None to detect one.
        report: Called with a message for dropped rows and merged labels.
        decimal: The decimal mark, or "auto" to detect it.
        ignore: Columns to drop.
        **options: Passed to `Table.read`.

    Returns:
        The other columns and the label columns, both without the rows that have no label. Labels
        are text, except those of an `.npz`. A missing label, `?` or -100 is NaN.
    """
    table = read_table(path, report, decimal, **options)
    ignored = [name if name in table.frame else find_column(table.frame, name) for name in ignore]
    frame = table.frame.drop(columns=ignored)
    if not label:
        npz_columns = [name for name in frame if name.startswith("label") and not table.decimal]
        label = npz_columns or detect_label_column(frame)
    names = list(dict.fromkeys(find_column(frame, name) for name in np.ravel(label).tolist()))
    labels, frame = frame[names], frame.drop(columns=names)
    if labels.select_dtypes("number").size and table.decimal:
        # Parsing as a float loses the spelling of labels such as 007, 1.10 or a long integer.
        labels = Table.read(path, table.decimal, text=names).frame[names].reindex(frame.index)
    is_missing = labels.apply(is_unlabeled) | labels.isin(["?"])
    for name in labels.columns[is_missing.all()]:
        raise ValueError(f"the label column {name!r} is empty, or has only the label -100")
    if (drop_mask := is_missing.all(axis=1)).any():
        row_numbers = format_list(labels.index[drop_mask])
        report(f"Left out the rows labeled -100, or whose label is empty, NA or ?: {row_numbers}")
        # A dropped row, such as one of units, may have prevented a column from parsing as numbers.
        frame = convert_cells(frame[~drop_mask], table.decimal or ".", options.get("text", ()))
        labels = labels[~drop_mask]
    if is_missing[~drop_mask].any(axis=None):
        labels = labels.astype(object).mask(is_missing)
    return replace(table, frame=frame), labels.apply(merge_label_spellings, report=report)


def detect_label_column(frame: pd.DataFrame) -> str:
    """Return the column with a conventional label name, or else the only repeating text column."""
    names = [name.casefold() for name in frame]
    # If there is a column x, then y is a coordinate.
    names = ["" if name == "y" and "x" in names else name for name in names]
    tiers = [frame.columns[np.isin(names, tier)].tolist() for tier in _LABEL_NAMES]
    text_columns = frame.select_dtypes(exclude="number").items()
    tiers.append([name for name, cells in text_columns if cells.dropna().duplicated().any()])
    candidates: list[str] = next(filter(None, tiers), [])
    if len(candidates) != 1:
        listing = format_list(candidates or frame)
        raise ValueError(f"name the label column with `label`. It may be one of {listing}")
    return candidates[0]


def merge_label_spellings(labels: pd.Series, report: ReportFunction) -> pd.Series:
    """Replace each label by the most frequent spelling of its class.

    Args:
        labels: One column, which may have missing values.
        report: Called with a message for each merged capitalization, such as gentoo and Gentoo.
    """
    if pd.api.types.is_numeric_dtype(labels):
        return labels
    labels, is_present = labels.copy(), labels.notna()
    indices, classes = factorize_labels(labels[is_present])
    variants = _find_case_variants(classes[np.argsort(-np.bincount(indices), kind="stable")])
    for variant, spelling in variants.items():
        report(f"Read the label {variant!r} as {spelling!r}")
    labels[is_present] = np.array([variants.get(name, name) for name in classes], object)[indices]
    return labels


def align_labels(labels: pd.Series, known_labels: pd.Series) -> pd.Series:
    """Convert another file's `labels` to the spelling and type of `known_labels`.

    Labels of new classes and missing values are retained.
    """
    present, classes = labels.dropna(), known_labels.dropna().unique().tolist()
    indices, spellings = factorize_labels(present)
    variants = _find_case_variants([*classes, *spellings])
    convert = str if isinstance(classes[0], str) else normalize_label
    aligned = [
        classes[index] if index >= 0 else convert(variants.get(spelling, spelling))
        for spelling, index in zip(spellings, match_labels(spellings, classes), strict=True)
    ]
    # A missing value would convert integers to floats.
    values = pd.Series(aligned, dtype=object if labels.hasnans else None).iloc[indices]
    return values.set_axis(present.index).reindex(labels.index)


def _find_case_variants(labels: Iterable[Any]) -> dict[str, str]:
    """Map each capitalization of a word to the first one in `labels`.

    Case stays significant in codes: labels of under three letters, or with a spelling such as AaBb.
    """
    spellings_by_word, variants = defaultdict(list), dict[str, str]()
    for label in dict.fromkeys(labels):
        if isinstance(label, str) and len(label) > 2:
            spellings_by_word[fold_case(label)].append(label)
    for spellings in spellings_by_word.values():
        if all(x in (x.lower(), x.upper(), x.capitalize(), x.title()) for x in spellings):
            variants |= dict.fromkeys(spellings[1:], spellings[0])
    return variants
