"""Approximate search, with candidates from a faiss index."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchml.checks.copies import hash_samples
from torchml.search.candidates import CandidateSearch
from torchml.search.exclusions import Exclusions
from torchml.search.incremental import MAX_CHANGE_FRACTION
from torchml.search.neighbors import ExactSearch

# faiss's defaults visit one list or 16 nodes, and miss many neighbors. Higher values are slower.
_DEFAULT_PARAMETERS = {"nprobe": 32, "efSearch": 128}
# More candidates compensate for compressed and removed vectors, and take longer.
_CANDIDATES_PER_NEIGHBOR, _SPARE_CANDIDATES = 4, 20
# An index that needs no training is rebuilt only to drop removed vectors, at this fraction.
_MAX_REMOVED_FRACTION = 0.3
# Fewer samples are searched exactly, which takes no longer.
_MIN_SAMPLE_COUNT = 1024
# A vector with more duplicates stays out of the index: they would disconnect an HNSW graph.
_MAX_COPY_COUNT = 8
# IDMap has no `add`, and NSG can be added to only once. As an IVF quantizer, NSG is fine.
UNSUPPORTED_INDEX_PATTERN = re.compile(r"(?:^|[,(])(IDMap|NSG)")


class FaissIndex:
    """A faiss index that is kept consistent with a changing set of embeddings.

    A slot is the index of an embedding in the `SampleStore`.

    Args:
        description: A string for `faiss.index_factory`, then any search parameters after a space.
        embedding_dim: The dimension of the embeddings.

    Attributes:
        slots: For each vector in the index, its embedding's slot, or -1 if that was removed.
        trained_count: The number of embeddings it was trained on, or 0 before training.
    """

    def __init__(self, description: str, embedding_dim: int) -> None:
        if not isinstance(description, str):
            raise TypeError(f"index must be a string such as 'HNSW32', not {description!r}")
        if match := UNSUPPORTED_INDEX_PATTERN.search(description):
            raise ValueError(f"a faiss {match[1]} cannot be updated. Use 'HNSW32' or 'IVF4096,SQ8'")
        self.description, self.embedding_dim = description, embedding_dim
        self._create_index()

    def renumber_slots(self, is_removed: np.ndarray) -> np.ndarray:
        """Return `slots` as they are once those in the mask `is_removed` are freed."""
        return np.r_[np.where(is_removed, -1, (~is_removed).cumsum() - 1), -1][self.slots]

    def update(self, embeddings: Tensor) -> np.ndarray:
        """Add the missing `embeddings`, after retraining if the contents have changed.

        Returns:
            The slots that remain outside the index and need an exact search.
        """
        _, hash_indices, occurrences = hash_samples(embeddings).unique(True, True, True)
        is_indexable = (occurrences[hash_indices] <= _MAX_COPY_COUNT).cpu().numpy()
        indexed_slots = self.slots[self.slots >= 0]
        removed_count = len(self.slots) - len(indexed_slots)
        # The additions plus the removals since training.
        change_count = is_indexable.sum() + 2 * removed_count - self.trained_count
        is_stale = self._needs_training and change_count > MAX_CHANGE_FRACTION * self.trained_count
        is_stale |= removed_count > _MAX_REMOVED_FRACTION * len(self.slots)
        if is_stale or not is_indexable[indexed_slots].all():
            self._create_index()
        new_slots = np.setdiff1d(np.flatnonzero(is_indexable), self.slots)
        if len(new_slots) and len(self.slots) + len(new_slots) >= _MIN_SAMPLE_COUNT:
            vectors = embeddings if len(new_slots) == len(embeddings) else embeddings[new_slots]
            self._add_vectors(vectors.float().numpy(force=True), new_slots)
        return np.setdiff1d(np.arange(len(embeddings)), self.slots)

    def get_state(self, is_removed: np.ndarray) -> dict[str, Any]:
        """Return the fields of a saved gallery, which omits the slots in the mask `is_removed`."""
        # The file format fixes the keys: "width" is the dimension, and "rows" are the slots.
        state = {"description": self.description, "width": self.embedding_dim}
        state |= {"rows": self.renumber_slots(is_removed), "trained_rows": self.trained_count}
        return state | {"index": _import_faiss().serialize_index(self.index)}

    def load_state(self, state: dict[str, Any]) -> None:
        """Restore the result of `get_state`."""
        self.index, self.slots = state["index"], state["rows"]
        self.trained_count = state["trained_rows"]
        if isinstance(self.index, np.ndarray):  # A version 2 pickle holds the index itself.
            self.index = _import_faiss().deserialize_index(self.index)

    def _add_vectors(self, vectors: np.ndarray, slots: np.ndarray) -> None:
        if not self.trained_count:
            try:
                self.index.train(vectors)
            except RuntimeError:  # Fewer vectors than lists or centroids: search stays exact.
                self._create_index()
                return
            self.trained_count = len(vectors)
        self.index.add(vectors)
        self.slots = np.r_[self.slots, slots]

    def _create_index(self) -> None:
        faiss, (factory_string, _, parameters) = _import_faiss(), self.description.partition(" ")
        try:
            self.index = faiss.index_factory(self.embedding_dim, factory_string)
            for name, value in _DEFAULT_PARAMETERS.items():
                with suppress(RuntimeError):  # Each index type has only some of them.
                    faiss.ParameterSpace().set_index_parameter(self.index, name, value)
            faiss.ParameterSpace().set_index_parameters(self.index, parameters)
        except RuntimeError as error:
            message = f"faiss has no index {self.description!r} for dimension {self.embedding_dim}"
            raise ValueError(f"{message}. Try 'HNSW32' or 'IVF4096,SQ8 nprobe=64'") from error
        self.slots, self.trained_count = np.arange(0), 0
        self._needs_training = not self.index.is_trained


class FaissSearch(CandidateSearch):
    """Ranks the candidates of a faiss index by their exact distances.

    Args:
        embeddings: Shape (n_samples, embedding_dim).
        index: Is updated to hold `embeddings`.
    """

    def __init__(self, embeddings: Tensor, index: FaissIndex) -> None:
        super().__init__(embeddings)
        self.index = index
        self._unindexed_slots = torch.from_numpy(index.update(embeddings)).to(embeddings.device)
        if 0 < len(self._unindexed_slots) < len(embeddings):
            self._unindexed_search = ExactSearch(embeddings[self._unindexed_slots])

    def create_like(self, embeddings: Tensor) -> "FaissSearch":
        return FaissSearch(embeddings, FaissIndex(self.index.description, embeddings.shape[1]))

    def should_use_candidates(self, query_count: int, k: int) -> bool:
        return len(self.embeddings) - len(self._unindexed_slots) >= _CANDIDATES_PER_NEIGHBOR * k

    def find_candidates(self, queries: Tensor, k: int, excluded: Exclusions) -> Tensor:
        count = _CANDIDATES_PER_NEIGHBOR * k + _SPARE_CANDIDATES
        entries = self.index.index.search(queries.float().numpy(force=True), count)[1]
        candidates = np.where(entries < 0, -1, self.index.slots[entries])
        slots = torch.from_numpy(candidates).to(queries.device)
        if exact_count := min(count, len(self._unindexed_slots)):
            indices = self._unindexed_search.find_neighbors(queries, exact_count)
            slots = torch.cat([slots, self._unindexed_slots[indices]], 1)
        is_excluded = excluded.is_excluded(slots)
        # Too many excluded candidates may have displaced neighbors from either source.
        return slots.masked_fill(is_excluded | (is_excluded.sum(1, keepdim=True) > count - k), -1)


def _import_faiss() -> Any:
    try:
        import faiss
    except ImportError as error:
        raise ImportError("a gallery with an index needs faiss: pip install faiss-cpu") from error
    return faiss
