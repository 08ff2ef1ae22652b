"""tests/saved holds models in each format. Those files must never be rewritten."""

import json
import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file

import torchml
from torchml import nn
from torchml.datasets import Preprocessing
from torchml.datasets.tables.columns import Columns
from torchml.io import MODEL_FILE, SAMPLES_FILE, save_run, schemas
from torchml.storage import archive
from torchml.training import Backbone, ImageModel, SmallCNN

SAVED_V1 = Path(__file__).parents[1] / "saved/v1"
SAVED_V2 = SAVED_V1.with_name("v2")
LABELS = np.array(["a", "b", "c"] * 8)
FEATURES = np.sin(np.arange(96.0) ** 2).reshape(24, 4) + np.eye(4)[np.arange(24) % 3]
FRAME = pd.DataFrame(FEATURES).add_prefix("x").assign(site=["n", "s"] * 12)


def fit_table_model():
    columns = Columns.chosen(FRAME, [], print)
    fitted = torchml.LMNN().fit(columns.encode(FRAME, print), LABELS)
    return torchml.estimators.TableModel(columns, fitted)


def scale_parameters(layer):
    for parameter in layer.parameters():
        parameter.data *= 1.5
    return layer


# The estimators that format 1 had. The later ones are saved in their own tests.
FORMAT_1_ESTIMATORS = sorted(
    name for name in schemas.ESTIMATORS if (SAVED_V1 / f"{name}.safetensors").exists()
)
MODEL_FACTORIES = {
    **{
        name: lambda name=name: getattr(torchml, name)().fit(FEATURES, LABELS)
        for name in FORMAT_1_ESTIMATORS
    },
    "pairs": lambda: torchml.GMML().fit(np.stack([FEATURES[4:], FEATURES[:-4]], 1), [1, -1] * 10),
    "stream": lambda: torchml.RGML().partial_fit(FEATURES, LABELS),
    "table": fit_table_model,
    "head": lambda: torchml.fit_head(FEATURES, LABELS),
    "narrow_head": lambda: torchml.fit_head(FEATURES, LABELS, 2),
    "SharedSubspace": lambda: scale_parameters(nn.SharedSubspace(4, 2, 3)),
    "MultiTaskMahalanobis": lambda: scale_parameters(nn.MultiTaskMahalanobis(4, 2)),
    "small_cnn": lambda: torch.nn.Sequential(SmallCNN(2), nn.Mahalanobis(2, unit_det=True)),
    "images": lambda: ImageModel(
        Backbone("test_efficientnet", False, 32), nn.MetricHead(nn.LowRankMahalanobis(256, 2))
    ),
}


def compute_outputs(name, model):
    """All that a model of this kind computes, as one vector."""
    if name == "table":
        return model.transform(FRAME[:3]).ravel()
    if isinstance(model, torch.nn.Module):
        inputs = torch.tensor(FEATURES[:3]).float()
        if name == "small_cnn":
            inputs = torch.tensor(FEATURES).float().view(1, 1, 8, 12)
        if name == "images":
            inputs = model.preprocess(Image.fromarray((80 * FEATURES + 90).astype("uint8")))[None]
        return torchml.embed(model, inputs)[0].numpy().ravel()
    outputs = [model.transform(FEATURES[:3]), getattr(model, "class_scatter_", [])]
    outputs += [getattr(model, "threshold_", []), getattr(model, "label_confidence_", [])]
    if hasattr(model, "label_confidence_"):
        outputs += [model.predict_proba(FEATURES[:3] / 3), model.suggested_labels_ == "b"]
    if hasattr(model, "tasks_"):
        outputs += [model.transform(FEATURES[:3], "b"), model.predict(FEATURES) == "b"]
    return np.concatenate([np.ravel(array) for array in outputs]).astype(float)


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_current_and_format_1_files_keep_their_outputs(name, tmp_path):
    model = MODEL_FACTORIES[name]()
    torchml.save(model, tmp_path / "model")
    loaded = torchml.load(tmp_path / "model")
    assert type(loaded) is type(model)
    np.testing.assert_allclose(
        compute_outputs(name, loaded), compute_outputs(name, model), atol=1e-6
    )
    with safe_open(tmp_path / "model", "pt") as file:
        assert not re.search(r'"_\w|\._\w|\w_"', file.metadata()["content"]), "a private name"
    expected = json.loads((SAVED_V1 / "outputs.json").read_text())[name]
    actual = compute_outputs(name, torchml.load(SAVED_V1 / f"{name}.safetensors"))
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "labels",
    [
        np.arange(24, dtype="uint64") % 3 + np.uint64(2**63),
        [10**30 + index % 3 for index in range(24)],
        np.arange(24) % 2 == 0,
        pd.Series(LABELS, dtype="category"),
        np.datetime64("2027-01-01") + (np.arange(24) % 3).astype("timedelta64[D]"),
        LABELS.astype("S"),
    ],
    ids=lambda labels: str(np.asarray(labels).dtype),
)
def test_labels_feature_names_and_parameters_round_trip(labels, tmp_path):
    frame, generator = FRAME.iloc[:, :4], np.random.RandomState(0)
    model = torchml.SharedSubspaceLMNN(2, random_state=generator).fit(frame, labels)
    torchml.save(model, tmp_path / "model")
    loaded = torchml.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(frame), model.predict(frame), strict=True)
    assert (loaded.tasks_, loaded.n_components) == (model.tasks_, 2)
    assert loaded.random_state.rand() == generator.rand()
    with pytest.raises(ValueError, match="feature names"):
        loaded.transform(frame.iloc[:, ::-1])


def test_loaded_layer_trains_on_its_manifold(fit, blobs, tmp_path):
    torchml.save(nn.Mahalanobis(6, unit_det=True, dtype=torch.float64), tmp_path / "layer")
    layer = torchml.load(tmp_path / "layer")
    fit(layer.train(), nn.LMNNLoss(), *blobs, count=5, lr=0.1)
    assert layer.weight.dtype == torch.float64
    assert layer.weight.det().item() == pytest.approx(1)


def test_truncated_newer_or_foreign_file_raises(tmp_path):
    path, content = tmp_path / "model", (SAVED_V1 / "RGML.safetensors").read_bytes()
    for length in (0, 5, 200, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            torchml.load(path)
    torch.save(torch.nn.Linear(2, 2), path)
    with pytest.raises(ValueError, match="not a torchml file"):
        torchml.load(path)
    save_file({"weight": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="not saved by torchml"):
        torchml.load(path)
    with safe_open(SAVED_V1 / "RGML.safetensors", "pt") as file:
        save_file({}, path, file.metadata() | {"format_version": "99"})
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        torchml.load(path)


def test_failed_save_keeps_the_previous_file(tmp_path):
    torchml.save(nn.Mahalanobis(3), path := tmp_path / "model")
    for model, message in [(torch.nn.Linear(2, 2), "state_dict"), (torchml.SCM(), "not fitted")]:
        with pytest.raises((TypeError, ValueError), match=message):
            torchml.save(model, path)
    assert torchml.load(path).in_features == 3
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("file", sorted(SAVED_V2.iterdir()), ids=lambda file: file.stem)
def test_format_2_file_keeps_its_outputs(file):
    expected = json.loads((SAVED_V1 / "outputs.json").read_text())[file.stem]
    actual = compute_outputs(file.stem, torchml.load(file))
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)


def test_repeated_layer_round_trips(tmp_path):
    layer, x = scale_parameters(nn.Mahalanobis(4)), torch.ones(1, 4)
    torchml.save(torch.nn.Sequential(layer, layer), tmp_path / "model")
    torch.testing.assert_close(torchml.load(tmp_path / "model")(x), 1.5 * x)


def test_network_with_versioned_state_dict_loads(tmp_path):
    torchml.save(Backbone("torchvision/mnasnet0_5", False, 32), tmp_path / "model")
    assert torchml.load(tmp_path / "model").width == 1280


def test_schemas_cover_every_field(tmp_path):
    assert set(schemas.ESTIMATORS) == set(torchml.estimators.__all__) & set(torchml.__all__)
    assert tuple(field.name for field in fields(Columns)) == schemas.COLUMNS
    assert tuple(field.name for field in fields(Preprocessing)) == schemas.PREPROCESSING
    assert [field.name for field in fields(torchml.estimators.TableModel)] == [
        "columns",
        "estimator",
        "targets",
    ]
    assert tuple(field.name for field in fields(torchml.datasets.Targets)) == schemas.TARGETS
    model = torchml.SCM().set_output(transform="pandas").fit(FRAME.iloc[:, :4])
    torchml.save(model, tmp_path / "model")
    assert vars(torchml.load(tmp_path / "model")).keys() == vars(model).keys()
    model._mean_ = FEATURES.mean(0)
    with pytest.raises(TypeError, match=r"SCM\._mean_ has no field"):
        torchml.save(model, tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("LMNN", lambda c: c["fields"].pop("alpha"), "lacks the field 'alpha'"),
        ("LMNN", lambda c: c["fields"].update(beta=1), "unknown field 'beta'"),
        ("LMNN", lambda c: c["parameters"].pop("n_neighbors"), "lacks the field 'n_neighbors'"),
        ("LMNN", lambda c: c["fields"].update(n_features=5), r"'components' has shape \(4, 4\)"),
        ("stream", lambda c: c["fields"]["moments"][1].pop("mean"), "lacks the field 'mean'"),
        ("table", lambda c: c["columns"].update(modes=1), "unknown field 'modes'"),
        ("head", lambda c: c["state"].pop("centre"), "lacks the field 'centre'"),
        ("head", lambda c: c["layout"]["parts"]["layer"]["arguments"].clear(), "'in_features'"),
        ("head", lambda c: c["state"]["layer.weight"].neg_(), "positive definite"),
    ],
)
def test_missing_unknown_or_invalid_field_raises(name, edit, message, tmp_path):
    kind, content = archive.read(SAVED_V2 / f"{name}.safetensors")
    edit(content)
    archive.write(tmp_path / "edited", kind, content)
    with pytest.raises(ValueError, match=f"edited.*{message}"):
        torchml.load(tmp_path / "edited")


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("RGML", lambda model: model.class_scatter_),
        ("stream", lambda model: model.partial_fit(FEATURES, LABELS)),
        ("MultiTaskLMNN", lambda model: model.predict(FEATURES)),
        ("SharedSubspaceLMNN", lambda model: model.add_task(FEATURES, LABELS, "new")),
    ],
)
def test_model_without_training_data_transforms_and_names_the_missing_file(name, use, tmp_path):
    model = torchml.load(SAVED_V1 / f"{name}.safetensors")
    save_run(model, tmp_path)
    np.testing.assert_array_equal(
        compute_outputs(name, torchml.load(tmp_path)), compute_outputs(name, model)
    )
    (tmp_path / SAMPLES_FILE).unlink()
    torchml.save(torchml.load(tmp_path), tmp_path / "again")
    for path in (tmp_path, tmp_path / MODEL_FILE, tmp_path / "again"):
        without_data = torchml.load(path)
        with pytest.raises(ValueError, match=f"needs the training rows.*{SAMPLES_FILE}"):
            use(without_data)
        np.testing.assert_array_equal(without_data.transform(FEATURES), model.transform(FEATURES))
    torchml.save(without_data.fit(FEATURES, LABELS), tmp_path / "refitted")
    assert archive.read(tmp_path / "refitted")[1]["training_rows"] == "included"


@pytest.mark.parametrize("name", [*FORMAT_1_ESTIMATORS, "stream"])
def test_model_file_of_a_run_has_no_per_sample_data(name, tmp_path):
    model = torchml.load(SAVED_V1 / f"{name}.safetensors")
    save_run(model, tmp_path)
    np.testing.assert_array_equal(
        compute_outputs(name, torchml.load(tmp_path)), compute_outputs(name, model)
    )
    (tmp_path / SAMPLES_FILE).unlink(missing_ok=True)
    with safe_open(tmp_path / MODEL_FILE, "pt") as file:
        sizes = {size for key in file.keys() for size in file.get_tensor(key).shape}  # noqa: SIM118
    assert max(sizes) < len(FEATURES) / 3  # The size of a class.
    np.testing.assert_array_equal(
        torchml.load(tmp_path).transform(FEATURES), model.transform(FEATURES)
    )


def test_training_data_of_another_model_raises(tmp_path):
    for scale in (1, 2):
        save_run(torchml.RGML().fit(scale * FEATURES, LABELS), tmp_path / str(scale))
    (tmp_path / "2" / SAMPLES_FILE).replace(tmp_path / "1" / SAMPLES_FILE)
    with pytest.raises(
        ValueError, match=f"{SAMPLES_FILE} holds the training rows of another model"
    ):
        torchml.load(tmp_path / "1")
