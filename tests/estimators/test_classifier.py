import numpy as np
import pandas as pd
import pytest
from scipy.stats import entropy
from sklearn.datasets import load_digits, load_iris, load_wine, make_circles
from sklearn.metrics import average_precision_score, log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.utils.estimator_checks import check_estimator

from torchml import RGML, RGMLClassifier, knn_accuracy
from torchml.datasets.tables.classic import add_label_noise


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learn_estimator_checks(monkeypatch):
    # The checks run many fits to test the interface, which does not depend on convergence.
    monkeypatch.setattr("torchml.label_noise.em._MAX_ROUNDS", 1)
    monkeypatch.setattr("torchml.label_noise.model._MAX_STEPS", 1)
    check_estimator(RGMLClassifier())


@pytest.mark.parametrize("load_dataset", [load_wine, load_iris, load_digits])
def test_clean_labels_have_high_confidence(load_dataset):
    model = RGMLClassifier().fit(*load_dataset(return_X_y=True))
    assert np.mean(model.label_confidence_ < 0.5) < 0.01
    assert model.noise_rate_ < 0.01


@pytest.mark.parametrize("noise_type", ["uniform", "pair_flip"])
def test_label_noise_is_detected_and_corrected(noise_type, device):
    x, y = load_digits(return_X_y=True)
    x, y, x_test, y_test = x[::2], y[::2], x[1::2], y[1::2]
    y_noisy = add_label_noise(y, 0.25, 0)
    if noise_type == "pair_flip":
        y_noisy = np.where(y_noisy != y, (y + 2) % 10, y)
    model = RGMLClassifier(device=device).fit(x, y_noisy)
    assert model.noise_rate_ == pytest.approx(0.25, abs=0.02)
    assert average_precision_score(y_noisy != y, -model.label_confidence_) > 0.98
    assert np.mean(model.suggested_labels_ == y) > 0.97
    assert model.score(x_test, y_test) > 0.96
    baseline = knn_accuracy(RGML().fit(x, y_noisy).transform(x_test), y_test)
    assert knn_accuracy(model.transform(x_test), y_test) > baseline - 0.01


def test_probabilities_match_bayes_posterior_under_overlap():
    rng, y = np.random.default_rng(0), np.arange(3000) % 2
    x = rng.normal(size=(3000, 4)) + np.outer(y, [1.5, 0, 0, 0])
    model = RGMLClassifier().fit(x, y)
    assert model.noise_rate_ < 0.03
    expected = 1 / (1 + np.exp(1.5**2 / 2 - 1.5 * x[:, 0]))
    assert np.abs(model.predict_proba(x * [1, -1, -1, -1])[:, 1] - expected).mean() < 0.04


@pytest.mark.parametrize("shape", [(60, 5), (400, 20), (200, 500)])
def test_uninformative_features_give_few_label_issues(shape):
    x = np.random.default_rng(0).normal(size=shape)
    model = RGMLClassifier().fit(x, np.arange(len(x)) % 5)
    assert np.mean(model.label_confidence_ < 0.5) < 0.03


def test_multimodal_and_tiny_classes_keep_their_labels():
    x, y = make_circles(600, noise=0.05, factor=0.5, random_state=0)
    y_noisy = np.r_[add_label_noise(y, 0.15, 0), [2] * 4, 3]
    model = RGMLClassifier().fit(np.r_[x, 3 + 0.05 * np.eye(4, 2), [[-3, 3]]], y_noisy)
    assert np.mean(model.suggested_labels_[:600] == y) > 0.95
    assert average_precision_score(y_noisy[:600] != y, -model.label_confidence_[:600]) > 0.98
    assert model.label_confidence_[600:].min() > 0.9
    assert model.predict([[3, 3], [-3, 3]]).tolist() == [2, 3]


def test_high_dimensional_fit_does_not_memorize_label_noise():
    rng, y = np.random.default_rng(0), np.arange(240) % 12
    x = rng.normal(size=(240, 600)) + 0.4 * rng.normal(size=(12, 600))[y]
    y_noisy = add_label_noise(y, 0.2, 0)
    model = RGMLClassifier().fit(x, np.char.mod("class %d", y_noisy))
    assert model.label_confidence_[y_noisy != y].max() < 0.5
    assert model.label_confidence_[y_noisy == y].min() > 0.9
    probabilities = model.predict_proba(x)
    np.testing.assert_allclose(probabilities.sum(1), 1)
    assert (model.classes_[probabilities.argmax(1)] == model.predict(x)).all()


def test_duplicates_do_not_change_label_confidence(wine):
    x, y = wine[0], add_label_noise(wine[1], 0.15, 0)
    once, twice = (RGMLClassifier().fit(x.repeat(n, 0), y.repeat(n)) for n in (1, 2))
    np.testing.assert_allclose(twice.label_confidence_, once.label_confidence_.repeat(2), atol=1e-3)
    assert twice.noise_rate_ == pytest.approx(0.15, abs=0.02)


def test_many_class_probabilities_are_positive_and_batch_independent():
    rng, y = np.random.default_rng(0), np.arange(300) % 60
    x = rng.normal(size=(300, 8)) + rng.normal(size=(60, 8))[y]
    model = RGMLClassifier().fit(x, y)
    probabilities = model.predict_proba(x[:20] + 1)
    assert probabilities.min() > 0
    np.testing.assert_allclose(model.predict_proba(x[7:8] + 1), probabilities[7:8], atol=1e-5)


def make_overlapping_classes(dataset_type, seed):
    """Generate clean labels that the features predict only weakly."""
    rng = np.random.default_rng(seed)
    if dataset_type == "categorical":
        x = rng.integers(2, size=(500, 3)).astype(float)
        return x, rng.random(500) < 0.2 + 0.5 * x[:, 0] + 0.1 * x[:, 1]
    if dataset_type == "high_dimensional":
        y = np.arange(48) % 4
        return rng.normal(size=(48, 300)) + 0.15 * rng.normal(size=(4, 300))[y], y
    y = rng.random(300) < (0.5 if dataset_type == "balanced" else 0.15)
    return rng.standard_t(4, size=(300, 4)) + np.outer(y, [1, 0.5, 0, 0]), y


OVERLAPPING_TYPES = ["balanced", "imbalanced", "categorical", "high_dimensional"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dataset_type", OVERLAPPING_TYPES)
def test_clean_overlapping_classes_are_inconclusive(dataset_type, seed):
    x, y = make_overlapping_classes(dataset_type, seed)
    model = RGMLClassifier().fit(x, y)
    assert model.label_confidence_.min() > 0.5
    assert (model.suggested_labels_ == y).all()
    assert not model.conclusive_


@pytest.mark.parametrize("dataset_type", OVERLAPPING_TYPES)
def test_log_loss_under_overlap_matches_or_beats_base_rate(dataset_type):
    x, y = make_overlapping_classes(dataset_type, 0)
    folds = StratifiedKFold(4, shuffle=True, random_state=0)
    probabilities = cross_val_predict(RGMLClassifier(), x, y, cv=folds, method="predict_proba")
    assert log_loss(y, probabilities) < entropy(np.bincount(y)) + 0.01
    assert probabilities.min() > 1e-4


@pytest.mark.parametrize(("n_wrong", "prevalence"), [(0, 0.5), (1, 0.5), (60, 0.5), (30, 0.1)])
def test_separated_classes_reveal_every_wrong_label(n_wrong, prevalence):
    rng = np.random.default_rng(0)
    y = rng.random(400) < prevalence
    x, y_noisy = rng.normal(size=(400, 4)) + 5 * y[:, None], y ^ (np.arange(400) < n_wrong)
    model = RGMLClassifier().fit(x, y_noisy)
    assert model.conclusive_
    assert (model.suggested_labels_ == y).all()
    assert ((model.label_confidence_ < 0.5) == (y_noisy != y)).all()


def test_query_far_outside_training_span_is_uncertain():
    rng, y = np.random.default_rng(0), np.arange(40) % 2
    x = rng.normal(size=(40, 400)) + 0.6 * rng.normal(size=(2, 400))[y]
    model, null_vector = RGMLClassifier().fit(x, y), np.linalg.svd(x)[2][-1]
    query = 0.53 * x[y == 0].mean(0) + 0.47 * x[y == 1].mean(0)
    inside, outside = model.predict_proba([query, query + 1e3 * null_vector])[:, 0]
    assert 0.5 < outside < inside - 0.03


def test_doubtful_labels_lists_flipped_samples_by_index(wine):
    x, y = wine
    y_noisy = pd.Series(y, [f"bottle {index}" for index in range(len(y))])
    y_noisy.iloc[[5, 170]] = 2, 0
    model = RGMLClassifier().fit(x, y_noisy)
    table = model.doubtful_labels(y_noisy)
    assert table["suggested"].to_dict() == {"bottle 5": 0, "bottle 170": 2}
    assert table["confidence"].is_monotonic_increasing
    with pytest.raises(ValueError, match="same order"):
        model.doubtful_labels(y_noisy[::-1])


@pytest.mark.parametrize("dtype", [int, str])
def test_unlabeled_samples_are_ignored_and_outputs_stay_aligned(wine, dtype):
    x, y = wine
    labeled_mask = np.arange(len(y)) % 4 > 0
    y_partial = np.where(labeled_mask, y, -100)
    y_partial[5] = 2
    y_partial, y = y_partial.astype(dtype), y.astype(dtype)
    model = RGMLClassifier().fit(x, y_partial)
    expected = RGMLClassifier().fit(x[labeled_mask], y_partial[labeled_mask])
    np.testing.assert_array_equal(model.classes_, np.unique(y))
    np.testing.assert_allclose(model.label_confidence_[labeled_mask], expected.label_confidence_)
    assert np.isnan(model.label_confidence_[~labeled_mask]).all()
    assert (model.suggested_labels_[~labeled_mask] == expected.predict(x[~labeled_mask])).all()
    assert model.noise_rate_ == pytest.approx(expected.noise_rate_)
    assert model.doubtful_labels(y_partial).index.tolist() == [5]
    assert model.score(x, y_partial) == expected.score(x[labeled_mask], y_partial[labeled_mask])


@pytest.mark.parametrize("seed", range(3))
def test_zero_inflated_feature_is_not_taken_for_label_noise(seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=600)
    amounts = (rng.random(600) < np.where(y, 0.85, 0.15)) * rng.lognormal(3, 0.5, 600)
    model = RGMLClassifier().fit(np.c_[amounts, rng.normal(size=(600, 2))], y)
    assert np.mean(model.label_confidence_ < 0.5) < 0.02
