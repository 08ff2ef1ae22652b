"""Run directories that earlier releases wrote, with the outputs of their commands."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from PIL import Image, ImageCms

import torchml
from torchml.cli import main

QUERIES = {"image_run": "queries", "table_run": "queries.csv", "pair_run": "features.npz"}


@pytest.fixture(autouse=True)
def _copy_saved_runs(repository, tmp_path, monkeypatch, skip_figures):
    for name in "v1_table_run", "v2_runs":
        shutil.copytree(repository / "tests/saved" / name, tmp_path / name)
    monkeypatch.chdir(tmp_path / "v2_runs")
    monkeypatch.setattr("torchml.pipelines.run._PATH_KEYS", {})  # The recorded paths are relative.


def assert_same_output(command, run, *options):
    main([command, run, QUERIES[run], *options, "--out=actual.csv"])
    expected = pd.read_csv(f"expected/{run}-{command}.csv")
    assert_frame_equal(pd.read_csv("actual.csv")[expected.columns], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("run", QUERIES)
def test_finished_run_gives_the_same_embeddings(run):
    assert_same_output("embed", run)


@pytest.mark.parametrize("run", QUERIES)
def test_finished_run_gives_the_same_neighbors(run):
    assert_same_output("search", run, "-k=2")


@pytest.mark.parametrize("run", ["image_run", "table_run"])
def test_finished_run_gives_the_same_predictions(run):
    assert_same_output("predict", run, "--false_accept=0.2")


def test_released_image_model_ignores_icc_profiles_after_saving_again():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    Image.open("queries/a.png").save("profile.png", icc_profile=swapped)
    torchml.save(torchml.load("image_run"), "again.safetensors")
    model = torchml.load("again.safetensors")

    def compute_difference():
        paths = "queries/a.png", "profile.png"
        plain, tagged = (torchml.io.embed_file(model, path).embeddings for path in paths)
        return np.abs(plain - tagged).max()

    assert compute_difference() == 0
    model.backbone.preprocess = replace(model.preprocess, apply_icc=True)
    assert compute_difference() > 1e-3


def test_stopped_run_resumes_on_the_same_split():
    main(["run", "stopped_run"])
    held_out = pd.read_csv("stopped_run/held_out.csv")
    assert_frame_equal(held_out, pd.read_csv("expected/stopped_run-held_out.csv"))
    scores = json.loads(Path("stopped_run/scores.json").read_text())
    expected = json.loads(Path("expected/stopped_run-scores.json").read_text())
    assert len(scores["epochs"]) == 2
    assert scores["epochs"][0] == expected["epochs"][0]
    assert scores["cosine"] == pytest.approx(expected["cosine"], abs=0.05)
    assert not torchml.load("stopped_run").preprocess.apply_icc
    assert "started in format version 2" in Path("stopped_run/config.yaml").read_text()


def test_format_1_run_gives_the_same_embeddings(monkeypatch):
    monkeypatch.chdir("../v1_table_run")
    main(["embed", "run", "table.csv", "--out=actual.csv"])
    assert_frame_equal(pd.read_csv("actual.csv"), pd.read_csv("embeddings.csv"))
    assert torchml.load("run").estimator.class_scatter_.shape == (3, 6, 6)


def test_stopped_format_1_run_resumes_and_keeps_its_training_data_apart(monkeypatch):
    monkeypatch.chdir("../v1_table_run")
    rgml_model = torchml.load("run")
    monkeypatch.setattr("torchml.pipelines.table.TableModel", lambda *_: rgml_model)
    Path("run/scores.json").unlink()
    main(["run", "run"])
    assert Path("run/scores.json").exists()
    Path("run/training_rows.safetensors").unlink()
    main(["embed", "run", "table.csv", "--out=actual.csv"])
    assert_frame_equal(pd.read_csv("actual.csv"), pd.read_csv("embeddings.csv"))
