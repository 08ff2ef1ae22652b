import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist
from sklearn.base import clone
from sklearn.datasets import load_digits

from torchml import GMML, ITML, LMNN, RGML, MultiTaskLMNN, SharedSubspaceLMNN, knn_accuracy
from torchml.solvers.multi_task.selection import count_holdout_errors
from torchml.stats import MultiTaskSamples, TaskIndices


@pytest.fixture(scope="module")
def noisy_digits():
    """Return 60 training and 600 test samples of noisy digits, with 120 features."""
    x, y = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    x = x[:660] @ rng.normal(size=(64, 120)) + 10 * rng.normal(size=(660, 120))
    return x[:60], y[:60], x[60:], y[60:660]


def triplicate(*arrays):
    return [np.repeat(array, 3, 0) for array in arrays]


@pytest.mark.parametrize("relabel", [False, True])
@pytest.mark.parametrize(
    ("estimator", "method"), [(RGML, "fit"), (RGML, "partial_fit"), (GMML, "fit")], ids=str
)
def test_duplicates_do_not_change_selected_shrinkage(estimator, method, relabel, noisy_digits):
    x, y = triplicate(*noisy_digits[:2])
    y[2::9] += relabel * (y[2::9] < 9)
    original, duplicated = (
        getattr(estimator(), method)(*data).shrinkage_ for data in (noisy_digits[:2], (x, y))
    )
    assert duplicated == original > 0.1


@pytest.mark.parametrize(
    "estimator",
    [RGML(), GMML(), ITML(tol=1e-5), LMNN(), SharedSubspaceLMNN(12), MultiTaskLMNN()],
    ids=str,
)
def test_duplicates_do_not_reduce_test_accuracy(estimator, noisy_digits):
    x, y, x_test, y_test = noisy_digits
    original, duplicated = (
        knn_accuracy(model.transform(x_test), y_test, model.transform(x), y)
        for model in (clone(estimator).fit(x, y), clone(estimator).fit(*triplicate(x, y)))
    )
    assert duplicated > original - 0.015


@pytest.mark.parametrize("estimator", [LMNN, SharedSubspaceLMNN, MultiTaskLMNN])
def test_duplicates_are_not_target_neighbors(estimator, clusters):
    x, y = clusters()
    original, duplicated = (
        pdist(estimator().fit(*data).transform(x)) for data in ((x, y), triplicate(x, y))
    )
    np.testing.assert_allclose(duplicated, original, rtol=0.02)


def test_unregularized_lmnn_uses_duplicates_as_target_neighbors(clusters):
    # The pull term is then 0, so L can grow until no impostor remains.
    assert LMNN(2, alpha=0).fit(*triplicate(*clusters())).objective_ < 0.01


def test_add_task_ignores_duplicates(planted):
    x, y, *_ = planted(200)
    model = SharedSubspaceLMNN(8).fit(x, y[:, 1:3]).add_task(x, y[:, 0], "original")
    original, duplicated = model.add_task(*triplicate(x, y[:, 0]), "duplicated").task_weights_[-2:]
    np.testing.assert_allclose(duplicated, original, atol=0.01 * original.max())


def test_holdout_samples_have_no_duplicates_in_training_fold():
    x, labels = torch.randn(200, 5).double().repeat(3, 1), torch.randint(2, (200,)).repeat(3)
    tasks = [TaskIndices.from_unsorted(torch.arange(600), labels)]
    assert 15 < min(count_holdout_errors(MultiTaskSamples(x, tasks, tasks))) < 35


@pytest.mark.parametrize("estimator", [GMML, ITML])
def test_threshold_from_duplicated_pairs_generalizes(estimator, noisy_digits):
    def make_pairs(x, y):
        first, second = np.triu_indices(60, 1)
        is_similar = y[first] == y[second]
        keep_mask = is_similar | (np.arange(len(is_similar)) % 10 == 0)
        return np.stack([x[first], x[second]], 1)[keep_mask], is_similar[keep_mask]

    train, (test_pairs, y_test) = make_pairs(*noisy_digits[:2]), make_pairs(*noisy_digits[2:])
    original, duplicated = (
        estimator().fit(*data).predict(test_pairs) == y_test for data in (train, triplicate(*train))
    )
    assert duplicated.mean() > original.mean() - 0.03
