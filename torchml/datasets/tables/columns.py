"""Select a table's feature columns, and encode them as a matrix."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from torchml.checks.labels import factorize_labels, match_labels
from torchml.datasets.tables.cells import DecimalMark, find_malformed_numbers, fold_case

# Receives one line of text for each decision that the user should know about.
ReportFunction = Callable[[str], object]

# Each category adds a one-hot column, and a column with more of them is probably free text.
_MAX_CATEGORIES = 100
_ID_NAME_PATTERN = re.compile(
    r"(?i:(.*[\W_])?(id|uuid)|id[\W_].*|unnamed: 0|row[\W_]?(id|names?)"
    r"|(sample|row|record|serial|case)[\W_]?(number|no\.?|nr\.?))|.*[a-z]I[Dd]"
)
_DATE_PATTERN = re.compile(r"(?:\d{1,4}([-/.])\d{1,2}\1\d{1,4}|\d\d?:\d\d)(?:[ T:].*)?")
# These may also name measurements, so they mark an identifier only if all values are distinct.
_COUNTER_NAME_PATTERN = re.compile(r"(?i)index|idx|row|#|no\.?|nr\.?")


@dataclass(frozen=True)
class Columns:
    """The feature columns of a table, with median imputation and one-hot encoding.

    Attributes:
        medians: For each numeric column, the value that replaces a missing one.
        categories: For each text column, the values that each get a one-hot column.
        decimal: The training file's decimal mark, which applies to an ambiguous new file.
        case_sensitive: Whether `AA` and `aa` are different categories, as they are in the result
            of `chosen`. If not, `categories` must be case-folded.

    Examples:
        >>> frame = pd.DataFrame({"mass": [1.5, None, 2.5, 2.0], "genotype": ["AA", "aa"] * 2})
        >>> columns = Columns.chosen(frame, keep=[], report=print)
        Read column 'genotype' as categories: 'AA', 'aa'
        >>> columns.encode(frame[:2], report=print).tolist()
        Filled 1 missing values of 'mass' with its median, 2
        [[1.5, 1.0, 0.0], [2.0, 0.0, 1.0]]
    """

    medians: dict[str, float]
    categories: dict[str, list[str]]
    decimal: DecimalMark | None = None
    case_sensitive: bool = False

    @classmethod
    def chosen(
        cls, frame: pd.DataFrame, keep: list[str], report: ReportFunction, decimal: Any = None
    ) -> Self:
        """Fit `Columns` to all the columns of `frame` except identifiers, dates and free text.

        Args:
            frame: The table, without its label and group columns.
            keep: Columns to select even if they look like identifiers, dates or free text.
            report: Called with a message for each excluded or categorical column.
            decimal: The file's decimal mark, "." or ",".
        """
        medians, categories = {}, {}
        for name in frame:
            cells = frame[find_column(frame, name)]
            if cells.isna().all():
                report(f"Left out column {name!r}, which is empty")
            elif name not in keep and (reason := _get_exclusion_reason(cells)):
                report(f"Left out column {name!r}, which {reason}. `keep` would use it")
            elif is_numeric_dtype(cells):
                medians[name] = float(cells.median())
            else:
                if name not in keep:
                    hint = ", or read the column as categories with `keep`"
                    _raise_for_malformed_numbers(find_malformed_numbers(cells), hint)
                categories[name] = factorize_labels(cells.dropna().astype(str))[1].tolist()
                report(f"Read column {name!r} as categories: {format_list(categories[name])}")
        if not (medians or categories):
            raise ValueError("the table has no column to use as a feature")
        return cls(medians, categories, decimal, case_sensitive=True)

    def encode(self, frame: pd.DataFrame, report: ReportFunction) -> np.ndarray:
        """Encode a table as a feature matrix.

        Args:
            frame: The table. Columns are matched by name, and additional ones are ignored.
            report: Called with a message for each column with missing values or new categories.

        Returns:
            The numeric columns followed by the one-hot columns, of shape (n_rows, n_features).
        """
        numeric_frame = frame[[find_column(frame, name) for name in self.medians]]
        for name in numeric_frame.select_dtypes(exclude=["number", "bool"]):
            cells = numeric_frame[name].dropna()
            is_malformed = pd.to_numeric(cells.astype(str), errors="coerce").isna()
            _raise_for_malformed_numbers(cells[is_malformed])
        values = numeric_frame.to_numpy(float, na_value=np.nan, copy=True)
        for row_index, column_index in np.argwhere(np.isinf(values))[:1]:
            _raise_for_malformed_numbers(numeric_frame.iloc[[row_index], column_index])
        for (name, median), column in zip(self.medians.items(), values.T, strict=True):
            if count := (is_missing := np.isnan(column)).sum():
                column[is_missing] = median
                report(f"Filled {count} missing values of {name!r} with its median, {median:g}")
        blocks = [values]
        for name, categories in self.categories.items():
            texts = frame[find_column(frame, name)].astype("string")
            if self.case_sensitive:
                indices = match_labels(texts, categories)
            else:
                folded = texts.str.normalize("NFKC").str.strip().str.casefold()
                indices = pd.Index(categories).get_indexer(folded)
            if count := (indices < 0).sum():
                report(f"Gave no category to {count} missing or new values of {name!r}")
            blocks.append(indices[:, None] == np.arange(len(categories)))
        return np.hstack(blocks) if self.categories else values


def find_column(frame: pd.DataFrame, name: str) -> str:
    """Return the one column of `frame` called `name`, exactly or else by `fold_case`."""
    if name in frame and frame.columns.is_unique:
        return name
    matches = [column for column in frame if fold_case(column) == fold_case(name)]
    if not (matches := [column for column in matches if column == name] or matches):
        raise ValueError(f"there is no column {name!r}. The columns are {format_list(frame)}")
    if len(matches) > 1:
        raise ValueError(f"several columns are named {name!r}. Rename one")
    return matches[0]


def format_list(values: Iterable[object]) -> str:
    """Join the reprs of `values` with commas, and elide the middle of over 20."""
    reprs = [repr(value) for value in values]
    return ", ".join(reprs if len(reprs) <= 20 else [*reprs[:15], "…", *reprs[-3:]])


def _get_exclusion_reason(cells: pd.Series) -> str | None:
    is_numeric, n_distinct = is_numeric_dtype(cells), cells.nunique()
    is_unique_integer = is_numeric and n_distinct == len(cells) and (cells % 1 == 0).all()
    # The factor 1.2 allows for rows that were deleted after the table was numbered.
    is_consecutive = is_unique_integer and len(cells) > 20 and np.ptp(cells) < 1.2 * len(cells)
    is_counter = is_unique_integer and _COUNTER_NAME_PATTERN.fullmatch(cells.name)
    if is_consecutive or is_counter or _ID_NAME_PATTERN.fullmatch(cells.name):
        return "looks like an identifier"
    texts = cells.dropna().astype(object)
    if not is_numeric and texts.map(_DATE_PATTERN.fullmatch).notna().mean() > 0.9:
        return "holds dates or times"
    has_high_cardinality = n_distinct > min(_MAX_CATEGORIES, max(2, cells.count() / 2))
    if not is_numeric and has_high_cardinality and find_malformed_numbers(cells).empty:
        return f"is text with {n_distinct:,} different values"
    return None


def _raise_for_malformed_numbers(cells: pd.Series, hint: str = "") -> None:
    for row_number, value in cells.head(1).items():
        problem = f"column {cells.name!r} holds numbers, but row {row_number} has {value!r}"
        raise ValueError(f"{problem}, which is not a finite number. Correct such cells{hint}")
