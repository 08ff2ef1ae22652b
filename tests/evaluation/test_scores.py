import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_metric_learning.distances import LpDistance
from pytorch_metric_learning.evaluation import AccuracyCalculator, CustomKNN
from sklearn.neighbors import KNeighborsClassifier

from torchml import knn_accuracy, retrieval_scores

BASELINE_NAMES = {
    "precision_at_1": "precision_at_1",
    "r_precision": "r_precision",
    "map_at_r": "mean_average_precision_at_r",
}


def compute_baseline_scores(*data):
    search = CustomKNN(LpDistance(normalize_embeddings=False))
    calculator = AccuracyCalculator(
        tuple(BASELINE_NAMES.values()), knn_func=search, device=data[0].device
    )
    scores = calculator.get_accuracy(*data)
    return pytest.approx({name: scores[key] for name, key in BASELINE_NAMES.items()}, abs=1e-6)


def make_samples(sample_count, class_count):
    labels = torch.randint(class_count, (sample_count,))
    return torch.randn(sample_count, 4, dtype=torch.float64) + labels[:, None] % 3, labels


@pytest.mark.filterwarnings("ignore:.*queries cannot be scored")
@given(st.integers(0, 2**31), st.integers(2, 30))
def test_retrieval_agrees_with_pytorch_metric_learning(seed, class_count):
    torch.manual_seed(seed)
    queries, gallery = make_samples(60, class_count), make_samples(45, class_count)
    assert retrieval_scores(*queries) == compute_baseline_scores(*queries)
    assert retrieval_scores(*queries, *gallery) == compute_baseline_scores(*queries, *gallery)


def test_retrieval_agrees_across_blocks(device):
    x, y = make_samples(1200, 40)
    assert retrieval_scores(x.to(device), y.to(device)) == compute_baseline_scores(x, y)


def test_scores_match_a_hand_computed_example():
    # The hits are (1, 0), (1, 0) and (0, 1); the singleton "b" is not a query.
    with pytest.warns(UserWarning, match="1 of the 4 queries cannot be scored"):
        scores = retrieval_scores([[0], [1], [2.5], [5]], ["a", "a", "b", "a"])
    assert scores == pytest.approx(
        {"precision_at_1": 2 / 3, "r_precision": 1 / 2, "map_at_r": (0.5 + 0.5 + 0.25) / 3}
    )


def test_knn_agrees_with_scikit_learn():
    (x, y), (gallery, gallery_labels) = make_samples(200, 2), make_samples(300, 2)
    expected = KNeighborsClassifier(5).fit(gallery, gallery_labels).score(x, np.array(y.tolist()))
    assert knn_accuracy(x, y, gallery, gallery_labels, k=5) == pytest.approx(expected)


def test_tied_vote_goes_to_the_nearest_sample():
    assert knn_accuracy([[0]], ["z"], [[1], [2], [3]], ["z", "a", "b"]) == 1


def test_equal_samples_of_different_classes_are_neighbors():
    assert knn_accuracy([[0], [0], [5], [5]], [0, 1, 2, 2], k=1) == 0.5


@pytest.mark.filterwarnings("ignore:1 of the 101 queries")
def test_huge_ids_offsets_scales_and_outliers_change_nothing():
    x, y = make_samples(100, 5)
    x = (x + 1e4).float()
    expected = pytest.approx(retrieval_scores(x.double() - 1e4, y))
    assert retrieval_scores(x, y + 2**60) == expected
    assert retrieval_scores(x * 2.0**80, y) == expected
    assert retrieval_scores(torch.cat([x, 1e6 * x[:1]]), [*y.tolist(), -1]) == expected


def test_tight_classes_far_from_the_center_are_separated():
    y = torch.arange(200) % 20
    x = torch.stack([y + 0.01 * torch.randn(200), 1e5 * (y % 2)], dim=1)
    assert retrieval_scores(x, y)["map_at_r"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0], [1]], [0]), "labels has 1 rows but embeddings has 2"),
        (([[0], [np.nan]], [0, 0]), "NaN.*row 1"),
        (([0, 1], [0, 0]), r"\(n_samples, n_features\)"),
        (([[0], [1]], [0, np.nan]), "missing in row 1"),
        (([[0], [1]], ["a", np.nan]), "missing in row 1"),
        (([[0], [1]], pd.array(["a", None], dtype="string")), "missing in row 1"),
        (([[0], [1]], ["a", None]), "missing in row 1"),
        (([[0], [1]], None), "is None"),
        (([[0], [1]], [[0], [0]]), "one entry per row"),
        (([[0]], [1.0], [[1]], ["a"]), "both be text"),
        (([[0], [1]], [0, 1]), "no query shares"),
        (([[0]], [0], [[1]]), "passed together"),
        (([[0]], [0], [[1, 2]], [0]), "gallery has dimension 2"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        retrieval_scores(*arguments)


def test_k_above_the_gallery_size_raises():
    with pytest.raises(ValueError, match="the 1 samples that can vote"):
        knn_accuracy([[0], [1]], [0, 0])


@pytest.mark.parametrize("spell", [str, float, "{:03}".format])
def test_gallery_labels_and_groups_match_in_any_spelling(spell):
    (x, y), groups = make_samples(60, 4), torch.arange(60) % 3
    labels, gallery_groups = ([*map(spell, values[20:].tolist())] for values in (y, groups))
    arguments = {"embeddings": x[:20], "labels": y[:20], "groups": groups[:20], "gallery": x[20:]}
    expected = retrieval_scores(**arguments, gallery_labels=y[20:], gallery_groups=groups[20:])
    actual = retrieval_scores(**arguments, gallery_labels=labels, gallery_groups=gallery_groups)
    assert actual == expected
