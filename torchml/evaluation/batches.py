"""Split a loader's batch into inputs and labels, and call a model on the inputs."""

from collections.abc import Callable, Mapping
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor, nn

from torchml.devices.deferred_checks import can_copy_asynchronously
from torchml.private_api.torch_internals import tree_leaves, tree_map_only

# The keys of the labels and of the inputs in a dict batch, in order of precedence.
_LABEL_KEYS = "labels", "label", "targets", "target", "y"
_INPUT_KEYS = "pixel_values", "images", "image", "inputs", "input", "input_tensors", "x"


class KeywordInputs(dict[str, Any]):
    """Inputs that are passed to a model as keyword arguments."""


def split_batch(batch: Any, model: nn.Module) -> tuple[Any, Any]:
    """Return the inputs of `model` in `batch`, and the labels or None. Other fields are dropped."""
    inputs, labels = batch, None
    if isinstance(batch, list | tuple):
        inputs, labels = batch[0], batch[1] if len(batch) > 1 else None
    elif isinstance(batch, Mapping):
        key = next((key for key in _LABEL_KEYS if key in batch), None)
        inputs, labels = {name: batch[name] for name in batch if name != key}, batch.get(key)
    if isinstance(inputs, Mapping):
        inputs = _select_inputs(dict(inputs), model, is_whole_batch=isinstance(batch, Mapping))
    return inputs, labels


def call_model(model: Callable[..., Tensor], inputs: Any) -> Tensor:
    """Call `model` on the `inputs` that `split_batch` returned."""
    return model(**inputs) if isinstance(inputs, KeywordInputs) else model(inputs)


def map_tensors(function: Callable[[Tensor], Tensor], inputs: Any) -> Any:
    """Return the nested `inputs` with `function` applied to each tensor."""
    if isinstance(inputs, KeywordInputs):
        return KeywordInputs(map_tensors(function, dict(inputs)))
    return tree_map_only(Tensor, function, inputs)


def move_tensors(inputs: Any, device: torch.device) -> Any:
    """Move the tensors in `inputs` to `device`, asynchronously if it supports that."""
    return map_tensors(lambda x: x.to(device, non_blocking=can_copy_asynchronously(device)), inputs)


def collect_tensors(inputs: Any) -> list[Tensor]:
    """Return the tensors in the nested `inputs`."""
    leaves = tree_leaves(dict(inputs) if isinstance(inputs, KeywordInputs) else inputs)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _select_inputs(entries: dict[str, Any], model: nn.Module, is_whole_batch: bool) -> Any:
    """Return the entries that `forward` names, or else the single input tensor, or else all."""
    model = getattr(model, "_orig_mod", model)  # A compiled model hides its signature.
    parameters = signature(model.forward).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    required = [p.name for p in named if p.default is Parameter.empty]
    keywords = KeywordInputs({p.name: entries[p.name] for p in named if p.name in entries})
    if keywords and all(name in keywords for name in required):
        return keywords
    tensor_keys = [name for name, value in entries.items() if isinstance(value, Tensor)]
    keys = (*_INPUT_KEYS, *(tensor_keys if len(tensor_keys) == 1 else ())) if is_whole_batch else ()
    return next((entries[key] for key in keys if key in entries), entries)
