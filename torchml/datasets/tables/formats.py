"""Read a table file of any supported format into a DataFrame of numeric and text columns."""

import csv
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Literal, Self
from zipfile import BadZipFile, ZipFile, is_zipfile

import chardet
import numpy as np
import pandas as pd

from torchml.datasets.tables.cells import DecimalMark, convert_cells, detect_decimal_mark, fold_case
from torchml.datasets.tables.columns import format_list
from torchml.datasets.tables.delimited import parse_delimited_text
from torchml.private_api.pandas_internals import get_handle

_WORKBOOK_SUFFIXES, _PARQUET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods"), (".parquet", ".pq")
_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "cp1250"
_NON_ASCII_WORD_PATTERN = re.compile(rb"[A-Za-z]{0,30}[\x80-\xff][A-Za-z\x80-\xff]*")
# A file name with an extension of three or four characters.
_FILE_PATTERN = re.compile(r".+\.[A-Za-z]\w{2,3}")
# A two-column sheet with fewer rows is key-value metadata, if another sheet has more columns.
_MIN_TWO_COLUMN_ROWS = 10


@dataclass(frozen=True)
class Table:
    """The cells of a table file.

    Attributes:
        frame: Indexed by the row numbers that a spreadsheet shows. A column is numeric if all of
            its cells are, and otherwise stripped text. A missing cell is NaN.
        decimal: The decimal mark, or None for an `.npz`, whose columns are named by position.
        notes: The numbers of the rows that were skipped as too short, such as a footer.
    """

    frame: pd.DataFrame
    decimal: DecimalMark | None
    notes: list[int]

    @classmethod
    def read(
        cls,
        path: Path,
        decimal: DecimalMark | Literal["auto"] = "auto",
        *,
        default_decimal: DecimalMark | None = None,
        text: Collection[str] = (),
    ) -> Self:
        """Read delimited text, which may be compressed, a workbook, Parquet or an `.npz`.

        Args:
            path: The file, whose suffix determines the format.
            decimal: The decimal mark, or "auto" to detect it.
            default_decimal: The mark to use if detection is ambiguous, in place of raising.
            text: Columns, in any letter case, that stay text even if they parse as numbers.
        """
        if not (path.is_file() or is_partitioned_parquet(path)):
            raise FileNotFoundError(f"{path} does not exist")
        if (suffix := path.suffix.lower()) == ".npz":
            return cls(_read_npz(path), None, [])
        if suffix in _PARQUET_SUFFIXES:
            return cls(_read_parquet(path, set(map(fold_case, text))), ".", [])
        sheet = _read_sheet(path) if suffix in _WORKBOOK_SUFFIXES else None
        content = read_text_file(path) if sheet is None else ""
        try:
            if sheet is not None:
                # Only the numbers that are stored as text have a decimal mark.
                texts = (cell for cell in sheet.to_numpy().flat if isinstance(cell, str))
                decimal = detect_decimal_mark(texts, "\t", decimal, default_decimal)
                content = _convert_sheet_to_text(sheet, decimal)
            return cls(*parse_delimited_text(content, decimal, default_decimal, text))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def is_partitioned_parquet(path: Path) -> bool:
    """Return whether `path` is a directory of Parquet partitions, as Spark writes them."""
    return path.suffix.lower() in _PARQUET_SUFFIXES and path.is_dir()


def read_text_file(path: Path) -> str:
    """Return the text of the file at `path`, decompressed and in its detected encoding."""
    with _wrap_read_errors(path):
        data = _read_decompressed_bytes(path)
    # Only non-ASCII words identify the code page, and a table's digits would dominate the sample.
    words = {} if data.isascii() else dict.fromkeys(_NON_ASCII_WORD_PATTERN.findall(data))
    sample = data if b"\0" in data else b" ".join([*words, b""])
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"]
    try:
        return data.decode(encoding or "ascii")
    except UnicodeError:
        raise ValueError(f"{path} is not a text table. Save it as CSV in UTF-8") from None


def _read_decompressed_bytes(path: Path) -> bytes:
    if path.suffix.lower() != ".zip":
        with get_handle(path, "rb", compression="infer", is_text=False) as handles:
            return handles.handle.read()
    with ZipFile(path) as archive:
        # Skip directories, and the hidden files that macOS adds.
        names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)\.[^/]*$", name)]
        if len(names) != 1:
            raise ValueError(f"it must hold one file, but has {len(names)}")
        return archive.read(names[0])


def _read_parquet(path: Path, text: set[str]) -> pd.DataFrame:
    """Read a Parquet file or directory, with a named index as ordinary columns."""
    with _wrap_read_errors(path):
        # Nullable dtypes keep integers above 2⁵³ exact in a column with missing values.
        frame = pd.read_parquet(path, dtype_backend="numpy_nullable")
    frame = frame.reset_index(drop=not any(frame.index.names)).rename(columns=str)
    numeric = [name for name, dtype in frame.dtypes.items() if dtype.kind in "iuf"]
    frame = frame.astype({name: float for name in numeric if fold_case(name) not in text})
    return convert_cells(frame, ".", text).dropna(how="all")


def _read_sheet(path: Path) -> pd.DataFrame:
    """Return the cells of the one visible sheet that holds a table, with "" for an empty cell.

    Raises:
        ValueError: The workbook at `path` has no such sheet, or several.
    """
    with _wrap_read_errors(path), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # It warns about unsupported styles.
        if path.suffix.lower() != ".xls" and not is_zipfile(path):
            raise ValueError("it is damaged, or is text that should be named .csv")
        with pd.ExcelFile(path) as workbook:
            names = workbook.sheet_names
            if workbook.engine == "openpyxl":
                names = [name for name in names if workbook.book[name].sheet_state == "visible"]
            sheets = pd.read_excel(
                workbook, names, header=None, dtype=object, keep_default_na=False
            )
    sheets = {name: cells.where(cells.notna(), "") for name, cells in sheets.items()}
    lengths = {name: cells.ne("").sum(axis=1) for name, cells in sheets.items()}
    min_length = 2 if any((x > 1).any() for x in lengths.values()) else 1
    row_counts = {name: n for name in sheets if (n := (lengths[name] >= min_length).sum()) > 1}
    is_wide = {name: lengths[name].max() > 2 for name in row_counts}
    min_rows = _MIN_TWO_COLUMN_ROWS if any(is_wide.values()) else 0
    names = [name for name, count in row_counts.items() if is_wide[name] or count >= min_rows]
    if not names:
        raise ValueError(f"{path} has no visible sheet with a header and rows under it")
    if len(names) > 1:
        problem = f"{path} has several sheets that could be the table: {format_list(names)}"
        raise ValueError(f"{problem}. Hide the others in an .xlsx, or save the table separately")
    return sheets[names[0]].loc[:, lambda cells: cells.ne("").any()]


def _convert_sheet_to_text(cells: pd.DataFrame, mark: DecimalMark) -> str:
    """Return a sheet's `cells` as tab-separated text, with floats written with `mark`."""
    writer = csv.writer(buffer := StringIO(), delimiter="\t", lineterminator="\n")
    for row in cells.itertuples(index=False):
        texts = [repr(x).replace(".", mark) if type(x) is float else str(x) for x in row]
        non_empty = [text for text in texts if text.strip()]
        # A row with a single cell is a title or a note, as it is in a text file.
        texts = non_empty if len(non_empty) == 1 and len(texts) > 2 else texts
        # Line breaks and repeated spaces are only formatting, except in a file name.
        writer.writerow(x if _FILE_PATTERN.fullmatch(x) else " ".join(x.split()) for x in texts)
    return buffer.getvalue()


def _read_npz(path: Path) -> pd.DataFrame:
    """Return the features as columns "0", "1", …, and any labels as "label" or "label0", …."""
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            names = {name.lower(): name for name in arrays.files}
            features, labels = (
                next((arrays[names[key]] for key in keys if key in names), None)
                for keys in (("x", "features", "embeddings"), ("y", "labels", "label"))
            )
    except (BadZipFile, EOFError, TypeError, ValueError) as error:
        problem = f"{path} is not an .npz of plain arrays ({error})"
        raise ValueError(f"{problem}. Save text with .astype(str)") from None
    is_numeric = features is not None and features.dtype.kind in "biuf"
    if features is None or not is_numeric or features.ndim != 2 or not features.size:
        shape = "" if features is None else f", and X is {features.shape}"
        problem = f"{path} must hold numbers X of shape (n_samples, n_features), and labels y"
        raise ValueError(f"{problem}. It has {', '.join(names.values())}{shape}")
    values = features.astype(np.promote_types(features.dtype, np.float32), copy=False)
    frame = pd.DataFrame(values, columns=list(map(str, range(values.shape[1]))), copy=False)
    if labels is None:
        return frame
    if labels.shape[:1] != (len(frame),) or labels.ndim > 2 or not labels.size:
        raise ValueError(f"{path}: y has shape {labels.shape}, but needs one label for each row")
    columns = (labels.astype(str) if labels.dtype.kind == "S" else labels).reshape(len(frame), -1).T
    suffixes = [""] if len(columns) == 1 else range(len(columns))
    return frame.assign(**{f"label{i}": y for i, y in zip(suffixes, columns, strict=True)})


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # Each format's library raises different types for a damaged file.
        raise ValueError(f"{path} cannot be read as {path.suffix or 'a table'}: {error}") from None
