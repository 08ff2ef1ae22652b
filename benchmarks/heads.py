"""`fit_head` on frozen features, against cosine and pytorch-metric-learning's linear heads.

Usage: python benchmarks/heads.py {baselines,sizes,noise} FEATURES

FEATURES is the output directory of feature_sets.py. Even classes train, and odd ones are scored.
"""

import sys
from itertools import chain, islice, product, repeat
from pathlib import Path
from statistics import mean
from time import perf_counter

import numpy as np
import torch
from accuracy import BASELINES, create_optimizer, train_on_batches
from timing import measure_call, print_header, print_row
from torch import nn
from torch.nn.functional import normalize

import torchml
from torchml.datasets import ClassBalancedSampler
from torchml.datasets.tables.classic import add_label_noise

INITIALIZATIONS, LEARNING_RATES, STEP_COUNTS = ("random", "identity"), (1e-4, 1e-3), (200, 600)
SEEDS = range(3)


def load_class_split(path):
    """Return the features and labels of the even classes, then those of the odd classes."""
    arrays = np.load(path)
    x, y = torch.tensor(arrays["X"]), torch.tensor(arrays["y"]).unique(return_inverse=True)[1]
    return x[y % 2 == 0], y[y % 2 == 0] // 2, x[y % 2 == 1], y[y % 2 == 1]


def compute_map_at_r(embeddings, labels):
    """Return MAP@R in percent."""
    return 100 * torchml.retrieval_scores(embeddings, labels)["map_at_r"]


def score_head(x, y, test_x, test_y):
    return compute_map_at_r(torchml.embed(torchml.fit_head(x, y), test_x)[0], test_y)


def create_baseline_head(n_features, initialization):
    torch.manual_seed(0)
    head = nn.Linear(n_features, min(n_features, 512) if initialization == "random" else n_features)
    if initialization == "identity":
        nn.init.eye_(head.weight)
        nn.init.zeros_(head.bias)
    return head


def train_baseline(split, initialization, loss_name, lr):
    """Return the score and the training seconds after each of `STEP_COUNTS`."""
    x, y, test_x, test_y = split
    head = create_baseline_head(x.shape[1], initialization)
    loss = BASELINES[loss_name](int(y.max()) + 1, head.out_features)
    optimizer, results, seconds = create_optimizer(head, loss, lr), {}, 0
    batches = chain.from_iterable(repeat(ClassBalancedSampler(y)))
    for step_count, increment in zip(STEP_COUNTS, np.diff([0, *STEP_COUNTS]), strict=True):
        start_time = perf_counter()
        train_on_batches(head, loss, optimizer, x, y, islice(batches, increment))
        seconds += perf_counter() - start_time
        results[step_count] = compute_map_at_r(normalize(head(test_x)), test_y), seconds
    return results


def tune_baseline(split):
    """Return the hyperparameters that score best on the test classes, their score and time."""
    configs = product(INITIALIZATIONS, BASELINES, LEARNING_RATES)
    grid = {config: train_baseline(split, *config) for config in configs}
    config, step_count = max(product(grid, STEP_COUNTS), key=lambda key: grid[key[0]][key[1]])
    return "{}, {}, {:g}, {}".format(*config, step_count), *grid[config][step_count]


def compare_baselines(paths):
    columns = ["features", "cosine", "best baseline", "its MAP@R", "`fit_head`"]
    print_header("MAP@R on unseen classes", [*columns, "baseline s", "`fit_head` s"])
    for path in paths:
        x, y, test_x, test_y = split = load_class_split(path)
        config, baseline_score, baseline_seconds = tune_baseline(split)
        seconds, head = measure_call(torchml.fit_head, x, y)
        scores = (
            compute_map_at_r(normalize(test_x), test_y),
            baseline_score,
            compute_map_at_r(head(test_x), test_y),
        )
        cosine, *cells = (f"{value:.1f}" for value in scores)
        print_row([path.stem, cosine, config, *cells, f"{baseline_seconds:.2f}", f"{seconds:.2f}"])


def sample_classes(x, y, n_classes, class_size, seed):
    generator = np.random.default_rng(seed)
    classes = generator.permutation(int(y.max()) + 1)[:n_classes]
    indices = [generator.permutation(np.flatnonzero(y == label))[:class_size] for label in classes]
    return x[np.concatenate(indices)], y[np.concatenate(indices)]


def compare_training_sizes(paths):
    sizes = list(product((5, 50, 500), (2, 10, 50)))
    columns = ["features", *(f"{n_classes}×{class_size}" for n_classes, class_size in sizes)]
    print_header("Gain over cosine, by classes × samples per class", columns)
    for path in paths:
        x, y, test_x, test_y = load_class_split(path)
        test, cells = (test_x[:2500], test_y[:2500]), []
        cosine = compute_map_at_r(normalize(test[0]), test[1])
        for n_classes, class_size in sizes:
            # Only the first size that exceeds the dataset is measured, on all of its data.
            if n_classes >= 3 * y.max() or class_size >= 3 * y.bincount().max():
                cells.append("")
                continue
            draws = (sample_classes(x, y, n_classes, class_size, seed) for seed in SEEDS)
            cells.append(f"{mean(score_head(*draw, *test) for draw in draws) - cosine:+.1f}")
        print_row([path.stem, *cells])


def compare_label_noise(paths):
    print_header("MAP@R", ["features", "cosine", "clean", "20% label noise", "gain retained"])
    for path in (path for path in paths if "caltech" in path.stem):
        x, y, *test = load_class_split(path)
        cosine, clean = compute_map_at_r(normalize(test[0]), test[1]), score_head(x, y, *test)
        noisy = mean(score_head(x, add_label_noise(y.numpy(), 0.2, seed), *test) for seed in SEEDS)
        cells = (f"{value:.1f}" for value in (cosine, clean, noisy))
        print_row([path.stem, *cells, f"{(noisy - cosine) / (clean - cosine):.0%}"])


if __name__ == "__main__":
    commands = {
        "baselines": compare_baselines,
        "sizes": compare_training_sizes,
        "noise": compare_label_noise,
    }
    commands[sys.argv[1]](sorted(Path(sys.argv[2]).glob("*.npz")))
