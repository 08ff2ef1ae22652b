import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

import torchml
from torchml.cli import main
from torchml.datasets import ImageFolder
from torchml.pipelines import DataConfig, ModelConfig, RunConfig, run_image_pipeline
from torchml.storage import archive

ONE_EPOCH = ["--model.unfreeze=1", "--train.epochs=1", "--train.batch_size=16"]

without_figures = pytest.mark.usefixtures("skip_figures")


def read_scores(run):
    return json.loads(Path(run, "scores.json").read_text())


def interrupt(*_, **__):
    raise KeyboardInterrupt


def test_saved_model_has_the_reported_scores(photos, tiny_weights, capsys):
    config = RunConfig(
        data=DataConfig(path=str(photos), holdout_by="classes", cache=None),
        model=ModelConfig("test_resnet", str(tiny_weights), image_size=32, rank=16),
    )
    lines = []
    directory, model, scores = run_image_pipeline(config, lines.append)
    assert not capsys.readouterr().out
    assert lines[-1] == f"Saved the run in {Path('runs/photos-1')}"
    assert {"config.yaml", "curves.png", "neighbors.png"} < {p.name for p in directory.iterdir()}
    assert scores == read_scores(directory)
    assert "open_set" in scores
    images = ImageFolder.scan(photos, model.preprocess)
    files = pd.read_csv(directory / "held_out.csv")["file"].str.removeprefix("'")
    holdout = images.subset([images.files.index(name) for name in files])
    assert (len(holdout), len(set(holdout.labels))) == (16, 2)
    actual = torchml.retrieval_scores(*torchml.embed(torchml.load(directory), holdout))
    assert actual["map_at_r"] == pytest.approx(scores["head"]["map_at_r"])

    main(["embed", str(directory), str(photos), "--out=all.npz"])
    with np.load("all.npz") as saved:
        assert saved["files"].tolist() == images.files
        assert_close(torch.tensor(saved["embeddings"]), torchml.embed(model, images)[0])
        assert saved["embeddings"].shape == (48, 16)


@without_figures
def test_held_out_labels_do_not_select_the_saved_head(photos, image_options, monkeypatch):
    def fit_one_dimensional_head(features, labels, **_):
        return torchml.nn.MetricHead(torchml.nn.LowRankMahalanobis(features.shape[1], 1)).eval()

    monkeypatch.setattr("torchml.pipelines.images.fit_head", fit_one_dimensional_head)
    main(["run", str(photos), *image_options, "--data.holdout=0.5", "--out=run"])
    scores = read_scores("run")
    assert scores["head"]["map_at_r"] < scores["cosine"]["map_at_r"]
    assert torchml.load("run").head.layer.out_features == 1


@without_figures
def test_mislabeled_image_is_listed_and_input_is_unchanged(photos, image_options, capsys):
    root = shutil.copytree(photos, "images")
    shutil.move("images/=sum/0.png", "images/b$_$/moved.png")
    shutil.copy("images/c/0.png", "images/c/copy.png")
    files = sorted(Path(root).rglob("*"))
    main(["run", root, *image_options, "--data.holdout=0", "--out=run"])
    assert "'c/copy.png'\nTraining on 48" in capsys.readouterr().out
    first_issue = pd.read_csv("run/doubtful_labels.csv").iloc[0]
    assert first_issue[:3].tolist() == ["b$_$/moved.png", "b$_$", "'=sum"]
    assert Path("run/doubtful_labels.png").stat().st_size > 1000
    assert sorted(Path(root).rglob("*")) == files


@without_figures
def test_run_killed_while_saving_resumes_to_the_same_model(
    photos, image_options, tiny_weights, monkeypatch, capsys
):
    write_in_place = archive.write_in_place

    def snapshot_second_checkpoint(path, kind, content):
        checksum = write_in_place(path, kind, content)
        if kind == "checkpoint" and len(content["history"]) == 2:
            shutil.copytree("unbroken", "killed")  # What a kill at this point would leave.
        return checksum

    tuning = ["--model.unfreeze=2", "--loss.name=rgml", "--train.epochs=3", "--train.batch_size=16"]
    with monkeypatch.context() as patch:
        patch.setattr(archive, "write_in_place", snapshot_second_checkpoint)
        main(["run", str(photos), *image_options, *tuning, "--out=unbroken"])
    assert list(Path("killed").glob(".partial-checkpoint*"))
    with pytest.raises(SystemExit, match=r"started with train\.epochs=3, not 4"):
        main(["run", "killed", "--train.epochs=4"])
    config_text = (config_path := Path("killed/config.yaml")).read_text()
    config_path.write_text(config_text.replace("seed: 0", "seed: 3"))
    with pytest.raises(SystemExit, match="config have changed"):
        main(["run", "killed"])
    config_path.write_text(config_text)
    capsys.readouterr()
    main(["run", "killed"])
    assert " 0/9" not in capsys.readouterr().err
    expected, actual = (load_file(f"{run}/model.safetensors") for run in ("unbroken", "killed"))
    assert_close(actual, expected, atol=0, rtol=0)
    frozen_key = "conv1.0.weight"
    assert actual[f"state.backbone.network.{frozen_key}"].equal(load_file(tiny_weights)[frozen_key])
    assert read_scores("killed") == read_scores("unbroken")
    assert not list(Path("killed").glob(".*"))


def test_invalid_input_leaves_no_run_directory(photos, image_options):
    shutil.copytree(photos, "images")
    Path("images/c/broken.jpg").write_text("not an image")
    with pytest.raises(SystemExit, match=r"c/broken\.jpg cannot be read"):
        main(["run", "images", *image_options, "--out=run"])
    assert not Path("run").exists()
    with pytest.raises(SystemExit, match="no class 'z'"):
        main(["run", "images", *image_options, "--data.holdout_classes=[c,z]"])
    with pytest.raises(SystemExit, match="holds other files"):
        main(["run", str(photos), *image_options, "--out=images"])


@without_figures
def test_workbook_of_paths_with_small_classes_holds_out_whole_classes(
    photos, image_options, capsys
):
    paths = sorted(photos.glob("[c-f]/[01].png")) + sorted(photos.glob("[=b]*/[01].png"))
    labels = np.repeat([*"uvwxyz"], 2)
    pd.DataFrame({"path": map(str, paths), "label": labels}).to_excel("list.xlsx", index=False)
    main(["run", "list.xlsx", *image_options])
    assert "8 images of 4 classes, and holding out 4 images of 2" in capsys.readouterr().out


@without_figures
def test_duplicates_are_used_once_and_label_conflicts_are_listed(photos, image_options, capsys):
    shutil.copytree(photos, "images")
    for path in Path("images").glob("[cd]/*.png"):
        Image.open(path).save(path.with_suffix(".jpg"), quality=90)
    enlarged = Image.open("images/e/1.png").resize((96, 80), Image.Resampling.LANCZOS)
    enlarged.save("images/f/twin.png")
    main(["run", "images", *image_options, "--out=run"])
    output = capsys.readouterr().out
    assert "Skipped 16 " in output
    assert "'e/1.png', 'f/twin.png'\nTraining on" in output
    assert "The gallery holds 47 images" in output
    issues = pd.read_csv("run/doubtful_labels.csv")[:2]
    assert issues[["file", "suggested"]].to_numpy().tolist() == [
        ["e/1.png", "f"],
        ["f/twin.png", "e"],
    ]
    assert issues.reason[0].endswith("f/twin.png")


@without_figures
@pytest.mark.parametrize("helps", [True, False])
def test_fine_tuning_is_kept_only_if_it_helps(helps, image_options, tiny_weights):
    # A random tint dominates the frozen features. Without it they are perfect, so training can at
    # best tie with them. Neither case depends on how a processor rounds.
    generator, ramp = np.random.default_rng(0), np.linspace(-25, 25, 32)
    for index in range(120):
        pattern = [ramp, -ramp, ramp[:, None]][index % 3] + generator.normal(0, 9, (32, 32))
        tint = generator.uniform(70, 180, 3)
        if not helps:
            pattern, tint = generator.normal(0, 20, (32, 32)), 60 + 130 * np.eye(3)[index % 3]
        Path(f"images/{index % 3}").mkdir(parents=True, exist_ok=True)
        pixels = (pattern[..., None] + tint).clip(0, 255).astype("uint8")
        Image.fromarray(pixels).save(f"images/{index % 3}/{index}.png")
    tuning = ["--model.unfreeze=4", "--train.lr=0.003", "--train.batch_size=24"]
    # The large margin makes the weights change although the classes are already separated.
    tuning += ["--train.epochs=3"] if helps else ["--train.epochs=1", "--loss.options.margin=10"]
    main(["run", "images", *image_options, *tuning, "--model.features=last", "--out=run"])
    scores, key = read_scores("run"), "layer4.0.bn2.weight"
    assert (scores["validation"]["frozen"] == 1) != helps
    gain = scores["fine_tuned"]["map_at_r"] - scores["head"]["map_at_r"]
    assert gain > 0.2 if helps else gain == pytest.approx(0, abs=1e-4)
    saved_weight = load_file("run/model.safetensors")[f"state.backbone.network.{key}"]
    assert saved_weight.equal(load_file(tiny_weights)[key]) != helps


@without_figures
def test_model_keeps_the_bit_depth_of_its_training_images(photos, image_options):
    for path in photos.glob("[cd]/*.png"):
        Path("images", path.parent.name).mkdir(parents=True, exist_ok=True)
        pixels = np.asarray(Image.open(path))[..., 1].astype("uint16") * 16
        Image.fromarray(pixels).save(Path("images", path.parent.name, path.name))
    main(["run", "images", *image_options, "--data.holdout=0", "--out=run"])
    Path("dark").mkdir()
    Image.fromarray(pixels // 16).save("dark/0.png")
    images = ImageFolder.scan("dark", torchml.load("run").preprocess, labelled=False)
    assert np.asarray(images.picture(0)).max() < 17
    assert images.preprocessing.white == (4095, 1)


@without_figures
def test_format_1_config_resumes_on_the_last_stage(photos, image_options):
    Path("run").mkdir()
    settings = {"data": {"path": str(photos)}, "model": {"image_size": 32}}
    header = "# A torchml run whose data and settings have the hash 0\n"
    Path("run/config.yaml").write_text(header + json.dumps(settings))
    main(["run", "run", *image_options])
    assert torchml.load("run").backbone.features == "last"


@without_figures
def test_format_1_checkpoint_resumes_and_scores_no_duplicate(photos, image_options, monkeypatch):
    shutil.copytree(photos, "images")
    for path in Path("images").glob("c/*.png"):
        Image.open(path).save(path.with_suffix(".jpg"), quality=90)
    with monkeypatch.context() as patch:
        patch.setattr("torchml.pipelines.run.FORMAT_VERSION", 1)
        patch.setattr("torchml.pipelines.images.report_label_issues", interrupt)
        with pytest.raises(SystemExit, match="130"):
            main(
                ["run", "images", *image_options, *ONE_EPOCH, "--model.features=last", "--out=run"]
            )
    hash_line, _, *settings = Path("run/config.yaml").read_text().splitlines(keepends=True)
    Path("run/config.yaml").write_text("".join([hash_line, *settings]))  # It had no version line.
    main(["run", "run"])
    assert "validation" not in read_scores("run")
    assert not pd.read_csv("run/held_out.csv")["file"].str.startswith("c/").any()


@without_figures
@pytest.mark.parametrize("tuning", [[], ONE_EPOCH])
def test_head_is_fitted_on_the_catalog_of_its_training_classes(
    photos, image_options, monkeypatch, tuning
):
    for path in photos.glob("*/*.png"):
        directory = Path("catalog" if path.stem == "0" else "shop", path.parent.name)
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory)
    class_sizes = []

    def record_class_sizes(features, labels, **options):
        class_sizes.append(np.unique(labels, return_counts=True)[1].tolist())
        return torchml.fit_head(features, labels, **options)

    monkeypatch.setattr("torchml.pipelines.images.fit_head", record_class_sizes)
    split = ["--data.gallery=catalog", "--data.holdout_classes=[e,f]"]
    main(["run", "shop", *split, "--model.features=last", *image_options, *tuning])
    # The second head calibrates the gallery, and excludes the classes that simulate unknown ones.
    assert class_sizes == [[8] * 4, [8] * 2]
