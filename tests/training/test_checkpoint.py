import random
import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from torchml import train
from torchml.nn import LMNNLoss, Mahalanobis, MultiTaskLoss, RGMLLoss
from torchml.storage import archive
from torchml.storage.checkpoint_migrations import migrate_checkpoint
from torchml.training.fingerprints import (
    compute_data_fingerprint,
    compute_module_fingerprint,
    find_difference,
)

VERSION_1_PATH = Path(__file__).parents[1] / "saved/v1/checkpoint.safetensors"
Y = torch.arange(48) % 4
X = torch.arange(288.0).square().sin().view(48, 6) + Y[:, None]


class AugmentedDataset(Dataset):
    def __init__(self, noise, x=X, y=Y):
        self.noise, self.x, self.y = noise, x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + self.noise(), self.y[index]


def create_network(activation=nn.Tanh, dim=6):
    return nn.Sequential(nn.Linear(6, dim), activation(), Mahalanobis(dim))


def run_training(path, model=None, loss=None, data=None, **options):
    loader = DataLoader(
        data or TensorDataset(X, Y), 1 if "batch_sampler" in options else 24, **options
    )
    model, loss = model or create_network(), loss or RGMLLoss(4, 6)
    return train(model, loss, loader, epochs=2, lr=0.01, checkpoint=path, progress=False)


def assert_mismatch(path, message, model=None, **changes):
    model = model or create_network()
    before, file = deepcopy(model.state_dict()), path.read_bytes()
    with pytest.raises(ValueError, match=f"{path.name} is from a run with {message}"):
        run_training(path, model, **changes)
    assert_close(model.state_dict(), before, atol=0, rtol=0, check_device=False)
    assert path.read_bytes() == file


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("another dataset.*inputs", {"data": TensorDataset(X + (Y == 3)[:, None], Y)}),
        ("another dataset.*labels", {"data": TensorDataset(X, Y % 3)}),
        ("another dataset.*pairing", {"data": TensorDataset(X, Y.roll(1))}),
        ("another dataset.*48, not 47", {"data": Subset(TensorDataset(X, Y), range(47))}),
        ("another loss.*RGMLLoss, not LMNNLoss", {"loss": LMNNLoss()}),
        ("another loss.*coupling", {"loss": RGMLLoss(4, 6, coupling=0.5)}),
        ("another model.*submodules", {"model": create_network(nn.ReLU)}),
        ("another model.*out_features", {"model": create_network(dim=5)}),
        ("another model.*frozen", {"model": create_network().requires_grad_(False)}),
    ],
)
def test_mismatch_error_names_the_difference(message, change, tmp_path):
    run_training(tmp_path / "c")
    assert_mismatch(tmp_path / "c", message, **change)


@pytest.mark.parametrize(
    "make_options",
    [
        lambda indices: {"sampler": indices},
        lambda indices: {"sampler": torch.tensor(indices)[torch.randperm(24)]},
        lambda indices: {"sampler": SubsetRandomSampler(indices)},
        lambda indices: {"sampler": WeightedRandomSampler([n in indices for n in range(48)], 24)},
        lambda indices: {"batch_sampler": BatchSampler(SubsetRandomSampler(indices), 12, False)},
        lambda indices: {"batch_sampler": [list(indices[:10]), list(indices[10:])]},
    ],
)
def test_other_sampler_indices_raise(make_options, tmp_path):
    history = run_training(tmp_path / "c", **make_options(range(24)))
    assert run_training(tmp_path / "c", **make_options(range(24))) == history
    assert_mismatch(
        tmp_path / "c", "another dataset.*sampler indices", **make_options(range(24, 48))
    )


class DatasetWithTargets(list):
    """Exposes its labels, as torchvision's datasets do."""

    @property
    def targets(self):
        return [label for _, label in self]


@pytest.mark.parametrize(
    "make_dataset",
    [
        lambda y: AugmentedDataset(random.random, y=y),
        lambda y: [{"id": n, "x": X[n], "label": f"class {y[n]}"} for n in range(48)],
        lambda y: TensorDataset(X, y, torch.arange(48)),
        lambda y: Subset(DatasetWithTargets(zip(X, y.tolist(), strict=True)), range(48)),
        lambda y: DatasetWithTargets(zip(X, map(str, y.tolist()), strict=True)),
    ],
)
def test_two_swapped_labels_raise(make_dataset, tmp_path):
    swapped = Y.clone()
    swapped[[1, 4]] = Y[[4, 1]]  # Neither is among the samples whose inputs are compared.
    history = run_training(tmp_path / "c", data=make_dataset(Y))
    assert run_training(tmp_path / "c", data=make_dataset(Y)) == history
    assert_mismatch(tmp_path / "c", "another dataset.*labels", data=make_dataset(swapped))


def test_stored_labels_avoid_a_pass_over_the_dataset():
    reads = []
    data = AugmentedDataset(lambda: reads.append(1) or 0, X.repeat(9, 1), Y.repeat(9))
    data.labels = data.y
    assert len(compute_data_fingerprint(data)["labels"]) == len(data) > len(reads)


def test_other_frozen_weights_raise(tmp_path):
    run_training(tmp_path / "c", create_network().requires_grad_(False))
    assert_mismatch(tmp_path / "c", "another model.*frozen", create_network().requires_grad_(False))


def test_fingerprint_includes_loss_inside_multi_task_loss():
    one, other = (compute_module_fingerprint(MultiTaskLoss(LMNNLoss(k))) for k in (1, 2))
    assert find_difference(one, other).endswith("inner n_neighbors (1, not 2)")


def test_reordered_and_rounded_samples_match(tmp_path):
    order = torch.randperm(48)
    history = run_training(tmp_path / "c")
    assert run_training(tmp_path / "c", data=TensorDataset(X[order] + 1e-7, Y[order])) == history


@pytest.mark.parametrize(
    "noise", [lambda: torch.rand(()), random.random, np.random.rand, np.random.default_rng().random]
)
def test_augmented_dataset_matches_unless_labels_differ(noise, tmp_path):
    path = tmp_path / "c"
    history = run_training(path, data=AugmentedDataset(noise))
    assert run_training(path, data=AugmentedDataset(noise), shuffle=True) == history
    assert_mismatch(path, "another dataset", data=AugmentedDataset(noise, y=Y % 3))


def test_fingerprint_detects_inputs_under_augmentation_and_preserves_random_state():
    def sample_noise():
        return torch.rand(()).item() + random.random() + np.random.rand()

    def call_seeded(function):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        return function(), sample_noise()

    (one, next_noise), (other, _) = (
        call_seeded(lambda x=x: compute_data_fingerprint(AugmentedDataset(sample_noise, x)))
        for x in (X, -X)
    )
    assert next_noise == call_seeded(list)[1]
    assert find_difference(one, other).endswith("its inputs")


def test_version_1_checkpoint_resumes(tmp_path):
    # Written by `run_training` with its defaults, and stopped in the second epoch.
    (first,) = archive.read(VERSION_1_PATH)[1]["history"]
    history = run_training(shutil.copy(VERSION_1_PATH, tmp_path / "c"))
    assert history[0] == first
    assert history[1]["loss"] == pytest.approx(2.9127, rel=1e-3)


@pytest.mark.parametrize("change", [{"model": create_network(dim=5)}, {"loss": LMNNLoss()}])
def test_mismatched_version_1_checkpoint_changes_nothing(change, tmp_path):
    assert_mismatch(shutil.copy(VERSION_1_PATH, tmp_path / "c"), "another model or loss", **change)


def test_version_2_fingerprints_still_detect_another_dataset(tmp_path):
    path = shutil.copy(VERSION_1_PATH.parents[1] / "v2_objects/checkpoint.safetensors", tmp_path)
    data, options = TensorDataset(-X, Y), {"epochs": 3, "lr": 0.01, "keep_best": True}
    with pytest.raises(ValueError, match="another dataset: the difference is in its inputs"):
        train(
            create_network(), RGMLLoss(4, 6), DataLoader(data, 24), data, checkpoint=path, **options
        )


def test_migration_renames_nested_fields_and_keeps_unknown_keys():
    fingerprints = {"another loss": {"inner parts": ["LMNNLoss"], "surplus": 1}}
    content = {"plan": {}, "states": {}, "fingerprints": fingerprints}
    expected = {"loss": {"inner submodules": ["LMNNLoss"], "surplus": 1}}
    assert migrate_checkpoint(content, 2)["fingerprints"] == expected
