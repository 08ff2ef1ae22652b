"""`train` leaves its arguments usable, and a rerun equals the first run."""

import random
from functools import reduce

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from torch.optim.lr_scheduler import LinearLR
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from torchml import train
from torchml.nn import LMNNLoss, Mahalanobis
from torchml.optim import RiemannianAdamW
from torchml.private_api.accelerate_internals import preserve_accelerate_state
from torchml.storage import archive


@pytest.fixture
def loader(blobs):
    return DataLoader(TensorDataset(*blobs), 24)


@pytest.fixture(autouse=True)
def _isolate_accelerate():
    with preserve_accelerate_state(None):
        AcceleratorState._reset_state(reset_partial_state=True)  # An earlier test may have set it.
        yield


def record_rates(optimizer):
    rates = []
    optimizer.register_step_pre_hook(
        lambda *_: rates.append(float(optimizer.param_groups[0]["lr"]))
    )
    return rates


def test_skipped_step_leaves_batch_norm_as_it_was(blobs, device):
    class HalfPrecision(nn.Sequential):
        def forward(self, x):
            with torch.autocast(device.type, torch.float16):
                return super().forward(x)

    features, labels = blobs
    features[24:] *= 1e5
    statistics = []
    for count in 24, 48:
        torch.manual_seed(0)
        model = HalfPrecision(nn.Linear(6, 6), nn.BatchNorm1d(6), Mahalanobis(6))
        accelerator = Accelerator(cpu=device.type == "cpu")
        accelerator.scaler = torch.amp.GradScaler(device.type, 2.0)
        loader = DataLoader(TensorDataset(features[:count], labels[:count]), 24)
        train(model, LMNNLoss(), loader, epochs=1, accelerator=accelerator)
        statistics.append([model[1].running_mean, model[1].running_var])
    assert statistics[0][0].any()
    assert_close(*statistics)


def test_nan_in_the_first_batch_leaves_a_lazy_batch_norm_finite(blobs):
    features, labels = blobs
    features[0] = torch.nan
    model = nn.Sequential(nn.LazyBatchNorm1d(), Mahalanobis(6))
    with pytest.raises(ValueError, match="NaN"):
        train(model, LMNNLoss(), DataLoader(TensorDataset(features, labels), 24))
    assert all(buffer.isfinite().all() for buffer in model.buffers())


@pytest.mark.parametrize("is_training", [True, False])
def test_loss_keeps_its_mode(loader, is_training):
    train(Mahalanobis(6), loss := LMNNLoss().train(is_training), loader, epochs=1)
    assert loss.training == loss.memory.training == is_training


def test_accelerators_keep_their_settings_and_objects(loader):
    train(Mahalanobis(6), LMNNLoss(), loader, epochs=1)
    accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=4)
    for options in {}, {"accelerator": accelerator}:
        train(Mahalanobis(6), LMNNLoss(), loader, epochs=1, **options)
        assert (accelerator.gradient_accumulation_steps, accelerator.step) == (4, 0)
        assert not accelerator._models


def test_scheduler_is_stepped_after_each_optimizer_step(loader):
    model = Mahalanobis(6)
    optimizer = RiemannianAdamW(model.parameters(), lr=0.4)
    scheduler, rates = LinearLR(optimizer, 0.25, total_iters=3), record_rates(optimizer)
    with pytest.raises(ValueError, match="scheduler="):
        train(model, LMNNLoss(), loader, optimizer=optimizer)
    with pytest.raises(ValueError, match="optimizer="):
        train(model, LMNNLoss(), loader, scheduler=scheduler)
    train(model, LMNNLoss(), loader, epochs=3, optimizer=optimizer, scheduler=scheduler)
    assert rates == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.4, 0.4])


def test_warmup_precedes_the_cosine_schedule(loader):
    model = Mahalanobis(6)
    rates = record_rates(optimizer := RiemannianAdamW(model.parameters(), lr=0.3))
    train(model, LMNNLoss(), loader, epochs=2, optimizer=optimizer, warmup_epochs=1)
    assert rates == pytest.approx([0.1, 0.2, 0.3, 0.15])
    assert optimizer.param_groups[0]["lr"] == 0.3


def test_callback_can_lower_the_rate(loader):
    def halve_rate(*_):
        optimizer.param_groups[0]["lr"] /= 2

    model = Mahalanobis(6)
    rates = record_rates(optimizer := RiemannianAdamW(model.parameters(), lr=0.4))
    train(model, LMNNLoss(), loader, epochs=2, optimizer=optimizer, callbacks=[halve_rate])
    assert rates[2] == pytest.approx(0.1)


def test_rerun_after_a_callback_stop_trains_no_further(loader, tmp_path):
    options = {"checkpoint": tmp_path / "checkpoint", "callbacks": [lambda epoch, _: epoch == 2]}
    first, second = (train(Mahalanobis(6), LMNNLoss(), loader, **options) for _ in range(2))
    assert len(first) == 2
    assert second == first


def test_resumed_run_repeats_python_randomness_and_the_loaders_generator(blobs, tmp_path):
    class Jitter(nn.Module):
        def forward(self, x):
            return x + random.random() * x.flip(1)

    def interrupt(epoch, _):
        if epoch == 2:
            raise KeyboardInterrupt

    def run_training(name, *callbacks):
        torch.manual_seed(0)
        loader = DataLoader(TensorDataset(*blobs), 24, shuffle=True, generator=torch.Generator())
        model, options = nn.Sequential(Jitter(), Mahalanobis(6)), {"checkpoint": tmp_path / name}
        return train(model, LMNNLoss(), loader, epochs=3, callbacks=callbacks, **options)

    with pytest.raises(KeyboardInterrupt):
        run_training("interrupted", interrupt)
    assert_close(run_training("interrupted"), run_training("uninterrupted"), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "section",
    ["", "settings", "states", "fingerprints", "fingerprints dataset", "fingerprints model"],
)
def test_unknown_checkpoint_key_raises(loader, tmp_path, section):
    options = {"epochs": 1, "checkpoint": tmp_path / "checkpoint"}
    train(Mahalanobis(6), LMNNLoss(), loader, **options)
    kind, content = archive.read(options["checkpoint"])
    reduce(dict.get, section.split(), content)["surplus"] = {}
    archive.write(options["checkpoint"], kind, content)
    with pytest.raises(ValueError, match="surplus"):
        train(Mahalanobis(6), LMNNLoss(), loader, **options)
