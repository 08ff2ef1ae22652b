"""A step of head, loss and optimizer in `torchml.train`, beside a hand-written baseline loop.

The baseline is a `Linear`, pytorch-metric-learning's `MultiSimilarityLoss` and fused AdamW. Both
read the same shuffled batches, which are already on the device. Times cover the epochs after the
first, and the last column covers the whole call.

Usage: python benchmarks/gpu_step.py
"""

from itertools import product
from time import perf_counter

import torch
from pytorch_metric_learning.losses import MultiSimilarityLoss
from timing import DEVICE, print_header, print_row
from torch.utils.data import DataLoader

import torchml
from torchml.nn import LMNNLoss, Mahalanobis, MetricHead, RGMLLoss

BATCH_SIZE, EPOCH_STEPS, EPOCHS = 256, 200, 3


def draw_batches(dim, n_classes):
    labels = torch.randint(n_classes, (EPOCH_STEPS, BATCH_SIZE))
    features = torch.randn(n_classes, dim)[labels] + 2 * torch.randn(*labels.shape, dim)
    return list(zip(features.to(DEVICE), labels.to(DEVICE), strict=True))


def time_baseline(batches, dim):
    layer, loss = torch.nn.Linear(dim, dim).to(DEVICE), MultiSimilarityLoss()
    optimizer, times = torch.optim.AdamW(layer.parameters(), fused=True), [perf_counter()]
    for _ in range(EPOCHS):
        for features, labels in DataLoader(batches, batch_size=None):
            optimizer.zero_grad()
            (value := loss(layer(features), labels)).backward()
            optimizer.step()
        value.item()
        times.append(perf_counter())
    return times


def time_train(batches, dim, loss):
    def record_time(_):
        times.append(perf_counter())
        return {}

    head, loader, times = MetricHead(Mahalanobis(dim)), DataLoader(batches, batch_size=None), []
    start = perf_counter()
    torchml.train(head, loss, loader, record_time, epochs=EPOCHS, progress=False)
    return [start, *times[1:]]


def get_step_milliseconds(times):
    return 1e3 * (times[-1] - times[1]) / (EPOCH_STEPS * (EPOCHS - 1))


if __name__ == "__main__":
    torch.manual_seed(0)
    time_train(draw_batches(64, 100), 64, LMNNLoss())  # Loads the libraries.
    columns = ["dimension", "classes", "loss", "baseline", "ours", "ratio", "whole call"]
    print_header(f"A step on {BATCH_SIZE} samples, ms", columns)
    for dim, n_classes in product((128, 512), (100, 1000)):
        batches = draw_batches(dim, n_classes)
        baseline_times = time_baseline(batches, dim)
        baseline = get_step_milliseconds(baseline_times)
        losses = {
            "`LMNNLoss()`": LMNNLoss(),
            "`LMNNLoss(num_classes)`": LMNNLoss(num_classes=n_classes),
            "`RGMLLoss`": RGMLLoss(n_classes, dim),
        }
        for name, loss in losses.items():
            times = time_train(batches, dim, loss)
            ours = get_step_milliseconds(times)
            total_ratio = (baseline_times[-1] - baseline_times[0]) / (times[-1] - times[0])
            cells = (
                f"{baseline:.2f}",
                f"{ours:.2f}",
                f"{baseline / ours:.1f}x",
                f"{total_ratio:.1f}x",
            )
            print_row([dim, n_classes, name, *cells])
