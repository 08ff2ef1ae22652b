"""Split images into training, validation, query and gallery sets."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from torchml.checks.copies.images import group_duplicate_images
from torchml.checks.copies.near_duplicates import group_near_duplicates
from torchml.checks.labels import match_labels, require_classes
from torchml.datasets import splits
from torchml.datasets.images.deduplication import drop_duplicates
from torchml.datasets.images.folder import ImageFolder, read_thumbnails
from torchml.datasets.images.manifest import ImageData
from torchml.datasets.tables.columns import ReportFunction, format_list


@dataclass(frozen=True)
class ImageSplit:
    """Deduplicated images, with boolean masks of shape (n_images,) for their roles.

    Attributes:
        images: One file per image.
        train: The images to train on.
        validation: The dataset's validation set, if it also has a test set.
        queries: The images to score.
        searched: The evaluation gallery, which may be `queries` itself (leave-one-out).
        gallery: The images that the final model searches, without a declared test set's queries.
        catalogue: The gallery-only images whose groups have no query or validation image.
        groups: Declared or near-duplicate group indices, or None if there are no groups.
        conflicts: A table of the images that were dropped for having several labels.
        places: Each image's index in the data that was split. `conflicts` has the same index.
        splits_bursts: Whether most classes are a single near-duplicate group, which had to be
            split, so that the scores are optimistic.
    """

    images: ImageFolder
    train: np.ndarray
    validation: np.ndarray
    queries: np.ndarray
    searched: np.ndarray
    gallery: np.ndarray
    catalogue: np.ndarray
    groups: np.ndarray | None
    conflicts: pd.DataFrame | None
    places: np.ndarray
    splits_bursts: bool = False

    def with_catalogue(self, rows: np.ndarray) -> np.ndarray:
        """Extend the mask `rows` by the `catalogue` images of its classes.

        A head that is fitted on the result learns how catalog images differ from the others, and
        the remaining classes stay unseen.
        """
        return rows | (self.catalogue & np.isin(self.images.labels, self.images.labels[rows]))


def split_images(
    data: ImageData,
    *,
    share: float = 0.2,
    whole_classes: bool = False,
    classes: Collection[str] = (),
    seed: int = 0,
    report: ReportFunction = print,
) -> ImageSplit:
    """Deduplicate `data`, and use its test or validation set, or else hold out some images.

    No duplicate of a query is trained on, and no image of a query's group. If images of every
    class are held out and `data` has no groups, near-duplicate images form the groups.

    Args:
        data: The result of `read_images`.
        share, whole_classes, seed: As in `hold_out`.
        classes: The names of the classes to hold out, instead of a random fraction.
        report: Called with a message for each kind of dropped image.

    Returns:
        The images and their roles.
    """
    root, class_indices = data.images.root, match_labels(list(classes), data.images.classes)
    if unknown := list(compress(classes, class_indices < 0)):
        raise ValueError(f"{root} has no class {format_list(unknown)} to hold out")
    classes = [data.images.classes[index] for index in class_indices]
    thumbnails, short_sides = read_thumbnails(data.images)
    duplicate_groups = group_duplicate_images(thumbnails, short_sides, data.images.picture)
    manifest, conflicts = drop_duplicates(data.manifest, duplicate_groups, root, report)
    images = data.images.subset(indices := manifest.index.to_numpy(copy=True))
    labels, roles = manifest.label.to_numpy(str), manifest.split.to_numpy(str)
    is_query, gallery = manifest[["is_query", "is_gallery"]].to_numpy(bool).T.copy()
    groups = None if data.groups is None else manifest.group.to_numpy(copy=True)
    train, validation, test = roles == "train", roles == "val", roles == "test"
    is_optimistic = False
    if not train.any():
        raise ValueError(f"{root} has no images to train on, only ones to score")
    if has_declared_queries := (test | validation)[is_query].any():
        if not (test & is_query).any():
            test, validation = validation, np.zeros_like(validation)
        queries = test & is_query
        is_leave_one_out = np.isin(labels[queries], labels[train]).mean() < 0.5
    else:
        if groups is None and share and not (whole_classes or classes):
            groups, is_optimistic = _detect_groups(thumbnails[indices], images.labels, train)
        test, train_groups = np.zeros_like(train), None if groups is None else groups[train]
        options = data.groups is not None, share, whole_classes, classes, seed
        test[train], is_leave_one_out = select_queries(labels[train], train_groups, *options)
        train, queries = train & ~test, test
    holdout = test | validation
    in_holdout_group = holdout if groups is None else np.isin(groups, groups[holdout])
    if data.groups is not None:
        has_common_class = np.isin(labels[holdout], labels[train]).any()
        train = _drop_leaking_groups(train, train & in_holdout_group, has_common_class, report)
    require_classes(np.unique(labels[train]), train.sum(), f"the training part of {root}")
    if gallery.any():
        searched = gallery & ~validation if (gallery & ~validation).any() else gallery
    else:
        searched = queries if is_leave_one_out else train
        gallery = (train | searched) if has_declared_queries else roles == "train"
    if queries.any():
        _require_positives(labels, queries, searched, groups)
    catalog_mask = (roles == "") & ~in_holdout_group
    masks = train, validation, queries, searched, gallery, catalog_mask
    return ImageSplit(images, *masks, groups, conflicts, indices, is_optimistic)


def select_queries(
    labels: np.ndarray,
    groups: np.ndarray | None,
    has_declared_groups: bool,
    fraction: float,
    whole_classes: bool,
    classes: Collection[str],
    seed: int,
) -> tuple[np.ndarray, bool]:
    """Return the query mask, and whether evaluation is leave-one-out among the queries."""
    class_count, is_leave_one_out = len(set(labels)), True
    if classes:
        mask = np.isin(labels, list(classes))
    elif whole_classes or groups is None or not fraction:
        # Classes that share a group are held out together, unless merging them at least halves
        # the class count, as when the groups are cameras that each record many classes.
        split_keys = labels if groups is None else splits.merge_groupings(labels, groups)
        split_keys = split_keys if 2 * len(set(split_keys)) > class_count else labels
        mask = splits.hold_out(split_keys, share=fraction, whole_classes=whole_classes, seed=seed)
    elif not has_declared_groups and (_count_groups(labels, groups) >= 4).mean() > 0.5:
        mask = splits.hold_out(labels, groups, share=fraction, seed=seed)
    else:
        mask = splits.hold_out_groups(labels, groups, share=fraction, seed=seed)
        is_leave_one_out = False
    if len(set(labels[~mask])) < 2 <= class_count:
        raise ValueError(f"holding out leaves under two of the {class_count} classes to train on")
    has_pairs = splits.has_positive_and_negative_pairs(labels[mask])
    is_scorable = has_pairs if is_leave_one_out else mask.any()
    if class_count > 1 and (fraction or classes) and not is_scorable:
        requirement = "two classes of two" if is_leave_one_out else "a class with two groups"
        problem = f"too few images are held out to score: that takes {requirement}"
        raise ValueError(f"{problem}. To train without scores, pass `holdout` 0")
    return mask, is_leave_one_out


def _count_groups(labels: np.ndarray, groups: np.ndarray) -> pd.Series:
    return pd.Series(groups).groupby(labels).nunique()


def _detect_groups(thumbnails: Any, labels: Any, train: Any) -> tuple[np.ndarray | None, bool]:
    """Return the near-duplicate groups, or None, and whether too few groups force leakage."""
    groups = len(labels) + np.arange(len(labels))
    groups[train] = group_near_duplicates(thumbnails[train], labels[train])
    # Classes of under four images are held out whole, and so are their groups.
    if np.bincount(groups).max() == 1 or (np.bincount(labels[train]) >= 4).sum() < 2:
        return None, False
    is_splittable = train & (np.bincount(labels, train)[labels] >= 4)
    group_counts = _count_groups(labels[is_splittable], groups[is_splittable])
    has_enough_groups = (group_counts > 1).mean() > 0.5
    return (groups, False) if has_enough_groups else (None, True)


def _drop_leaking_groups(
    train: np.ndarray, is_leak: np.ndarray, has_common_class: Any, report: ReportFunction
) -> np.ndarray:
    """Return the mask `train` without `is_leak`, the images whose groups are also held out."""
    if 2 * (count := is_leak.sum()) <= train.sum():
        if count:
            report(f"Left out {count:,} training images whose groups are held out")
        return train & ~is_leak
    if has_common_class:
        raise ValueError(
            f"{count:,} of the {train.sum():,} training images share a group with test or "
            "validation images. Fix the split, or pass only one of the split and the groups"
        )
    report("The groups span many classes, as cameras do, so they only affect the scores")
    return train


def _require_positives(labels: Any, queries: Any, searched: Any, groups: np.ndarray | None) -> None:
    """Raise unless an image in the mask `queries` has a positive in the mask `searched`."""
    groups = np.arange(len(labels)) if groups is None else groups
    if not len(common_classes := np.intersect1d(labels[queries], labels[searched])):
        examples = " and ".join(repr(labels[mask][0].item()) for mask in (queries, searched))
        raise ValueError(f"the queries and the gallery have no class in common, as with {examples}")
    mask = (queries | searched) & np.isin(labels, common_classes)
    if _count_groups(labels[mask], groups[mask]).max() < 2:
        raise ValueError("no image to score has a positive: an image of its class in another group")
