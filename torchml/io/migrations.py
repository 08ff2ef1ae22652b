"""Convert the content of an older file to the current schemas.

The keys here are those in the files, so they never follow a rename in the code.
"""

from typing import Any

from torchml.storage.migrations import migrate_v1_predictor

# Version 1 used attribute names as keys. One that is not listed loses its trailing underscore.
_V1_FIELD_KEYS = {
    "n_features_in_": "n_features",
    "feature_names_in_": "feature_names",
    "_sklearn_output_config": "output_config",
    "_labels_": "stream_labels",
    "_moments_": "moments",
    "_root_": "scatter_factor",
    "_floor_": "scatter_floor",
    "_matrices_": "class_scatters",
    "_layout_": "layout",
    "_voters_": "galleries",
    "_factors_": "task_components",
    "_norms_": "component_norms",
    "_suggested_": "suggested_classes",
}
# Version 1 stored these fields as lists of tuples. The values name the tuple members.
_V1_RECORD_KEYS = {
    "moments": ("size", "mean", "factor", "sample"),
    "class_scatters": ("classes", "base", "factor"),
    "galleries": ("rows", "indices", "classes", "labels"),
}


def migrate_content(kind: str, content: dict[str, Any], version: int) -> dict[str, Any]:
    """Convert the `content` of a file in format `version` to the current format."""
    if version < 2 and kind == "estimator":
        content = _migrate_v1_estimator(content)
    if version < 2 and kind == "table":
        estimator = content["best"] and _migrate_v1_estimator(content["best"])
        content = {"columns": content["columns"], "estimator": estimator}
    if version < 3 and kind == "table":
        content = content | {"columns": content["columns"] | {"case_sensitive": False}}
    if version < 3 and kind == "gallery":
        content = content | {"classes": None}
    if version < 3 and kind == "module":
        content = content | {"layout": _migrate_layout(content["layout"], version)}
    return content


def _migrate_layout(layout: dict[str, Any], version: int) -> dict[str, Any]:
    if layout["class"] != "Backbone":
        children = {key: _migrate_layout(child, version) for key, child in layout["parts"].items()}
        return layout | {"parts": children}
    # Before version 3, a `Backbone` located its feature maps by tensor shapes, and ICC profiles
    # were ignored.
    arguments = layout["arguments"] | {"legacy_stages": True}
    preprocess = layout["preprocess"] | {"apply_icc": False}
    if version == 1:
        arguments["features"], preprocess = "last", preprocess | {"white": None}
        if "dinov2" in arguments["name"]:  # Its default image size was larger.
            arguments["image_size"] = preprocess["input_size"][1]
    return layout | {"arguments": arguments, "preprocess": preprocess}


def _migrate_v1_estimator(content: dict[str, Any]) -> dict[str, Any]:
    fitted = dict(content["fitted"])
    if content["class"] == "RGMLClassifier":
        fitted |= {"conclusive_": fitted["noise_rate_"] > 0}
        fitted["predictor_"] = migrate_v1_predictor(fitted)
    fields = {_V1_FIELD_KEYS.get(key, key.removesuffix("_")): fitted[key] for key in fitted}
    for key in fields.keys() & _V1_RECORD_KEYS.keys():
        fields[key] = [dict(zip(_V1_RECORD_KEYS[key], item, strict=True)) for item in fields[key]]
    parameters = {key: value for key, value in content["parameters"].items() if key != "device"}
    header = {"class": content["class"], "parameters": parameters}
    return header | {"fields": fields, "training_rows": "included"}
