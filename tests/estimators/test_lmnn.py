import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedShuffleSplit, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from torchml import LMNN
from torchml.functional import lmnn_objective
from torchml.solvers.lmnn import active_set


def compute_published_objective(components, x, y, k=3, mu=0.5):
    """Return the objective, averaged over the Euclidean target neighbors."""
    same, embeddings = torch.tensor(y[:, None] == y), torch.tensor(x) @ components.mT
    positives = torch.tensor(cdist(x, x)).where(same, torch.inf).fill_diagonal_(torch.inf)
    (target_distances, targets), distances = (
        positives.topk(k, largest=False),
        torch.cdist(embeddings, embeddings) ** 2,
    )
    positive_distances = distances.gather(1, targets).where(target_distances.isfinite(), -torch.inf)
    return (
        lmnn_objective(positive_distances, distances.where(~same, torch.inf), mu=mu)
        / target_distances.isfinite().sum()
    )


@pytest.mark.parametrize("mu", [0.2, 0.5])
@pytest.mark.parametrize("use_active_set", [False, True])
def test_reaches_optimum_of_linear_program(mu, use_active_set, monkeypatch):
    """In two dimensions, non-negative sums of 720 rank-one matrices nearly cover the PSD cone."""
    if use_active_set:
        monkeypatch.setattr(active_set, "_MAX_DENSE_TRIPLETS", 0)
    rng, y = np.random.default_rng(0), np.arange(30) % 2
    x = (rng.normal(size=(30, 2)) + np.c_[2 * y, 0 * y]) @ [[1, 2], [0.5, 3]]
    angles = np.radians(np.arange(0, 180, 0.25))
    distances = np.square((x[:, None] - x) @ [np.cos(angles), np.sin(angles)])
    targets = np.where(y[:, None] == y, cdist(x, x), np.inf).argsort()[:, 1:3]
    positive_distances = distances[np.arange(30)[:, None], targets]
    margins = np.vstack(
        [positive_distances[i, j] - distances[i, y != y[i]] for i in range(30) for j in range(2)]
    )
    cost = np.r_[(1 - mu) * positive_distances.sum((0, 1)), np.full(len(margins), mu)] / 60
    optimum = linprog(cost, np.c_[margins, -np.eye(len(margins))], -np.ones(len(margins))).fun
    model = LMNN(2, mu=mu, alpha=0, tol=1e-5).fit(x, y)
    assert model.objective_ == pytest.approx(optimum, rel=1e-3)


@pytest.mark.parametrize(
    ("sizes", "n_features", "rank"),
    [
        ((30, 20, 2, 1), 5, None),
        ((150, 120, 90), 8, None),
        ((60,) * 6, 8, 2),
        ((90,) * 3, 60, None),
    ],
)
def test_solution_minimizes_published_objective(sizes, n_features, rank, clusters):
    x, y = clusters(sizes, n_features, apart=2 / n_features**0.5)
    model = LMNN(n_components=rank, mu=0.2, alpha=0).fit(x, y)
    components = torch.tensor(model.components_)
    perturbation = torch.zeros_like(components, requires_grad=True)
    whitening = torch.linalg.inv(torch.linalg.cholesky(torch.tensor(np.cov(x.T))))
    optimizer = torch.optim.LBFGS([perturbation], max_iter=40, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = compute_published_objective(components + perturbation @ whitening, x, y, mu=0.2)
        loss.backward()
        return loss

    assert optimizer.step(closure).item() == pytest.approx(model.objective_, rel=1e-4)
    assert closure().item() > 0.99 * model.objective_


def test_stochastic_solver_is_close_to_exact_solver(clusters, monkeypatch):
    x, y = clusters((300,) * 3, apart=0.6)
    exact = LMNN(alpha=0).fit(x, y)
    monkeypatch.setattr(active_set, "_MAX_BUDGET", 6000)
    sampled = LMNN(alpha=0).fit(x, y)
    assert sampled.converged_
    value = compute_published_objective(torch.tensor(sampled.components_), x, y)
    assert 1.0001 * exact.objective_ < value < 1.03 * exact.objective_


def test_converges_at_rank_too_low_to_separate_classes():
    x, y = (array[:500] for array in load_digits(return_X_y=True))
    assert LMNN(n_components=2, alpha=0, max_iter=400).fit(x, y).converged_


def test_selected_alpha_reproduces_objective(wine):
    auto = LMNN().fit(*wine)
    explicit = LMNN(alpha=auto.alpha_).fit(*wine)
    assert (explicit.objective_, explicit.learned_share_) == (auto.objective_, 1)


def test_default_does_not_overfit_small_dataset():
    x, y = load_digits(return_X_y=True)
    classifiers = (make_pipeline(e, KNeighborsClassifier(3)) for e in (LMNN(), None, LMNN(alpha=0)))
    folds = StratifiedShuffleSplit(5, train_size=150, random_state=0)
    default, euclidean, published = (
        cross_val_score(knn, x, y, cv=folds).mean() for knn in classifiers
    )
    assert default > euclidean > published


def test_default_lowers_error_on_vehicle(vehicle, knn_error):
    x, y = (array.numpy() for array in vehicle)
    assert knn_error(LMNN(), x, y) < 0.6 * knn_error(None, x, y)
