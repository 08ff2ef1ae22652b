"""Distinguish re-saved and resized duplicates of an image from images that are only similar."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from PIL import Image
from scipy.ndimage import laplace, maximum_filter
from scipy.sparse import coo_array
from scipy.spatial import KDTree

# A larger thumbnail separates more images, but is more sensitive to resizing.
_THUMBNAIL_SIDE = 16
# How far duplicates may differ: in root-mean-square luma as a fraction of their contrast, and in
# 8-bit levels for a patch's chroma and for the mean color. Higher limits merge shots of one scene.
_MAX_LUMA_RATIO, _MAX_CHROMA_ERROR, _MAX_MEAN_ERROR = 0.1, 3, 1.5
# JPEG's blocks and chroma subsampling have a fixed size in pixels, so the limits grow as the short
# side falls between these two values.
_FULL_SIDE, _MIN_SIDE = 110, 24
# Compression and resizing change the whole image. A higher peak-to-typical error is an edit.
_MAX_PEAK_RATIO = 6
# Each image is compared with this many nearest neighbors, within this many levels per patch.
_CANDIDATE_COUNT, _CANDIDATE_RADIUS = 8, 4
# A match is verified at this size, for a local edit of this many levels. A larger size or a lower
# threshold finds finer scratches, and mistakes more compression artifacts for them.
_VERIFICATION_SIDE, _EDIT_THRESHOLD = 128, 12


def make_thumbnail(image: Image.Image) -> np.ndarray:
    """Return an RGB `image` as uint8 YCbCr pixels of shape (16, 16, 3)."""
    size = _THUMBNAIL_SIDE, _THUMBNAIL_SIDE
    return np.asarray(image.resize(size, Image.Resampling.LANCZOS).convert("YCbCr"))


def group_duplicate_images(
    thumbnails: np.ndarray, short_sides: np.ndarray, read_image: Callable[[int], Image.Image]
) -> np.ndarray:
    """Group the images that are exact, re-saved or resized duplicates.

    Every member of a group matches the group's first image directly, so the frames of a video do
    not form one group by transitivity.

    Args:
        thumbnails: The results of `make_thumbnail`, of shape (n_images, 16, 16, 3).
        short_sides: Each image's short side in pixels, of shape (n_images,).
        read_image: Maps an index to the full image. It is called only for probable duplicates.

    Returns:
        Group indices of shape (n_images,).
    """
    distinct, first, inverse = np.unique(thumbnails, axis=0, return_index=True, return_inverse=True)
    scales = _FULL_SIDE / short_sides[first].clip(_MIN_SIDE, _FULL_SIDE)

    @lru_cache(maxsize=4096)
    def read_grayscale(index: int) -> Image.Image:
        image = read_image(int(first[index])).convert("L")
        size = np.minimum(image.size, _VERIFICATION_SIDE).tolist()
        return image.resize(size, Image.Resampling.LANCZOS)

    def match_pairs(pairs: np.ndarray) -> np.ndarray:
        pixels = distinct[pairs].astype(np.float32)
        return _match_thumbnails(pixels[0], pixels[1], scales[pairs].max(0))

    def is_match(*pair: int) -> bool:
        return match_pairs(np.c_[list(pair)])[0] and not _has_local_edit(*map(read_grayscale, pair))

    pairs = _find_candidate_pairs(distinct)
    chunks = np.array_split(pairs, pairs.shape[1] // 4096 + 1, axis=1)
    pairs = pairs[:, np.concatenate([match_pairs(chunk) for chunk in chunks])]
    graph = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(len(distinct),) * 2)
    neighbors = (graph + graph.T).tolil().rows
    groups = np.full(len(distinct), -1)
    # The image with the most matches is the likeliest source of the others, so it seeds a group.
    for seed_index in np.argsort([-len(indices) for indices in neighbors], kind="stable").tolist():
        stack, visited = [seed_index], {seed_index}
        while stack:
            if groups[index := stack.pop()] < 0 and (
                index == seed_index or is_match(seed_index, index)
            ):
                groups[index] = seed_index
                stack += [neighbor for neighbor in neighbors[index] if neighbor not in visited]
                visited.update(neighbors[index])
    return np.unique(groups, return_inverse=True)[1][inverse.ravel()]


def _find_candidate_pairs(thumbnails: np.ndarray) -> np.ndarray:
    """Return the index pairs of similar thumbnails, of shape (2, n_pairs)."""
    patches = _average_patches(thumbnails)
    keys = np.hstack([patches[..., 0], patches[..., 1:].mean(1)])
    radius = _CANDIDATE_RADIUS * keys.shape[1] ** 0.5
    _, neighbors = KDTree(keys).query(keys, _CANDIDATE_COUNT + 1, distance_upper_bound=radius)
    is_valid = (neighbors < len(keys)) & (neighbors != np.arange(len(keys))[:, None])
    return np.unique(np.sort([is_valid.nonzero()[0], neighbors[is_valid]], 0), axis=1)


def _match_thumbnails(first: np.ndarray, second: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return which pairs differ only by compression, with tolerances that grow with `scales`."""
    luma_errors, patch_errors = np.abs(first - second)[..., 0], _average_patches(first - second)
    rms_error = np.sqrt(np.square(luma_errors).mean((1, 2)))
    contrast = np.minimum(first[..., 0].std((1, 2)), second[..., 0].std((1, 2)))
    # Subsampling changes chroma only as far as it varies, which separates dull color variants.
    chroma_contrast = np.minimum(*(x[..., 1:].std((1, 2)).max(1) for x in (first, second)))
    chroma_limit = np.minimum(_MAX_CHROMA_ERROR * scales, _MAX_CHROMA_ERROR + chroma_contrast / 3)
    # The added levels allow for rounding.
    return (
        (rms_error <= _MAX_LUMA_RATIO * contrast + 0.5 * np.sqrt(scales))
        & (luma_errors.max((1, 2)) <= _MAX_PEAK_RATIO * rms_error + 2)
        & (np.abs(patch_errors[..., 1:]).max((1, 2)) <= chroma_limit)
        & (np.abs(patch_errors.mean(1)).max(1) <= _MAX_MEAN_ERROR * np.sqrt(scales))
    )


def _has_local_edit(*images: Image.Image) -> bool:
    """Return whether two images differ sharply where one is smooth, as a scratch does."""
    size = np.min([image.size for image in images], 0).tolist()
    pixels = [np.asarray(image.resize(size, Image.Resampling.LANCZOS), float) for image in images]
    errors = np.abs(pixels[0] - pixels[1])
    # Resizing and compression change an image most along its edges.
    edges = np.minimum(*(maximum_filter(np.abs(laplace(image)), 7) for image in pixels)) / 2
    return (errors - edges).max() > _EDIT_THRESHOLD + _MAX_PEAK_RATIO * np.median(errors)


def _average_patches(thumbnails: np.ndarray) -> np.ndarray:
    """Return the means over a 4 × 4 grid, of shape (n_images, 16, 3)."""
    patches = thumbnails.reshape(-1, 4, _THUMBNAIL_SIDE // 4, 4, _THUMBNAIL_SIDE // 4, 3)
    return patches.mean((2, 4), dtype=np.float32).reshape(-1, 16, 3)
