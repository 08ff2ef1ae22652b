"""The losses improve nearest-neighbor scores on real held-out data."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from torchml import knn_accuracy, train
from torchml.datasets import ClassBalancedSampler, digits
from torchml.nn import LMNNLoss, Mahalanobis, MetricHead, RGMLLoss
from torchml.training import SmallCNN, validate


@pytest.mark.parametrize("make_loss", [LMNNLoss, lambda: RGMLLoss(4, 18)], ids=["lmnn", "rgml"])
def test_layer_reduces_knn_error_on_raw_vehicle_by_a_third(make_loss, vehicle, fit):
    x, y = vehicle
    euclidean_error = learned_error = 0
    for fold in torch.randperm(len(x)).view(2, -1):
        is_test = torch.isin(torch.arange(len(x)), fold)
        layer = Mahalanobis(18)
        fit(layer, make_loss(), x[~is_test], y[~is_test], count=100, lr=0.03)
        euclidean_error += 1 - knn_accuracy(x[is_test], y[is_test], x[~is_test], y[~is_test])
        learned_error += 1 - knn_accuracy(
            layer(x[is_test]), y[is_test], layer(x[~is_test]), y[~is_test]
        )
    assert learned_error < 2 / 3 * euclidean_error


@pytest.mark.parametrize(
    ("name", "is_default", "has_head"),
    # Every two values of different options occur together.
    [
        (name, is_default, is_default == (index % 2 == 0))
        for index, name in enumerate(["lmnn", "gaussian", "student", "tyler"])
        for is_default in (True, False)
    ],
)
def test_cnn_training_improves_map_at_r(name, is_default, has_head):
    data, layer = digits(), Mahalanobis(16)
    model = nn.Sequential(SmallCNN(16), MetricHead(layer) if has_head else layer)
    if name == "lmnn":
        loss = LMNNLoss(smooth=is_default)
    else:
        loss = RGMLLoss(10, 16, name, contrastive=is_default)
    loader = DataLoader(data.train, batch_sampler=ClassBalancedSampler(data.train.tensors[1]))
    before = validate(model, data.test)["map_at_r"]
    train(model, loss, loader, epochs=4, lr=5e-3, progress=False)
    assert validate(model, data.test)["map_at_r"] > before + 0.3
