import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from torchml.datasets import Preprocessing, read_gallery, read_images, split_images
from torchml.datasets.images.table import is_image_table

PREPROCESSING = Preprocessing((3, 8, 8))


def read_split(path, **options):
    return split_images(read_images(path, PREPROCESSING, **options))


def select_files(split, mask):
    return set(np.array(split.images.files)[mask])


def test_split_directories_are_used_and_duplicates_of_test_images_are_dropped(frame):
    for row in frame.itertuples():
        name = "train" if row.shot < 5 else "val" if row.shot == 5 else "test"
        Path("data", name, row.label).mkdir(parents=True, exist_ok=True)
        shutil.copy(Path("set", row.path), Path("data", name, row.label))
    enlarged = Image.open("data/test/c/7.png").resize((96, 80), Image.Resampling.LANCZOS)
    enlarged.save("data/train/c/larger.png")
    split = read_split("data")
    assert [mask.sum() for mask in (split.train, split.validation, split.queries)] == [30, 6, 12]
    assert "test/c/7.png" in select_files(split, split.queries)
    assert split.searched.tolist() == split.gallery.tolist() == split.train.tolist()
    split = read_split("data/train", test="data/test", gallery="data/val")
    assert [mask.sum() for mask in (split.train, split.gallery, split.queries)] == [30, 6, 12]
    assert len(read_gallery("data", PREPROCESSING)) == 31

    # A test set without class directories is skipped, and the validation set is scored.
    for path in list(Path("data/test").glob("*/*.png")):
        path.rename(f"data/test/{path.parent.name}{path.name}")
    split = read_split("data")
    assert {file[:3] for file in select_files(split, split.queries)} == {"val"}


def test_gallery_may_have_one_file_per_class(frame):
    Path("catalog").mkdir()
    for name in "cde":
        shutil.move(f"set/images/{name}/0.png", f"catalog/{name}.png")
    split = read_split("set/images", gallery="catalog")
    assert split.images.names[split.searched].tolist() == list("cde")
    assert not (split.searched & split.train).any()


def test_catalog_excludes_queries_and_their_groups(frame):
    frame["visit"] = frame.label + (frame.shot // 2).astype(str)
    for name, shots in {"train": [0, 1], "test": [2, 4], "gallery": [3, 4, 6]}.items():
        frame[frame.shot.isin(shots)].to_csv(f"set/{name}.csv")
    for group, shots in (None, [0, 1, 3, 6]), ("visit", [0, 1, 6]):
        split = read_split(
            "set/train.csv", test="set/test.csv", gallery="set/gallery.csv", group=group
        )
        expected = set(frame.path[frame.shot.isin(shots)])
        assert select_files(split, split.with_catalogue(split.train)) == expected


def test_open_metric_learning_table_is_read_from_a_spreadsheet_export(frame):
    is_train = frame.label.isin(list("cdef"))
    table = frame[["label"]].assign(
        path=frame.path.str.replace("/", "\\"),
        split=np.where(is_train, "train", "validation"),
        is_query=(frame.shot < 3).mask(is_train),
        is_gallery=(frame.shot > 1).mask(is_train),
        sequence=frame.label + (frame.shot // 2).astype(str),
        category="all",
    )
    table["label"] = pd.factorize(table.label)[0]
    Path("set/df.csv").write_text("Our products\n" + table.to_csv(sep=";"), "utf-16")
    assert is_image_table(Path("set/df.csv"))
    split = read_split("set/df.csv")
    for mask, expected in [
        (split.train, is_train),
        (split.queries, ~is_train & (frame.shot < 3)),
        (split.searched, ~is_train & (frame.shot > 1)),
    ]:
        assert select_files(split, mask) == set(frame.path[expected])
    assert len(set(split.groups)) == 24


@pytest.mark.parametrize("spans_classes", [False, True])
def test_no_group_is_in_both_train_and_test(spans_classes, frame):
    frame["visit"] = (frame.shot // 2).astype(str) + ("" if spans_classes else frame.label)
    frame.to_csv("set/all.csv")
    split = read_split("set/all.csv", group="Visit")
    assert split.queries.any()
    assert not set(frame.visit[split.train]) & set(frame.visit[split.queries])

    frame.assign(split=np.where(frame.shot < 7, "train", "test")).to_csv("set/all.csv")
    split = read_split("set/all.csv", group="visit")
    assert set(frame.shot[split.train]) == set(range(6))


def test_directory_groups_come_from_the_paths(frame):
    split = read_split("set/images", group=r"/([0-7])\.png")
    assert not set(frame.shot[split.train]) & set(frame.shot[split.queries])
    with pytest.raises(ValueError, match="matches no path"):
        read_split("set/images", group="camera")
    with pytest.raises(ValueError, match="a class with two groups"):
        read_split("set/images", group="folder")


def test_dataset_without_training_images_raises(frame):
    frame.assign(split="test").to_csv("set/all.csv")
    with pytest.raises(ValueError, match="no images to train on"):
        read_split("set/all.csv")


@pytest.mark.parametrize("scene_count", [3, 6])
def test_near_duplicates_stay_in_one_split(scene_count, tmp_path):
    rng = np.random.default_rng(0)
    for name in "abc":
        (tmp_path / name).mkdir()
        for index in range(scene_count):
            scene = Image.fromarray(rng.integers(0, 255, (4, 4, 3), "uint8")).resize((70, 70))
            for shot in range(3):
                image = scene.crop((3 * shot, 0, 64 + 3 * shot, 64))
                image.save(tmp_path / name / f"{index}-{shot}.png")
    split = read_split(tmp_path)
    train_scenes, query_scenes = (
        {file[:3] for file in select_files(split, mask)} for mask in (split.train, split.queries)
    )
    assert len(split.images) == 9 * scene_count
    assert query_scenes
    assert not train_scenes & query_scenes
