"""Put a metric layer where a torchvision model has its classifier, and train the two together."""

import torch
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18

import torchml

torch.manual_seed(0)

# Digits needs no download. A ResNet needs three channels, and more than 8 × 8 pixels.
train_set, test_set = (
    TensorDataset(torch.nn.functional.interpolate(images, size=16).repeat(1, 3, 1, 1), labels)
    for images, labels in (split.tensors for split in torchml.datasets.digits())
)
sampler = torchml.datasets.ClassBalancedSampler(train_set.tensors[1], batch_size=64)

model = resnet18()  # Pass weights="DEFAULT" to start from ImageNet.
model.fc = torchml.nn.MetricHead(torchml.nn.Mahalanobis(512))

before = torchml.retrieval_scores(*torchml.embed(model, test_set))
torchml.train(model, torchml.nn.LMNNLoss(), DataLoader(train_set, batch_sampler=sampler), epochs=3)
after = torchml.retrieval_scores(*torchml.embed(model, test_set))
print(f"MAP@R went from {before['map_at_r']:.1%} to {after['map_at_r']:.1%}")
