"""20,000 classes of two samples, in shuffled batches and in class-balanced ones.

Usage: python benchmarks/small_classes.py

A class is a point in 16 dimensions, beside 48 of stronger noise. A `Linear` takes 800 steps
of 256 samples, which is five epochs, and is scored on 2,000 new classes.
"""

from functools import partial
from itertools import chain, islice, repeat

import torch
from timing import print_header, print_row
from torch.utils.data import BatchSampler, RandomSampler

from torchml import retrieval_scores
from torchml.datasets import ClassBalancedSampler
from torchml.nn import LMNNLoss, RGMLLoss
from torchml.optim import RiemannianAdamW

NUM_CLASSES = 20_000


def sample_classes(classes):
    labels = torch.arange(2 * classes) // 2
    signal = torch.randn(classes, 16)[labels] + 0.25 * torch.randn(len(labels), 16)
    return torch.cat([signal, 2 * torch.randn(len(labels), 48)], 1), labels


def train_and_score(loss, shuffled):
    torch.manual_seed(0)
    (x, y), (test_x, test_y) = sample_classes(NUM_CLASSES), sample_classes(2000)
    model = torch.nn.Linear(64, 32)
    optimizer = RiemannianAdamW([*model.parameters(), *loss.parameters()], lr=3e-3)
    sampler = ClassBalancedSampler(y, 256, 2)
    sampler = BatchSampler(RandomSampler(y), 256, drop_last=True) if shuffled else sampler
    for indices in islice(chain.from_iterable(repeat(sampler)), 800):
        optimizer.zero_grad()
        loss(model(x[indices]), y[indices]).backward()
        optimizer.step()
    return f"{100 * retrieval_scores(model(test_x), test_y)['map_at_r']:.1f}"


if __name__ == "__main__":
    print_header("MAP@R", ["loss", "balanced", "shuffled", "shuffled, `memory=False`"])
    losses = {"LMNNLoss": LMNNLoss, "RGMLLoss": partial(RGMLLoss, NUM_CLASSES, 32)}
    for name, build in losses.items():
        runs = (build(), False), (build(), True), (build(memory=False), True)
        print_row([name, *(train_and_score(*run) for run in runs)])
