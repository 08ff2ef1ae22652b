"""Fingerprints that distinguish the model that made a gallery from any other."""

import json
from hashlib import sha256
from typing import Any

import torch

# The attributes of `Preprocessing` that change the embedding of an ordinary image.
_PREPROCESSING_FIELDS = "input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode"


def compute_fingerprints(model: Any) -> tuple[str, str]:
    """Hash a module or a fitted estimator. A string is its own fingerprint.

    Returns:
        The fingerprint of the weights and the input preprocessing, and that of the weights
        alone, which is what galleries of format version 2 store.
    """
    if isinstance(model, str):
        return model, model
    settings: list[Any] = []
    if isinstance(model, torch.nn.Module):
        weights_hash = _hash_arrays(list(model.state_dict().values()))
        for module in model.modules():
            preprocess = vars(module).get("preprocess")
            if hasattr(preprocess, "input_size"):
                settings += [getattr(preprocess, name, None) for name in _PREPROCESSING_FIELDS]
    elif hasattr(model, "components_"):
        weights_hash = _hash_arrays([model.components_])
    elif hasattr(model, "columns") and hasattr(model, "estimator"):  # A `TableModel`.
        estimator = model.estimator
        weights_hash = _hash_arrays([estimator.components_]) if estimator else "unchanged columns"
        settings = [*model.columns.medians, *model.columns.categories.items()]
    else:
        raise TypeError(f"model must be a module, a fitted estimator or a name, not {type(model)}")
    # JSON does not distinguish a list from a tuple, so saving and loading preserves the hash.
    settings_hash = sha256(json.dumps(settings, default=str).encode()).hexdigest()[:8]
    return f"{weights_hash}-{settings_hash}" if settings else weights_hash, weights_hash


def _hash_arrays(arrays: list[Any]) -> str:
    digest = sha256()
    for array in (torch.as_tensor(array) for array in arrays if hasattr(array, "shape")):
        digest.update(array.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
