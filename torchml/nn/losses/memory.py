"""A memory bank of class means, for anchors that have no positive in their batch."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchml.devices.deferred_checks import copy_to_device
from torchml.functional import Pairs
from torchml.functional.distances import standardize
from torchml.nn.losses.supervision import PairedBatch

# At this mean squared distance from its class mean, a sample moves the mean halfway. A nearer one
# nearly replaces it, since in a small class an older mean would be mostly the sample itself. A
# farther one may be mislabeled, and moves it little. Samples of other classes are at about 2.
_HALFWAY_DISTANCE = 0.6
# More class means as negatives include harder ones, and cost time in proportion.
_MAX_NEGATIVES = 1024
# A smaller batch estimates the embeddings' center too poorly, so recent samples pad it.
_MIN_CENTER_SAMPLES = 16
# After this many consecutive steps without a singleton anchor, the means will probably never be
# read. From then on one step in each period updates them, since that is a third of a loss's time.
_IDLE_STEPS, _IDLE_PERIOD = 32, 16
# Bounds the memory when labels never recur. This is 512 MB in float32.
_MAX_ENTRIES = 2**27
# The mean of the samples' dot products with their class means, over its root mean square, where the
# agreement is 0 and 1. Meaningless labels give 0 ± 1/√n_classes, and true ones about 0.8.
_MIN_AGREEMENT, _FULL_AGREEMENT = 0.3, 0.55
_TENSOR_NAMES = "means", "counts", "recent", "recent_mask", "idle_steps"
_STATE_KEYS = "labels", "means", "counts", "recent"


class ClassMemory(nn.Module):
    """Running class means of standardized embeddings, allocated once and updated in place.

    A network may shift and rescale its outputs, which would make raw means stale. The tensors are
    not buffers: they follow the embeddings' device, and DDP need not broadcast them at each step,
    since every rank updates them from the same gathered batch.

    Labels, slots and masks are NumPy arrays in eager code, and tensors in a static step.

    Args:
        num_classes: If given, label k has slot k + 1. Otherwise slots are assigned on first use.
            Slot 0 stays empty, for samples that are not stored.
    """

    _host_idle_steps: int | None

    def __init__(self, num_classes: int | None = None) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Empty the memory."""
        self._previous_dims: set[int] = set()
        self._clear_tensors(torch.zeros(0, 0, device="cpu"))

    @property
    def embedding_dim(self) -> int:
        return self.means.shape[1]

    @property
    def slot_count(self) -> int:
        return 1 + (self.num_classes or len(self.slot_by_label))

    def start_step(self, embeddings: Tensor, labels: Any, has_singleton: Any) -> Any:
        """Allocate what a training step needs, and return whether it should update the means."""
        if (dim := embeddings.shape[1]) != self.embedding_dim:
            if dim in self._previous_dims and (isinstance(has_singleton, Tensor) or has_singleton):
                raise ValueError(
                    f"one class memory got embeddings of dimensions {self.embedding_dim} and {dim} "
                    "in turn. Give each its own loss, or pass memory=False"
                )
            self._previous_dims.add(dim)
            self._clear_tensors(embeddings)
        idle: Any = self._host_idle_steps
        if isinstance(labels, Tensor):
            self._allocate_slots(embeddings)
            idle = self.idle_steps if idle is None else self.idle_steps.fill_(idle)
            idle, self._host_idle_steps = idle.add_(1).masked_fill_(has_singleton, 0), None
        else:
            self.assign_slots(labels)
            self._allocate_slots(embeddings)
            idle = self._host_idle_steps = 0 if has_singleton else self._get_idle_steps() + 1
        return (idle <= _IDLE_STEPS) | (idle % _IDLE_PERIOD == 0)

    def assign_slots(self, labels: np.ndarray) -> None:
        """Give each new label a slot, while there is capacity."""
        if self.num_classes is None:
            slots, capacity = self.slot_by_label, _MAX_ENTRIES // self.embedding_dim
            new_labels = [label for label in dict.fromkeys(labels.tolist()) if label not in slots]
            for label in new_labels[: capacity - len(slots)]:
                slots[label] = len(slots) + 1

    def get_slots(self, labels: Any) -> Any:
        """Return each label's index in `means`."""
        if self.num_classes is not None:
            return labels + 1
        return np.array([self.slot_by_label.get(label, 0) for label in labels.tolist()])

    def standardize(self, embeddings: Tensor, is_labeled: Any) -> Tensor:
        """Center the labeled embeddings and scale them to unit mean square. The others become 0."""
        self._allocate_slots(embeddings)
        mask = copy_to_device(is_labeled, embeddings.device).to(embeddings.dtype).unsqueeze(1)
        is_needed = self.recent_mask.cumsum(0) + mask.sum() <= _MIN_CENTER_SAMPLES
        # The copy keeps `update` from changing a tensor that the backward pass has saved.
        return standardize(embeddings, mask, self.recent.clone(), self.recent_mask * is_needed)

    def pair_with_means(
        self, standardized: Tensor, labels: Any, slots: Any, is_singleton: Any
    ) -> PairedBatch:
        """Pair each singleton anchor with its class mean as the positive, and other means."""
        device, anchor_mask = standardized.device, None
        if isinstance(is_singleton, Tensor):
            # With no singleton anchor, the distances still need a scale.
            anchor_mask = (is_singleton | ~is_singleton.any()).unsqueeze(1)
            slots = slots * is_singleton
        elif not is_singleton.all():
            indices = copy_to_device(is_singleton.nonzero()[0], device)
            standardized = standardized.index_select(0, indices)
            labels, slots = labels[is_singleton], slots[is_singleton]
        slots, slot_count = copy_to_device(slots, device), self.slot_count
        # Subsample the means only if they exceed `_MAX_NEGATIVES` by more than 25%.
        if uses_all_means := slot_count <= 1.25 * _MAX_NEGATIVES:
            references, positives = torch.arange(slot_count, device=device), slots
        else:
            # The batch determines the sample, so every rank draws it, and no generator is used.
            stride = slot_count // _MAX_NEGATIVES
            sampled = torch.arange(0, stride * _MAX_NEGATIVES, stride, device=device)
            references = torch.cat([slots, (sampled + slots.sum()) % slot_count])
            positives = torch.arange(len(slots), device=device)
        is_empty = self.counts.index_select(0, references) == 0
        not_negative = (references == slots.unsqueeze(1)) | is_empty
        is_positive = ~is_empty.index_select(0, positives).unsqueeze(1)
        if anchor_mask is not None and not uses_all_means:
            anchor_mask = anchor_mask & pad(anchor_mask.mT, (0, _MAX_NEGATIVES), value=True)
        fraction = 1 - 1 / max(1, min(slot_count - 1, _MAX_NEGATIVES))
        pairs = Pairs(positives.unsqueeze(1), is_positive, not_negative, anchor_mask, fraction)
        means = self.means.index_select(0, references)
        return PairedBatch(standardized, means, pairs, labels, has_class_means=True)

    def compute_agreement(self, standardized: Tensor, slots: Any) -> Tensor:
        """Score from 0 to 1 how well `standardized` aligns with the stored means at `slots`."""
        means = self.means.index_select(0, copy_to_device(slots, self.means.device))
        products = torch.linalg.vecdot(standardized.detach(), means)
        agreement = (products.sum() / (products.norm() * products.norm(0).sqrt())).nan_to_num(0)
        return ((agreement - _MIN_AGREEMENT) / (_FULL_AGREEMENT - _MIN_AGREEMENT)).clamp(0, 1)

    @torch.no_grad()
    def update(
        self, embeddings: Tensor, standardized: Tensor, slots: Any, class_sizes: Any, is_due: Any
    ) -> None:
        """Move each class mean toward its samples, if `is_due` and the batch is finite."""
        is_written = copy_to_device((class_sizes > 0) & is_due, embeddings.device)
        is_written = is_written & (standardized.sum().abs() < torch.inf)
        slots = copy_to_device(slots, embeddings.device) * is_written
        class_sizes = copy_to_device(class_sizes, embeddings.device) * slots.sign()
        deltas = self.means.index_select(0, slots).sub_(standardized)
        counts = self.counts.index_select(0, slots)
        # The weight of the stored mean, in samples: 1 at `_HALFWAY_DISTANCE`.
        prior = deltas.norm(dim=1).pow_(4).div_((_HALFWAY_DISTANCE * self.embedding_dim) ** 2)
        deltas.div_(prior.clamp_max_(counts).add_(class_sizes).unsqueeze(1))
        candidate_mask = torch.cat([is_written.unsqueeze(1), self.recent_mask])
        recent_mask, order = candidate_mask.sort(dim=0, descending=True, stable=True)
        recent = torch.cat([embeddings, self.recent]).index_select(0, order[: len(self.recent), 0])
        if torch.compiler.is_compiling():  # A compiled backward pass may read the tensors again.
            vars(self).update({name: getattr(self, name).clone() for name in _TENSOR_NAMES})
        # Slot 0 has a count of 0, so its deltas are not finite.
        self.means.index_add_(0, slots, deltas.nan_to_num_(0, 0, 0), alpha=-1)
        self.counts.index_put_((slots,), counts.add_(class_sizes))
        self.recent.copy_(recent.nan_to_num_(0, 0, 0))
        self.recent_mask.copy_(recent_mask[:_MIN_CENTER_SAMPLES])

    def _get_idle_steps(self) -> int:
        return int(self.idle_steps if self._host_idle_steps is None else self._host_idle_steps)

    def _clear_tensors(self, like: Tensor) -> None:
        self.slot_by_label: dict[int, int] = {}
        self.means, self.counts = like.new_zeros(0, like.shape[1]), like.new_zeros(0)
        self.recent = like.new_zeros(_MIN_CENTER_SAMPLES, like.shape[1])
        self.recent_mask = like.new_zeros(_MIN_CENTER_SAMPLES, 1)
        # Eager code counts idle steps on the host, so that it can skip an update without a read.
        self.idle_steps = like.new_zeros((), dtype=torch.int64)
        self._host_idle_steps = 0

    def _allocate_slots(self, like: Tensor) -> None:
        """Have storage for every slot, on the device and in the dtype of `like`."""
        if self.means.device != like.device or self.means.dtype != like.dtype:
            with torch.inference_mode(False):
                self._map_tensors(lambda x: x.to(like if x.is_floating_point() else like.device))
        if (missing_count := self.slot_count - len(self.means)) > 0:
            # Grow by an extra 50%, to amortize reallocation.
            missing_count += len(self.means) // 2
            self.means = pad(self.means, (0, 0, 0, missing_count))
            self.counts = pad(self.counts, (0, missing_count))

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> None:
        for name in _TENSOR_NAMES:
            setattr(self, name, function(getattr(self, name)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a move to another device, but not a cast."""
        if (device := fn(self.counts[:0]).device).type == "meta":
            self.reset_parameters()
        else:
            self._map_tensors(lambda tensor: tensor.to(device))
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if len(self.means):
            labels = range(self.num_classes) if self.num_classes else self.slot_by_label
            destination[prefix + "labels"] = torch.tensor(list(labels), dtype=torch.int64)
            destination[prefix + "means"] = self.means[1 : self.slot_count].clone()
            destination[prefix + "counts"] = self.counts[1 : self.slot_count].clone()
            destination[prefix + "recent"] = self.recent[: int(self.recent_mask.sum())].clone()
            destination[prefix + "idle"] = torch.tensor(self._get_idle_steps())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """A state without a memory, as from before the first step, loads as an empty memory."""
        keys, errors = [prefix + key for key in _STATE_KEYS], args[-1]
        if not any(key in state_dict for key in keys):
            return self.reset_parameters()
        labels, means, counts, recent = (state_dict.get(key, torch.zeros(())) for key in keys)
        is_complete = means.ndim == 2 and labels.shape == counts.shape == means.shape[:1]
        if not is_complete or recent.shape[1:] != means.shape[1:]:
            return errors.append(f"the class memory under {prefix!r} is incomplete")
        if self.num_classes and not ((labels >= 0) & (labels < self.num_classes)).all():
            return errors.append(f"{keys[0]!r} does not fit num_classes={self.num_classes}")
        idle = int(state_dict.get(prefix + "idle", 0))
        self._restore_state(labels.numpy(force=True), means, counts, recent, idle)

    @torch.inference_mode(False)
    def _restore_state(
        self, labels: Any, means: Tensor, counts: Tensor, recent: Any, idle: int
    ) -> None:
        self._previous_dims = {means.shape[1]}
        self._clear_tensors(means)
        self.assign_slots(labels)
        self._allocate_slots(means)
        slots = self.get_slots(labels)
        self.means[slots], self.counts[slots] = means, counts
        self.recent[: len(recent)], self.recent_mask[: len(recent)] = recent, 1
        self._host_idle_steps = idle

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load save format 2: `places` (label to slot), `idle` and a variable-length `recent`."""
        saved_slots, idle = state.pop("places", None), state.pop("idle", 0)
        super().__setstate__(state)
        if saved_slots is not None and not len(self.means):
            self.reset_parameters()
        elif saved_slots is not None:
            labels = np.array(list(range(self.num_classes or 0) or saved_slots), np.int64)
            used = slice(1, 1 + len(labels))
            self._restore_state(labels, self.means[used], self.counts[used], self.recent, idle)
