"""One CNN, three tasks on Fashion-MNIST, and a metric for each in one shared space.

Usage: python examples/multi_task.py [DOWNLOAD_DIRECTORY]
"""

import sys

import torch

import torchml
from torchml.nn import LMNNLoss, MetricHead, MultiTaskLoss, SharedSubspace

# Each task's label for T-shirt, trouser, pullover, dress, coat, sandal, shirt, sneaker, bag, boot.
TASKS = {
    "item": [0, 1, 2, 3, 4, 5, 6, 7, 8, 9],
    "department": [0, 1, 0, 1, 0, 2, 0, 2, 3, 2],
    "season": [0, -100, 1, 0, 1, 0, -100, -100, -100, 1],  # -100 marks a missing label.
}
LABELS = torch.tensor(list(TASKS.values())).T

torch.manual_seed(0)
data = torchml.datasets.fashion_mnist(*sys.argv[1:])
layer = SharedSubspace(64, 32, num_tasks=len(TASKS))
model = torch.nn.Sequential(torchml.training.SmallCNN(64), MetricHead(layer))
loss = MultiTaskLoss(LMNNLoss())
optimizer = torchml.optim.RiemannianAdamW([*model.parameters(), *loss.parameters()], lr=3e-3)


def evaluate_tasks(stage):
    embeddings, items = torchml.embed(model, data.test)
    scores = {}
    for task, name in enumerate(TASKS):
        labels = LABELS[items, task]
        is_labeled = labels != -100
        scores[name] = torchml.retrieval_scores(embeddings[is_labeled, task], labels[is_labeled])[
            "map_at_r"
        ]
    scores["mean"] = sum(scores.values()) / len(scores)
    print(f"MAP@R {stage}:", ", ".join(f"{name} {100 * x:.1f}" for name, x in scores.items()))
    return scores["mean"]


before = evaluate_tasks("before")
sampler = torch.utils.data.RandomSampler(data.train, num_samples=200 * 128)
for images, items in torch.utils.data.DataLoader(data.train, 128, sampler=sampler):
    optimizer.zero_grad()
    (loss(model(images), LABELS[items]) + 0.001 * layer.penalty()).backward()
    optimizer.step()
print(f"Mean MAP@R rose from {before:.1%} to {evaluate_tasks('after'):.1%}")
