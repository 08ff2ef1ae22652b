"""Train and test splits in which each group of samples stays in one split."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from torchml.checks.copies import originals
from torchml.checks.labels import encode_groups, factorize_labels, is_unlabeled, normalize_group

# A larger validation set selects a model more reliably, and leaves fewer samples to train on.
_VALIDATION_FRACTION = 0.15


def stratified_folds(
    labels: ArrayLike, groups: ArrayLike | None = None, *, folds: int = 5, seed: int = 0
) -> np.ndarray:
    """Assign samples to cross-validation folds, with every class spread evenly over them.

    Unlike scikit-learn's `StratifiedGroupKFold`, it accepts classes of any size.

    Args:
        labels: Class labels of shape (n_samples,).
        groups: Values of shape (n_samples,). Samples with the same value stay in one fold.
        folds: The number of folds.
        seed: Seeds the assignment.

    Returns:
        Fold indices of shape (n_samples,), from 0.

    Examples:
        >>> np.bincount(stratified_folds(list("aaabbb"), folds=3)).tolist()
        [2, 2, 2]
    """
    group_labels, group_indices = _encode_grouped_labels(labels, groups)
    group_folds = np.empty(len(group_labels), dtype=int)
    group_folds[_shuffle_within_classes(group_labels, seed)] = np.arange(len(group_labels)) % folds
    return group_folds[group_indices]


def hold_out(
    labels: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    share: float = 0.2,
    whole_classes: bool = False,
    seed: int = 0,
) -> np.ndarray:
    """Select test samples such that each has a positive among the others.

    A class of four or more groups has at least two in each split. Smaller classes are not held out.

    Args:
        labels: Class labels of shape (n_samples,). A sample labeled -100 is held out only if a
            labeled sample of its group is.
        groups: Values of shape (n_samples,). Samples with the same value stay in one split.
        share: The fraction of each class to hold out, or the fraction of the classes.
        whole_classes: Hold out two or more whole classes. That also happens if there are four or
            more classes, and under two of them are large enough to split.
        seed: Seeds the selection.

    Returns:
        A boolean mask of shape (n_samples,), which is True for the held-out samples.

    Examples:
        >>> int(hold_out(["cat"] * 10 + ["dog"] * 20).sum())
        6
    """
    if not 0 <= share < 1:
        raise ValueError(f"the share to hold out must be at least 0 and under 1, not {share}")
    group_labels, group_indices = _encode_grouped_labels(labels, groups)
    if not share or not (is_labeled := ~is_unlabeled(labels)).any():
        return np.zeros(len(group_indices), dtype=bool)
    if not is_labeled.all():
        labels, groups = factorize_labels(labels)[0][is_labeled], group_indices[is_labeled]
        mask = hold_out(labels, groups, share=share, whole_classes=whole_classes, seed=seed)
        return np.isin(group_indices, groups[mask])
    rng, sizes = np.random.default_rng(seed), np.bincount(group_labels)
    if whole_classes or ((sizes >= 4).sum() < 2 and len(sizes) >= 4):
        test_classes = rng.permutation(len(sizes))[: max(2, round(share * len(sizes)))]
        return np.isin(group_labels, test_classes)[group_indices]
    test_sizes = (share * sizes).round().clip(2, sizes - 2) * (sizes >= 4)
    shuffled = pd.Series(group_labels).sample(frac=1, random_state=rng)
    ranks = shuffled.groupby(shuffled).cumcount().sort_index().to_numpy()
    return (ranks < test_sizes[group_labels])[group_indices]


def hold_out_groups(
    labels: ArrayLike, groups: ArrayLike, *, share: float = 0.2, seed: int = 0
) -> np.ndarray:
    """Select whole groups, spread over the classes, as queries for the remaining samples.

    Unlike `hold_out`, it accepts classes of two groups, and groups that span many classes. Every
    class retains a group to train on.

    Args:
        labels: Class labels of shape (n_samples,).
        groups: Values of shape (n_samples,). Samples with the same value stay in one split.
        share: The fraction of the groups to hold out.
        seed: Seeds the selection.

    Returns:
        A boolean mask of shape (n_samples,), which is True for the held-out samples.
    """
    group_labels, group_indices = _encode_grouped_labels(labels, groups)
    pairs = pd.DataFrame({"label": factorize_labels(labels)[0], "group": group_indices})
    classes_by_group = (pairs := pairs.drop_duplicates()).groupby("group").label.apply(np.array)
    train_group_counts, holdout_mask = np.bincount(pairs.label), np.zeros(len(group_labels), bool)
    holdout_count = 0
    for visited_count, group in enumerate(_shuffle_within_classes(group_labels, seed), 1):
        classes = classes_by_group[group]
        if holdout_count < share * visited_count and (train_group_counts[classes] > 1).all():
            holdout_mask[group], holdout_count = True, holdout_count + 1
            train_group_counts[classes] -= 1
    return holdout_mask[group_indices]


def merge_groupings(*groupings: ArrayLike) -> np.ndarray:
    """Return the connected components of several `groupings`. All have shape (n_samples,)."""
    # These are slow to import, and only needed here.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    encoded = [encode_groups(groups) for groups in groupings]
    targets = np.concatenate([np.unique(x, return_index=True)[1][x] for x in encoded])
    sources = np.tile(np.arange(count := len(encoded[0])), len(encoded))
    graph = coo_array((np.ones(len(sources)), (sources, targets)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def untested_rows(
    rows: np.ndarray, test: np.ndarray, groups: Any = None, test_groups: Any = None
) -> np.ndarray:
    """Return a mask of the training samples that do not overlap the test set.

    Args:
        rows: Training samples of shape (n_train, n_features).
        test: Test samples of shape (n_test, n_features).
        groups, test_groups: Their groups, of shapes (n_train,) and (n_test,), if both have any.

    Returns:
        A boolean mask of shape (n_train,), which is False for a sample that duplicates a test
        sample or is in a test sample's group.
    """
    first_indices = originals(torch.from_numpy(np.vstack([rows, test]))).numpy()
    keep_mask = ~np.isin(first_indices[: len(rows)], first_indices[len(rows) :])
    if groups is None or test_groups is None:
        return keep_mask
    test_keys = set(map(normalize_group, pd.Series(test_groups).dropna()))
    return keep_mask & np.array([normalize_group(group) not in test_keys for group in groups])


def validation_rows(
    labels: np.ndarray, groups: Any = None, *, whole_classes: bool = False, seed: int = 0
) -> np.ndarray:
    """Select 15% of the samples for validation, with two classes and a positive pair per split.

    Args:
        labels, groups, seed: As in `hold_out`.
        whole_classes: As in `hold_out`. The opposite value is used if only that one succeeds.

    Returns:
        A boolean mask of shape (n_samples,), which is True for the validation samples.
    """
    select = partial(hold_out, labels, groups, share=_VALIDATION_FRACTION, seed=seed)
    for mask in (select(whole_classes=value) for value in (whole_classes, not whole_classes)):
        if all(map(has_positive_and_negative_pairs, (labels[mask], labels[~mask]))):
            return mask
    problem = "too few training images to validate fine-tuning: that takes two classes of four"
    raise ValueError(f"{problem}, or four of two. Keep the backbone frozen")


def has_positive_and_negative_pairs(labels: np.ndarray) -> bool:
    """Return whether `labels` has both a positive pair and a negative pair."""
    return 2 <= len(set(labels)) < len(labels)


def _encode_grouped_labels(
    labels: ArrayLike, groups: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the class index of each group's first sample, and each sample's group index."""
    class_indices, _ = factorize_labels(labels, name="labels")
    groups = np.arange(len(class_indices)) if groups is None else groups
    group_indices = encode_groups(groups, len(class_indices), "groups", "labels")
    first_indices = np.unique(group_indices, return_index=True)[1]
    return np.unique(class_indices[first_indices], return_inverse=True)[1], group_indices


def _shuffle_within_classes(labels: np.ndarray, seed: int) -> np.ndarray:
    order = np.random.default_rng(seed).permutation(len(labels))
    return order[labels[order].argsort(kind="stable")]
