import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

import torchml
from torchml.cli import main
from torchml.datasets import ImageFolder


@pytest.fixture(autouse=True)
def _enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _plot_two_queries(monkeypatch):
    monkeypatch.setattr("torchml.plot.images._MAX_SEARCH_QUERIES", 2)


@pytest.fixture(scope="module")
def shop(photos, tiny_weights, tmp_path_factory):
    """A directory with nested splits and a catalog in data/, and a run on them in run/."""
    root = tmp_path_factory.mktemp("shop")
    for path in photos.glob("*/*.png"):
        split = "train" if path.stem < "5" else "test" if path.stem < "7" else "catalog"
        directory = root / "data" / split / ("xy"[path.parent.name < "d"]) / path.parent.name
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory)
    network = ["--model.backbone=test_resnet", f"--model.weights={tiny_weights}"]
    network += ["--model.image_size=32", "--data.cache=null", f"--out={root / 'run'}"]
    main(["run", str(root / "data"), f"--data.gallery={root / 'data/catalog'}", *network])
    return root


def embed_directory(model, directory):
    images = ImageFolder.scan(directory, model.preprocess, labelled=False)
    return torchml.embed(model, images)[0], [name.split("/")[1] for name in images.files], images


def test_search_agrees_with_the_runs_scores(shop, capsys):
    model, scores = torchml.load(shop / "run"), json.loads((shop / "run/scores.json").read_text())
    queries, labels, _ = embed_directory(model, shop / "data/test")
    gallery, names, catalog = embed_directory(model, shop / "data/catalog")
    distances = cdist(queries, gallery)
    nearest = distances.argsort(1)
    hits = np.array(names)[nearest[:, 0]] == labels
    assert scores["head"]["recall_at_1"] == pytest.approx(hits.mean())
    assert "recall_at_5" in scores["reranked"]
    assert len(pd.read_csv(shop / "run/classes.csv")) == 6

    main(["search", str(shop / "run"), str(shop / "data/test"), "-k=2"])
    neighbors = pd.read_csv("test-neighbors.csv")
    assert neighbors.file.tolist() == catalog.paths[nearest[:, :2]].ravel().tolist()
    np.testing.assert_allclose(neighbors.distance, np.sort(distances)[:, :2].ravel(), atol=1e-4)
    assert "and 2 more queries" in capsys.readouterr().out
    assert Path("test-neighbors.png").stat().st_size > 5_000


def test_predict_labels_known_classes_and_rejects_an_unknown_one(shop):
    shutil.copytree(shop / "data/test/x/d", "new")
    Image.new("RGB", (48, 40), "red").save("new/z.png")
    main(["predict", str(shop / "run"), "new"])
    assert pd.read_csv("new-labels.csv").label.tolist()[::2] == ["d", "unknown"]
    main(["predict", str(shop / "run"), "new/z.png", "--false_accept=1"])
    assert pd.read_csv("z-labels.csv").known.all()


def test_onnx_runtime_finds_the_same_neighbors(shop):
    main(["export", str(shop / "run"), "--out=model.onnx"])
    description = json.loads(Path("model.onnx.json").read_text())["preprocessing"]
    paths = sorted(shop.glob("data/test/*/*/*.png"))
    size = description["input_size"][:0:-1]
    resampling = Image.Resampling[description["interpolation"].upper()]
    pixels = np.stack([Image.open(path).resize(size, resampling) for path in paths]) / 255
    pixels = ((pixels - description["mean"]) / description["std"]).transpose(0, 3, 1, 2)
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(
        None, {"input": pixels.astype("f")}
    )
    expected = embed_directory(torchml.load(shop / "run"), shop / "data/test")[0]
    np.testing.assert_allclose(exported, expected, atol=1e-3)
    gallery = torchml.load(shop / "run/gallery.safetensors")
    assert (gallery.search(exported, 2).ids == gallery.search(expected, 2).ids).all()


def test_run_without_a_gallery_names_the_option(repository, shop):
    saved = repository / "tests/saved/v1_table_run"
    command = ["search", str(saved / "run"), str(saved / "table.csv"), "--out=neighbors.csv"]
    with pytest.raises(SystemExit, match=r"no gallery\.safetensors.* with --data\.gallery"):
        main(command)
    with pytest.raises(SystemExit, match="made by another model"):
        main([*command, f"--data.gallery={shop / 'run/gallery.safetensors'}"])
    main([*command, f"--data.gallery={saved / 'table.csv'}", "-k=1"])
    assert pd.read_csv("neighbors.csv").distance.max() < 1e-6


def test_table_run_excludes_test_rows_and_groups_from_training(capsys):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(100, 2)) + 9 * (np.arange(100) % 4)[:, None])
    frame = frame.add_prefix("c").assign(label=[*"abcd"] * 25, site=np.arange(100) // 10)
    frame[:90].to_csv("train.csv", index=False)
    pd.concat([frame[:1].assign(site=99), frame[85:]]).to_csv("test.csv", index=False)
    main(["run", "train.csv", "--data.test=test.csv", "--data.group=site", "--model.rank=2"])
    assert "79 rows of 2 features" in capsys.readouterr().out
    assert json.loads(Path("runs/train-1/scores.json").read_text())["test"]["recall_at_1"] == 1
    pd.DataFrame({"c1": [9, 500], "c0": [9, 500]}).to_csv("new.csv", index=False)
    main(["predict", "runs/train-1", "new.csv"])
    assert pd.read_csv("new-labels.csv").label.tolist() == ["b", "unknown"]


@pytest.mark.parametrize("command", ["embed", "predict", "search"])
def test_unreadable_images_are_listed_after_the_others_are_processed(shop, command):
    shutil.copytree(shop / "data/test/x/d", "new")
    Path("new/0.jpg").write_text("not an image")
    with pytest.raises(SystemExit, match=r"^error: skipped 1 unreadable.*\n  .*0\.jpg"):
        main([command, str(shop / "run"), "new", "--out=output.csv"])
    assert set(pd.read_csv("output.csv").iloc[:, 0]) == {"5.png", "6.png"}
    with pytest.raises(SystemExit, match=r"0\.jpg cannot be read"):
        main([command, str(shop / "run"), "new/0.jpg"])


def test_identify_uses_training_images_as_well_as_the_catalog(shop):
    gallery, model = torchml.load(shop / "run/gallery.safetensors"), torchml.load(shop / "run")
    embeddings, labels, _ = embed_directory(model, shop / "data/train")
    result = gallery.identify(embeddings)
    assert len(gallery.ids) == 6
    assert result.labels.tolist() == labels
    assert result.known.all()
