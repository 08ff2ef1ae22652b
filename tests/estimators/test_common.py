"""The interface and the invariances that all estimators have in common."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import torchml.estimators.base.iterative
from torchml import GMML, ITML, LFDA, LMNN, MLKR, NCA, RGML, SCM, MultiTaskLMNN, SharedSubspaceLMNN
from torchml.nn import LowRankMahalanobis, Mahalanobis

DEFAULTS = [RGML(), RGML("tyler"), LMNN(), ITML(), GMML(), SCM()]
PUBLISHED = [
    RGML(shrinkage=0),
    RGML("tyler", shrinkage=0),
    LMNN(alpha=0),
    GMML(0.5, shrinkage=0),
    ITML("covariance"),
]
VARIANTS = [LMNN(n_components=1), GMML(0.5), RGML(solver="gradient")]
LOCAL = [NCA(), LFDA(), MLKR()]
LOCAL_PUBLISHED = [NCA(alpha=0), LFDA(shrinkage=0), MLKR(alpha=0)]


def parametrize_estimators(estimators):
    return pytest.mark.parametrize("estimator", [clone(e) for e in estimators], ids=repr)


@parametrize_estimators(DEFAULTS + PUBLISHED + VARIANTS + LOCAL)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_sklearn_estimator_checks(estimator):
    # The checks are about the interface, so iterative solvers need not converge.
    check_estimator(estimator.set_params(max_iter=1) if hasattr(estimator, "tol") else estimator)


@parametrize_estimators(DEFAULTS + PUBLISHED + VARIANTS + LOCAL)
def test_transform_matrix_metric_and_module_agree(estimator, clusters, device):
    x, y = clusters()
    z = estimator.set_params(device=device).fit(x, y).transform(x)
    delta, pairs = x[:5] - x[5:10], np.stack([x[:5], x[5:10]], 1)
    distances = np.linalg.norm(z[:5] - z[5:10], axis=1)
    metric = pickle.loads(pickle.dumps(estimator.get_metric()))
    squared = np.einsum("ni,ij,nj->n", delta, estimator.get_mahalanobis_matrix(), delta)
    np.testing.assert_allclose(squared, distances**2)
    np.testing.assert_allclose(estimator.pair_distance(pairs), distances)
    np.testing.assert_allclose(estimator.pair_score(pairs), -distances)
    np.testing.assert_allclose([metric(*pair) for pair in pairs], distances)
    assert metric(*pairs[0], squared=True) == pytest.approx(distances[0] ** 2)
    outputs = estimator.to_module()(torch.tensor(x).float())
    np.testing.assert_allclose(outputs.detach(), z, atol=1e-4 * np.abs(z).max())


def test_to_module_returns_trainable_manifold_layer(wine, fit):
    x, y = torch.tensor(wine[0]).float(), torch.tensor(wine[1])
    assert isinstance(LMNN(n_components=2).fit(x, y).to_module(), LowRankMahalanobis)
    layer = RGML().fit(x, y).to_module()
    assert isinstance(layer, Mahalanobis)
    losses = fit(layer, torchml.nn.LMNNLoss(), x, y)
    assert losses[-1] < losses[0]


@parametrize_estimators(DEFAULTS + LOCAL[:2])
def test_fit_is_independent_of_input_type(estimator, clusters):
    x, y = clusters((15, 12, 10))
    x = np.round(8 * x)
    expected = estimator.fit(x, y).components_
    read_only = np.asfortranarray(x[::-1])[::-1]
    read_only.flags.writeable = False
    for features, labels in [
        (pd.DataFrame(x, columns=list("abcde")), pd.Series(y).map(dict(enumerate("pqr")))),
        (torch.tensor(x, dtype=torch.bfloat16, requires_grad=True), torch.tensor(y)),
        (x.astype(np.int16), y + 2**62),
        (x.tolist(), [(0.5, 1, "z")[label] for label in y]),
        (x, [("class", label) for label in y]),
        (read_only, pd.Categorical(y)),
    ]:
        with torch.autocast("cpu"), warnings.catch_warnings():
            warnings.simplefilter("error")
            np.testing.assert_array_equal(estimator.fit(features, labels).components_, expected)


@parametrize_estimators(DEFAULTS[:5])
def test_seed_is_deterministic_and_preserves_global_rng(estimator, clusters):
    x, y = clusters((400, 300))
    state = torch.get_rng_state()
    first, second = (clone(estimator).set_params(random_state=3).fit(x, y) for _ in range(2))
    np.testing.assert_array_equal(first.components_, second.components_)
    assert torch.equal(state, torch.get_rng_state())


def test_grid_search_tunes_estimator_and_pipeline(wine):
    grid = {"shrinkage": [1.0, 0.1]}
    assert GridSearchCV(RGML(), grid, cv=2).fit(*wine).best_score_ > 0.9
    pipeline = make_pipeline(LMNN(), KNeighborsClassifier(3))
    search = GridSearchCV(pipeline, {"lmnn__n_components": [1, 4]}, cv=3).fit(*wine)
    assert search.best_params_ == {"lmnn__n_components": 4}


EDGE_CASES = {
    "constant column": lambda x, y: (np.c_[x, np.full(len(x), 0.1)], y),
    "collinear columns": lambda x, y: (np.c_[x, x[:, :2] @ [[1, 3], [2, 0]]], y),
    "label as a column": lambda x, y: (np.c_[x, y], y),
    "feature active in one class": lambda x, y: (np.c_[x, (y == 0) * (x[:, 0] > 0)], y),
    "classes of size 1 and 2": lambda x, y: (x, np.r_[7, 8, 8, y[3:]]),
    "duplicates": lambda x, y: (np.r_[x, x, x[:5]], np.r_[y, y, (y[:5] + 1) % 3]),
    "zero within-class variance": lambda x, y: (x[y], y),
    "all samples equal": lambda x, y: (np.ones_like(x), y),
    "more features than samples": lambda x, y: (
        np.sin(x[:20] @ np.arange(300).reshape(5, 60) / 99),
        y[:20],
    ),
    "mixed scales": lambda x, y: (x * [1e-8, 1e-3, 1, 1e4, 1e9], y),
    "offset": lambda x, y: (x + 1e9, y),
    "outlier": lambda x, y: (np.r_[x, x[:1] * 1e9], np.r_[y, 0]),
    "three samples": lambda x, y: (x[:3], np.array([0, 0, 1])),
}


@parametrize_estimators(
    [
        *DEFAULTS,
        *PUBLISHED,
        *VARIANTS[:2],
        *LOCAL,
        *LOCAL_PUBLISHED,
        MultiTaskLMNN(),
        SharedSubspaceLMNN(),
    ]
)
@pytest.mark.parametrize("case", EDGE_CASES)
@pytest.mark.filterwarnings("error")
def test_edge_case_gives_finite_embeddings(estimator, case, clusters):
    x, y = EDGE_CASES[case](*clusters())
    z = estimator.fit(x, y).transform(x)
    rank = getattr(estimator, "rank_", None) or getattr(estimator, "n_components", None)
    assert z.shape == (len(x), rank or x.shape[1])
    assert np.isfinite(z).all()
    assert np.ptp(z, axis=0).any() == np.ptp(x, axis=0).any()


@parametrize_estimators([RGML(), RGML("tyler"), LMNN(), GMML(), SCM(), *PUBLISHED[:4], *LOCAL])
@settings(max_examples=2)
@given(seed=st.integers(0, 99))
def test_distances_are_invariant_to_order_labels_offset_and_scale(estimator, clusters, seed):
    x, y = clusters(seed=seed)
    order = np.random.default_rng(seed).permutation(len(x))
    before = pdist(estimator.fit(x, y).transform(x))
    transformed = 1e3 * x + 1e7
    after = pdist(estimator.fit(transformed[order], 5 - y[order]).transform(transformed))
    np.testing.assert_allclose(after / after.mean(), before / before.mean(), atol=0.05)


@parametrize_estimators([RGML(), RGML("tyler"), LMNN(), GMML(), *LOCAL[:2]])
def test_defaults_beat_euclidean_despite_gross_outliers(estimator, wine, knn_error):
    x, y = wine
    x = x.copy()
    x[::30] *= 1 + 1e5 * np.random.default_rng(0).normal(size=x[::30].shape)
    assert knn_error(estimator, x, y) < 0.08 < 0.25 < knn_error(None, x, y)


def test_sparse_feature_and_distant_class_are_not_outliers(clusters):
    x, y = clusters((300, 300, 30))
    sparse = np.random.default_rng(0).random(len(x)) < 0.05
    small, large = (RGML().fit_transform(np.c_[x, unit * sparse], y) for unit in (1e2, 1e6))
    np.testing.assert_allclose(pdist(small), pdist(large), 1e-3)
    fitted = RGML(shrinkage=0.001).fit(x * np.where(y == 2, 100, 1)[:, None], y)
    assert fitted.class_scatter_[2].trace() > 100 * fitted.class_scatter_[0].trace()


def test_get_metric_accepts_series_and_rejects_wrong_length(clusters):
    x, y = clusters()
    metric = SCM().fit(x, y).get_metric()
    assert metric(pd.Series(x[0]), pd.Series(x[1])) == metric(x[0], x[1])
    with pytest.raises(ValueError, match="need 5 columns, not 5 and 1"):
        metric(x[0], x[1, :1])


def test_very_high_dimensional_components_have_at_most_n_samples_rows(clusters):
    x, y = clusters((6, 6))
    x = np.sin(x @ np.random.default_rng(0).normal(size=(5, 10_000)))
    for estimator in DEFAULTS + LOCAL:
        assert clone(estimator).fit(x, y).components_.shape[0] <= 12


@parametrize_estimators(DEFAULTS[:5] + LOCAL[:2])
def test_invalid_data_raises_and_preserves_previous_fit(estimator, clusters):
    x, y = clusters()
    expected = estimator.fit(x[:, :3], y).transform(x[:, :3])
    for features, labels, message in [
        (np.where(x == x[4, 2], np.nan, x), y, "NaN in row 4, column 2"),
        (np.where(x == x[4, 2], -np.inf, x), y, "-inf.* row 4, column 2"),
        (x * 1e-170, y, "so rescale it"),
        (x, y * 0, "only one class"),
        (x, y[1:], "y has 74 rows but X has 75"),
        (x, x[:, 0], "no two of the 75 rows share a label"),
        (x, ["a", np.nan, *"b" * 73], "missing in row 1"),
        (x, pd.array([*y[1:], None]), "missing in row 74"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator.fit(features, labels)
        np.testing.assert_array_equal(estimator.transform(x[:, :3]), expected)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (RGML("student"), "'likelihood' parameter of RGML must be a str among"),
        (RGML(coupling=0), r"'coupling' .* range \(0.0, inf\)"),
        (RGML(shrinkage=float("nan")), "'shrinkage' .* among {'auto'}"),
        (RGML(max_iter=2.5), "'max_iter' .* must be an int"),
        (LMNN(n_components=6), "exceeds the 5 columns"),
        (LMNN(mu=2), "'mu' parameter"),
        (GMML(t=-1), "'t' parameter"),
        (ITML(prior=-np.eye(5)), "not positive definite"),
        (ITML(prior=np.eye(4)), r"shape \(5, 5\)"),
        (ITML(bounds=(5, 1)), "bounds must be two"),
        (SCM(device="gpu"), "device='gpu'"),
    ],
)
def test_invalid_parameter_raises_with_its_name(estimator, message, clusters):
    with pytest.raises(ValueError, match=message):
        estimator.fit(*clusters())
    with pytest.raises(NotFittedError):
        estimator.to_module()


@parametrize_estimators(
    [RGML(), RGML("tyler"), RGML(solver="gradient"), LMNN(), ITML(), NCA(), MLKR()]
)
def test_progress_bar_and_convergence_warning(estimator, wine, monkeypatch, capsys):
    assert estimator.fit(*wine).converged_
    assert not capsys.readouterr().err
    monkeypatch.setattr(torchml.estimators.base.iterative, "_PROGRESS_DELAY_SECONDS", 0)
    with pytest.warns(ConvergenceWarning, match="max_iter=1 "):
        assert not estimator.set_params(max_iter=1).fit(*wine).converged_
    assert type(estimator).__name__ in capsys.readouterr().err
