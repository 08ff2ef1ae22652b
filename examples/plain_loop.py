"""Train a CNN with a metric layer in a manual training loop, under 20% label noise."""

import torch
from torch import nn
from torch.utils.data import DataLoader

import torchml

torch.manual_seed(0)

data = torchml.datasets.digits()
train_labels = data.train.tensors[1]
is_noisy = torch.rand(len(train_labels)) < 0.2
offsets = torch.randint_like(train_labels[is_noisy], 1, 10)
train_labels[is_noisy] = (train_labels[is_noisy] + offsets) % 10
loader = DataLoader(data.train, batch_size=128, shuffle=True)

backbone = nn.Sequential(
    nn.Conv2d(1, 32, 3),
    nn.ReLU(),
    nn.Conv2d(32, 32, 3),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
)
model = nn.Sequential(backbone, torchml.nn.MetricHead(torchml.nn.Mahalanobis(128)))
loss = torchml.nn.RGMLLoss(num_classes=10, embedding_size=128)
optimizer = torchml.optim.RiemannianAdamW([*model.parameters(), *loss.parameters()], lr=1e-3)

before = torchml.retrieval_scores(*torchml.embed(model, data.test))
for _ in range(20):
    for images, labels in loader:
        optimizer.zero_grad()
        loss(model(images), labels).backward()
        optimizer.step()
model.append(torchml.fit_head(*torchml.embed(model, data.train), out_features=32))
after = torchml.retrieval_scores(*torchml.embed(model, data.test))
print(f"MAP@R went from {before['map_at_r']:.1%} to {after['map_at_r']:.1%}")
