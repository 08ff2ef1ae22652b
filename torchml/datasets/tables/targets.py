"""Continuous targets and multiple label columns."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from torchml.checks.continuous import MAX_DISCRETE_VALUES
from torchml.checks.labels import is_unlabeled, require_classes
from torchml.datasets.tables.cells import DecimalMark, find_malformed_numbers, parse_numbers
from torchml.datasets.tables.columns import ReportFunction
from torchml.datasets.tables.formats import Table
from torchml.datasets.tables.labels import read_matching_table


@dataclass(frozen=True)
class Targets:
    """Continuous targets, or several columns of classes.

    A gallery needs one label per row, so targets are packed: a single continuous target as its
    number, and several targets as a JSON list.

    Attributes:
        names: The label columns.
        continuous: Whether they hold regression targets, and not class labels.
    """

    names: list[str]
    continuous: bool

    @classmethod
    def found(cls, labels: pd.DataFrame, table: Table, keep: list[str]) -> Self | None:
        """Create `Targets` by detecting the label type, or return None for one class column.

        Args:
            labels: The label columns.
            table: The other columns, with the same index.
            keep: Columns that hold classes even if they look continuous.
        """
        numeric = table.frame.select_dtypes("number").replace([-np.inf, np.inf], np.nan)
        features = numeric.fillna(numeric.median()).fillna(0) if numeric.size else None
        continuous = [n for n in labels if _is_continuous(labels[n], features, table.decimal, keep)]
        if len(classes := labels.columns.drop(continuous)) and continuous:
            raise ValueError(
                f"column {continuous[0]!r} holds measurements but {classes[0]!r} holds classes. "
                "Name columns of one kind, or read the first as classes with `keep`"
            )
        return None if len(classes) == 1 else cls(list(labels), bool(continuous))

    def read(
        self, path: Path, report: ReportFunction, decimal: Any, **options: Any
    ) -> tuple[Table, pd.Series]:
        """Read another file with the same label columns, and return the result of `labelled`.

        Args:
            path: The file.
            report: Called with a message for dropped rows.
            decimal: The decimal mark, or "auto" to detect it.
            **options: Passed to `Table.read`.
        """
        table, labels = read_matching_table(path, self.names, report, decimal, **options)
        return self.labelled(table, labels, report)

    def labelled(
        self, table: Table, labels: pd.DataFrame, report: ReportFunction
    ) -> tuple[Table, pd.Series]:
        """Drop the rows that lack a continuous target, and pack the labels.

        Args:
            table: The feature columns.
            labels: The label columns, with the same index.
            report: Called with a message if rows are dropped.

        Returns:
            The remaining rows, and one packed label for each.
        """
        if self.continuous:
            labels = labels.apply(_parse_targets, decimal=table.decimal)
            if (drop_mask := labels.apply(is_unlabeled).any(axis=1)).any():
                report(f"Left out {drop_mask.sum():,} rows that lack a target")
                table, labels = replace(table, frame=table.frame[~drop_mask]), labels[~drop_mask]
            if labels.shape[1] == 1:
                return table, labels.iloc[:, 0]
        records = labels.astype(object).where(labels.notna(), None).to_numpy().tolist()
        packed = [json.dumps(record, ensure_ascii=False) for record in records]
        return table, pd.Series(packed, labels.index)

    def unpacked(self, labels: np.ndarray) -> pd.DataFrame:
        """Convert packed `labels` of shape (n_rows,) to a DataFrame with a column per target."""
        records = labels if len(self.names) == 1 else json.loads(f"[{','.join(labels)}]")
        return pd.DataFrame(records, columns=self.names, dtype=float if self.continuous else object)


def _parse_targets(cells: pd.Series, decimal: DecimalMark | None) -> pd.Series:
    numbers = parse_numbers(cells, decimal).reindex(cells.index) if decimal else cells
    values = pd.to_numeric(numbers, errors="coerce").astype(float)
    if (is_invalid := numbers.notna() & ~np.isfinite(values)).any():
        row = next(iter(find_malformed_numbers(cells.astype(str)).index), is_invalid.idxmax())
        raise ValueError(
            f"column {cells.name!r} holds measurements, but row {row} has {cells[row]!r}, which "
            "is not a finite number. Correct such cells, or read the column as classes with `keep`"
        )
    return values


def _is_continuous(labels: pd.Series, features: Any, decimal: Any, keep: list[str]) -> bool:
    """Return whether `labels` are measurements, and raise if they are not classes either.

    Args:
        labels: One label column.
        features: The imputed numeric columns, or None if there are none.
        decimal: The table's decimal mark, or None if `labels` need no parsing.
        keep: As in `Targets.found`.
    """
    labels, description = labels.dropna().infer_objects(), f"column {labels.name!r}"
    if labels.nunique() == 1:
        value = labels.tolist()[0]
        raise ValueError(f"{description} is constant: it has only one class or value, {value!r}")
    if labels.name in keep:
        labels = labels.astype(str)
    elif decimal:
        numbers = parse_numbers(labels, decimal).dropna()
        labels = numbers if numbers.nunique() > 2 else labels
        is_varied = labels.nunique() > max(MAX_DISCRETE_VALUES, len(labels) / 2)
        if not is_numeric_dtype(numbers) and is_varied and len(find_malformed_numbers(labels)):
            return True  # `_parse_targets` then reports the malformed cell.
    class_indices, classes = pd.factorize(labels.to_numpy(), sort=True)
    labeled_features = None if features is None else features.loc[labels.index].to_numpy()
    try:
        require_classes(classes, len(labels), description, labeled_features, class_indices)
    except ValueError:
        if classes.dtype.kind in "iuf":
            return True
        raise
    return False
