"""Valid but degenerate data, for every estimator and for `fit_head`."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist
from sklearn.base import clone

import torchml
from torchml import GMML, ITML, LMNN, RGML, SCM, MultiTaskLMNN, RGMLClassifier, SharedSubspaceLMNN


class HeadEstimator:
    """Adapts `fit_head` to the estimator interface."""

    def fit(self, x, y):
        self.head = torchml.fit_head(x, y)
        return self

    def transform(self, x):
        return torchml.embed(self.head, x)[0].numpy()


CLOSE_TO_EUCLIDEAN = {"RGML": RGML(), "Tyler": RGML("tyler"), "LMNN": LMNN(), "ITML": ITML()}
CLOSE_TO_EUCLIDEAN |= {"GMML": GMML(), "RGMLClassifier": RGMLClassifier()}
CLOSE_TO_EUCLIDEAN |= {"NCA": torchml.NCA(), "LFDA": torchml.LFDA()}
ESTIMATORS = CLOSE_TO_EUCLIDEAN | {
    "SCM": SCM(),
    "Shared": SharedSubspaceLMNN(),
    "Multi": MultiTaskLMNN(),
}


def make_read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def add_outliers(x, y, rng):
    x = x.copy()
    x[rng.integers(len(x), size=4)] *= 1e6
    return x, y


def make_rare_class(x, y, rng):
    majority_class = rng.normal(size=(2000, x.shape[1])) + x[y == 0].mean(0)
    return np.r_[x[y == 1][:4], majority_class, majority_class[::-1] + 0.1], np.repeat(
        [1, 0], [4, 4000]
    )


def make_high_dimensional(x, y, rng):
    x, y = x[:60], y[:60]
    return x @ rng.normal(size=(x.shape[1], 200)) + rng.normal(size=(len(x), 200)), y


CASES = {
    "singleton classes": lambda x, y, rng: (x, np.r_[y[:-8], np.arange(8) + 10]),
    "classes of size 2": lambda x, y, rng: (
        np.tile(x[:40], (4, 1)) + 0.3 * rng.normal(size=(160, x.shape[1])),
        np.tile(np.arange(40), 4),
    ),
    "duplicates": lambda x, y, rng: (np.repeat(x[:60], 4, 0), np.repeat(y[:60], 4)),
    "duplicates under other labels": lambda x, y, rng: (
        np.r_[x, x[:30], x[:30]],
        np.r_[y, (y[:30] + 1) % 3, (y[:30] + 1) % 3],
    ),
    "constant features": lambda x, y, rng: (np.c_[x, 0 * y, 0 * y + 0.1], y),
    "collinear features": lambda x, y, rng: (np.c_[x, x[:, 0], x[:, 1] - 2 * x[:, 2]], y),
    "more features than samples": make_high_dimensional,
    "mixed scales": lambda x, y, rng: (x * 10.0 ** rng.integers(-6, 7, x.shape[1]), y),
    "a large offset": lambda x, y, rng: (x + 1e9, y),
    "gross outliers": add_outliers,
    "1:1,000 imbalance": make_rare_class,
    "integers": lambda x, y, rng: ((10 * x).astype(np.int16), y),
    "booleans": lambda x, y, rng: (x @ rng.normal(size=(x.shape[1], 20)) > 0, y),
    "half precision": lambda x, y, rng: ((30 * x).astype(np.float16), y),
    "read-only": lambda x, y, rng: (make_read_only(x), make_read_only(y)),
    "non-contiguous": lambda x, y, rng: (np.asfortranarray(x)[::-1, ::-1], y[::-1]),
    "text labels": lambda x, y, rng: (x, np.array(["b", "=a", "ü"])[y]),
    "huge labels": lambda x, y, rng: (x, y.astype(np.uint64) + np.uint64(2**63)),
}


def split_in_half(x, y):
    """Split each class in half. Slicing preserves a read-only or non-contiguous layout."""
    rank_in_class = np.array([np.sum(y[:index] == label) for index, label in enumerate(y)])
    if x.flags.writeable and x.flags.c_contiguous:
        train_mask = rank_in_class % 2 == 0
        return x[train_mask], y[train_mask], x[~train_mask], y[~train_mask]
    return x[::2], y[::2], x[1::2], y[1::2]


@pytest.mark.parametrize("case", CASES)
def test_edge_case_accuracy_is_near_euclidean_or_better(case, clusters):
    x, y = CASES[case](*clusters((80, 80, 80)), np.random.default_rng(0))
    x_train, y_train, x_test, y_test = split_in_half(x, y)
    euclidean = torchml.knn_accuracy(x_test, y_test, x_train, y_train)
    for name, model in {
        **{n: clone(e) for n, e in ESTIMATORS.items()},
        "fit_head": HeadEstimator(),
    }.items():
        model.fit(x_train, y_train)
        gallery, queries = model.transform(x_train), model.transform(x_test)
        assert np.isfinite(queries).all(), name
        assert np.ptp(gallery, axis=0).any(), name
        if name in CLOSE_TO_EUCLIDEAN:
            assert torchml.knn_accuracy(queries, y_test, gallery, y_train) > euclidean - 0.1, name


def compute_relative_distances(model, x, y):
    distances = pdist(model.fit(x, y).transform(x))
    return distances / distances.mean()


TRANSFORMS = {
    "sample order": lambda x, y, rng: (x[::-1], y[::-1]),
    "label names": lambda x, y, rng: (x, np.array(["z", "a", "m"])[y]),
    "translation": lambda x, y, rng: (x + 1e4, y),
    "uniform scaling": lambda x, y, rng: (x * 1e-3, y),
    "rotation": lambda x, y, rng: (x @ np.linalg.qr(rng.normal(size=(5, 5)))[0], y),
    "per-feature scaling": lambda x, y, rng: (x * 10 ** rng.uniform(-3, 3, 5), y),
}
BASIC_TRANSFORMS = ["sample order", "label names", "translation", "uniform scaling"]
INVARIANCES = [
    *((ESTIMATORS[name], BASIC_TRANSFORMS) for name in ("RGML", "Tyler", "GMML", "RGMLClassifier")),
    *((ESTIMATORS[name], BASIC_TRANSFORMS) for name in ("LMNN", "Shared", "Multi", "NCA", "LFDA")),
    # ITML samples its pairs by index.
    (ITML(), ["translation", "uniform scaling"]),
    *((e, list(TRANSFORMS)) for e in (SCM(), RGML(shrinkage=0), GMML(shrinkage=0))),
    (HeadEstimator(), ["sample order", "label names", "uniform scaling", "rotation"]),
]


@pytest.mark.parametrize(
    ("model", "transforms"), INVARIANCES, ids=lambda value: type(value).__name__
)
def test_distances_are_invariant(model, transforms, clusters):
    x, y = clusters(seed=1, apart=2)
    expected = compute_relative_distances(model, x, y)
    for transform in transforms:
        transformed, labels = TRANSFORMS[transform](x, y, np.random.default_rng(1))
        model.fit(transformed, labels)
        actual = pdist(
            model.transform(transformed[::-1] if transform == "sample order" else transformed)
        )
        assert np.abs(actual / actual.mean() - expected).mean() < 0.02, transform


@pytest.mark.parametrize("name", [*ESTIMATORS, "fit_head"])
def test_uninformative_data_gives_finite_metric(name):
    model = clone(ESTIMATORS[name]) if name in ESTIMATORS else HeadEstimator()
    for x, y in [
        (np.ones((6, 3)), [0, 0, 0, 1, 1, 1]),
        (np.repeat(np.eye(3), 2, 0), [0, 0, 1, 1, 2, 2]),
        (np.arange(3.0)[:, None], [0, 0, 1]),
        (torch.zeros(30, 40).numpy(), np.arange(30) % 15),
    ]:
        assert np.isfinite(model.fit(x, y).transform(x)).all()
