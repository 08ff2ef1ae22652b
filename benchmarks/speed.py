"""The optimizer, losses and layers against geoopt, pytorch-metric-learning and `nn.Linear`.

Usage: python benchmarks/speed.py [optimizer] [loss] [step] [inference] [classes] [operations]
"""

import sys
from itertools import cycle, product

import torch
from pytorch_metric_learning.losses import MultiSimilarityLoss, TripletMarginLoss
from timing import DEVICE, measure_milliseconds, print_header, print_row
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from torchml.nn import LMNNLoss, LowRankMahalanobis, Mahalanobis, MetricHead, RGMLLoss
from torchml.optim import RiemannianAdamW

# isort: split
import geoopt  # After torchml, which makes it importable under torch 2.16.

DIMENSIONS = (64, 128, 256, 512, 1024)
BATCH_SIZES = (128, 256, 512, 1024)


class GeooptMahalanobis(nn.Module):
    """The layer that one would write with geoopt alone."""

    def __init__(self, dim):
        super().__init__()
        manifold = geoopt.SymmetricPositiveDefinite()
        self.weight = geoopt.ManifoldParameter(torch.eye(dim), manifold=manifold)

    def forward(self, x):
        return x @ torch.linalg.cholesky(self.weight)


def sample_batch(batch_size, dim):
    """Return four samples per class in shuffled order, with classes that overlap."""
    labels = torch.randperm(batch_size) // 4
    return (torch.randn(batch_size, dim) + 0.3 * torch.randn(batch_size, dim)[labels]), labels


def prepare_optimizer_step(layer, optimizer_class):
    layer.to(DEVICE)
    gradients = [torch.randn_like(layer.weight) for _ in range(2)]
    gradients = [(gradient + gradient.T) / len(gradient) for gradient in gradients]
    optimizer = optimizer_class(layer.parameters(), lr=1e-4)

    def run_step():
        gradients.reverse()
        layer.weight.grad = gradients[0]
        optimizer.step()

    return run_step


def prepare_forward_backward(loss, x, labels):
    loss.to(DEVICE)
    x, labels = x.to(DEVICE, copy=True).requires_grad_(), labels.to(DEVICE)
    return lambda: torch.autograd.grad(loss(x, labels), x)


def prepare_training_step(layer, loss, optimizer_class, x, labels):
    optimizer = optimizer_class(nn.ModuleList([layer, loss]).to(DEVICE).parameters(), lr=1e-5)
    x, labels = x.to(DEVICE, copy=True).requires_grad_(), labels.to(DEVICE)

    def run_step():
        x.grad = None
        optimizer.zero_grad()
        loss(layer(x), labels).backward()
        optimizer.step()

    return run_step


def format_speedups(baseline, ours):
    return [f"{baseline:.3g}", *(f"{time:.3g} ({baseline / time:.1f}x)" for time in ours)]


def print_optimizer_table():
    print_header("Optimizer step on M, ms", ["dimension", "geoopt", "ours", "ours, `unit_det`"])
    for dim in DIMENSIONS:
        baseline, *ours = measure_milliseconds(
            prepare_optimizer_step(GeooptMahalanobis(dim), geoopt.optim.RiemannianAdam),
            prepare_optimizer_step(Mahalanobis(dim), RiemannianAdamW),
            prepare_optimizer_step(Mahalanobis(dim, unit_det=True), RiemannianAdamW),
        )
        print_row([dim, *format_speedups(baseline, ours)])


def print_loss_table():
    columns = ["batch", "dimension", "`LMNNLoss`", "Triplet", "MultiSimilarity", "`smooth=False`"]
    print_header("Loss, forward and backward, ms", columns)
    losses = LMNNLoss(), TripletMarginLoss(), MultiSimilarityLoss(), LMNNLoss(smooth=False)
    for batch_size, dim in product(BATCH_SIZES, DIMENSIONS):
        data = sample_batch(batch_size, dim)
        ours, *baselines, hinge = measure_milliseconds(
            *(prepare_forward_backward(criterion, *data) for criterion in losses)
        )
        baselines = [f"{baseline:.3g} ({baseline / ours:.1f}x)" for baseline in baselines]
        print_row([batch_size, dim, f"{ours:.3g}", *baselines, f"{hinge:.3g}"])


def print_step_table():
    columns = ["batch", "dimension", "geoopt and Triplet", "`LMNNLoss`", "`RGMLLoss`"]
    print_header("Whole step, ms", columns)
    for batch_size, dim in [*product(BATCH_SIZES, DIMENSIONS), (320, 384)]:
        data = sample_batch(batch_size, dim)
        baseline_setup = GeooptMahalanobis(dim), TripletMarginLoss(), geoopt.optim.RiemannianAdam
        baseline, *ours = measure_milliseconds(
            prepare_training_step(*baseline_setup, *data),
            prepare_training_step(Mahalanobis(dim), LMNNLoss(), RiemannianAdamW, *data),
            prepare_training_step(
                Mahalanobis(dim), RGMLLoss(batch_size // 4, dim), RiemannianAdamW, *data
            ),
        )
        print_row([batch_size, dim, *format_speedups(baseline, ours)])


@torch.no_grad()
def print_inference_table():
    columns = ["batch", "dimension", "`Linear`", "`Mahalanobis`", "`LowRankMahalanobis`"]
    print_header("Evaluation, ms", columns)
    for batch_size, dim in product((1, 128, 1024), (64, 256, 1024)):
        x = torch.randn(batch_size, dim, device=DEVICE)
        layers = nn.Linear(dim, dim), Mahalanobis(dim), LowRankMahalanobis(dim, dim)
        layers = [layer.to(DEVICE).eval() for layer in layers]
        baseline, *ours = measure_milliseconds(*(lambda f=layer, x=x: f(x) for layer in layers))
        print_row([batch_size, dim, *format_speedups(baseline, ours)])


def print_classes_table():
    def prepare_shuffled_step(loss, count):
        """Every class has been seen, and each batch is a new draw."""
        loss.to(DEVICE)
        for labels in torch.arange(count).split(250):
            loss(torch.randn(len(labels), 512, device=DEVICE), labels)
        layer, x = Mahalanobis(512).to(DEVICE), torch.randn(256, 512, device=DEVICE)
        optimizer = RiemannianAdamW([*layer.parameters(), *loss.parameters()], lr=1e-5)
        label_batches = cycle(torch.randint(count, (100, 256)))

        def run_step():
            optimizer.zero_grad()
            loss(layer(x), next(label_batches)).backward()
            optimizer.step()

        return run_step

    counts = 1000, 10_000, 100_000
    print_header(
        "Whole step, shuffled batch of 256, dimension 512, ms", ["classes", *map(str, counts)]
    )
    for name, build in {"LMNNLoss": lambda *_: LMNNLoss(), "RGMLLoss": RGMLLoss}.items():
        steps = [prepare_shuffled_step(build(count, 512), count) for count in counts]
        print_row([name, *(f"{time:.3g}" for time in measure_milliseconds(*steps, seconds=0.2))])


class OperationCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.namespace != "profiler" and not function.is_view
        return function(*args, **(kwargs or {}))


def print_operations_table():
    indices = torch.arange(128)
    batches = {
        "all paired": indices // 4,
        "none paired": indices,
        "a quarter paired": indices % 112,
    }
    print_header("Operations in a step of dimension 512, except views", ["loss", *batches])
    for name, build in {
        "LMNNLoss": lambda: (MetricHead(Mahalanobis(512)), LMNNLoss(), RiemannianAdamW),
        "RGMLLoss": lambda: (MetricHead(Mahalanobis(512)), RGMLLoss(128, 512), RiemannianAdamW),
        "MultiSimilarity": lambda: (nn.Linear(512, 512), MultiSimilarityLoss(), torch.optim.AdamW),
    }.items():
        counts = []
        for labels in batches.values():
            run_step = prepare_training_step(*build(), torch.randn(128, 512), labels)
            run_step()
            with OperationCounter() as counter:
                run_step()
            counts.append(counter.count)
        print_row([name, *counts])


if __name__ == "__main__":
    torch.manual_seed(0)
    tables = {
        "optimizer": print_optimizer_table,
        "loss": print_loss_table,
        "step": print_step_table,
        "inference": print_inference_table,
        "classes": print_classes_table,
        "operations": print_operations_table,
    }
    for name in sys.argv[1:] or tables:
        tables[name]()
