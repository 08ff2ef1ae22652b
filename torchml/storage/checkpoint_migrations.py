"""Migrations for training checkpoints. The strings are keys in files, not names in the code."""

from typing import Any

# The keys of versions 1 and 2, and their names since version 3.
_SETTINGS = {"updates": "steps_per_epoch", "further rates": "other_group_lrs"}
_STATES = {"schedule": "scheduler", "label numbers": "label_encoder"}
_FINGERPRINTS = {
    "other data": "dataset",
    "other validation data": "validation dataset",
    **{f"another {name}": name for name in ("model", "loss", "miner", "gallery")},
}
_FIELDS = {"number of rows": "length", "choice of rows": "sampler indices", "parts": "submodules"}


def migrate_checkpoint(content: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the content of a checkpoint of this format `version` under the current keys."""
    if version >= 3:
        return content
    content = _rename_keys(content, {"plan": "settings"})
    fingerprints = _rename_keys(content.get("fingerprints", {}), _FINGERPRINTS)
    for name, fields in fingerprints.items():
        nested = {k: k.replace("inner parts", "inner submodules") for k in fields if "inner" in k}
        fingerprints[name] = _rename_keys(fields, _FIELDS | nested)
    return content | {
        "settings": _rename_keys(content["settings"], _SETTINGS),
        "states": _rename_keys(content["states"], _STATES),
        "fingerprints": fingerprints,
        "stopped": False,
    }


def _rename_keys(mapping: dict[str, Any], renamed: dict[str, str]) -> dict[str, Any]:
    return {renamed.get(key, key): value for key, value in mapping.items()}
