"""Runs on a continuous target and on several label columns."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import torchml
from torchml.cli import main
from torchml.estimators import compare_for_targets


@pytest.fixture
def frame():
    x = np.random.default_rng(0).normal(size=(240, 5))
    return pd.DataFrame(x * [1, 0.1, 30, 5, 1], columns=["size", "$age$", "c", "d", "e"])


def test_continuous_target_is_fitted_plotted_and_predicted(frame, capsys, monkeypatch):
    frame["=price"] = 2 * frame["size"] + np.square(10 * frame["$age$"])
    frame[:180].to_csv("t.csv", index=False)
    frame[180:].assign(part=np.arange(60) // 40).to_parquet("new.parquet", partition_cols="part")
    main(["run", "t.csv", "--data.label==price", "--data.test=new.parquet", "--out=run"])
    scores = json.loads(Path("run/scores.json").read_text())
    assert scores["saved"] == "MLKR"
    assert scores["test"] > 0.7
    assert set(list(scores["columns"])[:2]) == {"size", "$age$"}
    assert "%  size\n" in capsys.readouterr().out
    assert Path("run/map.png").exists()
    assert Path("run/columns.png").exists()

    main(["predict", "run", "new.parquet"])
    errors = pd.read_csv("new-labels.csv")["'=price"] - frame["=price"][180:].to_numpy()
    assert 1 - np.mean(errors**2) / frame["=price"][180:].var(ddof=0) == pytest.approx(
        scores["test"]
    )
    monkeypatch.setattr("torchml.plot.images._MAX_SEARCH_QUERIES", 1)
    main(["search", "run", "new.parquet", "--data.gallery=new.parquet", "-k=1"])
    np.testing.assert_allclose(pd.read_csv("new-neighbors.csv").label, frame["=price"][180:])
    main(["export", "run", "--format=pt2"])
    features = frame.to_numpy()[:, :5]
    exported = torch.export.load("run/model.pt2").module()(torch.tensor(features).float())
    np.testing.assert_allclose(exported, torchml.load("run").transform(features), atol=1e-4)


def test_several_label_columns_with_missing_values_are_predicted(frame, skip_figures):
    labels = {"big": np.where(frame["size"] > 0, "yes", "no"), "old": 1 * (frame["$age$"] > 0)}
    table = frame.assign(**labels)
    table[:180].assign(big=table.big.mask(table.index % 9 == 0)).to_csv("t.csv", index=False)
    table[180:].to_csv("new.csv", index=False)
    main(["run", "t.csv", "--data.label=[big,old]", "--out=run"])
    main(["predict", "run", "new.csv"])
    predicted = pd.read_csv("new-labels.csv")
    assert (predicted[["big", "old"]] == table[["big", "old"]][180:].to_numpy()).mean().min() > 0.85
    main(["search", "run", "new.csv"])
    with pytest.raises(SystemExit, match="would do nothing"):
        main(["predict", "run", "new.csv", "--false_accept=0.1"])


def test_samples_of_one_group_do_not_predict_each_other():
    rng, groups = np.random.default_rng(0), np.arange(240) // 12
    x, y = rng.normal(size=(20, 4))[groups] + rng.normal(size=(240, 4)) / 20, rng.random(20)[groups]
    assert compare_for_targets(x, y, continuous=True).expected > 0.8
    assert not compare_for_targets(x, y, continuous=True, groups=groups).beats_baseline
