import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import torchml
from torchml import nn
from torchml.datasets import Columns
from torchml.estimators import TableModel
from torchml.training import Backbone, ImageModel


def run_exported_model(path, inputs):
    if path.suffix == ".pt2":
        return torch.export.load(path).module()(inputs)
    return torch.tensor(onnxruntime.InferenceSession(path).run(None, {"input": inputs.numpy()})[0])


@pytest.mark.parametrize(
    ("estimator", "values", "dtype"),
    [
        (None, 1.7e9 + np.arange(12.0), "float64"),
        (None, 48.85 + 1e-6 * np.arange(12.0), "float64"),
        (torchml.SCM, 1.7e9 + np.arange(12.0), "float64"),
        (torchml.SCM, 48.85 + 1e-6 * np.arange(12.0), "float64"),
        (torchml.SCM, np.arange(12.0), "float32"),
    ],
)
def test_table_export_preserves_distances(estimator, values, dtype, tmp_path):
    table = pd.DataFrame({"size": np.r_[np.nan, values[1:]], "kind": [*"abb"] * 4})
    columns = Columns.chosen(table, [], print)
    model = TableModel(columns, estimator and estimator().fit(columns.encode(table, print)))
    description = torchml.export(model, path := tmp_path / "table.pt2")
    assert description["input"]["dtype"] == dtype
    cells = [
        table[entry["column"]] == entry["equals"] if "equals" in entry else table[entry["column"]]
        for entry in description["preprocessing"]["columns"]
    ]
    actual = run_exported_model(path, torch.tensor(np.array(cells, dtype).T))
    expected = torch.tensor(model.transform(table, print))
    assert_close(torch.pdist(actual.double()), torch.pdist(expected), atol=0, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_module_export_keeps_its_dtype(dtype, suffix, tmp_path):
    layers = torch.nn.Linear(6, 6), nn.Mahalanobis(6), nn.MetricHead(nn.SubspaceMahalanobis(6, 2))
    model, inputs = torch.nn.Sequential(*layers).to(dtype).eval(), torch.randn(3, 6, dtype=dtype)
    torchml.export(model, path := tmp_path / f"model{suffix}", inputs)
    tolerance = 1e-2 if dtype == torch.float16 else 1e-12
    assert_close(run_exported_model(path, inputs), model(inputs), atol=tolerance, rtol=0)


@pytest.mark.parametrize(("task", "suffix"), [(None, ".onnx"), (1, ".pt2"), ("each", ".pt2")])
def test_multi_task_layer_exports_from_an_array_example(task, suffix, tmp_path):
    class Network(torch.nn.Sequential):
        def forward(self, features):
            return self[0](features, (features[:, 0] > 0).long() if task == "each" else task)

    factors = torch.randn(4, 6, 12)
    metrics = factors @ factors.mT
    model = Network(nn.MultiTaskMahalanobis.from_metrics(metrics[0], metrics[1:])).eval()
    inputs = torch.randn(5, 6)
    torchml.export(model, path := tmp_path / f"model{suffix}", inputs.numpy())
    assert_close(run_exported_model(path, inputs), model(inputs))


def test_half_precision_image_model_needs_no_example(tmp_path):
    backbone = Backbone("test_resnet", False, 32)
    head = nn.MetricHead(nn.LowRankMahalanobis(backbone.width, 4))
    model, images = ImageModel(backbone, head).half().eval(), torch.rand(3, 3, 32, 32).half()
    description = torchml.export(model, path := tmp_path / "model.pt2")
    assert description["input"]["dtype"] == "float16"
    assert_close(run_exported_model(path, images), model(images), atol=1e-2, rtol=0)


def test_large_onnx_model_finds_its_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 1024)
    model, inputs = torch.nn.Linear(64, 64), torch.randn(3, 64)
    description = torchml.export(model, path := tmp_path / "model.onnx", inputs)
    names = sorted(file.name for file in tmp_path.iterdir())
    assert names == ["model.onnx", "model.onnx.data", "model.onnx.json"]
    assert json.loads(Path(f"{path}.json").read_text()) == description
    assert_close(run_exported_model(path, inputs), model(inputs))
