"""The samples of a gallery, and the cached searches that are updated when they change."""

from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from torchml.checks.labels import to_label_array
from torchml.search.faiss_search import FaissIndex, FaissSearch
from torchml.search.identification import Examples, Identifier
from torchml.search.incremental import GrowableArray, IncrementalSearch, is_stale, to_list
from torchml.search.neighbors import ExactSearch
from torchml.search.quantized import QuantizedSearch
from torchml.search.reranking import Reranking

# Larger integer ids are hashes, from which default ids do not continue.
_MAX_COUNTER_ID = 2**53


class SampleStore:
    """Samples in consecutive slots. A removed sample keeps its slot until `reset`.

    A slot is an index into the stored arrays. A live sample is one that is not removed.

    `store[name]` has one entry per slot, for "embeddings", "ids", "is_removed" and "labels", which
    may be None. The cached properties return slots. The first access to one after a change mutates
    the store, and later ones are read-only.

    Args:
        embeddings: An empty tensor with the dimension, dtype and device of the store.
        faiss_index: The approximate index, or None for exact search.

    Attributes:
        change_count: The number of samples added or removed since the last `reset`.
        next_id: The next default id.
    """

    def __init__(self, embeddings: Tensor, faiss_index: FaissIndex | None) -> None:
        self.faiss_index, self.next_id, self._slot_by_id = faiss_index, 0, dict[Any, int]()
        self.examples: Examples | None = None
        columns = {"embeddings": embeddings, "ids": np.arange(0), "is_removed": np.zeros(0, bool)}
        self._columns = {name: GrowableArray(values) for name, values in columns.items()}
        self.reset()

    def __len__(self) -> int:
        return len(self._slot_by_id)

    def __getitem__(self, name: str) -> Any:
        return self._columns[name].values if name in self._columns else None

    def get_live_values(self, name: str) -> Any:
        """Return `self[name]` without the removed samples."""
        is_compact = (values := self[name]) is None or len(values) == len(self)
        return values if is_compact else values[~self["is_removed"]]

    def add(self, embeddings: Tensor, labels: Any, ids: Any) -> None:
        """Append samples, or raise and change nothing."""
        count, start = len(embeddings), len(self["ids"])
        if len(self) and (labels is None) != (self["labels"] is None):
            state = "no labels, so omit" if self["labels"] is None else "labels, so pass"
            raise ValueError(f"the gallery has {state} labels when adding samples")
        ids = self.next_id + np.arange(count) if ids is None else to_item_array(ids, count, "ids")
        columns = {"embeddings": embeddings, "ids": ids, "is_removed": np.zeros(count, bool)}
        slot_by_id = dict[Any, int]()
        for slot, key in enumerate(to_list(ids), start):
            if key in self._slot_by_id or slot_by_id.setdefault(key, slot) != slot:
                raise ValueError(f"the id {key!r} is repeated. To replace it, first remove it")
        if labels is None:
            self._columns.pop("labels", None)
        else:
            columns["labels"] = to_item_array(labels, count, "labels")
        for name, values in columns.items():
            self._columns.setdefault(name, GrowableArray(values[:0])).append(values)
        self._slot_by_id |= slot_by_id
        counters = (int(k) for k in slot_by_id if isinstance(k, Integral) and k < _MAX_COUNTER_ID)
        self.next_id = max(self.next_id, max(counters, default=-1) + 1)
        self._record_changes(count)

    def remove(self, ids: Any) -> None:
        """Mark the samples with these `ids` as removed, or raise and change nothing."""
        is_tuple_id = isinstance(ids, tuple) and ids in self._slot_by_id
        keys = [ids] if is_tuple_id else to_list(to_item_array(ids, None, "ids"))
        is_integer_mask = len(keys) == len(self) > 2 and set(keys) <= {0, 1}
        if is_integer_mask or any(isinstance(key, bool | np.bool_) for key in keys):
            raise TypeError("ids is a mask. With a boolean mask, pass gallery.ids[mask]")
        if missing_keys := [key for key in keys if key not in self._slot_by_id]:
            raise ValueError(f"the gallery has no sample with the id {missing_keys[0]!r}")
        self["is_removed"][[self._slot_by_id.pop(key) for key in set(keys)]] = True
        self._record_changes(len(keys))

    def reset(self, embeddings: Tensor | None = None) -> None:
        """Compact the slots and discard the searches, after replacing any `embeddings`."""
        if embeddings is not None:
            self._columns["embeddings"] = GrowableArray(embeddings)
        if len(self) < len(self["ids"]):
            if self.faiss_index:
                self.faiss_index.slots = self.faiss_index.renumber_slots(self["is_removed"])
            self._columns = {n: GrowableArray(self.get_live_values(n)) for n in self._columns}
            self._slot_by_id = {key: slot for slot, key in enumerate(self._slot_by_id)}
        self.change_count, self._initial_count = 0, len(self)
        self._prepared: dict[str, Any] = {}
        self._clear_cache()

    @cached_property
    def search(self) -> ExactSearch:
        """The nearest-neighbor search."""
        if not len(self):
            raise ValueError("the gallery is empty. Add samples before searching it")
        if not self._prepared:
            self.reset()
            embeddings, index = self["embeddings"], self.faiss_index
            search = FaissSearch(embeddings, index) if index else QuantizedSearch(embeddings)
            self._prepared = {"initial": search, "latest": search}
        elif self.change_count:
            arguments = self._prepared["latest"], self["embeddings"], self["is_removed"]
            self._prepared["latest"] = IncrementalSearch(*arguments)
        return self._prepared["latest"]

    @cached_property
    def reranking(self) -> Reranking:
        """The re-ranked search."""
        search, prepared = self.search, self._prepared
        prepared["reranking"] = prepared.get("reranking") or Reranking(prepared["initial"])
        if self.change_count:
            prepared["reranking"].update(search, self["is_removed"])
        return prepared["reranking"]

    @cached_property
    def identifier(self) -> Identifier:
        """The open-set classifier."""
        identifier = self._prepared.pop("identifier", None)
        if not (identifier and identifier.try_update(*self._get_samples())):
            _ = self.search  # Prepares the initial search, which may renumber the slots.
            identifier = Identifier(self._prepared["initial"], *self._get_samples(), self.examples)
        return self._prepared.setdefault("identifier", identifier)

    def _get_samples(self) -> tuple[Tensor, np.ndarray, np.ndarray]:
        if self["labels"] is None:
            raise ValueError("the gallery has no labels to identify a query by. Pass labels")
        return self["embeddings"], self["labels"], self["is_removed"]

    def _record_changes(self, count: int) -> None:
        self.change_count += count
        if is_stale(self.change_count, self._initial_count):
            self.reset()
        elif count:
            self._clear_cache()

    def _clear_cache(self) -> None:
        for name in ("search", "reranking", "identifier"):
            vars(self).pop(name, None)


def to_item_array(values: Any, count: int | None, name: str) -> np.ndarray:
    """Convert ids or labels, or a single one, to an array of shape (count,) without coercion."""
    if isinstance(values, np.ndarray | Tensor):
        values = values if values.ndim else values[None]
    elif isinstance(values, str | bytes) or not np.iterable(values):
        values = [values]
    elif not hasattr(values, "__array__"):
        values = list(values)
    array = to_label_array(values, count, name, "embeddings")
    if isinstance(values, list) and array.dtype == float and len(set(map(type, values))) > 1:
        array = np.array(values, dtype=object)  # Integers beside floats were rounded.
    if (is_missing := pd.isna(array)).any():
        raise ValueError(f"{name} is missing at index {is_missing.argmax()}")
    return array
