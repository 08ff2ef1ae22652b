"""Reduce a manifest to one file per image, so that no duplicate of a test image is trained on."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from torchml.datasets.splits import merge_groupings
from torchml.datasets.tables.columns import ReportFunction, format_list

# An image that is in several splits stays in the one with the highest priority.
_SPLIT_PRIORITY = {"": 0, "train": 1, "val": 2, "test": 3}


def drop_duplicates(
    manifest: pd.DataFrame, duplicate_groups: np.ndarray, root: Path, report: ReportFunction
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Retain each image's largest file, in the split with the highest priority.

    Args:
        manifest: The images, with a default index.
        duplicate_groups: Indices of shape (n_images,), which are equal for duplicates.
        root: The directory to which the manifest's paths are relative.
        report: Called with a message for each kind of dropped file.

    Returns:
        The remaining rows, and a table of the images that were dropped because their duplicates
        have different labels. Both have the index of `manifest`.
    """
    files = manifest.assign(image=duplicate_groups, priority=manifest.split.map(_SPLIT_PRIORITY))
    files["byte_count"] = [(root / path).stat().st_size for path in files.path]
    ranked = files.sort_values(["priority", "byte_count"], ascending=False, kind="stable")
    is_duplicate = ranked.duplicated(["image", "label"]).sort_index()
    duplicates = files.groupby(["image", "label"])
    merged = duplicates[["priority", "is_query", "is_gallery"]].transform("max")
    is_leak = (files.split == "train") & (merged.priority > files.priority)
    if len(paths := files.path[is_leak]):
        reason = "are copies of test or validation ones"
        report(f"Left out {len(paths):,} training images that {reason}: {format_list(paths)}")
    if len(paths := files.path[is_duplicate & ~is_leak & (files.split != "")]):
        report(f"Skipped {len(paths):,} copies of other images: {format_list(paths)}")
    manifest = manifest.assign(is_query=merged.is_query, is_gallery=merged.is_gallery)
    if manifest.group.ne(-1).any():
        manifest["group"] = merge_groupings(manifest.group, duplicate_groups)
    files, records = files[~is_duplicate], {}
    if (is_conflict := files.duplicated("image", keep=False)).all():
        raise ValueError(f"every image in {root} is filed under several classes")
    for _, group in files[is_conflict].groupby("image"):
        count, members = len(group), list(group.itertuples())
        report(f"Left out one image that is filed under {count} classes: {format_list(group.path)}")
        for file, other in pairwise([*members, members[0]]):
            reason = f"the same picture as {other.path}"
            records[file.Index] = file.path, file.label, other.label, 1 / count, reason
    columns = ["file", "given", "suggested", "confidence", "reason"]
    conflicts = pd.DataFrame.from_dict(records, "index", columns=columns)
    return manifest.loc[files.index[~is_conflict]], conflicts
