"""Parse the numbers in a table's cells, with either decimal mark and any thousands separator."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import Any, Literal

import numpy as np
import pandas as pd

DecimalMark = Literal[".", ","]

MISSING_MARKERS = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"]
# These mark a missing value in a numeric column, but are valid categories in a text column.
_NUMERIC_MISSING_MARKERS = ["?", "-", "–", "—", ".", "None", "none", "na"]
# The thousands separators that are valid with each decimal mark.
_THOUSANDS_PATTERNS: dict[DecimalMark, str] = {".": "[,'’ \xa0\u202f]", ",": "[.'’ \xa0\u202f]"}
_NUMBER_PATTERNS = {
    mark: rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
    r"(?:[eE][-+]?\d+)?"
    for mark, thousands in _THOUSANDS_PATTERNS.items()
}
# A number with a short unit or a currency symbol, which is a malformed number, not a category.
_NUMBER_WITH_UNIT_PATTERN = r"[^\w]{0,3}\d[\d.,' ]*(?:[eE][-+]?\d+)?\s?[^\d]{0,3}"
# Up to this many distinct values with units, such as "64 GB", are read as categories.
_MAX_UNIT_CATEGORIES = 10
# More cells would take longer to scan, and rarely change the detected decimal mark.
_MAX_SCANNED_CELLS = 1000


def fold_case(name: object) -> str:
    """Return the key for comparing `name` in any letter case and Unicode form."""
    return unicodedata.normalize("NFC", str(name)).strip().casefold()


def detect_decimal_mark(
    cells: Iterable[str], separator: str, decimal: Any, default: DecimalMark | None
) -> DecimalMark:
    """Return `decimal`, or if it is "auto", the mark under which most `cells` parse as numbers.

    Args:
        cells: The text of a table's cells.
        separator: The table's column separator.
        decimal: The requested mark, or "auto".
        default: The result if the only evidence is ambiguous, as 1,234 is.

    Raises:
        ValueError: The evidence is ambiguous and `default` is None.
    """
    if decimal != "auto":
        return decimal
    match_counts, ambiguous = dict.fromkeys(_NUMBER_PATTERNS, 0), None
    for index, cell in enumerate(cell.strip() for cell in cells if "." in cell or "," in cell):
        if not re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", cell):
            for mark, pattern in _NUMBER_PATTERNS.items():
                match_counts[mark] += bool(re.fullmatch(pattern, cell))
        elif "," in cell or separator != ",":
            ambiguous = ambiguous or cell
        if index > _MAX_SCANNED_CELLS and any(match_counts.values()):
            break
    if any(match_counts.values()) or not ambiguous:
        return "," if match_counts[","] > match_counts["."] else "."
    if default is None:
        problem = f"the mark in {ambiguous} may separate decimals or thousands"
        raise ValueError(f"{problem}. Pass `decimal` . or `decimal` ,")
    return default


def convert_cells(frame: pd.DataFrame, mark: DecimalMark, text: Collection[str]) -> pd.DataFrame:
    """Convert each column of `frame`, in place, to numbers if all its cells parse under `mark`.

    The other columns, and those named in `text`, become stripped text. A missing cell is NaN.
    """
    text = set(map(fold_case, text))
    for index, (name, dtype) in enumerate(frame.dtypes.items()):
        if (is_text := fold_case(name) in text) or dtype.kind not in "iuf":
            texts = frame.iloc[:, index].dropna().astype(str).str.strip()
            texts = texts[~texts.isin(MISSING_MARKERS)]
            texts = texts.str.removesuffix(".0") if dtype.kind == "f" else texts
            cells = texts if is_text else parse_numbers(texts, mark)
            frame.isetitem(index, cells.reindex(frame.index))
    return frame


def parse_numbers(cells: pd.Series, mark: DecimalMark) -> pd.Series:
    """Return the non-missing `cells` as floats if all parse under `mark`, or else `cells`."""
    texts = _drop_missing(cells).str.replace("−", "-")
    if not texts.str.fullmatch(_NUMBER_PATTERNS[mark]).all():
        return cells
    digits = texts.str.replace(_THOUSANDS_PATTERNS[mark], "", regex=True)
    return digits.str.replace(mark, ".").astype(float)


def find_malformed_numbers(cells: pd.Series) -> pd.Series:
    """Return the `cells` that do not parse, if the column is mostly numeric, or else no cells."""
    texts = _drop_missing(cells)
    is_number = max(map(texts.str.fullmatch, _NUMBER_PATTERNS.values()), key=np.sum)
    has_units = texts.str.fullmatch(_NUMBER_WITH_UNIT_PATTERN).mean() > 0.5
    if not (is_number.mean() > 0.9 or (has_units and texts.nunique() > _MAX_UNIT_CATEGORIES)):
        return texts[:0]
    # If every cell parses under one decimal mark, the other columns use the other mark.
    return texts[texts.str.contains("[.,]") if is_number.all() else ~is_number]


def _drop_missing(cells: pd.Series) -> pd.Series:
    return cells[~cells.isin(_NUMERIC_MISSING_MARKERS)].dropna()
