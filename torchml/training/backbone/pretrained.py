"""A pretrained network from timm or torchvision, with its preprocessing."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from torchml.datasets import Preprocessing
from torchml.nn import MetricHead
from torchml.training.backbone.pooling import normalize_block
from torchml.training.backbone.stages import STAGE_COUNT, HookedStages, TimmStages


class Backbone(nn.Module):
    """Maps preprocessed images to the features of a pretrained network.

    It starts frozen. Batch norm and dropout layers always stay in evaluation mode, so that small
    batches do not corrupt the running statistics.

    Args:
        name: A timm model, or a torchvision model such as "torchvision/resnet50". Either may end
            in the tag of its weights, as in "torchvision/resnet50.IMAGENET1K_V1".
        weights: The path of a state dict as timm or torchvision publishes it, or of a model saved
            by torchml. True downloads the pretrained weights, and False initializes them randomly.
        image_size: Resize whole images to this side length, or (height, width), instead of using
            the network's resize and center crop.
        features: "last" outputs the input of the classifier. "all" prepends the feature maps of up
            to four stages, each pooled in four ways, for `fit_head` to weight.
        legacy_stages: Locate the feature maps by tensor shapes, as models saved in formats 1 and 2
            did. `load` sets it, so that their outputs do not change.

    Attributes:
        network: The timm or torchvision module, without its classifier.
        width: The feature dimension.
        last_width: The dimension of the classifier's input, which is the last feature block.
        preprocess: Maps a PIL image to a tensor of shape (3, height, width).

    Shape:
        - Input: (batch_size, 3, height, width).
        - Output: (batch_size, `self.width`).

    Examples:
        >>> backbone = Backbone("test_resnet", weights=False, image_size=64, features="all")
        >>> backbone(torch.rand(2, 3, 64, 64)).shape == (2, sum(backbone.feature_blocks))
        True
    """

    def __init__(
        self,
        name: str = "resnet18.a1_in1k",
        weights: str | PathLike[str] | bool = True,
        image_size: int | Sequence[int] | None = None,
        features: Literal["last", "all"] = "last",
        *,
        legacy_stages: bool = False,
    ) -> None:
        super().__init__()
        from torchml.training.backbone.model_zoos import create_network  # timm is slow to import.

        if features not in ("last", "all"):
            raise ValueError(f'features must be "last" or "all", got {features!r}')
        size = None if image_size is None else _validate_image_size(image_size)
        self.name, self.features, self.legacy_stages = name, features, legacy_stages
        self.image_size = size if isinstance(image_size, Sequence) else image_size
        weights = weights if isinstance(weights, bool) else Path(weights)
        self.network, self.preprocess = create_network(name, weights, size)
        if size:
            resizing: dict[str, Any] = {"crop_pct": 1.0, "crop_mode": "squash"}
            self.preprocess = replace(self.preprocess, input_size=(3, *size), **resizing)
        self.network.eval().requires_grad_(False)
        images = torch.zeros(1, *self.preprocess.input_size)
        try:
            self.width = self.last_width = self.network(images).shape[1]
        except (AssertionError, RuntimeError) as error:
            shape = self.preprocess.input_size
            raise ValueError(f"{name} cannot take images of shape {shape}: {error}") from None
        if features == "all":
            self._stages: HookedStages | TimmStages
            if legacy_stages or name.startswith("torchvision/"):
                self._stages = HookedStages.from_network(self.network, images, legacy_stages)
            else:
                self._stages = TimmStages.from_network(self.network, images)
            self.width = sum(self.feature_blocks)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Migrate the pickles of formats 1 and 2."""
        if "_taps" in state:
            state["_stages"] = HookedStages(list(state.pop("_taps").values()))
        super().__setstate__({"features": "last", "legacy_stages": True} | state)

    @cached_property
    @torch.no_grad()
    def feature_blocks(self) -> tuple[int, ...]:
        """The dimensions of the output's consecutive blocks, to pass to `fit_head`."""
        images = next(self.parameters()).new_zeros(1, *self.preprocess.input_size)
        return tuple(block.shape[1] for block in self._compute_blocks(images))

    def unfreeze(self, stages: int) -> Self:
        """Make the last `stages` (0 to 4) trainable, freeze the others, and return `self`.

        A stage here is a quarter of the weight matrices, which matches ResNet-18's stages.
        """
        if stages not in range(STAGE_COUNT + 1):
            raise ValueError(f"stages must be from 0 to {STAGE_COUNT}, got {stages!r}")
        parameters = list(self.network.parameters())
        layer_starts = [index for index, parameter in enumerate(parameters) if parameter.ndim > 1]
        frozen_layer_count = len(layer_starts) * (STAGE_COUNT - stages) // STAGE_COUNT
        first_trainable = [0, *layer_starts[1:], len(parameters)][frozen_layer_count]
        for index, parameter in enumerate(parameters):
            parameter.requires_grad_(index >= first_trainable)
        return self

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def forward(self, images: Tensor) -> Tensor:
        blocks = self._compute_blocks(images)
        return blocks[0] if self.features == "last" else torch.cat(blocks, 1)

    def _compute_blocks(self, images: Tensor) -> list[Tensor]:
        images = images.contiguous(memory_format=torch.channels_last)
        if self.features == "last":
            return [self.network(images)]
        output, stages = self._stages.run_network(self.network, images)
        if stages:
            del stages[-1][0]  # The network's output replaces the last stage's average pooling.
        return [*(block for stage in stages for block in stage), normalize_block(output)]


def _validate_image_size(image_size: Any) -> tuple[int, int]:
    size = tuple(image_size) if isinstance(image_size, Sequence) else (image_size, image_size)
    if len(size) != 2 or not all(isinstance(side, Integral) and int(side) > 0 for side in size):
        raise ValueError(f"image_size must be one or two positive integers, got {image_size!r}")
    return int(size[0]), int(size[1])


class ImageModel(nn.Module):
    """A `Backbone` followed by a `MetricHead`, as `torchml run` trains it.

    Args:
        backbone: The feature extractor.
        head: A head with `backbone.width` input features.

    Shape:
        - Input: (batch_size, 3, height, width).
        - Output: (batch_size, embedding_dim), L2-normalized.
    """

    def __init__(self, backbone: Backbone, head: MetricHead) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    @property
    def preprocess(self) -> Preprocessing:
        """Maps a PIL image to a tensor of shape (3, height, width)."""
        return self.backbone.preprocess

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))
