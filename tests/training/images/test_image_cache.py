from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

from torchml.datasets import ImageFolder, Preprocessing
from torchml.training.images import image_cache
from torchml.training.images.image_cache import cache_images


def load_first_batch(loader):
    torch.manual_seed(1)
    return next(iter(loader))


@pytest.mark.parametrize("size", [(48, 48), (64, 32)])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_crops_match_those_of_image_folder(smooth_photos, size, crop_mode, device):
    preprocessing = Preprocessing((3, *size), "bicubic", (0.5,) * 3, (0.25,) * 3, 0.8, crop_mode)
    loader = DataLoader(replace(ImageFolder.scan(smooth_photos, preprocessing), augment=True), 8)
    expected, expected_labels = load_first_batch(loader)
    inputs, labels = load_first_batch(cache_images(loader, device))
    assert (inputs.device.type, labels.device.type) == (device.type, "cpu")
    assert labels.tolist() == expected_labels.tolist()
    # Pillow rounds each box to whole pixels. Another random crop differs by over 0.2.
    assert (inputs.cpu() - expected).abs().mean() < 0.06
    assert (next(iter(loader))[0] - expected).abs().mean() > 0.2


@pytest.mark.parametrize("augment", [False, True])
def test_each_file_is_decoded_once(images, augment, monkeypatch):
    decoded_indices, load_image = [], ImageFolder.picture

    def record_load(images, index):
        decoded_indices.append(index)
        return load_image(images, index)

    monkeypatch.setattr(ImageFolder, "picture", record_load)
    loader = cache_images(DataLoader(replace(images, augment=augment), 16), torch.device("cpu"))
    first_epoch, second_epoch = (torch.cat([x for x, _ in loader]) for _ in range(2))
    assert sorted(decoded_indices) == list(range(48))
    assert first_epoch.equal(second_epoch) != augment


def test_batches_without_augmentation_are_exact(images, device):
    loader = DataLoader(images, 20)
    assert_close(list(cache_images(loader, device)), list(loader), check_device=False)


def test_memory_mapped_cache_gives_the_same_batches(images, device, monkeypatch):
    loader = DataLoader(replace(images, augment=True), 48)
    expected = load_first_batch(cache_images(loader, device))
    monkeypatch.setattr(image_cache, "_MEMORY_FRACTION", 0)
    mapped_loader = cache_images(loader, device)
    assert not mapped_loader.dataset.pixels.untyped_storage().resizable()
    assert_close(load_first_batch(mapped_loader), expected, rtol=0, atol=0)


def test_dataset_too_large_for_the_disk_is_streamed(images, device, monkeypatch):
    monkeypatch.setattr(image_cache, "_MEMORY_FRACTION", 0)
    monkeypatch.setattr(image_cache, "_DISK_FRACTION", 0)
    loader = DataLoader(images, 16)
    assert cache_images(loader, device) is loader


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_batches_need_no_host_device_synchronization(images):
    loader = cache_images(DataLoader(replace(images, augment=True), 16), torch.device("cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert [inputs.shape for inputs, _ in loader] == [(16, 3, 32, 32)] * 3
    finally:
        torch.cuda.set_sync_debug_mode("default")
