"""Held-out accuracy of torchml's losses with their defaults, against pytorch-metric-learning's.

Usage: python benchmarks/accuracy.py omniglot FILE.npz [STEPS ...] [LOSS ...]
       python benchmarks/accuracy.py table FILE.csv

The .npz has images `X`, classes `y` and a mask `is_test`; the .csv has a column `label`.
"""

import sys
from itertools import chain, islice, pairwise, repeat
from statistics import mean

import numpy as np
import torch
from pytorch_metric_learning.losses import MultiSimilarityLoss, ProxyAnchorLoss, SupConLoss
from sklearn.model_selection import train_test_split
from timing import print_header, print_row
from torch import nn

from torchml import embed, knn_accuracy, retrieval_scores
from torchml.datasets import ClassBalancedSampler
from torchml.nn import LMNNLoss, Mahalanobis, MetricHead, RGMLLoss
from torchml.optim import RiemannianAdamW
from torchml.training import SmallCNN

TORCHML_LOSSES = {
    "LMNNLoss": lambda *sizes: LMNNLoss(),
    "RGMLLoss": RGMLLoss,
    "RGMLLoss, Gaussian": lambda *sizes: RGMLLoss(*sizes, "gaussian"),
    "RGMLLoss, Tyler": lambda *sizes: RGMLLoss(*sizes, "tyler"),
}
BASELINES = {
    "SupCon": lambda *sizes: SupConLoss(),
    "MultiSimilarity": lambda *sizes: MultiSimilarityLoss(),
    "ProxyAnchor": ProxyAnchorLoss,
}


def create_optimizer(model, loss, lr):
    # ProxyAnchor's authors train the proxies 100 times as fast as the network.
    loss_lr = lr * (100 if hasattr(loss, "proxies") else 1)
    loss_group = {"params": [*loss.parameters()], "lr": loss_lr}
    return RiemannianAdamW([{"params": model.parameters()}, loss_group], lr=lr)


def train_on_batches(model, loss, optimizer, x, y, batches):
    for indices in batches:
        optimizer.zero_grad()
        loss(model(x[indices]), y[indices]).backward()
        optimizer.step()


def run_omniglot(path, *choices):
    step_counts = sorted(int(choice) for choice in choices if choice.isdigit()) or [600, 3000]
    names = [choice for choice in choices if not choice.isdigit()]
    data = np.load(path)
    images, is_test = torch.tensor(data["X"]).unsqueeze(1) / 255, torch.tensor(data["is_test"])
    labels = torch.tensor(data["y"])
    classes, train_labels = labels[~is_test].unique(return_inverse=True)

    def iterate_scores(name, noise, seed):
        torch.manual_seed(seed)
        shift = torch.randint_like(train_labels, 1, len(classes))
        y = (train_labels + shift * (torch.rand(len(shift)) < noise)) % len(classes)
        batches = chain.from_iterable(repeat(ClassBalancedSampler(y)))
        head = nn.Identity() if name in BASELINES else MetricHead(Mahalanobis(64))
        model = nn.Sequential(SmallCNN(64), head).to(memory_format=torch.channels_last)
        loss = (TORCHML_LOSSES | BASELINES)[name](len(classes), 64)
        optimizer = create_optimizer(model, loss, 1e-3)
        for start, end in pairwise([0, *step_counts]):
            train_on_batches(
                model, loss, optimizer, images[~is_test], y, islice(batches, end - start)
            )
            z, _ = embed(model, images[is_test])
            z = nn.functional.normalize(z) if name in BASELINES else z
            yield 100 * retrieval_scores(z, labels[is_test])["map_at_r"]

    columns = [f"{n} steps{suffix}" for suffix in ("", ", 20% label noise") for n in step_counts]
    print_header("MAP@R", ["loss", *columns])
    for name in names or ["LMNNLoss", "RGMLLoss", *BASELINES]:
        runs = [[[*iterate_scores(name, noise, seed)] for seed in range(3)] for noise in (0, 0.2)]
        print_row([name, *(f"{value:.1f}" for value in np.mean(runs, 1).ravel())])


def run_table(path):
    data = np.genfromtxt(path, delimiter=",", names=True, dtype=None, encoding="utf-8")
    x = np.stack([data[name] for name in data.dtype.names if name != "label"], 1, dtype="float32")
    names, y = np.unique(data["label"], return_inverse=True)

    def compute_error(make_loss, seed):
        splits = train_test_split(x, y, test_size=0.5, stratify=y, random_state=seed)
        train, test, train_labels, test_labels = map(torch.tensor, splits)
        torch.manual_seed(seed)
        layer = Mahalanobis(x.shape[1])
        if make_loss:
            batches = (torch.randperm(len(train))[:256] for _ in range(500))
            loss = make_loss(len(names), x.shape[1])
            train_on_batches(
                layer, loss, create_optimizer(layer, loss, 1e-2), train, train_labels, batches
            )
        return 100 - 100 * knn_accuracy(layer(test), test_labels, layer(train), train_labels)

    print_header("3-NN error on raw features, %", ["loss", "error"])
    for name, make_loss in ({"none (Euclidean)": None} | TORCHML_LOSSES).items():
        print_row([name, f"{mean(compute_error(make_loss, seed) for seed in range(10)):.1f}"])


if __name__ == "__main__":
    {"omniglot": run_omniglot, "table": run_table}[sys.argv[1]](*sys.argv[2:])
