import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.testing import assert_close

import torchml
from torchml.training import Backbone

IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(250, 333, 3), dtype="uint8"))


def test_timm_weights_and_preprocessing_match_the_library(tiny_weights):
    reference = timm.create_model("test_resnet", checkpoint_path=tiny_weights).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(reference))
    backbone = Backbone("test_resnet", tiny_weights)
    assert_close(backbone.preprocess(IMAGE), transform(IMAGE))
    images = transform(IMAGE)[None]
    expected = reference.forward_head(reference.forward_features(images), pre_logits=True)
    assert_close(backbone.train()(images), expected)


def test_torchvision_weights_and_preprocessing_match_the_library(tmp_path):
    reference = torchvision.models.shufflenet_v2_x0_5(num_classes=7).eval()
    torch.save(reference.state_dict(), tmp_path / "weights.pth")
    backbone = Backbone("torchvision/shufflenet_v2_x0_5", tmp_path / "weights.pth")
    images = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT.transforms()(IMAGE)[None]
    assert_close(backbone.preprocess(IMAGE)[None], images)
    assert_close(reference.fc(backbone(images)), reference(images))


def test_transformer_weights_load_at_another_image_size(tmp_path):
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "vit.pt")
    assert Backbone("test_vit", tmp_path / "vit.pt", 64)(torch.rand(2, 3, 64, 64)).shape == (2, 64)


def test_unfreeze_follows_resnet18_stages():
    backbone = Backbone("resnet18", False, 32)
    for stages, expected in [(0, set()), (1, {"layer4"}), (2, {"layer3", "layer4"})]:
        parameters = backbone.unfreeze(stages).network.named_parameters()
        assert {name[:6] for name, parameter in parameters if parameter.requires_grad} == expected
    assert all(parameter.requires_grad for parameter in backbone.unfreeze(4).parameters())


def test_unknown_name_or_mismatched_weights_raise(tiny_weights, tmp_path):
    with pytest.raises(ValueError, match="Did you mean resnet18"):
        Backbone("resnet_18")
    with pytest.raises(ValueError, match=r"unknown tag.*a1_in1k"):
        Backbone("resnet18.a9")
    with pytest.raises(FileNotFoundError, match="absent"):
        Backbone("resnet18", tmp_path / "absent")
    torch.save(nn.Linear(2, 2), tmp_path / "pickled.pt")
    for name in ("test_efficientnet", "test_vit", "torchvision/squeezenet1_1"):
        for weights in (tiny_weights, tmp_path / "pickled.pt"):
            with pytest.raises(ValueError, match="does not hold weights"):
                Backbone(name, weights)


class FileCreatingPickle:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_weights_never_run_pickled_code(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    # A file in torch's download directory is read instead of a download.
    url = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url
    file, marker = tmp_path / "hub/checkpoints" / url.rpartition("/")[2], tmp_path / "marker"
    file.parent.mkdir(parents=True)
    torch.save({"weight": FileCreatingPickle(marker)}, file)
    name = "torchvision/squeezenet1_1"
    for arguments in [("test_resnet", file), (name, file), (name, True)]:
        with pytest.raises((ValueError, OSError), match=r"(?i)weights.only"):
            Backbone(*arguments)
        assert not marker.exists()
    torch.save(torchvision.models.squeezenet1_1().state_dict(), file)
    assert Backbone(name, image_size=32).width == 512


def test_saved_model_provides_weights_unless_corrupt(tmp_path):
    first, second = (
        Path(__file__).parents[2] / "saved/v1/images.safetensors",
        tmp_path / "2.safetensors",
    )
    model = torchml.load(first)
    torchml.save(model, second)
    for file in (first, second):
        assert_close(Backbone("test_efficientnet", file).state_dict(), model.backbone.state_dict())
    second.write_bytes(second.read_bytes()[:-4] + b"oops")
    with pytest.raises(ValueError, match=r"2\.safetensors is truncated, damaged"):
        Backbone("test_efficientnet", second)


def assert_loads_weights(name, state, reference, path):
    torch.save(state, path)
    actual = Backbone(name, path, 64).network.state_dict()
    assert_close(actual, {key: reference.state_dict()[key] for key in actual})


def test_classifier_with_a_batch_norm_is_removed(tmp_path, monkeypatch):
    create_model = partial(timm.create_model, depth=(1, 1, 1), img_size=64)
    monkeypatch.setattr(timm, "create_model", create_model)
    reference = timm.create_model("levit_128s")
    assert_loads_weights("levit_128s", reference.state_dict(), reference, tmp_path / "levit.pth")


def test_published_densenet_keys_are_renamed(tmp_path, monkeypatch):
    def create_densenet(*args, **kwargs):
        return torchvision.models.DenseNet(4, (1, 1), 8)

    monkeypatch.setattr(torchvision.models, "get_model", create_densenet)
    reference = create_densenet()
    # The published files also predate num_batches_tracked.
    state = {
        re.sub(r"(denselayer1\.(norm|conv))(\d)", r"\1.\3", key): value
        for key, value in reference.state_dict().items()
        if not key.endswith("num_batches_tracked")
    }
    assert "features.denseblock1.denselayer1.norm.1.weight" in state
    assert_loads_weights("torchvision/densenet121", state, reference, tmp_path / "densenet.pth")


def test_versioned_mnasnet_state_dict_loads(tmp_path):
    reference = torchvision.models.mnasnet0_5()
    assert_loads_weights(
        "torchvision/mnasnet0_5", reference.state_dict(), reference, tmp_path / "m.pth"
    )


def test_dinov2_alias_defaults_to_224_pixels(monkeypatch):
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depth=1))
    assert Backbone("dinov2", False).preprocess.input_size == (3, 224, 224)


@pytest.mark.parametrize("arguments", [{"image_size": [3]}, {"image_size": 0}, {"features": "any"}])
def test_invalid_argument_raises(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} must be"):
        Backbone("test_resnet", False, **arguments)
