"""The multi-task metrics: error, speed against PyLMNN, and scaling with the number of tasks.

Usage: python benchmarks/multi_task.py errors|speed|growth DIRECTORY
       python benchmarks/multi_task.py backbone ROOT

DIRECTORY has isolet.npz, scene.npz and emotions.npz. ROOT has Fashion-MNIST.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from baselines import PyLMNN
from memory import get_peak_megabytes
from sklearn.decomposition import PCA
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import FunctionTransformer
from tables import generate_splits
from timing import measure_milliseconds, print_header, print_row
from torch.utils.data import DataLoader, Subset

import torchml
from torchml import LMNN, MultiTaskLMNN, SharedSubspaceLMNN, knn_accuracy, nn
from torchml.optim import RiemannianAdamW
from torchml.search.voting import score_class_membership

# The item, its department and its season, for each Fashion-MNIST class. -100 is a missing label.
FASHION_TASKS = torch.tensor(
    [range(10), [0, 1, 0, 1, 0, 2, 0, 2, 3, 2], [0, -100, 1, 0, 1, 0, -100, -100, -100, 1]]
).T


def compute_knn_error(model, train, test, y_train, y_test):
    return 100 - 100 * knn_accuracy(model.transform(test), y_test, model.transform(train), y_train)


def evaluate_speaker_groups(directory, seed):
    """Use 10 training samples per letter and group, 170 PCA components, and 3-NN per group."""
    data, rng = np.load(directory / "isolet.npz"), np.random.default_rng(seed)
    y, task, is_train = data["y"], data["task"], np.zeros(len(data["y"]), dtype=bool)
    for cell in np.unique(np.c_[y, task], axis=0):
        is_train[rng.permutation(np.flatnonzero((y == cell[0]) & (task == cell[1])))[:10]] = True
    x = PCA(170, random_state=0).fit(data["X"][is_train].astype(float)).transform(data["X"])
    masks = ((is_train & (task == group), ~is_train & (task == group)) for group in np.unique(task))
    datasets = [(x[train], x[test], y[train], y[test]) for train, test in masks]
    pooled = LMNN().fit(x[is_train], y[is_train])
    train_data, test_data = (x[is_train], y[is_train], task[is_train]), (x[~is_train], y[~is_train])
    models = [model.fit(*train_data) for model in (MultiTaskLMNN(), SharedSubspaceLMNN(32))]
    return [
        np.mean([compute_knn_error(FunctionTransformer(), *split) for split in datasets]),
        np.mean([compute_knn_error(LMNN().fit(split[0], split[2]), *split) for split in datasets]),
        np.mean([compute_knn_error(pooled, *split) for split in datasets]),
        *(100 - 100 * model.score(*test_data, tasks=task[~is_train]) for model in models),
        models[1].rank_,
    ]


def evaluate_label_columns(path, seed):
    x, y = (np.load(path)[key] for key in "Xy")
    train, test, y_train, y_test = train_test_split(x, y, test_size=0.3, random_state=seed)
    datasets = [(train, test, *columns) for columns in zip(y_train.T, y_test.T, strict=True)]
    models = [model.fit(train, y_train) for model in (MultiTaskLMNN(), SharedSubspaceLMNN())]
    return [
        np.mean([compute_knn_error(FunctionTransformer(), *split) for split in datasets]),
        np.mean([compute_knn_error(LMNN().fit(train, split[2]), *split) for split in datasets]),
        np.nan,
        *(100 - 100 * model.score(test, y_test) for model in models),
        models[1].rank_,
    ]


def report_errors(directory):
    methods = ["Euclidean", "LMNN per task", "LMNN pooled", "`MultiTaskLMNN`", "shared", "its rank"]
    print_header("3-NN error, %", ["dataset", *methods])
    for name, n_seeds in (("isolet", 5), ("scene", 20), ("emotions", 20)):
        path = directory if name == "isolet" else directory / f"{name}.npz"
        evaluate = evaluate_speaker_groups if name == "isolet" else evaluate_label_columns
        means = np.mean([evaluate(path, seed) for seed in range(n_seeds)], 0)
        print_row([name, *("" if np.isnan(value) else f"{value:.2f}" for value in means)])


def report_speed(directory):
    train, test, y_train, y_test = next(generate_splits("isolet", directory))
    print_header("One-vs-all isolet, 32 components", ["method", "seconds", "error, %"])
    for solver in ("joint", "alternating"):
        start = perf_counter()
        model = SharedSubspaceLMNN(32, alpha=0, solver=solver, verbose=False).fit(train, y_train)
        seconds = perf_counter() - start
        print_row([solver, f"{seconds:.1f}", f"{100 - 100 * model.score(test, y_test):.2f}"])
    start = perf_counter()
    baselines = [
        PyLMNN(n_components=32, random_state=0).fit(train, y_train == k) for k in np.unique(y_train)
    ]
    seconds, scores = perf_counter() - start, []
    for k, baseline in enumerate(baselines):
        queries, gallery = (torch.tensor(baseline.transform(x)) for x in (test, train))
        scores.append(score_class_membership(queries, gallery, torch.tensor(y_train == k), 3))
    is_error = torch.stack(scores).argmax(0).numpy() != y_test
    print_row(["PyLMNN per task", f"{seconds:.1f}", f"{100 * is_error.mean():.2f}"])


def measure_fit(directory, n_tasks):
    """Each task is a random binary partition of the letters."""
    x, _, y, _ = next(generate_splits("isolet", directory))
    labels = np.random.default_rng(0).integers(2, size=(26, n_tasks))[y[:2000]]
    initial_mb, start = get_peak_megabytes(), perf_counter()
    SharedSubspaceLMNN(32, verbose=False).fit(x[:2000], labels)
    return [f"{perf_counter() - start:.1f}", f"{get_peak_megabytes() - initial_mb:.0f}"]


def measure_step(n_tasks):
    layer, loss = nn.SharedSubspace(512, 64, n_tasks), nn.MultiTaskLoss(nn.LMNNLoss())
    optimizer = RiemannianAdamW(layer.parameters())
    x, labels = torch.randn(256, 512), torch.randint(8, (256, n_tasks))
    initial_mb = get_peak_megabytes()

    def run_step():
        optimizer.zero_grad()
        (loss(layer(x), labels) + layer.penalty()).backward()
        optimizer.step()

    return [
        f"{measure_milliseconds(run_step, seconds=0.5)[0]:.1f}",
        f"{get_peak_megabytes() - initial_mb:.0f}",
    ]


def report_scaling(directory):
    print_header("Growth with tasks", ["tasks", "fit, s", "fit, MB", "step, ms", "step, MB"])
    # One process per measurement, since peak memory never decreases.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for n_tasks in (10, 100):
            fit = pool.submit(measure_fit, directory, n_tasks).result()
            print_row([n_tasks, *fit, *pool.submit(measure_step, n_tasks).result()])


def report_backbone(root):
    """Train for one epoch. The single-metric baseline is the same layer with a single task."""
    data = torchml.datasets.fashion_mnist(root)

    def train_and_score(n_tasks, seed):
        torch.manual_seed(seed)
        layer, loss = nn.SharedSubspace(64, 32, n_tasks), nn.MultiTaskLoss(nn.LMNNLoss())
        model = torch.nn.Sequential(torchml.training.SmallCNN(64), nn.MetricHead(layer))
        optimizer = RiemannianAdamW(model.to(memory_format=torch.channels_last).parameters(), 3e-3)
        for images, items in DataLoader(data.train, 128, shuffle=True):
            optimizer.zero_grad()
            value = loss(model(images).expand(-1, 3, -1), FASHION_TASKS[items])
            (value + 0.001 * layer.penalty()).backward()
            optimizer.step()
        embeddings, items = torchml.embed(model, Subset(data.test, range(4000)))
        tasks = zip(embeddings.expand(-1, 3, -1).unbind(1), FASHION_TASKS[items].T, strict=True)
        return [100 * torchml.retrieval_scores(z[y >= 0], y[y >= 0])["map_at_r"] for z, y in tasks]

    print_header("MAP@R on Fashion-MNIST", ["metric", "item", "department", "season", "mean"])
    for name, n_tasks in (("one for all tasks", 1), ("`SharedSubspace`", 3)):
        means = np.mean([train_and_score(n_tasks, seed) for seed in range(2)], 0)
        print_row([name, *(f"{value:.1f}" for value in (*means, means.mean()))])


if __name__ == "__main__":
    reports = {"errors": report_errors, "speed": report_speed}
    reports |= {"growth": report_scaling, "backbone": report_backbone}
    reports[sys.argv[1]](Path(sys.argv[2]))
