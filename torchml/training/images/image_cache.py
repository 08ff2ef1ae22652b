"""Decode each image once, and crop every epoch's batches from the decoded pixels on the device."""

import os
from dataclasses import dataclass, replace
from math import ceil, prod
from shutil import disk_usage
from tempfile import TemporaryFile, gettempdir
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample
from torch.utils.data import DataLoader, Dataset

from torchml.checks.memory import get_free_memory
from torchml.datasets import ImageFolder, Preprocessing
from torchml.datasets.images.folder import MIN_CROP_FRACTION
from torchml.evaluation.batches import move_tensors
from torchml.training.images.decoding import ImageDecoder, normalize_pixels

# The cached side over the input's, for augmentation. The smallest crop then still has one cached
# pixel per input pixel. More would cost memory, and alias under bilinear sampling.
_OVERSAMPLING = 1.5
# The cache's limits, as fractions of what is free. Training needs the rest of the memory.
_MEMORY_FRACTION, _DISK_FRACTION = 0.25, 0.5
# A `grid_sample` coordinate outside the image. It reads 0, which is the mean color.
_PADDING_COORDINATE = 9


def cache_images(loader: DataLoader[Any], device: torch.device) -> DataLoader[Any]:
    """Rebuild a loader of an `ImageFolder`, to yield the same inputs on `device` from a cache.

    The uint8 cache goes in the device's memory if it fits, and otherwise in a memory-mapped
    temporary file. If neither has the capacity, `loader` is returned, and decodes in every epoch.
    """
    images: Any = loader.dataset
    resizing = images.preprocessing
    if images.augment:
        sides = (ceil(side * _OVERSAMPLING / resizing.crop_pct) for side in resizing.input_size[1:])
        resizing = replace(resizing, input_size=(3, *sides), crop_pct=1.0, crop_mode="squash")
    shape = len(images), *resizing.input_size[1:], 3
    memory_device = device if device.type == "cuda" else torch.device("cpu")
    # Each process has its own cache, and those on one machine share its RAM and disk.
    host_bytes = prod(shape) * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    memory_bytes = prod(shape) if device.type == "cuda" else host_bytes
    if memory_bytes <= _MEMORY_FRACTION * get_free_memory(memory_device):
        pixels = torch.empty(shape, dtype=torch.uint8, device=memory_device)
    elif host_bytes <= _DISK_FRACTION * disk_usage(gettempdir()).free:
        with TemporaryFile() as file:  # The system deletes it when the mapping is released.
            pixels = torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=shape))
    else:
        return loader
    original_sizes, start = torch.empty(len(images), 2), 0
    decoder = ImageDecoder(replace(images, preprocessing=resizing), exact=not images.augment)
    for batch, sizes in decoder.iterate_batches(device):
        stop = start + len(batch)
        pixels[start:stop], original_sizes[start:stop], start = batch, sizes, stop
    dataset = _CachedImages(images, images.labels, pixels, original_sizes, device)
    sampler, generator = loader.batch_sampler, loader.generator
    return DataLoader(dataset, batch_sampler=sampler, collate_fn=tuple, generator=generator)


@dataclass(eq=False)
class _CachedImages(Dataset[tuple[Tensor, int]]):
    """An `ImageFolder` whose batches come from `pixels`, collated, with inputs on `device`."""

    images: ImageFolder
    labels: np.ndarray
    pixels: Tensor
    original_sizes: Tensor
    device: torch.device

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        # Checkpoints fingerprint single samples, which must not depend on the cache or the device.
        return self.images[index]

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        pixels = self.pixels[move_tensors(torch.tensor(indices), self.pixels.device)]
        inputs = normalize_pixels(move_tensors(pixels, self.device), self.images.preprocessing)
        if self.images.augment:
            inputs = _crop_randomly(inputs, self.original_sizes[indices], self.images.preprocessing)
        # `train` encodes labels on the host, so device labels would cost a synchronization.
        return inputs, torch.from_numpy(self.labels[indices])


def _crop_randomly(images: Tensor, original_sizes: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Crop as `ImageFolder(augment=True)` does, then resize and crop as `preprocessing` does.

    The crops are drawn from torch's CPU generator, so they do not depend on the device.

    Args:
        images: Whole normalized images, squashed to shape (batch, 3, any height, any width).
        original_sizes: Their (width, height) before squashing, on the host, shape (batch, 2).
        preprocessing: Sets the output size, `crop_pct` and `crop_mode`.

    Returns:
        Shape (batch, *preprocessing.input_size).
    """
    _, height, width = preprocessing.input_size
    # Each of these is an (x, y) pair per image, in coordinates that span the image from -1 to 1.
    size_draws, position_draws = torch.rand(len(images), 4).chunk(2, 1)
    half_sizes = MIN_CROP_FRACTION + (1 - MIN_CROP_FRACTION) * size_draws
    centers = (1 - half_sizes) * (2 * position_draws - 1)
    visible_fractions = torch.full_like(half_sizes, preprocessing.crop_pct)
    if preprocessing.crop_mode != "squash":  # The aspect ratio is preserved.
        scales = half_sizes * original_sizes / torch.tensor([width, height])
        reduce = torch.amax if preprocessing.crop_mode == "border" else torch.amin
        visible_fractions *= reduce(scales, 1, keepdim=True) / scales
    axes = []
    for axis, length in enumerate((width, height)):
        offsets = visible_fractions[:, [axis]] * (torch.arange(1 - length, length, 2) / length)
        coordinates = centers[:, [axis]] + half_sizes[:, [axis]] * offsets
        coordinates[offsets.abs() > 1] = _PADDING_COORDINATE
        axes.append(move_tensors(coordinates, images.device))
    grid = torch.stack(torch.broadcast_tensors(axes[0][:, None], axes[1][:, :, None]), -1)
    return grid_sample(images, grid, align_corners=False)
