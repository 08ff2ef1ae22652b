"""Create a timm or torchvision network without its classifier, and load its weights."""

import re
from collections import OrderedDict
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torchvision import models

from torchml.datasets import Preprocessing
from torchml.storage import archive

_TORCHVISION_PREFIX = "torchvision/"
_ALIASES = {f"dinov2_{s}": f"vit_{s}_patch14_dinov2.lvd142m" for s in ("small", "base", "large")}
_ALIASES["dinov2"] = _ALIASES["dinov2_small"]
# DINOv2's default of 518 pixels takes seven times as long as this size, which its authors also use.
_DINOV2_IMAGE_SIZE = 224, 224

ImageSize = tuple[int, int] | None
# A network and its default preprocessing.
ZooModel = tuple[nn.Module, Preprocessing]


def create_network(name: str, weights: Path | bool, image_size: ImageSize) -> ZooModel:
    """Return the network and its default preprocessing.

    Args:
        name, weights: As in `Backbone`.
        image_size: (height, width), for timm models that are constructed for a fixed input size.
    """
    if isinstance(weights, Path) and not weights.is_file():
        raise FileNotFoundError(f"the weights file {weights} does not exist")
    is_torchvision = name.startswith(_TORCHVISION_PREFIX)
    model_name = name.removeprefix(_TORCHVISION_PREFIX).removeprefix("timm/")
    model_name = _ALIASES.get(model_name, model_name)
    architecture, separator, tag = model_name.partition(".")
    architectures = models.list_models(models) if is_torchvision else timm.list_models()
    if architecture not in architectures:
        matches = get_close_matches(architecture, architectures, 1)
        hint = f". Did you mean {matches[0]}?" if matches else ""
        raise ValueError(f"there is no backbone named {name!r}{hint}")
    if is_torchvision:
        tags = [member.name for member in models.get_model_weights(architecture)]
    else:
        tags = [entry.partition(".")[2] for entry in timm.list_pretrained(f"{architecture}.*")]
    if separator and tag not in tags:
        raise ValueError(f"{name} has an unknown tag. {architecture} has {', '.join(tags)}")
    # Both libraries raise many exception types for a failed download or a mismatched file.
    try:
        if is_torchvision:
            network, preprocessing = _create_torchvision_network(architecture, tag, weights)
        else:
            network, preprocessing = _create_timm_network(model_name, weights, image_size)
    except Exception as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        if isinstance(weights, Path):
            raise ValueError(f"{weights} does not hold weights for {name}: {cause}") from error
        raise OSError(f"{name} could not be fetched ({cause}). Pass a weights file") from error
    return network.to(memory_format=torch.channels_last), preprocessing


def _create_timm_network(name: str, weights: Path | bool, image_size: ImageSize) -> ZooModel:
    options: dict[str, Any] = {}
    if is_downsized := not image_size and "dinov2" in name:
        image_size = _DINOV2_IMAGE_SIZE
    if image_size and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        options["img_size"] = image_size
    network: Any = timm.create_model(name, pretrained=weights is True, num_classes=0, **options)
    if isinstance(weights, Path) and weights.suffix == ".npz":
        timm.models.load_checkpoint(network, str(weights))
    elif isinstance(weights, Path):
        # A model family's filter renames older keys and resizes position embeddings.
        state = _read_state_dict(weights)
        family = import_module(timm.models.model_entrypoint(name).__module__)
        for module in (family, import_module(type(network).__module__)):
            if hasattr(module, "checkpoint_filter_fn"):
                state = module.checkpoint_filter_fn(state, network)
                break
        # num_classes=0 can remove more layers than pretrained_cfg["classifier"] names.
        with torch.device("meta"):
            classifier = timm.create_model(name, num_classes=1000, **options)
        _load_state_dict(network, state, optional_keys=classifier.state_dict())
    config = timm.data.resolve_model_data_config(network)
    if is_downsized:
        config["input_size"] = 3, *_DINOV2_IMAGE_SIZE
    return network, Preprocessing(**config)


def _create_torchvision_network(architecture: str, tag: str, weights: Path | bool) -> ZooModel:
    published = models.get_model_weights(architecture)[tag or "DEFAULT"]
    transform = published.transforms()
    (crop_size,), (resize_size,) = transform.crop_size, transform.resize_size
    options: dict[str, Any] = {"image_size": crop_size} if architecture.startswith("vit") else {}
    if architecture in ("googlenet", "inception_v3"):
        options = {"transform_input": True, "init_weights": False}
    if weights is True:
        # torchvision unpickles without restriction, so the download must pass weights_only first.
        published.get_state_dict(check_hash=True, weights_only=True)
        options["weights"] = published
    network = models.get_model(architecture, **options)
    classifier_keys = list(network.state_dict())
    for name in {"aux1", "aux2", "AuxLogits"} & dict(network.named_children()).keys():
        setattr(network, name, None)  # An auxiliary classifier.
    layers = network.named_modules()
    paths = [path for path, layer in layers if isinstance(layer, nn.Linear | nn.Conv2d)]
    network.set_submodule(paths[-1], nn.Identity())
    if isinstance(weights, Path):
        _load_state_dict(network, _read_state_dict(weights), optional_keys=classifier_keys)
    size, interpolation = (3, crop_size, crop_size), transform.interpolation.value
    mean, std = tuple(transform.mean), tuple(transform.std)
    crop_pct = crop_size / (resize_size + 0.5)  # The 0.5 keeps the resize from rounding down.
    return network, Preprocessing(size, interpolation, mean, std, crop_pct, "center")


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    """Read a state dict file, or the network's entries in a model that torchml saved."""
    if path.suffix == ".safetensors" and archive.is_archive(path):
        state = archive.read(path)[1]["state"]
    else:
        state = timm.models.load_state_dict(str(path), weights_only=True)
    # Some keys of VOLO start with "network." too, but not all of them.
    if all(key.startswith(("backbone.network.", "network.", "head.")) for key in state):
        items = (item for item in state.items() if not item[0].startswith("head."))
        state = {key.partition("network.")[2]: value for key, value in items}
    # The published DenseNet files have "norm.1" for the module "norm1".
    dense_layer = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])")
    return {dense_layer.sub(r"\1\2", key): value for key, value in state.items()}


def _load_state_dict(network: Any, state: dict[str, Tensor], optional_keys: Iterable[str]) -> None:
    """Load `state` strictly, except for those of `optional_keys` that `network` does not have.

    timm's loader is not strict once the classifier is removed, so it would accept any file.
    """
    current_state = network.state_dict()
    removed_keys = set(optional_keys) - current_state.keys()
    filtered: Any = OrderedDict(item for item in state.items() if item[0] not in removed_keys)
    # MNASNet requires its version. Batch norms get none, so that num_batches_tracked is optional.
    filtered._metadata = {"": current_state._metadata[""]}
    network.load_state_dict(filtered)
