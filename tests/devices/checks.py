"""Run by `test_checks.py`, in a separate process. Each check compares with the CPU."""

import copy
import sys
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn.functional import one_hot
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torchml
from torchml.cli import main
from torchml.nn import (
    LMNNLoss,
    LowRankMahalanobis,
    Mahalanobis,
    MetricHead,
    MLKRLoss,
    MultiTaskLoss,
    MultiTaskMahalanobis,
    RGMLLoss,
    SharedSubspace,
)
from torchml.optim import RiemannianAdamW
from torchml.training import SmallCNN
from torchml.training.accelerators import create_accelerator
from torchml.training.gradient_cache import GradientCache

if IS_REAL := sys.argv[1] == "cuda":
    from real import DEVICE, Recorder
else:
    from simulated import DEVICE
    from simulated import SimulatedDevice as Recorder

torch.manual_seed(0)
PAIRED, SINGLETONS, MIXED = torch.arange(48) // 4, torch.arange(48), torch.arange(48) % 40
X = torch.randn(48, 6) + 2 * torch.randn(12, 6)[PAIRED]
INDICES = torch.arange(12)


def create_step(model, loss, device, call=lambda loss, z, y: loss(z, y)):
    model, loss = (copy.deepcopy(item).to(device) for item in (model, loss))
    optimizer = RiemannianAdamW([*model.parameters(), *loss.parameters()])

    def step(x, y):
        optimizer.zero_grad()
        value = call(loss, model(x), y)
        value.backward()
        optimizer.step()
        return value

    return step, optimizer


def check_layers_and_losses():
    def call_with_tasks(loss, z, y):
        return loss(z, torch.stack([y, y % 3], 1))

    calls = [
        lambda loss, z, y: loss(z, y),
        lambda loss, z, y: loss(z, y.cpu().where(SINGLETONS != 5, -100)),
        lambda loss, z, y: loss(z, one_hot(y.cpu()).to(y.device)),
        lambda loss, z, y: loss(z, None, (INDICES, INDICES + 12, INDICES + 24, INDICES + 36)),
        lambda loss, z, y: loss(z[:20], y[:20], None, z[20:], y[20:]),
        lambda loss, z, y: loss(z[:24], z[24:]),
    ]
    network = nn.Sequential(nn.Linear(6, 6, bias=False), MetricHead(Mahalanobis(6)))
    cases = [(network, loss, call) for loss in (LMNNLoss(), RGMLLoss(50, 6)) for call in calls]
    cases += [
        (Mahalanobis(6, unit_det=True), LMNNLoss(smooth=False), calls[0]),
        (LowRankMahalanobis(6, 4), RGMLLoss(50, 4, structure="diagonal"), calls[0]),
        (Mahalanobis(6), RGMLLoss(50, 6, contrastive=False), calls[0]),
        (SharedSubspace(6, 4, 2), MultiTaskLoss(RGMLLoss(50, 4), 2), call_with_tasks),
        (MultiTaskMahalanobis(6, 2), MultiTaskLoss(LMNNLoss()), call_with_tasks),
    ]
    for model, loss, call in cases:
        values = []
        for device in ("cpu", DEVICE):
            step, _ = create_step(model, loss, device, call)
            labels = [y.to(device) for y in (MIXED, MIXED.flip(0))]
            values.append([step(X.to(device), y).cpu() for y in labels])
        assert_close(*values, atol=1e-3, rtol=1e-3)


def check_step_sync_count():
    x = torch.randn(48, 32).to(DEVICE)
    for loss in (LMNNLoss(), RGMLLoss(100, 32)):
        step, optimizer = create_step(MetricHead(Mahalanobis(32)), loss, DEVICE)
        step(x, SINGLETONS)
        for labels in (PAIRED, SINGLETONS, MIXED):
            device_labels = labels.to(DEVICE)
            with Recorder() as immediate:
                step(x, device_labels)
            with Recorder() as deferred, optimizer.late_checks():
                step(x, labels)
            assert (immediate.syncs.total(), deferred.syncs.total()) == (3, 1), (
                +immediate.syncs,
                +deferred.syncs,
            )


def check_train_syncs_once_per_step():
    data = TensorDataset(torch.rand(48, 1, 8, 8), PAIRED)
    accelerator, syncs = create_accelerator(device=DEVICE), []
    for size, options in [(24, {}), (24, {}), (8, {}), (24, {"slice_size": 10})]:
        model = nn.Sequential(SmallCNN(8), MetricHead(Mahalanobis(8))).to(DEVICE)
        options |= {"epochs": 1, "accelerator": accelerator, "progress": False}
        with Recorder() as recorder:
            torchml.train(model, LMNNLoss(), DataLoader(data, size), **options)
        assert recorder.operations["_fused_adamw_"] == 48 // size
        syncs.append(recorder.syncs.total())
    assert syncs[2] - syncs[1] == 6 - 2, syncs


def check_gradient_cache_repeats_dropout():
    model, x = nn.Sequential(nn.Dropout(), nn.Linear(6, 1, bias=False)).to(DEVICE), X.to(DEVICE)
    total = GradientCache(model, 24, DEVICE)(x).sum()
    total.backward()
    assert_close((model[1].weight.grad * model[1].weight).sum().cpu(), total.cpu())


def check_float64_targets():
    loader, layer = DataLoader(TensorDataset(X, X[:, 0].double()), 48), Mahalanobis(6).to(DEVICE)
    options = {"epochs": 1, "accelerator": create_accelerator(device=DEVICE), "progress": False}
    torchml.train(layer, MLKRLoss(), loader, **options)
    assert not layer.weight.cpu().equal(torch.eye(6))


def check_memory_moves_with_loss():
    loss = LMNNLoss()
    loss(X.to(DEVICE), SINGLETONS)
    assert {x.device.type for x in loss.cpu().state_dict().values()} == {"cpu"}


def check_scores_and_heads():
    features, labels = torch.randn(400, 16), torch.arange(400) % 80
    features += 2 * torch.randn(80, 16)[labels]

    def compute_results(x):
        head, gallery = torchml.fit_head(x, labels, 8), torchml.Gallery(x[:300], labels[:300])
        assert head.centre.device == x.device
        return [
            torchml.retrieval_scores(x, labels),
            torchml.retrieval_scores(x[:80], labels[:80], x[80:], labels[80:], scores=["map"]),
            torchml.knn_accuracy(x, labels),
            torchml.verification_scores(x, labels),
            torchml.match_threshold(x, labels),
            torch.as_tensor(gallery.search(x[300:], rerank=True).distances).cpu(),
            torch.as_tensor(gallery.identify(x[300:]).confidence).cpu(),
            torchml.retrieval_scores(head(x), labels),
        ]

    assert_close(
        compute_results(features.to(DEVICE)), compute_results(features), atol=0.01, rtol=0.01
    )


def check_cli():
    main(["run", "--train.epochs=1", "--train.batch_size=600", f"--device={DEVICE}"])


def run_checks(*checks):
    for check in checks:
        with nullcontext() if IS_REAL else Recorder():
            check()


if __name__ == "__main__":
    run_checks(check_step_sync_count, check_train_syncs_once_per_step)
    torch.use_deterministic_algorithms(IS_REAL)
    run_checks(check_layers_and_losses, check_gradient_cache_repeats_dropout, check_float64_targets)
    run_checks(check_memory_moves_with_loss, check_scores_and_heads, check_cli)
