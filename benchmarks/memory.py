"""Peak memory of training with 10,000 classes of dimension 512, against `ProxyAnchorLoss`.

Usage: python benchmarks/memory.py
"""

import resource
from concurrent.futures import ProcessPoolExecutor

import torch
from pytorch_metric_learning.losses import ProxyAnchorLoss
from timing import print_header, print_row

from torchml.nn import Mahalanobis, RGMLLoss
from torchml.optim import RiemannianAdamW

NUM_CLASSES, EMBEDDING_DIM, BATCH_SIZE = 10_000, 512, 256


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in kB.


def measure_peak_growth(loss_class):
    before = get_peak_megabytes()
    layer, loss = Mahalanobis(EMBEDDING_DIM), loss_class(NUM_CLASSES, EMBEDDING_DIM)
    optimizer = RiemannianAdamW([*layer.parameters(), *loss.parameters()])
    for _ in range(50):
        labels = torch.randperm(NUM_CLASSES)[: BATCH_SIZE // 4].repeat(4)
        optimizer.zero_grad()
        loss(layer(torch.randn(BATCH_SIZE, EMBEDDING_DIM)), labels).backward()
        optimizer.step()
    return get_peak_megabytes() - before


if __name__ == "__main__":
    print_header("Growth of peak memory over 50 steps", ["loss", "MB"])
    # A process for each loss, since the peak never falls.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for loss_class in (RGMLLoss, ProxyAnchorLoss):
            megabytes = pool.submit(measure_peak_growth, loss_class).result()
            print_row([loss_class.__name__, f"{megabytes:.0f}"])
