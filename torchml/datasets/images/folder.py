"""A dataset of image files, usually from a directory with one subdirectory per class."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from torchml.checks.class_indices import attach_classes, extend_classes
from torchml.checks.copies.images import group_duplicate_images, make_thumbnail
from torchml.checks.labels import factorize_labels, is_unlabeled, match_labels
from torchml.datasets.images import layout
from torchml.datasets.images.decoding import estimate_white_levels, read_image
from torchml.datasets.images.preprocessing import Preprocessing
from torchml.datasets.images.scanning import list_images

# The minimum fraction of each side that a random crop retains.
MIN_CROP_FRACTION = 0.7
# Thumbnails are made from about this size, to which a JPEG decodes quickly.
_PREVIEW_SIDE = 256


@dataclass(frozen=True)
class ImageFolder(Dataset[tuple[Tensor, int]]):
    """A dataset of (preprocessed image, class index) pairs. Create one with `scan`.

    Attributes:
        root: The root directory of the dataset.
        files: Each image's path relative to `root`.
        labels: Indices into `classes`, of shape (n_images,). They carry `classes`, so the scores
            compare two datasets by class name even if their indices differ.
        classes: The class names.
        skipped: The visible files that are not images, or that are in no class's directory.
        preprocessing: Converts an image to a tensor.
        augment: Whether each image is randomly cropped before `preprocessing`.
    """

    reads_files = True  # A loader for an accelerator gets worker processes for such a dataset.

    root: Path
    files: list[str]
    labels: np.ndarray
    classes: list[str]
    skipped: list[str]
    preprocessing: Preprocessing
    augment: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", attach_classes(self.labels, self.classes))

    @classmethod
    def scan(
        cls,
        root: str | os.PathLike[str],
        preprocessing: Preprocessing,
        *,
        labelled: bool = True,
        classes: Sequence[str] | None = None,
        class_level: layout.ClassLevel = "auto",
    ) -> Self:
        """List the images under `root` at any depth, except hidden files and directories.

        Classes are numbered in sorted order. The splits of one dataset, such as data/train and
        data/val, get the same class indices and white levels.

        Args:
            root: A directory with one subdirectory per class.
            preprocessing: Converts an image to a tensor.
            labelled: If False, images may also be directly in `root`, with the class "".
            classes: Another dataset's `classes`, which retain their indices. New ones follow.
            class_level: The depth of the class directories, "last" for the innermost, or "auto".

        Raises:
            ValueError: `class_level` is "auto", and the layout does not determine the classes.
        """
        files, skipped = list_images(root := Path(root), labeled=labelled)
        if labelled and class_level == "auto" and (splits := layout.extract_splits(files)):
            # Splits inside each class's directory are harmless, since they are not read as classes.
            outer = {file.partition("/")[0] for file in files}
            names = filter(layout.parse_split, outer) if len(outer) > 1 else filter(None, splits[0])
            if listing := ", ".join(sorted(set(names))):
                raise ValueError(f"{root} holds the splits {listing}. Scan one, or use read_images")
        labels = np.array(layout.infer_labels(files, class_level if labelled else 1), object)
        if (drop_mask := is_unlabeled(labels) & labelled).all():
            raise ValueError(f"{root} has no labeled images. The label -100 means unlabeled")
        siblings = layout.list_preceding_splits(root) if labelled and classes is None else []
        for path in reversed(siblings):
            with suppress(OSError, ValueError):  # A sibling may be a file, or have no classes.
                previous = cls.scan(path, preprocessing, class_level=class_level)
                classes, preprocessing = previous.classes, previous.preprocessing
                break
        skipped, files = [*skipped, *compress(files, drop_mask)], [*compress(files, ~drop_mask)]
        return cls.from_files(root, files, labels[~drop_mask], skipped, preprocessing, classes)

    @classmethod
    def from_files(
        cls,
        root: Path,
        files: list[str],
        names: Sequence[str] | np.ndarray,
        skipped: list[str],
        preprocessing: Preprocessing,
        known_classes: Sequence[str] | None = None,
    ) -> Self:
        """Create a dataset from `files` and each one's class name in `names`.

        `known_classes` retain their indices, and the other classes follow in sorted order. The
        remaining arguments are the attributes. Unset white levels are estimated from the files.
        """
        classes = [] if known_classes is None else known_classes
        classes = extend_classes(classes, factorize_labels(names)[1].tolist())
        if not preprocessing.white and (white := estimate_white_levels([root / f for f in files])):
            preprocessing = replace(preprocessing, white=white)
        return cls(root, files, match_labels(names, classes), classes, skipped, preprocessing)

    @property
    def names(self) -> np.ndarray:
        """Each image's class name, of shape (n_images,)."""
        return np.array(self.classes)[self.labels]

    @property
    def paths(self) -> np.ndarray:
        """Each image's absolute path as text, of shape (n_images,)."""
        return np.array([os.path.abspath(self.root / file) for file in self.files])

    def copy_groups(self) -> np.ndarray:
        """Return group indices (n_images,), equal for exact, re-saved or resized duplicates."""
        return group_duplicate_images(*read_thumbnails(self), self.picture)

    def thumbnails(self) -> np.ndarray:
        """Decode every image to uint8 YCbCr pixels, of shape (n_images, 16, 16, 3).

        Raises:
            OSError: Some files cannot be decoded. The message names all of them.
        """
        return read_thumbnails(self)[0]

    def drop_unreadable(self) -> tuple[Self, dict[str, str]]:
        """Decode every image once, and separate those that fail.

        Returns:
            The dataset of readable images, which may be empty, and the error message for each
            other entry of `files`.
        """
        results = zip(self.files, _map_in_threads(self._try_thumbnail, self.files), strict=True)
        errors = {file: result for file, result in results if isinstance(result, str)}
        return self.subset(np.flatnonzero([file not in errors for file in self.files])), errors

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        """Return the dataset of the images at `indices`, with the same class indices."""
        return replace(self, files=[self.files[i] for i in indices], labels=self.labels[indices])

    def picture(self, index: int) -> Image.Image:
        """Return the RGB image at `index`, before preprocessing."""
        path, settings = self.root / self.files[index], self.preprocessing
        return read_image(path, settings.white, apply_icc=settings.apply_icc)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, int]]:
        # The crops are sampled here, since the threads would sample them in any order.
        crops = torch.rand(len(indices), 4).tolist() if self.augment else [None] * len(indices)
        return _map_in_threads(self._load_sample, indices, crops)

    def _load_sample(self, index: int, crop: list[float] | None) -> tuple[Tensor, int]:
        image = self.picture(index)
        if crop:
            # `crop` holds four uniform values in [0, 1): for the width, height, left and top.
            size, fractions = np.array(image.size), np.array(crop[:2])
            crop_size = np.ceil(size * (MIN_CROP_FRACTION + (1 - MIN_CROP_FRACTION) * fractions))
            corner = np.floor((size - crop_size + 1) * crop[2:])
            image = image.crop((*corner, *(corner + crop_size)))
        return self.preprocessing(image), int(self.labels[index])

    def _try_thumbnail(self, file: str) -> tuple[np.ndarray, int] | str:
        settings = self.preprocessing
        try:
            image = read_image(self.root / file, settings.white, _PREVIEW_SIDE, settings.apply_icc)
        except OSError as error:
            return str(error)
        return make_thumbnail(image), min(image.size)


def read_thumbnails(images: ImageFolder) -> tuple[np.ndarray, np.ndarray]:
    """Return `images.thumbnails()`, and the short side of the image that each was made from."""
    results = _map_in_threads(images._try_thumbnail, images.files)
    if errors := [result for result in results if isinstance(result, str)]:
        raise OSError(".\n".join(errors))
    thumbnails, short_sides = zip(*results, strict=True)
    return np.stack(thumbnails), np.array(short_sides)


def _map_in_threads(function: Callable[..., Any], *arguments: Sequence[Any]) -> list[Any]:
    if len(arguments[0]) == 1:  # Starting a thread can take longer than reading one image.
        return list(map(function, *arguments))
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        return list(pool.map(function, *arguments))
