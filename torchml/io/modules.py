"""Serialize a module as its layout, which rebuilds it, and its state dict."""

from collections import OrderedDict
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import nn

from torchml.io.schemas import LAYERS, NETWORKS, PREPROCESSING, require_fields

_CONSTRUCTOR_ARGUMENTS = LAYERS | NETWORKS


def serialize_module(module: nn.Module) -> dict[str, Any]:
    """Return the content of a file of the kind "module"."""
    return {"layout": _describe_layout(module), "state": dict(module.state_dict())}


def deserialize_module(content: dict[str, Any]) -> nn.Module:
    """Invert `serialize_module`. The module is in evaluation mode."""
    require_fields("the module", content, ["layout", "state"])
    # Initializing the weights must not advance the caller's random generator.
    with torch.random.fork_rng(devices=[]):
        module: Any = _build_module(content["layout"])
    # A module's own state dict carries its layers' versions, which some networks need to load.
    state_dict = module.state_dict()
    optional_keys = [key.removesuffix("weight") + "rotation" for key in state_dict]
    require_fields("the state", content["state"], state_dict, optional_keys)
    state_dict.update(content["state"])
    module.load_state_dict(state_dict, assign=True)
    return module.eval().to(memory_format=torch.channels_last)


def _describe_layout(module: Any) -> dict[str, Any]:
    name = type(module).__name__
    if type(module) is nn.Sequential:
        children = module._modules  # `named_children` skips a repeated layer.
        return {"class": name, "parts": {key: _describe_layout(children[key]) for key in children}}
    if name not in _CONSTRUCTOR_ARGUMENTS or type(module) is not _get_module_class(name):
        raise TypeError(f"{name} is not a layer or network of torchml. Save its state_dict()")
    layout: dict[str, Any] = {"class": name, "parts": {}, "arguments": {}}
    for key in _CONSTRUCTOR_ARGUMENTS[name]:
        if isinstance(value := getattr(module, key), nn.Module):
            layout["parts"][key] = _describe_layout(value)
        else:
            layout["arguments"][key] = value
    if name == "Backbone":
        layout["preprocess"] = {key: getattr(module.preprocess, key) for key in PREPROCESSING}
    return layout


def _build_module(layout: dict[str, Any]) -> nn.Module:
    name = layout["class"]
    children = {key: _build_module(child) for key, child in layout["parts"].items()}
    if name == "Sequential":
        return nn.Sequential(OrderedDict(children))
    if name not in _CONSTRUCTOR_ARGUMENTS:
        raise ValueError(f"this torchml has no module {name!r}")
    module_class, arguments = _get_module_class(name), layout["arguments"] | children
    require_fields(name, arguments, _CONSTRUCTOR_ARGUMENTS[name])
    if name != "Backbone":
        return module_class(**arguments)
    backbone = module_class(**arguments, weights=False)
    # The model zoo's default preprocessing may have changed since the file was saved.
    require_fields("the preprocessing", layout["preprocess"], PREPROCESSING)
    backbone.preprocess = replace(backbone.preprocess, **layout["preprocess"])
    return backbone


def _get_module_class(name: str) -> Any:
    return getattr(import_module("torchml.nn" if name in LAYERS else "torchml.training"), name)
