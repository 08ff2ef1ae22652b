from copy import deepcopy
from math import nan

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.tracking import GeneralTracker
from pytorch_metric_learning.miners import BatchHardMiner
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from torchml import embed, retrieval_scores, train
from torchml.datasets import ClassBalancedSampler
from torchml.nn import LMNNLoss, Mahalanobis, MetricHead, RGMLLoss
from torchml.optim import RiemannianAdamW
from torchml.training import validate


def test_trains_model_and_loss_and_reports_each_epoch(blobs, capsys):
    model, loss, data = Mahalanobis(6), RGMLLoss(4, 6), TensorDataset(*blobs)
    history = train(model, loss, DataLoader(data, 24), data, epochs=20, lr=0.1)
    assert len(history) == 20
    assert history[-1]["loss"] < history[0]["loss"]
    assert history[-1]["map_at_r"] > history[0]["map_at_r"] + 0.3
    assert (loss.class_scatter.cpu() != torch.eye(6)).any()
    assert not model.training
    assert "map_at_r=" in capsys.readouterr().err


def test_validation_searches_gallery(blobs):
    model, loader = Mahalanobis(6), DataLoader(TensorDataset(*blobs), 24)
    queries, gallery = (TensorDataset(*(tensor[start::3] for tensor in blobs)) for start in (0, 1))
    history = train(model, LMNNLoss(), loader, queries, gallery=gallery, epochs=1)
    expected = retrieval_scores(*embed(model, queries), *embed(model, gallery))
    assert history[0].items() >= expected.items()
    assert validate(model, queries, gallery).items() >= expected.items()
    assert validate(model, queries)["map_at_r"] != expected["map_at_r"]
    with pytest.raises(ValueError, match="gallery has no labels"):
        validate(model, queries, TensorDataset(blobs[0]))
    with pytest.raises(ValueError, match="gallery needs validation"):
        train(model, LMNNLoss(), loader, gallery=gallery)


def test_gradient_accumulation_equals_one_step(blobs):
    once, twice = Mahalanobis(6), Mahalanobis(6)
    for model, repeats in ((once, 1), (twice, 2)):
        loader = DataLoader(TensorDataset(*(torch.cat([tensor] * repeats) for tensor in blobs)), 48)
        accelerator = Accelerator(gradient_accumulation_steps=repeats)
        train(model, LMNNLoss(), loader, epochs=3, lr=0.1, accelerator=accelerator, progress=False)
    assert_close(once.weight, twice.weight)


def test_invalid_input_raises(blobs):
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*blobs, strict=True)

    with pytest.raises(TypeError, match="must be a DataLoader"):
        train(Mahalanobis(6), LMNNLoss(), TensorDataset(*blobs))
    with pytest.raises(ValueError, match="0 epochs"):
        train(Mahalanobis(6), LMNNLoss(), DataLoader(TensorDataset(*blobs)), epochs=0)
    with pytest.raises(TypeError, match="give the dataset a __len__"):
        train(Mahalanobis(6), LMNNLoss(), DataLoader(Stream()))
    with pytest.raises(ValueError, match="is a directory"):
        train(Mahalanobis(6), LMNNLoss(), DataLoader(TensorDataset(*blobs), 48), checkpoint=".")


def test_second_call_samples_new_batches(blobs):
    sampler = ClassBalancedSampler(blobs[1], 16)
    loader = DataLoader(TensorDataset(*blobs), batch_sampler=sampler)
    first, second = (train(Mahalanobis(6), LMNNLoss(), loader, epochs=2) for _ in range(2))
    assert sampler.epoch == 4
    assert first != second


def test_batches_without_positives_warn(blobs):
    loader = DataLoader(TensorDataset(blobs[0], torch.arange(48)), 16)
    with pytest.warns(UserWarning, match="nothing was learned"):
        train(Mahalanobis(6), LMNNLoss(), loader, epochs=1)


@pytest.mark.parametrize("balanced", [True, False])
def test_interrupted_run_resumes_from_checkpoint(balanced, blobs, tmp_path):
    def run_training(name, calls=None, epochs=4):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Dropout(0.2), Mahalanobis(6))
        if calls:
            model.register_forward_hook(lambda *_: calls.pop())
        order = {"batch_sampler": ClassBalancedSampler(blobs[1], 16)}
        order = order if balanced else {"batch_size": 16, "shuffle": True}
        loader, path = DataLoader(TensorDataset(*blobs), **order), tmp_path / name
        return train(model, RGMLLoss(4, 6), loader, epochs=epochs, lr=0.1, checkpoint=path)

    with pytest.raises(IndexError):
        run_training("interrupted", [None] * 7)
    calls = [None] * 6
    assert run_training("interrupted", calls) == run_training("uninterrupted")
    assert not calls
    with pytest.raises(ValueError, match="epochs=4, not 5"):
        run_training("interrupted", epochs=5)


@pytest.mark.parametrize("best", [0, 1, 3])
def test_best_state_survives_interruption(best, blobs, tmp_path):
    class LabelLeakingNorm(nn.BatchNorm1d):
        """Leaks the labels after `best` epochs of one batch, and at no other time."""

        def forward(self, x):
            if self.training:
                steps.pop()
            reveal = self.num_batches_tracked == best and not self.training
            return super().forward(x) + 100 * reveal * blobs[1][:, None]

    def run_training():
        model = nn.Sequential(LabelLeakingNorm(6), Mahalanobis(6))
        data, options = TensorDataset(*blobs), {"keep_best": True, "checkpoint": tmp_path / "c"}
        history = train(model, LMNNLoss(), DataLoader(data, 48), data, epochs=4, **options)
        return model, history

    steps = [None] * 2
    with pytest.raises(IndexError):
        run_training()
    steps = [None] * 2
    model, history = run_training()
    assert len(history) == 4
    assert model[0].num_batches_tracked == best
    assert model[1].weight.equal(torch.eye(6)) == (best == 0)


@pytest.mark.parametrize(
    ("validation", "message"),
    [
        (TensorDataset(torch.rand(8, 6)), "label"),
        (TensorDataset(torch.rand(8, 6), torch.arange(8)), "label"),
        (TensorDataset(torch.rand(8, 5), torch.arange(8) // 2), "in_features=6"),
        (None, "keep_best needs validation"),
    ],
)
def test_invalid_validation_data_raises_before_first_step(validation, message, blobs):
    model, loader = Mahalanobis(6), DataLoader(TensorDataset(*blobs), 24)
    with pytest.raises(ValueError, match=message):
        train(model, LMNNLoss(), loader, validation, keep_best=validation is None)
    assert model.weight.equal(torch.eye(6))


def test_frozen_modules_are_unchanged(blobs):
    def create_block():
        return nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout())

    frozen = create_block().requires_grad_(False)
    head = MetricHead(Mahalanobis(6)).requires_grad_(False)
    frozen[0].weight.grad = torch.ones(6, 6)
    norm, dropout, loaded = nn.BatchNorm1d(6).eval(), nn.Dropout().eval(), create_block().eval()
    model = nn.Sequential(frozen, head, norm, dropout, loaded, MetricHead(Mahalanobis(6)).eval())
    before, modes = deepcopy(model[:2].state_dict()), []
    for module in frozen[2], dropout, loaded[2]:
        module.register_forward_hook(lambda module, *_: modes.append(module.training))
    train(model, LMNNLoss(), DataLoader(TensorDataset(*blobs), 48), epochs=2)
    assert_close(model[:2].state_dict(), before, atol=0, rtol=0)
    assert modes == [False, False, True] * 2
    assert norm.num_batches_tracked == 0
    assert loaded[1].num_batches_tracked == model[-1].batches_seen == 2


def test_model_in_evaluation_mode_trains(blobs):
    model = nn.Sequential(nn.BatchNorm1d(6), Mahalanobis(6))
    for _ in range(2):
        train(model, LMNNLoss(), DataLoader(TensorDataset(*blobs), 48), epochs=1)
    assert model[0].num_batches_tracked == 2


@pytest.fixture
def scaler_accelerator():
    accelerator = Accelerator(cpu=not torch.accelerator.is_available())
    accelerator.scaler = torch.amp.GradScaler(accelerator.device.type, 2.0)
    return accelerator


def test_grad_scaler_does_not_warn(scaler_accelerator, blobs):
    model, loader = Mahalanobis(6), DataLoader(TensorDataset(*blobs), 24)
    train(model, LMNNLoss(), loader, epochs=1, accelerator=scaler_accelerator)
    assert not model.weight.cpu().equal(torch.eye(6))


def test_nan_input_is_not_treated_as_overflow(scaler_accelerator, blobs):
    loader = DataLoader(TensorDataset(blobs[0].index_fill(0, torch.tensor(30), nan), blobs[1]), 24)
    with pytest.raises(ValueError, match="inputs contain NaN"):
        train(
            nn.Linear(6, 4), nn.CrossEntropyLoss(), loader, epochs=1, accelerator=scaler_accelerator
        )


def train_and_get_weights(samples, model=None, loss=None, **options):
    torch.manual_seed(0)
    model = model or Mahalanobis(6)
    loader = DataLoader(samples, 16)
    history = train(model, loss or LMNNLoss(), loader, samples, epochs=2, progress=False, **options)
    return [p.detach() for p in model.parameters()], history


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Mahalanobis(6)

    def forward(self, values, mask=None):
        return self.layer(values * mask)


@pytest.mark.parametrize(
    ("make_sample", "model"),
    [
        (lambda x, y: (x, y, "a.png", 7), None),
        (lambda x, y: (x, "abcd"[y]), None),
        (lambda x, y: {"id": 7, "image": x, "label": y}, None),
        (lambda x, y: {"path": "a.png", "features": x, "labels": "abcd"[y]}, None),
        (lambda x, y: {"values": 2 * x, "mask": x * 0 + 0.5, "id": 7, "target": y}, Masked),
        (lambda x, y: ({"values": 2 * x, "mask": x * 0 + 0.5}, y), Masked),
    ],
)
@pytest.mark.parametrize("slice_size", [None, 5])
def test_batch_formats_train_identically(make_sample, model, slice_size, blobs):
    samples = [make_sample(x, y) for x, y in zip(*blobs, strict=True)]
    actual = train_and_get_weights(
        samples, model and model(), RGMLLoss(4, 6), slice_size=slice_size
    )
    assert_close(
        actual, train_and_get_weights(TensorDataset(*blobs), loss=RGMLLoss(4, 6)), atol=1e-5, rtol=0
    )


def test_text_label_indices_persist_across_calls_and_checkpoints(blobs, tmp_path):
    samples = [(x, "dcba"[y]) for x, y in zip(*blobs, strict=True)]
    samples.sort(key=lambda sample: sample[1], reverse=True)
    first, resumed, path = RGMLLoss(4, 6), RGMLLoss(4, 6), tmp_path / "c"
    train_and_get_weights(samples, loss=first, checkpoint=path, callbacks=[lambda *_: True])
    label_indices = dict(first.label_numbers)
    train_and_get_weights(samples[::-1], loss=first)
    backward = DataLoader(samples, 16, sampler=range(47, -1, -1))
    train(Mahalanobis(6), resumed, backward, epochs=2, checkpoint=path)
    assert first.label_numbers == resumed.label_numbers == label_indices
    assert label_indices != {"a": 0, "b": 1, "c": 2, "d": 3}


def test_miner_and_custom_optimizer_match_manual_loop(blobs):
    model, miner = nn.Linear(6, 4), BatchHardMiner()
    reference = deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train_and_get_weights(TensorDataset(*blobs), model, miner=miner, optimizer=optimizer)
    reference_optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(reference_optimizer, 6)
    for x, y in [*DataLoader(TensorDataset(*blobs), 16)] * 2:
        reference_optimizer.zero_grad()
        LMNNLoss()(z := reference(x), y, miner(z, y)).backward()
        reference_optimizer.step()
        schedule.step()
    assert_close(model.cpu().weight, reference.weight)
    assert optimizer.param_groups[0]["lr"] == 0.1


def test_backbone_lr_applies_only_to_backbone(blobs):
    model = nn.Sequential(nn.Linear(6, 6), MetricHead(Mahalanobis(6)))
    before = [p.clone() for p in model.parameters()]
    after, _ = train_and_get_weights(TensorDataset(*blobs), model, backbone_lr=0)
    assert [a.cpu().equal(b) for a, b in zip(after, before, strict=True)] == [True, True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda model: {"optimizer": torch.optim.Adam(model.parameters())}, "off its manifold"),
        (lambda model: {"optimizer": RiemannianAdamW(Masked().parameters())}, "none of this"),
        (lambda model: {"optimizer": RiemannianAdamW(model.parameters()), "lr": 1}, "beside it"),
        (
            lambda model: {"optimizer": RiemannianAdamW([model.weight]), "loss": RGMLLoss(4, 6)},
            "loss.parameters",
        ),
        (lambda model: {"backbone_lr": 1e-4}, "both a backbone and"),
        (lambda model: {"slice_size": 0}, "slice_size must be"),
        (lambda model: {"patience": 0}, "patience must be"),
    ],
)
def test_invalid_options_raise(options, message, blobs):
    model = Mahalanobis(6)
    with pytest.raises(ValueError, match=message):
        train_and_get_weights(TensorDataset(*blobs), model, **options(model))


def test_early_stopping_and_callback_stop(blobs, tmp_path):
    data, calls = TensorDataset(*blobs), []

    def count_epochs(**options):
        loader = DataLoader(data, 48)
        return len(train(Mahalanobis(6), LMNNLoss(), loader, data, epochs=6, **options))

    assert count_epochs(lr=0.1, patience=2) == 6
    assert [count_epochs(lr=0, patience=2, checkpoint=tmp_path / "c") for _ in range(2)] == [3, 3]
    assert count_epochs(callbacks=[lambda n, _: n == 2, lambda *call: calls.append(call)]) == 2
    assert [(number, "map_at_r" in record) for number, record in calls] == [(1, True), (2, True)]


def test_trackers_log_each_step_and_epoch(blobs):
    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "list", False, None

        def store_init_configuration(self, values):
            assert type(values["lr"]) is float  # TensorBoard takes no NumPy numbers.

        def log(self, values, step):
            assert {type(value) for value in values.values()} == {float}
            logged.append((step, values))

        def finish(self):
            logged.append("closed")

    logged = []
    options = {"lr": np.float32(0.01), "callbacks": [lambda _, r: r.update(custom=np.float32(1))]}
    accelerator = Accelerator(log_with=Tracker())
    _, history = train_and_get_weights(TensorDataset(*blobs), accelerator=accelerator, **options)
    assert logged.pop() == "closed"
    assert [step for step, _ in logged] == [1, 2, 3, 3, 4, 5, 6, 6]
    assert logged[-1][1]["epoch/map_at_r"] == history[-1]["map_at_r"]
    assert sum(values["loss"] for _, values in logged[:3]) / 3 == pytest.approx(history[0]["loss"])


def test_nan_input_corrupts_no_parameter(blobs):
    model = nn.Sequential(nn.Linear(6, 6), MetricHead(Mahalanobis(6)))
    before, x = deepcopy(model.state_dict()), blobs[0].index_fill(0, torch.tensor(3), nan)
    with pytest.raises(ValueError, match=r"NaN.*1 of 48 "):
        train(model, LMNNLoss(), DataLoader(TensorDataset(x, blobs[1]), 48))
    assert_close(model.cpu().state_dict(), before)


@pytest.mark.parametrize(
    ("result", "epoch_count"),
    [(x, 2) for x in (17, "path", torch.ones(2), torch.tensor(False))]
    + [(x, 1) for x in (True, torch.tensor(True), np.True_)],
)
def test_only_true_from_callback_stops_training(result, epoch_count, blobs):
    loader, callbacks = DataLoader(TensorDataset(*blobs), 48), [lambda *_: result]
    history = train(Mahalanobis(6), LMNNLoss(), loader, epochs=2, callbacks=callbacks)
    assert len(history) == epoch_count


def test_second_input_is_not_treated_as_embeddings(blobs):
    pairs = DataLoader(TensorDataset(blobs[0], blobs[0] + 0.1), 24)
    with pytest.raises(ValueError, match="second element must be labels"):
        train(Mahalanobis(6), LMNNLoss(), pairs, progress=False)


def test_nan_input_leaves_batch_norm_finite(blobs):
    model, (x, y) = nn.Sequential(nn.BatchNorm1d(6), Mahalanobis(6)), blobs
    x[40] = nan
    with pytest.raises(ValueError, match="NaN"):
        train(model, LMNNLoss(), DataLoader(TensorDataset(x, y), 24), progress=False)
    assert model.cpu().eval()(x[:40]).isfinite().all()


def test_class_memory_is_kept_only_for_the_same_dataset_and_model(blobs):
    def run_training(loss, dataset, model):
        model.reset_parameters()
        return train(model, loss, DataLoader(dataset, 4), epochs=1, progress=False)

    first, second = TensorDataset(*blobs), TensorDataset(blobs[0], 3 - blobs[1])
    loss, model = LMNNLoss(), Mahalanobis(6)
    assert run_training(loss, first, model) != run_training(loss, first, model)
    expected = run_training(LMNNLoss(), second, model)
    assert (
        run_training(loss, second, model) == expected == run_training(loss, second, Mahalanobis(6))
    )


def test_validation_function_runs_in_evaluation_mode(blobs):
    model = nn.Sequential(nn.BatchNorm1d(6), Mahalanobis(6))
    loader = DataLoader(TensorDataset(*blobs), 48)
    with pytest.raises(ValueError, match=r"'map_at_r'.*only \['accuracy'\]"):
        train(model, LMNNLoss(), loader, lambda _: {"accuracy": 1}, patience=1)
    with pytest.raises(TypeError, match="dict of scores"):
        train(model, LMNNLoss(), loader, lambda _: 0.5)
    assert model[0].training
    history = train(
        model, LMNNLoss(), loader, lambda m: {"sum": m(blobs[0].to(m[1].weight)).sum()}, epochs=2
    )
    assert model[0].num_batches_tracked == 2
    assert type(history[0]["sum"]) is float


@pytest.mark.parametrize(
    ("scores", "epochs", "best_epoch"), [([nan] * 3, 2, 0), ([nan, nan, 1, 0], 3, 2)]
)
def test_nan_score_is_the_worst(scores, epochs, best_epoch, blobs):
    model, remaining = nn.Sequential(nn.BatchNorm1d(6), Mahalanobis(6)), iter(scores)
    loader, options = DataLoader(TensorDataset(*blobs), 48), {"keep_best": True, "patience": 1}
    history = train(model, LMNNLoss(), loader, lambda _: {"map_at_r": next(remaining)}, **options)
    assert (len(history), model[0].num_batches_tracked) == (epochs, best_epoch)


def test_lazy_batch_norm_trains(blobs):
    model = nn.Sequential(nn.LazyBatchNorm1d(), Mahalanobis(6))
    train(model, LMNNLoss(), DataLoader(TensorDataset(*blobs), 48), epochs=1)
    assert model[0].running_mean.any()
