import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import ndcg_score

from torchml.cli import main
from torchml.datasets import hold_out_pairs, read_pairs
from torchml.evaluation import pair_scores

pytestmark = pytest.mark.usefixtures("skip_figures")


@pytest.fixture
def pair_files():
    """Sample i of the first 100 is a query for sample 100 + i, with 4 very noisy features."""
    generator = np.random.default_rng(0)
    documents = generator.normal(size=(200, 24))
    queries = documents[:100] + generator.normal(size=(100, 24)) * np.repeat([5, 0.1], [4, 20])
    np.savez("features.npz", X=np.vstack([queries, documents]))
    np.savez("new.npz", X=queries[:3])
    Path("pairs.csv").write_text("".join(f"{index};{100 + index}\n" for index in range(100)))


def test_run_on_feature_pairs_can_be_searched_and_exported(pair_files, capsys):
    main(["run", "features.npz", "--data.pairs=pairs.csv", "--out=run"])
    assert "Training on 80 pairs, and holding out 20" in capsys.readouterr().out
    scores = json.loads(Path("run/scores.json").read_text())
    assert scores["head"]["recall_at_1"] > scores["cosine"]["recall_at_1"] + 0.2
    main(["search", "run", "new.npz", "-k=1", "--out=neighbors.csv"])
    assert pd.read_csv("neighbors.csv").row.tolist() == [100, 101, 102]
    main(["export", "run", "--format=pt2"])
    with pytest.raises(SystemExit, match="label"):
        main(["predict", "run", "new.npz"])


def test_run_on_image_pairs_retrieves_the_match(photos, image_options):
    lines = [
        f"{name}/{index}.png,{photos / name}/0.png" for name in "cdef" for index in range(1, 8)
    ]
    Path("pairs.csv").write_text("\n".join(["photo,catalog", *lines]))
    options = [*image_options, "--model.image_size=[48,32]"]
    main(["run", str(photos), "--data.pairs=pairs.csv", *options])
    main(["search", "runs/photos-1", str(photos / "d/3.png"), "-k=1", "--out=neighbors.csv"])
    assert pd.read_csv("neighbors.csv").file[0] == str(photos / "d/0.png")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,100\n1,300", "line 2 of .* names '300', which is no row number from 0 to 299"),
        ("0,100\n1.5,101", "names '1.5'"),
        ("0,100,1", "line 1 of .* has 3 cells"),
        ("query,match", "lists no pairs"),
    ],
)
def test_invalid_pairs_file_raises(pair_files, text, message):
    Path("pairs.csv").write_text(text)
    with pytest.raises(SystemExit, match=message):
        main(["run", "features.npz", "--data.pairs=pairs.csv"])
    assert not Path("runs").exists()


def test_read_pairs_accepts_numpy_savetxt(tmp_path):
    np.savetxt(tmp_path / "pairs.txt", pairs := [[0, 10], [7, 120]])
    assert read_pairs(tmp_path / "pairs.txt", range(200)).tolist() == pairs


def test_holdout_queries_are_in_no_training_pair():
    train, holdout = hold_out_pairs(np.random.default_rng(0).integers(50, size=(200, 2)))
    assert len(train) > len(holdout) > 0
    assert not np.isin(train, holdout[:, 0]).any()


def test_pair_scores_agree_with_scikit_learn():
    generator = np.random.default_rng(0)
    features, is_match = generator.normal(size=(30, 4)), generator.random((8, 30)) < 0.3
    is_match[range(8), range(8)] = False
    similarities = -np.linalg.norm(features[:8, None] - features, axis=2) - 100 * np.eye(8, 30)
    scores = pair_scores(features, np.argwhere(is_match), np.arange(30))
    assert scores["ndcg_at_10"] == pytest.approx(ndcg_score(is_match, similarities, k=10))
    assert scores["recall_at_1"] == is_match[range(8), similarities.argmax(1)].mean()


def test_pairs_of_exact_duplicates_are_excluded(pair_files, capsys):
    features = np.load("features.npz")["X"]
    features[:100] = features[100:200] + 0.01 * (np.arange(100) % 2)[:, None]
    np.savez("features.npz", X=features)
    main(["run", "features.npz", "--data.pairs=pairs.csv", "--out=run"])
    assert "Left out 50 pairs" in capsys.readouterr().out
    assert json.loads(Path("run/scores.json").read_text())["cosine"]["recall_at_1"] == 1
