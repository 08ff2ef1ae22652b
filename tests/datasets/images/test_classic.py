import struct

import pytest
from torchvision.datasets import FashionMNIST

from torchml.datasets import fashion_mnist


@pytest.fixture(autouse=True)
def _disable_downloads(monkeypatch):
    def raise_error(*args, **kwargs):
        raise RuntimeError("no network")

    monkeypatch.setattr(f"{FashionMNIST.__module__}.download_and_extract_archive", raise_error)


def test_unpacked_fashion_mnist_files_load_offline(tmp_path):
    raw = tmp_path / "FashionMNIST/raw"
    raw.mkdir(parents=True)
    for split, count in (("train", 3), ("t10k", 2)):
        images = struct.pack(">4i", 0x803, count, 28, 28) + b"\xff" * (count * 28 * 28)
        (raw / f"{split}-images-idx3-ubyte").write_bytes(images)
        labels = struct.pack(">2i", 0x801, count) + bytes(range(count))
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(labels)
    data = fashion_mnist(tmp_path)
    image, label = data.test[1]
    assert (len(data.train), image.shape, image.mean(), label) == (3, (1, 28, 28), 1, 1)


def test_download_error_names_the_target_directory(tmp_path):
    with pytest.raises(OSError, match=r"unpack.*FashionMNIST.raw"):
        fashion_mnist(tmp_path)
