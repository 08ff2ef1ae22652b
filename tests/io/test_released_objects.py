"""Objects and state dicts that the release of format 2 saved, with the outputs that it computed."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torchml
from torchml import nn

pytestmark = pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")

SAVED = Path(__file__).parents[1] / "saved/v2_objects"
RUNS = SAVED.with_name("v2_runs")
LABELS = torch.arange(48) % 4
FEATURES = torch.arange(288.0).square().sin().view(48, 6) + LABELS[:, None]
LOSS_FACTORIES = {
    "LMNNLoss": nn.LMNNLoss,
    "LMNNLoss_num_classes": lambda: nn.LMNNLoss(num_classes=4),
    "LMNNLoss_hinge": lambda: nn.LMNNLoss(smooth=False),
    "RGMLLoss": lambda: nn.RGMLLoss(4, 6),
    "MLKRLoss": nn.MLKRLoss,
    "MultiTaskLoss": lambda: nn.MultiTaskLoss(nn.RGMLLoss(4, 6)),
}


def load_pickle(name):
    return pickle.loads((SAVED / f"{name}.pkl").read_bytes())


def load_torch_pickle(name):
    return torch.load(SAVED / f"{name}.pt", weights_only=False)


def test_pickled_layers_keep_their_outputs():
    for name, (layer, expected) in load_torch_pickle("layers").items():
        assert_close(layer(FEATURES), expected, atol=1e-4, rtol=1e-4, msg=name)
        layer.train()(FEATURES).sum().backward()


@pytest.mark.parametrize("name", LOSS_FACTORIES)
def test_pickled_loss_keeps_its_class_memory(name):
    loss, arguments, expected = load_torch_pickle("losses")[name]
    assert loss(*arguments).item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", LOSS_FACTORIES)
def test_loss_state_dict_restores_the_class_memory(name):
    saved, loss = torch.load(SAVED / "loss_states.pt")[name], LOSS_FACTORIES[name]()
    loss.load_state_dict(saved["state_dict"])
    assert loss(*saved["arguments"]).item() == pytest.approx(saved["loss"], rel=1e-4)


@pytest.mark.parametrize("source", ["pickle", "state_dict"])
def test_optimizer_continues_with_the_same_steps(source):
    saved = load_torch_pickle("optimizer")
    model, loss, optimizer = saved["objects"]
    if source == "state_dict":
        model = torch.nn.Sequential(torch.nn.Linear(6, 6), nn.Mahalanobis(6))
        loss = nn.RGMLLoss(4, 6)
        optimizer = torchml.optim.RiemannianAdamW([*model.parameters(), *loss.parameters()])
        state_dicts = torch.load(SAVED / "optimizer_states.pt")
        for target, state_dict in zip((model, loss, optimizer), state_dicts, strict=True):
            target.load_state_dict(state_dict)
    for expected in saved["losses"]:
        optimizer.zero_grad()
        value = loss(model(FEATURES), LABELS)
        value.backward()
        optimizer.step()
        assert value.item() == pytest.approx(expected, rel=1e-3)


def test_pickled_and_saved_estimators_keep_their_outputs(tmp_path):
    queries = FEATURES.double().numpy() + 0.1
    for name, (unpickled, outputs) in load_pickle("estimators").items():
        torchml.save(unpickled, tmp_path / name)
        paths = [tmp_path / name, *SAVED.glob(f"{name}.safetensors")]
        for estimator in unpickled, *map(torchml.load, paths):
            for method, expected in outputs.items():
                actual = getattr(estimator, method)(queries)
                np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("source", ["pickle", "safetensors"])
def test_gallery_keeps_its_neighbors_predictions_and_next_id(source):
    gallery, expected = load_pickle("Gallery")
    if source == "safetensors":
        gallery = torchml.load(SAVED / "gallery.safetensors")
    neighbors = gallery.search(expected["queries"], 3)
    np.testing.assert_array_equal(neighbors.ids, expected["ids"])
    np.testing.assert_array_equal(neighbors.labels, expected["labels"])
    np.testing.assert_allclose(neighbors.distances, expected["distances"], rtol=1e-4)
    predictions, known_mask, _ = gallery.identify(expected["queries"], 0.2)
    np.testing.assert_array_equal(predictions, expected["identify"][0])
    np.testing.assert_array_equal(known_mask, expected["identify"][1])
    gallery.require_model(load_torch_pickle("layers")["fit_head"][0])
    gallery.add(expected["queries"][-1:], ["e"])
    assert gallery.search(expected["queries"][-1:], 1).ids.item() == 32


def test_pickled_image_model_keeps_its_outputs():
    model, expected = load_pickle("ImageModel")
    assert_close(model(expected["images"]), expected["embeddings"], atol=1e-3, rtol=1e-3)


def test_pickled_image_folder_reads_the_same_images(monkeypatch):
    monkeypatch.chdir(RUNS)
    dataset, expected = load_pickle("ImageFolder")
    assert_close(dataset[11][0], expected["image"])
    assert dataset.labels.tolist() == expected["labels"]
    assert (dataset.classes, dataset.files) == (expected["classes"], expected["files"])


def test_pickled_table_model_keeps_its_outputs():
    model, expected = load_pickle("TableModel")
    np.testing.assert_allclose(model.transform(pd.read_csv(RUNS / "queries.csv")), expected)


def test_pickled_sampler_yields_the_same_batches():
    sampler, expected = load_pickle("ClassBalancedSampler")
    assert list(sampler) == expected


def test_checkpoint_resumes_to_the_same_history(tmp_path):
    # Other initial weights than the stopped run had, so only the checkpoint can give its history.
    torch.manual_seed(1)
    history = torchml.train(
        torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Tanh(), nn.Mahalanobis(6)),
        nn.RGMLLoss(4, 6),
        DataLoader(TensorDataset(FEATURES, LABELS), 24),
        TensorDataset(FEATURES[::3] + 0.1, LABELS[::3]),
        epochs=3,
        lr=0.01,
        keep_best=True,
        checkpoint=shutil.copy(SAVED / "checkpoint.safetensors", tmp_path),
        progress=False,
    )
    expected = json.loads((SAVED / "checkpoint_history.json").read_text())
    losses = [epoch["loss"] for epoch in history]
    assert losses == pytest.approx([epoch["loss"] for epoch in expected], rel=1e-3)
