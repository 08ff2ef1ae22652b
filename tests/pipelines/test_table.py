import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes

import torchml
from torchml.cli import main
from torchml.datasets import read_tables
from torchml.pipelines.scoring import report_label_issues

pytestmark = pytest.mark.usefixtures("skip_figures")


@pytest.fixture
def table(wine):
    frame = pd.DataFrame(wine[0]).add_prefix("c")
    frame["Class"] = np.array(["=1+1", "007", "7"])[wine[1]]
    frame.loc[[10, 170], "Class"] = ["7", "=1+1"]
    frame.loc[5, "Class"] = None
    frame.to_csv("wine.csv", index=False, sep=";", decimal=",")
    return frame


def test_table_run_selects_saves_audits_and_embeds(table, capsys):
    original_bytes = Path("wine.csv").read_bytes()
    main(["run", "wine.csv"])
    assert "label is empty, NA or ?: 7\n" in capsys.readouterr().out
    scores = json.loads(Path("runs/wine-1/scores.json").read_text())
    accuracy = scores["knn_accuracy"]
    assert accuracy[scores["best"]] == max(accuracy.values()) > accuracy["Euclidean"] + 0.2
    assert "open_set" in scores
    issues = pd.read_csv("runs/wine-1/doubtful_labels.csv", dtype=str).sort_values("row")
    assert issues.iloc[:, :3].to_numpy().tolist() == [["12", "7", "'=1+1"], ["172", "'=1+1", "7"]]
    assert Path("wine.csv").read_bytes() == original_bytes

    table.iloc[:9, ::-1].rename(columns=str.upper).to_csv("new.csv", index=False)
    for name in ("new-embeddings.csv", "new-embeddings-2.csv"):
        main(["embed", "runs/wine-1", "new.csv"])
        actual = pd.read_csv(name, index_col="row")
        assert actual.index.tolist() == list(range(2, 11))
        expected = torchml.load("runs/wine-1").estimator.transform(table.iloc[:9, :13].to_numpy())
        np.testing.assert_allclose(actual, expected)
    table.drop(columns="c3").to_csv("short.csv", index=False)
    with pytest.raises(SystemExit, match="no column 'c3'"):
        main(["embed", "runs/wine-1", "short.csv"])
    with pytest.raises(SystemExit, match=r"wine\.csv exists already"):
        main(["embed", "runs/wine-1", "new.csv", "--out", "wine.csv"])


def test_rank_sets_the_embedding_dimension_of_an_npz(wine):
    np.savez("wine.npz", X=wine[0], y=wine[1])
    main(["run", "wine.npz", "--model.rank=2", "--out=run"])
    assert torchml.load("run").transform(wine[0]).shape == (178, 2)
    np.savez("wider.npz", X=np.c_[wine[1], wine[0]])
    with pytest.raises(SystemExit, match="must have 13 columns"):
        main(["embed", "run", "wider.npz"])


def test_units_row_and_label_case_variants_are_normalized(tmp_path):
    (tmp_path / "t.csv").write_text("size,Species\nmm,\n1.5,Gentoo\n2,Gentoo\n3,gentoo\n4,a\n5,A\n")
    train = read_tables(tmp_path / "t.csv").train
    assert train.rows.ravel().tolist() == [1.5, 2, 3, 4, 5]
    assert train.labels.tolist() == ["Gentoo"] * 3 + ["a", "A"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.csv"], "absent.csv does not exist"),
        (["run", "wine.csv", "--data.label=kind"], "no column 'kind'. The columns are 'c0'"),
        (["run", "wine.csv", "--data.ignore=[class]"], "name the label column with --data.label"),
        (["run", "wine.csv", "--label=Class"], "Did you mean data.label"),
        (["run", "wine.csv", "--data.label=[c9,class]"], "'c9' holds measurements but"),
        (["embed", ".", "wine.csv"], "not a finished run"),
        (["embed", "wine.csv", "wine.csv"], "not a torchml file"),
        (["embed"], "required"),
    ],
)
def test_invalid_arguments_give_a_one_line_error(arguments, message, table, capsys):
    with pytest.raises(SystemExit, match=f"^error: .*{message}[^\n]*$"):
        main(arguments)
    assert not capsys.readouterr().err
    assert not list(Path().glob("runs/*"))


def test_numeric_target_is_continuous_unless_listed_in_keep(tmp_path):
    load_diabetes(as_frame=True).frame.to_csv(path := tmp_path / "t.csv", index=False)
    assert read_tables(path).targets.continuous
    split = read_tables(path, keep=["target"])
    assert split.targets is None
    assert len(set(split.train.labels)) == 214


def test_run_reports_when_nothing_beats_the_majority(capsys):
    np.savez("noise.npz", X=np.random.default_rng(0).normal(size=(60, 2)), y=np.arange(60) < 12)
    main(["run", "noise.npz", "--out=run"])
    assert "Nothing clearly beats always answering the largest class" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"model\.rank=3 exceeds the 2 features"):
        main(["run", "run/config.yaml", "--model.rank=3"])  # The recorded config names the data.


@pytest.mark.parametrize(
    ("separation", "flip_count", "sentence"),
    [(8, 0, "No label looks wrong"), (8, 6, "6 of the 120 labels (5.0%)"), (0.5, 0, "cannot tell")],
)
def test_reported_label_issues_match_the_csv(separation, flip_count, sentence, tmp_path, capsys):
    true_labels = np.arange(120) % 2
    x = np.random.default_rng(0).normal(size=(120, 3)) + separation * true_labels[:, None]
    run = SimpleNamespace(path=tmp_path, staging_path=tmp_path, report=print)
    labels = true_labels ^ (np.arange(120) < flip_count)
    report_label_issues(run, x, labels, pd.Series(range(120), name="row"))
    output = capsys.readouterr().out
    assert sentence in output
    assert ("cannot tell" in output) == (separation < 1)
    assert len(pd.read_csv(tmp_path / "doubtful_labels.csv")) == flip_count
