"""The label -100 excludes a sample from every fit and score, and labels match in any spelling."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from torchml import (
    GMML,
    ITML,
    LFDA,
    LMNN,
    MLKR,
    NCA,
    RGML,
    MultiTaskLMNN,
    SharedSubspaceLMNN,
    TripletLMNN,
)
from torchml.estimators import compare_estimators, compare_for_targets, comparison

CLASS_ESTIMATORS = [GMML, ITML, LFDA, LMNN, NCA, RGML, MultiTaskLMNN, SharedSubspaceLMNN]


@pytest.fixture
def data(clusters):
    """Features, labels of which every third is -100, and a mask of the labeled samples."""
    x, y = clusters()
    labeled_mask = np.arange(len(y)) % 3 > 0
    return x, np.where(labeled_mask, y, -100), labeled_mask


def assert_unlabeled_ignored(estimator, x, y, labeled_mask, **fit_params):
    actual = clone(estimator).fit(x, y, **fit_params)
    labeled_params = {name: values[labeled_mask] for name, values in fit_params.items()}
    expected = clone(estimator).fit(x[labeled_mask], y[labeled_mask], **labeled_params)
    assert_array_equal(actual.components_, expected.components_)
    assert actual.score(x, y) == expected.score(x[labeled_mask], y[labeled_mask])
    return actual


@pytest.mark.parametrize("estimator_class", CLASS_ESTIMATORS)
@pytest.mark.parametrize("dtype", [int, str])
def test_fit_and_score_ignore_unlabeled_samples(estimator_class, dtype, data):
    x, y, labeled_mask = data
    fitted = assert_unlabeled_ignored(estimator_class(), x, y.astype(dtype), labeled_mask)
    assert len(getattr(fitted, "classes_", range(3))) == 3
    with pytest.raises(ValueError, match="has no label"):
        fitted.fit(x, np.full(len(x), -100).astype(dtype))


@pytest.mark.parametrize("estimator", [GMML(), MLKR()], ids=repr)
def test_sample_weights_stay_aligned(estimator, data):
    assert_unlabeled_ignored(estimator, *data, sample_weight=np.arange(75) % 4)


def test_unlabeled_pairs_and_triplets_are_ignored(data):
    x, _, labeled_mask = data
    triplets = x[np.random.default_rng(0).integers(len(x), size=(75, 3))]
    signs = np.where(labeled_mask, np.arange(75) % 2 * 2 - 1, -100)
    assert_unlabeled_ignored(TripletLMNN(), triplets, signs, labeled_mask)
    fitted = assert_unlabeled_ignored(GMML(), triplets[:, :2], signs, labeled_mask)
    assert fitted.calibrate_threshold(triplets[:, :2], signs).pair_labels_.tolist() == [-1, 1]


def test_partial_fit_ignores_unlabeled_samples_and_merges_spellings(data):
    x, y, labeled_mask = data
    actual = RGML().partial_fit(x[:4], ["-100"] * 4)
    with pytest.raises(NotFittedError, match="no labeled sample"):
        actual.get_mahalanobis_matrix()
    actual.partial_fit(x, y.astype(str)).partial_fit(x + 1, y.astype(float).astype(str))
    x, y = x[labeled_mask], y[labeled_mask]
    expected = RGML().partial_fit(x, y).partial_fit(x + 1, y)
    assert actual.classes_.tolist() == ["0", "1", "2"]
    assert_array_equal(actual.components_, expected.components_)


def test_multi_task_score_matches_text_and_integer_labels(data):
    x, y, _ = data
    model = SharedSubspaceLMNN().fit(x, y)
    assert model.score(x, y.astype(str)) == model.score(x, y) > 0.9
    assert model.score(x, y.astype(str), task=1) == model.score(x, y, task=1) > 0.9
    assert len(model.labelled_embeddings(x, y, task=1)[1]) == 50
    assert SharedSubspaceLMNN().fit(x, y.astype(str)).score(x, y) == model.score(x, y)
    columns = pd.DataFrame({"class": y.astype(str), "flag": x[:, 0] > x[:, 0].mean()})
    model.fit(x, columns)
    assert model.score(x, columns.astype(int)) == model.score(x, columns) > 0.9


def test_comparisons_ignore_unlabeled_samples(data):
    x, y, labeled_mask = (array[:36] for array in data)
    groups = np.arange(36) // 3
    actual = compare_estimators(x, y, groups=groups, rank=1)
    expected = compare_estimators(
        x[labeled_mask], y[labeled_mask], groups=groups[labeled_mask], rank=1
    )
    assert actual.accuracy == expected.accuracy
    columns = pd.DataFrame({"a": y, "b": y.clip(max=1)})
    mixed = columns.apply(lambda column: mix_spellings(column.to_numpy()))
    for continuous, spelled, targets in (True, y, y), (False, mixed, columns):
        actual = compare_for_targets(x, spelled, continuous=continuous)
        labeled = x[labeled_mask], targets[labeled_mask]
        expected = compare_for_targets(*labeled, continuous=continuous)
        assert (actual.measure, actual.scores) == (expected.measure, expected.scores)


def mix_spellings(labels):
    """Return `labels` as objects, with every second one as text."""
    mixed = labels.astype(object)
    mixed[::2] = labels[::2].astype(str)
    return mixed


def test_partial_fit_merges_text_and_integer_batches(data):
    x, y, _ = data
    actual = RGML().partial_fit(x, y).partial_fit(x + 1, mix_spellings(y))
    expected = RGML().partial_fit(x, y).partial_fit(x + 1, y)
    assert actual.partial_fit(x + 2, y.astype(str)).classes_.tolist() == [0, 1, 2]
    assert_array_equal(actual.components_, expected.partial_fit(x + 2, y).components_)
    booleans = RGML().partial_fit(x, y == 1).partial_fit(x + 1, (y == 1).astype(int))
    assert (len(booleans.classes_), len(booleans._moments_)) == (2, 2)


def test_pair_and_triplet_labels_match_in_any_spelling(data):
    x, _, labeled_mask = data
    triplets = x[np.random.default_rng(0).integers(len(x), size=(75, 3))]
    signs = np.where(labeled_mask, np.arange(75) % 2 * 2 - 1, -100)
    for estimator, tuples in (TripletLMNN(), triplets), (GMML(), triplets[:, :2]):
        expected = clone(estimator).fit(tuples, signs)
        for labels in signs.astype(str), mix_spellings(signs):
            actual = estimator.fit(tuples, labels)
            assert actual.score(tuples, labels) == expected.score(tuples, signs)
            assert_array_equal(actual.predict(tuples).astype(int), expected.predict(tuples))
    with pytest.raises(ValueError, match="pairs of row numbers"):
        GMML().fit(np.arange(150).reshape(75, 2), signs)


def test_one_vs_all_task_scores_booleans_with_unlabeled_samples(data):
    x, y, labeled_mask = data
    model = SharedSubspaceLMNN().fit(x, y)
    is_member = np.where(labeled_mask, (y == 2).astype(object), -100)
    assert model.score(x, is_member, task="2") == model.score(x, y, task=2) > 0.9
    with pytest.raises(ValueError, match="new name"):
        model.add_task(x, y, "2")


def test_target_votes_and_scores_merge_spellings_and_skip_unlabeled_samples():
    targets = pd.DataFrame({"a": [1, 7, "7", -100]})
    predictions = comparison.predict_targets(np.zeros((4, 1)), np.c_[1:5], targets, False)
    assert predictions["a"].astype(int).tolist() == [7] * 4
    for measure, expected in ("accuracy", 2 / 3), ("balanced accuracy", 1 / 2):
        scores = comparison.compute_sample_scores(predictions, targets, measure)
        assert scores.mean() == pytest.approx(expected)
