"""Class-balanced (P × K) batches, in which every anchor has positives."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.utils.data import DataLoader, Dataset, Sampler

from torchml.checks.features import Array
from torchml.checks.labels import IGNORE_INDEX, encode_labels
from torchml.devices.loading import get_loader_options
from torchml.nn.distributed import is_distributed
from torchml.storage.pickles import migrate_attributes


@migrate_attributes(_labelled="_labeled_indices", _batches="_batch_count", _divided="_is_sharded")
class ClassBalancedSampler(Sampler[list[int]]):
    """A `DataLoader`'s `batch_sampler` that draws classes uniformly, then samples within each.

    No sample appears twice in a batch. A small class contributes all its samples, and more classes
    fill the batch; if there are too few classes, each contributes more samples. An epoch has about
    as many samples as the dataset, cycles through the classes, and is shuffled anew. Singleton
    classes serve as negatives, in at most half of a batch if the other classes can fill the rest.
    Under `torch.distributed`, the processes draw from disjoint shards, whatever their seeds.

    Args:
        labels: Numbers or text of shape (n_samples,). Samples labeled -100 are never drawn.
        batch_size: The number of samples per batch, up to the number of labeled samples.
        rows_per_class: The number of samples to draw from each class in a batch.
        seed: Seeds the batches. By default it is drawn from torch's generator.

    Attributes:
        classes: Class indices of shape (n_samples,), with -100 for unlabeled samples.

    Examples:
        >>> labels = list("aaaabbbb")
        >>> sampler = ClassBalancedSampler(labels, batch_size=4, rows_per_class=2)
        >>> [sorted(labels[index] for index in batch) for batch in sampler]
        [['a', 'a', 'b', 'b'], ['a', 'a', 'b', 'b']]
    """

    _is_sharded = True

    def __init__(
        self,
        labels: Array,
        batch_size: int = 128,
        rows_per_class: int = 4,
        *,
        seed: int | None = None,
    ) -> None:
        if not 2 <= rows_per_class <= batch_size:
            raise ValueError(f"{rows_per_class=} must be from 2 to {batch_size=}")
        self.classes = encode_labels(labels, name="labels")[0]
        self._labeled_indices = np.flatnonzero(self.classes != IGNORE_INDEX)
        if not (labeled_count := len(self._labeled_indices)):
            raise ValueError("labels is empty or all -100, so there is nothing to sample")
        self._batch_count = -(-labeled_count // batch_size)
        self.batch_size, self.rows_per_class = min(batch_size, labeled_count), rows_per_class
        self.seed = int(torch.randint(2**62, ())) if seed is None else seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration yield the batches of `epoch`, as when resuming."""
        self.epoch = epoch

    @contextmanager
    def undivided(self) -> Iterator[None]:
        """Disable sharding within this context, for a caller that distributes the batches."""
        self._is_sharded = False
        try:
            yield
        finally:
            self._is_sharded = True

    def __len__(self) -> int:
        return self._batch_count

    def __iter__(self) -> Iterator[list[int]]:
        epoch, self.epoch = self.epoch, self.epoch + 1
        indices = self._select_shard(epoch)
        sizes = np.unique(self.classes[indices], return_counts=True)[1]
        is_singleton = np.repeat(sizes == 1, sizes)
        singletons = np.random.default_rng(self.seed).permutation(indices[is_singleton])
        anchor_indices, batch_size = indices[~is_singleton], min(self.batch_size, len(indices))

        # The singletons are spread over the epoch, and the next epoch continues with the rest.
        max_singletons_per_batch = min(batch_size // 2, max(batch_size - 2, 0))
        singleton_count = min(len(singletons), len(self) * max_singletons_per_batch)
        singleton_count = max(singleton_count, len(self) * (batch_size - len(anchor_indices)))
        offsets = epoch * singleton_count + np.arange(len(self) + 1) * singleton_count // len(self)
        sizes, samples_per_class = sizes[sizes > 1], self.rows_per_class
        max_anchor_count = batch_size - singleton_count // len(self)
        while np.minimum(sizes, samples_per_class).sum() < max_anchor_count:
            samples_per_class += 1
        rng, class_offsets = np.random.default_rng([self.seed, epoch]), sizes.cumsum() - sizes
        class_queue = chain.from_iterable(rng.permutation(len(sizes))[::-1] for _ in count())
        for start, stop in pairwise(offsets):
            batch, batch_classes, anchor_count = list[int](), set[int](), batch_size - stop + start
            while len(batch) < anchor_count:
                if (label := int(next(class_queue))) not in batch_classes:
                    batch_classes.add(label)
                    size = min(samples_per_class, int(sizes[label]), int(anchor_count) - len(batch))
                    positions = rng.choice(sizes[label], size, replace=False)
                    batch += anchor_indices[class_offsets[label] + positions].tolist()
            yield batch + singletons.take(range(start, stop), mode="wrap").tolist()

    def _select_shard(self, epoch: int) -> np.ndarray:
        """Return this process's sample indices for `epoch`, sorted by class."""
        indices = self._labeled_indices
        if not (self._is_sharded and is_distributed()):
            return indices[self.classes[indices].argsort(kind="stable")]
        # Classes are cut into chunks, which are assigned round-robin. The processes' seeds may
        # differ, so only the epoch seeds this.
        rng = np.random.default_rng(epoch)
        indices = rng.permutation(indices)
        indices = indices[self.classes[indices].argsort(kind="stable")]
        labels, sizes = self.classes[indices], np.bincount(self.classes[indices])
        chunk_counts = np.maximum(sizes // self.rows_per_class, 1)
        # Singletons are assigned last, so that the other classes are distributed evenly too.
        order = np.lexsort((rng.random(len(sizes)), sizes == 1))
        offsets = np.empty_like(chunk_counts)
        offsets[order] = chunk_counts[order].cumsum() - chunk_counts[order]
        chunk_indices = offsets[labels] + np.arange(len(indices)) % chunk_counts[labels]
        if chunk_counts.sum() < (world_size := distributed.get_world_size()):
            raise ValueError(f"{len(indices)} samples are too few for {world_size} processes")
        return indices[chunk_indices % world_size == distributed.get_rank()]


def balanced_loader(
    data: Dataset[Any],
    labels: Tensor | np.ndarray,
    batch_size: int = 128,
    rows_per_class: int = 4,
    seed: int | None = None,
    device: torch.device | None = None,
) -> DataLoader[Any]:
    """Create a `DataLoader` with a `ClassBalancedSampler`.

    Args:
        data: The dataset.
        labels, rows_per_class, seed: As in `ClassBalancedSampler`.
        batch_size: Reduced to fit the dataset, and to a multiple of the number of processes.
        device: The training device, by default the accelerator if there is one. For an
            accelerator, worker processes prefetch images.
    """
    world_size = distributed.get_world_size() if is_distributed() else 1
    batch_size = min(batch_size, len(labels)) // world_size * world_size
    sampler = ClassBalancedSampler(labels, batch_size, min(batch_size, rows_per_class), seed=seed)
    return DataLoader(data, batch_sampler=sampler, **get_loader_options(data, batch_size, device))
