"""Open-set classification by a gallery's labeled samples.

The samples also serve as queries for calibration. With its whole class excluded, a sample is an
unknown-class query, and with only itself excluded, it is a known-class query.
"""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchml.checks.copies.embeddings import find_duplicate_embeddings
from torchml.checks.copies.self_matches import find_self_matches
from torchml.checks.labels import IGNORE_INDEX, is_unlabeled, match_labels, normalize_label
from torchml.search.class_votes import ClassVotes, fit_confidence_weights
from torchml.search.exclusions import Exclusions
from torchml.search.incremental import MAX_CHANGE_FRACTION, GrowableArray, is_stale
from torchml.search.neighbors import ExactSearch
from torchml.search.open_set.calibration import Calibration, ThresholdSelector
from torchml.search.open_set.label_conflicts import resolve_label_conflicts

# Embeddings on the CPU and their labels, which classify queries but are never search results.
Examples = tuple[Tensor, np.ndarray]

# More calibration queries resolve a lower false-accept rate, and slow the first call.
_MAX_QUERY_COUNT = 3000
# Fewer duplicates hardly change a vote, and do not justify a second copy of the embeddings.
_MIN_DUPLICATE_FRACTION = 0.01
# More classes than this resolve the default rate without simulated queries. More such queries
# resolve a lower rate, and slow the first call.
_MAX_SIMULATED_CLASS_COUNT, _SIMULATED_QUERY_COUNT = 18, 400


class Identifier:
    """A classifier over the labeled samples of a gallery, calibrated on those samples.

    Args:
        search: A prepared search over a prefix of `embeddings`.
        embeddings: Shape (n_slots, embedding_dim).
        labels: Shape (n_slots,).
        is_removed: A mask of shape (n_slots,) of the samples to ignore.
        examples: The samples of `Gallery.set_examples`, used while the gallery has their class.

    Attributes:
        votes: The classifier. Its class indices refer to `labels`.
        labels: The label of each class.
        selector: Selects thresholds from the samples' scores.
        confidence_weights: The confidence model fitted to the samples.
    """

    def __init__(
        self,
        search: ExactSearch,
        embeddings: Tensor,
        labels: np.ndarray,
        is_removed: np.ndarray,
        examples: Examples | None,
    ) -> None:
        self.labels = GrowableArray(labels[:0])
        self._class_by_key: dict[Any, int] = {IGNORE_INDEX: -1}
        indices = self._encode_labels(labels, is_removed)
        if indices.max() < 0:
            raise ValueError(f"every label is {IGNORE_INDEX}, which means unlabeled")
        keys = [*map(normalize_label, examples[1])] if examples else []
        self._unused_example_keys = set(keys) - self._class_by_key.keys()
        indices = np.r_[indices, [self._class_by_key.get(key, -1) for key in keys]].astype(int)
        if examples:
            embeddings = torch.cat([embeddings, examples[0].to(embeddings)])
        if not (is_labeled := indices >= 0).all():
            embeddings = embeddings[torch.from_numpy(is_labeled)]
        classes = torch.from_numpy(indices[is_labeled])
        # Duplicates of each other have the same index in `originals`.
        originals = find_duplicate_embeddings([embeddings], classes)
        distinct, vote_indices = originals.unique(return_inverse=True)
        if len(distinct) < (1 - _MIN_DUPLICATE_FRACTION) * len(originals):
            embeddings, classes = embeddings[distinct], classes[distinct]
            originals = torch.arange(len(distinct))
        else:
            vote_indices = torch.arange(len(originals))
        # For each slot and each example, its index in `votes` or -1.
        indices[is_labeled] = vote_indices.numpy()
        self._slot_indices, self._example_indices = np.split(indices, [len(labels)])
        search = search if embeddings is search.embeddings else search.create_like(embeddings)
        self.votes = ClassVotes(search, classes.to(embeddings.device))
        self._initial_count = len(classes)
        self._calibrate_thresholds(originals.to(embeddings.device))

    def try_update(self, embeddings: Tensor, labels: np.ndarray, is_removed: np.ndarray) -> bool:
        """Apply appended and removed samples, or return False if they need a new `Identifier`."""
        start, classes = len(self._slot_indices), self.votes.classes.cpu().numpy()
        new_classes = self._encode_labels(labels[start:], is_removed[start:])
        is_labeled: Any = new_classes >= 0
        new_indices = np.where(is_labeled, len(classes) + is_labeled.cumsum() - 1, -1)
        self._slot_indices = np.r_[self._slot_indices, new_indices]
        classes = np.r_[classes, new_classes[is_labeled]]
        is_active = np.zeros(len(classes), bool)
        is_active[self._slot_indices[~is_removed & (self._slot_indices >= 0)]] = True
        has_samples = np.bincount(classes, is_active) > 0
        examples = self._example_indices[self._example_indices >= 0]
        is_active[examples] = has_samples[classes[examples]]
        device_classes = torch.from_numpy(classes).to(embeddings.device)
        self.votes.update(embeddings[start:][is_labeled], device_classes, ~is_active)
        change_count = len(classes) - self._initial_count + int((~is_active).sum())
        return bool(
            not is_stale(change_count, self._initial_count)
            and abs(has_samples.sum() / self.selector.class_count - 1) <= MAX_CHANGE_FRACTION
            and self._class_by_key.keys().isdisjoint(self._unused_example_keys)
        )

    def score_held_out_queries(self, queries: Tensor, labels: np.ndarray) -> Calibration:
        """Return the calibration from held-out `queries`. Not supported after `try_update`."""
        # An unlabeled query may be of any class, so it does not count as unknown.
        is_labeled, class_count = ~is_unlabeled(labels), self.selector.class_count
        queries, labels = queries[is_labeled], labels[is_labeled]
        classes = match_labels(labels, self.labels.values)
        classes[classes < 0] = class_count + pd.factorize(labels[classes < 0])[0]
        votes, embeddings = self.votes, self.votes.search.embeddings
        all_classes = torch.cat([votes.classes, torch.from_numpy(classes).to(queries.device)])
        indices = torch.arange(start := len(embeddings), len(all_classes))
        # A duplicate of a gallery sample is not held out.
        originals = find_duplicate_embeddings([embeddings, queries], all_classes.cpu())[start:]
        self_matches = find_self_matches(queries, all_classes[start:], embeddings, votes.classes)
        if not (is_held_out := ((originals == indices) & (self_matches.cpu() < 0)).numpy()).any():
            raise ValueError("calibrate needs labeled queries that are not in the gallery")
        search, indices = ExactSearch(torch.cat([embeddings, queries])), indices.to(queries.device)
        corrected, has_conflict = resolve_label_conflicts(search, all_classes, indices, votes)
        (predictions, scores, top_votes), result = votes.predict(queries), Calibration()
        is_reliable = is_held_out & ~has_conflict[start:].cpu().numpy()
        if (is_known := is_held_out & (classes < class_count)).any():
            is_correct = (predictions == classes)[is_known]
            mask = torch.from_numpy(is_known & is_reliable)
            result["confidence"] = fit_confidence_weights(top_votes[is_known], is_correct)
            result["known"], keys = scores[is_known], (corrected[start:][mask], corrected[:start])
            result["class_excluded"] = self._score_without_class(queries[mask], *keys)
        if (is_unknown := is_reliable & (classes >= class_count)).any():
            result["strangers"] = scores[is_unknown], classes[is_unknown]
            result["own_level"] = self.selector.compute_unknown_level()
        return result

    def _encode_labels(self, labels: np.ndarray, is_removed: np.ndarray) -> np.ndarray:
        """Register new classes, and return class indices, with -1 if unlabeled or removed."""
        indices, distinct = pd.factorize(labels[~is_removed])
        table, classes = self._class_by_key, np.full(len(labels), -1)
        codes = [table.setdefault(normalize_label(label), len(table) - 1) for label in distinct]
        classes[~is_removed] = np.array(codes, int)[indices]
        values, first_indices = np.unique(classes, return_index=True)
        self.labels.append(labels[first_indices[values >= len(self.labels.values)]])
        return classes

    def _calibrate_thresholds(self, originals: Tensor) -> None:
        votes, embeddings, classes = self.votes, self.votes.search.embeddings, self.votes.classes
        distinct, generator = originals.unique(), torch.Generator().manual_seed(0)
        subset = distinct[torch.randperm(len(distinct), generator=generator)[:_MAX_QUERY_COUNT]]
        corrected, has_conflict = resolve_label_conflicts(votes.search, classes, subset, votes)
        indices = subset[~has_conflict[subset]]
        unknown = self._score_without_class(embeddings[indices], corrected[indices], corrected)
        simulated = self._score_simulated_queries(indices[classes[indices].argsort(stable=True)])
        indices = subset[classes[distinct].bincount()[classes[subset]] > 1]
        excluded = Exclusions(keys=(originals[indices], originals))
        labels, known, top_votes = votes.predict(embeddings[indices], excluded, classes[indices])
        is_correct = labels == classes[indices].cpu().numpy()
        self.confidence_weights = fit_confidence_weights(top_votes, is_correct)
        self.selector = ThresholdSelector(known, unknown, simulated, len(self.labels.values), {})

    def _score_without_class(self, queries: Tensor, labels: Tensor, classes: Tensor) -> Any:
        """Return the `ClassScores` of `queries` with their `labels` excluded, if there are any."""
        if not len(queries) or (classes == classes[0]).all():
            return None
        scores = self.votes.predict(queries, Exclusions(keys=(labels, classes)))[1]
        return scores, labels.cpu().numpy()

    def _score_simulated_queries(self, indices: Tensor) -> np.ndarray | None:
        """Score random new classes, given reliable samples' `indices` in order of class.

        In few dimensions, a few classes that are far from each other still cover much of the space
        where new ones appear. These queries are Gaussian around the mean of the class means. Their
        covariance is that within classes, or the identity if those are singletons, scaled to the
        total variance of a new class's samples.
        """
        votes, generator = self.votes, torch.Generator().manual_seed(0)
        if not 1 < len(means := votes.means.values) <= _MAX_SIMULATED_CLASS_COUNT:
            return None
        means, differences = means.cpu().double(), votes.search.embeddings[indices].diff(dim=0)
        differences = differences[votes.classes[indices].diff() == 0].cpu().double()
        variance = (1 + 1 / len(means)) * means.var(0).sum()
        variance += differences.square().sum() / 2 / max(1, len(differences))
        basis = differences if differences.any() else torch.eye(means.shape[1]).double()
        noise = torch.randn(_SIMULATED_QUERY_COUNT, len(basis), generator=generator).double()
        queries = means.mean(0) + noise @ basis * (variance / basis.square().sum()).sqrt()
        return votes.predict(queries.to(votes.means.values.dtype).to(indices.device))[1]
