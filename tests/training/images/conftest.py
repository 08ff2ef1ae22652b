import numpy as np
import pytest
import torch
from PIL import Image

from torchml.datasets import ImageFolder
from torchml.training import Backbone


@pytest.fixture(autouse=True)
def _disable_tf32():
    """TF32 convolutions, CUDA's default, round too coarsely to compare two code paths."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def backbone(tiny_weights):
    return Backbone("test_resnet", tiny_weights, 32)


@pytest.fixture
def images(photos, backbone):
    return ImageFolder.scan(photos, backbone.preprocess)


@pytest.fixture(scope="session")
def smooth_photos(tmp_path_factory):
    """Two classes of low-frequency images, in landscape, portrait and square shapes."""
    root, rng = tmp_path_factory.mktemp("smooth"), np.random.default_rng(0)
    for index, size in enumerate([(400, 300), (240, 420), (300, 300), (500, 250)] * 2):
        (directory := root / str(index % 2)).mkdir(exist_ok=True)
        image = Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8))
        image.resize(size, Image.Resampling.BICUBIC).save(directory / f"{index}.jpg", quality=95)
    return root
