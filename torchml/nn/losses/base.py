"""Base class of `LMNNLoss` and `RGMLLoss`: input validation, pairing and the class memory."""

from typing import Any

import torch
from torch import Tensor, nn

from torchml.checks.tensors import require_positive_int
from torchml.devices import deferred_checks
from torchml.devices.error_flags import MAX_ZERO_STEPS, warn_about_zero_steps
from torchml.linalg import disable_autocast
from torchml.linalg.custom_backward import is_recomputing
from torchml.nn.distributed import should_all_gather
from torchml.nn.losses.batch import IndicesTuple, LossInputs, parse_arguments
from torchml.nn.losses.memory import ClassMemory
from torchml.nn.losses.supervision import PairedBatch, pair_samples
from torchml.private_api.torch_internals import is_func_transform_active

# If this fraction of its samples have a positive, a batch's labels may be valid only within it, so
# the memory counts only as far as it agrees with the batch. With fewer, it is the only signal.
_MIN_PAIRED_FRACTION = 0.1
# The weight of the spread penalty against class means. A larger one helps on unseen classes, and
# hurts under label noise. One such penalty suffices, so a well-paired batch keeps only its own.
_MEMORY_SPREAD = 1 / 3


class BatchLoss(nn.Module):
    """Finds the pairs in any supervision, and compares singleton anchors with a class memory.

    A singleton anchor is the only sample of its class in the batch. The spread penalty is
    `functional.reductions.spread_penalty`. `devices.deferred_checks` defines a static step.
    """

    memory: ClassMemory | None
    num_classes: int | None

    def _set_classes(self, num_classes: int | None, memory: bool) -> None:
        if num_classes is not None:
            require_positive_int("num_classes", num_classes)
        self.num_classes = num_classes
        self.memory = ClassMemory(num_classes) if memory else None

    def reset_parameters(self) -> None:
        if self.memory is not None:
            self.memory.reset_parameters()

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor | None = None,
        indices_tuple: IndicesTuple | None = None,
        ref_emb: Tensor | None = None,
        ref_labels: Tensor | None = None,
    ) -> Tensor:
        """Compute the scalar loss, with the arguments of pytorch-metric-learning's losses.

        Args:
            embeddings: The anchors, of shape (batch_size, embedding_dim).
            labels: Class indices of shape (batch_size,), with -100 for an unlabeled sample. Or a
                (batch_size, n_classes) matrix of 0s and 1s, in which samples that share a label
                match. Or the embeddings of a second view.
            indices_tuple: The triplets (a, p, n) or pairs (a, p, a, n) to learn from.
            ref_emb, ref_labels: The references to compare with, instead of the batch itself. With
                neither labels nor indices, sample i matches reference i.
        """
        arguments = embeddings, labels, indices_tuple, ref_emb, ref_labels
        has_class_labels = isinstance(labels, Tensor) and labels.ndim == 1 and ref_emb is None
        is_supported = has_class_labels and indices_tuple is None and self._supports_static_step()
        if torch.compiler.is_compiling() and not is_supported:
            return torch.compiler.disable(self._compute_loss)(*arguments)
        is_training = is_supported and self.training and isinstance(embeddings, Tensor)
        with deferred_checks.defer_checks(embeddings if is_training else None):
            return self._compute_loss(*arguments)

    def _compute_objective(self, batch: PairedBatch, spread: Tensor | float = 1) -> Tensor:
        """Evaluate the loss's formula, with the weight `spread` on its spread penalty."""
        raise NotImplementedError

    def _validate_inputs(self, inputs: LossInputs) -> None:
        """Queue the subclass's checks, which then share a transfer with the labels."""

    def _compute_zero_loss(self, embeddings: Tensor) -> Tensor:
        return embeddings[:0].sum()

    def _supports_static_step(self) -> bool:
        has_fixed_memory = self.memory is None or self.num_classes is not None
        return has_fixed_memory and not should_all_gather(self)

    def _compute_loss(self, *arguments: Any) -> Tensor:
        with deferred_checks.defer_checks():
            inputs = parse_arguments(arguments, all_gather=should_all_gather(self))
            with disable_autocast(inputs.anchors.embeddings):
                self._validate_inputs(inputs)
                if (batch := pair_samples(inputs, self.num_classes)) is None:
                    value = self._compute_zero_loss(inputs.anchors.embeddings)
                elif self.memory is None or batch.class_sizes is None:
                    value = self._compute_objective(batch)
                else:
                    value = self._compute_with_memory(self.memory, batch)
        warn_if_always_zero(self, value)
        return value

    def _compute_with_memory(self, memory: ClassMemory, batch: PairedBatch) -> Tensor:
        """Blend the loss within the batch and the singleton anchors' loss against the memory."""
        embeddings, _, _, labels, class_sizes, _ = batch
        is_singleton = class_sizes == 1
        has_singleton, is_due = is_singleton.any(), False
        if is_training_step := self._is_training_step():
            is_due = memory.start_step(embeddings, labels, has_singleton)
        if memory.embedding_dim != embeddings.shape[1] or _is_skippable(has_singleton | is_due):
            return self._compute_objective(batch)
        slots = memory.get_slots(labels)
        standardized = memory.standardize(embeddings, class_sizes > 0)
        if _is_skippable(has_singleton):
            value = self._compute_objective(batch)
        else:
            paired_count = (class_sizes > 1).sum()
            is_well_paired = paired_count >= _MIN_PAIRED_FRACTION * (class_sizes > 0).sum()
            batch_spread = _to_scalar(is_well_paired * 1.0)
            singletons = memory.pair_with_means(standardized, labels, slots, is_singleton)
            value = self._compute_objective(singletons, _MEMORY_SPREAD * (1 - batch_spread))
            if not _is_skippable(paired_count):
                weight = singletons.pairs.is_positive.sum(dtype=value.dtype)
                if not _is_skippable(is_well_paired):
                    agreement = memory.compute_agreement(standardized, slots)
                    weight = weight * (1 + batch_spread * (agreement - 1))
                fraction = weight / (weight + _to_scalar(paired_count)).clamp_min(1)
                value = self._compute_objective(batch, spread=batch_spread).lerp(value, fraction)
        if is_training_step and not _is_skippable(is_due):
            memory.update(embeddings, standardized, slots, class_sizes, is_due)
        return value

    def _is_training_step(self) -> bool:
        """Return False in evaluation, and when a transform or a checkpoint repeats the call."""
        is_eager = not torch.compiler.is_compiling()
        is_repeated = is_eager and (is_func_transform_active() or is_recomputing())
        return self.training and torch.is_grad_enabled() and not is_repeated

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "memory"):  # Save format 1 had no memory.
            is_default = state.get("smooth") or state.get("contrastive")
            self._set_classes(state.get("num_classes"), bool(is_default))


def warn_if_always_zero(loss: nn.Module, value: Tensor) -> None:
    """Warn if `loss` stays 0, at one host read. In a static step, the optimizer does that."""
    is_readable = not (deferred_checks.is_static() or is_func_transform_active() or value.is_meta)
    if is_readable and value.requires_grad:
        (values := vars(loss).setdefault("_recent_values", [])).append(value.detach())
        # Without negatives, RGML's coupling term leaves a rounding error instead of 0.
        is_due = len(values) == MAX_ZERO_STEPS
        if is_due and all(x.abs() < 1e-12 for x in vars(loss).pop("_recent_values")):
            warn_about_zero_steps(type(loss).__name__)


def _is_skippable(condition: Any) -> bool:
    """Return whether the host knows `condition` to be false. A tensor is never read."""
    return not isinstance(condition, Tensor) and not condition


def _to_scalar(value: Any) -> Tensor | float:
    return value if isinstance(value, Tensor) else float(value)
