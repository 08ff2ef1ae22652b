"""Convert any kind of supervision to positive and negative pairs."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchml.checks import IGNORE_INDEX
from torchml.checks.memory import require_memory
from torchml.devices import deferred_checks
from torchml.devices.deferred_checks import read_tensors, require_all
from torchml.functional.pairs import Pairs, build_mined_masks, normalize_mask
from torchml.nn.losses.batch import IndicesTuple, LabeledEmbeddings, LossInputs, is_in_range

_RANGE_ERROR = "{} is out of range for num_classes={}. Index classes from 0, or raise num_classes"


class PairedBatch(NamedTuple):
    """The embeddings and pairs that `BatchLoss._compute_objective` takes.

    `labels` and `class_sizes` are NumPy arrays, from which eager code can tell what to skip. In a
    static step they are tensors, with -1 and 0 for an unlabeled sample.

    Attributes:
        references: None if the anchors are compared with each other.
        labels: Each anchor's class, if it has one.
        class_sizes: The number of samples of each anchor's class, if `LossInputs.has_class_labels`.
        has_class_means: Whether the references are the means in a `ClassMemory`.
    """

    anchors: Tensor
    references: Tensor | None
    pairs: Pairs
    labels: Any
    class_sizes: Any = None
    has_class_means: bool = False


def pair_samples(inputs: LossInputs, num_classes: int | None) -> PairedBatch | None:
    """Find the pairs that the supervision defines. Return None if no sample is labeled."""
    pair = _mask_unlabeled_samples if deferred_checks.is_static() else _drop_unlabeled_samples
    return pair(inputs, num_classes)


def _mask_unlabeled_samples(inputs: LossInputs, num_classes: int | None) -> PairedBatch:
    """Pair a batch with class labels, using the same operations and shapes for any labels."""
    embeddings, labels = inputs.anchors
    assert labels is not None
    labels = deferred_checks.copy_to_device(labels, embeddings.device)
    is_labeled = labels != IGNORE_INDEX
    if num_classes is not None:
        is_valid = labels == labels.clamp(0, num_classes - 1)
        require_all(is_valid == is_labeled, _RANGE_ERROR.format("a label", num_classes))
        is_labeled, labels = is_valid, labels.masked_fill(~is_valid, -1)
    is_unlabeled = ~is_labeled.unsqueeze(1)
    labeled = embeddings.detach().masked_fill(is_unlabeled, 0)
    if not inputs.may_overflow:
        message = "embeddings contains NaN or infinite values, or values too large to square"
        require_all(is_in_range(labeled), message)
    # At the mean of the others, an unlabeled sample does not shift the center of the distances.
    embeddings = (normalize_mask(is_labeled, labeled) @ labeled).where(is_unlabeled, embeddings)
    same_class = (labels.unsqueeze(1) == labels) & is_labeled
    pairs = Pairs.from_matches(same_class, is_labeled)
    return PairedBatch(embeddings, None, pairs, labels, same_class.sum(1))


def _drop_unlabeled_samples(inputs: LossInputs, num_classes: int | None) -> PairedBatch | None:
    """Pair any kind of batch after reading its labels."""
    anchors, labels, anchor_indices = _select_labeled(inputs.anchors)
    references, reference_indices = None, anchor_indices
    if inputs.references is not None:
        references, _, reference_indices = _select_labeled(inputs.references)
        dtype = torch.promote_types(anchors.dtype, references.dtype)
        anchors, references = anchors.to(dtype), references.to(dtype)
    if not len(anchors) or (references is not None and not len(references)):
        return None
    class_sizes = None
    if labels is not None:
        classes, counts = np.unique(labels, return_counts=True)
        if num_classes and len(invalid := classes[(classes < 0) | (classes >= num_classes)]):
            raise ValueError(_RANGE_ERROR.format(f"label {invalid[0]}", num_classes))
        class_sizes = counts[classes.searchsorted(labels)] if inputs.has_class_labels else None
        if inputs.has_class_labels and inputs.indices is None:
            pairs = Pairs.from_host(labels, anchors.device)
            return PairedBatch(anchors, None, pairs, labels, class_sizes)
    masks = _build_masks(inputs, anchors.device)
    mined = inputs.indices or ()
    if labels is None and len(mined) == 3 and (masks[0] & masks[1]).any():
        return _expand_triplets(anchors, anchors if references is None else references, mined)
    for dim, indices in enumerate([anchor_indices, reference_indices]):
        if indices is not None:
            masks = masks[0].index_select(dim, indices), masks[1].index_select(dim, indices)
    pairs = Pairs.from_masks(*masks)._replace(pools=labels is None)
    return PairedBatch(anchors, references, pairs, labels, class_sizes)


def _select_labeled(samples: LabeledEmbeddings) -> tuple[Tensor, np.ndarray | None, Tensor | None]:
    """Return the labeled embeddings, their classes, and their indices unless all are labeled."""
    embeddings, labels = samples
    if labels is None:
        return embeddings, None, None
    (classes,) = read_tensors(samples.get_class_indices())
    if (is_labeled := classes != IGNORE_INDEX).all():
        return embeddings, classes, None
    indices = deferred_checks.copy_to_device(np.flatnonzero(is_labeled), embeddings.device)
    return embeddings.index_select(0, indices), classes[is_labeled], indices


def _build_masks(inputs: LossInputs, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the positive and the negative mask, of shape (n_anchors, n_references)."""
    diagonal = torch.eye(*inputs.shape, dtype=torch.bool, device=device)
    is_self = diagonal & (inputs.references is None)
    labels, ref_labels = inputs.anchors.labels, (inputs.references or inputs.anchors).labels
    if labels is None or ref_labels is None:
        return _build_unlabeled_masks(inputs, is_self) if inputs.indices else (diagonal, ~diagonal)
    labels, ref_labels, is_valid = labels.to(device), ref_labels.to(device), ~is_self
    if labels.ndim == 2:
        matches = labels.float() @ ref_labels.float().mT > 0
    else:
        matches = labels.unsqueeze(1) == ref_labels
        is_valid &= (labels != IGNORE_INDEX).unsqueeze(1) & (ref_labels != IGNORE_INDEX)
    if inputs.indices is None:
        return matches & is_valid, ~matches & is_valid
    positives, negatives = build_mined_masks(inputs.indices, inputs.shape, device)
    _reject_pairs(positives & ~matches & is_valid, "a positive pair, but their labels differ")
    shares_label = matches & (is_valid | is_self)
    _reject_pairs(negatives & shares_label, "a negative pair, but they share a label")
    return positives & is_valid, negatives & is_valid


def _build_unlabeled_masks(inputs: LossInputs, is_self: Tensor) -> tuple[Tensor, Tensor]:
    indices = inputs.indices or ()
    positives, negatives = build_mined_masks(indices, inputs.shape, is_self.device)
    _reject_pairs((positives | negatives) & is_self, "a pair, but that is one sample")
    if len(indices) == 3:
        message = "indices_tuple has a triplet whose positive is also its negative"
        require_all(indices[1] != indices[2], message)
    elif len(indices[2]):
        _reject_pairs(positives & negatives, "both a positive and a negative pair")
    else:
        negatives = ~(positives.mT if inputs.references is None else positives) & ~is_self
    return positives, negatives


def _expand_triplets(anchors: Tensor, references: Tensor, triplets: IndicesTuple) -> PairedBatch:
    """Make each triplet an anchor, since one sample is both a positive and a negative."""
    n_bytes, device = 32 * len(triplets[0]) * len(references), anchors.device
    require_memory(n_bytes, "a loss on so many triplets", "fewer in a batch", device)
    anchor_indices, positives, negatives = (x.to(device, torch.int64) for x in triplets)
    columns = torch.arange(len(references), device=device)
    pairs = Pairs.from_masks(columns == positives.unsqueeze(1), columns == negatives.unsqueeze(1))
    return PairedBatch(anchors.index_select(0, anchor_indices), references, pairs, None)


def _reject_pairs(invalid_mask: Tensor, reason: str) -> None:
    def raise_error() -> None:
        first, second = invalid_mask.nonzero()[0].tolist()
        raise ValueError(
            f"indices_tuple makes samples {first} and {second} {reason}. Check the order of its "
            "tensors, and omit labels if only the indices should count"
        )

    deferred_checks.queue_check(~invalid_mask.any(), raise_error)
