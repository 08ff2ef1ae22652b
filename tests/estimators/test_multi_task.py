import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.linalg import subspace_angles
from sklearn.datasets import load_digits, load_iris
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.utils.estimator_checks import check_estimator

from torchml import LMNN, MultiTaskLMNN, SharedSubspaceLMNN, plot

parametrize_estimators = pytest.mark.parametrize(
    "estimator_class", [SharedSubspaceLMNN, MultiTaskLMNN]
)


@parametrize_estimators
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_sklearn_estimator_checks(estimator_class):
    check_estimator(estimator_class(max_iter=1))


@pytest.mark.parametrize(("solver", "seed"), [("joint", 0), ("joint", 1), ("alternating", 2)])
def test_recovers_planted_subspace_rank_and_weights(solver, seed, planted):
    x, y, directions, bit_usage = planted(450, seed)
    model = SharedSubspaceLMNN(None if solver == "joint" else 8, solver=solver).fit(x, y)
    # The alternating solver can stall with one direction shared by two dimensions.
    assert model.rank_ in ((4,) if solver == "joint" else (4, 5))
    assert np.degrees(subspace_angles(model.components_.T, directions.T)).max() < 10
    bits = np.abs(model.components_ @ directions.T).argmax(0)
    np.testing.assert_array_equal(model.task_use_[:, bits] > 0.1, bit_usage)


def test_rank_penalty_lowers_rank():
    x, y = (array[:400] for array in load_digits(return_X_y=True))
    ranks = [SharedSubspaceLMNN(rank_penalty=value).fit(x, y).rank_ for value in (0, 1, 300)]
    assert ranks[0] > ranks[1] > ranks[2]


def test_matches_reported_accuracy_on_iris():
    folds = RepeatedStratifiedKFold(n_splits=2, n_repeats=5, random_state=0)
    assert (
        cross_val_score(SharedSubspaceLMNN(), *load_iris(return_X_y=True), cv=folds).mean() >= 0.96
    )


def test_single_unpenalized_task_equals_published_lmnn(clusters):
    x, y = clusters()
    tasks, expected = np.zeros(len(y)), LMNN(alpha=0, tol=1e-5).fit(x, y).objective_
    shared = SharedSubspaceLMNN(alpha=0, rank_penalty=0, tol=1e-5).fit(x, y, tasks)
    summed = MultiTaskLMNN(alpha=0, task_penalty=0, tol=1e-5).fit(x, y, tasks)
    assert [shared.objective_, summed.objective_] == pytest.approx([expected] * 2, rel=5e-3)


@parametrize_estimators
def test_task_transform_matrix_metric_and_module_agree(estimator_class, planted, device):
    x, y, *_ = planted(150)
    model = pickle.loads(
        pickle.dumps(estimator_class(device=device).fit(x, pd.DataFrame(y, columns=[*"abcdef"])))
    )
    z, delta = model.transform(x, task="c"), x[0] - x[1]
    distance = np.linalg.norm(z[0] - z[1])
    assert delta @ model.get_mahalanobis_matrix("c") @ delta == pytest.approx(distance**2)
    assert model.get_metric("c")(x[0], x[1]) == pytest.approx(distance)
    assert model.pair_score(x[None, :2], "c") == pytest.approx([-distance])
    np.testing.assert_allclose(model.transform(x[:2], tasks=["f", "c"])[1], z[1])
    outputs = model.to_module()(torch.tensor(x).float(), 2).detach()
    np.testing.assert_allclose(outputs, z, atol=1e-3)
    task_embeddings = model.transform(x, "e")
    expected = (
        KNeighborsClassifier(3).fit(task_embeddings, y[:, 4]).predict(model.transform(x + 0.5, "e"))
    )
    np.testing.assert_array_equal(model.predict(x + 0.5)[:, 4], expected)


@parametrize_estimators
def test_per_sample_tasks_equal_label_columns_with_missing_values(estimator_class, planted):
    x, y, *_ = planted(400)
    task_indices = np.arange(400) % 2
    names, labels = np.array(["left", "right"])[task_indices], y[np.arange(400), task_indices]
    per_sample = estimator_class().fit(x, labels, tasks=names)
    columns = {name: np.where(names == name, labels, None) for name in ("left", "right")}
    per_column = estimator_class().fit(x, pd.DataFrame(columns))
    assert per_sample.tasks_ == per_column.tasks_ == ["left", "right"]
    np.testing.assert_array_equal(per_sample.components_, per_column.components_)
    assert (
        per_sample.score(x, labels, tasks=names)
        == per_column.score(x, pd.DataFrame(columns))
        > 0.95
    )
    with pytest.raises(ValueError, match="pass task= or tasks="):
        per_sample.predict(x)


@parametrize_estimators
def test_one_vs_all_preserves_class_labels(estimator_class, wine):
    x, names = wine[0], np.array(["red", "rosé", "white"])[wine[1]]
    model = estimator_class().fit(x[::2], names[::2])
    assert model.tasks_ == ["red", "rosé", "white"]
    assert np.mean(model.predict(x[1::2]) == names[1::2]) > 0.93
    assert np.mean(model.predict(x[1::2], "rosé") == (names[1::2] == "rosé")) > 0.93


def test_add_task_finds_its_dimensions_and_preserves_other_tasks(planted):
    x, y, directions, bit_usage = planted()
    model = SharedSubspaceLMNN().fit(x[:400], y[:400, 1:])
    before = model.transform(x, 2), model.predict(x)
    model.add_task(x[400:500], y[400:500, 0], "new")
    bits = np.abs(model.components_ @ directions.T).argmax(0)
    np.testing.assert_array_equal(model.task_use_[-1, bits] > 0.1, bit_usage[0])
    assert model.score(x[500:], y[500:, 0], task="new") > 0.95
    np.testing.assert_array_equal(model.transform(x, 2), before[0])
    np.testing.assert_array_equal(model.predict(x)[:, :-1], before[1])
    with pytest.raises(ValueError, match="new name, not 'new'"):
        model.add_task(x, y[:, 0], "new")


@parametrize_estimators
def test_invalid_task_raises_with_its_name(estimator_class, planted):
    x, y, *_ = planted(60)
    labels = pd.DataFrame(y[:, :2], columns=["a", "b"])
    model = estimator_class().fit(x, labels)
    for invalid_labels, message in [
        (labels.assign(b=1), "task 'b' has only one class"),
        (labels.assign(b=np.nan), "task 'b' has no labeled sample"),
        (labels[1:], r"shape \(59, 2\) for tasks \['a', 'b'\].*\(60, tasks\)"),
        (labels.to_numpy().T, r"shape \(2, 60\)"),
        (labels.set_axis(["a", "a"], axis=1), "task 'a' is in y twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(x, invalid_labels)
    with pytest.raises(ValueError, match=r"unknown task 'c'\. The tasks are 'a', 'b'"):
        model.transform(x, task="c")


def test_plots_show_each_task_and_its_samples(planted, tmp_path):
    x, y, *_ = planted(100)
    y = pd.DataFrame(y[:, :2], columns=["a", r"$\b$"], dtype=float)
    y.iloc[:10, 1] = np.nan
    model = SharedSubspaceLMNN().fit(x[:70], y[:70])
    views, heatmap = (
        plot.task_views(model, (x[:70], y[:70]), (x[70:], y[70:])),
        plot.task_weights(model),
    )
    counts = [[len(points.get_offsets()) for points in axes.collections] for axes in views.axes]
    assert counts == [[70, 30], [60, 30]]
    np.testing.assert_allclose(heatmap.axes[0].images[0].get_array(), 100 * model.task_use_)
    for figure in (views, heatmap):
        figure.savefig(tmp_path / "figure.png", dpi=30)


def test_score_and_plots_match_columns_to_tasks_by_name(wine):
    x, y = wine
    labels = pd.DataFrame({"kind": np.array([*"abc"])[y], "strong": x[:, 0] > 13})
    model = SharedSubspaceLMNN().fit(x, labels)
    expected, swapped = model.score(x, labels), labels[["strong", "kind"]]
    model.add_task(x, y == 1, "new")
    assert model.score(x, swapped) == expected > 0.9
    assert model.score(x, labels, task="kind") == model.score(x, labels.kind, task="kind")
    legends = [axes.get_legend().texts for axes in plot.task_views(model, (x, swapped)).axes]
    assert [[text.get_text() for text in value] for value in legends] == [
        [*"abc"],
        ["False", "True"],
    ]
    with pytest.raises(ValueError, match="unknown task 'Kind'"):
        model.score(x, labels.rename(columns={"kind": "Kind"}))
    with pytest.raises(ValueError, match="does not say its task"):
        plot.task_views(model, (x, y))


def test_one_vs_all_task_scores_classes_or_booleans(wine):
    x, y = wine
    model = SharedSubspaceLMNN().fit(x[::2], y[::2])
    for k in range(3):
        assert model.score(x, y, task=k) == model.score(x, y == k, task=k) > 0.95
    assert model.score(x, (y + 1) % 3, y == 0) == np.mean(model.predict(x[y == 0]) == 1)


def test_dates_and_large_nullable_labels_are_preserved(wine):
    x, y = wine
    days = pd.to_datetime(["2020-01-01", "2020-01-02"] * 89).as_unit("ns")
    labels = pd.array([None, *(2**60 + y[1:])], dtype="Int64")
    model = SharedSubspaceLMNN().fit(x, labels, days)
    assert set(model.predict(x, days[0])) == {2**60, 2**60 + 1, 2**60 + 2}


@pytest.mark.parametrize("unit", ["D", "s", "ns"])
def test_date_labels_score_correctly_in_any_unit(unit):
    X, y = load_iris(return_X_y=True)
    days = (np.datetime64("2020-01-01") + y.astype("timedelta64[D]")).astype(f"datetime64[{unit}]")
    model = SharedSubspaceLMNN().fit(X[::3], days[::3])
    assert model.score(X, days) == (model.predict(X) == days).mean() > 0.9
    assert model.score(X, days, task=model.tasks_[0]) == 1
