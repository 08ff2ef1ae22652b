from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import timm
import torch
import torchvision
from torch.nn.functional import adaptive_avg_pool2d, layer_norm, normalize
from torch.testing import assert_close

import torchml
from torchml.head.feature_blocks import infer_feature_blocks
from torchml.io.migrations import migrate_content
from torchml.io.modules import deserialize_module, serialize_module
from torchml.training import Backbone
from torchml.training.backbone.pooling import pool_feature_map


def assert_first_stage_equals(backbone, images, feature_map):
    expected = torch.cat(pool_feature_map(feature_map), 1)
    assert_close(backbone(images)[:, : expected.shape[1]], expected, atol=1e-4, rtol=0)


def test_pooling_matches_torch():
    feature_map = torch.rand(2, 5, 12, 6)
    expected = [adaptive_avg_pool2d(feature_map, size).movedim(1, 3) for size in (1, (4, 1), 3)]
    expected.insert(1, feature_map.pow(3).mean((2, 3)).pow(1 / 3))
    expected = [normalize(block.flatten(1)) for block in expected]
    assert_close(pool_feature_map(feature_map.movedim(1, 3)), expected)


@pytest.mark.parametrize("legacy_stages", [False, True])
@pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet", "test_vit"])
def test_all_features_are_16_blocks_ending_in_the_network_output(name, legacy_stages, tmp_path):
    backbone = Backbone(name, False, [96, 64], "all", legacy_stages=legacy_stages)
    images = torch.randn(20, 3, 96, 64)
    features = backbone(images)
    assert features.shape == (20, backbone.width)
    assert len(backbone.feature_blocks) == 16
    assert tuple(infer_feature_blocks(normalize(features))) == backbone.feature_blocks
    expected = normalize(backbone.network(images))
    assert_close(features[:, -backbone.last_width :], expected, atol=1e-4, rtol=0)
    torchml.save(backbone, tmp_path / "backbone")
    assert_close(torchml.load(tmp_path / "backbone")(images), features)


def test_multi_branch_transformer_has_stages():
    backbone = Backbone("coat_tiny", False, 64, "all")
    assert len(backbone.feature_blocks) == 16


def test_last_features_are_one_block():
    backbone = Backbone("test_resnet", False, 32)
    assert backbone.feature_blocks == (backbone.width,)


def test_register_tokens_are_not_read_as_patches(monkeypatch):
    # With 5 prefix tokens, the 13 tokens of a 4 × 2 grid could also fill a 5 × 2 grid.
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, reg_tokens=4))
    backbone, images = Backbone("test_vit", False, (64, 32), "all"), torch.randn(2, 3, 64, 32)
    network = backbone.network
    tokens = network.blocks[0](network._pos_embed(network.patch_embed(images)))
    patches = layer_norm(tokens[:, 5:], (64,)).unflatten(1, (4, 2))
    assert_first_stage_equals(backbone, images, patches)


def test_timm_swin_with_as_many_channels_as_pixels_per_side(monkeypatch):
    options = {"embed_dim": 24, "depths": (1, 1, 1, 1), "window_size": 3}
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, **options))
    backbone = Backbone("swin_tiny_patch4_window7_224", False, 96, "all")
    images = torch.randn(2, 3, 96, 96)
    feature_map = backbone.network.layers[0](backbone.network.patch_embed(images))
    assert feature_map.shape == (2, 24, 24, 24)
    assert_first_stage_equals(backbone, images, feature_map)


def test_torchvision_swin_with_as_many_channels_as_pixels_per_side(monkeypatch):
    network = torchvision.models.SwinTransformer([4, 4], 16, [1] * 4, [1] * 4, [4, 4])
    monkeypatch.setattr(torchvision.models, "get_model", lambda name: network)
    backbone, images = Backbone("torchvision/swin_t", False, 64, "all"), torch.randn(2, 3, 64, 64)
    assert_first_stage_equals(backbone, images, network.features[:2](images))


def test_format_2_backbone_keeps_its_feature_maps():
    backbone = Backbone("test_efficientnet", False, 64, "all", legacy_stages=True)
    assert backbone.width != Backbone("test_efficientnet", False, 64, "all").width
    content, images = serialize_module(backbone), torch.randn(2, 3, 64, 64)
    del content["layout"]["arguments"]["legacy_stages"]
    assert_close(
        deserialize_module(migrate_content("module", content, 2))(images), backbone(images)
    )


@pytest.mark.parametrize("legacy_stages", [False, True])
def test_backbone_is_thread_safe(legacy_stages, tiny_weights):
    backbone = Backbone("test_resnet", tiny_weights, 32, "all", legacy_stages=legacy_stages)
    batches = torch.rand(8, 2, 3, 32, 32)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(backbone, batches)), list(map(backbone, batches)))
