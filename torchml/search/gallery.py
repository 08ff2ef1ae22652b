"""A store of embeddings for nearest-neighbor search and open-set identification."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchml.checks.class_indices import align_class_indices, get_classes
from torchml.checks.features import Array, to_float_tensor, validate_features
from torchml.checks.labels import match_labels
from torchml.checks.tensors import require_positive_int
from torchml.search.class_votes import compute_confidence
from torchml.search.faiss_search import UNSUPPORTED_INDEX_PATTERN, FaissIndex
from torchml.search.locking import ReadWriteLock
from torchml.search.open_set.calibration import Calibration, FalseAccept
from torchml.search.open_set.error_rates import ErrorRates, cross_validate_threshold
from torchml.search.provenance import compute_fingerprints
from torchml.search.store import SampleStore, to_item_array
from torchml.search.thresholds import validate_rate


class Neighbors(NamedTuple):
    """The result of `Gallery.search`, as arrays of shape (n_queries, k), nearest first.

    Attributes:
        ids: The ids of the neighbors.
        labels: Their labels, or None if the gallery has none.
        distances: Euclidean distances. Re-ranked distances are comparable only with each other.
    """

    ids: np.ndarray
    labels: Any
    distances: np.ndarray


class Identification(NamedTuple):
    """The result of `Gallery.identify`, as arrays of shape (n_queries,).

    Attributes:
        labels: The predicted label, even where `known` is false.
        known: False if the query is rejected as belonging to a class outside the gallery.
        confidence: The probability that the label is correct, given that the class is known.
    """

    labels: np.ndarray
    known: np.ndarray
    confidence: np.ndarray


class Gallery:
    """Embeddings to search by Euclidean distance. `torchml.save` and `torchml.load` store it.

    All methods are thread-safe, and searches run concurrently. `add` and `remove` take amortized
    constant time per sample.

    Args:
        embeddings: Shape (n_samples, embedding_dim). They are copied.
        labels: One label of any type per sample. Only `identify` needs them, and it ignores the
            samples with the label -100.
        ids: One unique id of any type per sample. By default 0, 1, 2, ...
        model: The module or estimator that made the embeddings, or its name, for `require_model`.
        device: Where to store and search the embeddings. By default, their current device.
        index: For millions of samples, the description of an approximate faiss index, with any
            search parameters after a space, as in "IVF4096,SQ8 nprobe=64". By default, search is
            exact.

    Examples:
        >>> gallery = Gallery([[0.0], [0.1], [5.0], [5.1]], labels=["a", "a", "b", "b"])
        >>> gallery.identify([[0.05], [100.0]]).known.tolist()
        [True, False]
        >>> gallery.add([[9.0]], ["c"], ids=[7]).search([[8.0]], k=2).ids.tolist()
        [[7, 3]]
    """

    def __init__(
        self,
        embeddings: Array,
        labels: Any = None,
        ids: Any = None,
        *,
        model: Any = None,
        device: torch.device | str | None = None,
        index: str | None = None,
    ) -> None:
        if (embeddings := to_float_tensor(embeddings)).shape == (0,):
            raise ValueError("embeddings is empty. For an empty gallery, pass shape (0, dimension)")
        embeddings = validate_features(embeddings, "embeddings", allow_empty=True)
        faiss_index = None if index is None else FaissIndex(index, embeddings.shape[1])
        self._store = SampleStore(embeddings[:0].clone(), faiss_index)
        self._lock, self._calibration = ReadWriteLock(), Calibration()
        self._class_names: list[str] | None = None
        self._fingerprint = None if model is None else compute_fingerprints(model)[0]
        self.to(embeddings.device if device is None else device).add(embeddings, labels, ids)

    def __len__(self) -> int:
        return len(self._store)

    def __repr__(self) -> str:
        return f"Gallery({len(self):,} samples of dimension {self._store['embeddings'].shape[1]})"

    @property
    def embeddings(self) -> Tensor:
        """The current embeddings, of shape (n_samples, embedding_dim), in order of insertion."""
        return self._get_column("embeddings")

    @property
    def labels(self) -> Any:
        """The current labels, as an array of shape (n_samples,), or None."""
        return self._get_column("labels")

    @property
    def ids(self) -> np.ndarray:
        """The current ids, of shape (n_samples,)."""
        return self._get_column("ids")

    def add(self, embeddings: Array, labels: Any = None, ids: Any = None) -> Self:
        """Add samples, and return the gallery.

        Args:
            embeddings: Shape (n, embedding_dim) or (embedding_dim,). If float32 would round them,
                a float32 gallery becomes float64, except on MPS.
            labels: One per sample, if and only if the gallery has labels.
            ids: One per sample. By default they continue from the highest id ever added.
        """
        with self._acquire_for_writing():
            embeddings = self._cast_exactly(self._validate_embeddings(embeddings, "embeddings"))
            labels, class_names = self._align_labels(labels)
            self._store.add(embeddings, labels, ids)
            self._class_names = class_names
        return self

    def remove(self, ids: Any) -> Self:
        """Remove samples, and return the gallery.

        Args:
            ids: One id or several. To remove by a boolean mask, pass `gallery.ids[mask]`.
        """
        with self._acquire_for_writing():
            self._store.remove(ids)
        return self

    def set_examples(self, embeddings: Array, labels: Any) -> Self:
        """Give `identify` more samples, which `search` never returns, and clear the calibration.

        Shop photos are classified far better by other shop photos than by catalog images. Pass
        examples of every class, since a class without any is seldom predicted. Examples count only
        while the gallery has a sample of their class.

        Args:
            embeddings: Shape (n_examples, embedding_dim).
            labels: One per example.
        """
        with self._acquire_for_writing():
            embeddings = self._cast_exactly(self._validate_embeddings(embeddings, "embeddings"))
            labels, class_names = self._align_labels(labels)
            labels = to_item_array(labels, len(embeddings), "labels").copy()
            self._store.examples = embeddings.to("cpu", copy=True), labels
            self._class_names, self._calibration = class_names, Calibration()
            self._store.reset()
        return self

    def search(self, queries: Array, k: int = 5, rerank: bool = False) -> Neighbors:
        """Find each query's k nearest samples, or all samples if there are fewer.

        Args:
            queries: Shape (n_queries, embedding_dim) or (embedding_dim,).
            k: The number of neighbors.
            rerank: Rank by diffusion over the gallery's neighbor graph, which retrieves more of
                a class.

        Returns:
            The ids, labels and distances, each of shape (n_queries, k).
        """
        require_positive_int("k", k)
        queries = self._validate_embeddings(queries, "queries")
        with self._acquire_for_reading("reranking" if rerank else "search") as search:
            distances, slots = search.search(queries, min(k, len(self)))
            slots, store = slots.cpu().numpy(), self._store
            labels = None if store["labels"] is None else store["labels"][slots]
            return Neighbors(store["ids"][slots], labels, distances.cpu().numpy())

    def identify(self, queries: Array, false_accept: FalseAccept = 0.05) -> Identification:
        """Predict each query's class, and reject the queries of unknown classes.

        Args:
            queries: Shape (n_queries, embedding_dim) or (embedding_dim,).
            false_accept: The fraction of unknown-class queries that may be accepted. With 1, every
                query is known. "auto" means 0.05, unless the classes are too few or overlap too
                much to support that rate: it then rejects at most 5% of known-class queries.

        Returns:
            The labels, the known mask and the confidences, each of shape (n_queries,).
        """
        queries = self._validate_embeddings(queries, "queries")
        with self._acquire_for_reading("identifier") as identifier:
            selector = identifier.selector._replace(calibration=self._calibration)
            threshold = selector.select_threshold(_validate_false_accept(false_accept))
            classes, scores, votes = identifier.votes.predict(self._cast_embeddings(queries))
            weights = self._calibration.get("confidence", identifier.confidence_weights)
            confidence = compute_confidence(votes, weights)
            return Identification(identifier.labels.values[classes], scores > threshold, confidence)

    def calibrate(self, embeddings: Array, labels: Any, stand_in: "Gallery | None" = None) -> Self:
        """Calibrate `identify` on held-out queries, and return the gallery.

        Queries of unknown classes set the false-accept threshold. Queries of known classes set the
        confidence and the false-reject threshold. A call replaces only what it has queries for.
        The calibration is saved with the gallery, and adapts to `add` and `remove`.

        Args:
            embeddings: Queries that the model was not fitted on, of shape (n, embedding_dim).
            labels: One per query.
            stand_in: The gallery that these queries search, if not this one. If the model was
                fitted on every class, fit a second model without some classes. Pass its embeddings
                of those classes as the queries, and a gallery of the other classes as `stand_in`.
        """
        gallery = self if stand_in is None else stand_in
        queries = gallery._validate_embeddings(embeddings, "queries")
        labels = to_item_array(gallery._align_labels(labels)[0], len(queries), "labels")
        with gallery._acquire_for_writing():
            if (store := gallery._store).change_count:
                store.reset()
            calibration = store.identifier.score_held_out_queries(
                gallery._cast_embeddings(queries), labels
            )
        with self._acquire_for_writing():
            self._calibration = self._calibration | calibration
        return self

    def measure_error_rates(self, false_accept: FalseAccept = "auto") -> ErrorRates:
        """Cross-validate the threshold of `identify` on the queries that `calibrate` was given.

        Args:
            false_accept: As for `identify`.

        Returns:
            The false-accept and false-reject rates, which `format_error_rates` describes.
        """
        with self._acquire_for_reading("identifier") as identifier:
            selector = identifier.selector._replace(calibration=self._calibration)
            return cross_validate_threshold(selector, _validate_false_accept(false_accept))

    def require_model(self, model: Any) -> None:
        """Raise a `ValueError` if the gallery was made by other weights or preprocessing.

        Args:
            model: A module, a fitted estimator or a name. A gallery without one accepts any.
        """
        if self._fingerprint not in (None, *(fingerprints := compute_fingerprints(model))):
            raise ValueError(
                f"the gallery was made by another model ({self._fingerprint}, not {fingerprints[0]}"
                "): its weights or preprocessing differ. Embed the samples again with this model"
            )

    def to(self, device: torch.device | str) -> Self:
        """Move the gallery to `device`, and return it. On MPS it becomes float32."""
        with self._acquire_for_writing():
            embeddings, is_mps = self._store["embeddings"], torch.device(device).type == "mps"
            self._store.reset((embeddings.float() if is_mps else embeddings).to(device))
        return self

    def __getstate__(self) -> dict[str, Any]:
        with self._acquire_for_writing():
            store, index = self._store, self._store.faiss_index
            if index and len(store):
                _ = store.search  # Builds the faiss index, so that loading need not.
            state = {name: store.get_live_values(name) for name in ("embeddings", "labels", "ids")}
            state |= {"next_id": store.next_id, "examples": store.examples and list(store.examples)}
            state |= {"model": self._fingerprint, "calibration": self._calibration}
            index_state = index and index.get_state(store["is_removed"])
            return state | {"index": index_state, "classes": self._class_names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_next_id" in state:  # A pickle of format version 2 holds the instance attributes.
            state = {name.removeprefix("_"): value for name, value in state.items()}
            state |= {"index": state["index"] and vars(state["index"]), "classes": None}
        samples = state["embeddings"], state["labels"], state["ids"]
        Gallery.__init__(self, *samples, model=state["model"])
        self._calibration, self._class_names = state["calibration"], state["classes"]
        store, index = self._store, state["index"]
        store.next_id, store.examples = state["next_id"], state["examples"]
        # A stored index that cannot be updated is replaced by exact search.
        if index and not UNSUPPORTED_INDEX_PATTERN.search(index["description"]):
            store.faiss_index = FaissIndex(index["description"], index["width"])
            store.faiss_index.load_state(index)

    def state(self) -> dict[str, Any]:
        """Return the serializable fields of the gallery, which `from_state` restores."""
        return self.__getstate__()

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Create a gallery from `state`, the result of `Gallery.state`."""
        (gallery := cls.__new__(cls)).__setstate__(state)
        return gallery

    @contextmanager
    def _acquire_for_writing(self) -> Iterator[None]:
        # Buffers created in inference mode could not be updated outside it.
        with self._lock.acquire_exclusive(), torch.inference_mode(False):
            yield

    @contextmanager
    def _acquire_for_reading(self, name: str) -> Iterator[Any]:
        """Yield a cached property of the store. Only the first use after a change is exclusive."""
        with self._lock.acquire_shared():
            if name in vars(self._store):
                yield getattr(self._store, name)
                return
        with self._acquire_for_writing():
            yield getattr(self._store, name)

    def _get_column(self, name: str) -> Any:
        with self._lock.acquire_shared():
            values = self._store.get_live_values(name)
        # A read-only view, since a write would bypass the index of ids and the calibration.
        return np.broadcast_to(values, values.shape) if isinstance(values, np.ndarray) else values

    def _validate_embeddings(self, values: Array, name: str) -> Tensor:
        values = torch.atleast_2d(to_float_tensor(values))
        values = validate_features(values, name, allow_empty=True)
        if (actual := values.shape[1]) != (expected := self._store["embeddings"].shape[1]):
            message = f"{name} has dimension {actual} but the gallery has dimension {expected}"
            raise ValueError(f"{message}. Embed both with the same model")
        return values

    def _align_labels(self, labels: Any) -> tuple[Any, list[str] | None]:
        """Renumber an `ImageFolder`'s class indices as the gallery's, and list all class names."""
        if (names := get_classes(labels)) is None or self._class_names is None:
            return labels, self._class_names if names is None else list(names)
        indices = match_labels(names, self._class_names)
        class_names = self._class_names + np.array(names, object)[indices < 0].tolist()
        return align_class_indices(labels, class_names), class_names

    def _cast_embeddings(self, embeddings: Tensor) -> Tensor:
        return embeddings.to(self._store["embeddings"])

    def _cast_exactly(self, embeddings: Tensor) -> Tensor:
        """Cast `embeddings`, after promoting the gallery to float64 if they would be rounded."""
        stored = self._store["embeddings"]
        if not stored.is_mps and not embeddings.to(stored.dtype).to(embeddings).equal(embeddings):
            self._store.reset(stored.double())
        return self._cast_embeddings(embeddings)


def _validate_false_accept(rate: FalseAccept) -> FalseAccept:
    return rate if rate == "auto" or rate == 1 else validate_rate("false_accept", rate)
