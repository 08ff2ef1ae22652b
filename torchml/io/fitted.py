"""Serialize a fitted estimator or a `TableModel` as the fields of its schema.

An estimator's "training_rows" entry says where its training data is: "included" in its fields,
"left out", or in the separate file with the given checksum.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from torchml import estimators
from torchml.datasets import Columns, Targets
from torchml.io.schemas import COLUMNS, ESTIMATORS, PREDICTOR, TARGETS, Field, require_fields
from torchml.label_noise import ClassPredictor
from torchml.storage import archive


def serialize_model(model: Any, samples_path: Path | None) -> tuple[str, dict[str, Any]]:
    """Return the file's kind and content. Any training data goes to `samples_path`, if set."""
    if not isinstance(model, estimators.TableModel):
        return "estimator", _serialize_estimator(model, samples_path)
    estimator = model.estimator and _serialize_estimator(model.estimator, samples_path)
    targets = {"targets": asdict(model.targets)} if model.targets else {}
    return "table", {"columns": asdict(model.columns), "estimator": estimator} | targets


def deserialize_model(kind: str, content: Any, samples_path: Path, training_data: Any) -> Any:
    """Invert `serialize_model`. `training_data` is the content of `samples_path`, or None."""
    if kind == "estimator":
        return _deserialize_estimator(content, samples_path, training_data)
    require_fields("the table model", content, ["columns", "estimator"], ["targets"])
    require_fields("the columns", content["columns"], COLUMNS)
    if estimator := content["estimator"]:
        estimator = _deserialize_estimator(estimator, samples_path, training_data)
    if targets := content.get("targets"):
        require_fields("the targets", targets, TARGETS)
        targets = Targets(**targets)
    return estimators.TableModel(Columns(**content["columns"]), estimator, targets)


def _serialize_estimator(estimator: Any, samples_path: Path | None) -> dict[str, Any]:
    name = type(estimator).__name__
    if name not in ESTIMATORS or type(estimator) is not getattr(estimators, name):
        raise TypeError(f"{name} is not one of torchml's estimators or modules")
    if not hasattr(estimator, "n_features_in_"):
        raise ValueError(f"this {name} is not fitted, so there is nothing to save")
    if samples_path:
        estimator.get_metric()  # After `partial_fit`, solving needs the training data.
    schema, state = ESTIMATORS[name], vars(estimator)
    known = {field.attribute for field in schema.values()} | {"_unloaded_attributes_"}
    if unknown := [key for key in state if key.endswith("_") and key not in known]:
        raise TypeError(f"{name}.{unknown[0]} has no field in the file, so it would be lost")
    keys = [key for key, field in schema.items() if field.attribute in state]
    fields = {key: _serialize_field(state[schema[key].attribute], schema[key]) for key in keys}
    location = "left out" if "_unloaded_attributes_" in state else "included"
    if samples_path and (training_data := {k: fields.pop(k) for k in keys if schema[k].per_sample}):
        location = archive.write_in_place(samples_path, "training_rows", training_data)
    parameters = _get_parameters(estimator)
    return {"class": name, "parameters": parameters, "fields": fields, "training_rows": location}


def _deserialize_estimator(content: Any, samples_path: Path, training_data: Any) -> Any:
    require_fields("the estimator", content, ["class", "parameters", "fields", "training_rows"])
    name, fields = content["class"], content["fields"] | (training_data or {})
    if name not in ESTIMATORS:
        raise ValueError(f"this torchml has no estimator {name!r}")
    schema, estimator = ESTIMATORS[name], getattr(estimators, name)()
    require_fields(name, content["parameters"], _get_parameters(estimator))
    estimator.set_params(**content["parameters"])
    if not training_data and content["training_rows"] != "included":
        unloaded = [field.attribute for field in schema.values() if field.per_sample]
        estimator._unloaded_attributes_ = dict.fromkeys(unloaded, str(samples_path))
        schema = {key: field for key, field in schema.items() if not field.per_sample}
    required = [key for key, field in schema.items() if not field.optional]
    if "moments" in fields and "components" not in fields:  # `partial_fit` has not solved yet.
        required = ["n_features", "stream_labels"]
    require_fields(name, fields, required, schema)
    axis_sizes = {"features": fields["n_features"]}
    for key, value in fields.items():
        value = _deserialize_field(key, value, schema[key], axis_sizes)
        setattr(estimator, schema[key].attribute, value)
    return estimator


def _get_parameters(estimator: Any) -> dict[str, Any]:
    """The device is excluded, since the machine that loads the file may not have it."""
    return {key: value for key, value in estimator.get_params(False).items() if key != "device"}


def _serialize_field(value: Any, field: Field) -> Any:
    if isinstance(value, ClassPredictor):
        return value.state_dict()
    if field.record_shapes is None:
        return value
    return [dict(zip(field.record_shapes, record, strict=True)) for record in value]


def _deserialize_field(key: str, value: Any, field: Field, axis_sizes: dict[str, int]) -> Any:
    if key == "predictor":
        _require_shapes(key, value, PREDICTOR, axis_sizes)
        return ClassPredictor.from_state_dict(value)
    if field.shape is not None:
        _require_shapes("", {key: value}, {key: field.shape}, axis_sizes)
    if field.record_shapes is None:
        return value
    for record in value:  # The records share only the feature axis.
        _require_shapes(key, record, field.record_shapes, {"features": axis_sizes["features"]})
    return [tuple(record[name] for name in field.record_shapes) for record in value]


def _require_shapes(key: str, record: Any, shapes: dict[str, str], sizes: dict[str, int]) -> None:
    """Compare each value's shape with the axis `sizes`, and add the sizes of new axes to them."""
    require_fields(key, record, shapes)
    for name, value in record.items():
        actual = (len(value),) if isinstance(value, list) else tuple(np.shape(value))
        axes, path = shapes[name].split(), f"{key}.{name}".lstrip(".")
        if len(actual) != len(axes) or actual != tuple(map(sizes.setdefault, axes, actual)):
            expected = ", ".join(str(sizes.get(axis, axis)) for axis in axes)
            raise ValueError(f"the field {path!r} has shape {actual}, not ({expected})")
