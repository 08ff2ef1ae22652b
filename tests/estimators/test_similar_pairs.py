"""Learning from similar pairs alone, between-class scaling, and sample weights."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import torchml
from torchml import GMML, RGML, SCM


def make_item_views(seed, n_items=40, n_views=6):
    """Return items that differ in 4 of 24 directions, and whose views vary most in 4 others."""
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(n_items), n_views)
    x = rng.normal(size=(len(labels), 24)) * np.repeat([0.3, 3, 0.3], [4, 4, 16])
    x[:, :4] += rng.normal(size=(n_items, 4))[labels]
    x = x @ np.linalg.qr(np.random.default_rng(0).normal(size=(24, 24)))[0]
    return x, labels, np.stack([x[::2], x[1::2]], 1)


@pytest.mark.parametrize("estimator", [GMML(), GMML(0.2), RGML(), RGML("tyler")], ids=repr)
def test_similar_pairs_generalize_to_unseen_classes(estimator, tmp_path):
    (_, _, pairs), (x, labels, _) = make_item_views(1), make_item_views(2)
    model = clone(estimator).fit(pairs)
    before, after = (
        torchml.knn_accuracy(embeddings, labels) for embeddings in (x, model.transform(x))
    )
    assert after > before + 0.25
    for y in (np.ones(len(pairs)), [True] * len(pairs)):
        np.testing.assert_array_equal(clone(estimator).fit(pairs, y).components_, model.components_)
    torchml.save(model, tmp_path / "model")
    np.testing.assert_array_equal(torchml.load(tmp_path / "model").components_, model.components_)


def test_published_forms_equal_difference_scatter_and_tyler_estimate():
    pairs = make_item_views(1)[2]
    differences = pairs[:, 0] - pairs[:, 1]
    for estimator_class in (GMML, RGML):
        metric = estimator_class(shrinkage=0).fit(pairs).get_mahalanobis_matrix()
        np.testing.assert_allclose(
            metric @ differences.T @ differences / len(differences), np.eye(24), atol=1e-4
        )
    metric = RGML("tyler", shrinkage=0, tol=1e-7).fit(pairs).get_mahalanobis_matrix()
    fixed_point = (
        24
        / len(differences)
        * differences.T
        / (differences @ metric * differences).sum(1)
        @ differences
    )
    np.testing.assert_allclose(metric @ fixed_point, np.eye(24), atol=1e-3)


@pytest.mark.parametrize("estimator_class", [GMML, RGML])
def test_similar_pairs_set_no_threshold(estimator_class):
    pairs = make_item_views(1)[2]
    model = estimator_class().fit(pairs)
    with pytest.raises(NotFittedError, match="calibrate_threshold"):
        model.predict(pairs)
    mixed_pairs = np.r_[pairs, np.stack([pairs[:, 0], pairs[::-1, 1]], 1)]
    similar = np.arange(len(mixed_pairs)) < len(pairs)
    assert (
        np.mean(model.calibrate_threshold(mixed_pairs, similar).predict(mixed_pairs) == similar)
        > 0.8
    )
    assert np.isfinite(estimator_class().fit(pairs[:1]).components_).all()


@pytest.mark.parametrize("estimator_class", [GMML, RGML])
def test_class_scaling_finds_relevant_features(estimator_class, knn_error):
    rng, y = np.random.default_rng(0), np.arange(450) % 3
    x = rng.normal(size=(450, 60)) + 2.5 * np.eye(3, 60)[y]
    assert knn_error(estimator_class(), x, y) < 0.65 * knn_error(estimator_class(shrinkage=1), x, y)
    model = RGML().fit(x, y)
    np.testing.assert_allclose(
        model.scatter_ @ model.get_mahalanobis_matrix(), np.eye(60), atol=1e-8
    )


@pytest.mark.parametrize("estimator", [SCM(), GMML(0.5), RGML(), RGML("tyler")], ids=repr)
def test_weights_equal_duplicates_and_sparse_equals_dense(estimator, clusters):
    x, y = clusters()
    weights = np.arange(len(x)) % 4
    duplicated = clone(estimator).fit(x.repeat(weights, 0), y.repeat(weights)).transform(x)
    weighted = clone(estimator).fit(csr_array(x), y, sample_weight=weights)
    np.testing.assert_allclose(weighted.transform(csr_array(x)), duplicated, atol=1e-6)
    assert not np.allclose(clone(estimator).fit(x, y).transform(x), duplicated, atol=0.01)
    with pytest.raises(ValueError, match=r"sample_weight is -1\.0 in row 0"):
        estimator.fit(x, y, sample_weight=weights - 1)
