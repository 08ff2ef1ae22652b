"""Each class's mean and scatter, accumulated from batches without storing the samples."""

from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchml.stats.axes import compute_principal_axes
from torchml.stats.samples import LabeledSamples, WeightedClasses
from torchml.stats.shrinkage import Shrinkage, ShrinkageAmount, select_shrinkage

# The shrinkage is selected on a buffer of about this many samples, from at most this many classes.
# A larger buffer makes the selection more reliable, and a saved model larger.
_BUFFER_SIZE, _MAX_BUFFERED_CLASSES = 10_000, 500


class ClassMoments(NamedTuple):
    """The running statistics of one class.

    Attributes:
        size: The number of samples seen.
        mean: Their mean, of shape (n_features,).
        factor: F with at most 2·n_features rows, where FᵀF sums the centered outer products.
        buffer: The first few samples.
    """

    size: int
    mean: Tensor
    factor: Tensor
    buffer: Tensor

    @classmethod
    def create_empty(cls, batch: Tensor) -> Self:
        """Create the statistics of no samples, with the features, dtype and device of `batch`."""
        return cls(0, torch.zeros_like(batch[0]), batch[:0].clone(), batch[:0].clone())

    def add_batch(self, batch: Tensor, capacity: int) -> Self:
        """Return the statistics with `batch` added, and at most `capacity` buffered samples."""
        # Shifting by a real sample first leaves exact zeros in a constant feature.
        shifted = batch - batch[0]
        shifted_mean = shifted.mean(0)
        size, delta = self.size + len(batch), batch[0] + shifted_mean - self.mean
        between = delta * (self.size * len(batch) / size) ** 0.5
        factor = torch.cat([self.factor, shifted.sub_(shifted_mean), between[None]])
        if len(factor) > 2 * factor.shape[1]:
            factor = torch.linalg.qr(factor, mode="r").R
        buffer = torch.cat([self.buffer[:capacity], batch[: max(0, capacity - len(self.buffer))]])
        return type(self)(size, self.mean + delta * (len(batch) / size), factor, buffer)


def get_buffer_capacity(class_index: int, n_classes: int) -> int:
    """Return the buffer capacity of a class, with classes indexed by first appearance."""
    capacity = _BUFFER_SIZE // min(n_classes, _MAX_BUFFERED_CLASSES)
    return capacity if class_index < _MAX_BUFFERED_CLASSES else 0


def concatenate_buffers(moments: list[ClassMoments]) -> LabeledSamples:
    """Concatenate the buffered samples of all classes."""
    buffers = [stats.buffer for stats in moments if len(stats.buffer)]
    sizes = torch.tensor([len(buffer) for buffer in buffers], device=buffers[0].device)
    return LabeledSamples.from_unsorted(torch.cat(buffers), torch.repeat_interleave(sizes))


def compute_between_factor(moments: list[ClassMoments]) -> Tensor:
    """Return B of shape (n_classes, n_features), where BᵀB is the between-class covariance."""
    means = torch.stack([stats.mean for stats in moments])
    sizes = means.new_tensor([stats.size for stats in moments])
    class_indices = torch.arange(len(means), device=means.device)
    return WeightedClasses.from_labels(class_indices, sizes).compute_between_factor(means)


def select_streaming_shrinkage(
    moments: list[ClassMoments], amount: ShrinkageAmount, seed: int
) -> Shrinkage:
    """Select the shrinkage on the buffered samples, and apply it to the scatter of all samples."""
    shrinkage = select_shrinkage(concatenate_buffers(moments), amount, seed)
    dof = max(1, sum(stats.size - 1 for stats in moments))
    factors = torch.cat([stats.factor for stats in moments])
    scalings = [shrinkage.axes.scales]
    (axes,) = compute_principal_axes(factors, lambda x: x.mT @ x * (2 / dof), scalings)
    return replace(shrinkage, axes=axes)
