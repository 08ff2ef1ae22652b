"""Read directories and tables of paths, with their splits and galleries, into one manifest.

A manifest is a `DataFrame` with one row per image and these columns:

- `path`: POSIX text, relative to the dataset's root directory if the file is inside it.
- `label`: the class name, as text with one spelling per class.
- `split`: "train", "val" or "test", or "" for an image that is only in the gallery.
- `group`: an integer that the images of one group have in common, or -1 for none.
- `is_query`: whether the image is a query when its split is evaluated.
- `is_gallery`: whether the dataset designates the image as one to be searched.
"""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchml.checks.labels import encode_groups, is_unlabeled
from torchml.datasets.images.folder import ImageFolder
from torchml.datasets.images.layout import ClassLevel, infer_labels
from torchml.datasets.images.preprocessing import Preprocessing
from torchml.datasets.images.scanning import read_directory
from torchml.datasets.images.table import read_image_table
from torchml.datasets.tables.columns import ReportFunction, format_list
from torchml.datasets.tables.labels import align_labels

Source = str | os.PathLike[str]

_COLUMNS = ["path", "label", "split", "group", "is_query", "is_gallery"]


@dataclass(frozen=True)
class ImageData:
    """Images with their declared roles. Each array has shape (n_images,).

    Attributes:
        images: All the images, with one numbering of the classes.
        splits: "train", "val" or "test", or "" for an image that is only in the gallery.
        is_query: Whether the image is a query when its split is evaluated.
        is_gallery: Whether the dataset designates the image as one to be searched.
        groups: Group indices, or None if the dataset has no groups.
    """

    images: ImageFolder
    splits: np.ndarray
    is_query: np.ndarray
    is_gallery: np.ndarray
    groups: np.ndarray | None = None

    @property
    def manifest(self) -> pd.DataFrame:
        """A table with the columns path, label, split, group, is_query and is_gallery.

        It has one row per image. `group` is -1 if the dataset has no groups.
        """
        images, groups = self.images, -1 if self.groups is None else self.groups
        columns = images.files, images.names, self.splits, groups, self.is_query, self.is_gallery
        return pd.DataFrame(dict(zip(_COLUMNS, columns, strict=True)))


def read_images(
    path: Source,
    preprocessing: Preprocessing,
    *,
    test: Source | None = None,
    gallery: Source | None = None,
    label: str | None = None,
    group: str | None = None,
    ignore: Collection[str] = (),
    class_level: ClassLevel = "auto",
    report: ReportFunction = print,
) -> ImageData:
    """Read a directory of classes, a directory of splits, or a table of paths and labels.

    Args:
        path: The directory or table.
        preprocessing: Converts an image to a tensor.
        test, gallery: Directories or tables that replace the test set or the gallery of `path`.
        label: A table's label column. By default it is detected by its name.
        group: Identifies images that must stay in one split, such as the frames of a video. For a
            table it is a column. For a directory it is "folder", or a regular expression that is
            searched for in each path.
        ignore: Columns of a table to drop.
        class_level: The depth of the class directories, "last" for the innermost ones, or "auto".
        report: Called with messages about the classes and the skipped files.

    Returns:
        The labeled images and their roles. An image whose label is -100 is skipped.
    """
    sources = {"": Path(path), "test": test, "gallery": gallery}
    return _read_sources(sources, preprocessing, class_level, report, label, group, ignore)


def read_gallery(
    path: Source,
    preprocessing: Preprocessing,
    *,
    label: str | None = None,
    class_level: ClassLevel = "auto",
    report: ReportFunction = print,
) -> ImageFolder:
    """Read the labeled images to be searched from a directory or a table.

    Args:
        path: The directory or table. In a directory without subdirectories, each image is a class
            with its file's name.
        preprocessing, label, class_level, report: As in `read_images`.

    Returns:
        All the images, or if `path` has splits, its gallery or else its training set.
    """
    return _read_sources({"gallery": Path(path)}, preprocessing, class_level, report, label).images


def _read_sources(
    sources: dict[str, Any],
    preprocessing: Preprocessing,
    class_level: ClassLevel,
    report: ReportFunction,
    label: str | None,
    group: str | None = None,
    ignore: Collection[str] = (),
) -> ImageData:
    """Read the optional source of each role: "" for the dataset itself, "test" or "gallery"."""
    sources = {role: Path(source) for role, source in sources.items() if source}
    roots, frames, skipped = list[Path](), list[pd.DataFrame](), list[str]()
    for role, source in sources.items():
        roots.append(source if source.is_dir() else source.parent)
        if source.is_dir():
            frame, unused = read_directory(source, group, role)
            skipped += [] if role else unused
        else:
            frame = read_image_table(source, label, group, ignore, report, role=role)
        frame = _assign_roles(frame, role)
        # The labels of the reference rows determine the spelling of each class name.
        frame["is_reference"] = ((frame.split == "train") | source.is_file()) & (not frames)
        if roots[-1] != roots[0]:
            root, prefix = roots[0].resolve(), roots[-1].resolve()
            prefix = prefix.relative_to(root) if prefix.is_relative_to(root) else prefix
            frame["path"] = [(prefix / path).as_posix() for path in frame.path]
        frames.append(frame)
    if len(frames) > 1:
        frames[0] = _drop_overridden(frames[0], pd.concat(frames[1:]), sources)
    frame = pd.concat(frames, ignore_index=True)
    frame = frame.reindex(columns=[*_COLUMNS, "class_path", "is_reference"])
    frame["label"] = frame.label.astype(object).fillna(_infer_directory_labels(frame, class_level))
    if (drop_mask := is_unlabeled(frame.label)).all():
        raise ValueError(f"{roots[0]} has no labeled images. The label -100 means unlabeled")
    skipped, frame = [*skipped, *frame.path[drop_mask]], frame[~drop_mask]
    used_paths = {*frame.path, *frame.path.str.replace("/.*", "/", regex=True)}
    if skipped := [file for file in skipped if file not in used_paths]:
        report(f"Skipped the files that are not labeled images: {format_list(skipped)}")
    labels = frame.label.str.normalize("NFC")
    labels = align_labels(labels, labels[frame.is_reference | ~frame.is_reference.any()])
    images = ImageFolder.from_files(roots[0], frame.path.tolist(), labels, skipped, preprocessing)
    report(f"Found {len(images.classes):,} classes: {format_list(images.classes)}")
    # Groups are numbered in order of appearance, which fixes the split for a seed. An image without
    # a group is a group of its own.
    groups, has_group = len(frame) + np.arange(len(frame)), frame.group.notna().to_numpy()
    groups[has_group] = pd.factorize(encode_groups(frame.group[has_group]))[0]
    flags = frame.is_query.to_numpy(bool), frame.is_gallery.to_numpy(bool)
    return ImageData(images, frame.split.to_numpy(str), *flags, groups if has_group.any() else None)


def _assign_roles(frame: pd.DataFrame, role: str) -> pd.DataFrame:
    """Complete the columns `split`, `is_query` and `is_gallery`, and select the rows of `role`."""
    declared = frame.get("split", pd.Series("train", frame.index))
    is_query, is_gallery = frame.get("is_query"), frame.get("is_gallery")
    if "split" not in frame:
        declared = declared.mask(frame.filter(["is_query", "is_gallery"]).any(axis=1), "test")
    if is_gallery is None:
        is_gallery = declared == "gallery" if is_query is None else declared.ne("train") & ~is_query
    is_query = (declared != "gallery") & ~is_gallery if is_query is None else is_query
    split = declared.replace({"query": "test", "gallery": "test"})
    frame = frame.assign(split=split, is_query=is_query, is_gallery=is_gallery)
    # A test set or a gallery may be passed as a whole dataset that has a split of that name.
    if role == "gallery":
        mask = next(mask for mask in (is_gallery, split == "train", split.notna()) if mask.any())
        return frame[mask].assign(split="", is_query=False, is_gallery=True)
    if role == "test":
        mask = next(mask for mask in (split == "test", split == "val", split.notna()) if mask.any())
        return frame.assign(split="test", is_query=is_query | (split == "train"))[mask]
    return frame


def _drop_overridden(frame: pd.DataFrame, overrides: pd.DataFrame, roles: Any) -> pd.DataFrame:
    """Remove from the dataset's `frame` the test set or gallery that `overrides` replaces."""
    if "gallery" in roles:
        frame = frame[~frame.is_gallery | frame.is_query | (frame.split == "train")]
        frame = frame.assign(is_gallery=False)
    if "test" in roles:
        frame = frame[(frame.split != "test") | frame.is_gallery]
        frame = frame.assign(is_query=frame.is_query & (frame.split != "test"))
    # An overriding directory may be inside the dataset's, where it would be read as a class.
    drop_mask = frame.path.isin(overrides.path) & (frame.path == frame.get("class_path"))
    drop_mask |= frame.path.isin(overrides.path[overrides.split == "test"]) & (frame.split == "val")
    return frame if drop_mask[frame.split == "train"].all() else frame[~drop_mask]


def _infer_directory_labels(manifest: pd.DataFrame, level: ClassLevel) -> pd.Series:
    """Label the rows whose `class_path` has a class directory, jointly for all splits."""
    paths = manifest.class_path.dropna().astype(str)
    paths = paths[paths.str.contains("/")]
    is_test = manifest.split[paths.index] == "test"
    # A test set whose labels are withheld is in no directory, or in a single one of its own.
    if len(test_directories := {path.rpartition("/")[0] for path in paths[is_test]}) == 1:
        is_inside = paths.str.startswith(f"{test_directories.pop()}/")
        paths = paths if (is_inside & ~is_test).any() else paths[~is_inside]
    splits = list(zip(manifest.split[paths.index], manifest.is_gallery[paths.index], strict=True))
    return pd.Series(infer_labels(paths.tolist(), level, splits), paths.index, object)
