"""NCA, MLKR and LFDA against their objectives, and TripletLMNN."""

import numpy as np
import pytest
import torch
from scipy.linalg import eigh, subspace_angles
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.neighbors import NeighborhoodComponentsAnalysis
from torch.testing import assert_close

import torchml
from torchml import LFDA, MLKR, NCA, TripletLMNN
from torchml.functional import lfda_objective, lmnn_objective, mlkr_objective, nca_objective
from torchml.functional.distances import squared_distances
from torchml.solvers.kernel import losses


@pytest.mark.parametrize("floor", [None, 0.05, "targets"])
def test_blocked_losses_match_objectives_and_gradients(floor, monkeypatch):
    monkeypatch.setattr(losses, "_BLOCK_NUMEL", 1)
    z, weights = torch.randn(200, 4, requires_grad=True), torch.rand(200) + 0.5
    if floor == "targets":
        targets = torch.randn(200, 2)
        loss = losses.RegressionLoss(targets, weights)
        expected = mlkr_objective(squared_distances(z), targets, weights)
    else:
        classes = torch.repeat_interleave(torch.tensor([140, 30, 1, 29]))
        loss = losses.ClassificationLoss(classes, weights, floor)
        expected = nca_objective(squared_distances(z), classes, weights, floor=floor)
    value, gradient = loss(z.detach())
    assert_close(value, expected.detach())
    assert_close(gradient, torch.autograd.grad(expected, z)[0], atol=1e-6, rtol=1e-3)


def test_published_nca_matches_or_beats_sklearn(clusters):
    # Both reach local minima, so compare the mean over several datasets.
    objective_differences = []
    for x, y in (clusters((60, 60, 60), seed=seed, apart=0.7) for seed in range(6)):
        model, reference = NCA(alpha=0).fit(x, y), NeighborhoodComponentsAnalysis().fit(x, y)
        embeddings = (torch.tensor(nca.transform(x)) for nca in (model, reference))
        value, reference_value = (
            nca_objective(squared_distances(z), torch.tensor(y)) for z in embeddings
        )
        assert model.objective_ == pytest.approx(value.item(), abs=1e-3)
        objective_differences.append(value - reference_value)
    assert np.mean(objective_differences) < 0


def make_regression_data(seed, n_samples=300):
    x = np.random.default_rng(seed).normal(size=(n_samples, 8))
    return x * np.logspace(-2, 2, 8), np.sin(2 * x[:, 0]) + x[:, 1] ** 2 + 0.2 * x[:, 2]


def test_mlkr_finds_relevant_features():
    (x, y), test_data = make_regression_data(0), make_regression_data(1)
    model = MLKR().fit(x, y)
    assert model.score(*test_data) > 0.8 > 0.5 > MLKR(alpha=1e6).fit(x, y).score(*test_data)
    norms = np.linalg.norm(model.components_ * x.std(0), axis=0)
    assert set(norms.argsort()[-2:]) == {0, 1}
    np.testing.assert_allclose(
        MLKR().fit(x, 1e3 * y + 7).components_, model.components_, 1e-2, 1e-2
    )


def test_mlkr_is_robust_to_outlying_target_and_tiny_scale():
    (x, y), test_data = make_regression_data(0), make_regression_data(1)
    assert MLKR().fit(x, 1e-200 * np.r_[1e6, y[1:]]).score(*test_data) > 0.8


def test_mlkr_keeps_initial_metric_for_noise_target():
    x, y = make_regression_data(0, 120)[0], np.random.default_rng(1).lognormal(size=120)
    assert MLKR().fit(x, y).learned_share_ == 0


def test_published_mlkr_reaches_stationary_point():
    x, y = make_regression_data(0, 100)
    x, y = x[:, :2], y + np.random.default_rng(0).normal(size=100)
    model = MLKR(alpha=0).fit(x, y)
    components = torch.tensor(model.components_, requires_grad=True)
    distances = squared_distances(torch.tensor(x) @ components.mT)
    value = mlkr_objective(distances, torch.tensor(y / y.std()))
    assert model.objective_ == pytest.approx(value.item(), rel=1e-3)
    assert (torch.autograd.grad(value, components)[0] @ components.mT).abs().max() < 2e-3


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.full(300, 2.5), "y is constant, 2.5 in every row"),
        (np.c_[np.arange(300), np.ones(300)], "column 1 of y is constant"),
        (["a", "b"] * 150, "must hold numbers"),
        (np.r_[np.nan, np.arange(299)], "NaN in row 0"),
        (np.arange(299), "but X has 300 rows"),
    ],
)
def test_invalid_target_raises(y, message):
    with pytest.raises(ValueError, match=message):
        MLKR().fit(make_regression_data(0)[0], y)


def test_published_lfda_solves_generalized_eigenproblem(clusters):
    x, y = clusters((40, 30, 20))
    squared, same = cdist(x, x, "sqeuclidean"), y[:, None] == y
    scales = np.sort(np.where(same, squared, np.inf))[:, 7] ** 0.5
    affinities = np.exp(-squared / np.outer(scales, scales))
    local = same * affinities / same.sum(1)
    differences = x[:, None] - x
    between_weights = np.where(same, affinities, 1) / len(x) - local
    within, between = (
        np.einsum("ij,ija,ijb->ab", w, differences, differences) / 2
        for w in (local, between_weights)
    )
    values, vectors = eigh(between, within)
    components = LFDA(2, shrinkage=0).fit(x, y).components_
    assert subspace_angles(components.T, vectors[:, -2:]).max() < 1e-4
    np.testing.assert_allclose(np.diag(components @ within @ components.T), values[:-3:-1], 1e-4)
    value = lfda_objective(*map(torch.tensor, (components, x, y, affinities)))
    assert value == pytest.approx(values[-2:].sum())


@pytest.mark.parametrize("estimator_class", [NCA, torchml.LMNN])
def test_multimodal_classes_are_separated_among_noise_features(estimator_class, knn_error):
    rng = np.random.default_rng(0)
    x, cluster_ids = rng.normal(size=(400, 10)), rng.integers(3, size=400)
    x[:, 0] = cluster_ids + 0.2 * x[:, 0]
    assert knn_error(estimator_class(), x, cluster_ids % 2) < 0.6 * knn_error(
        None, x, cluster_ids % 2
    )


def make_tuples(seed, n_samples=400, tuple_size=3):
    """Return tuples ordered by the distance in two of the eight features."""
    rng = np.random.default_rng(seed)
    samples = rng.normal(size=(n_samples, 4, 8))
    samples[:, 2] = samples[:, 0] if tuple_size == 3 else samples[:, 2]
    near, far = (np.linalg.norm((samples[:, a] - samples[:, a + 1])[:, :2], axis=1) for a in (0, 2))
    samples[near > far] = samples[near > far][:, [2, 3, 0, 1]]
    return (samples[:, [0, 1, 3]] if tuple_size == 3 else samples) * np.logspace(-1, 2, 8)


@pytest.mark.parametrize("tuple_size", [3, 4])
@pytest.mark.parametrize("rank", [None, 2])
def test_new_tuples_are_ordered_correctly(tuple_size, rank):
    model = TripletLMNN(rank).fit(make_tuples(0, tuple_size=tuple_size))
    test_data = make_tuples(1, tuple_size=tuple_size)
    assert model.score(test_data) > 0.93
    assert (model.predict(test_data) == np.sign(model.decision_function(test_data))).all()
    assert model.transform(test_data[:, 0]).shape == (400, rank or 8)


def test_negative_labels_reverse_tuples():
    tuples, y = make_tuples(0, 80), np.tile([1, -1], 40)
    mixed = np.where(y[:, None, None] > 0, tuples, tuples[:, [0, 2, 1]])
    model, expected = TripletLMNN().fit(mixed, y), TripletLMNN().fit(tuples)
    np.testing.assert_array_equal(model.components_, expected.components_)
    assert model.score(mixed, y > 0) == model.score(tuples)
    with pytest.raises(ValueError, match=r"its labels are \[0, 2\]"):
        model.fit(tuples, y + 1)


def test_unregularized_triplets_reach_optimum_of_lmnn_objective():
    tuples = make_tuples(0, 100)[..., :3] + np.random.default_rng(0).normal(size=(100, 3, 3)) / 20
    differences = torch.tensor(tuples[:, :1] - tuples[:, 1:])

    def compute_objective(components):
        near, far = (differences @ components.mT).square().sum(2, keepdim=True).unbind(1)
        return lmnn_objective(near, far, mu=0.9) / 100

    optimum = torch.tensor(TripletLMNN(alpha=0).fit(tuples).components_)
    perturbed = optimum @ (torch.eye(3) + 0.1 * torch.randn(200, 3, 3)).double()
    assert compute_objective(optimum) < 1.005 * min(map(compute_objective, perturbed))


def test_degenerate_tuples_fit_and_invalid_ones_raise():
    tuples = make_tuples(0, 40)
    high_dimensional = np.sin(tuples[:5] @ np.arange(480).reshape(8, 60))
    for degenerate in (
        tuples[:1],
        np.ones_like(tuples),
        tuples + 1e9,
        high_dimensional,
        tuples[:, [0, 0, 2]],
    ):
        assert np.isfinite(TripletLMNN().fit(degenerate).components_).all()
    for invalid in (tuples[:, :2], tuples[:, 0], np.arange(30).reshape(10, 3)):
        with pytest.raises(ValueError, match=r"must have shape \(tuples, 3, columns\)"):
            TripletLMNN().fit(invalid)
    weighted = TripletLMNN().fit(np.r_[tuples, tuples[:, ::-1]], sample_weight=np.arange(80) < 40)
    np.testing.assert_allclose(weighted.components_, TripletLMNN().fit(tuples).components_)


@pytest.mark.parametrize("estimator", [NCA(2), LFDA(), MLKR(), TripletLMNN()], ids=repr)
def test_saved_estimator_has_same_outputs(estimator, clusters, tmp_path):
    x, y = clusters(width=8)
    estimator.fit(*([make_tuples(0, 50)] if isinstance(estimator, TripletLMNN) else [x, y]))
    torchml.save(estimator, tmp_path / "model")
    loaded = torchml.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.transform(x), estimator.transform(x))
    assert loaded.get_params() == estimator.get_params()


@pytest.mark.parametrize(
    "name", [n for n in dir(torchml.estimators) if hasattr(getattr(torchml.estimators, n), "fit")]
)
def test_unfitted_methods_raise_not_fitted_error(name):
    estimator, x, y = clone(getattr(torchml, name)()), np.ones((4, 2)), [0, 1, 0, 1]
    pairs = np.ones((4, 2, 2))
    calls = dict.fromkeys(("transform", "predict", "predict_proba", "decision_function"), (x,))
    calls |= dict.fromkeys(("get_metric", "get_mahalanobis_matrix", "to_module"), ())
    calls |= {"pair_distance": (pairs,), "pair_score": (pairs,), "score": (x, y)}
    calls |= {"calibrate_threshold": (pairs, y), "doubtful_labels": (y,), "add_task": (x, y, "t")}
    for method in filter(lambda method_name: hasattr(type(estimator), method_name), calls):
        with pytest.raises(NotFittedError):
            getattr(estimator, method)(*calls[method])
