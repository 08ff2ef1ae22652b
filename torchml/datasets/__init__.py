"""Image sets and folders, splits, and batches that hold several rows of each class."""

from torchml.datasets.image_folder import ImageFolder
from torchml.datasets.images import Split, digits, fashion_mnist
from torchml.datasets.preprocessing import Preprocessing
from torchml.datasets.sampler import ClassBalancedSampler
from torchml.datasets.splits import hold_out, stratified_folds

__all__ = [
    "ClassBalancedSampler",
    "ImageFolder",
    "Preprocessing",
    "Split",
    "digits",
    "fashion_mnist",
    "hold_out",
    "stratified_folds",
]
