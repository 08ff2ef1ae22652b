"""Determine from image paths which directories are splits and which are classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Literal

from torchml.datasets.tables.columns import format_list

ClassLevel = Literal["auto", "last"] | int
# The components of a relative directory path.
Directory = tuple[str, ...]

_WORDS_BY_SPLIT = {
    "train": "train training trainval trainset",
    "val": "val valid validation valset dev",
    "test": "test testing testset eval evaluation",
    "gallery": "gallery",
    "query": "query queries probe",
}
_SPLIT_BY_WORD = {word: split for split, words in _WORDS_BY_SPLIT.items() for word in words.split()}
# Names that partition a dataset by acquisition or by protocol, and are never inferred as classes.
_PARTITION_PATTERN = re.compile(
    r"(?i)(session|sess?|k?fold|split|set|batch|run|date|day|week|visit|shoot|take|trial|recording)"
    r"[\W_]*(\d+([\W_].*)?|\b[a-z]|_[a-z])"
    rf"|({'|'.join(_SPLIT_BY_WORD)})[\W_]*(set|data|images)?[\W_]*\d*"
    r"|(19|20)\d\d[\W_]\d\d?([\W_]\d\d?([\W_T].*)?)?|(19|20)\d\d(0\d|1[0-2])[0-3]\d([\W_T].*)?"
    r"|(\d\d?[\W_]\d\d?|\d*[\W_]*(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]*[\W_]*\d*)"
    r"[\W_](19|20)\d\d"
)
# Names that may be classes at the top level, but inside a class are only its recordings or views.
_SUBDIRECTORY_PATTERN = re.compile(
    r"(?i)(batch|session|video|vid|clip|take|cam|camera|day|shoot|scan|part|page|seq|sequence|burst"
    r"|visit|roll|more|extra|new|old|images?|imgs?|photos?|view|angle"
    r"|front|back|rear|side|left|right|top|bottom)[\W_]*\d*|(19|20)\d\d(\d\d)?"
)
# At least this many uniquely named subdirectories are a taxonomy of classes.
_MIN_TAXONOMY_SIZE = 10
# A taxonomy may repeat this fraction of its names, as with "other".
_MAX_REPEATED_FRACTION = 0.2


def parse_split(name: str) -> str | None:
    """Return the split that a `name` such as "Training" or "test_set" denotes, or None."""
    words = re.findall("[a-z]+", name.lower())
    return next((_SPLIT_BY_WORD[word] for word in words if word in _SPLIT_BY_WORD), None)


def list_preceding_splits(directory: Path) -> list[Path]:
    """If `directory` is a split, return the splits of its dataset that precede it, train first.

    They are its siblings whose names differ from its own only in the word for the split.
    """
    words = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_BY_WORD)})(?![a-z])")
    if not parse_split(name := (directory := directory.absolute()).name):
        return []
    order, stem = list(_WORDS_BY_SPLIT), words.sub("", name.lower())
    splits = ((parse_split(path.name), path) for path in directory.parent.iterdir())
    paths = sorted((order.index(split), path) for split, path in splits if split)
    preceding = takewhile(lambda path: path != directory, (path for _, path in paths))
    return [path for path in preceding if words.sub("", path.name.lower()) == stem]


def extract_splits(files: Sequence[str]) -> tuple[list[str | None], list[str]] | None:
    """Find the directory level of the relative paths `files` that names splits.

    Returns:
        Each file's split or None, and each path without that level. None if there is no such level.
    """
    paths = [file.split("/") for file in files]
    for depth in range(max(map(len, paths)) - 1):
        splits = [parse_split(path[depth]) if len(path) > depth + 1 else None for path in paths]
        split_paths = [path for path, split in zip(paths, splits, strict=True) if split]
        # A class named "train" or "gallery" has a minority of the files, or no subdirectory.
        is_nested = any(len(path) > 2 for path in split_paths)
        has_one_prefix = len({tuple(path[: depth + 1]) for path in paths}) == 1
        has_splits = len(set(splits) - {None}) > 1 or (has_one_prefix and set(splits) == {"train"})
        if is_nested and has_splits and 2 * len(split_paths) > len(paths):
            return splits, ["/".join(_remove_level(path, depth)) for path in paths]
    return None


def infer_labels(
    files: Sequence[str], level: ClassLevel = "auto", splits: Sequence[object] | None = None
) -> list[str]:
    """Return each file's class name, in Unicode NFC, from the directories in its path.

    A class has its directory's name, or its whole path if another class has that name too.

    Args:
        files: Relative POSIX paths.
        level: The depth of the class directories, "last" for the innermost ones, or "auto".
        splits: Each file's split. A class may have a different path in each split.

    Raises:
        ValueError: `level` is "auto", and the layout does not determine it.
    """
    if level not in ("auto", "last") and not (isinstance(level, int) and level > 0):
        raise ValueError(f'`class_level` must be "auto", "last" or at least 1, not {level!r}')
    paths = [unicodedata.normalize("NFC", file).split("/") for file in files]
    directories = [tuple(path[:-1]) for path in paths]
    splits = [None] * len(files) if splits is None else splits
    # Leading directories are skipped if they wrap the whole dataset, or partition it.
    start, leaves = 0, set(directories) - {()}
    max_depth = min(map(len, leaves), default=0)
    while start + 1 < (min(max_depth, level) if isinstance(level, int) else max_depth):
        names = {leaf[start] for leaf in leaves}
        if not (len(names) == 1 < len(leaves) or _are_partitions(names)):
            break
        start += 1
    splits = [(split, path[:start]) for split, path in zip(splits, directories, strict=True)]
    prefix = directories[0][:start] if len({leaf[:start] for leaf in leaves}) == 1 else ()
    directories = [directory[start:] for directory in directories]
    depth = level - start if isinstance(level, int) else None
    if level == "auto":
        depth = _infer_depth(directories, splits, [path[-1] for path in paths], start)
    directories = [directory[:depth] for directory in directories]
    if level == "auto" and _are_partitions(names := {leaf[-1] for leaf in directories if leaf}):
        raise ValueError(
            f"{format_list(sorted(names)[:3])} are sessions, dates or splits, and not classes. Add "
            f"class subdirectories, or pass `class_level` {start + depth if depth else 'last'}"
        )
    repeated = _find_repeated_names(directories, splits)
    return ["/".join(prefix + d if d[-1:] in repeated else d[-1:]) for d in directories]


def _remove_level(path: list[str], depth: int) -> list[str]:
    # An archive often unpacks to train/train/.
    is_doubled = len(path) > depth + 3 and path[depth] == path[depth + 1]
    return path[:depth] + path[depth + 1 + is_doubled :]


def _are_partitions(names: set[str]) -> bool:
    return len(names) > 1 and all(map(_PARTITION_PATTERN.fullmatch, names))


def _find_repeated_names(directories: list[Directory], splits: Sequence[object]) -> set[Directory]:
    """Return the last components that several directories have within one split."""
    pairs = set(zip(splits, directories, strict=True))
    counts = Counter((split, directory[-1:]) for split, directory in pairs)
    return {name for (_, name), count in counts.items() if count > 1}


def _infer_depth(
    directories: list[Directory], splits: Sequence[object], file_names: list[str], start: int
) -> int | None:
    """Return 1 for the outermost `directories`, or None for the innermost ones."""
    file_counts, leaves = Counter(directories), set(directories) - {()}
    outer, inner = {leaf[0] for leaf in leaves}, sorted(leaf for leaf in leaves if len(leaf) > 1)
    patterns = _PARTITION_PATTERN, _SUBDIRECTORY_PATTERN
    if (
        len(outer) == len(leaves)
        # Images beside subdirectories make their directory a class, unless it is one cover image.
        or all(file_counts[leaf[:1]] > 1 for leaf in inner)
        or all(any(pattern.fullmatch(leaf[1]) for pattern in patterns) for leaf in inner)
    ):
        return 1
    repeated = _find_repeated_names(directories, splits)
    is_unique = sum(leaf[-1:] in repeated for leaf in inner) <= _MAX_REPEATED_FRACTION * len(inner)
    if is_unique and all(file_counts[leaf[:n]] <= 1 for leaf in inner for n in range(1, len(leaf))):
        split_counts = Counter(leaf for leaf, _ in set(zip(directories, splits, strict=True)))
        spans_splits = 2 * sum(split_counts[leaf] > 1 for leaf in inner) > len(inner)
        is_numbered = 2 * sum(bool(re.search(r"\d", leaf[-1])) for leaf in inner) > len(inner)
        pairs = zip(directories, file_names, strict=True)
        name_match_count = sum(leaf[-1] in name for leaf, name in pairs if leaf)
        is_taxonomy = len(inner) >= _MIN_TAXONOMY_SIZE or 2 * name_match_count > len(file_names)
        if spans_splits or (is_taxonomy and not is_numbered):
            return None
    raise ValueError(
        f"the classes could be the {len(outer):,} outer directories or the {len(leaves):,} inner "
        f"ones, as in {format_list(map('/'.join, inner[:3]))}. Pass `class_level` {start + 1} or "
        "`class_level` last. If inner ones of the same name are one class, use a table of paths"
    )
