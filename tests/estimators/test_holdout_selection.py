"""Default fits select their metric on held-out samples."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from torchml import GMML, ITML, LFDA, NCA, MultiTaskLMNN, SharedSubspaceLMNN, knn_accuracy
from torchml.solvers.holdout import fit_with_cross_validation
from torchml.solvers.solution import Solution, SolverConfig, StoppingCriteria
from torchml.stats import LabeledSamples


@pytest.mark.parametrize(
    ("weights", "min_weight", "max_weight"), [([1, 0, 0], 0.7, 1), ([0, 1, 1], 0, 0.35)]
)
def test_blend_weight_follows_held_out_accuracy(weights, min_weight, max_weight):
    features = torch.randn(300, 3)
    # Each sample occurs three times, and duplicates must not validate a useless metric.
    data = LabeledSamples.from_unsorted(
        features.repeat(3, 1), (features[:, 0] > 0).long().repeat(3)
    )
    learned = Solution(torch.tensor(weights).double().diag(), 0, 1, True)
    config, stop = SolverConfig(), StoppingCriteria(0, 1)
    solution = fit_with_cross_validation(lambda *_: learned, data, config, stop)
    assert min_weight <= solution.blend_weight <= max_weight


def test_lfda_does_not_overfit_samples_too_few_for_holdout():
    x, y = load_digits(n_class=6, return_X_y=True)
    gains = []
    for rng in map(np.random.default_rng, range(8)):
        train, test = np.split(rng.permutation(len(y))[:330], [30])
        model = LFDA().fit(x[train], y[train])
        unblended = LFDA(shrinkage=model.shrinkage_).fit(x[train], y[train])
        embeddings = model.transform(x), unblended.transform(x)
        accuracies = [knn_accuracy(z[test], y[test], z[train], y[train]) for z in embeddings]
        gains.append(accuracies[0] - accuracies[1])
    assert np.mean(gains) > 0.015


def test_class_scaling_does_not_harm_multimodal_classes(knn_error):
    error_increases = []
    for rng in map(np.random.default_rng, range(4)):
        y, centers = np.arange(120) % 6, rng.normal(size=(120, 8))
        centers[:, :3] += 1.5 * rng.normal(size=(6, 3))[y]
        x, y = centers.repeat(5, 0) + 0.38 * rng.normal(size=(600, 8)), y.repeat(5)
        error_increases.append(knn_error(GMML(), x, y) - knn_error(None, x, y))
    assert np.mean(error_increases) < 0.005


def test_itml_falls_back_to_euclidean_on_rings(knn_error):
    rng, y = np.random.default_rng(0), np.arange(600) % 6
    angles = rng.uniform(0, 2 * np.pi, 600)
    x = np.c_[np.cos(angles), np.sin(angles)] * (3 + y + 0.1 * rng.normal(size=600))[:, None]
    x = np.c_[x, 0.05 * rng.normal(size=(600, 3))]
    assert knn_error(ITML(), x, y) < knn_error(None, x, y) + 0.03


def test_subsample_preserves_positives_and_rare_classes():
    pairs = LabeledSamples.from_unsorted(torch.randn(4000, 2), torch.arange(4000) // 2).sample(
        500, 0
    )
    assert 400 < len(pairs.features) < 700
    assert (pairs.counts == 2).all()
    imbalanced = LabeledSamples.from_unsorted(
        torch.randn(4000, 2), (torch.arange(4000) < 5).long()
    ).sample(500, 0)
    assert imbalanced.counts[1] == 5


def test_duplicates_do_not_change_nca(clusters):
    x, y = clusters()
    duplicated = NCA().fit(np.tile(x, (3, 1)), np.tile(y, 3))
    np.testing.assert_allclose(duplicated.components_, NCA().fit(x, y).components_, atol=1e-3)


@pytest.mark.parametrize("estimator_class", [SharedSubspaceLMNN, MultiTaskLMNN])
def test_multi_task_probabilities_agree_with_predictions(estimator_class, clusters):
    x, y = clusters()
    labels, tasks = np.array(["a", "b", "c"])[y], np.arange(len(y)) % 2
    one_vs_all, per_sample = (
        estimator_class().fit(x, labels),
        estimator_class().fit(x, labels, tasks),
    )
    for model, options in (
        (one_vs_all, {}),
        (per_sample, {"tasks": tasks}),
        (per_sample, {"task": 1}),
    ):
        probabilities = model.predict_proba(x + 0.3, **options)
        np.testing.assert_allclose(probabilities.sum(1), 1)
        assert probabilities.min() > 0
        assert (model.classes_[probabilities.argmax(1)] == model.predict(x + 0.3, **options)).all()
    columns = estimator_class().fit(x, np.c_[y, y > 0]).predict_proba(x)
    assert [array.shape for array in columns] == [(75, 3), (75, 2)]
