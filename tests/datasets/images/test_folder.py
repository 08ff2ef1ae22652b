import shutil
import unicodedata
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

import torchml
from torchml.datasets import ImageFolder, Preprocessing

PREPROCESSING = Preprocessing((3, 16, 16))


def scan_copy(photos, root, *ignored, **options):
    shutil.copytree(photos, root, ignore=shutil.ignore_patterns(*ignored))
    return ImageFolder.scan(root, PREPROCESSING, **options)


def test_hidden_files_run_directories_and_link_cycles_are_skipped(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "photos")
    names = [".DS_Store", "c/._0.png", "c/notes.txt", "cover.png", ".git/x/a.png", "-100/a.png"]
    for name in [*names, "runs/1/config.yaml", "runs/1/model.safetensors", "runs/1/curves.png"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "c/cycle").symlink_to(root)
    images = ImageFolder.scan(root, PREPROCESSING)
    assert (len(images), len(images.classes)) == (48, 6)
    assert images.skipped == ["c/notes.txt", "cover.png", "-100/a.png"]


def test_all_unreadable_images_are_reported_together(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "photos")
    (root / "c/empty.jpg").touch()
    (root / "f/3.png").write_bytes((root / "f/3.png").read_bytes()[:300])
    images = ImageFolder.scan(root, PREPROCESSING)
    with pytest.raises(OSError, match=r"(?s)c/empty\.jpg cannot.*f/3\.png cannot"):
        images.thumbnails()
    with pytest.raises(OSError, match=r"f/3\.png cannot be read"):
        images[images.files.index("f/3.png")]
    readable, errors = images.drop_unreadable()
    assert list(errors) == ["c/empty.jpg", "f/3.png"]
    assert readable.files == [file for file in images.files if file not in errors]
    assert readable.names.tolist() == [file.partition("/")[0] for file in readable.files]


def test_scan_raises_on_split_directories(photos, tmp_path):
    for split in ("train", "Val"):
        shutil.copytree(photos, tmp_path / split)
    with pytest.raises(ValueError, match="splits Val, train"):
        ImageFolder.scan(tmp_path, PREPROCESSING)


def test_scan_raises_on_an_ambiguous_layout(photos, tmp_path):
    for outer, inner in ("xc", "xd", "ye"):
        shutil.copytree(photos / inner, tmp_path / outer / inner)
    with pytest.raises(ValueError, match="`class_level` 1"):
        ImageFolder.scan(tmp_path, PREPROCESSING)
    assert ImageFolder.scan(tmp_path, PREPROCESSING, class_level=1).classes == ["x", "y"]


def test_augmentation_follows_the_torch_seed(photos):
    images, batches = replace(ImageFolder.scan(photos, PREPROCESSING), augment=True), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        batches.append(torch.stack([image for image, _ in images.__getitems__([0] * 8)]))
    assert batches[0].equal(batches[1])
    assert not batches[0].equal(batches[2])


def test_splits_scanned_separately_have_the_same_class_indices(photos, tmp_path):
    train = scan_copy(photos, tmp_path / "train", "d")
    val = scan_copy(photos, tmp_path / "val", "=sum", "c")
    assert train.classes == ["=sum", "b$_$", "c", "e", "f"]
    assert val.classes == [*train.classes, "d"]
    assert val.names.tolist() == [file.partition("/")[0] for file in val.files]


def test_class_indices_depend_only_on_the_directory_and_the_arguments(photos, tmp_path):
    catalog = scan_copy(photos, tmp_path / "catalog")
    assert scan_copy(photos, tmp_path / "shelf", "c").classes == ["=sum", "b$_$", "d", "e", "f"]
    shelf = ImageFolder.scan(tmp_path / "shelf", PREPROCESSING, classes=catalog.classes)
    assert (shelf.classes, set(shelf.labels)) == (catalog.classes, {0, 1, 3, 4, 5})


def test_known_classes_match_in_any_unicode_form(photos, tmp_path):
    shutil.copytree(photos / "c", tmp_path / unicodedata.normalize("NFD", "thé"))
    images = ImageFolder.scan(tmp_path, PREPROCESSING, classes=["café", "thé"])
    assert (images.classes, set(images.labels)) == (["café", "thé"], {1})


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: DataLoader(Subset(x, range(1, 12)), 5)])
def test_directories_with_different_class_indices_are_scored_by_name(wrap, photos, tmp_path):
    gallery = scan_copy(photos, tmp_path / "a", "[0-3].png")
    queries = scan_copy(photos, tmp_path / "b", "[4-7].png", "=sum", "c")
    gallery_pixels, gallery_labels = torchml.embed(nn.Flatten(), gallery)
    pixels, labels = torchml.embed(nn.Flatten(), wrap(queries))
    assert labels.dtype == torch.int64
    assert torchml.knn_accuracy(pixels, labels, gallery_pixels, gallery_labels) == 1
    assert torchml.knn_accuracy(gallery_pixels[-12:-4], gallery_labels[-12:-4], pixels, labels) == 1
    pixels, _ = torchml.embed(nn.Flatten(), queries)
    scores = torchml.retrieval_scores(pixels, queries.labels, gallery_pixels, gallery.labels)
    assert scores["map_at_r"] == 1
