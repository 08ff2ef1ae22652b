import pickle
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

import torchml
from torchml.datasets import ImageFolder
from torchml.training import ImageModel, extract_features, fine_tune
from torchml.training.images import fine_tuning

OPTIONS = {"batch_size": 16, "epochs": 1, "progress": False}
NO_VALIDATION = np.zeros(48, bool)


@pytest.fixture
def model(backbone, images):
    """On the CPU. `fine_tune` moves it to a GPU if there is one."""
    return ImageModel(
        backbone, torchml.fit_head(extract_features(backbone, images), images.names, 8)
    )


def test_best_candidate_is_selected_with_the_same_rank(model, images):
    history, scores, selected = fine_tune(model, images, **OPTIONS | {"epochs": 2})
    assert (len(history), set(scores)) == (2, {"frozen", "best_epoch", "refitted"})
    assert scores[selected] == max(scores.values())
    assert torchml.embed(model, images)[0].shape == (48, 8)


@pytest.mark.parametrize("exact", [False, True])
def test_only_the_last_stage_changes_and_the_model_stays_plain(model, images, exact, monkeypatch):
    monkeypatch.setattr(fine_tuning, "should_use_bfloat16", lambda *_: True)
    initial_state, training_dtypes = deepcopy(model.backbone.state_dict()), set()
    hook = model.backbone.network.layer4.register_forward_hook(
        lambda _, __, output: training_dtypes.add(output.dtype) if output.requires_grad else None
    )
    fine_tune(model, images, validation=NO_VALIDATION, exact=exact, **OPTIONS)
    hook.remove()
    assert training_dtypes == {torch.float32 if exact else torch.bfloat16}
    state = pickle.loads(pickle.dumps(model)).cpu().backbone.state_dict()
    changed = {name for name, value in state.items() if not value.equal(initial_state[name])}
    assert changed == {name for name, p in model.backbone.named_parameters() if p.requires_grad}
    assert not any(module.training or "forward" in vars(module) for module in model.modules())


def test_selected_frozen_model_is_refitted_with_the_validation_images(model, images):
    expected_head, features = model.head, extract_features(model.backbone, images)
    model.head = torchml.fit_head(features[:24], images.names[:24], 8)
    assert fine_tune(model, images, lr=1e-9, features=features, **OPTIONS).kept == "frozen"
    # Another device may flip the sign of an axis, which leaves the similarities unchanged.
    embeddings, expected = model.head.cpu()(features), expected_head(features)
    assert_close(embeddings @ embeddings.T, expected @ expected.T, rtol=0, atol=1e-3)


def test_matches_within_a_group_are_not_scored(model, tmp_path):
    """Each image has a near-duplicate and the labels are arbitrary, so only that one is easy."""
    rng = np.random.default_rng(0)
    for index in range(24):
        (directory := tmp_path / str(index % 6)).mkdir(exist_ok=True)
        pixels = rng.integers(20, 230, (4, 4, 3)).repeat(8, 0).repeat(8, 1)
        for version in range(2):
            noisy_pixels = pixels + rng.integers(-9, 9, pixels.shape)
            Image.fromarray(noisy_pixels.astype("uint8")).save(directory / f"{index}_{version}.png")
    images = ImageFolder.scan(tmp_path, model.preprocess)
    options = {"validation": images.labels < 3, **OPTIONS}
    grouped = fine_tune(deepcopy(model), images, groups=np.arange(48) // 2, **options).scores
    # If each class is one group, the groups are ignored.
    ungrouped = fine_tune(model, images, groups=images.labels, **options).scores
    assert all(grouped[name] < ungrouped[name] - 0.05 for name in ungrouped)


def test_resuming_after_the_last_epoch_refits_on_that_epoch(model, images, tmp_path, monkeypatch):
    weights = []

    def record_weights(backbone, images, **options):
        weights.append(parameters_to_vector(p.contiguous() for p in backbone.parameters()).detach())
        return extract_features(backbone, images, **options)

    monkeypatch.setattr(fine_tuning, "extract_features", record_weights)
    for _ in range(2):
        fine_tune(deepcopy(model), images, lr=0.01, checkpoint=tmp_path / "state", **OPTIONS)
    frozen, last, _, resumed = weights
    assert last.equal(resumed)
    assert not last.equal(frozen)


@pytest.mark.parametrize("validation", [np.arange(48) // 24, np.arange(12), np.ones(47, bool)])
def test_validation_must_be_a_boolean_mask(model, images, validation):
    with pytest.raises(ValueError, match="boolean mask of the 48 images"):
        fine_tune(model, images, validation=validation, **OPTIONS)


def test_unlabeled_images_are_not_trained_on(model, images):
    images, batches = replace(images, classes=["-100", *images.classes[1:]], augment=True), []
    loss = torchml.nn.LMNNLoss()
    loss.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[1].tolist()))
    fine_tune(model, images, loss=loss, validation=NO_VALIDATION.tolist(), **OPTIONS)
    assert len(set(np.concatenate(batches))) == len(images.classes) - 1


def test_score_describes_the_last_epoch_without_keep_best(model, images, monkeypatch):
    history = [{"map_at_r": 1.0}, {"map_at_r": 0.0}]

    def validate_once(model, loss, loader, validation, **options):
        validation(model)
        return history

    monkeypatch.setattr(fine_tuning, "train", validate_once)
    assert fine_tune(model, images, keep_best=False, **OPTIONS).scores["best_epoch"] == 0
