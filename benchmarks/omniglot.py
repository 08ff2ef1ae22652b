"""Train from scratch on Omniglot, and score MAP@R on unseen alphabets.

Usage: python benchmarks/omniglot.py FILE.npz [shuffled] [recipe]

The .npz has images `X`, classes `y` and a mask `is_test`. The network runs in bfloat16 for all.
"""

import sys
from functools import cache
from itertools import chain, islice, repeat
from statistics import mean

import numpy as np
import torch
from pytorch_metric_learning import losses
from timing import print_header, print_row
from torch import nn
from torch.utils.data import BatchSampler, RandomSampler

from torchml import fit_head, retrieval_scores
from torchml.datasets import ClassBalancedSampler
from torchml.nn import LMNNLoss, Mahalanobis, MetricHead, RGMLLoss
from torchml.optim import RiemannianAdamW
from torchml.training import SmallCNN

TORCHML_LOSSES = {
    "LMNNLoss": lambda *sizes: LMNNLoss(),
    "RGMLLoss": RGMLLoss,
    "LMNNLoss(memory=False)": lambda *sizes: LMNNLoss(memory=False),
}
BASELINES = {
    "NormalizedSoftmax": losses.NormalizedSoftmaxLoss,
    "ProxyAnchor": losses.ProxyAnchorLoss,
    "MultiSimilarity": lambda *sizes: losses.MultiSimilarityLoss(),
    "CrossBatchMemory": lambda _, dim: losses.CrossBatchMemory(losses.ContrastiveLoss(), dim),
}
PROXY_LRS = 0.01, 0.1, 1
# The network's outputs, where None is its 576 convolutional features, and what follows them.
MODELS = {
    "Linear": (64, lambda: nn.Identity()),
    "Linear, metric layer": (64, lambda: MetricHead(Mahalanobis(64))),
    "features": (None, lambda: nn.Identity()),
    "features, metric layer": (None, lambda: MetricHead(Mahalanobis(576))),
}
SEEDS = range(3)


@cache
def load_omniglot(path):
    data = np.load(path)
    images, is_test = torch.tensor(data["X"]).unsqueeze(1) / 255, torch.tensor(data["is_test"])
    labels = torch.tensor(data["y"])
    train_labels = labels[~is_test].unique(return_inverse=True)[1]
    return images[~is_test], train_labels, images[is_test], labels[is_test]


def run_network(network, images):
    with torch.autocast("cpu"):
        return network(images).float()


@torch.no_grad()
def embed_images(network, images):
    return torch.cat([run_network(network, batch) for batch in images.split(256)])


def train_model(path, name, model, shuffled, noise, seed, loss_lr):
    """Return the network and its head after 76,800 samples, in shuffled or balanced batches."""
    images, labels, *_ = load_omniglot(path)
    torch.manual_seed(seed)
    classes = int(labels.max()) + 1
    shift = torch.randint_like(labels, 1, classes) * (torch.rand(len(labels)) < noise)
    labels = (labels + shift) % classes
    network = SmallCNN(MODELS[model][0]).to(memory_format=torch.channels_last)
    head = MODELS[model][1]()
    loss = (TORCHML_LOSSES | BASELINES)[name](classes, MODELS[model][0] or 576)
    groups = [{"params": [*network.parameters(), *head.parameters()]}]
    optimizer = RiemannianAdamW([*groups, {"params": [*loss.parameters()], "lr": loss_lr}], lr=1e-3)
    sampler = ClassBalancedSampler(labels)
    sampler = BatchSampler(RandomSampler(labels), 32, drop_last=True) if shuffled else sampler
    for indices in islice(chain.from_iterable(repeat(sampler)), 2400 if shuffled else 600):
        optimizer.zero_grad()
        loss(head(run_network(network, images[indices])), labels[indices]).backward()
        optimizer.step()
    return network.eval(), head.eval()


@torch.no_grad()
def compute_map_at_r(embeddings, path):
    return 100 * retrieval_scores(embeddings, load_omniglot(path)[3])["map_at_r"]


@cache
def train_and_score(path, name, shuffled, noise, seed, loss_lr=1e-3):
    """torchml's models end in a metric layer, and the baselines' outputs are L2-normalized."""
    model = "Linear" if name in BASELINES else "Linear, metric layer"
    network, head = train_model(path, name, model, shuffled, noise, seed, loss_lr)
    embeddings = head(embed_images(network, load_omniglot(path)[2]))
    return compute_map_at_r(nn.functional.normalize(embeddings), path)


def print_baselines(path, shuffled, noise):
    """Print each baseline at its best learning rate on one seed, and the best of them on three."""
    best = {}
    for name, build in BASELINES.items():
        lrs = PROXY_LRS if [*build(2, 2).parameters()] else PROXY_LRS[:1]
        best[name] = max((train_and_score(path, name, shuffled, noise, 0, lr), lr) for lr in lrs)
    for name, (value, lr) in best.items():
        seeds = SEEDS if value == max(best.values())[0] else SEEDS[:1]
        value = mean(train_and_score(path, name, shuffled, noise, seed, lr) for seed in seeds)
        print_row([f"{name}, {lr}", len(seeds), f"{value:.1f}"])


def run_shuffled(path):
    for noise in (0, 0.2):
        print_header(
            f"2,400 shuffled batches of 32, {noise:.0%} label noise", ["loss", "seeds", "MAP@R"]
        )
        for name in TORCHML_LOSSES:
            value = mean(train_and_score(path, name, True, noise, seed) for seed in SEEDS)
            print_row([name, len(SEEDS), f"{value:.1f}"])
        print_baselines(path, True, noise)


def score_refit(path, model, seed):
    images, labels, test_images, _ = load_omniglot(path)
    network, head = train_model(path, "LMNNLoss", model, False, 0, seed, 1e-3)
    train, test = (head(embed_images(network, x)).detach() for x in (images, test_images))
    return compute_map_at_r(test, path), compute_map_at_r(fit_head(train, labels, 64)(test), path)


def run_recipe(path):
    print_header("600 balanced batches of 128", ["model", "as trained", "`fit_head` to 64 outputs"])
    for model in MODELS:
        runs = [score_refit(path, model, seed) for seed in SEEDS]
        print_row([model, *(f"{value:.1f}" for value in np.mean(runs, 0))])
    print_header("The baselines on those batches", ["loss", "seeds", "MAP@R"])
    print_baselines(path, False, 0)


if __name__ == "__main__":
    for table in sys.argv[2:] or ["shuffled", "recipe"]:
        {"shuffled": run_shuffled, "recipe": run_recipe}[table](sys.argv[1])
