"""Decode and resize image files to uint8 on the host, and normalize them on the device."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched, chain, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from torchml.datasets import ImageFolder, Preprocessing
from torchml.devices.loading import get_loader_options
from torchml.evaluation.batches import move_tensors

# More threads contend for the GIL, and decode no faster.
_MAX_THREADS = 16
# A CPU gains nothing from larger batches. With smaller ones, kernel launches limit a GPU.
_CPU_BATCH_SIZE, _ACCELERATOR_BATCH_SIZE = 32, 128


@dataclass
class ImageDecoder(Dataset[tuple[Tensor, Tensor]]):
    """Samples of uint8 pixels, shape (height, width, 3), and the file's (width, height).

    Attributes:
        images: The files, and the preprocessing that resizes and crops them.
        exact: Resize with Pillow, as `Preprocessing` does. Otherwise use torch's vectorized
            version of the same filter, which is several times faster and differs by at most
            2 of 255 levels.
    """

    reads_files = True  # `get_loader_options` gives such a dataset worker processes.

    images: ImageFolder
    exact: bool

    def __post_init__(self) -> None:
        from torchvision.transforms import Compose, Resize, v2  # Slow to import.

        preprocessing, to_tensor = self.images.preprocessing, v2.functional.pil_to_tensor
        resize, crop = preprocessing.resize.transforms
        steps = [resize, crop, to_tensor]
        has_kernel = preprocessing.interpolation in ("bilinear", "bicubic")
        if has_kernel and isinstance(resize, Resize) and not self.exact:
            steps = [to_tensor, v2.Resize(resize.size, resize.interpolation), crop]
        self.transform = Compose(steps)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = self.images.picture(index)
        return self.transform(image).permute(1, 2, 0), torch.tensor(image.size)

    def iterate_batches(self, device: torch.device) -> Iterator[list[Tensor]]:
        """Yield host batches in order. Later ones are decoded while `device` works on this one."""
        batch_size = _CPU_BATCH_SIZE if device.type == "cpu" else _ACCELERATOR_BATCH_SIZE
        options = get_loader_options(self, batch_size, device)
        if options.get("num_workers"):
            # Without its own generator, a loader advances the global random state.
            yield from DataLoader(self, batch_size, generator=torch.Generator(), **options)
            return
        with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
            batches = batched(range(len(self)), batch_size)
            submitted = (pool.map(self.__getitem__, indices) for indices in batches)
            # `pairwise` submits the next batch before it returns the current one.
            for samples, _ in pairwise(chain(submitted, [iter(())])):
                yield default_collate(list(samples))


def normalize_pixels(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Map uint8 (batch, height, width, 3) to channels-last float32 (batch, 3, height, width)."""
    mean, std = np.array([preprocessing.mean, preprocessing.std])
    # Broadcasting over whole image rows vectorizes; over three channels it does not.
    constants = np.tile([-mean / std, 1 / (255 * std)], pixels.shape[2]).astype(np.float32)
    bias, scale = move_tensors(torch.from_numpy(constants), pixels.device)
    return torch.addcmul(bias, pixels.flatten(2), scale).view(pixels.shape).permute(0, 3, 1, 2)
