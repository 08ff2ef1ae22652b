"""Calibrate a gallery on classes and samples that the model was not fitted on."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchml.checks.copies.embeddings import find_duplicate_embeddings
from torchml.checks.labels import encode_groups, encode_labels
from torchml.datasets import ImageSplit
from torchml.datasets.splits import has_positive_and_negative_pairs
from torchml.evaluation import embed, match_threshold
from torchml.nn import MetricHead
from torchml.search import Gallery

Refit = Callable[[np.ndarray], Any]

# The fractions of the classes and of the samples that a second model is fitted without. Higher
# fractions give lower-variance thresholds, from a model that is less like the first.
_HOLDOUT_CLASS_FRACTION, _HOLDOUT_SAMPLE_FRACTION = 1 / 3, 1 / 4
# Fewer held-out classes than this are less informative than a second model.
_MIN_HOLDOUT_CLASS_COUNT = 8
# Fewer unknown classes than this would add more noise to the threshold than they remove bias.
_MIN_UNKNOWN_CLASS_COUNT = 4


def set_thresholds(
    gallery: Gallery,
    embeddings: Any,
    labels: np.ndarray,
    train: np.ndarray,
    searched: np.ndarray,
    refit: Refit,
    *,
    false_match: float = 0.01,
    seed: int = 0,
) -> float | None:
    """Calibrate the gallery's false-accept threshold on classes that a model has not seen.

    Those are held-out classes if there are eight or more. Otherwise a second model is fitted
    without a third of the training classes. With fewer than about twelve classes, the gallery
    keeps the threshold from its own samples.

    Args:
        gallery: The gallery to calibrate, in place.
        embeddings: The final model's embeddings of all samples, of shape (n, embedding_dim).
        labels: Shape (n,).
        train: A mask of shape (n,) of the samples that the model was fitted on.
        searched: A mask of shape (n,) of the gallery's samples.
        refit: Fits a model on the samples of a mask, and returns its embeddings of all samples.
        false_match: The false-match rate of the returned threshold.
        seed: Seeds the choice of classes.

    Returns:
        The `match_threshold` of the unseen classes, or None with fewer than four classes.
    """
    rng, train_classes = np.random.default_rng(seed), np.unique(labels[train])
    # The queries should resemble future ones, which catalog images may not.
    can_query = train | ~searched
    holdout_classes = np.setdiff1d(labels, train_classes)
    if len(holdout_classes) >= _MIN_HOLDOUT_CLASS_COUNT:
        query_classes = np.intersect1d(holdout_classes, labels[can_query])
        if len(query_classes) < _MIN_HOLDOUT_CLASS_COUNT:
            query_classes, can_query = holdout_classes, np.ones_like(train)
        is_unknown = np.isin(labels, rng.permutation(query_classes)[: len(set(labels)) // 2])
        if len(set(labels[searched & ~is_unknown])) < len(set(labels[searched])) / 2:
            is_unknown = np.isin(labels, rng.permutation(query_classes)[: len(query_classes) // 2])
    else:
        unknown_count = max(2, round(_HOLDOUT_CLASS_FRACTION * len(train_classes)))
        is_unknown = np.isin(labels, rng.permutation(train_classes)[:unknown_count])
        if not has_positive_and_negative_pairs(labels[train & ~is_unknown]):
            return None
        embeddings = refit(train & ~is_unknown)
    in_gallery, is_query = searched & ~is_unknown, can_query & is_unknown
    if min(len(set(labels[in_gallery])), len(set(labels[is_query]))) >= _MIN_UNKNOWN_CLASS_COUNT:
        proxy_gallery = Gallery(embeddings[in_gallery], labels[in_gallery])
        gallery.calibrate(embeddings[is_query], labels[is_query], proxy_gallery)
    return match_threshold(embeddings[is_query], labels[is_query], false_match)


def set_confidence(
    gallery: Gallery, embeddings: Any, labels: np.ndarray, held: np.ndarray, searched: np.ndarray
) -> None:
    """Calibrate the gallery's confidence and false-reject threshold on held-out samples.

    Args:
        gallery: The gallery to calibrate, in place.
        embeddings: Of all samples, of shape (n, embedding_dim).
        labels: Shape (n,).
        held: The holdout mask, of shape (n,): the samples that the model was not fitted on.
        searched: A mask of shape (n,) of the gallery's samples. Those in `held` are not searched.
    """
    in_gallery = searched & ~held
    is_query = held & np.isin(labels, labels[in_gallery])
    if is_query.any() and len(set(labels[in_gallery])) > 1:
        proxy_gallery = Gallery(embeddings[in_gallery], labels[in_gallery])
        gallery.calibrate(embeddings[is_query], labels[is_query], proxy_gallery)


def calibrate_gallery(
    gallery: Gallery,
    embeddings: Any,
    labels: np.ndarray,
    masks: tuple[np.ndarray, np.ndarray, np.ndarray],
    train_groups: np.ndarray | None,
    refit: Refit,
    seed: int,
) -> float | None:
    """Call `set_thresholds` and `set_confidence`, and return the result of the former.

    `masks` mark the training, gallery and held-out samples. If no held-out sample has a known
    class, a second model is fitted without a quarter of `train_groups`, or of the distinct samples.
    """
    train_mask, gallery_mask, holdout_mask = masks
    threshold = set_thresholds(gallery, embeddings, labels, *masks[:2], refit, seed=seed)
    if not np.isin(labels[holdout_mask], labels[gallery_mask & ~holdout_mask]).any():
        if train_groups is None:
            classes = torch.from_numpy(encode_labels(labels[train_mask])[0])
            samples = torch.as_tensor(embeddings[train_mask])
            train_groups = find_duplicate_embeddings([samples], classes).numpy()
        group_indices = encode_groups(train_groups)
        ranks = np.random.default_rng(seed).permutation(group_indices.max() + 1)
        holdout_mask = np.zeros_like(train_mask)
        holdout_mask[train_mask] = ranks[group_indices] < _HOLDOUT_SAMPLE_FRACTION * len(ranks)
        if not has_positive_and_negative_pairs(labels[train_mask & ~holdout_mask]):
            return threshold
        embeddings = refit(train_mask & ~holdout_mask)
    set_confidence(gallery, embeddings, labels, holdout_mask, gallery_mask)
    return threshold


@torch.no_grad()
def image_gallery(
    model: Any,
    split: ImageSplit,
    features: Tensor,
    fit: Callable[[Tensor, np.ndarray], MetricHead],
    *,
    seed: int = 0,
) -> tuple[Gallery, float | None]:
    """Build and calibrate the gallery of an image split.

    Args:
        model: The final `ImageModel`.
        split: The images and their roles.
        features: The backbone's features of those images, of shape (n_images, n_features).
        fit: Fits another head on features and labels, as `fit_head` does.
        seed: Seeds the choice of held-out classes and samples.

    Returns:
        The gallery, whose ids are absolute paths, and the result of `set_thresholds`.
    """
    labels, gallery_mask = split.images.names, split.gallery
    embeddings, ids = embed(model.head, features)[0], split.images.paths[gallery_mask]
    gallery = Gallery(embeddings[gallery_mask], labels[gallery_mask], ids, model=model)
    # Training photos classify new ones far better than a catalog does, if every class has some.
    is_example = split.train & ~gallery_mask & np.isin(labels, labels[gallery_mask])
    if np.isin(labels[gallery_mask], labels[is_example]).all():
        gallery.set_examples(embeddings[torch.from_numpy(is_example)], labels[is_example])
        gallery_mask = gallery_mask | is_example

    def refit_head(mask: np.ndarray) -> Tensor:
        mask = split.with_catalogue(mask)
        return embed(fit(features[mask], labels[mask]), features)[0]

    masks = split.train, gallery_mask, split.validation if split.validation.any() else split.queries
    groups = None if split.groups is None else split.groups[split.train]
    return gallery, calibrate_gallery(gallery, embeddings, labels, masks, groups, refit_head, seed)
