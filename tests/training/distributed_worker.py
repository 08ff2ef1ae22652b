"""Run by `test_distributed.py` on two processes, and imported by it for the one-process results."""

import os
import sys

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import torchml
from torchml.cli import main
from torchml.nn import LMNNLoss, Mahalanobis, MetricHead, MultiTaskLoss, RGMLLoss, SharedSubspace
from torchml.optim.shards import gather_shards

LOSSES = {
    "lmnn": LMNNLoss,
    "published lmnn": lambda: LMNNLoss(smooth=False),
    "rgml": lambda: RGMLLoss(12, 6),
    "published rgml": lambda: RGMLLoss(12, 6, "tyler", contrastive=False),
    "tasks": lambda: MultiTaskLoss(RGMLLoss(12, 6), 2),
    "task per sample": lambda: MultiTaskLoss(LMNNLoss(), 2),
    "mined": LMNNLoss,
    "one process has no labels": lambda: RGMLLoss(12, 6),
    "memory": LMNNLoss,
    "references": LMNNLoss,
    "aligned": lambda: RGMLLoss(12, 6),
    "sharded": LMNNLoss,
}


def run_manual_loop(name, shards, rank):
    # Only the model is wrapped, and the processes' batches differ in size.
    torch.manual_seed(0)
    x, y = torch.rand(48, 6).double(), torch.arange(48) % 12
    layer = SharedSubspace(6, 6, 2) if name == "tasks" else Mahalanobis(6)
    model = torch.nn.Sequential(torch.nn.Linear(6, 6, bias=False), MetricHead(layer)).double()
    loss, extra, shard = LOSSES[name]().double(), {}, shards[rank]
    wrapped = model
    if len(shards) > 1 and name == "sharded":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    elif len(shards) > 1:
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    labels = torch.stack([y, y % 3], 1) if name == "tasks" else y
    if name == "task per sample":
        extra = {"task": (torch.arange(48) // 24)[shard]}
    if name == "one process has no labels":
        labels = y.where(torch.arange(48) < 30, -100)
    if name == "memory":
        labels = torch.arange(48) % 40
    if name == "mined":
        labels = y.index_fill(0, torch.tensor([2, 20]), -100)
        anchors = torch.tensor([[0, 1, 30, 31], [0, 1], [0, 1]][len(shards) - 1 + rank])
        extra = {"indices_tuple": (anchors, anchors + 12, anchors + 1)}
    optimizer = torchml.optim.RiemannianAdamW([*model.parameters(), *loss.parameters()], 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        z = wrapped(x[shard])
        if name == "references":  # A triplet on each process, among fewer references than anchors.
            a, p, n = ([0], [0], [1]) if len(shards) > 1 else ([0, 30], [0, 20], [1, 21])
            keep_mask = torch.arange(48)[shard] % 3 > 0
            value = loss(z, None, tuple(map(torch.tensor, (a, p, n))), z[keep_mask].flip(1))
        elif name == "aligned":
            value = loss(z, ref_emb=z.flip(1))
        else:
            value = loss(z, labels[shard], **extra)
        value.backward()
        gradients = [gather_shards(p.grad).clone() for p in model.parameters()]
        optimizer.step()
    if rank == 0:
        with torch.no_grad():
            LMNNLoss()(x, y)  # Validation on one process must not wait for the other.
    model_state = {name: gather_shards(x) for name, x in model.state_dict().items()}
    return model_state, loss.state_dict(), gradients


def run_train():
    torch.manual_seed(0)
    x, y = torch.rand(96, 6).double(), torch.arange(96) % 12
    sampler = torchml.datasets.ClassBalancedSampler(y, 16, seed=int(os.getenv("RANK", 0)))
    loader = DataLoader(
        [(sample, f"c{k}") for sample, k in zip(x, y, strict=True)], batch_sampler=sampler
    )
    model, loss = MetricHead(Mahalanobis(6)).double(), RGMLLoss(12, 6).double()
    model.register_parameter("unused", torch.nn.Parameter(torch.ones(1)))
    options = {"epochs": 2, "lr": 0.01, "slice_size": 5, "progress": False}
    history = torchml.train(model, loss, loader, **options)
    return model.state_dict(), loss.state_dict(), history


def compute_results(shards, rank):
    return {"train": run_train()} | {name: run_manual_loop(name, shards, rank) for name in LOSSES}


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    torch.save(compute_results([slice(0, 30), slice(30, 48)], rank), f"{sys.argv[1]}/{rank}")
    sampler = torchml.datasets.ClassBalancedSampler(torch.arange(96) % 12, 16, seed=0)
    torch.save(torch.tensor(list(sampler)), f"{sys.argv[1]}/indices{rank}")
    main(sys.argv[2:])
