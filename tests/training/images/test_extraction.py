import shutil
from dataclasses import replace
from hashlib import sha256

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import torchml
from torchml.datasets import ImageFolder
from torchml.training import Backbone, extract_features
from torchml.training.images import extraction


@pytest.fixture
def count_computed(backbone, tmp_path):
    """Extract through a cache, check the features, and return how many were computed."""
    batch_sizes = []
    backbone.register_forward_hook(lambda _, __, output: batch_sizes.append(len(output)))

    def extract_and_count(images):
        expected = extract_features(backbone, images)
        batch_sizes.clear()
        assert_close(extract_features(backbone, images, tmp_path / "cache"), expected)
        return sum(batch_sizes)

    return extract_and_count


@pytest.mark.parametrize("min_images", [1, 256])
def test_exact_features_equal_the_backbone_outputs(
    tiny_weights, images, min_images, device, monkeypatch
):
    monkeypatch.setattr(extraction, "_MIN_IMAGES_TO_OPTIMIZE", min_images)
    monkeypatch.delattr(extraction, "compute_file_digest")  # Without a cache, no file is hashed.
    backbone = Backbone("test_resnet", tiny_weights, 32, "all").to(device)
    features = extract_features(backbone, images, exact=True)
    assert_close(features, torchml.embed(backbone, images)[0], rtol=1e-4, atol=1e-4)


def test_bfloat16_features_are_close_and_cached_separately(
    tiny_weights, images, device, tmp_path, monkeypatch
):
    monkeypatch.setattr(extraction, "_MIN_IMAGES_TO_OPTIMIZE", 1)
    monkeypatch.setattr(extraction, "should_use_bfloat16", lambda *_: True)
    backbone = Backbone("test_resnet", tiny_weights, 32, "all").to(device)
    images = images.subset(range(8))
    approximate = extract_features(backbone, images, tmp_path)
    exact = extract_features(backbone, images, tmp_path, exact=True)
    assert 1e-4 < (approximate - exact).norm() / exact.norm() < 0.03


def test_cache_recomputes_only_what_changed(backbone, images, count_computed, tmp_path):
    root = shutil.copytree(images.root, tmp_path / "photos")
    images = ImageFolder.scan(root, backbone.preprocess).subset(range(10))
    shutil.copy(root / images.files[0], root / images.files[1])
    assert [count_computed(images), count_computed(images)] == [9, 0]
    assert len(list(tmp_path.glob("cache/*/*"))) == 1
    Image.new("RGB", (40, 30), "red").save(root / images.files[5])
    assert count_computed(images) == 1
    preprocessing = replace(backbone.preprocess, interpolation="nearest")
    assert count_computed(replace(images, preprocessing=preprocessing)) == 9
    preprocessing = replace(backbone.preprocess, apply_icc=False)
    assert count_computed(replace(images, preprocessing=preprocessing)) == 9
    next(backbone.parameters()).data[0] += 0.1
    assert count_computed(images) == 9
    with torch.autocast("cpu", torch.bfloat16):
        assert count_computed(images) == 9


@pytest.mark.parametrize(
    ("corrupt", "expected_count"),
    [
        pytest.param(lambda data: data[:-41], 1, id="truncated"),
        pytest.param(lambda data: data[:40] + bytes([data[40] ^ 1]) + data[41:], 1, id="bit flip"),
        pytest.param(lambda data: b"", 6, id="empty"),
        pytest.param(lambda data: b"no features", 6, id="garbage"),
    ],
)
def test_corrupt_records_are_recomputed(images, count_computed, corrupt, expected_count, tmp_path):
    count_computed(images := images.subset(range(6)))
    (shard,) = tmp_path.glob("cache/*/*")
    shard.write_bytes(corrupt(shard.read_bytes()))
    assert [count_computed(images), count_computed(images)] == [expected_count, 0]


def test_shard_from_other_weights_is_ignored(backbone, images, count_computed, tmp_path):
    count_computed(images.subset(range(6)))
    (foreign_shard,) = tmp_path.glob("cache/*/*")
    next(backbone.parameters()).data[0] += 0.1
    count_computed(images.subset([0]))
    (directory,) = set(tmp_path.glob("cache/*")) - {foreign_shard.parent}
    shutil.copy(foreign_shard, directory)
    assert count_computed(images.subset(range(6))) == 5


def test_cache_may_be_deleted_during_an_extraction(backbone, images, tmp_path):
    expected, cache = extract_features(backbone, images), tmp_path / "cache"
    backbone.register_forward_hook(lambda *_: shutil.rmtree(cache, ignore_errors=True))
    assert_close(extract_features(backbone, images, cache), expected)


def test_augmented_images_are_rejected(backbone, images):
    with pytest.raises(ValueError, match="augment=False"):
        extract_features(backbone, replace(images, augment=True))


def test_fingerprint_matches_format_1(backbone, images):
    preprocessing = (
        "Preprocessing(input_size=(3, 32, 32), interpolation='bilinear', mean=(0.5, 0.5, 0.5), "
        "std=(0.5, 0.5, 0.5), crop_pct=1.0, crop_mode='squash')"
    )
    settings = f"(1, 'test_resnet', {preprocessing}, {backbone.network!r})".encode()
    weights = b"".join(value.numpy().tobytes() for value in backbone.state_dict().values())
    assert (
        extraction.compute_backbone_fingerprint(backbone, images)
        == sha256(settings + weights).hexdigest()[:32]
    )
