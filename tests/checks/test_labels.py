from enum import Enum

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes

from torchml import GMML, RGML, MultiTaskLMNN, fit_head, knn_accuracy, load, save
from torchml.checks.labels import (
    encode_groups,
    encode_labels,
    factorize_labels,
    is_unlabeled,
    match_labels,
    normalize_label,
    require_classes,
)

X, Y = load_diabetes(return_X_y=True)


def check_classes(x, y):
    classes, class_indices = np.unique(y, return_inverse=True)
    require_classes(classes, len(y), "y", x, class_indices)


@pytest.mark.parametrize("fit", [GMML().fit, MultiTaskLMNN().fit, fit_head])
@pytest.mark.parametrize("y", [Y, Y.astype(int), Y / 7])
def test_continuous_target_is_rejected(fit, y):
    with pytest.raises(ValueError, match="continuous target, with 214 values"):
        fit(X, y)


def test_text_labels_are_always_classes():
    assert GMML().fit(X, Y.astype(str)).transform(X).shape == X.shape


def test_ages_are_continuous_and_ratings_are_classes():
    x = np.random.default_rng(0).normal(size=(5000, 6))
    level = x[:, 0] + x[:, 1]
    check_classes(x[:, 1:], (5 + 2 * level).round().clip(1, 10))
    with pytest.raises(ValueError, match="continuous"):
        check_classes(x[:, 1:], (50 + 10 * level).round())


@pytest.mark.parametrize("signal", [0, 1])
@pytest.mark.parametrize("sizes", [[2], [2, 3], [1, 2, 3, 6]])
def test_many_small_numbered_classes_are_accepted(signal, sizes):
    rng = np.random.default_rng(0)
    y = np.arange(1000).repeat(rng.choice(sizes, 1000))
    # Identities are often numbered by category, which gives their features a trend.
    centers = rng.normal(size=(1000, 8)) + np.linspace(0, 3, 1000)[:, None]
    check_classes(signal * centers[y] + rng.normal(size=(len(y), 8)), 7 * y)


@pytest.mark.parametrize("seed", range(3))
def test_integer_measurements_without_trend_are_continuous(seed):
    x = np.random.default_rng(seed).normal(size=(600, 7))
    prices = np.exp(11 + 0.3 * abs(x[:, 0]) + 0.1 * x[:, 6]).round(-2)
    for y in (prices, (45 + 3 * x[:, 0] + 10 * x[:, 6]).round()):
        with pytest.raises(ValueError, match="continuous"):
            check_classes(x[:, :6], y)


def test_intervals_enums_and_big_endian_labels_are_accepted(tmp_path):
    intervals, color = pd.cut(Y, 3), Enum("color", "red green blue")
    save(RGML().fit(X, intervals), tmp_path / "model")
    assert load(tmp_path / "model").classes_.tolist() == intervals.categories.tolist()
    expected = knn_accuracy(X, intervals.codes)
    assert knn_accuracy(X, [color(code + 1) for code in intervals.codes]) == expected
    assert knn_accuracy(X, intervals.codes.astype(">i4")) == expected


@pytest.mark.parametrize(
    "spellings",
    [
        (7, 7.0, np.uint8(7), np.float32(7), "7", " 7", "7.0", b"7"),
        ("caf\u00e9", "cafe\u0301"),
        (1.5, "1.5"),
        (True, np.True_, "True", "TRUE", "true"),
        (2**70 + 1, str(2**70 + 1)),
    ],
)
def test_spellings_of_one_value_have_one_key(spellings):
    assert len({normalize_label(value) for value in spellings}) == 1


def test_different_values_have_different_keys():
    values = [
        "AA",
        "Aa",
        "aa",
        "1.1",
        "1.10",
        "1e3",
        1000,
        "01000",
        "x2",
        "x²",
        2**70,
        2**70 + 1,
        (1, 2),
    ]
    assert len({normalize_label(value) for value in values}) == len(values)


@pytest.mark.parametrize("dtype", [int, float, str, object])
def test_encode_labels_excludes_the_unlabeled_marker(dtype):
    labels = np.array([5, -100, 3, 5]).astype(dtype)
    class_indices, classes = encode_labels(labels)
    assert class_indices.tolist() == [1, -100, 0, 1]
    assert classes.tolist() == labels[[2, 0]].tolist()
    assert is_unlabeled(labels).tolist() == [False, True, False, False]
    assert len(factorize_labels(labels)[1]) == 3


def test_merged_class_has_its_most_frequent_spelling():
    class_indices, classes = encode_labels(["7.0", "b", "7", "7", 7])
    assert (class_indices.tolist(), classes.tolist()) == ([0, 1, 0, 0, 0], ["7", "b"])


def test_missing_and_empty_inputs():
    assert is_unlabeled(["a", None, np.nan, pd.NA]).tolist() == [False, True, True, True]
    assert is_unlabeled(np.array([156], np.uint8)).tolist() == [False]
    assert match_labels([None, "x", 7], ["a", "007"]).tolist() == [-1, -1, 1]
    assert match_labels(["007", "7"], ["007", "7"]).tolist() == [0, 1]
    assert [len(array) for array in encode_labels([])] == [0, 0]


def test_leading_zeros_distinguish_classes_but_not_groups():
    values = ["007", "7", 7, "07"]
    assert encode_labels(values)[1].size == 3
    assert encode_groups(values).tolist() == [0, 0, 0, 0]
    assert match_labels([7], ["007", "7"]).tolist() == [1]
    with pytest.raises(ValueError, match="differ only in leading zeros"):
        match_labels([7], ["007", "07"])
