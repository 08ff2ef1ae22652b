"""The resizing and normalization that a pretrained network expects."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from torchml.datasets.images.decoding import WhiteLevels, convert_to_rgb
from torchml.storage.pickles import migrate_attributes


@migrate_attributes(_resize="resize")
@dataclass(frozen=True)
class Preprocessing:
    """Maps a PIL image of any mode to a float32 tensor of shape (3, height, width).

    All attributes but the last two are those of timm's data config.

    Attributes:
        input_size: The output's shape.
        interpolation: The name of the resampling filter.
        mean: Subtracted from each channel, after scaling to [0, 1].
        std: Divides each channel.
        crop_pct: The image is resized to `input_size / crop_pct`, and then center-cropped.
        crop_mode: "center" preserves the aspect ratio, and "squash" resizes both sides.
        white: The values that map to white in 16-bit and in floating-point images, by default
            (65535, 1). For signed data, an entry is the pair of values that map to black and to
            white. `ImageFolder.scan` estimates them from its directory.
        apply_icc: Whether an embedded ICC profile is applied, and `white` to 16-bit color. It is
            False in a model that was saved before version 0.3, so that its outputs stay the same.

    Examples:
        >>> Preprocessing((3, 8, 8))(Image.new("L", (20, 10))).shape
        torch.Size([3, 8, 8])
    """

    input_size: tuple[int, int, int]
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    crop_pct: float = 1.0
    crop_mode: str = "squash"
    # An interrupted run is identified by a hash of the other attributes' repr.
    white: WhiteLevels | None = field(default=None, repr=False)
    apply_icc: bool = field(default=True, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"apply_icc": False} | state)

    def __call__(self, image: Image.Image) -> Tensor:
        # NumPy, unlike torch, starts no threads, so many images can be processed in parallel.
        pixels = np.asarray(self.resize(convert_to_rgb(image, self.white, self.apply_icc)), "f4")
        # Broadcasting a whole pixel row is several times faster than broadcasting three channels.
        constants = np.array([self.mean, self.std], dtype=np.float32)
        mean, std = np.tile(constants, pixels.shape[1]).reshape(2, -1, 3)
        return torch.from_numpy((pixels / 255 - mean) / std).permute(2, 0, 1)

    @cached_property
    def resize(self) -> Any:
        """The torchvision `Compose` that resizes and crops an RGB PIL image."""
        from timm.data import create_transform  # Slow to import, and only needed here.

        names = "input_size", "interpolation", "crop_pct", "crop_mode", "mean"
        transform = create_transform(**{key: getattr(self, key) for key in names}, normalize=False)
        transform.transforms.pop()  # The conversion to a tensor.
        return transform
