"""Saves that overlap with other saves and loads, or that are interrupted."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch

import torchml
from torchml.io import MODEL_FILE, SAMPLES_FILE, save_run
from torchml.storage import archive


@pytest.fixture
def gallery_path(tmp_path):
    torchml.save(torchml.Gallery(torch.randn(5, 4)), path := tmp_path / "gallery.safetensors")
    return path


@pytest.fixture(scope="module")
def estimators(clusters):
    """Two estimators whose training data differs."""
    features, labels = clusters()
    return [torchml.RGML().fit(scale * features, labels) for scale in (1, 2)]


def find_saved_estimator(directory, estimators):
    """The index of the estimator that the directory holds, with its own training data."""
    loaded = torchml.load(directory)
    index = [np.array_equal(loaded.components_, e.components_) for e in estimators].index(True)
    np.testing.assert_array_equal(loaded.class_scatter_, estimators[index].class_scatter_)
    return index


def test_saving_over_a_changed_file_raises(gallery_path):
    first, second = torchml.load(gallery_path), torchml.load(gallery_path)
    for _ in range(2):
        torchml.save(first.add(torch.randn(1, 4)), gallery_path)
    with pytest.raises(OSError, match=r"has changed since.*Load the file again"):
        torchml.save(second, gallery_path)
    assert len(torchml.load(gallery_path)) == 7
    torchml.save(second, gallery_path.with_name("other"))
    gallery_path.unlink()
    torchml.save(second, gallery_path)


def test_gallery_that_created_a_file_detects_a_later_update(tmp_path):
    torchml.save(gallery := torchml.Gallery(torch.randn(5, 4)), path := tmp_path / "gallery")
    torchml.save(torchml.load(path).add(torch.randn(1, 4)), path)
    with pytest.raises(OSError, match="has changed since"):
        torchml.save(gallery, path)


def test_only_a_loaded_model_is_checked(estimators, tmp_path):
    for index in 0, 1, 0:
        save_run(estimators[index], tmp_path)
    loaded = torchml.load(tmp_path)
    save_run(estimators[1], tmp_path)
    with pytest.raises(OSError, match="has changed since"):
        save_run(loaded, tmp_path)


def test_concurrent_updates_that_retry_are_all_kept(gallery_path):
    def add_with_retries(item_id):
        while True:
            gallery = torchml.load(gallery_path).add(torch.zeros(1, 4), ids=[item_id])
            with suppress(OSError):
                return torchml.save(gallery, gallery_path)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_with_retries, range(5, 25)))
    assert sorted(torchml.load(gallery_path).ids) == list(range(25))
    assert os.listdir(gallery_path.parent) == [gallery_path.name]


def test_load_succeeds_if_both_files_change_between_its_reads(estimators, tmp_path, monkeypatch):
    save_run(estimators[0], tmp_path)
    read_archive = archive.read_archive

    def read_then_save(path):
        monkeypatch.undo()
        saved = read_archive(path)
        save_run(estimators[1], tmp_path)
        return saved

    monkeypatch.setattr(archive, "read_archive", read_then_save)
    assert find_saved_estimator(tmp_path, estimators) == 1


def test_save_run_can_be_killed_at_every_step(estimators, tmp_path, monkeypatch):
    save_run(estimators[0], directory := tmp_path / "run")
    snapshots, replace = [], os.replace

    def snapshot_then_replace(source, destination):
        snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))
        replace(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", snapshot_then_replace)
        save_run(estimators[1], directory)
    assert [find_saved_estimator(snapshot, estimators) for snapshot in snapshots] == [0, 0, 1]
    for snapshot in snapshots:
        save_run(estimators[0], snapshot)
        assert sorted(os.listdir(snapshot)) == [MODEL_FILE, SAMPLES_FILE]
        assert find_saved_estimator(snapshot, estimators) == 0


def test_save_run_removes_the_previous_models_training_data(estimators, tmp_path):
    save_run(estimators[0], tmp_path)
    save_run(torchml.nn.Mahalanobis(2), tmp_path)
    assert os.listdir(tmp_path) == [MODEL_FILE]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_save_preserves_permissions_and_symbolic_links(estimators, gallery_path, tmp_path):
    save_run(estimators[0], tmp_path)
    modes = {gallery_path: 0o640, tmp_path / MODEL_FILE: 0o444, tmp_path / SAMPLES_FILE: 0o600}
    for path, mode in modes.items():
        path.chmod(mode)
    (link := tmp_path / "link").symlink_to(gallery_path)
    torchml.save(torchml.Gallery(torch.randn(9, 4)), link)
    save_run(estimators[1], tmp_path)
    assert {path: stat.S_IMODE(path.stat().st_mode) for path in modes} == modes
    assert link.is_symlink()
    assert len(torchml.load(gallery_path)) == 9


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_save_run_follows_the_links_of_both_files(estimators, tmp_path):
    save_run(estimators[0], target := tmp_path / "target")
    for name in MODEL_FILE, SAMPLES_FILE:
        (tmp_path / name).symlink_to(target / name)
    save_run(estimators[1], tmp_path)
    assert find_saved_estimator(target, estimators) == 1
    (tmp_path / SAMPLES_FILE).unlink()
    assert find_saved_estimator(tmp_path, estimators) == 1


@pytest.mark.skipif(os.name != "posix", reason="Windows limits the whole path")
def test_longest_file_name_can_be_saved(tmp_path):
    torchml.save(torchml.nn.Mahalanobis(2), tmp_path / ("a" * 255))
    assert os.listdir(tmp_path) == ["a" * 255]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_training_data_split_from_a_private_model_stays_private(estimators, tmp_path):
    torchml.save(estimators[0], tmp_path / MODEL_FILE)
    (tmp_path / MODEL_FILE).chmod(0o600)
    save_run(torchml.load(tmp_path), tmp_path)
    assert stat.S_IMODE((tmp_path / SAMPLES_FILE).stat().st_mode) == 0o600
