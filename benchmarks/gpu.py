"""End-to-end times on a GPU, against a baseline on the same GPU or against the CPU.

Usage: python benchmarks/gpu.py [network] [search] [fits]
"""

import sys
from contextlib import nullcontext
from functools import partial

import timm
import torch
from pytorch_metric_learning.distances import LpDistance
from pytorch_metric_learning.evaluation import AccuracyCalculator, CustomKNN
from pytorch_metric_learning.losses import MultiSimilarityLoss
from timing import DEVICE, measure_call, measure_milliseconds, print_header, print_row
from torch import nn

import torchml
from torchml.nn import LMNNLoss, Mahalanobis, MetricHead, RGMLLoss
from torchml.optim import RiemannianAdamW

BATCH_SIZE, STEPS = 128, 5


def sample_embeddings(n_samples, dim, classes):
    labels = torch.arange(n_samples) % classes
    return 1.5 * torch.randn(n_samples, dim) + torch.randn(classes, dim)[labels], labels


def prepare_training(name, head, loss, is_torchml):
    """Return a function that runs consecutive steps, so that the host can run ahead."""
    backbone = timm.create_model(name, num_classes=0).to(DEVICE, memory_format=torch.channels_last)
    parameters = nn.ModuleList([backbone, head, loss]).to(DEVICE).parameters()
    optimizer_class = RiemannianAdamW if is_torchml else partial(torch.optim.AdamW, fused=True)
    optimizer = optimizer_class(parameters)
    images = torch.randn(BATCH_SIZE, 3, 224, 224).to(DEVICE, memory_format=torch.channels_last)
    labels = (torch.arange(BATCH_SIZE) // 4).to("cpu" if is_torchml else DEVICE)

    def run_step():
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16):
            features = backbone(images)
        loss(head(features.float()), labels).backward()
        optimizer.step()

    def run():
        for _ in range(STEPS):
            with optimizer.late_checks() if is_torchml else nullcontext():
                run_step()

    return run


def print_network_table():
    columns = ["network", "`Linear`, MultiSimilarity", "`LMNNLoss`", "`RGMLLoss`"]
    print_header(f"A step on {BATCH_SIZE} images of 224 pixels in bfloat16, ms", columns)
    for name, dim in ("resnet18", 512), ("resnet50", 2048):
        times = measure_milliseconds(
            prepare_training(name, nn.Linear(dim, dim), MultiSimilarityLoss(), False),
            prepare_training(name, MetricHead(Mahalanobis(dim)), LMNNLoss(), True),
            prepare_training(name, MetricHead(Mahalanobis(dim)), RGMLLoss(BATCH_SIZE, dim), True),
            seconds=0.3,
        )
        print_row([name, *(f"{time / STEPS:.3g}" for time in times)])


def print_search_table():
    print_header("Search, ms", ["job", "baseline", "ours", "ratio"])

    def print_times(job, *functions):
        baseline, ours = measure_milliseconds(*functions)
        print_row([job, f"{baseline:.3g}", f"{ours:.3g}", f"{baseline / ours:.1f}x"])

    x, y = (tensor.to(DEVICE) for tensor in sample_embeddings(100_000, 128, 10_000))
    names = "precision_at_1", "r_precision", "mean_average_precision_at_r"
    knn = CustomKNN(LpDistance(normalize_embeddings=False), batch_size=4096)
    baseline = AccuracyCalculator(names, k="max_bin_count", knn_func=knn, device=DEVICE)
    scorers = baseline.get_accuracy, torchml.retrieval_scores
    print_times("`retrieval_scores`, 100,000 × 128", *(partial(scorer, x, y) for scorer in scorers))
    for n_samples, dim in (1_000_000, 128), (100_000, 768):
        x = torch.randn(n_samples, dim, device=DEVICE)
        gallery = torchml.Gallery(x)
        for count in 1, 1000:
            queries = torch.randn(count, dim, device=DEVICE)
            print_times(
                f"{count:,} × 10 nearest among {n_samples:,} × {dim}",
                lambda q=queries, x=x: torch.cdist(q, x).topk(10, largest=False).indices.cpu(),
                partial(gallery.search, queries, 10),
            )


def print_fits_table():
    print_header("Fits, seconds", ["fit", "CPU", "GPU", "ratio"])

    def print_times(job, run):
        host, device = (measure_call(run, device)[0] for device in ("cpu", DEVICE.type))
        print_row([job, f"{host:.2f}", f"{device:.2f}", f"{host / device:.1f}x"])

    x, y = sample_embeddings(20_000, 1024, 500)
    print_times("`fit_head`, 20,000 × 1,024", lambda device: torchml.fit_head(x.to(device), y))
    x, y = (tensor.numpy() for tensor in sample_embeddings(10_000, 128, 20))
    x = x + 2 * torch.randn(x.shape).numpy()
    for estimator_class in torchml.LMNN, torchml.NCA, torchml.RGML, torchml.RGMLClassifier:
        name = f"`{estimator_class.__name__}`, 10,000 × 128"
        print_times(name, lambda device, cls=estimator_class: cls(device=device).fit(x, y))


if __name__ == "__main__":
    torch.manual_seed(0)
    tables = {"network": print_network_table, "search": print_search_table}
    tables["fits"] = print_fits_table
    for name in sys.argv[1:] or tables:
        tables[name]()
