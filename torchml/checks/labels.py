"""The identity of a label, a group or a category, and the validation of label arrays.

pandas is imported inside functions, so that `torchml.nn` can use this module without loading it.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable
from enum import Enum
from numbers import Integral, Real
from typing import Any

import numpy as np
from torch import Tensor

from torchml.checks import IGNORE_INDEX as IGNORE_INDEX
from torchml.checks.continuous import is_continuous_target
from torchml.checks.tensors import convert_tensor_to_numpy

# A spreadsheet or a column with a missing value writes the integer 7 as 7.0.
_INTEGER_PATTERN = re.compile(r"(0|-?[1-9][0-9]{0,999})(?:\.0)?")
_PADDED_INTEGER_PATTERN = re.compile(r"([0-9]{1,999})(?:[.,]00?)?")
# -100 as a spreadsheet, a fixed-point format or `numpy.savetxt` writes it.
_IGNORE_INDEX_PATTERN = re.compile(r"[-−]100(\.0+|,00?)?|-1\.0+[eE]\+02")
# The spellings that CSV readers parse as booleans, and then write back as "True" or "False".
_BOOLEAN_TEXTS = "true", "TRUE", "false", "FALSE"


def normalize_label(value: Any) -> Hashable:
    """Return the key that identifies a label or a category.

    Two values are the same if their keys are equal. Integers, integer-valued floats and their
    text forms become an `int`. Other text is stripped and converted to Unicode NFC; its case and
    leading zeros are significant. Booleans and other floats become their text form, and any other
    value is its own key.

    Examples:
        >>> [normalize_label(value) for value in (7, 7.0, "7", "007", "-100", " Aa", "1.10")]
        [7, 7, 7, '007', -100, 'Aa', '1.10']
    """
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", value).strip()
        if text in _BOOLEAN_TEXTS:
            return text.capitalize()
        if _IGNORE_INDEX_PATTERN.fullmatch(text):
            return IGNORE_INDEX
        return int(match[1]) if (match := _INTEGER_PATTERN.fullmatch(text)) else text
    if isinstance(value, bool | np.bool_):
        return str(value)
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, float | np.floating):
        return int(value) if float(value).is_integer() else repr(float(value))
    return value


def normalize_group(value: Any) -> Hashable:
    """Return the key that identifies a group: that of `normalize_label`, without padding zeros.

    Spreadsheets and CSV readers drop leading zeros. Splitting one group in two would leak it into
    the test set, whereas merging two groups is harmless.

    Examples:
        >>> normalize_group("007")
        7
    """
    key = normalize_label(value)
    match = isinstance(key, str) and _PADDED_INTEGER_PATTERN.fullmatch(key)
    return int(match[1]) if match else key


def to_label_array(
    values: Any, n_samples: int | None = None, name: str = "y", reference: str = "X"
) -> np.ndarray:
    """Convert `values` to an array of shape (n_samples,), which may contain missing values.

    Args:
        values: One label of any type per sample, in a tensor, an array, a series or a list.
        n_samples: The required length, or None to accept any.
        name: The argument's name in error messages.
        reference: The name of the argument that has `n_samples` samples.
    """
    import pandas as pd

    if values is None:
        raise ValueError(f"{name} is None. The data must yield (input, label) pairs")
    # NumPy would convert a NaN among text to the string "nan", and tuples to a matrix.
    is_list, nested_types = isinstance(values, list | tuple), (list, np.ndarray, Tensor)
    is_flat = is_list and not any(isinstance(value, nested_types) for value in values)
    labels = to_native_array(pd.Series(values) if is_flat else values)
    if labels.ndim != 1:
        raise ValueError(f"{name} must have one entry per row, not shape {labels.shape}")
    if n_samples is not None and len(labels) != n_samples:
        raise ValueError(f"{name} has {len(labels)} rows but {reference} has {n_samples}")
    return labels


def factorize_labels(
    values: Any, n_samples: int | None = None, name: str = "y", reference: str = "X"
) -> tuple[np.ndarray, np.ndarray]:
    """Factorize values among which -100 has no special meaning.

    The arguments are those of `to_label_array`. A missing value raises a `ValueError`.

    Returns:
        Indices of shape (n_samples,) into the distinct values, and those values in sorted order.
        Values with one `normalize_label` key are merged under their most frequent spelling.
    """
    import pandas as pd

    labels = to_label_array(values, n_samples, name, reference)
    is_sortable = not any(isinstance(label, Enum) for label in labels[:1])
    indices, spellings = pd.factorize(labels, sort=is_sortable)
    if (indices < 0).any():
        raise ValueError(f"{name} is missing in row {indices.argmin()}. Drop or fill in that row")
    if spellings.dtype.kind not in "OSUT":
        return indices, spellings
    keys = [normalize_label(spelling) for spelling in spellings]
    # The most frequent spelling of a key comes last, and overwrites the others.
    order = np.argsort(-np.bincount(indices), kind="stable")[::-1].tolist()
    index_by_key = {keys[index]: index for index in order}
    representatives = np.array([index_by_key[key] for key in keys], dtype=np.intp)
    distinct_indices, merged_indices = np.unique(representatives, return_inverse=True)
    return merged_indices[indices], spellings[distinct_indices]


def encode_labels(
    values: Any, n_samples: int | None = None, name: str = "y", reference: str = "X"
) -> tuple[np.ndarray, np.ndarray]:
    """Encode class labels, of which -100, as a number or as text, means unlabeled.

    The arguments are those of `to_label_array`. A missing value raises a `ValueError`.

    Returns:
        Class indices of shape (n_samples,), which are -100 for unlabeled samples, and the sorted
        classes of shape (n_classes,), without -100.

    Examples:
        >>> class_indices, classes = encode_labels(["b", "7", "-100", 7, "7"])
        >>> class_indices.tolist(), classes.tolist()
        ([1, 0, -100, 0, 0], ['7', 'b'])
    """
    indices, classes = factorize_labels(values, n_samples, name, reference)
    is_class = ~is_unlabeled(classes)
    return np.where(is_class, is_class.cumsum() - 1, IGNORE_INDEX)[indices], classes[is_class]


def encode_groups(
    values: Any, n_samples: int | None = None, name: str = "groups", reference: str = "X"
) -> np.ndarray:
    """Return group indices of shape (n_samples,), equal where `normalize_group` keys are equal.

    The arguments are those of `to_label_array`. A missing value raises a `ValueError`.
    """
    indices, groups = factorize_labels(values, n_samples, name, reference)
    if groups.dtype.kind in "biuf":
        return indices
    index_by_key: dict[Hashable, int] = {}
    merged = [index_by_key.setdefault(normalize_group(key), len(index_by_key)) for key in groups]
    return np.array(merged, dtype=np.intp)[indices]


def is_unlabeled(values: Any) -> np.ndarray:
    """Return a mask of shape (n,) of the `values` that are -100 in any spelling, None or NaN."""
    import pandas as pd

    indices, distinct_values = pd.factorize(to_label_array(values))
    if distinct_values.dtype.kind in "biuf":
        is_marker = distinct_values == IGNORE_INDEX
    else:
        is_marker = [normalize_label(value) == IGNORE_INDEX for value in distinct_values]
    return np.append(is_marker, True).astype(bool)[indices]  # A missing value has index -1.


def match_labels(values: Any, classes: Any) -> np.ndarray:
    """Look up `values` of shape (n,) in `classes` of shape (n_classes,) from another source.

    A value matches the class with its `normalize_label` key. If there is none, it matches the class
    that differs only in leading zeros, which one of the two sources may have dropped.

    Returns:
        Indices of shape (n,) into `classes`, with -1 for a missing or unknown value.

    Raises:
        ValueError: A value matches several classes that differ only in leading zeros.

    Examples:
        >>> match_labels([7, "b", "B"], ["007", "b"]).tolist()
        [0, 1, -1]
    """
    import pandas as pd

    classes = to_label_array(classes)
    # A model saved before labels were normalized may have several classes with one key.
    index_by_label = {normalize_label(label): index for index, label in enumerate(classes)}
    index_by_label |= {label: index for index, label in enumerate(classes)}
    indices_by_group = defaultdict(list)
    for index, label in enumerate(classes):
        indices_by_group[normalize_group(label)].append(index)

    def find_class(value: Any) -> int:
        for key in (value, normalize_label(value)):
            if key in index_by_label:
                return index_by_label[key]
        candidates = indices_by_group.get(normalize_group(value), [-1])
        if len(candidates) > 1:
            problem = f"{value} matches each of {classes[candidates].tolist()}"
            raise ValueError(f"{problem}, which differ only in leading zeros. Pass it as text")
        return candidates[0]

    indices, distinct_values = pd.factorize(to_label_array(values))
    return np.array([*map(find_class, distinct_values), -1], dtype=np.intp)[indices]


def compare_labels(predictions: Any, labels: Any, classes: Any) -> np.ndarray:
    """Return a mask of shape (n,) of the `predictions` that name the same class as `labels`.

    Both are looked up in the distinct `classes` by `match_labels`, so unknown labels give False.
    """
    keys = np.fromiter([*map(normalize_label, to_label_array(classes)), None], dtype=object)
    label_indices = match_labels(labels, classes)
    return (label_indices >= 0) & (keys[label_indices] == keys[match_labels(predictions, classes)])


def to_native_array(values: Any) -> np.ndarray:
    """Convert `values` to a native-endian array, without rounding nullable integers to floats."""
    import pandas as pd

    is_extension = isinstance(getattr(values, "dtype", None), pd.api.extensions.ExtensionDtype)
    is_nullable = is_extension and pd.isna(values).any()
    array = np.asarray(values.astype(object) if is_nullable else convert_tensor_to_numpy(values))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def require_classes(
    classes: np.ndarray, n_samples: int, name: str, features: Any = None, class_indices: Any = None
) -> None:
    """Raise a `ValueError` unless the labels form at least two classes and one positive pair.

    Args:
        classes: The sorted distinct labels, of shape (n_classes,).
        n_samples: The number of labeled samples.
        name: The labels' name in error messages.
        features: Shape (n_samples, n_features). With `class_indices`, they are used to reject a
            continuous target of integers or rounded numbers.
        class_indices: Each sample's index into `classes`.
    """
    if not len(classes):
        raise ValueError(f"{name} has no labeled sample. The label {IGNORE_INDEX} means unlabeled")
    if len(classes) == 1:
        raise ValueError(f"{name} has only one class, {classes.item()!r}, but needs two or more")
    if len(classes) == n_samples:
        raise ValueError(
            f"no two of the {n_samples} rows share a label, so there is no positive pair. "
            f"The values of {name} must be classes, and not identifiers or a continuous target"
        )
    values = np.array(classes.tolist()) if isinstance(classes[0], Real) else classes
    if is_continuous_target(values, n_samples, features, class_indices):
        raise ValueError(
            f"{name} looks like a continuous target, with {len(values):,} values from "
            f"{values[0]:g} to {values[-1]:g}, but must hold classes. Use MLKR, or if the values "
            "do name classes, pass them as text, as with .astype(str)"
        )
