import numpy as np
import pytest
import torch

from torchml import RGMLClassifier
from torchml.datasets.tables.classic import add_label_noise
from torchml.label_noise import audit


def make_fine_grained_classes(seed):
    """Generate 40 overlapping classes. In 8 pairs, both classes have the same two modes."""
    rng, y = np.random.default_rng(seed), np.arange(800) % 40
    modes = np.where((y < 16) & (rng.random(800) < 0.35), y ^ 1, y)
    return rng.normal(size=(800, 20)) + 0.5 * rng.normal(size=(40, 20))[modes], y


@pytest.mark.parametrize("seed", range(2))
def test_confusable_classes_are_not_label_noise(seed):
    x, y = make_fine_grained_classes(seed)
    assert np.mean(RGMLClassifier().fit(x, y).label_confidence_ < 0.5) < 0.02


def test_label_noise_is_detected_among_confusable_classes():
    x, y = make_fine_grained_classes(0)
    y_noisy = add_label_noise(y, 0.2, 0)
    is_reported, is_wrong = RGMLClassifier().fit(x, y_noisy).label_confidence_ < 0.5, y_noisy != y
    assert is_reported.sum() > 10
    assert is_wrong[is_reported].mean() > 0.8


def test_one_noisy_class_is_detected_among_many_separated_classes():
    rng, y = np.random.default_rng(0), np.arange(1200) % 12
    x = rng.normal(size=(1200, 12)) + 6 * np.eye(12)[y]
    y_noisy = np.where((y == 0) & (np.arange(1200) < 240), 1, y)
    assert (RGMLClassifier().fit(x, y_noisy).suggested_labels_ == y).all()


def test_flips_between_many_overlapping_classes_are_detected():
    rng, y = np.random.default_rng(0), np.arange(900) % 20
    x = rng.normal(size=(900, 20)) + 3.5 * np.eye(20)[y]
    y_noisy = np.where(rng.random(900) < 0.25, (y + 1) % 20, y)
    is_reported, is_wrong = RGMLClassifier().fit(x, y_noisy).label_confidence_ < 0.5, y_noisy != y
    assert is_reported[is_wrong].mean() > 0.85
    assert is_wrong[is_reported].mean() > 0.85


def test_sharded_audit_detects_label_noise_in_every_shard(clusters, monkeypatch):
    monkeypatch.setattr(audit, "_AUDIT_SHARD_SIZE", 300)
    x, y = clusters((450, 450, 8), 5, 0, 8)
    is_wrong = (np.arange(len(y)) % 15 == 0) & (y < 2)
    model = RGMLClassifier().fit(x, y ^ is_wrong)
    assert len(list(audit._iterate_shards(torch.tensor(y), 0))) == 3
    assert (model.suggested_labels_ == y).mean() > 0.995
    assert model.score(x, y) > 0.995
