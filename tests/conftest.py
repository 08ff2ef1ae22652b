import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from hypothesis import HealthCheck, settings
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_wine
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import torchml.manifolds

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def pytest_xdist_setupnodes():
    """The workers inherit this, so that their threads do not oversubscribe the cores."""
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def vehicle(repository):
    path = repository.parent / "shared/data/vehicle.csv"
    if not path.exists():
        pytest.skip("needs vehicle.csv")
    table = np.genfromtxt(path, delimiter=",", names=True, dtype=None, encoding="utf-8")
    features = np.stack([table[name] for name in table.dtype.names if name != "label"], axis=1)
    labels = np.unique(table["label"], return_inverse=True)[1]
    return torch.tensor(features, dtype=torch.float32), torch.tensor(labels)


@pytest.fixture(scope="session")
def random_spd():
    def sample_spd(*shape, dtype=torch.float64):
        root = torch.randn(*shape, 2 * shape[-1], dtype=dtype)
        return root @ root.mT / (2 * shape[-1]) + 0.1 * torch.eye(shape[-1], dtype=dtype)

    return sample_spd


@pytest.fixture(scope="session")
def fit():
    """Take full-batch steps, and return the loss before each."""

    def run_steps(model, loss, x, y, count=30, lr=1e-2, optimizer=None):
        parameters = [*model.parameters(), *loss.parameters()]
        optimizer = optimizer or torchml.optim.RiemannianAdamW(parameters, lr=lr)
        losses = []
        for _ in range(count):
            optimizer.zero_grad()
            value = loss(model(x), y)
            value.backward()
            optimizer.step()
            losses.append(value.item())
        return losses

    return run_steps


@pytest.fixture
def blobs():
    """Four classes that differ in two of six features. The other four are noise."""
    labels = torch.arange(48) % 4
    x = torch.randn(48, 6) * torch.tensor([0.2, 0.2, 1, 1, 1, 1])
    x[:, 0] += labels % 2
    x[:, 1] += labels // 2
    return x, labels


@pytest.fixture(scope="session")
def wine():
    return load_wine(return_X_y=True)


@pytest.fixture(scope="session")
def clusters():
    """Samples overlapping Gaussian classes with different covariances and feature scales."""

    def sample_clusters(sizes=(30, 25, 20), width=5, seed=0, apart=1.5):
        rng = np.random.default_rng(seed)
        classes = [
            rng.normal(size=(size, width)) * rng.uniform(0.5, 1.5, width)
            + apart * rng.normal(size=width)
            for size in sizes
        ]
        mixing = np.eye(width) + rng.normal(size=(width, width)) / (2 * width**0.5)
        order = rng.permutation(sum(sizes))
        features = np.vstack(classes) @ mixing * rng.uniform(0.3, 3, width)
        return features[order], np.repeat(np.arange(len(sizes)), sizes)[order]

    return sample_clusters


@pytest.fixture(scope="session")
def knn_error():
    """Computes an estimator's cross-validated 3-NN error, or for None the Euclidean one."""

    def compute_error(estimator, x, y):
        pipeline = make_pipeline(estimator, KNeighborsClassifier(3))
        folds = StratifiedKFold(3, shuffle=True, random_state=0)
        return 1 - cross_val_score(pipeline, x, y, cv=folds, error_score="raise").mean()

    return compute_error


@pytest.fixture(scope="session")
def planted():
    """Six tasks, each a function of one or two of four hidden bits, among 26 noise dimensions.

    Returns the features, a label column per task, the bits' directions, and each task's bit mask.
    """

    def sample_tasks(count=600, seed=0):
        rng = np.random.default_rng(seed)
        task_bits = np.array(
            [[1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 1], [1, 0, 0, 1], [1, 0, 0, 0], [0, 0, 1, 0]]
        )
        bits = rng.integers(2, size=(count, 4))
        hidden = np.c_[
            4 * bits + 0.7 * rng.normal(size=(count, 4)), 2 * rng.normal(size=(count, 26))
        ]
        rotation = np.linalg.qr(rng.normal(size=(30, 30)))[0]
        labels = np.stack([bits[:, mask > 0] @ 2 ** np.arange(mask.sum()) for mask in task_bits], 1)
        return hidden @ rotation, labels, rotation[:4], task_bits > 0

    return sample_tasks


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Six classes of eight images. Each class has stripes at one angle, in varying tints."""
    root, rng = tmp_path_factory.mktemp("data") / "photos", np.random.default_rng(0)
    y, x = np.mgrid[:40, :48]
    for class_index, name in enumerate(["=sum", "b$_$", "c", "d", "e", "f"]):
        (root / name).mkdir(parents=True)
        angle = np.pi * class_index / 6
        for index in range(8):
            wave = np.sin(0.6 * (y * np.sin(angle) + x * np.cos(angle)))[..., None]
            # Images with the same tint would be duplicates.
            tint = rng.uniform(120, 123, 3) + 10 * (index >> np.arange(3) & 1)
            pixels = tint + 100 * wave + rng.normal(0, 5, (40, 48, 3))
            Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(root / name / f"{index}.png")
    return root


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    """Random weights for timm's smallest ResNet, so that no test needs a download."""
    path = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet", zero_init_last=False).state_dict(), path)
    return path
