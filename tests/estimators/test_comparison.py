import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import StandardScaler

import torchml
from torchml.datasets import Columns
from torchml.estimators import TableModel
from torchml.estimators.comparison import (
    compare_estimators,
    compute_out_of_bag_scores,
    fit_standardizer,
)


def test_duplicates_do_not_inflate_accuracy_on_random_labels():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(90, 3)), np.r_[99, np.arange(89) % 3]
    comparison = compare_estimators(np.tile(x, (3, 1)), np.tile(y, 3))
    assert max(comparison.accuracy.values()) < 0.5
    assert (comparison.copies, comparison.unscored, comparison.beats_majority) == (180, 1, False)


def test_chance_gain_on_few_groups_is_not_significant():
    rng, groups = np.random.default_rng(0), np.arange(120) // 12
    features = rng.normal(size=(10, 2))[groups] + 0.01 * rng.normal(size=(120, 2))
    labels = rng.permutation(np.arange(10) % 2)[groups]
    comparison = compare_estimators(features, labels, groups=groups, rank=1)
    assert comparison.expected > comparison.accuracy["Majority"] + 0.1
    assert not comparison.beats_majority


def test_three_groups_suffice_and_single_group_class_is_unscored():
    groups = np.arange(60) // 20
    y = np.where(groups == 2, 2, np.arange(60) % 2)
    x = np.random.default_rng(0).normal(size=(60, 2)) + 9 * y[:, None]
    comparison = compare_estimators(x, y, groups=groups, rank=1)
    assert (comparison.unscored, comparison.accuracy["LMNN"]) == (20, 1)
    assert compare_estimators(x, groups == 2, groups=groups, rank=1).unscored == 20
    with pytest.raises(ValueError, match="each class lies within one group"):
        compare_estimators(x, groups, groups=groups)
    with pytest.raises(ValueError, match=r"needs 3 groups .* only 2"):
        compare_estimators(x, y, groups=groups % 2)


def test_canceling_columns_have_no_importance():
    x = np.random.default_rng(0).normal(size=(200, 3))[:, [0, 1, 2, 2]]
    metric = torchml.SCM()
    metric.components_ = np.array([[1, 0, 0, 0], [0, 0.5, 0, 0], [0, 0, 50, -50]])
    columns = Columns(dict.fromkeys("abcd", 0.0), {})
    importances = TableModel(columns, metric).column_shares(x)
    assert importances.a > 0.9 > importances.b > 1e-9 > importances.c + importances.d


def test_imbalanced_data_is_selected_by_balanced_accuracy():
    rng, y = np.random.default_rng(0), np.arange(150) < 25
    x = (rng.normal(size=(150, 2)) + 2 * y[:, None]) * [1, 1000]
    comparison = compare_estimators(x, y)
    scores = comparison.balanced_accuracy
    assert comparison.is_balanced
    assert comparison.beats_majority
    assert (comparison.accuracy["Majority"], scores["Majority"]) == pytest.approx((125 / 150, 0.5))
    assert scores[comparison.saved] == pytest.approx(max(scores.values()))
    assert comparison.expected <= scores[comparison.saved] + 1e-9


def test_out_of_bag_score_has_no_selection_bias():
    correct = pd.DataFrame(np.random.default_rng(0).integers(2, size=(200, 500)))
    out_of_bag_scores = compute_out_of_bag_scores(
        correct, np.full(200, 1 / 200), np.arange(200), seed=0
    )
    assert out_of_bag_scores.mean() < 0.56 < correct.mean().max()


@pytest.mark.parametrize("n_features", [4, 6000])
def test_saved_standardized_baseline_matches_standard_scaler(n_features, tmp_path):
    x = np.random.default_rng(0).normal(size=(12, n_features)) * np.geomspace(1e-3, 1e3, n_features)
    columns = Columns(dict.fromkeys(map(str, range(n_features)), 0.0), {})
    torchml.save(TableModel(columns, fit_standardizer(x, None)), tmp_path / "model")
    actual, expected = (
        torchml.load(tmp_path / "model").transform(x),
        StandardScaler().fit_transform(x),
    )
    distances = (np.linalg.norm(features - features[0], axis=1) for features in (actual, expected))
    np.testing.assert_allclose(*distances)
