"""Small grayscale image datasets, in memory and with pixels in [0, 1]."""

from pathlib import Path
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset


class Split(NamedTuple):
    """The `train` and `test` sets of (image, label) pairs, with images of shape (1, H, W)."""

    train: TensorDataset
    test: TensorDataset


def digits() -> Split:
    """Load scikit-learn's 1,797 handwritten digits of 8 × 8 pixels. Every third is a test image.

    Examples:
        >>> digits().train[0][0].shape
        torch.Size([1, 8, 8])
    """
    data = load_digits()
    # The pixel values of `load_digits` range from 0 to 16.
    images = torch.tensor(data.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(data.target)
    is_test = torch.arange(len(labels)) % 3 == 0
    return Split(*(TensorDataset(images[mask], labels[mask]) for mask in (~is_test, is_test)))


def fashion_mnist(root: str | Path = "data") -> Split:
    """Load Zalando's 60,000 training and 10,000 test images of clothing, of 28 × 28 pixels.

    Args:
        root: The directory to which the dataset is downloaded once.
    """
    from torchvision.datasets import FashionMNIST  # Slow to import, and only needed here.

    try:
        splits = [FashionMNIST(root, train=train, download=True) for train in (True, False)]
    except RuntimeError as error:
        raw = Path(root, "FashionMNIST/raw")
        raise OSError(f"cannot download Fashion-MNIST; unpack its .gz files into {raw}") from error
    return Split(*(TensorDataset(data.data.unsqueeze(1) / 255, data.targets) for data in splits))
