"""Parse delimited text, detecting its separator, its header and the rows that are not data."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from io import StringIO
from itertools import chain, islice

import numpy as np
import pandas as pd

from torchml.datasets.tables import cells

# The layout is detected on the first rows. More would allow a longer preamble, and be slower.
_SAMPLE_ROWS = 200


def parse_delimited_text(
    content: str, decimal: str, default_decimal: cells.DecimalMark | None, text: Collection[str]
) -> tuple[pd.DataFrame, cells.DecimalMark, list[int]]:
    """Return the attributes of a `Table` for `content`, with the options of `Table.read`.

    Raises:
        ValueError: There is no header, or a data row has the wrong number of cells.
    """
    samples = {}
    for separator in "\t;|,":
        # Under the wrong separator, a long row exceeds csv's field size limit.
        with suppress(csv.Error):
            head = islice(_iterate_rows(content[: 2**23], separator), _SAMPLE_ROWS)
            samples[separator] = [[cell.strip() for cell in row] for row in head]
    separator = max(samples, key=lambda key: _get_modal_row_length(samples[key])[1], default=",")
    n_columns, _ = _get_modal_row_length(rows := samples.get(separator, []))
    if n_columns == 1 and all(" " in row[0] for row in rows if any(row)):
        raise ValueError("no columns were found. Separate them by commas, semicolons or tabs")
    start = _find_header(rows, n_columns) + 1  # The index of the first data row.
    header, body = rows[start - 1], rows[start:]
    # R omits the name of its index column. Alternatively, each data row ends in a separator.
    if len(header) < n_columns:
        has_index_column = any(row[-1] for row in body if len(row) == n_columns)
        header = ["", *header] if has_index_column else [*header, ""]
    if _is_data_row(header, body):
        raise ValueError(f"row {start} holds values. Add a header that names the columns")
    notes = _find_notes(content, separator, start, len(header), n_columns)
    values = chain.from_iterable(islice(_iterate_rows(content, separator), start, None))
    mark = cells.detect_decimal_mark(values, separator, decimal, default_decimal)
    default_names = [f"Unnamed: {index}" for index in range(len(header))]  # As in pandas.
    names = [name or default for name, default in zip(header, default_names, strict=True)]
    # pandas rejects a comma as both the mark and the separator, so `convert_cells` parses those.
    text, is_comma = set(map(cells.fold_case, text)), mark == separator
    frame = pd.read_csv(
        StringIO(content, newline=None),
        sep=separator,
        names=range(len(names)),
        index_col=False,
        skiprows=start,
        skip_blank_lines=False,
        skipinitialspace=True,
        decimal="." if is_comma else mark,
        keep_default_na=False,
        na_values=cells.MISSING_MARKERS,
        dtype={i: str for i, name in enumerate(names) if is_comma or cells.fold_case(name) in text},
        low_memory=False,
    )
    frame.index, frame.columns = frame.index + start + 1, names
    if (frame := cells.convert_cells(frame.drop(index=notes), mark, text).dropna(how="all")).empty:
        raise ValueError("there are no rows under the header")
    keep_mask = frame.notna().any().to_numpy() | (frame.columns != default_names)
    return frame.loc[:, keep_mask], mark, notes


def _iterate_rows(content: str, separator: str, strict: bool = False) -> Iterator[list[str]]:
    lines = StringIO(content, newline=None)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _get_modal_row_length(rows: list[list[str]]) -> tuple[int, int]:
    """Return the most frequent row length above 1 and its number of rows, or else (1, 0)."""
    lengths = Counter(len(row) for row in reversed(rows) if len(row) > 1 and any(row))
    return next(iter(lengths.most_common(1)), (1, 0))


def _find_header(rows: list[list[str]], n_columns: int) -> int:
    """Return the index of the first row that has about `n_columns` cells, mostly non-empty."""
    cell_counts = [sum(map(bool, row)) for row in rows]
    threshold = max(min(n_columns - 1, 1), np.median([count for count in cell_counts if count]) / 2)
    full_rows = np.flatnonzero(np.array(cell_counts) > threshold).tolist()
    candidates = [index for index in full_rows if abs(len(rows[index]) - n_columns) <= 1]
    if not candidates:
        raise ValueError("no header was found. The first full row must name the columns")
    # If a row of text precedes the numbers, an irregular row above it is a title.
    is_text = [not _parse_numbers(rows[index]) for index in candidates[:3]]
    is_irregular = len(rows[candidates[0]]) != n_columns or not is_text[0]
    return candidates[1] if is_text[1:] == [True, False] and is_irregular else candidates[0]


def _is_data_row(header: list[str], body: list[list[str]]) -> bool:
    """Return whether `header` is really data. Years, wavelengths and 0, 1, 2 are valid names."""
    numbers, body_numbers = _parse_numbers(header), map(_parse_numbers, body)
    is_consecutive = len(numbers) > 1 and set(np.diff([*numbers.values()])) == {1}
    if len(numbers) < len(header) / 2 or is_consecutive:
        return False
    columns = pd.DataFrame(body_numbers, columns=list(numbers), dtype=float)
    is_in_range = (pd.Series(numbers) - columns.mean()).abs() <= columns.max() - columns.min()
    return is_in_range.mean() > 0.5


def _find_notes(text: str, separator: str, start: int, n_names: int, n_columns: int) -> list[int]:
    """Return the numbers, from 1, of the single-cell rows and trailing short rows after `start`.

    Any other row of the wrong length raises, since its values could be in the wrong columns.
    """
    single_cell_rows, short_rows, number = list[int](), dict[int, int](), start
    rows = islice(enumerate(_iterate_rows(text, separator, strict=True), 1), start, None)
    try:
        for number, row in rows:
            if not any(row):
                continue
            if len(row) == 1 < n_columns:
                single_cell_rows.append(number)
            elif len(row) < n_columns:
                short_rows[number] = len(row)
            elif short_rows or len(row) > n_names:
                number, length = next(iter(short_rows.items()), (number, len(row)))
                raise ValueError(f"row {number} has {length} cells but the header has {n_names}")
    except csv.Error as error:
        raise ValueError(f"a quote from about row {number + 1} is not closed ({error})") from None
    return sorted([*single_cell_rows, *short_rows])


def _parse_numbers(row: list[str]) -> dict[int, float]:
    """Map the index of each numeric cell in `row` to its value."""
    matches = (re.fullmatch(r"[-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?", cell) for cell in row)
    return {i: float(match[0].replace(",", ".")) for i, match in enumerate(matches) if match}
