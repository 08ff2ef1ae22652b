"""List the images under a directory, with the splits and groups that their paths declare."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from torchml.datasets.images.decoding import IMAGE_SUFFIXES
from torchml.datasets.images.layout import extract_splits, parse_split


def is_image(path: str | Path) -> bool:
    """Return whether `path` has the suffix of an image format, in any letter case."""
    return str(path).lower().endswith(IMAGE_SUFFIXES)


def list_images(root: Path, *, labeled: bool = True) -> tuple[list[str], list[str]]:
    """List the files under `root` at any depth, except hidden files and training outputs.

    Args:
        root: The directory.
        labeled: Accept only the images that are in a subdirectory.

    Returns:
        The sorted relative POSIX paths of the accepted images, and those of the other files.
    """
    if not root.is_dir():
        raise FileNotFoundError(f"{root} must be a directory with a subdirectory for each class")
    images, skipped = list[str](), list[str]()
    for file in sorted(_iterate_visible_files(root, "", {root.resolve()})):
        (images if is_image(file) and ("/" in file or not labeled) else skipped).append(file)
    if not images:
        hint = " in subdirectories. Put each class's images in a subdirectory" if labeled else ""
        raise ValueError(f"{root} has no images{hint}")
    return images, skipped


def read_directory(root: Path, group: str | None, role: str) -> tuple[pd.DataFrame, list[str]]:
    """Read the manifest columns that the paths under `root` declare.

    Args:
        root: The directory.
        group: As in `read_images`.
        role: "" for the dataset itself, "test" or "gallery".

    Returns:
        The columns `path` and `class_path`, which is the path without its split, and any of `split`
        and `group`. Then the unused files and directories.
    """
    files, unused = list_images(root, labeled=role != "gallery")
    if not any("/" in file for file in files):
        # A gallery may have one image per class, named after the class.
        return pd.DataFrame({"path": files, "label": [Path(f).stem for f in files]}), unused
    frame = pd.DataFrame({"path": files, "class_path": files})
    top_levels = frame.path.str.replace("/.*", "/", regex=True)
    if splits := extract_splits(files):
        frame["split"], frame["class_path"] = splits
        directories = tuple(sorted(set(top_levels) - set(top_levels[frame.split.notna()])))
        unused += frame.path[frame.split.isna()].tolist()
        unused = [*directories, *(file for file in unused if not file.startswith(directories))]
        frame = frame[frame.split.notna()]
    elif not role and all(names := set(map(parse_split, set(top_levels)))) and names > {"train"}:
        raise ValueError(f"{root} holds splits, but no class directories. Pass a table of paths")
    if group == "folder":
        frame["group"] = frame.path.map(lambda file: str((root / file).parent))
    elif group:
        try:
            pattern = re.compile(group)
        except re.error as error:
            raise ValueError(f"`group` {group!r} is not a regular expression: {error}") from None
        frame["group"] = [m and m[min(1, pattern.groups)] for m in map(pattern.search, frame.path)]
        if not role and frame.group.isna().all():
            raise ValueError(f'`group` {group!r} is not "folder", and matches no path in {root}')
    return frame, unused


def _iterate_visible_files(directory: Path, prefix: str, ancestors: set[Path]) -> Iterator[str]:
    entries = {entry.name: entry for entry in os.scandir(directory)}
    is_run = {"model.safetensors", "config.yaml"} <= entries.keys()  # A training output directory.
    for name, entry in entries.items():
        # Skip hidden entries, and the metadata of macOS archives, Synology and Windows.
        if name.startswith(".") or name in ("__MACOSX", "@eaDir", "Thumbs.db"):
            continue
        if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
            yield from [] if is_run else [prefix + name]
        # A symbolic link to an ancestor would repeat every image.
        elif (target := Path(entry).resolve()) not in ancestors:
            yield from _iterate_visible_files(target, f"{prefix}{name}/", ancestors | {target})
