from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from torchml.nn import LMNNLoss, Mahalanobis, MetricHead
from torchml.training.gradient_cache import GradientCache

CPU = torch.device("cpu")


def run_step(model, embed, x, y):
    torch.manual_seed(1)
    LMNNLoss()(embed(model, x), y).backward()
    return [p.grad for p in model.parameters()], model.state_dict(), torch.rand(())


@pytest.mark.parametrize("after_head", [[], [nn.Tanh()]], ids=["head last", "head within"])
@pytest.mark.parametrize(
    "middle", [nn.Identity(), nn.Dropout(), nn.BatchNorm1d(6)], ids=["identity", "dropout", "norm"]
)
def test_cached_step_equals_full_step(middle, after_head, blobs):
    body = nn.Sequential(nn.Linear(6, 6), middle)
    model = deepcopy(nn.Sequential(body, MetricHead(Mahalanobis(6)), *after_head)).double()
    batch, size = (blobs[0].double(), blobs[1]), 48 if isinstance(middle, nn.Identity) else 10

    def embed_without_cache(model, x):
        return model[1:](torch.cat([model[0](chunk) for chunk in x.split(size)]))

    expected = run_step(deepcopy(model), embed_without_cache, *batch)
    assert_close(
        run_step(model, lambda model, x: GradientCache(model, 10, CPU)(x), *batch), expected
    )
    assert model[1].training
    assert model[1].batches_seen == 1


def test_trains_under_autocast(blobs):
    model = nn.Sequential(nn.Linear(6, 6), MetricHead(Mahalanobis(6)))
    with torch.autocast("cpu"):
        value = LMNNLoss()(GradientCache(model, 10, CPU)(blobs[0]), blobs[1])
    value.backward()
    assert model[0].weight.grad.any()


def test_live_activations_do_not_grow_with_batch_size():
    class ActivationCounter(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[1:] == (99,) and len(result) != 4:
                live_storages[result.untyped_storage()] = len(result)
                live_counts.append(sum(live_storages.values()))
            return result

    model, peaks = nn.Sequential(nn.Linear(6, 99), nn.GELU(), nn.Linear(99, 4)), []
    for count, size in [(16, 8), (64, 8), (64, 64)]:
        live_storages, live_counts = WeakIdKeyDictionary(), []
        with ActivationCounter():
            GradientCache(model, size, CPU)(torch.randn(count, 6)).square().sum().backward()
        peaks.append(max(live_counts))
    assert peaks[0] == peaks[1] < peaks[2] / 4


def test_batch_norm_gets_no_chunk_of_one_sample():
    model, sizes = nn.BatchNorm1d(6), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    GradientCache(model, 4, CPU)(torch.randn(9, 6))
    assert sizes == [4, 3, 2]
