import pytest

from torchml.datasets.images.layout import extract_splits, infer_labels

TAXONOMY = " ".join(f"{'ab'[index % 2]}/{name}" for index, name in enumerate("cdefghijkl"))


def list_files(directories):
    return [f"{directory}/{index}.jpg" for directory in directories.split() for index in range(2)]


@pytest.mark.parametrize(
    ("directories", "classes"),
    [
        ("cat dog", "cat dog"),
        ("train bus", "bus train"),
        ("1999 2000 2001", "1999 2000 2001"),
        ("cat cat/holiday dog", "cat dog"),
        ("cat/images dog/images", "cat dog"),
        ("all/cat all/dog", "cat dog"),
        ("cat/front cat/back dog/front dog/back", "cat dog"),
        ("cat/2023-01-05 cat/2024-02-01 dog/video_3", "cat dog"),
        ("cat/train cat/test dog/train dog/test", "cat dog"),
        (TAXONOMY, "c d e f g h i j k l"),
        (f"{TAXONOMY} a/other b/other", "a/other b/other c d e f g h i j k l"),
    ],
)
def test_classes_are_inferred_from_the_layout(directories, classes):
    assert sorted(set(infer_labels(list_files(directories)))) == classes.split()


@pytest.mark.parametrize(
    "names",
    [
        "session1 Session_2",
        "2024-05-01 2024-06-11",
        "20240501 20240611",
        "01.05.2024 11.06.2024",
        "May_2024 11-Jun-2024",
        "ses-01 session_2_morning",
        "date=2024-05-01 date=2024-06-11",
        "fold_0 fold_1",
        "split-a split-b",
        "train1 train2",
    ],
)
def test_partition_directories_are_not_classes(names):
    first, second = names.split()
    for prefix in ("", "all/"):
        files = list_files(f"{prefix}{first}/cat {prefix}{first}/dog {prefix}{second}/cat")
        for level in ("auto", "last", 2 + len(prefix) // 4):
            assert infer_labels(files, level)[::2] == ["cat", "dog", "cat"]
    with pytest.raises(ValueError, match=r"and not classes.*`class_level` 1"):
        infer_labels(list_files(names))
    assert infer_labels(list_files(names), 1)[::2] == [first, second]


@pytest.mark.parametrize(
    "directories",
    [
        "cat/siamese cat/home dog/park",
        "latin/char01 latin/char02 greek/char01 greek/char02",
        "monday/cat monday/dog friday/cat friday/dog",
    ],
)
def test_ambiguous_layout_raises_and_names_the_option(directories):
    files = list_files(directories)
    with pytest.raises(ValueError, match=r"2 outer dir.*`class_level` 1.*`class_level` last"):
        infer_labels(files)
    assert len(set(infer_labels(files, 1))) == 2
    assert len(set(infer_labels(files, "last"))) == len(directories.split())


def test_class_may_have_a_different_path_in_each_split():
    files = list_files("fruit/fig fruit/plum veg/leek veg/cep")
    files += list_files("fruit/fig fruit/plum veg/leek veg/x/cep")
    labels = infer_labels(files, splits=["train"] * 8 + ["test"] * 8)
    assert labels[::2] == ["fig", "plum", "leek", "cep"] * 2


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("Training/a val/a test_set/a extras/a", ["train", "val", "test", None]),
        ("a/train a/test", ["train", "test"]),
        ("set/seg_train/seg_train/a set/seg_test/seg_test/a", ["train", "test"]),
        ("train gallery bus", None),
        ("test_positive/a test_negative/a", None),
    ],
)
def test_splits_are_distinguished_from_classes_with_similar_names(directories, expected):
    result = extract_splits(list_files(directories))
    assert (result and result[0][::2]) == expected
    assert not result or result[1][0].endswith("a/0.jpg")
