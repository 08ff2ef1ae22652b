"""Validate the arguments that a loss is called with."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchml.checks import IGNORE_INDEX
from torchml.checks.memory import require_memory
from torchml.checks.tensors import may_overflow, raise_if_not_finite
from torchml.devices import deferred_checks
from torchml.linalg import promote_to_float32
from torchml.nn.distributed import all_gather_samples, get_rank_offset

IndicesTuple = Sequence[Tensor]


class LabeledEmbeddings(NamedTuple):
    """Embeddings in at least float32, with int64 class indices, a boolean matrix or no labels."""

    embeddings: Tensor
    labels: Tensor | None

    def get_class_indices(self) -> Tensor:
        """Return each sample's class index, which for a label matrix is that of its first label."""
        assert self.labels is not None
        return self.labels if self.labels.ndim == 1 else self.labels.byte().argmax(1)

    def gather_ranks(self) -> "LabeledEmbeddings":
        embeddings, labels = self
        if labels is not None:
            labels = all_gather_samples(labels.to(embeddings.device, torch.int64)).to(labels.dtype)
        return LabeledEmbeddings(all_gather_samples(embeddings), labels)

    def raise_range_error(self, name: str, allows_overflow: bool) -> None:
        """Raise if a labeled embedding is the reason why `is_in_range` is false."""
        embeddings = self.embeddings.detach()
        if self.labels is not None and self.labels.ndim == 1:
            is_unlabeled = self.labels.to(embeddings.device) == IGNORE_INDEX
            embeddings = embeddings.masked_fill(is_unlabeled.unsqueeze(1), 0)
        if not allows_overflow:
            raise_if_not_finite(embeddings, name)
        if embeddings.isfinite().all() and not is_in_range(embeddings):
            raise ValueError(
                f"{name} reach {embeddings.abs().max():.1e}, too large to square in "
                f"{embeddings.dtype}. Rescale the data, or lower the learning rate"
            )


class LossInputs(NamedTuple):
    """A loss's arguments. Without `references`, the anchors are compared with each other.

    Attributes:
        may_overflow: Whether the embeddings come from float16, where `GradScaler` handles NaN.
    """

    anchors: LabeledEmbeddings
    references: LabeledEmbeddings | None
    indices: IndicesTuple | None
    may_overflow: bool

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of anchors and of references."""
        return len(self.anchors.embeddings), len((self.references or self.anchors).embeddings)

    @property
    def has_class_labels(self) -> bool:
        """Whether each sample has one class index, and the samples are compared with each other."""
        labels = self.anchors.labels
        return labels is not None and labels.ndim == 1 and self.references is None

    def gather_ranks(self) -> "LossInputs":
        """Return the inputs of all ranks, with the indices shifted to match."""
        anchors, references, indices, _ = self
        if indices is not None:
            offsets = [get_rank_offset(x.embeddings) for x in (anchors, references or anchors)]
            indices = [x.to(anchors.embeddings.device, torch.int64) for x in indices]
            axes = zip(indices, _get_axes(indices), strict=True)
            indices = [all_gather_samples(tensor + offsets[axis]) for tensor, axis in axes]
        anchors, references = anchors.gather_ranks(), references and references.gather_ranks()
        return self._replace(anchors=anchors, references=references, indices=indices)

    def concatenate_views(self) -> "LossInputs":
        """Return two views as one batch, in which a sample's only positive is its other view."""
        views = torch.cat([self.anchors.embeddings, (self.references or self.anchors).embeddings])
        indices = torch.arange(len(views), device=views.device)
        pairs = indices, indices.roll(len(views) // 2), indices[:0], indices[:0]
        return self._replace(anchors=LabeledEmbeddings(views, None), references=None, indices=pairs)


def parse_arguments(arguments: tuple[Any, ...], all_gather: bool) -> LossInputs:
    """Validate the arguments of `BatchLoss.forward`, gathered from all ranks if `all_gather`."""
    embeddings, labels, indices_tuple, ref_emb, ref_labels = arguments
    has_two_arguments = indices_tuple is None and ref_emb is None and ref_labels is None
    if has_two_views := has_two_arguments and is_second_view(labels, embeddings):
        labels, ref_emb = None, labels
    anchors, references = _parse_samples(embeddings, labels, "embeddings", "labels"), None
    # pytorch-metric-learning's wrappers pass a batch as its own references.
    if ref_emb is embeddings and ref_labels is labels and labels is not None:
        ref_emb = ref_labels = None
    if ref_emb is not None:
        references = _parse_samples(ref_emb, ref_labels, "ref_emb", "ref_labels")
        _validate_references(anchors, references, indices_tuple is not None)
    elif ref_labels is not None:
        raise ValueError("ref_labels are the labels of ref_emb, which is missing")
    elif labels is None and indices_tuple is None:
        raise ValueError("no positives are defined. Pass labels, indices_tuple or ref_emb")
    indices = None if indices_tuple is None else tuple(indices_tuple)
    inputs = LossInputs(anchors, references, indices, may_overflow(embeddings))
    if indices is not None:
        _validate_indices(indices, inputs.shape)
    inputs = inputs.gather_ranks() if all_gather else inputs
    inputs = inputs.concatenate_views() if has_two_views else inputs
    if not deferred_checks.is_static():  # A static step checks the values where it masks them.
        # The estimate is 32 bytes per (anchor, reference) pair.
        n_bytes, device = 32 * inputs.shape[0] * inputs.shape[1], embeddings.device
        require_memory(n_bytes, "a loss on so many samples", "smaller batches", device)
        sides = (inputs.anchors, "embeddings", embeddings), (inputs.references, "ref_emb", ref_emb)
        for samples, name, source in sides:
            if samples is not None:
                on_failure = partial(samples.raise_range_error, name, may_overflow(source))
                deferred_checks.queue_check(is_in_range(samples.embeddings), on_failure)
    return inputs


def is_in_range(embeddings: Tensor) -> Tensor:
    """Return whether `embeddings` are finite, and small enough to sum their distances."""
    flat = embeddings.detach().reshape(-1)
    return flat.dot(flat) < torch.finfo(flat.dtype).max / (8 * len(embeddings))


def is_second_view(labels: Any, embeddings: Any) -> bool:
    """Return whether `labels` holds embeddings too, as `SelfSupervisedLoss` takes them."""
    if not (isinstance(labels, Tensor) and isinstance(embeddings, Tensor)):
        return False
    if not labels.is_floating_point() or labels.ndim != 2 or labels.shape != embeddings.shape:
        return False
    # Soft labels are not taken for embeddings, so that they get their own error.
    return labels.requires_grad or bool(((labels < 0) | (labels > 1)).any())


def _get_axes(indices_tuple: IndicesTuple) -> tuple[int, ...]:
    """Return, for each tensor, 0 if it indexes the anchors and 1 if the references."""
    return (0, 1, 1) if len(indices_tuple) == 3 else (0, 1, 0, 1)


def _parse_samples(embeddings: Any, labels: Any, name: str, labels_name: str) -> LabeledEmbeddings:
    if not isinstance(embeddings, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(embeddings).__name__}")
    if len(shape := tuple(embeddings.shape)) != 2 or not embeddings.numel():
        expected = "shape (batch_size, embedding_dim) with at least one sample"
        raise ValueError(f"{name} must have {expected}, not {shape}")
    if labels is not None and len(labels := _parse_labels(labels, labels_name)) != shape[0]:
        raise ValueError(f"{labels_name} has {len(labels)} samples but {name} has {shape[0]}")
    return LabeledEmbeddings(promote_to_float32(embeddings), labels)


def _parse_labels(labels: Tensor, name: str) -> Tensor:
    if not isinstance(labels, Tensor):
        raise TypeError(f"{name} must be a tensor of class indices, not {type(labels).__name__}")
    expected = (
        f"{name} must have shape (batch_size,), one class index per sample, or be a "
        "(batch_size, n_classes) matrix of 0s and 1s"
    )
    if labels.ndim == 2 and labels.shape[1] > 1:
        message = f"{expected}, but it holds other values. If these are embeddings, pass ref_emb="
        deferred_checks.require_all((labels == 0) | (labels == 1), message)
        return labels != 0
    if labels.ndim != 1:
        raise ValueError(f"{expected}. It has shape {tuple(labels.shape)}")
    if labels.is_floating_point():
        message = f"{name} must be integer class indices, but some are fractions or NaN"
        deferred_checks.require_all(labels.frac() == 0, message)
    return labels.long()


def _validate_references(anchors: Any, references: Any, is_mined: bool) -> None:
    n_anchors, anchor_dim = anchors.embeddings.shape
    n_references, reference_dim = references.embeddings.shape
    if anchor_dim != reference_dim:
        raise ValueError(f"ref_emb has dimension {reference_dim} but embeddings has {anchor_dim}")
    if anchors.labels is not None and references.labels is not None:
        if anchors.labels.shape[1:] != references.labels.shape[1:]:
            raise ValueError("labels and ref_labels must both be class indices, or share columns")
    elif anchors.labels is not None or references.labels is not None:
        raise ValueError("with ref_emb, pass both labels and ref_labels, or neither")
    elif n_anchors != n_references and not is_mined:
        raise ValueError(
            f"ref_emb has {n_references} samples but embeddings has {n_anchors}. Without labels, "
            "sample i matches reference i. Pass labels and ref_labels to say otherwise"
        )


def _validate_indices(indices_tuple: IndicesTuple, shape: tuple[int, int]) -> None:
    if not all(isinstance(tensor, Tensor) and tensor.ndim == 1 for tensor in indices_tuple):
        raise TypeError("indices_tuple must hold one-dimensional tensors of sample indices")
    lengths = [len(tensor) for tensor in indices_tuple]
    is_triplets = len(lengths) == 3 and len(set(lengths)) == 1
    if not (is_triplets or (len(lengths) == 4 and lengths[0::2] == lengths[1::2])):
        raise ValueError(
            "indices_tuple must be a miner's triplets (anchors, positives, negatives) or pairs "
            f"(anchors, positives, anchors, negatives), but its tensors have lengths {lengths}"
        )
    if any(len(x) and (x.is_floating_point() or x.dtype == torch.bool) for x in indices_tuple):
        raise TypeError("indices_tuple must hold sample indices, as integers")
    with deferred_checks.defer_checks():
        for tensor, axis in zip(indices_tuple, _get_axes(indices_tuple), strict=True):
            message = f"indices_tuple points outside this batch of {shape[axis]} samples"
            deferred_checks.require_all((tensor >= 0) & (tensor < shape[axis]), message)
        deferred_checks.read_tensors()  # On a GPU, using an invalid index would abort the process.
