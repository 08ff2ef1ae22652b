"""Model selection: compare the estimators with simple baselines by cross-validation."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats
from sklearn.preprocessing import StandardScaler
from tqdm import tqdm

from torchml import estimators
from torchml.checks import labels as label_checks
from torchml.checks.copies import originals
from torchml.checks.labels import encode_labels, factorize_labels, is_unlabeled, to_label_array
from torchml.datasets.splits import merge_groupings, stratified_folds
from torchml.estimators.base.metric import MetricEstimator
from torchml.estimators.inputs import validate_X, validate_y
from torchml.estimators.scm import SCM
from torchml.search.neighbors import ExactSearch
from torchml.search.voting import take_majority_vote
from torchml.stats import MAX_SQUARE_FEATURES

# The names of the majority-class and standardized-Euclidean baselines, and keys in scores.json.
MAJORITY, _STANDARDIZED = "Majority", "Standardised"

# More folds train on more samples, and more resamples lower the variance. Both cost time.
_N_FOLDS, _N_BOOTSTRAP_SAMPLES = 5, 200
# The k of k-NN. A larger k lowers the variance, and raises the bias.
_CLASSIFICATION_NEIGHBORS, _REGRESSION_NEIGHBORS = 3, 10
# No further fold is evaluated once this many samples are scored.
_TARGET_SCORED_SAMPLES = 2500
# With fewer groups, a training fold would have a single group, and no between-group variation.
_MIN_GROUPS = 3
# Beyond this ratio of class sizes, plain accuracy rewards ignoring the small classes.
_MAX_IMBALANCE_RATIO = 1.5

# Each maps features and labels to a fitted estimator, or to None for Euclidean distance.
_Candidates = dict[str, Callable[[np.ndarray, Any], MetricEstimator | None]]


@dataclass(frozen=True)
class Comparison:
    """The result of `compare_estimators`.

    Attributes:
        accuracy: The cross-validated 3-NN accuracy of each candidate, and of the majority class.
        balanced_accuracy: The same, averaged over the classes.
        is_balanced: Whether selection used `balanced_accuracy`, because the classes are imbalanced.
        best: The candidate with the highest selection score, or "Majority" if none exceeds that.
        saved: The name of the candidate in `estimator`. It is `best`, except "Standardised"
            instead of "Majority", and "LMNN" if `rank` is set.
        expected: The selection score to expect on new samples, corrected for selection bias by
            the out-of-bag bootstrap.
        beats_majority: Whether `expected` is two standard errors above the majority's score.
        estimator: `saved` fitted on all labeled samples, or None for Euclidean distance.
        copies: The number of samples that duplicate another with the same label, and are skipped.
        unscored: The number of samples whose class occurs in no other sample or group.
    """

    accuracy: dict[str, float]
    balanced_accuracy: dict[str, float]
    is_balanced: bool
    best: str
    saved: str
    expected: float
    beats_majority: bool
    estimator: MetricEstimator | None
    copies: int
    unscored: int


@dataclass(frozen=True)
class TargetComparison:
    """The result of `compare_for_targets`.

    Attributes:
        measure: "R²", "accuracy", or "balanced accuracy" if any column is imbalanced.
        scores: Each candidate's cross-validated score, averaged over the columns. The first is
            the constant baseline, "Mean" or "Majority".
        saved: The name of the best non-constant candidate, or of the learned one if `rank` is set.
        expected: The score to expect on new samples, corrected for selection bias.
        beats_baseline: Whether `expected` is two standard errors above the constant baseline.
        estimator: `saved` fitted on all labeled samples, or None for Euclidean distance.
    """

    measure: str
    scores: dict[str, float]
    saved: str
    expected: float
    beats_baseline: bool
    estimator: MetricEstimator | None


def compare_estimators(
    X: Any, y: Any, *, groups: Any = None, rank: int | None = None, seed: int = 0
) -> Comparison:
    """Cross-validate the estimators and baselines on stratified folds, and fit the best.

    Args:
        X: Shape (n_samples, n_features). Duplicate samples stay in one fold.
        y: Class labels of shape (n_samples,). Samples labeled -100 are ignored.
        groups: Shape (n_samples,). Samples of one group, such as a patient, stay in one fold.
        rank: The embedding dimension. If it is set, `LMNN` is the only estimator evaluated.
        seed: Seeds the folds and the estimators.

    Returns:
        The scores, and the selected estimator.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> comparison = compare_estimators(X[::3], y[::3], rank=2)
        >>> comparison.saved, comparison.beats_majority
        ('LMNN', True)
    """
    X = validate_X(SCM(), X, reset=True)
    y, classes = encode_labels(validate_y(y), len(X))
    groups = None if groups is None else to_label_array(groups, len(X), "groups")[y >= 0]
    X, y = X[y >= 0], y[y >= 0]
    label_checks.require_classes(classes, len(X), "y", X, y)
    samples = _assign_folds(X, pd.DataFrame(y), y, groups, seed).assign(label=lambda s: y[s.index])
    class_sizes = np.bincount(samples.label)
    if class_sizes.max() < 3:
        raise ValueError("the comparison needs three different rows of one class")
    is_scorable = samples.groupby("label").group.nunique().to_numpy() > 1
    if not is_scorable.any():
        raise ValueError("each class lies within one group, so no other group can predict it")
    scorable_sizes = class_sizes[is_scorable]
    is_imbalanced = bool(scorable_sizes.max() > _MAX_IMBALANCE_RATIO * scorable_sizes.min())

    candidates = _build_baselines()  # Simplest first.
    if not rank:
        candidates["SCM"] = SCM().fit
        for name in "GMML", "RGML", "LFDA", "RGMLClassifier":
            candidates[name] = getattr(estimators, name)(random_state=seed).fit
        candidates["ITML"] = estimators.ITML(tol=1e-5, random_state=seed).fit
        candidates["NCA"] = estimators.NCA(random_state=seed).fit
    candidates["LMNN"] = estimators.LMNN(n_components=rank, random_state=seed).fit
    predictions = _cross_validate(candidates, X, samples[["label"]], samples.fold, continuous=False)
    predicted = pd.DataFrame({name: frame.label for name, frame in predictions.items()})
    predicted.insert(0, MAJORITY, class_sizes.argmax())
    predicted = predicted[is_scorable[y[predicted.index]]]
    y_scored, group_ids = y[predicted.index], samples.group[predicted.index].to_numpy()
    correct = predicted.eq(y_scored, axis=0).astype(float)
    balanced_weights = 1 / np.bincount(y_scored)[y_scored] / len(set(y_scored))
    weights = balanced_weights if is_imbalanced else np.full(len(y_scored), 1 / len(y_scored))
    selectable = ["LMNN"] if rank else list(candidates)
    expected, is_significant = _evaluate_selection(correct, selectable, weights, group_ids, seed)

    # The simplest candidate wins a tie, which rounding errors must not break.
    best = str((scores := (weights @ correct).round(12)).idxmax())
    saved = "LMNN" if rank else _STANDARDIZED if best == MAJORITY else best
    return Comparison(
        accuracy=correct.mean().to_dict(),
        balanced_accuracy=(balanced_weights @ correct).clip(upper=1).to_dict(),
        is_balanced=is_imbalanced,
        best=best,
        saved=saved,
        expected=float(min(expected, scores[saved])),
        beats_majority=best != MAJORITY and is_significant,
        estimator=candidates[saved](X, classes[y]),
        copies=len(X) - len(samples),
        unscored=int(class_sizes[~is_scorable].sum()),
    )


def compare_for_targets(
    X: Any, y: Any, *, continuous: bool, groups: Any = None, rank: int | None = None, seed: int = 0
) -> TargetComparison:
    """Cross-validate `MLKR` or `SharedSubspaceLMNN` against the baselines, and fit the best.

    Args:
        X: Shape (n_samples, n_features). Duplicate samples stay in one fold.
        y: Shape (n_samples,) or (n_samples, n_targets). NaN, None or -100 marks a missing label.
            A sample with a missing continuous target is ignored.
        continuous: Whether `y` holds measurements, for `MLKR`, or columns of classes.
        groups: Shape (n_samples,). Samples of one group, such as a patient, stay in one fold.
        rank: The embedding dimension. If it is set, the learned metric is always selected.
        seed: Seeds the folds and the estimator.

    Returns:
        The scores, and the selected estimator.
    """
    X, y = validate_X(SCM(), X, reset=True), pd.DataFrame(y).reset_index(drop=True)
    if len(y) != len(X):
        raise ValueError(f"y has {len(y)} rows but X has {len(X)}")
    is_missing = y.apply(is_unlabeled)
    labeled_mask = ~(is_missing.any(axis=1) if continuous else is_missing.all(axis=1)).to_numpy()
    groups = None if groups is None else to_label_array(groups, len(X), "groups")[labeled_mask]
    X, y = X[labeled_mask], y[labeled_mask].reset_index(drop=True)
    y = y.astype(float) if continuous else y.apply(_merge_spellings)
    if not continuous and y.nunique().max() < 2:
        raise ValueError("y needs a column with two or more classes")
    samples = _assign_folds(X, y, np.zeros(len(X), dtype=int), groups, seed)
    targets, folds = y.loc[samples.index], samples.fold

    name = "MLKR" if continuous else "SharedSubspaceLMNN"
    candidates = _build_baselines() | {name: getattr(estimators, name)(rank, random_state=seed).fit}
    predictions = _cross_validate(candidates, X, targets, folds, continuous)
    scored = predictions[name].index
    train_sets = (targets[folds != fold] for fold in range(folds[scored].max() + 1))
    constants = [train.mean() if continuous else train.mode().iloc[0] for train in train_sets]
    baseline = "Mean" if continuous else MAJORITY
    predictions = {baseline: pd.DataFrame(constants).iloc[folds[scored]]} | predictions

    class_sizes = (column.value_counts() for _, column in targets.items())
    is_imbalanced = any(n.max() > _MAX_IMBALANCE_RATIO * n[n > 1].min() for n in class_sizes)
    measure = "R²" if continuous else "balanced accuracy" if is_imbalanced else "accuracy"
    scores = pd.DataFrame(
        {key: compute_sample_scores(p, y.loc[scored], measure) for key, p in predictions.items()}
    )
    selectable = [name] if rank else list(candidates)
    saved = str(scores[selectable].mean().round(12).idxmax())
    weights, group_ids = np.full(len(scored), 1 / len(scored)), samples.group[scored].to_numpy()
    expected, is_significant = _evaluate_selection(scores, selectable, weights, group_ids, seed)
    expected = float(min(expected, scores[saved].mean()))
    model = candidates[saved](X, y if continuous else _prepare_labels(y))
    mean_scores = scores.mean().to_dict()
    return TargetComparison(measure, mean_scores, saved, expected, is_significant, model)


def predict_targets(
    queries: Any, gallery: Any, targets: pd.DataFrame, continuous: bool
) -> pd.DataFrame:
    """Predict each target by 10-NN regression or 3-NN classification.

    Args:
        queries: Embeddings of shape (n_queries, embedding_dim).
        gallery: Embeddings of shape (n_gallery, embedding_dim).
        targets: Shape (n_gallery, n_targets). Each column ignores its unlabeled samples.
        continuous: Whether to average the neighbors' targets, or to take their majority.

    Returns:
        Predictions of shape (n_queries, n_targets).
    """
    queries, gallery = (torch.as_tensor(np.array(x, dtype=float)) for x in (queries, gallery))
    predictions, neighbors_by_mask = {}, dict[bytes, np.ndarray]()
    max_k = _REGRESSION_NEIGHBORS if continuous else _CLASSIFICATION_NEIGHBORS
    for name, column in targets.items():
        if not (labeled_mask := ~is_unlabeled(column)).any():
            raise ValueError(f"no gallery row has a label in column {name!r}")
        if (key := labeled_mask.tobytes()) not in neighbors_by_mask:
            k, search = min(max_k, int(labeled_mask.sum())), ExactSearch(gallery[labeled_mask])
            neighbors_by_mask[key] = search.find_neighbors(queries, k, shuffle_ties=True).numpy()
        if continuous:
            predictions[name] = column[labeled_mask].to_numpy(float)[neighbors_by_mask[key]].mean(1)
        else:
            class_indices, classes = factorize_labels(column[labeled_mask])
            votes = torch.tensor(class_indices[neighbors_by_mask[key]])
            predictions[name] = classes[take_majority_vote(votes).numpy()]
    return pd.DataFrame(predictions)


def compute_sample_scores(
    predictions: pd.DataFrame, targets: pd.DataFrame, measure: str
) -> np.ndarray:
    """Decompose a score into per-sample terms.

    Args:
        predictions: Shape (n_samples, n_targets).
        targets: The true values, of the same shape. Class labels may be missing.
        measure: "R²", "accuracy" or "balanced accuracy".

    Returns:
        Shape (n_samples,). Its mean is `measure`, averaged over the columns.
    """
    if measure == "R²":
        squared_errors = np.square(predictions.to_numpy(float) - targets.to_numpy(float))
        return 1 - (squared_errors / targets.to_numpy(float).var(0).clip(1e-300)).mean(1)
    scores = []
    for name, column in targets.items():
        if (labeled_mask := ~is_unlabeled(column)).any():
            class_indices, classes = factorize_labels(column[labeled_mask])
            counts = np.full(len(column), len(class_indices))
            if measure == "balanced accuracy":
                counts[labeled_mask] = np.bincount(class_indices)[class_indices] * len(classes)
            is_correct = label_checks.compare_labels(predictions[name], column, classes)
            scores.append(np.where(is_correct, len(column) / counts, 0))
    return np.mean(scores, 0)


def fit_standardizer(features: np.ndarray, labels: Any = None) -> SCM:
    """Return an `SCM` that divides each of the `features` by its standard deviation."""
    scaler, estimator, n_features = StandardScaler().fit(features), SCM(), features.shape[1]
    if n_features > max(len(features), MAX_SQUARE_FEATURES):
        # A square matrix would be huge, and projecting on the samples' span preserves rankings.
        basis = np.linalg.qr(scaler.transform(features).T)[0].T
    else:
        basis = np.eye(n_features)
    estimator.components_, estimator.n_features_in_ = basis / scaler.scale_, n_features
    return estimator


def compute_out_of_bag_scores(
    scores: pd.DataFrame, weights: np.ndarray, groups: np.ndarray, seed: int
) -> np.ndarray:
    """Score the selection of the best candidate without selection bias.

    Args:
        scores: Held-out scores of shape (n_samples, n_candidates).
        weights: Sample weights of shape (n_samples,).
        groups: The units of the bootstrap, of shape (n_samples,).
        seed: Seeds the bootstrap.

    Returns:
        Each sample's mean score under the candidates that are best on the bootstrap samples that
        exclude its group, of shape (n_samples,).
    """
    group_indices, distinct_groups = pd.factorize(groups)
    shape = _N_BOOTSTRAP_SAMPLES, len(distinct_groups)
    counts = np.random.default_rng(seed).poisson(size=shape)[:, group_indices]
    best_candidates = ((counts * weights) @ scores.to_numpy()).argmax(1)
    return np.average(scores.to_numpy().T[best_candidates], 0, weights=counts == 0)


def _evaluate_selection(
    scores: pd.DataFrame, names: list[str], weights: np.ndarray, groups: np.ndarray, seed: int
) -> tuple[float, bool]:
    """Return the out-of-bag score of selecting among `names`, and whether it beats the baseline.

    The baseline is the first column of `scores`. The gain must exceed two cluster-robust standard
    errors, or with few groups the corresponding quantile of Student's t. The other arguments are
    those of `compute_out_of_bag_scores`, and `weights` must sum to 1.
    """
    out_of_bag_scores = compute_out_of_bag_scores(scores[names], weights, groups, seed)
    gains = out_of_bag_scores - scores.iloc[:, 0].to_numpy()
    mean, critical_value = weights @ gains, stats.t.isf(stats.norm.sf(2), len(set(groups)) - 1)
    standard_error = np.linalg.norm(np.bincount(groups, weights * (gains - mean)))
    return float(weights @ out_of_bag_scores), bool(mean > critical_value * standard_error)


def _build_baselines() -> _Candidates:
    return {"Euclidean": lambda features, labels: None, _STANDARDIZED: fit_standardizer}


def _assign_folds(
    X: np.ndarray, y: pd.DataFrame, strata: np.ndarray, groups: Any, seed: int
) -> pd.DataFrame:
    """Assign folds that are stratified by `strata`, and keep duplicates and `groups` together.

    Returns:
        A table indexed by the samples that are distinct in `X` or `y`. Its columns are `fold`, and
        `group`, an id that a sample has in common with its duplicates and its group.
    """
    group_ids = duplicate_ids = originals(torch.tensor(X)).numpy()
    if len(set(duplicate_ids)) < 2 * _N_FOLDS:
        raise ValueError(f"the comparison needs {2 * _N_FOLDS} different rows")
    if groups is not None:
        group_ids = merge_groupings(duplicate_ids, label_checks.encode_groups(groups, len(X)))
    if (n_groups := len(set(group_ids))) < _MIN_GROUPS:
        message = f"the comparison needs {_MIN_GROUPS} groups that have no row in common"
        raise ValueError(f"{message}, but there are only {n_groups}")
    folds = stratified_folds(strata, group_ids, folds=_N_FOLDS, seed=seed)
    # The column name "\0" avoids a collision with the columns of `y`.
    is_duplicate = y.assign(**{"\0": duplicate_ids}).duplicated()
    return pd.DataFrame({"fold": folds, "group": group_ids})[~is_duplicate]


def _cross_validate(
    candidates: _Candidates, X: np.ndarray, y: pd.DataFrame, folds: pd.Series, continuous: bool
) -> dict[str, pd.DataFrame]:
    """Return each candidate's out-of-fold predictions, for the samples of the leading folds.

    `y`, `folds` and the results are indexed by position in `X`.
    """
    fold_sizes, X, chunks = np.bincount(folds), X[y.index], defaultdict(list)
    n_folds = min(len(fold_sizes), int((fold_sizes.cumsum() < _TARGET_SCORED_SAMPLES).sum()) + 1)
    fits = list(product(range(n_folds), candidates))
    for fold, name in tqdm(fits, "Comparing", leave=False, disable=None):
        train = folds.to_numpy() != fold
        labels = y[train] if continuous else _prepare_labels(y[train])
        estimator = None if labels.empty else candidates[name](X[train], labels)
        embeddings = X if estimator is None else estimator.transform(X)
        predicted = predict_targets(embeddings[~train], embeddings[train], y[train], continuous)
        chunks[name].append(predicted.set_axis(y.index[~train]))
    return {name: pd.concat(frames).sort_index() for name, frames in chunks.items()}


def _merge_spellings(column: pd.Series) -> pd.Series:
    """Map equivalent labels, such as 7 and "7", to one value, and replace -100 with NaN."""
    labeled = column[~is_unlabeled(column)]
    class_indices, classes = factorize_labels(labeled)
    return pd.Series(classes[class_indices], labeled.index).astype(object).reindex(column.index)


def _prepare_labels(labels: pd.DataFrame) -> pd.DataFrame | pd.Series:
    """Drop the single-class columns, and convert to text, which cannot be a continuous target."""
    labels = labels.loc[:, labels.nunique() > 1]
    return labels.astype(str).where(labels.notna(), None).squeeze(axis=1)
