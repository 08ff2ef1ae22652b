import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torchml.datasets import ImageFolder
from torchml.devices import deferred_checks
from torchml.devices.loading import get_loader_options
from torchml.devices.selection import resolve_device
from torchml.nn import LMNNLoss, Mahalanobis, MetricHead, RGMLLoss
from torchml.optim import RiemannianAdamW
from torchml.training import SmallCNN


def test_deferred_check_raises_once_when_outermost_context_exits():
    reached = []

    def run_checks():
        with deferred_checks.defer_checks():
            with deferred_checks.defer_checks():
                deferred_checks.require_all(torch.tensor([True, False]), "first")
            deferred_checks.require_all(torch.tensor(False), "second")
            reached.append(True)

    with pytest.raises(ValueError, match="first"):
        run_checks()
    assert reached
    assert deferred_checks.read_tensors() == []


def test_deferred_check_raises_before_the_update():
    layer = Mahalanobis(2)
    optimizer = RiemannianAdamW(layer.parameters())
    layer.weight.grad = torch.ones(2, 2)

    def step():
        with optimizer.late_checks():
            layer(torch.full((1, 2), torch.nan))
            optimizer.step()

    with pytest.raises(ValueError, match="the input contains NaN"):
        step()
    assert layer.weight.equal(torch.eye(2))


@pytest.mark.parametrize("make_loss", [LMNNLoss, lambda: RGMLLoss(4, 6)], ids=["lmnn", "rgml"])
def test_step_avoids_float64_under_reduced_matmul_precision(make_loss, blobs, fit):
    class RejectFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert getattr(result, "dtype", None) != torch.float64
            return result

    torch.set_float32_matmul_precision("high")
    try:
        with RejectFloat64():
            fit(MetricHead(Mahalanobis(6)), make_loss(), *blobs, count=1)
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("size", [(8, 8), (28, 28), (32, 59)])
def test_small_cnn_matches_adaptive_pooling(size):
    network, images = SmallCNN(4), torch.rand(2, 1, *size)
    pooled = torch.nn.AdaptiveAvgPool2d(3)(network.blocks(images))
    assert_close(network(images), network.linear(pooled.flatten(1)))
    assert SmallCNN(None)(images).shape == (2, SmallCNN.features(*size))


def test_unavailable_device_raises():
    assert resolve_device("cpu").type == "cpu"
    with pytest.raises(ValueError, match=r"no device 'cuda:99'\. Use: cpu"):
        resolve_device("cuda:99")


def test_only_file_datasets_on_accelerators_get_workers(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.setattr("sys.platform", "linux")
    images, cuda = ImageFolder(*[range(48)] * 6), torch.device("cuda")
    expected = {"num_workers": 3, "multiprocessing_context": "fork", "pin_memory": True}
    assert get_loader_options(images, 4, cuda) == expected
    assert get_loader_options(images, 32, cuda) == {"pin_memory": True}
    assert not get_loader_options(images, 4, torch.device("cpu"))
    assert not get_loader_options(range(48), 4, cuda)
