import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from torchml.datasets import Preprocessing, read_gallery, read_images
from torchml.datasets.images.table import is_image_table

PREPROCESSING = Preprocessing((3, 8, 8))


def test_directory_and_table_give_the_same_manifest(frame):
    frame["split"] = np.where(frame.shot < 6, "train", "test")
    paths = frame.split + frame.path.str.removeprefix("images")
    for source, target in zip(frame.path, paths, strict=True):
        Path("data", target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path("set", source), Path("data", target))
    table = frame.assign(path=paths, group=frame.shot // 2).sort_values("path")
    table.to_csv("data/table.csv", index=False)
    manifest = read_images("data/table.csv", PREPROCESSING).manifest
    assert manifest.columns.tolist()[:4] == ["path", "label", "split", "group"]
    assert manifest.split.tolist() == table.split.tolist()
    assert manifest.group.nunique() == 4
    table.assign(group=table.shot).to_csv("data/table.csv", index=False)
    pd.testing.assert_frame_equal(
        read_images("data/table.csv", PREPROCESSING).manifest,
        read_images("data", PREPROCESSING, group=r"(\d)\.png").manifest,
    )


@pytest.mark.parametrize(
    ("name", "method"),
    [("a.xlsx", "to_excel"), ("a.parquet", "to_parquet"), ("a.csv.gz", "to_csv")],
)
def test_every_table_format_can_list_images(name, method, frame):
    frame = frame[frame.label != "=sum"]  # A workbook would store that label as a formula.
    getattr(frame.drop(columns="shot"), method)(path := Path("set", name), index=False)
    assert is_image_table(path)
    assert read_images(path, PREPROCESSING).images.names.tolist() == frame.label.tolist()


@pytest.mark.parametrize(
    "name", ["two  spaces", "1.23\u202fPM", unicodedata.normalize("NFD", "thé")]
)
def test_workbook_paths_match_files_with_unusual_names(name, frame):
    Path("set/images/c/0.png").rename(f"set/images/c/{name}.png")
    frame = frame[frame.label == "c"].replace("images/c/0.png", f"images/c/{name}.png")
    frame.assign(path=frame.path.str.normalize("NFC")).to_excel("set/a.xlsx")
    assert read_gallery("set/a.xlsx", PREPROCESSING).files == frame.path.tolist()


def test_table_without_a_header_raises_instead_of_losing_its_first_image(frame):
    frame[["path", "label"]].to_csv("set/all.csv", index=False, header=False)
    with pytest.raises(ValueError, match="Add a header"):
        read_images("set/all.csv", PREPROCESSING)


def test_features_beside_file_names_are_not_a_table_of_images(frame):
    frame.assign(area=1.5, hue=0.3, mass=2).to_csv("set/all.csv")
    assert not is_image_table(Path("set/all.csv"))
    assert is_image_table(Path("set/all.csv"), ignore=["area", "hue", "mass"])


def test_ignore_index_is_unlabeled_in_tables_and_directories(frame):
    frame.replace({"label": {"c": "-100", "d": "-100.0"}}).to_csv("set/all.csv")
    assert read_gallery("set/all.csv", PREPROCESSING).classes == ["=sum", "b$_$", "e", "f"]
    Path("set/images/c").rename("set/images/-100")
    assert "-100" not in read_images("set/images", PREPROCESSING).images.classes


def test_labels_and_groups_have_one_identity_across_sources(frame):
    frame = frame[frame.label.isin(["c", "d"])]
    train = frame[frame.shot < 4].replace({"label": {"c": "007", "d": "thé"}})
    test = frame[frame.shot >= 4].replace(
        {"label": {"c": "7", "d": unicodedata.normalize("NFD", "thé")}}
    )
    train.assign(group="01").to_csv("set/train.csv")
    test.assign(group="1").to_csv("set/test.csv")
    data = read_images("set/train.csv", PREPROCESSING, test="set/test.csv")
    assert data.images.classes == ["007", "thé"]
    assert len(set(data.groups)) == 1


def test_split_directories_may_differ_in_unicode_form_and_capitalization(frame):
    for split, form in {"train": "NFD", "test": "NFC"}.items():
        shutil.copytree("set/images/c", Path("data", split, unicodedata.normalize(form, "thé")))
        shutil.copytree("set/images/d", Path("data", split, "Dog" if split == "test" else "dog"))
    assert read_images("data", PREPROCESSING).images.classes == ["dog", "thé"]


def test_invalid_cells_raise_with_their_row(frame):
    for columns, message in [
        ({"split": ["train"] * 47 + ["later"]}, "'split' must be train.*row 49 has 'later'"),
        ({"path": frame.path.str.replace("c/1", "c/9")}, r"1 missing files: .*c/9\.png \(row 19\)"),
        ({"label": -100}, "no labeled images"),
    ]:
        frame.assign(**columns).to_csv("set/all.csv", index=False)
        with pytest.raises((ValueError, OSError), match=message):
            read_images("set/all.csv", PREPROCESSING)
