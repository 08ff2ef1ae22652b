"""Group near-duplicate images: shots of one scene, which leak if they are split."""

import numpy as np
import torch
from scipy.ndimage import uniform_filter
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn.functional import normalize

# Two images are linked below this fraction of the median squared distance in their class. A higher
# value finds shots from more distant angles, and starts to link different objects.
_MAX_INTRA_CLASS_RATIO = 0.55
# They must also be below this fraction of the squared distance to any other class. Otherwise they
# may only have a common style, such as a white background, and grouping them would bias the scores.
_MAX_INTER_CLASS_RATIO = 0.9
# Below this squared distance they are always linked, even if the whole class is one scene.
_LINK_DISTANCE = 0.01
# A larger group is split by lowering the threshold, down to the distance of a still video's frames.
_MAX_GROUP_SIZE, _MIN_THRESHOLD = 50, 0.001
# File names without zero padding sort as 109, 11, 110, so consecutive frames may be two apart.
_MAX_FRAME_OFFSET = 2
# More neighbors connect more of a long sequence. Larger subsets take longer.
_NEIGHBOR_COUNT, _CLASS_SUBSET_SIZE, _SUBSET_SIZE = 10, 200, 5000
# The number of color indices that `_quantize_colors` can return: 4 × 32 × 32.
_COLOR_COUNT = 4096


def group_near_duplicates(thumbnails: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Group the images of each class that are much more similar than is typical of it.

    Args:
        thumbnails: The results of `make_thumbnail`, in file order, of shape (n_images, 16, 16, 3).
        labels: Class indices of shape (n_images,).

    Returns:
        The index of the first image of each image's group, of shape (n_images,).
    """
    palette, step = np.zeros(_COLOR_COUNT, bool), len(labels) // _SUBSET_SIZE + 1
    for start in range(0, len(labels), _SUBSET_SIZE):
        palette[_quantize_colors(thumbnails[start : start + _SUBSET_SIZE])] = True
    subset = _compute_descriptors(thumbnails[::step], palette)
    groups, order = np.arange(len(labels)), labels.argsort(kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if len(members) > 1:
            descriptors = _compute_descriptors(thumbnails[members], palette)
            is_positive = torch.from_numpy(labels[::step] == labels[members[0]])
            # A descriptor has a squared norm of 1/2, or less if the image is uniform.
            chunks = (1 - 2 * (x @ subset.mT) for x in descriptors.split(_CLASS_SUBSET_SIZE))
            negative_distances = torch.cat(
                [x.masked_fill_(is_positive, torch.inf).amin(1) for x in chunks]
            )
            components = _find_components(descriptors, negative_distances.numpy())
            groups[members] = members[np.unique(components, return_index=True)[1][components]]
    return groups


def _quantize_colors(thumbnails: np.ndarray) -> np.ndarray:
    """Return each pixel's color index, among 4 levels of luma and 32 of each chroma channel."""
    return ((thumbnails // np.array([64, 8, 8])) @ [1024, 32, 1]).reshape(len(thumbnails), -1)


def _compute_descriptors(thumbnails: np.ndarray, palette: np.ndarray) -> Tensor:
    """Concatenate a blurred layout, robust to shifts, and a color histogram, robust to angles."""
    blurred = uniform_filter(thumbnails.astype(np.float32), (1, 3, 3, 1))[:, ::2, ::2]
    layout = (blurred - blurred.mean((1, 2), keepdims=True)) * np.array([1, 2, 2], np.float32)
    bins = torch.from_numpy((palette.cumsum() - 1)[_quantize_colors(thumbnails)])
    counts = torch.zeros(len(bins), int(palette.sum())).scatter_add(1, bins, torch.ones(bins.shape))
    blocks = torch.from_numpy(layout).flatten(1), counts.sqrt()
    return torch.cat([normalize(block) for block in blocks], 1) / 2


def _find_components(descriptors: Tensor, negative_distances: np.ndarray) -> np.ndarray:
    """Link one class's images, given each one's squared distance to the nearest other class."""
    count = len(descriptors)
    # Each image is also its own neighbor, which changes no component.
    nearest = [
        torch.cdist(chunk, descriptors).topk(min(_NEIGHBOR_COUNT + 1, count), largest=False)
        for chunk in descriptors.split(_CLASS_SUBSET_SIZE)
    ]
    distances, neighbors = (torch.cat(chunks).numpy() for chunks in zip(*nearest, strict=True))
    distances = np.square(distances)
    median = torch.pdist(descriptors[:: count // _CLASS_SUBSET_SIZE + 1]).square().quantile(0.5)
    negative_distances = np.minimum(negative_distances[:, None], negative_distances[neighbors])
    is_distinctive = distances < _MAX_INTER_CLASS_RATIO * negative_distances
    distances[~is_distinctive & (distances >= _LINK_DISTANCE)] = np.inf
    threshold = max(_MAX_INTRA_CLASS_RATIO * float(median), _LINK_DISTANCE)
    # Images that are also adjacent in file order are video frames, which form long chains.
    offsets = np.abs(neighbors - np.arange(count)[:, None])
    is_consecutive = (distances < threshold) & (offsets <= _MAX_FRAME_OFFSET)

    def connect_images(is_link: np.ndarray) -> np.ndarray:
        pairs = is_link.nonzero()[0], neighbors[is_link]
        graph = coo_array((is_link[is_link], pairs), shape=(count, count))
        return connected_components(graph, directed=False)[1]

    while threshold > _MIN_THRESHOLD:
        if np.bincount(connect_images(distances < threshold)).max() <= _MAX_GROUP_SIZE:
            break
        threshold *= 0.8
    return connect_images((distances < threshold) | is_consecutive)
