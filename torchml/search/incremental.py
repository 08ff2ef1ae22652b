"""Append and remove embeddings in amortized constant time, without preparing a search again.

Appended embeddings go to a growable buffer, and removed ones are marked in a mask. Prepared
state is rebuilt only after a proportional change, so its cost per change is constant.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchml.search.exclusions import Exclusions
from torchml.search.neighbors import ExactSearch, NeighborBlocks
from torchml.search.quantized import QuantizedSearch

# Prepared state is rebuilt after this fraction of its samples has changed. A higher fraction
# makes changes cheaper, and lets thresholds drift further from those of a new gallery.
MAX_CHANGE_FRACTION = 0.1
# Below this sample count, every change rebuilds: that is cheap, and single samples matter more.
_MIN_INCREMENTAL_COUNT = 128
# Up to this many appended embeddings are compared directly, which needs no preparation.
_MAX_PENDING_COUNT = 64
# Each segment is at least this many times as long as the next. A higher ratio gives fewer
# segments to search, and prepares each embedding more often.
_SEGMENT_RATIO = 4
# A full buffer grows by this factor. A higher one reallocates less often, and uses more memory.
_GROWTH_FACTOR = 1.25


def is_stale(change_count: int, sample_count: int) -> bool:
    """Whether state built from `sample_count` samples must be rebuilt after `change_count`."""
    tolerance = MAX_CHANGE_FRACTION * sample_count * (sample_count >= _MIN_INCREMENTAL_COUNT)
    return change_count > tolerance


def to_list(array: np.ndarray) -> list[Any]:
    """Return `array.tolist()`, except that nanosecond timestamps do not become integers."""
    return list(array) if array.dtype.kind in "mM" else array.tolist()


class GrowableArray:
    """A tensor or NumPy array with spare capacity along its first dimension.

    Attributes:
        values: A view of the entries. `append` never changes what an earlier view holds.
    """

    def __init__(self, values: Any) -> None:
        self.values = self._buffer = values

    def append(self, values: Any) -> None:
        """Copy `values` to the end. An array's dtype widens so that no value is converted."""
        if not len(values):
            return
        start, dtype = len(self.values), self.values.dtype
        if isinstance(values, np.ndarray) and values.dtype != dtype:
            # NumPy would promote numbers beside text to text, and large integers to floats.
            if start and values.dtype.kind != dtype.kind:
                values = np.fromiter(to_list(values), object)
            if values.dtype.kind == "O" != dtype.kind:
                self.values = self._buffer = np.fromiter(to_list(self.values), object)
            dtype = np.result_type(self.values, values) if start else values.dtype
        if (end := start + len(values)) > len(self._buffer) or dtype != self._buffer.dtype:
            shape = max(end, int(_GROWTH_FACTOR * start)), *values.shape[1:]
            is_tensor = isinstance(values, Tensor)
            self._buffer = values.new_empty(shape) if is_tensor else np.empty(shape, dtype)
            if start:
                self._buffer[:start] = self.values
        self._buffer[start:end] = values
        self.values = self._buffer[:end]


class IncrementalSearch(ExactSearch):
    """A prepared search, extended by appended embeddings and a removal mask.

    The leading embeddings are covered by prepared segments of decreasing length, and the last
    few are compared directly.

    Args:
        previous: A search over a prefix of `embeddings`, whose preparation is reused.
        embeddings: Shape (n_samples, embedding_dim).
        is_removed: A mask of shape (n_samples,) of the embeddings that are never returned.
    """

    def __init__(self, previous: ExactSearch, embeddings: Tensor, is_removed: np.ndarray) -> None:
        self.embeddings, self.scale = embeddings, previous.scale
        self._is_removed = torch.from_numpy(is_removed).to(embeddings.device)
        segments = [*previous._segments] if isinstance(previous, IncrementalSearch) else [previous]
        self._segments: list[ExactSearch] = segments
        count = len(embeddings) - sum(len(segment.embeddings) for segment in segments)
        if count > _MAX_PENDING_COUNT:
            while len(segments) > 1 and len(segments[-1].embeddings) < _SEGMENT_RATIO * count:
                count += len(segments.pop().embeddings)
            segments.append(QuantizedSearch(embeddings[-count:]))

    def iterate_neighbors(self, queries: Tensor, k: int, **_: Any) -> NeighborBlocks:
        """Yield the indices of shape (n_queries, k) of the nearest embeddings, as one block."""
        candidates, start = [], 0
        for segment in self._segments:
            is_removed = self._is_removed[start : start + len(segment.embeddings)]
            excluded = Exclusions(mask=is_removed if is_removed.any() else None)
            indices = segment.find_neighbors(queries, min(k, len(is_removed)), excluded=excluded)
            candidates.append(indices + start)
            start += len(is_removed)
        pending_indices = torch.arange(start, len(self.embeddings), device=queries.device)
        indices = torch.cat([*candidates, pending_indices.expand(len(queries), -1)], 1)
        # NaN sorts after infinity, which a remaining embedding can reach by overflow.
        distances = self.compute_distances(queries, indices)
        distances.masked_fill_(self._is_removed[indices], torch.nan)
        yield slice(None), indices.gather(1, distances.argsort(stable=True)[:, :k])
