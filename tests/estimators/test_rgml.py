import numpy as np
import pytest
import torch
from scipy.linalg import eigh
from scipy.spatial.distance import pdist
from sklearn.datasets import load_digits

from torchml import RGML
from torchml.functional import Pairs, gaussian_cost, rgml_loss, rgml_objective, tyler_cost

LIKELIHOODS = pytest.mark.parametrize("likelihood", ["gaussian", "tyler"])
COSTS = {"gaussian": gaussian_cost, "tyler": tyler_cost}
SIZES = pytest.mark.parametrize("sizes", [(30, 25, 20), (70, 20, 5, 4)], ids=["large", "mixed"])


def compute_published_objective(x, y, likelihood, shared, class_scatters, coupling=0.05):
    value = 0
    for label, matrix in enumerate(class_scatters):
        q = pdist(x[y == label], "mahalanobis", VI=np.linalg.inv(matrix)) ** 2
        data_term = q.mean() if likelihood == "gaussian" else x.shape[1] * np.log(q).mean()
        squared_distance = np.square(np.log(eigh(matrix, shared, eigvals_only=True))).sum()
        value += np.mean(y == label) * (
            data_term + np.linalg.slogdet(matrix)[1] + coupling * squared_distance
        )
    return value


@LIKELIHOODS
@SIZES
def test_both_solvers_reach_published_optimum(likelihood, sizes, clusters):
    x, y = clusters(sizes, width=6)
    fast, slow = (
        RGML(likelihood, shrinkage=0, solver=solver, tol=1e-6).fit(x, y)
        for solver in ("fast", "gradient")
    )
    for model in (fast, slow):
        value = compute_published_objective(x, y, likelihood, model.scatter_, model.class_scatter_)
        assert model.objective_ == pytest.approx(value, abs=1e-6)
        np.testing.assert_allclose(
            model.scatter_ @ model.get_mahalanobis_matrix(), np.eye(6), atol=1e-8
        )
    assert fast.objective_ == pytest.approx(slow.objective_, abs=1e-6)
    np.testing.assert_allclose(eigh(fast.scatter_, slow.scatter_)[0], 1, atol=1e-3)
    if likelihood == "tyler":
        np.testing.assert_allclose(np.linalg.det([fast.scatter_, *fast.class_scatter_]), 1, 1e-6)


@LIKELIHOODS
@SIZES
@pytest.mark.parametrize("solver", ["fast", "gradient"])
def test_solution_is_stationary_point_of_objective(likelihood, sizes, solver, clusters):
    x, y = clusters(sizes, width=6)
    model = RGML(likelihood, shrinkage=0, solver=solver, tol=1e-7).fit(x, y)
    roots = torch.linalg.cholesky(torch.tensor(np.r_[[model.scatter_], model.class_scatter_]))
    perturbation, value = torch.eye(6).double().repeat(len(roots), 1, 1).requires_grad_(), 0
    shared, *scatters = roots @ perturbation @ perturbation.mT @ roots.mT
    for label, class_scatter in enumerate(scatters):
        samples, class_weight = torch.tensor(x[y == label]), torch.tensor([np.mean(y == label)])
        distances = torch.pdist(
            samples @ torch.linalg.cholesky(class_scatter).inverse().mT
        ).square()[None]
        pairs, cost = (distances, 1 / distances.numel()), COSTS[likelihood]
        value += rgml_objective(
            shared, class_scatter[None], *pairs, class_weight, cost=cost, coupling=0.05
        )
    assert value.item() == pytest.approx(model.objective_, abs=1e-6)
    assert torch.autograd.grad(value, perturbation)[0].abs().max() < 1e-4


@LIKELIHOODS
def test_solution_is_stationary_point_of_rgml_loss(likelihood, clusters):
    x, y = clusters()
    model = RGML(likelihood, shrinkage=0, tol=1e-7).fit(x, y)
    components, labels = torch.tensor(model.components_), torch.tensor(y)
    scatter = (components @ torch.tensor(model.class_scatter_) @ components.mT).requires_grad_()
    perturbation = torch.eye(5, dtype=torch.float64, requires_grad=True)
    z, pairs = torch.tensor(x) @ components.mT @ perturbation, Pairs.from_labels(labels)
    rgml_loss(z, pairs, labels, scatter, likelihood=likelihood, coupling=0.05).backward()
    assert max(perturbation.grad.abs().max(), scatter.grad.abs().max()) < 1e-4


def test_strong_coupling_gives_twice_pooled_covariance(clusters):
    x, y = clusters()
    pooled = sum(np.mean(y == k) * np.cov(x[y == k].T) for k in range(3))
    np.testing.assert_allclose(RGML(coupling=1e6, shrinkage=0).fit(x, y).scatter_, 2 * pooled, 1e-4)


@LIKELIHOODS
def test_singular_scatter_is_solved_within_its_span(likelihood, clusters):
    x, y = clusters()
    padded = np.c_[x, x[:, 0] - x[:, 1], np.full(len(x), 7), y]
    plain, wider = (pdist(RGML(likelihood, shrinkage=0).fit_transform(r, y)) for r in (x, padded))
    np.testing.assert_allclose(wider / wider.mean(), plain / plain.mean(), atol=1e-3)


@pytest.mark.parametrize("shrinkage", [0, 0.3])
def test_singleton_class_uses_shared_matrix(shrinkage, clusters):
    x, y = clusters()
    model = RGML(shrinkage=shrinkage).fit(x, np.array(["b", "c", "d", "a"])[np.r_[3, y[1:]]])
    assert model.classes_.tolist() == ["a", "b", "c", "d"]
    np.testing.assert_array_equal(model.class_scatter_[0], model.scatter_)
    assert not np.allclose(model.class_scatter_[1], model.scatter_, 0.05)


@LIKELIHOODS
def test_high_dimensional_matrices_are_positive_definite(likelihood, clusters):
    model = RGML(likelihood).fit(*clusters((6, 5, 4), width=30))
    np.testing.assert_allclose(
        model.scatter_ @ model.get_mahalanobis_matrix(), np.eye(30), atol=1e-8
    )
    assert np.linalg.eigvalsh(model.class_scatter_).min() > 0


def test_tyler_recovers_shape_from_subsampled_pairs():
    rng = np.random.default_rng(0)
    x = rng.standard_t(3, size=(1500, 1)) * rng.normal(size=(1500, 3)) * [4, 1, 0.25]
    model = RGML("tyler", shrinkage=0).fit(x, np.arange(1500) % 2)
    np.testing.assert_allclose(model.scatter_.diagonal(), [16, 1, 1 / 16], rtol=0.15)


def test_shrinkage_beats_plain_whitening_on_pixels(knn_error):
    x, y = (array[:400] for array in load_digits(return_X_y=True))
    euclidean, published, shrunk = (knn_error(e, x, y) for e in (None, RGML(shrinkage=0), RGML()))
    assert shrunk < euclidean + 0.01 < published


@LIKELIHOODS
def test_objective_is_invariant_to_extreme_feature_scales(likelihood, clusters):
    x, y = clusters(width=3)
    plain, scaled = (RGML(likelihood, shrinkage=0).fit(x * s, y) for s in (1, [1e-10, 1, 1e10]))
    assert scaled.objective_ == pytest.approx(plain.objective_)
