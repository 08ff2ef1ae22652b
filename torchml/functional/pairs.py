"""The positive and negative pairs that a loss is computed on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchml.devices.deferred_checks import copy_to_device, read_tensors
from torchml.private_api.torch_internals import is_func_transform_active

# The logit of an excluded pair. Unlike −∞, it cannot produce a NaN.
MASKED_LOGIT = -1e30


class Pairs(NamedTuple):
    """The positives and the negatives of each anchor, among the references.

    Without separate references, the samples of a batch are both anchors and references. An anchor
    that has no positive is excluded from a loss, together with its negatives.

    Attributes:
        classmates: Indices of references that are not negatives, of shape (n_anchors, k), padded
            with duplicates. With small classes this is far cheaper to search than a full mask.
        is_positive: Which of those are positives, of shape (n_anchors, k).
        not_negative: A mask of shape (n_anchors, n_references). Without separate references it
            can be None: the negatives are then all other samples that are not positives.
        present: A mask of the valid pairs, or None if all are valid. It broadcasts to
            (n_anchors, n_references).
        negative_share: The mean fraction of negatives among an anchor's references, if known on
            the host.
        pools: Whether an anchor without negatives is compared with those of the other anchors.

    Examples:
        >>> Pairs.from_labels(torch.tensor([0, 0, 1])).is_positive.sum(1)
        tensor([1, 1, 0])
    """

    classmates: Tensor
    is_positive: Tensor
    not_negative: Tensor | None = None
    present: Tensor | None = None
    negative_share: float | None = None
    pools: bool = False

    @classmethod
    def from_masks(cls, positives: Tensor, negatives: Tensor) -> "Pairs":
        """Build the pairs from two boolean masks of shape (n_anchors, n_references)."""
        padded_mask = pad(positives.byte(), (0, 1))
        values, indices = padded_mask.topk(int(positives.sum(1).max()) + 1)
        padding = padded_mask.argmax(1, keepdim=True)
        return cls(indices.where(values > 0, padding), values > 0, positives | ~negatives)

    @classmethod
    def from_labels(cls, labels: Tensor, indices_tuple: Sequence[Tensor] | None = None) -> "Pairs":
        """Build all pairs, or those in a miner's triplets (a, p, n) or pairs (a, p, a, n)."""
        if indices_tuple is None:
            return cls.from_host(read_tensors(labels)[0], labels.device)
        same_class = labels.unsqueeze(1) == labels
        positives, negatives = build_mined_masks(indices_tuple, same_class.shape, labels.device)
        return cls.from_masks(positives.fill_diagonal_(False) & same_class, negatives & ~same_class)

    @classmethod
    def from_host(cls, labels: np.ndarray, device: torch.device) -> "Pairs":
        """Build all pairs of a batch from `labels` in NumPy, and copy them to `device`."""
        order, sample_indices = labels.argsort(kind="stable"), np.arange(len(labels))[:, None]
        sorted_labels, (starts, ends) = labels[order], np.empty((2, len(labels), 1), np.int64)
        starts[order, 0] = sorted_labels.searchsorted(sorted_labels, "left")
        ends[order, 0] = sorted_labels.searchsorted(sorted_labels, "right")
        class_sizes = ends - starts
        positions = starts + np.arange(class_sizes.max())
        indices = np.where(positions < ends, order.take(positions, mode="clip"), sample_indices)
        paired_sizes = class_sizes[class_sizes > 1]
        fraction = 1 - float(paired_sizes.mean()) / len(labels) if len(paired_sizes) else 0.0
        is_positive = copy_to_device(indices != sample_indices, device)
        return cls(copy_to_device(indices, device), is_positive, negative_share=fraction)

    @classmethod
    def from_matches(cls, same: Tensor, present: Tensor) -> "Pairs":
        """Build all pairs of a batch, in shapes that do not depend on any value.

        Args:
            same: Which samples share a class, of shape (batch_size, batch_size).
            present: Which samples are labeled, of shape (batch_size,).
        """
        indices = torch.arange(len(same), device=same.device)
        valid_mask = present.unsqueeze(1) & present
        is_positive = same & (indices != indices.unsqueeze(1)) & valid_mask
        return cls(indices.expand_as(same), is_positive, same | ~present, valid_mask)

    def keep_negatives_(self, matrix: Tensor, fill: float) -> Tensor:
        """Set the entries of an (n_anchors, n_references) `matrix` to `fill`, except negatives."""
        if self.not_negative is not None:
            return matrix.masked_fill_(self.not_negative, fill)
        scatter = matrix.scatter if is_func_transform_active() else matrix.scatter_
        return scatter(1, self.classmates, fill)

    def count_negatives(self, dtype: torch.dtype) -> Tensor:
        """Return each anchor's number of negatives as a column, or 0 if it has no positive."""
        if self.not_negative is not None:
            counts = (~self.not_negative).sum(1, keepdim=True, dtype=dtype)
            return counts * self.is_positive.any(1, keepdim=True)
        positive_counts = self.is_positive.sum(1, keepdim=True, dtype=dtype)
        return (len(positive_counts) - 1 - positive_counts) * positive_counts.sign()

    def mean_weights(self, like: Tensor, total: float = 1) -> Tensor:
        """Return weights that sum to `total` over the valid pairs, shaped and typed as `like`."""
        if self.present is None:
            return torch.full_like(like, total / like.numel())
        return total * normalize_mask(self.present.expand_as(like), like)


def build_mined_masks(
    indices_tuple: Sequence[Tensor], shape: Sequence[int], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the positive and negative masks of triplets (a, p, n) or pairs (a, p, a, n)."""
    indices = [tensor.to(device, torch.int64) for tensor in indices_tuple]
    positives, negatives = torch.zeros(2, *shape, dtype=torch.bool, device=device)
    positives[indices[0], indices[1]] = True
    negatives[indices[2 if len(indices) == 4 else 0], indices[-1]] = True
    return positives, negatives


def normalize_mask(mask: Tensor, like: Tensor, dim: int | None = None) -> Tensor:
    """Return the weights of a mean over `mask`, in the dtype of `like`. An empty mask gives 0."""
    weights = mask.to(like.dtype)
    return weights / weights.sum(dim, keepdim=True).clamp_min(1)
