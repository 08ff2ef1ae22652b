import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power as power
from sklearn.metrics import fbeta_score
from sklearn.model_selection import KFold, cross_val_score

from torchml import GMML, ITML, SCM
from torchml.functional import gmml_metric, itml_objective

parametrize_estimators = pytest.mark.parametrize("estimator_class", [GMML, ITML])


def draw_pairs(x, y, n_pairs, seed=0):
    rng, same = np.random.default_rng(seed), y[:, None] == y
    pair_sets = (np.argwhere(np.triu(mask, 1)) for mask in (same, ~same))
    return x[np.vstack([rng.choice(pairs, n_pairs) for pairs in pair_sets])], np.repeat(
        [1, -1], n_pairs
    )


def solve_by_bregman_projections(pairs, signs, prior, bounds, gamma):
    """Algorithm 1 of Davis et al."""
    metric, duals, slack = prior.copy(), np.zeros(len(signs)), np.where(signs > 0, *bounds)
    for i in np.tile(np.arange(len(signs)), 800):
        delta = pairs[i, 0] - pairs[i, 1]
        image = metric @ delta
        step = min(duals[i], signs[i] * gamma / (gamma + 1) * (1 / (delta @ image) - 1 / slack[i]))
        duals[i], step = duals[i] - step, signs[i] * step
        slack[i] = gamma * slack[i] / (gamma + step * slack[i])
        metric += step / (1 - step * delta @ image) * np.outer(image, image)
    return metric


def test_scm_is_inverse_covariance(wine):
    metric = SCM().fit(wine[0]).get_mahalanobis_matrix()
    np.testing.assert_allclose(metric @ np.cov(wine[0].T), np.eye(13), atol=1e-8)


@pytest.mark.parametrize("t", [0, 0.3, 0.5, 1])
def test_gmml_lies_on_geodesic(t, clusters):
    def compute_geodesic(similar_scatter, dissimilar_scatter):
        return (
            power(similar_scatter, -0.5)
            @ power(
                power(similar_scatter, 0.5) @ dissimilar_scatter @ power(similar_scatter, 0.5), t
            )
            @ power(similar_scatter, -0.5)
        )

    def compute_scatter(differences):
        return differences.T @ differences / len(differences)

    x, y = clusters((20, 20, 20))
    pairs, signs = draw_pairs(x, y, 40)
    scatters = [compute_scatter(half[:, 0] - half[:, 1]) for half in np.split(pairs, 2)]
    expected = compute_geodesic(*scatters)
    np.testing.assert_allclose(gmml_metric(*map(torch.tensor, scatters), t), expected)
    np.testing.assert_allclose(
        GMML(t, shrinkage=0).fit(pairs, signs).get_mahalanobis_matrix(), expected
    )
    same = y[:, None] == y
    expected = compute_geodesic(
        *(compute_scatter((x[:, None] - x)[np.triu(mask, 1)]) for mask in (same, ~same))
    )
    np.testing.assert_allclose(GMML(t, shrinkage=0).fit(x, y).get_mahalanobis_matrix(), expected)


@pytest.mark.parametrize(("gamma", "n_features"), [(1, 4), (0.2, 4), (5, 50)])
@pytest.mark.parametrize("has_prior", [False, True])
def test_itml_agrees_with_bregman_projections(gamma, n_features, has_prior, clusters, random_spd):
    pairs, signs = draw_pairs(*clusters(width=n_features), 10)
    prior, bounds = (
        random_spd(n_features).numpy() if has_prior else np.eye(n_features),
        (5.0 * n_features, 40.0 * n_features),
    )
    model = ITML(prior if has_prior else "identity", gamma=gamma, bounds=bounds, tol=1e-12)
    expected = solve_by_bregman_projections(pairs, signs, prior, bounds, gamma)
    np.testing.assert_allclose(
        model.fit(pairs, signs).get_mahalanobis_matrix(), expected, atol=1e-4
    )


def test_itml_reaches_stationary_point(clusters, random_spd):
    (pairs, signs), prior = draw_pairs(*clusters(), 20), random_spd(5)
    model = ITML(prior, gamma=2, bounds=(20, 200), tol=1e-14).fit(pairs, signs)
    metric = torch.tensor(model.get_mahalanobis_matrix(), requires_grad=True)
    differences, limits = torch.tensor(pairs[:, 0] - pairs[:, 1]), [[20, 1, np.inf], [200, 0, 1]]
    bounds, min_ratios, max_ratios = torch.tensor(np.where(signs[:, None] > 0, *limits)).mT
    ratios = (differences @ metric * differences).sum(1) / bounds
    value = itml_objective(metric, prior, ratios, min_ratios, max_ratios, gamma=2)
    assert value.item() == pytest.approx(model.objective_)
    assert (torch.autograd.grad(value, metric)[0] @ metric).abs().max() < 1e-4


def test_itml_without_constraints_returns_prior(wine):
    model = ITML("covariance", gamma=0).fit(*wine)
    np.testing.assert_allclose(model.components_, SCM().fit(wine[0]).components_, atol=1e-9)


def test_itml_ignores_dissimilar_pair_of_equal_samples(clusters):
    pairs, signs = draw_pairs(*clusters(), 50)
    expected = ITML().fit(pairs, signs).components_
    model = ITML().fit(np.r_[pairs, pairs[:1, [0, 0]]], np.r_[signs, -1])
    np.testing.assert_allclose(model.components_, expected, atol=1e-9)


@parametrize_estimators
@pytest.mark.parametrize("labels", [(-1, 1), (0, 1), (False, True)])
def test_predict_uses_training_pair_labels(estimator_class, labels, wine, device):
    x, y = wine
    (pairs, signs), (new_pairs, new_signs) = (
        draw_pairs(x[half::2], y[half::2], 300) for half in (0, 1)
    )
    y_train, expected = (
        np.array(labels)[(values > 0).astype(int)] for values in (signs, new_signs)
    )
    predicted = estimator_class(device=device).fit(pairs, y_train).predict(new_pairs)
    assert predicted.dtype == expected.dtype
    assert np.mean(predicted == expected) > 0.78
    assert (
        cross_val_score(
            estimator_class(), pairs, y_train, cv=KFold(2, shuffle=True, random_state=0)
        ).min()
        > 0.85
    )


@parametrize_estimators
def test_high_dimensional_threshold_generalizes(estimator_class, clusters):
    accuracy_drops = []
    for seed in range(3):
        x, y = clusters((16,) * 15, width=150, apart=0.6, seed=seed)
        (pairs, signs), (new_pairs, new_signs) = (
            draw_pairs(x[half::2], y[half::2], 400) for half in (0, 1)
        )
        model = estimator_class().fit(pairs, signs)
        accuracy = model.predict(new_pairs) == new_signs
        best = model.calibrate_threshold(new_pairs, new_signs).predict(new_pairs) == new_signs
        accuracy_drops.append(best.mean() - accuracy.mean())
    assert np.mean(accuracy_drops) < 0.05


def test_each_strategy_finds_optimal_threshold(clusters):
    pairs, signs = draw_pairs(*clusters(apart=0.5), 60)
    model, similar = GMML().fit(pairs, signs), signs > 0
    distances = model.pair_distance(pairs)
    for options, objective in [
        ({}, lambda predicted: np.mean(predicted == similar)),
        (
            {"strategy": "f_beta", "beta": 2},
            lambda predicted: fbeta_score(similar, predicted, beta=2),
        ),
        (
            {"strategy": "max_tpr", "min_rate": 0.89},
            lambda predicted: predicted[similar].mean() * (predicted[~similar].mean() <= 0.11),
        ),
        (
            {"strategy": "max_tnr", "min_rate": 0.89},
            lambda predicted: (~predicted[~similar]).mean() * (predicted[similar].mean() >= 0.89),
        ),
    ]:
        predicted = model.calibrate_threshold(pairs, signs, **options).predict(pairs) > 0
        assert objective(predicted) == pytest.approx(
            max(objective(distances <= threshold) for threshold in distances)
        )


@parametrize_estimators
def test_invalid_pairs_raise_and_refit_clears_threshold(estimator_class, clusters):
    x, y = clusters()
    pairs, signs = draw_pairs(x, y, 20)
    with pytest.raises(ValueError, match="both similar pairs"):
        estimator_class().fit(pairs, np.abs(signs) * (1 if estimator_class is ITML else -1))
    with pytest.raises(ValueError, match=r"shape \(pairs, 2, columns\), not \(40, 3, 5\)"):
        estimator_class().fit(pairs[:, [0, 1, 1]], signs)
    with pytest.raises(ValueError, match=r"shape \(pairs, 2, 5\)"):
        estimator_class().fit(pairs, signs).predict(pairs[..., :4])
    assert not hasattr(estimator_class().fit(pairs, signs).fit(x, y), "predict")


@pytest.mark.parametrize("estimator_class", [ITML, GMML])
def test_index_pairs_are_rejected(estimator_class):
    pairs, signs = np.random.default_rng(0).integers(50, size=(40, 2)), np.arange(40) % 2 * 2 - 1
    with pytest.raises(ValueError, match="pairs of row numbers"):
        estimator_class().fit(pairs, signs)
    assert estimator_class().fit(pairs.astype(float), signs).components_.shape == (2, 2)
