import numpy as np
import pytest

import torchml
from torchml.training import set_thresholds
from torchml.training.thresholds import calibrate_gallery


@pytest.mark.parametrize("train_class_count", [30, 20])
def test_thresholds_come_from_unseen_classes(train_class_count):
    rng, labels = np.random.default_rng(0), np.arange(600) % 30
    features = rng.normal(size=(30, 8))[labels] + 0.5 * rng.normal(size=(600, 8))

    def refit(mask):
        """A model that moves its training classes far apart."""
        return features + (100 * labels * np.isin(labels, labels[mask]))[:, None]

    train_mask = labels < train_class_count
    gallery = torchml.Gallery((embeddings := refit(train_mask))[train_mask], labels[train_mask])
    threshold = set_thresholds(gallery, embeddings, labels, train_mask, train_mask, refit)
    assert threshold == pytest.approx(torchml.match_threshold(features, labels), rel=0.2)
    assert torchml.match_threshold(embeddings[train_mask], labels[train_mask]) > 20 * threshold


def test_false_rejects_are_bounded_under_an_overfitted_model():
    rng, labels = np.random.default_rng(0), np.arange(900) % 3
    centers, noise = 2 * np.eye(4)[labels], rng.normal(size=(900, 4))

    def refit(mask):
        """A model that moves its training samples toward their class centers."""
        return centers + noise * np.where(mask, 0.3, 1)[:, None]

    train_mask = np.arange(900) < 600
    gallery = torchml.Gallery((embeddings := refit(train_mask))[:600], labels[:600])
    assert gallery.identify(embeddings[600:], "auto").known.mean() < 0.7
    masks = train_mask, train_mask, np.zeros_like(train_mask)
    calibrate_gallery(gallery, embeddings, labels, masks, None, refit, seed=0)
    assert gallery.identify(embeddings[600:], "auto").known.mean() > 0.92
