"""Read a training table, with a test set and a gallery in the same encoding."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from torchml.checks.labels import normalize_group
from torchml.datasets.splits import untested_rows
from torchml.datasets.tables.cells import DecimalMark, fold_case
from torchml.datasets.tables.columns import Columns, ReportFunction, find_column, format_list
from torchml.datasets.tables.formats import Table
from torchml.datasets.tables.labels import align_labels, read_label_columns, read_matching_table
from torchml.datasets.tables.targets import Targets
from torchml.storage.pickles import migrate_attributes


@migrate_attributes(width="n_file_columns")
@dataclass(frozen=True)
class EncodedTable:
    """The labeled rows of one table file.

    Attributes:
        rows: The encoded features, of shape (n_rows, n_features).
        labels: Shape (n_rows,).
        ids: The row numbers in the file, of shape (n_rows,).
        n_file_columns: The number of non-label columns, by which `.npz` files are matched.
        groups: Normalized group names of shape (n_rows,), or None without a group column.
    """

    rows: np.ndarray
    labels: np.ndarray
    ids: np.ndarray
    n_file_columns: int
    groups: np.ndarray | None = None


class TableSplit(NamedTuple):
    """The result of `read_tables`.

    Each split has the features `rows` of shape (n_rows, n_features), and `labels`, `ids` (the row
    numbers in the file) and optional `groups`, each of shape (n_rows,).

    Attributes:
        columns: The feature columns and their encoding.
        targets: The continuous or multiple label columns, or None for one column of classes.
        train: The training split, without the test set's rows and groups.
        test: The test split, or None.
        gallery: The gallery split, or None.
    """

    columns: Columns
    targets: Targets | None
    train: EncodedTable
    test: EncodedTable | None
    gallery: EncodedTable | None


def read_tables(
    path: str | Path,
    *,
    label: str | list[str] | None = None,
    ignore: Collection[str] = (),
    keep: Collection[str] = (),
    group: str | None = None,
    test: str | Path | None = None,
    gallery: str | Path | None = None,
    decimal: DecimalMark | Literal["auto"] = "auto",
    report: ReportFunction = print,
) -> TableSplit:
    """Read a labeled table as a feature matrix. Rows without a label, or with -100, are dropped.

    Args:
        path: Delimited text, which may be compressed, a workbook, Parquet or an `.npz`.
        label: The label column or columns. By default, one is detected by its name.
        ignore: Columns to exclude.
        keep: Columns to use even if they look like identifiers or free text. A label column among
            them holds classes, even if it looks continuous.
        group: A column whose rows must stay on one side of a split. It is not a feature.
        test: A test table, whose rows and groups are excluded from the training split.
        gallery: A table of the rows to search.
        decimal: The decimal mark, or "auto" to detect it.
        report: Called with a message for each decision about a column or a row.

    Returns:
        The encoding and the encoded splits.
    """
    # The group column is not a feature in any case, and must stay in the table.
    ignore = [name for name in ignore if fold_case(name) != fold_case(group or "")]
    text = [group] if group else []
    table, labels = read_label_columns(Path(path), label, report, decimal, ignore, text=text)
    header, names = pd.DataFrame(columns=[*table.frame, *labels]), list(labels)
    keep, n_columns = [find_column(header, n) for n in keep], table.frame.shape[1] + len(ignore)
    if group and (group := find_column(header, group)) in names:
        raise ValueError(f"column {group!r} holds the labels, so it cannot be the `group` too")
    if targets := Targets.found(labels, table, keep):
        table, packed_labels = targets.labelled(table, labels, report)
        kind = "a continuous target" if targets.continuous else "labels"
        report(f"Learning from {kind} in {format_list(names)}")
    else:
        labels = labels.astype(str) if names[0] in keep else labels
        counts = (packed_labels := labels[names[0]]).value_counts().items()
        report(f"The labels are in column {names[0]!r}: {format_list(counts)}")
    columns = Columns.chosen(table.frame.drop(columns=group or []), keep, report, table.decimal)
    options: Any = {"default_decimal": columns.decimal, "text": [*columns.categories, *text]}

    def encode_split(table: Table, packed_labels: pd.Series) -> EncodedTable:
        frame, groups = table.frame, None
        if group and fold_case(group) in map(fold_case, frame):
            if (cells := frame[find_column(frame, group)]).hasnans:
                raise ValueError(f"column {group!r} has no group in row {cells.isna().idxmax()}")
            groups = np.array([str(normalize_group(cell)) for cell in cells], dtype=object)
        features = columns.encode(frame, report)
        return EncodedTable(
            features, packed_labels.to_numpy(), frame.index.to_numpy(), n_columns, groups
        )

    def read_split(path: Path) -> EncodedTable:
        table, frame = read_matching_table(path, names, report, decimal, **options)
        if table.decimal is None and table.frame.shape[1] != n_columns:
            raise ValueError(f"{path} must have {n_columns} columns, not {table.frame.shape[1]}")
        if not (targets and targets.continuous):
            # A class that is new to the training set gets one spelling in the other splits too.
            reference = pd.concat(known_labels)
            known_labels.append(frame := frame.apply(lambda x: align_labels(x, reference[x.name])))
        if targets:
            table, packed_labels = targets.labelled(table, frame, report)
        elif not (packed_labels := frame[names[0]]).isin(train.labels).any():
            new_classes = format_list(packed_labels.unique().tolist())
            report(f"{path} has none of the training classes, but {new_classes}")
        try:
            return encode_split(table, packed_labels)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    train, known_labels = encode_split(table, packed_labels), [labels]
    gallery_split, test_split = (read_split(Path(x)) if x else None for x in (gallery, test))
    train = _exclude_test_rows(train, test_split, report) if test_split else train
    return TableSplit(columns, targets, train, test_split, gallery_split)


def _exclude_test_rows(train: EncodedTable, test: EncodedTable, report: Any) -> EncodedTable:
    """Drop the duplicates of `test`'s rows and the members of its groups, and `report` them."""
    mask = untested_rows(train.rows, test.rows, train.groups, test.groups)
    if len(set(train.labels[mask])) < 2:
        raise ValueError("the test set holds nearly all of the training rows, or their groups")
    if train.groups is not None and test.groups is None:
        report("The test set has no `group` column, so its groups are assumed to be new")
    if ids := format_list(train.ids[~mask].tolist()):
        report(f"Left out the training rows that are in the test set too, or share a group: {ids}")
    arrays = {name: x[mask] for name, x in vars(train).items() if isinstance(x, np.ndarray)}
    return replace(train, **arrays)
