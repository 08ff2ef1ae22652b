from copy import deepcopy

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torch.testing import assert_close

from torchml.training import Backbone
from torchml.training.images.folding import fold_batch_norms


class SkipConnection(nn.Sequential):
    def forward(self, x):
        return self[1](y := self[0](x)) + y


class SharedNorm(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x)) + self[1](x)


def count_batch_norm_calls(module, inputs):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
    ) as profile:
        module(inputs)
    return sum(event.name == "aten::batch_norm" for event in profile.events())


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
def test_folding_preserves_outputs_and_gradients(name, device):
    backbone = Backbone(name, False, 32, "all").unfreeze(2).to(device, torch.float64)
    for norm in backbone.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                tensor.detach().uniform_(0.5, 1.5)
    folded = fold_batch_norms(backbone)
    inputs = torch.randn(2, 3, 32, 32, dtype=torch.float64, device=device)
    parameters = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    for _ in range(2):  # The view must follow an update of the trainable parameters.
        outputs = folded(inputs), backbone(inputs)
        gradients = [torch.autograd.grad(output.sin().sum(), parameters) for output in outputs]
        assert_close(*outputs)
        assert_close(*gradients)
        for parameter in parameters:
            parameter.detach().mul_(1.1)
    assert_close(folded.state_dict(), backbone.state_dict())
    assert count_batch_norm_calls(folded, inputs) == 0 < count_batch_norm_calls(backbone, inputs)


@pytest.mark.parametrize(
    ("block_class", "expected_calls"), [(nn.Sequential, 0), (SkipConnection, 1), (SharedNorm, 2)]
)
def test_only_an_exclusive_pair_is_folded(backbone, block_class, expected_calls):
    """Even while the batch norm is the identity, so that a wrong fold would not yet show."""
    backbone.network = block_class(nn.Conv2d(3, 3, 1), BatchNormAct2d(3)).eval()
    folded, inputs = fold_batch_norms(backbone), torch.randn(2, 3, 8, 8)
    backbone.network[1].weight.detach().fill_(3)
    assert_close(folded.network(inputs), backbone.network(inputs))
    assert count_batch_norm_calls(folded.network, inputs) == expected_calls


def test_batch_norm_in_training_mode_is_not_folded(backbone):
    backbone.network.train()
    expected_state, inputs = deepcopy(backbone.state_dict()), torch.randn(2, 3, 32, 32)
    folded = fold_batch_norms(backbone)
    assert_close(backbone.state_dict(), expected_state)
    assert_close(folded(inputs), backbone(inputs))


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2)},
        {"kernel_size": 1, "stride": 2, "bias": False},
        {"kernel_size": 3, "padding": "same"},
        {"kernel_size": 3, "dilation": 2},
        {"kernel_size": 3, "groups": 3},
    ],
)
def test_small_float32_maps_train_with_the_same_gradients(backbone, options):
    backbone.network = nn.Sequential(nn.Conv2d(3, 6, **options), nn.BatchNorm2d(6)).eval()
    inputs = torch.randn(2, 3, 7, 6, requires_grad=True)
    outputs = fold_batch_norms(backbone).network(inputs), backbone.network(inputs)
    sources = [inputs, *backbone.parameters()]
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.sin().sum(), sources) for output in outputs))
